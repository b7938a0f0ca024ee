"""Starting a run from an earlier model: `--init` for fine-tuning, and `--units-of` for a tokenizer.

The init model gives the recipe its architecture, text policy and vocabulary. The new model gets
every weight that fits by name and shape. A vocabulary can grow by the letters of new transcripts.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from sonant.corpus.hashing import AudioHashes
from sonant.corpus.utterance import Utterance
from sonant.model.file_format import find_model_file, has_redacted_paths, restore_paths
from sonant.model.heads.base import HeadSettings, TextHeadSettings
from sonant.model.io import load_model, read_training_record
from sonant.model.lora_linear import match_quantization
from sonant.model.model import Model, ModelSettings, match_parameters
from sonant.recognition.leakage import get_training_record
from sonant.text.normalizer import TextPolicy
from sonant.text.orthography import USER_POLICY_KEYS, infer_policy
from sonant.text.tokenizer import CharacterSettings
from sonant.training.config.schema import MAX_THREADS, Recipe
from sonant.training.config.sections import InitSettings
from sonant.training.run_dir import Run
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.parallel import torch_threads
from sonant.utils.settings import RawConfig, SettingError, merge_configs

# Parameters that are added to a pretrained encoder or a CTC head, which an init model may lack.
_ADDED_PARAMETERS = re.compile(r"^encoder\.(top|mix|standardizer)\b|adapter|\.crf\.")


class WarmStart:
    """All that a new run takes from earlier models. The methods are in the order of their use.

    `source` is the recipe's `init.model`, or `None` if it has none. Of a Hugging Face model, no
    more than `max_layers` encoder layers are loaded.
    """

    def __init__(self, source: str | None, max_layers: int | None = None) -> None:
        self._source, self._max_layers = source, max_layers
        self._whole_heads: dict[str, HeadSettings] = {}  # Those that `init.parts` takes entirely.
        self.borrowed_inventories: dict[str, RawConfig] = {}
        """The inventories that come from `units_of`, by the name of the head that gets them."""

    @classmethod
    def for_recipe(cls, recipe: Recipe) -> Self:
        """Return the warm start of a recipe that already has its init model's architecture."""
        encoder = recipe.model.encoder
        max_layers = encoder.layers if encoder.is_pretrained else None
        return cls(recipe.init.model if recipe.init else None, max_layers)

    @cached_property
    def model(self) -> Model | None:
        """The init model, which is loaded on first use and kept until `release`."""
        if self._source is None:
            return None
        return load_model(self._source, needs_head=False, max_layers=self._max_layers)

    def inherit_architecture(self, recipe: RawConfig, has_own_model: bool, threads: object) -> None:
        """Edit a recipe that has not yet been validated, to give it the init model's architecture.

        If the user chose a preset or a file, the recipe keeps its own model, except that a
        pretrained encoder always goes under its heads. `threads` is the run's setting.
        """
        # Converting Hugging Face weights takes sums, whose rounding depends on the thread count.
        count = threads if type(threads) is int and 0 < threads <= MAX_THREADS else None
        with torch_threads(count):
            model = self.model
        assert model
        settings, dumped = model.settings, self._inherited_settings(model)
        if not has_own_model and model.has_vocabulary:
            _copy_architecture(recipe, settings)
        elif not has_own_model:
            recipe["model"] |= {part: dumped[part] for part in ("frontend", "encoder")}
        if not settings.encoder.is_pretrained or not isinstance(recipe.get("model"), dict):
            return
        for part, default_kind in (("frontend", "logmel"), ("encoder", "lean")):
            changes, pretrained = recipe["model"].get(part, {}), dumped[part]
            changes = dict(changes) if isinstance(changes, dict) else {"kind": changes}
            kind, width = changes.pop("kind", default_kind), pretrained.get("width")
            is_other_kind = kind not in (default_kind, pretrained["kind"])
            if is_other_kind or changes.get("width", width) != width:
                log.info("The %s of %s replaces the recipe's %s.", part, self._source, kind)
                changes = {}
            recipe["model"][part] = merge_configs(pretrained, changes)
        settings.encoder.fit_recipe(recipe["model"]["encoder"])

    def inherited_hashes(self, run: Run) -> AudioHashes:
        """Return the hashes of the audio that the init model was trained on.

        The run's own models are asked first, since the init model may be gone when it is resumed.
        """
        if self._source is None:
            return AudioHashes()
        for path in (*run.path.glob("checkpoints/*.sonant"), run.model_path):  # The small first.
            with suppress(SonantError):
                record = read_training_record(path) or get_training_record(load_model(path))
                return record.inherited
        if find_model_file(self._source) and self.model:  # A Hugging Face model has no record.
            return get_training_record(self.model).all_trained
        return AudioHashes()

    def select_parts(self, recipe: Recipe) -> None:
        """Note which of the init model's heads the recipe's `init.parts` takes whole."""
        if not self.model or not recipe.init:
            return
        stored = self.model.settings.dump()
        if has_redacted_paths(stored):  # Otherwise the recipe's paths would look like changes.
            self.model.settings = ModelSettings.parse(restore_paths(stored, recipe.model.dump()))
        keys = self.model.state_dict().keys()
        unselected = keys - match_parameters(keys, recipe.init.parts, "init")
        for name, head in self.model.settings.heads.items():
            if not any(key.startswith(f"heads.{name}.") for key in unselected):
                self._whole_heads[name] = head

    def borrow_tokenizer(self, recipe: Recipe) -> Recipe:
        """Give the recipe the text policy and the tokenizer of its `units_of` model, if it has one.

        The tokenizer goes to the main head, and to the heads that are tokenized in the same way.
        """
        if not recipe.units_of:
            return recipe
        lender, heads = load_model(recipe.units_of), recipe.model.heads
        lent, main = lender.settings.heads[lender.settings.main_head], heads[recipe.model.main_head]
        if not isinstance(lent, TextHeadSettings) or not isinstance(main, TextHeadSettings):
            raise SettingError(("units_of",), "a main head has no tokenizer. Leave this out.")
        if main.units.dump() not in (CharacterSettings().dump(), lent.units.dump()):
            reason = f"the recipe or --lexicon gives {main.units.kind} units already. Keep one."
            raise SettingError(("units_of",), reason)
        names = [name for name in heads if _inventory_key(heads[name]) == _inventory_key(main)]
        inventory = lender.inventories[lender.settings.main_head]
        self.borrowed_inventories = dict.fromkeys(names, inventory)
        for units in (None, lent.units.dump()):  # Clear the old keys first, so that none remains.
            changes = {name: {"units": units} for name in names}
            recipe = recipe.with_changes({"model": {"heads": changes}})
        policy = lender.settings.text.dump() | recipe.dump_explicit()["model"].get("text", {})
        return recipe.with_changes({"model": {"text": policy}})

    def head_file_defaults(self, recipe: Recipe) -> RawConfig:
        """Propose what the files that heads name imply, such as the size of word vectors.

        A head that comes whole and unchanged from the init model is skipped: its files may be gone.
        """
        heads = {
            name: head.defaults_from_files()
            for name, head in recipe.model.heads.items()
            if name not in self._whole_heads or head.dump() != self._whole_heads[name].dump()
        }
        return {"model": {"heads": heads}}

    def inherited_text_policy(
        self, texts: Sequence[str], explicit: RawConfig, utterances: Sequence[Utterance]
    ) -> TextPolicy | None:
        """Extend the init model's text policy to new `texts`. The `explicit` keys override it.

        Return `None` if there is no init model, or if it has no vocabulary.
        """
        if not self.model or not self.model.has_vocabulary:
            return None
        old = self.model.settings.text
        chosen = {key: old.dump()[key] for key in USER_POLICY_KEYS}
        extended = infer_policy(texts, chosen | explicit, old.case, old)
        unchanged = TextPolicy.parse(old.dump() | explicit)
        if _can_keep_tokenizer(self.model, utterances, extended):
            return extended
        if _can_keep_tokenizer(self.model, utterances, unchanged):
            log.info("The text policy is that of the earlier model, whose tokenizer cannot grow.")
            return unchanged
        return extended

    def inherit_defaults(self, recipe: Recipe) -> Recipe:
        """Fill the unset keys of the frontend, the encoder and the decoders from the init model."""
        if not self.model or not recipe.init:
            return recipe
        old = self._inherited_settings(self.model)
        encoder = old["encoder"]
        if encoder["kind"] != recipe.model.encoder.kind:
            encoder = {key: encoder[key] for key in ("width", "layers", "stride")}
        if recipe.model.decode.chunk_seconds:
            unfit = [key for key in recipe.model.encoder.whole_utterance_keys if encoder.get(key)]
            encoder = {key: value for key, value in encoder.items() if key not in unfit}
            if unfit:
                message = "A stream cannot use the --init model's %s, so that is left out."
                log.warning(message, " or ".join(unfit))
        heads = {name: {"decoder": head.get("decoder", {})} for name, head in old["heads"].items()}
        proposal = {"frontend": old["frontend"], "encoder": encoder, "heads": heads}
        train_layers = recipe.init.train_layers
        recipe = recipe.with_defaults({"model": proposal})
        recipe.model.encoder.check_init(self.model.settings.encoder, train_layers)
        _convert_vocabulary_case(self.model, recipe.model.text)
        return recipe

    def inherited_inventory(
        self, name: str, settings: ModelSettings, utterances: Sequence[Utterance]
    ) -> RawConfig | None:
        """Return a head's borrowed inventory, or the init model's with any new letters added.

        That is taken from the init model's head of the same name, or else from another with the
        same tokenizer settings, so that the two can decode jointly.
        """
        if name in self.borrowed_inventories or not self.model:
            return self.borrowed_inventories.get(name)
        head, old_heads = settings.heads[name], self.model.settings.heads
        for old_name in sorted(old_heads, key=lambda other: other != name):
            inventory = self.model.inventories[old_name]
            is_alike = _inventory_key(old_heads[old_name]) == _inventory_key(head)
            if not is_alike or not inventory.get("symbols", True):
                continue
            if inherited := head.reuse_inventory(inventory, utterances, settings.text):
                return inherited
        return None

    def search_heads(self, inventories: Mapping[str, RawConfig]) -> list[str]:
        """Return the heads that come fully trained, and took part in the init model's search."""
        partners = self.model.settings.decode.partners if self.model else None
        names = self._trained_heads(inventories)
        return [name for name in names if partners is None or name in partners]

    def load_weights(self, model: Model, init: InitSettings | None) -> None:
        """Copy the init model's weights into `model`, and let each head load any from its files."""
        if self.model and init:
            _copy_weights(self.model, model, init)
        trained = self._trained_heads(model.inventories)
        for name in model.heads:
            model.head(name).load_init_weights(trained.get(name))

    def release(self) -> None:
        """Free the init model's memory."""
        vars(self).pop("model", None)

    def _inherited_settings(self, model: Model) -> RawConfig:
        """Return the init model's settings. The plan is free to quantise a Hugging Face model."""
        settings = model.settings.dump()
        if model.path is None:
            settings["encoder"].pop("int8", None)
        return settings

    def _trained_heads(self, inventories: Mapping[str, RawConfig]) -> dict[str, HeadSettings]:
        """Return the init model's heads that are taken whole, and keep the same outputs."""
        return {
            name: head
            for name, head in self._whole_heads.items()
            if self.model and _has_same_classes(self.model, name, inventories)
        }


