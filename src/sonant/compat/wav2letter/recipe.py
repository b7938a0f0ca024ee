"""Converting a wav2letter flagsfile to the settings of a recipe, for `sonant train --flagsfile`.

`FlagsConverter` is for the usual ASG and CTC trainer, and `CpcFlagsConverter` for the joint CPC and
CTC trainer. A flag that is not set has flashlight's default. docs/wav2letter.md and
docs/migrating.md list what each flag becomes.
"""

import itertools
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from sonant.compat.wav2letter.flags import FlagsFile, read_sound_effects
from sonant.text.normalizer import detect_vocabulary_case
from sonant.text.tokenizer import read_token_file, read_token_lexicon
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.settings import KeyPath, RawConfig
from sonant.utils.text_files import UTF8_ONLY, read_lines

_NEVER = 2**31 - 1  # flashlight's defaults for "never" are at least this.
_MIN_PLAUSIBLE_UPDATES = 1000  # A smaller count was probably meant as epochs.
_OPTIMIZERS = "sgd", "adam", "amsgrad", "rmsprop", "adadelta", "adagrad"
_CPC_SCHEDULES = "linear", "constant", "inv_sqrt", "step", "custom"
_FRONTEND_KINDS = {"mfsc": "mfsc", "mfcc": "mfcc", "pow": "power", "raw": "waveform"}
_LENGTH_LIMITS = (  # The flag, the key of the data that it becomes, and the factor between them.
    ("minisz", "min_seconds", 0.001),
    ("maxisz", "max_seconds", 0.001),
    ("mintsz", "min_characters", 1),
    ("maxtsz", "max_characters", 1),
)


class ConvertedFlags(NamedTuple):
    """What a flagsfile asks for: a recipe, its data and a run folder."""

    settings: list[tuple[KeyPath, Any, str]]
    """The recipe, as assignments to make in order: a key, its value, and the flag's location."""
    train: list[Path]
    valid: dict[str, Path]
    """The validation sets, by their tags."""
    limits: RawConfig
    """The limits on the length of a training utterance, as keys for each training corpus."""
    out: Path | None


def convert_flagsfile(
    path: Path, needs_train: bool, needs_valid: bool, needs_out: bool
) -> ConvertedFlags:
    """Convert a flagsfile. Its data and run folder are looked at only if they are needed.

    They are not needed if the command line gives its own, which win.
    """
    flags = FlagsFile(path)
    converter_class = CpcFlagsConverter if flags.get("criterion", "") == "cpc" else FlagsConverter
    converter = converter_class(flags)
    train = [file for _, file in _list_files(flags, converter.train_flag)] if needs_train else []
    valid: dict[str, Path] = {}
    if needs_valid:
        for tag, file in _list_files(flags, "valid"):
            valid[f"{tag}{len(valid) + 1}" if tag in valid else tag] = file
    folder, name = flags.get("rundir", ""), flags.get("runname", "")
    out = Path(folder, name).expanduser() if needs_out and (folder or name) else None
    if out and re.search(r"\[.*\]", str(out)):
        where = flags.location("rundir")
        raise SonantError(f"{where}: fill in what is in brackets, or pass --out.")
    limits = {}
    for flag, key, scale in _LENGTH_LIMITS:
        if 0 < flags.get(flag, 0) < _NEVER:
            limits[key] = flags.get(flag, 0) * scale
    for flag in ("train", converter.train_flag, "valid", "datadir"):
        flags.get(flag, "")  # One that the command line replaces is not to be listed as unused.
    if flags.unused:
        log.warning("%s: flags that mean nothing here: %s", path, " ".join(flags.unused))
    return ConvertedFlags(converter.settings, train, valid, limits, out)


def _list_files(flags: FlagsFile, name: str) -> list[tuple[str, Path]]:
    """Return the tag and the path of each list file in a flag such as `--valid=dev:a.lst,b.lst`."""
    files = []
    for entry in filter(None, map(str.strip, flags.get(name, "").split(","))):
        tagged = re.fullmatch(r"([^:/\\]{2,}):(.+)", entry)  # One letter is a Windows drive.
        tag, file = tagged.groups() if tagged else (Path(entry).stem, entry)
        tag = re.sub(r"^(-|(?=train$))|[^\w-]", "_", tag)[:50]  # The tag `train` is reserved.
        file = os.path.join(flags.get("datadir", ""), file)
        files.append((tag, flags.resolve_path(file, flags.location(name))))
    return files


