"""`data augment`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from sonant.cli.options import READ_PLAINLY, Overrides, Plugins, ReadingOptions
from sonant.console import log
from sonant.errors import SonantError

if TYPE_CHECKING:
    from sonant.audio.effects import Effect


def augment(
    data: str,
    /,
    *,
    out: Path,
    effects: Annotated[tuple[str, ...], Parameter(name="--effect")] = (),
    config: Path | None = None,
    overrides: Overrides = (),
    count: int = 3,
    seed: int = 0,
    plugins: Plugins = (),
    reading: ReadingOptions = READ_PLAINLY,
) -> None:
    """Write examples of the sound effects, to listen to.

    Args:
        data: A recording or a corpus.
        out: A new folder.
        effects: An effect's name. By default, those of a recipe or --set, or all but background.
        config: A recipe, whose effects are taken.
        count: How many utterances; 3 by default.
        seed: Seeds the effects' draws.
    """
    from sonant.corpus.audition import write_examples
    from sonant.corpus.inputs import list_inputs
    from sonant.corpus.utterance import warn_of
    from sonant.plugins import load_plugins

    if count < 1:
        raise SonantError("--count must be at least 1.")
    load_plugins(plugins)
    chosen = _effects(effects, config, overrides)
    utterances, problems = list_inputs([data], reading.reading())
    warn_of(problems, "Entries left out")
    log.info("Wrote %d files.", write_examples(utterances, chosen, out, count, seed))
    print(out)


def _effects(
    names: tuple[str, ...], config: Path | None, overrides: tuple[str, ...]
) -> dict[str, "Effect"]:
    from sonant.audio.effects import Effect
    from sonant.training.documents import Draft
    from sonant.training.recipe import TaskDefaults

    draft = Draft()
    if config:
        draft.add_file(config)
    if stray := next((one for one in overrides if not one.startswith("augment.")), None):
        raise SonantError(f"--set {stray}: only the keys under augment matter here.")
    if not (names or config or overrides):
        kinds = {name: one for name, one in Effect.kinds.items() if issubclass(one, Effect)}
        names = tuple(name for name, one in kinds.items() if "source" not in one.model_fields)
    for name in names:
        draft.set(("augment", name), {}, "--effect")
    draft.override(overrides)
    with draft.blame():
        every = TaskDefaults.parse({"augment": draft.document.get("augment", {})}).augment
    chosen = {name: one for name, one in every.items() if isinstance(one, Effect)}
    if silent := [name for name in every if name not in chosen]:
        log.warning("These change features, and cannot be heard: %s", ", ".join(silent))
    if not chosen:
        raise SonantError("There is no effect to apply. Name one, such as --effect reverb.")
    return chosen
