"""Starting a run from all or part of an earlier model."""

from collections.abc import Iterable, Sequence

from sonant.console import log
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.model.heads.base import HeadSettings, TextHeadSettings
from sonant.model.model import Model, ModelSettings, select_names
from sonant.settings import Document, SettingError
from sonant.training.plan import fill
from sonant.training.recipe import InitSettings, Recipe


def settings_of(donor: Model, wanted: ModelSettings) -> Document:
    """The donor's settings, as a proposal for what a recipe leaves open."""
    settings = donor.settings.dump()
    if wanted.encoder.kind != donor.settings.encoder.kind:
        settings["encoder"] = {
            key: settings["encoder"][key] for key in ("width", "layers", "stride")
        }
    heads = {name: {"decoder": one.get("decoder", {})} for name, one in settings["heads"].items()}
    parts = {part: settings[part] for part in ("text", "frontend", "encoder")}
    return {"model": parts | {"heads": heads}}


def whole_heads(donor: Model, recipe: Recipe) -> set[str]:
    """The heads that are to be taken just as they are, and so need no file that they name."""
    assert recipe.init
    offered = donor.state_dict().keys()
    left = offered - select_names(offered, recipe.init.parts, "init")
    return {
        name
        for name, head in recipe.model.heads.items()
        if name in donor.heads
        and head.dump() == donor.settings.heads[name].dump()
        and not any(one.startswith(f"heads.{name}.") for one in left)
    }


def borrow_units(recipe: Recipe, lender: Model) -> tuple[Recipe, dict[str, Document]]:
    """The recipe with the lender's text policy, and with its units for the heads that write as
    the main one does. Also those heads' inventories."""
    name, heads = lender.settings.main_head, recipe.model.heads
    theirs, main = lender.settings.heads[name], heads[recipe.model.main_head]
    if not isinstance(theirs, TextHeadSettings) or not isinstance(main, TextHeadSettings):
        raise SettingError(("units_of",), "a main head has no units. Leave this out.")
    names = [one for one in heads if _meaning(heads[one]) == _meaning(main)]
    for units in (None, theirs.units.dump()):  # Its own settings must not mix with theirs.
        recipe = recipe.changed({"model": {"heads": {one: {"units": units} for one in names}}})
    recipe = fill(recipe, {"model": {"text": lender.settings.text.dump()}})
    return recipe, dict.fromkeys(names, lender.inventories[name])


def inventory_of(
    donor: Model, name: str, wanted: ModelSettings, utterances: Sequence[Utterance]
) -> Document | None:
    """The units of the donor's head of this name, if they can spell the new transcripts."""
    head, inventory = wanted.heads[name], donor.inventories.get(name)
    if inventory is None or _meaning(donor.settings.heads[name]) != _meaning(head):
        return None
    return inventory if head.covers(inventory, utterances, wanted.text) else None


def _meaning(head: HeadSettings) -> object:
    """The settings that its inventory depends on."""
    return (head.units, head.transcript) if isinstance(head, TextHeadSettings) else head


def copy_weights(donor: Model, model: Model, init: InitSettings) -> None:
    """Copy what fits by name and shape, and say what did not."""
    offered, own = donor.state_dict(), model.state_dict()
    asked = select_names(offered, init.parts, "init")
    # Rows that stand for other symbols must not be copied, even where their number agrees.
    relabelled = tuple(
        f"heads.{name}."
        for name, inventory in model.inventories.items()
        if _classes(donor.inventories.get(name, inventory)) != _classes(inventory)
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
    for names, why in (
        (other_units, "Started afresh, because the units differ"),
        (other_shape, "Started afresh, because the shapes differ"),
        (own.keys() - offered.keys(), "Started afresh, because the earlier model lacks them"),
        (unused, "Left behind, because the new model has no place for them"),
    ):
        if names:
            log.warning("%s: %s", why, _parts(names))


def _classes(inventory: Document) -> object:
    """What a head's outputs stand for. Another lexicon with the same phones changes nothing."""
    return inventory.get("symbols", inventory)


def _parts(names: Iterable[str]) -> str:
    return ", ".join(sorted({".".join(name.split(".")[:2]) for name in names}))