def _copy_architecture(recipe: RawConfig, settings: ModelSettings) -> None:
    if settings.heads.keys() != recipe["model"]["heads"].keys():
        supervised = [name for name, head in settings.heads.items() if not head.needs_masks]
        recipe["losses"] = dict.fromkeys(supervised, 1 / len(supervised))
    model = recipe["model"] = settings.dump()
    # The search is dropped, since it was tuned for an LM that the new run will not have.
    kept_keys = "head", "chunk_seconds", "pause_seconds"
    model["decode"] = {key: model["decode"][key] for key in kept_keys}
    # The rest of the text policy is inferred again, since the new text may have other letters.
    model["text"] = {key: model["text"][key] for key in USER_POLICY_KEYS}


def _inventory_key(head: HeadSettings) -> object:
    """Return the settings that a head's inventory depends on."""
    return (head.units, head.transcript) if isinstance(head, TextHeadSettings) else head


def _has_same_classes(old_model: Model, head: str, inventories: Mapping[str, RawConfig]) -> bool:
    """Return whether the head's outputs mean the same in both models, or only one has the head.

    Only the tokens are compared, so another lexicon with the same phones changes nothing.
    """
    if head not in old_model.inventories or head not in inventories:
        return True
    old, new = old_model.inventories[head], inventories[head]
    return bool(old.get("symbols", old) == new.get("symbols", new))


