"""What a recipe takes from the model that it starts from, before it is checked.

Starting a run from all or part of earlier models.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from sonant.corpus.utterance import Utterance
from sonant.model.encoders.base import EncoderSettings
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.file_format import has_redacted_paths, restore_paths
from sonant.model.heads.base import HeadSettings, TextHeadSettings
from sonant.model.io import load_model
from sonant.model.model import Model, ModelSettings, match_parameters
from sonant.text.normalizer import TextPolicy
from sonant.text.orthography import USER_POLICY_KEYS
from sonant.text.tokenizer import CharacterSettings
from sonant.training.autoconfig.defaults import fill_defaults, resolve_text_policy
from sonant.training.config.schema import Recipe
from sonant.training.config.sections import InitSettings
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig, SettingError, merge_configs


def inherit_model_settings(recipe: RawConfig, source: str, is_chosen: bool) -> None:
    """Unless the recipe was chosen, the run has that model's shape. A pretrained encoder is taken
    in any case, to go under the recipe's heads."""
    donor = load_model(source, needs_head=False)
    settings = donor.settings
    if not is_chosen and donor.has_vocabulary:
        _copy_architecture(recipe, settings)
    elif not is_chosen:
        recipe["model"] |= {part: settings.dump()[part] for part in ("frontend", "encoder")}
    if isinstance(settings.encoder, PretrainedSettings) and isinstance(recipe.get("model"), dict):
        for part, usual in (("frontend", "logmel"), ("encoder", "lean")):
            own, theirs = recipe["model"].get(part, {}), settings.dump()[part]
            own = dict(own) if isinstance(own, dict) else {"kind": own}
            kind, width = own.pop("kind", usual), theirs.get("width")
            if kind not in (usual, theirs["kind"]) or own.get("width", width) != width:
                log.info("The %s of %s takes the place of the recipe's %s.", part, source, kind)
                own = {}
            recipe["model"][part] = merge_configs(theirs, own)
        _fit_encoder_depth(recipe["model"]["encoder"], settings.encoder.layers)


def _fit_encoder_depth(encoder: RawConfig, depth: int) -> None:
    """A recipe for a deeper model reads this one's layers at the same shares of its height."""
    layers, mix = encoder.get("layers"), encoder.get("mix")
    if isinstance(layers, int) and layers > depth and isinstance(mix, list | tuple):
        moved = sorted({math.ceil(one * depth / layers) for one in mix if isinstance(one, int)})
        encoder |= {"layers": depth, "mix": moved if len(moved) > 1 else []}
        log.info("That encoder has only %d layers, so the recipe reads lower ones.", depth)


def _copy_architecture(recipe: RawConfig, settings: ModelSettings) -> None:
    if settings.heads.keys() != recipe["model"]["heads"].keys():
        trained = [name for name, head in settings.heads.items() if not head.needs_masks]
        recipe["losses"] = dict.fromkeys(trained, 1 / len(trained))
    # Its search was tuned for an LM that the new run will not have.
    decode = {
        key: settings.decode.dump()[key] for key in ("head", "chunk_seconds", "pause_seconds")
    }
    # The rest of the text policy is inferred again, since the new text may have other letters.
    text = {key: settings.text.dump()[key] for key in USER_POLICY_KEYS}
    recipe["model"] = settings.dump() | {"decode": decode, "text": text}


_NEW_PARAMETER_PATTERN = re.compile(r"^encoder\.(top|mix)\b|adapter")


