"""The student's recipe: what it inherits from the teacher, and a size that keeps it fast."""

from collections.abc import Sequence
from pathlib import Path

from sonant.corpus.utterance import Durations
from sonant.model.model import Model
from sonant.training.autoconfig import sizing
from sonant.training.config.loader import RecipeBuilder, preset_path
from sonant.training.config.schema import Recipe
from sonant.training.distill.folder import Request, overrides_as_text
from sonant.utils.devices import choose_device
from sonant.utils.errors import SonantError
from sonant.utils.files import absolute_data_path
from sonant.utils.settings import RawConfig

DEFAULT_PRESET = "ctc"
"""It is always named, since `sonant.train` may otherwise choose a large pretrained encoder."""
_LARGEST_WIDTH, _LARGEST_LAYERS = 128, 6
"""The largest size that the plan may ask of a student's encoder, which may then trade width for
depth. A student is meant to be small and fast, however much audio it learns from."""


def inherited_settings(teacher: Model, recipe: RawConfig, request: Request) -> RawConfig:
    """Return the overrides that give the student its teacher's text policy, LM text and lexicon.

    `recipe` is the teacher's, and is empty if it has no run folder. The teacher's `lm.all_ngrams`
    is not inherited, since a student is made to be handed out.
    """
    settings: RawConfig = {"model.text": teacher.settings.text.dump()}
    if teacher.text_head().units.is_phonetic and not request.lexicon:
        settings["units_of"] = request.teacher
    if (new_sentences := recipe.get("validation", {}).get("new_sentences")) is not None:
        settings["validation.new_sentences"] = new_sentences
    lm = recipe.get("lm", {})
    given = {override.partition("=")[0].strip() for override in request.overrides}
    if given & {"lm", "lm.enabled", "lm.file"}:
        return settings
    for key in ("lexicon",) if request.lm_text else ("lexicon", "file", "text"):
        if lm.get(key) and f"lm.{key}" not in given:
            _require_files(lm[key] if key == "text" else [lm[key]], key)
            settings |= {f"lm.{key}": lm[key], "lm.encoding": lm.get("encoding")}
    return settings


def _require_files(paths: Sequence[str], key: str) -> None:
    for path in paths:
        try:
            absolute_data_path(path)
        except SonantError:
            raise SonantError(
                f"The teacher's lm.{key}, {path}, is no longer there. Put it back, or give the "
                f"student another with --set lm.{key}=…, or none with --set lm.{key}=null."
            ) from None


def preview_recipe(request: Request, inherited: RawConfig) -> Recipe:
    """Return the student's recipe without its data, so that a mistake shows before labelling."""
    if request.preset and request.config:
        raise SonantError("Give --preset or --config, not both.")
    if len(request.budget) > 1:
        raise SonantError(f"--{' and --'.join(request.budget)} each give a length. Keep one.")
    builder = RecipeBuilder()
    builder.add_file(Path(request.config or preset_path(request.preset or DEFAULT_PRESET)))
    builder.set(("data", "train"), "the student's data", "AUDIO")
    for unit, amount in request.budget.items():
        builder.set(("budget", unit), amount, f"--{unit}")
    for key in request.hardware.keys() - {"workers"}:
        builder.set((key,), request.hardware[key], f"--{key}")
    builder.apply_overrides(overrides_as_text(inherited) + request.overrides)
    with builder.locating_errors():
        return Recipe.parse(builder.document).check()


def size_limit(recipe: Recipe, durations: Durations, workers: int = 1) -> RawConfig:
    """Return the overrides that keep the encoder small, if the plan might make it larger."""
    if recipe.init or recipe.model.encoder.model_fields_set & {"width", "layers"}:
        return {}
    hardware = sizing.Hardware(choose_device(recipe.device), workers)
    seconds_left = 60 * recipe.budget.minutes if recipe.budget.minutes else None
    proposal = sizing.size_defaults(recipe, durations, seconds_left, hardware)
    encoder, may_stream = recipe.model.encoder, not recipe.model.frontend.validate_streaming()
    largest = encoder.size_defaults(_LARGEST_WIDTH, _LARGEST_LAYERS, may_stream)
    if proposal["model"]["encoder"]["width"] < largest["width"]:
        return {}
    unset = largest.keys() - encoder.model_fields_set
    return {f"model.encoder.{key}": value for key, value in largest.items() if key in unset}