def _can_keep_tokenizer(model: Model, utterances: Sequence[Utterance], policy: TextPolicy) -> bool:
    """Return whether the main head's tokenizer suits the text. Subwords cannot gain new letters."""
    name = model.settings.main_head
    head = model.settings.heads[name]
    if not isinstance(head, TextHeadSettings) or head.units.can_grow:
        return True
    return head.reuse_inventory(model.inventories[name], utterances, policy) is not None


def _convert_vocabulary_case(model: Model, policy: TextPolicy) -> None:
    """Convert the model's letters to the policy's case, so that each keeps its weights."""
    if policy.case in (model.settings.text.case, "keep"):
        return
    for name, head in model.settings.heads.items():
        if isinstance(head, TextHeadSettings):
            model.inventories[name] = head.units.convert_case(model.inventories[name], policy)


def _copy_weights(old_model: Model, model: Model, init: InitSettings) -> None:
    """Copy the weights in `init.parts` that fit by name and shape, and log those that do not."""
    old, new = match_quantization(old_model.state_dict(), model), model.state_dict()
    selected = match_parameters(old, init.parts, "init")
    if not old_model.has_vocabulary:  # Its heads served only to pretrain it, and are not missed.
        selected -= {key for key in selected - new.keys() if key.startswith(("heads.", "masking."))}
    other_classes = set()
    for head in model.heads:
        is_extended = extend_vocabulary_weights(old_model, model, head, old)
        if not is_extended and not _has_same_classes(old_model, head, model.inventories):
            # Rows that stand for other tokens must not be copied, even if their number agrees.
            other_classes |= {key for key in selected if key.startswith(f"heads.{head}.")}
    unused = selected - new.keys() - other_classes
    matched = selected - other_classes - unused
    other_shape = {key for key in matched if old[key].shape != new[key].shape}
    copied = matched - other_shape
    if not copied:
        raise SonantError(
            f"Nothing in {init.model} fits the new model. Leave out the model settings that "
            "differ, and they will be taken from it."
        )
    model.load_state_dict({key: old[key] for key in copied}, strict=False)
    log.info("Took %d of the model's %d tensors from %s", len(copied), len(new), init.model)
    if old_model.settings.frontend != model.settings.frontend:
        log.warning("The frontend differs from that model's, so its weights will fit less well.")
    missing = {key for key in new.keys() - old.keys() if not _ADDED_PARAMETERS.search(key)}
    if not old_model.has_vocabulary:  # No head could have been expected of it.
        missing = {key for key in missing if not key.startswith("heads.")}
    retokenized = other_classes if old_model.has_vocabulary else set()
    for keys, reason in (
        (retokenized, "Initialised at random, because the vocabularies differ"),
        (other_shape, "Initialised at random, because the shapes differ"),
        (missing, "Initialised at random, because the earlier model lacks them"),
        (unused, "Not used, because the new model has no place for them"),
    ):
        if keys:
            log.warning("%s: %s", reason, _summarize_keys(keys, copied))