class WarmStart:
    """What a new run takes from its `init`, from its `units_of`, and from the files heads name."""

    def __init__(self, recipe: Recipe) -> None:
        self._init, self._init_model = (
            recipe.init,
            load_model(recipe.init.model, needs_head=False) if recipe.init else None,
        )
        if self._init_model and has_redacted_paths(stored := self._init_model.settings.dump()):
            self._init_model.settings = ModelSettings.parse(
                restore_paths(stored, recipe.model.dump())
            )
        self._loaded_heads = (
            _fully_loaded_heads(self._init_model, self._init)
            if self._init_model and self._init
            else {}
        )
        self.borrowed_inventories: dict[str, RawConfig] = {}
        """The inventories that come from `units_of`, by head."""

    def resolve_recipe(self, recipe: Recipe, utterances: Sequence[Utterance]) -> Recipe:
        """With the settings that follow from all those, and a text policy that suits both them
        and the training utterances."""
        if recipe.units_of:
            recipe, self.borrowed_inventories = _borrow_tokenizer(
                recipe, load_model(recipe.units_of)
            )
        implied = {
            name: head.defaults_from_files()
            for name, head in recipe.model.heads.items()
            # A head that is taken just as it is needs no file, and they may be gone.
            if name not in self._loaded_heads or head.dump() != self._loaded_heads[name].dump()
        }
        recipe = fill_defaults(recipe, {"model": {"heads": implied}})
        recipe = resolve_text_policy(recipe, utterances, self._init_model)
        if self._init_model:
            recipe = fill_defaults(recipe, _inherited_defaults(self._init_model, recipe.model))
            _check_pretrained(self._init_model.settings.encoder, recipe)
            _convert_vocabulary_case(self._init_model, recipe.model.text)
        return recipe

    def inherited_inventory(
        self, name: str, wanted: ModelSettings, utterances: Sequence[Utterance]
    ) -> RawConfig | None:
        """Lent units, or the donor's with any letters that the new text adds: those of its head of
        this name, or else of one like it, so that the two can search together."""
        donor, head = self._init_model, wanted.heads[name]
        if name in self.borrowed_inventories or not donor:
            return self.borrowed_inventories.get(name)
        for other in sorted(donor.heads, key=lambda other: other != name):
            inventory, meaning = (
                donor.inventories[other],
                _inventory_key(donor.settings.heads[other]),
            )
            is_alike = meaning == _inventory_key(head) and inventory.get("symbols", True)
            if is_alike and (inherited := head.reuse_inventory(inventory, utterances, wanted.text)):
                return inherited
        return None

    def pretrained_search_heads(self, inventories: Mapping[str, RawConfig]) -> list[str]:
        """The heads that come trained, and that took part in the donor's search."""
        partners = self._init_model.settings.decode.partners if self._init_model else None
        return [
            name
            for name in self._unchanged_heads(inventories)
            if partners is None or name in partners
        ]

    def load_weights(self, model: Model) -> None:
        if self._init_model and self._init:
            _copy_weights(self._init_model, model, self._init)
        whole = self._unchanged_heads(model.inventories)
        for name in model.heads:
            model.head(name).load_init_weights(whole.get(name))

    def _unchanged_heads(self, inventories: Mapping[str, RawConfig]) -> dict[str, HeadSettings]:
        return {
            name: head
            for name, head in self._loaded_heads.items()
            if self._init_model and _has_same_classes(self._init_model, name, inventories)
        }


def _inherited_defaults(donor: Model, wanted: ModelSettings) -> RawConfig:
    """The donor's settings, as a proposal for what a recipe leaves open."""
    settings = donor.settings.dump()
    if wanted.encoder.kind != donor.settings.encoder.kind:
        settings["encoder"] = {
            key: settings["encoder"][key] for key in ("width", "layers", "stride")
        }
    heads = {name: {"decoder": one.get("decoder", {})} for name, one in settings["heads"].items()}
    parts = {part: settings[part] for part in ("frontend", "encoder")}
    return {"model": parts | {"heads": heads}}


def _check_pretrained(theirs: EncoderSettings, recipe: Recipe) -> None:
    own = recipe.model.encoder
    if not (isinstance(theirs, PretrainedSettings) and isinstance(own, PretrainedSettings)):
        return
    if own.layers > theirs.layers:
        reason = f"the pretrained encoder has only {theirs.layers}. For more, add a top."
        raise SettingError(("model", "encoder", "layers"), reason)
    if own.adapter_rank > theirs.adapter_rank and recipe.init and recipe.init.train_layers == 0:
        reason = "with 0, the new adapters would not learn. Raise it, or leave out adapter_rank."
        raise SettingError(("init", "train_layers"), reason)


def _convert_vocabulary_case(donor: Model, policy: TextPolicy) -> None:
    """A letter keeps its weights in the other case."""
    if policy.case in (donor.settings.text.case, "keep"):
        return
    for name, head in donor.settings.heads.items():
        if isinstance(head, TextHeadSettings) and isinstance(head.units, CharacterSettings):
            symbols = [policy.fold(one) for one in donor.inventories[name]["symbols"]]
            if len(set(symbols)) == len(symbols):
                donor.inventories[name] = donor.inventories[name] | {"symbols": symbols}


def _fully_loaded_heads(donor: Model, init: InitSettings) -> dict[str, HeadSettings]:
    """The donor's heads of which every weight is asked for."""
    offered = donor.state_dict().keys()
    left = offered - match_parameters(offered, init.parts, "init")
    heads = donor.settings.heads
    return {
        name: heads[name]
        for name in heads
        if not any(one.startswith(f"heads.{name}.") for one in left)
    }


def _borrow_tokenizer(recipe: Recipe, lender: Model) -> tuple[Recipe, dict[str, RawConfig]]:
    """The recipe with the lender's text policy, and with its units for the heads that write as
    the main one does. Also those heads' inventories."""
    name, heads = lender.settings.main_head, recipe.model.heads
    theirs, main = lender.settings.heads[name], heads[recipe.model.main_head]
    if not isinstance(theirs, TextHeadSettings) or not isinstance(main, TextHeadSettings):
        raise SettingError(("units_of",), "a main head has no units. Leave this out.")
    if main.units.dump() not in (CharacterSettings().dump(), theirs.units.dump()):
        reason = f"the recipe or --lexicon gives {main.units.kind} units already. Keep one of them."
        raise SettingError(("units_of",), reason)
    names = [one for one in heads if _inventory_key(heads[one]) == _inventory_key(main)]
    for units in (None, theirs.units.dump()):  # Its own settings must not mix with theirs.
        recipe = recipe.with_changes({"model": {"heads": {one: {"units": units} for one in names}}})
    policy = lender.settings.text.dump() | recipe.dump_explicit()["model"].get("text", {})
    recipe = recipe.with_changes({"model": {"text": policy}})
    return recipe, dict.fromkeys(names, lender.inventories[name])