class FlagsConverter:
    """Converts the flags of wav2letter's ASG and CTC trainer, and collects them in `settings`."""

    train_flag = "train"
    """The flag that names the transcribed data."""
    default_features = "mfsc"
    frontend_kinds = _FRONTEND_KINDS

    def __init__(self, flags: FlagsFile) -> None:
        self._flags = flags
        self.settings: list[tuple[KeyPath, Any, str]] = []
        self._word_lexicon: Path | None = None
        self._head = self._criterion()
        self._set_frontend()
        self._set_main_head()
        self._set_encoder()
        self._set_optimization()
        self._set_augmentation()
        self._set_run_options()
        self._set_decoding()

    def _set(self, key: str, value: Any, *flags: str) -> None:
        """Set a recipe key. An error about it will point at the first of `flags` that is set."""
        self.settings.append((tuple(key.split(".")), value, self._flags.location(*flags)))

    def _copy_flag(self, key: str, flag: str, default: Any, scale: float = 1) -> Any:
        """Set a recipe key to a flag's value times `scale`, and return the flag's own value."""
        value = self._flags.get(flag, default)
        self._set(key, value * scale, flag)
        return value

    def _criterion(self) -> str:
        return self._flags.get_choice("criterion", "asg", "ctc", "cpc")

    def _set_frontend(self) -> None:
        flags = self._flags
        # Before there was --features_type, each type had a flag, and with none the input was raw.
        old_flags = {name: flags.get(name, False) for name in ("mfsc", "mfcc", "pow")}
        default = "raw" if flags.location(*old_flags) != str(flags.path) else self.default_features
        default = next(filter(old_flags.get, old_flags), default)
        features = flags.get_choice("features_type", *self.frontend_kinds, default=default)
        self._set("model.frontend.kind", self.frontend_kinds[features])
        sample_rate = self._copy_flag("model.frontend.sample_rate", "samplerate", 16_000)
        self._copy_flag("model.frontend.channels", "channels", 1)
        self._hop_seconds, self._bins = 1 / max(sample_rate, 1), 1
        if features != "raw":
            self._copy_flag("model.frontend.window_seconds", "framesizems", 25, 0.001)
            hop_ms = self._copy_flag("model.frontend.hop_seconds", "framestridems", 10, 0.001)
            self._hop_seconds, self._bins = hop_ms / 1000, 257  # The bins of a 512-point FFT.
        if features in ("mfsc", "mfcc"):
            self._bins = self._copy_flag("model.frontend.bins", "filterbanks", 80)
            self._copy_flag("model.frontend.floor", "melfloor", 1.0)
            self._copy_flag("model.frontend.deltas", "devwin", 0)
            self._copy_flag("model.frontend.low_hz", "lowfreqfilterbank", 0)
            if flags.get("highfreqfilterbank", -1) > 0:
                self._copy_flag("model.frontend.high_hz", "highfreqfilterbank", -1)
        if features == "mfcc":
            self._copy_flag("model.frontend.coefficients", "mfcccoeffs", 13)
        sides = "localnrmlleftctx", "localnrmlrightctx"
        context = [flags.get(side, 0) * self._hop_seconds for side in sides]
        if any(context):
            self._set("model.frontend", {"normalise": "local", "context_seconds": context}, *sides)

    def _set_encoder(self) -> None:
        arch = self._flags.get_path("arch", "archdir")
        if not arch:
            raise SonantError(f"{self._flags.path} names no network. Add --arch=FILE.")
        self._set("model.encoder", {"kind": "arch", "file": str(arch)}, "arch")

    def _set_main_head(self) -> None:
        flags, key = self._flags, f"model.heads.{self._head}"
        separator = flags.get("wordseparator", "|")
        head = {"kind": self._head, "units": self._tokenizer_settings(separator)}
        self._set(key, head, "tokens", "lexicon")
        norm = flags.get_choice("onorm", "none", "input", "target")
        is_root = norm != "none" and flags.get("sqnorm", False)
        self._set(f"{key}.normalise", f"root_{norm}" if is_root else norm)
        self._set("losses", {self._head: 1})
        if self._head == "asg":
            self._copy_flag(f"{key}.replabels", "replabel", 0)
            self._copy_flag(f"{key}.diagonal", "transdiag", 0.0)
            token = flags.get("surround", "")  # The setting is true for the word separator.
            self._set(f"{key}.surround", bool(token) and (token == separator or token), "surround")

    def _tokenizer_settings(self, separator: str) -> RawConfig:
        """Tell from the token file and the lexicon whether the tokens spell words or are phones."""
        flags = self._flags
        token_file = flags.get_path("tokens", "tokensdir", "tokens.txt")
        lexicon_file = flags.get_path("lexicon")
        flags.get("usewordpiece", False)  # The tokens themselves show that.
        tokens = list(itertools.chain(*read_token_file(token_file))) if token_file else []
        lexicon = read_token_lexicon(lexicon_file) if lexicon_file else {}
        sample = flags.get("sampletarget", 0.0)
        units: RawConfig = {"lexicon": lexicon_file and str(lexicon_file), "sample": sample}
        if unknown := set(" ".join(itertools.chain(*lexicon.values())).split()) - set(tokens):
            where, listed = flags.location("lexicon"), format_first_few(sorted(unknown), " ")
            raise SonantError(f"{where}: it has tokens that {token_file} lacks: {listed}")
        has_separator = bool(separator) and any(token.startswith(separator) for token in tokens)
        if not has_separator and all(lexicon[word] == [word] for word in lexicon):
            return {"kind": "phone"}  # The transcripts are in phones, as TIMIT's are.
        joined = {word: "".join(spellings[0].split()) for word, spellings in lexicon.items()}
        num_spelled = sum(joined[word].replace(separator, "") == word for word in lexicon)
        if not has_separator or 2 * num_spelled < len(lexicon):  # It holds pronunciations.
            self._set("model.text.case", detect_vocabulary_case(list(lexicon)))
            return units | {"kind": "phone", "keep_stress": True, "separator": separator}
        self._word_lexicon = lexicon_file
        # Its text is normalised already, and version 1 of the policy then changes none of it.
        unchanged = {"punctuation": "keep", "tags": "keep", "version": 1}
        self._set("model.text", {"case": detect_vocabulary_case(tokens), **unchanged})
        file = token_file and str(token_file)
        return units | {"kind": "tokens", "file": file, "separator": separator}

    def _optimizer_settings(
        self, flag: str, lr: float, momentum: float = 0, decay: float = 0, default: str = "sgd"
    ) -> RawConfig:
        get = self._flags.get
        kind = self._flags.get_choice(flag, *_OPTIMIZERS, default=default)
        settings: RawConfig = {"kind": kind, "lr": lr, "weight_decay": decay}
        if kind == "sgd":
            return settings | {"momentum": momentum}
        if kind in ("adam", "amsgrad"):
            betas = [get("adambeta1", 0.9), get("adambeta2", 0.999)]
            settings |= {"kind": "adamw", "betas": betas, "amsgrad": kind == "amsgrad"}
        elif kind != "adagrad":
            settings["rho" if kind == "adadelta" else "alpha"] = get("optimrho", 0.9)
        return settings | {"eps": get("optimepsilon", 1e-8)}

    def _set_optimization(self) -> None:
        get = self._flags.get
        momentum = get("momentum", 0.0) if get("netoptim", "sgd") == "sgd" else 0
        lr, weight_decay = get("lr", 1.0), get("weightdecay", 0.0)
        optimizer = self._optimizer_settings("netoptim", lr, momentum, weight_decay)
        self._set("optimizer", optimizer, "lr", "netoptim")
        self._set("clip_norm", get("maxgradnorm", 0.0) or None, "maxgradnorm")
        schedule: RawConfig = {"kind": "flashlight", "warmup": get("warmup", 1)}
        if get("lrcosine", False):
            schedule["cosine"] = True
        elif (step_size := self._update_count("stepsize")) and get("gamma", 1.0) != 1:
            schedule |= {"factor": get("gamma", 1.0), "every": step_size}
        if get("lr_decay", _NEVER) < _NEVER:
            schedule["halve_at"] = get("lr_decay", _NEVER)
            schedule["halve_every"] = min(get("lr_decay_step", _NEVER), _NEVER)
        self._set("schedule", schedule, "stepsize", "gamma", "lr_decay", "warmup")
        if self._head == "asg":
            self._set_asg_optimization(lr)

    def _set_asg_optimization(self, lr: float) -> None:
        """Give the transitions their own optimiser, and add any first stage of LinSeg."""
        get = self._flags.get

        def groups(transitions_lr: float) -> list[RawConfig]:
            optimizer = self._optimizer_settings("critoptim", transitions_lr)
            return [{"match": ["*.transitions"], "optimizer": optimizer}]

        criterion_lr, updates = get("lrcrit", 0.0), get("linseg", 0)
        self._set("groups", groups(criterion_lr), "lrcrit", "critoptim")
        if updates > 0:
            linseg_lr, linseg_criterion_lr = get("linlr", -1.0), get("linlrcrit", -1.0)
            task = {
                "losses": {"asg.linseg": 1},
                "optimizer": {"lr": lr if linseg_lr < 0 else linseg_lr},
                "groups": groups(criterion_lr if linseg_criterion_lr < 0 else linseg_criterion_lr),
            }
            stages = [{"updates": updates, "tasks": {"linseg": task}}, {"tasks": {"main": {}}}]
            self._set("stages", stages, "linseg")

    def _update_count(self, flag: str) -> int | None:
        """Return a flag's number of updates, or `None` if it means never."""
        count = self._flags.get(flag, 0)
        if 0 < count < _MIN_PLAUSIBLE_UPDATES:
            message = "%s counts updates. In wav2letter's first releases it counted epochs."
            log.warning(message, self._flags.location(flag))
        return count if 0 < count < _NEVER else None

    def _set_augmentation(self) -> None:
        flags, get = self._flags, self._flags.get

        def delayed(flag: str, probability: Any) -> Any:
            delay = get(flag, 0)
            schedule = {"kind": "constant", "value": probability, "delay": delay, "clock": "run"}
            return schedule if delay > 0 else probability

        if path := flags.get_path("sfx_config"):
            for number, effect in enumerate(read_sound_effects(path, flags.resolve_path), start=1):
                effect["probability"] = delayed("sfx_start_update", effect["probability"])
                self.settings.append((("augment", f"effect{number}"), effect, str(path)))
        if get("saug_start_update", -1) >= 0:
            masked_bins = get("saug_fmaskf", 27)
            specaugment = {
                "probability": delayed("saug_start_update", 1.0),
                "frequency_masks": get("saug_fmaskn", 2),
                "frequency_share": min(masked_bins / self._bins, 1) if self._bins > 1 else 0,
                "time_masks": get("saug_tmaskn", 2),
                "time_masks_per_second": 0,
                "time_seconds": get("saug_tmaskt", 100) * self._hop_seconds,
                "time_share": get("saug_tmaskp", 1.0),
            }
            self._set("augment.specaugment", specaugment, "saug_start_update")

    def _set_run_options(self) -> None:
        flags = self._flags
        batching = flags.get_choice("batching_strategy", "none", "rand", "dynamic", "randdynamic")
        if "dynamic" in batching:
            self._copy_flag("batch.seconds", "batching_max_duration", 0, 0.001)
        else:
            self._copy_flag("batch.utterances", "batchsize", 1)
        self._set("batch.order", "fixed" if flags.get("noresample", False) else "shuffled")
        self._set("seed", abs(flags.get("seed", 0)), "seed")
        self._set("budget.updates", self._update_count("iter"), "iter")
        interval = flags.get("reportiters", 0) or "1 epoch"
        self._set("validation.every", interval, "reportiters")
        self._set(
            "checkpoints.every", interval if flags.get("itersave", False) else None, "itersave"
        )

    def _set_decoding(self) -> None:
        """Convert the decoder's flags. If they name no LM, training estimates and tunes one."""
        flags, get = self._flags, self._flags.get
        lm = flags.get_path("lm")
        if not lm:
            return
        flags.get_choice("lmtype", "kenlm")  # These two refuse any other value.
        flags.get_choice("decodertype", "wrd")
        self._set("lm.file", str(lm), "lm")
        unknown_score = get("unkscore", -math.inf)
        allows_unknown = unknown_score > -math.inf
        if self._word_lexicon and get("uselexicon", True):
            self._set("lm.lexicon", str(self._word_lexicon), "lexicon")
        search = {
            "kind": "beam",
            "size": get("beamsize", 2500),
            "threshold": get("beamthreshold", 25.0),
            "lm_weight": get("lmweight", 0.0),
            "word_score": get("wordscore", 0.0),
            "silence_score": get("silscore", 0.0),
            "unknown_score": unknown_score if allows_unknown else 0,
            "vocabulary": "closed" if get("uselexicon", True) and not allows_unknown else "open",
            "merge": "logadd" if get("logadd", False) else "max",
            "smearing": flags.get_choice("smearing", "none", "max", "logadd"),
        }
        self._set("model.decode.search", search, "lm")