def extend_vocabulary_weights(
    old_model: Model, model: Model, head: str, weights: dict[str, Tensor]
) -> bool:
    """If the head has gained tokens, add rows for them to the old `weights`, and return `True`.

    Rows after the tokens, such as the blank's, stay last.
    """
    old_tokens = old_model.inventories.get(head, {}).get("symbols", [])
    tokens = model.inventories.get(head, {}).get("symbols", [])
    num_old, num_added = len(old_tokens), len(tokens) - len(old_tokens)
    if not num_old or not num_added or tokens[:num_old] != old_tokens:
        return False
    for key, target in model.head(head).state_dict(prefix=f"heads.{head}.").items():
        if key not in weights or weights[key].ndim != target.ndim:
            continue
        for axis, size in enumerate(weights[key].shape):
            if size >= num_old and target.size(axis) == size + num_added:
                token_rows, rest = weights[key].split([num_old, size - num_old], axis)
                # A new token starts as the mean of the old ones, and so is never the likeliest.
                new_rows = token_rows.mean(axis, keepdim=True).repeat_interleave(num_added, axis)
                weights[key] = torch.cat([token_rows, new_rows, rest], axis)
    added = format_first_few(tokens[num_old:], " ")
    log.info("'%s' keeps its %d tokens, and gains: %s", head, num_old, added)
    return True


def _summarize_keys(keys: Iterable[str], copied: Collection[str]) -> str:
    """List each key's shortest prefix, of two parts or more, under which nothing was copied."""

    def shorten(parts: list[str]) -> str:
        for depth in range(2, len(parts)):
            prefix = ".".join(parts[:depth])
            if not any(key.startswith(f"{prefix}.") for key in copied):
                return prefix
        return ".".join(parts)

    return ", ".join(sorted({shorten(key.split(".")) for key in keys}))