def _inventory_key(head: HeadSettings) -> object:
    """The settings that its inventory depends on."""
    return (head.units, head.transcript) if isinstance(head, TextHeadSettings) else head


def _copy_weights(donor: Model, model: Model, init: InitSettings) -> None:
    """Copy what fits by name and shape, and say what did not."""
    offered, own = donor.state_dict(), model.state_dict()
    asked = match_parameters(offered, init.parts, "init")
    if not donor.has_vocabulary:  # Its heads served only to pretrain it.
        asked -= {
            name for name in asked if name.startswith(("heads.", "masking.")) and name not in own
        }
    extended = [
        name for name in model.heads if extend_vocabulary_weights(donor, model, name, offered)
    ]
    # Rows that stand for other symbols must not be copied, even where their number agrees.
    relabelled = tuple(
        f"heads.{name}."
        for name in model.heads
        if name not in extended and not _has_same_classes(donor, name, model.inventories)
    )
    other_units = {name for name in asked if name.startswith(relabelled)}
    unused = asked - own.keys() - other_units
    fitting = asked - other_units - unused
    other_shape = {name for name in fitting if offered[name].shape != own[name].shape}
    if not (copied := fitting - other_shape):
        raise SonantError(
            f"Nothing in {init.model} fits the new model. Leave out the model settings that "
            "differ, and they will be taken from it."
        )
    model.load_state_dict({name: offered[name] for name in copied}, strict=False)
    log.info("Took %d of the model's %d tensors from %s", len(copied), len(own), init.model)
    if donor.settings.frontend != model.settings.frontend:
        log.warning("The frontend differs from that model's, so its weights will fit less well.")
    # What is added to a pretrained encoder is new by its nature, and needs no warning.
    lacking = {
        name for name in own.keys() - offered.keys() if not _NEW_PARAMETER_PATTERN.search(name)
    }
    for names, why in (
        (other_units if donor.has_vocabulary else (), "Started afresh, because the units differ"),
        (other_shape, "Started afresh, because the shapes differ"),
        (lacking, "Started afresh, because the earlier model lacks them"),
        (unused, "Left behind, because the new model has no place for them"),
    ):
        if names:
            log.warning("%s: %s", why, _summarize_names(names, copied))


def extend_vocabulary_weights(
    donor: Model, model: Model, head: str, weights: dict[str, Tensor]
) -> bool:
    """If the head has gained symbols, make room for them in the donor's `weights`. Rows past the
    symbols, such as the blank, stay last."""
    old, new = (one.inventories.get(head, {}).get("symbols", []) for one in (donor, model))
    if not old or new[: len(old)] != old or not (added := len(new) - len(old)):
        return False
    for name, fresh in model.head(head).state_dict(prefix=f"heads.{head}.").items():
        if (given := weights.get(name)) is None or given.ndim != fresh.ndim:
            continue
        for axis, size in enumerate(given.shape):
            if size >= len(old) and fresh.size(axis) == size + added:
                letters, rest = given.split([len(old), size - len(old)], axis)
                # Each starts as the mean of the old ones, and so is never the likeliest.
                means = letters.mean(axis, keepdim=True).repeat_interleave(added, axis)
                given = weights[name] = torch.cat([letters, means, rest], axis)
    log.info(
        "'%s' keeps its %d units, and gains: %s",
        head,
        len(old),
        format_first_few(new[len(old) :], " "),
    )
    return True


def _has_same_classes(donor: Model, head: str, inventories: Mapping[str, RawConfig]) -> bool:
    """Whether the head's outputs stand for the same in both models, if both have it. Another
    lexicon with the same phones changes nothing."""
    both = [one[head] for one in (donor.inventories, inventories) if head in one]
    return both[0].get("symbols", both[0]) == both[-1].get("symbols", both[-1])


def _summarize_names(names: Iterable[str], copied: Collection[str]) -> str:
    """Each by the shortest name, of two words or more, under which nothing was copied."""

    def part(words: list[str]) -> str:
        prefixes = (".".join(words[:depth]) for depth in range(min(2, len(words)), len(words) + 1))
        return next(one for one in prefixes if not any(x.startswith(f"{one}.") for x in copied))

    return ", ".join(sorted({part(name.split(".")) for name in names}))