class CpcFlagsConverter(FlagsConverter):
    """Converts the flags of wav2letter's joint CPC and CTC trainer. Those ending in 2 are CTC's."""

    train_flag, default_features = "train2", "raw"
    frontend_kinds = _FRONTEND_KINDS | {"raw": "arch"}  # The first .arch file reads the samples.

    def _criterion(self) -> str:
        return self._flags.get_choice("criterion2", "ctc")

    def _set_encoder(self) -> None:
        flags = self._flags
        names, where = flags.get("arch", "").split(","), flags.location("arch")
        if len(names) != 3 or self._bins != 1:
            raise SonantError(
                f"{where}: this trainer reads samples through three files. Give it "
                "--features_type=raw and --arch=ENCODER,CONTEXT,PREDICT."
            )
        encoder, context, predict = (flags.resolve_path(name.strip(), where) for name in names)
        lines = [line for _, line in read_lines(predict, UTF8_ONLY) if not line.startswith("#")]
        layers = [line.split()[0] for line in lines]
        if [layer for layer in layers if layer not in ("V", "RO")] != ["L"]:  # Those only reshape.
            raise SonantError(f"{predict}: the CTC head is one L line. Move the rest to {context}.")
        self._set("model.frontend", {"file": str(encoder)}, "arch")
        self._set("model.encoder", {"kind": "arch", "file": str(context)}, "arch")
        self._copy_flag("model.frontend.width", "codedim", 0)
        self._copy_flag("model.frontend.gradient_scale", "grad_mult_feat", 0.1)
        self._copy_flag("model.frontend.dropout", "dropout_feat", 0.1)
        self._copy_flag("model.encoder.project", "contextdim", 0)
        self._copy_flag("model.masking.probability", "maskprob", 0.15)
        self._copy_flag("model.masking.span", "masklength", 1)
        self._set("model.decode.head", "ctc")
        self._set("model.heads.contrastive.kind", "contrastive")
        self._copy_flag("model.heads.contrastive.width", "mutualdim", 0)
        self._copy_flag("model.heads.contrastive.temperature", "temperature", 0.05)
        self._copy_flag("model.heads.contrastive.negatives", "nnegativesamples", 10)
        if mapping := flags.get_path("mtllossmapping"):
            classes = [line for _, line in read_lines(mapping, UTF8_ONLY)]
            head = {"kind": "classifier", "classes": classes}
            self._set("model.heads.category", head, "mtllossmapping")
        if pretrained := flags.get_path("pretrainmodel"):
            parts = ["frontend", "masking", "encoder", "heads.contrastive"]
            self._set("init", {"model": str(pretrained), "parts": parts}, "pretrainmodel")

    def _set_optimization(self) -> None:
        get = self._flags.get
        shared_losses = {"category": get("mtllossweight", 0.5)} if get("mtllossmapping", "") else {}
        unsupervised = self._task_settings(is_supervised=False)
        losses = {"contrastive": 1, "contrastive.penalty": get("l2_enc_pen", 0.0)}
        unsupervised |= {"data": "unlabelled", "losses": losses | shared_losses}
        criterion = ["masking", "heads.contrastive", *(f"heads.{name}" for name in shared_losses)]
        optimizer = self._optimizer_settings("critoptim", get("lrcrit", 0.0))
        unsupervised["groups"] = [{"match": criterion, "optimizer": optimizer}]

        supervised = self._task_settings(is_supervised=True)
        supervised["losses"] = {"ctc": 1} | shared_losses
        supervised["schedule"]["delay"] = delay = get("supdelay", 0)
        if get("use_saug", False):
            mask = {"kind": "constant", "clock": "run", "delay": delay + get("saug_warmup", 0)}
            supervised["mask"] = mask | {"value": get("saug_maskprob", 0.05)}
        if batch_size := get("supbatchsize", 0):
            supervised["batch"] = {"utterances": batch_size}

        stages = self._stage_settings(unsupervised, supervised, delay)
        self._set("stages", stages, "unsupdates", "supdates")
        if any("unsupervised" in stage["tasks"] for stage in stages):
            for index, (_, file) in enumerate(_list_files(self._flags, "train")):
                source = {"path": str(file), "mix_into": "unlabelled" if index else None}
                self._set(f"data.unlabelled{index or ''}", source, "train")

    def _task_settings(self, is_supervised: bool) -> RawConfig:
        """Convert one task's optimiser, schedule and clipping, whose flags differ by an affix."""
        get, kind = self._flags.get, self._flags.get_choice("lr_sched", *_CPC_SCHEDULES)
        if is_supervised:
            prefix, suffix, lr, default = "sup", "2", get("lr2", 0.0), "adam"
            kind = "constant" if kind == "custom" else kind
        else:
            prefix, suffix, lr, default = "", "", get("lr", 1.0), "sgd"
        momentum, decay = get("momentum", 0.0), get("weightdecay", 0.0)
        optimizer = self._optimizer_settings(f"netoptim{suffix}", lr, momentum, decay, default)
        schedule: RawConfig = {"kind": kind, "clock": "run", "warmup": get(f"{prefix}warmup", 0)}
        if kind != "constant":
            schedule["hold"] = get(f"{prefix}hold", 0)
        if kind in ("linear", "custom"):
            schedule["final"] = get("lr_ld_final", 0.0)
        if kind == "step":
            schedule["every"] = get("lr_step_decay", 0)
        clip_norm = get(f"maxgradnorm{suffix}", 0.0) or get("maxgradnorm", 0.0) or None
        return {"optimizer": optimizer, "schedule": schedule, "clip_norm": clip_norm}

    def _stage_settings(
        self, unsupervised: RawConfig, supervised: RawConfig, delay: int
    ) -> list[RawConfig]:
        """Return up to three stages: CPC alone, joint with the encoder frozen for CTC, joint."""
        get = self._flags.get
        cpc_repeat, ctc_repeat = get("unsupdates", 0), get("supdates", 0)
        cpc_repeat = 0 if get("twostage", False) else cpc_repeat
        if not (cpc_repeat or ctc_repeat):
            where = self._flags.location("supdates")
            raise SonantError(f"{where}: there are no updates. Add --supdates=1.")
        # Their encoder is our frontend, and their context network is our encoder.
        frozen = ["masking"] if get("trainencoder", False) else ["masking", "frontend"]
        frozen_updates = get("freeze", 0) - 1 if get("traincontext", False) else None

        def joint_tasks(freeze: list[str]) -> RawConfig:
            tasks = {"unsupervised": unsupervised | {"repeat": cpc_repeat}}
            tasks["supervised"] = supervised | {"freeze": freeze, "repeat": ctc_repeat}
            return {name: task for name, task in tasks.items() if task["repeat"]}

        stages: list[RawConfig] = []
        if delay > 0:
            stages.append({"updates": delay, "tasks": {"unsupervised": unsupervised}})
        if frozen_updates is None or frozen_updates > 0:
            stages.append({"tasks": joint_tasks([*frozen, "encoder"]), "updates": frozen_updates})
        if frozen_updates is not None:
            stages.append({"tasks": joint_tasks(frozen)})
        return stages
