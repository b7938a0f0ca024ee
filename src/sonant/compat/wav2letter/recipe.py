"""The recipe that a flagsfile amounts to. A flag that is not given has flashlight's default.

The flags of wav2letter's joint contrastive and CTC trainer. Those ending in 2 are CTC's.

What a flagsfile asks for: a recipe, data and a folder.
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
from sonant.training.config.loader import RecipeBuilder
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig
from sonant.utils.text_files import UTF8_ONLY, read_lines

_NEVER = 2**31 - 1  # flashlight's defaults for "never" are at least this.
_MIN_PLAUSIBLE_UPDATES = 1000
_OPTIMIZERS = "sgd", "adam", "amsgrad", "rmsprop", "adadelta", "adagrad"


class FlagsConverter:
    train_flag = "train"
    """The flag that names the transcribed data."""
    default_features = "mfsc"

    def __init__(self, flags: FlagsFile) -> None:
        self._flags, self.builder = flags, RecipeBuilder()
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
        self.builder.set(tuple(key.split(".")), value, self._flags.location(*flags))

    def _copy_flag(self, key: str, flag: str, usual: Any, scale: float = 1) -> Any:
        value = self._flags.get(flag, usual)
        self._set(key, value if scale == 1 else value * scale, flag)
        return value

    def _criterion(self) -> str:
        return self._flags.get_choice("criterion", "asg", "ctc", "cpc")

    def _set_frontend(self) -> None:
        flags, kinds = (
            self._flags,
            {"mfsc": "mfsc", "mfcc": "mfcc", "pow": "power", "raw": "waveform"},
        )
        # Before there was --features_type, each had a flag, and with none the input was raw.
        older = {name: flags.get(name, False) for name in ("mfsc", "mfcc", "pow")}
        usual = "raw" if flags.location(*older) != str(flags.path) else self.default_features
        usual = next(filter(older.get, older), usual)
        kind = kinds[flags.get_choice("features_type", usual, *kinds.keys() - {usual})]
        self._set("model.frontend.kind", kind)
        rate = self._copy_flag("model.frontend.sample_rate", "samplerate", 16_000)
        self._copy_flag("model.frontend.channels", "channels", 1)
        self._hop, self._bins = 1 / max(rate, 1), 1
        if kind != "waveform":
            self._copy_flag("model.frontend.window_seconds", "framesizems", 25, 0.001)
            self._hop = (
                self._copy_flag("model.frontend.hop_seconds", "framestridems", 10, 0.001) / 1000
            )
            self._bins = 257
        if kind in ("mfsc", "mfcc"):
            self._bins = self._copy_flag("model.frontend.bins", "filterbanks", 80)
            self._copy_flag("model.frontend.floor", "melfloor", 1.0)
            self._copy_flag("model.frontend.deltas", "devwin", 0)
            self._copy_flag("model.frontend.low_hz", "lowfreqfilterbank", 0)
            if flags.get("highfreqfilterbank", -1) > 0:
                self._copy_flag("model.frontend.high_hz", "highfreqfilterbank", -1)
        if kind == "mfcc":
            self._copy_flag("model.frontend.coefficients", "mfcccoeffs", 13)
        sides = "localnrmlleftctx", "localnrmlrightctx"
        if any(context := [flags.get(side, 0) * self._hop for side in sides]):
            self._set("model.frontend", {"normalise": "local", "context_seconds": context}, *sides)

    def _set_encoder(self) -> None:
        if not (arch := self._flags.get_path("arch", "archdir")):
            raise SonantError(f"{self._flags.path} names no network. Add --arch=FILE.")
        self._set("model.encoder", {"kind": "arch", "file": str(arch)}, "arch")

    def _set_main_head(self) -> None:
        flags, head = self._flags, f"model.heads.{self._head}"
        self._set(
            head, {"kind": self._head, "units": self._tokenizer_settings()}, "tokens", "lexicon"
        )
        norm = flags.get_choice("onorm", "none", "input", "target")
        self._set(
            f"{head}.normalise",
            f"root_{norm}" if norm != "none" and flags.get("sqnorm", False) else norm,
        )
        self._set("losses", {self._head: 1})
        if self._head == "asg":
            self._copy_flag(f"{head}.replabels", "replabel", 0)
            self._copy_flag(f"{head}.diagonal", "transdiag", 0.0)
            token = flags.get("surround", "")
            self._set(
                f"{head}.surround", bool(token) and (token == self._separator or token), "surround"
            )

    def _tokenizer_settings(self) -> RawConfig:
        flags = self._flags
        tokens, lexicon = (
            flags.get_path("tokens", "tokensdir", "tokens.txt"),
            flags.get_path("lexicon"),
        )
        self._separator = separator = flags.get("wordseparator", "|")
        flags.get("usewordpiece", False)  # The tokens themselves show that.
        names = list(itertools.chain(*read_token_file(tokens))) if tokens else []
        words = read_token_lexicon(lexicon) if lexicon else {}
        units: RawConfig = {
            "lexicon": lexicon and str(lexicon),
            "sample": flags.get("sampletarget", 0.0),
        }
        if lacking := set(" ".join(itertools.chain(*words.values())).split()) - set(names):
            listed = format_first_few(sorted(lacking), " ")
            raise SonantError(
                f"{flags.location('lexicon')}: it has tokens that {tokens} lacks: {listed}"
            )
        has_gap = bool(separator) and any(name.startswith(separator) for name in names)
        if not has_gap and all(own == [word] for word, own in words.items()):
            return {"kind": "phone"}  # The transcripts are in phones, as TIMIT's are.
        spelt = [
            "".join(own[0].split()).replace(separator, "") == word for word, own in words.items()
        ]
        if not has_gap or 2 * sum(spelt) < len(spelt):
            self._set("model.text.case", detect_vocabulary_case(list(words)))
            return units | {"kind": "phone", "keep_stress": True, "separator": separator}
        self._word_lexicon = lexicon
        # Its text is normalised already, and version 1 of the policy then changes none of it.
        kept = {"punctuation": "keep", "tags": "keep", "version": 1}
        self._set("model.text", {"case": detect_vocabulary_case(names), **kept})
        return units | {"kind": "tokens", "file": tokens and str(tokens), "separator": separator}

    def _optimizer_settings(
        self, flag: str, rate: float, momentum: float, decay: float, usual: str = "sgd"
    ) -> RawConfig:
        get = self._flags.get
        kind = self._flags.get_choice(flag, usual, *(one for one in _OPTIMIZERS if one != usual))
        own: RawConfig = {"kind": kind, "lr": rate, "weight_decay": decay}
        if kind == "sgd":
            return own | {"momentum": momentum}
        if kind in ("adam", "amsgrad"):
            own |= {"kind": "adamw", "betas": [get("adambeta1", 0.9), get("adambeta2", 0.999)]}
            own["amsgrad"] = kind == "amsgrad"
        elif kind != "adagrad":
            own["rho" if kind == "adadelta" else "alpha"] = get("optimrho", 0.9)
        return own | {"eps": get("optimepsilon", 1e-8)}

    def _set_optimization(self) -> None:
        get = self._flags.get
        rate, is_sgd = get("lr", 1.0), get("netoptim", "sgd") == "sgd"
        network = self._optimizer_settings(
            "netoptim", rate, is_sgd and get("momentum", 0.0), get("weightdecay", 0.0)
        )
        self._set("optimizer", network, "lr", "netoptim")
        self._set("clip_norm", get("maxgradnorm", 0.0) or None, "maxgradnorm")
        schedule: RawConfig = {"kind": "flashlight", "warmup": get("warmup", 1)}
        if get("lrcosine", False):
            schedule["cosine"] = True
        elif (step := self._update_count("stepsize")) and (factor := get("gamma", 1.0)) != 1:
            schedule |= {"factor": factor, "every": step}
        if (epoch := get("lr_decay", _NEVER)) < _NEVER:
            schedule |= {
                "halve_at": epoch,
                "halve_every": min(get("lr_decay_step", _NEVER), _NEVER),
            }
        self._set("schedule", schedule, "stepsize", "gamma", "lr_decay", "warmup")
        if self._head != "asg":
            return

        def groups(rate: float) -> list[RawConfig]:
            return [
                {
                    "match": ["*.transitions"],
                    "optimizer": self._optimizer_settings("critoptim", rate, 0, 0),
                }
            ]

        self._set("groups", groups(own_rate := get("lrcrit", 0.0)), "lrcrit", "critoptim")
        if (updates := get("linseg", 0)) > 0:
            rates = get("linlr", -1.0), get("linlrcrit", -1.0)
            task = {
                "losses": {"asg.linseg": 1},
                "optimizer": {"lr": rate if rates[0] < 0 else rates[0]},
                "groups": groups(own_rate if rates[1] < 0 else rates[1]),
            }
            stages = [{"updates": updates, "tasks": {"linseg": task}}, {"tasks": {"main": {}}}]
            self._set("stages", stages, "linseg")

    def _update_count(self, flag: str) -> int | None:
        if not 0 < (count := self._flags.get(flag, 0)) < _NEVER:
            return None
        if count < _MIN_PLAUSIBLE_UPDATES:
            log.warning(
                "%s counts updates. In wav2letter's first releases it counted epochs.",
                self._flags.location(flag),
            )
        return count

    def _set_augmentation(self) -> None:
        flags, get = self._flags, self._flags.get

        def from_update(flag: str, probability: Any) -> Any:
            late = {"kind": "constant", "value": probability, "delay": get(flag, 0), "clock": "run"}
            return late if late["delay"] > 0 else probability

        if path := flags.get_path("sfx_config"):
            for number, effect in enumerate(read_sound_effects(path, flags.resolve_path), start=1):
                effect["probability"] = from_update("sfx_start_update", effect["probability"])
                self.builder.set(("augment", f"effect{number}"), effect, str(path))
        if get("saug_start_update", -1) >= 0:
            masks = {
                "probability": from_update("saug_start_update", 1.0),
                "frequency_masks": get("saug_fmaskn", 2),
                "frequency_share": min(get("saug_fmaskf", 27) / max(self._bins, 1), 1)
                * (self._bins > 1),
                "time_masks": get("saug_tmaskn", 2),
                "time_masks_per_second": 0,
                "time_seconds": get("saug_tmaskt", 100) * self._hop,
                "time_share": get("saug_tmaskp", 1.0),
            }
            self._set("augment.specaugment", masks, "saug_start_update")

    def _set_run_options(self) -> None:
        flags = self._flags
        if "dynamic" in flags.get_choice(
            "batching_strategy", "none", "rand", "dynamic", "randdynamic"
        ):
            self._copy_flag("batch.seconds", "batching_max_duration", 0, 0.001)
        else:
            self._copy_flag("batch.utterances", "batchsize", 1)
        self._set("batch.order", "fixed" if flags.get("noresample", False) else "shuffled")
        self._set("seed", abs(flags.get("seed", 0)), "seed")
        self._set("budget.updates", self._update_count("iter"), "iter")
        every = flags.get("reportiters", 0) or "1 epoch"
        self._set("validation.every", every, "reportiters")
        self._set("checkpoints.every", every if flags.get("itersave", False) else None, "itersave")

    def _set_decoding(self) -> None:
        """With no LM named, training makes and tunes one, as it always does."""
        flags, get = self._flags, self._flags.get
        if not (lm := flags.get_path("lm")):
            return
        flags.get_choice("lmtype", "kenlm"), flags.get_choice("decodertype", "wrd")
        self._set("lm.file", str(lm), "lm")
        unknown = get("unkscore", -math.inf)
        is_open = not get("uselexicon", True) or unknown > -math.inf
        if self._word_lexicon and get("uselexicon", True):
            self._set("lm.lexicon", str(self._word_lexicon), "lexicon")
        search = {
            "kind": "beam",
            "size": get("beamsize", 2500),
            "threshold": get("beamthreshold", 25.0),
            "lm_weight": get("lmweight", 0.0),
            "word_score": get("wordscore", 0.0),
            "silence_score": get("silscore", 0.0),
            "unknown_score": unknown if unknown > -math.inf else 0,
            "vocabulary": "open" if is_open else "closed",
            "merge": "logadd" if get("logadd", False) else "max",
            "smearing": flags.get_choice("smearing", "none", "max", "logadd"),
        }
        self._set("model.decode.search", search, "lm")


_SCHEDULES = "linear", "constant", "inv_sqrt", "step", "custom"


class CpcFlagsConverter(FlagsConverter):
    train_flag, default_features = "train2", "raw"

    def _criterion(self) -> str:
        return self._flags.get_choice("criterion2", "ctc")

    def _set_encoder(self) -> None:
        flags = self._flags
        names = flags.get("arch", "").split(",")
        if len(names) != 3 or self._bins != 1:
            raise SonantError(
                f"{flags.location('arch')}: this trainer reads samples through three files. Give it "  # noqa: E501
                "--features_type=raw and --arch=ENCODER,CONTEXT,PREDICT."
            )
        encoder, context, predict = (
            flags.resolve_path(one.strip(), flags.location("arch")) for one in names
        )
        codes = [
            line.split()[0]
            for _, line in read_lines(predict, UTF8_ONLY)
            if not line.startswith("#")
        ]
        if [code for code in codes if code not in ("V", "RO")] != ["L"]:
            raise SonantError(f"{predict}: the CTC head is one L line. Move the rest to {context}.")
        self._set("model.frontend", {"file": str(encoder)}, "arch")
        self.builder.document["model"]["frontend"]["kind"] = "arch"
        self._set("model.encoder", {"kind": "arch", "file": str(context)}, "arch")
        for key, flag, usual in (
            ("frontend.width", "codedim", 0),
            ("frontend.gradient_scale", "grad_mult_feat", 0.1),
            ("frontend.dropout", "dropout_feat", 0.1),
            ("encoder.project", "contextdim", 0),
            ("masking.probability", "maskprob", 0.15),
            ("masking.span", "masklength", 1),
        ):
            self._copy_flag(f"model.{key}", flag, usual)
        self._set("model.decode.head", "ctc")
        self._set("model.heads.contrastive.kind", "contrastive")
        self._copy_flag("model.heads.contrastive.width", "mutualdim", 0)
        self._copy_flag("model.heads.contrastive.temperature", "temperature", 0.05)
        self._copy_flag("model.heads.contrastive.negatives", "nnegativesamples", 10)
        if mapping := flags.get_path("mtllossmapping"):
            head = {
                "kind": "classifier",
                "classes": [line for _, line in read_lines(mapping, UTF8_ONLY)],
            }
            self._set("model.heads.category", head, "mtllossmapping")
        if earlier := flags.get_path("pretrainmodel"):
            parts = ["frontend", "masking", "encoder", "heads.contrastive"]
            self._set("init", {"model": str(earlier), "parts": parts}, "pretrainmodel")

    def _set_optimization(self) -> None:
        get = self._flags.get
        shared = {"category": get("mtllossweight", 0.5)} if get("mtllossmapping", "") else {}
        unsupervised, supervised = (
            self._task_settings("", "", get("lr", 1.0)),
            self._task_settings("2", "sup", get("lr2", 0.0)),
        )
        losses = {"contrastive": 1, "contrastive.penalty": get("l2_enc_pen", 0.0)}
        own = self._optimizer_settings("critoptim", get("lrcrit", 0.0), 0, 0)
        unsupervised |= {"data": "unlabelled", "losses": losses | shared}
        unsupervised["groups"] = [
            {
                "match": ["masking", "heads.contrastive", *(f"heads.{name}" for name in shared)],
                "optimizer": own,
            }
        ]
        supervised["losses"] = {"ctc": 1} | shared
        delay = get("supdelay", 0)
        supervised["schedule"]["delay"] = delay
        if get("use_saug", False):
            start = {"kind": "constant", "clock": "run", "delay": delay + get("saug_warmup", 0)}
            supervised["mask"] = start | {"value": get("saug_maskprob", 0.05)}
        if size := get("supbatchsize", 0):
            supervised["batch"] = {"utterances": size}
        self._set(
            "stages",
            self._stage_settings(unsupervised, supervised, delay),
            "unsupdates",
            "supdates",
        )

    def _task_settings(self, suffix: str, prefix: str, rate: float) -> RawConfig:
        get, kind = self._flags.get, self._flags.get_choice("lr_sched", *_SCHEDULES)
        flag, kind = f"netoptim{suffix}", "constant" if prefix and kind == "custom" else kind
        optimizer = self._optimizer_settings(
            flag, rate, get("momentum", 0.0), get("weightdecay", 0.0), "adam" if suffix else "sgd"
        )
        schedule: RawConfig = {"kind": kind, "clock": "run", "warmup": get(f"{prefix}warmup", 0)}
        schedule |= {"hold": get(f"{prefix}hold", 0)} if kind != "constant" else {}
        schedule |= {"final": get("lr_ld_final", 0.0)} if kind in ("linear", "custom") else {}
        schedule |= {"every": get("lr_step_decay", 0)} if kind == "step" else {}
        clip = get(f"maxgradnorm{suffix}", 0.0) or get("maxgradnorm", 0.0) or None
        return {"optimizer": optimizer, "schedule": schedule, "clip_norm": clip}

    def _stage_settings(
        self, unsupervised: RawConfig, supervised: RawConfig, delay: int
    ) -> list[RawConfig]:
        get = self._flags.get
        turns = get("unsupdates", 0) * (not get("twostage", False)), get("supdates", 0)
        if not any(turns):
            raise SonantError(
                f"{self._flags.location('supdates')}: there are no updates. Add --supdates=1."
            )
        frozen = ["masking", *["frontend"] * (not get("trainencoder", False))]
        held = get("freeze", 0) - 1 if get("traincontext", False) else None

        def joint(parts: list[str]) -> RawConfig:
            tasks = {"unsupervised": unsupervised, "supervised": supervised | {"freeze": parts}}
            pairs = zip(tasks.items(), turns, strict=True)
            return {
                "tasks": {name: task | {"repeat": count} for (name, task), count in pairs if count}
            }

        stages = [{"updates": delay, "tasks": {"unsupervised": unsupervised}}] * (delay > 0)
        if held is None or held > 0:
            stages.append(joint([*frozen, "encoder"]) | {"updates": held})
        return stages + [joint(frozen)] * (held is not None)


class ConvertedFlags(NamedTuple):
    builder: RecipeBuilder
    train: list[Path]
    valid: dict[str, Path]
    limits: RawConfig
    """On each training utterance."""
    out: Path | None


def convert_flagsfile(
    path: Path, needs_train: bool, needs_valid: bool, needs_out: bool
) -> ConvertedFlags:
    """The command line wins, so flags that it replaces are not looked into."""
    flags = FlagsFile(path)
    recipe = (CpcFlagsConverter if flags.get("criterion", "") == "cpc" else FlagsConverter)(flags)
    train = [file for _, file in _list_files(flags, recipe.train_flag)] if needs_train else []
    if any("unsupervised" in one["tasks"] for one in recipe.builder.document.get("stages", ())):
        for at, (_, file) in enumerate(_list_files(flags, "train")):
            source = {"path": str(file), "mix_into": "unlabelled" if at else None}
            recipe.builder.set(("data", f"unlabelled{at or ''}"), source, flags.location("train"))
    valid: dict[str, Path] = {}
    for tag, file in _list_files(flags, "valid") if needs_valid else ():
        valid[f"{tag}{len(valid) + 1}" if tag in valid else tag] = file
    folder, name = flags.get("rundir", ""), flags.get("runname", "")
    out = Path(folder, name).expanduser() if needs_out and (folder or name) else None
    if out and re.search(r"\[.*\]", str(out)):
        raise SonantError(
            f"{flags.location('rundir')}: fill in what is in brackets, or pass --out."
        )
    limits = {
        ours: value * scale
        for theirs, ours, scale in (
            ("minisz", "min_seconds", 0.001),
            ("maxisz", "max_seconds", 0.001),
            ("mintsz", "min_characters", 1),
            ("maxtsz", "max_characters", 1),
        )
        if 0 < (value := flags.get(theirs, 0)) < _NEVER
    }
    for replaced in ("train", recipe.train_flag, "valid", "datadir"):
        flags.get(replaced, "")
    if flags.unused:
        log.warning("%s: flags that mean nothing here: %s", path, " ".join(flags.unused))
    return ConvertedFlags(recipe.builder, train, valid, limits, out)


def _list_files(flags: FlagsFile, name: str) -> list[tuple[str, Path]]:
    """Each list file, with its tag."""
    lists = []
    for entry in filter(None, map(str.strip, flags.get(name, "").split(","))):
        tagged = re.fullmatch(r"([^:/\\]{2,}):(.+)", entry)
        tag, file = tagged.groups() if tagged else (Path(entry).stem, entry)
        path = flags.resolve_path(
            os.path.join(flags.get("datadir", ""), file), flags.location(name)
        )
        lists.append((re.sub(r"^(-|(?=train$))|[^\w-]", "_", tag)[:50], path))
    return lists
