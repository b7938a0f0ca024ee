"""Examples of sound effects, to listen to."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sonant.audio.effects import Effect
from sonant.audio.io import Audio, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance, format_problems, log_problems
from sonant.utils.errors import SonantError
from sonant.utils.files import UniqueFileNames, atomic_write, staged_dir
from sonant.utils.seeds import derive_rng
from sonant.utils.spreadsheets import write_csv


def write_effect_previews(
    utterances: Sequence[Utterance], effects: Mapping[str, Effect], out: Path, count: int, seed: int
) -> int:
    """Each utterance as it is, and through each effect alone. Returns how many files that is."""
    with staged_dir(out) as staging:
        return _write_previews(utterances, effects, staging, count, seed)


def _write_previews(
    utterances: Sequence[Utterance], effects: Mapping[str, Effect], out: Path, count: int, seed: int
) -> int:
    for effect in effects.values():
        effect.check()
    rows, problems, names = [], [], UniqueFileNames()
    for utterance in sample_utterances(utterances, None):
        try:
            audio = read_signal(utterance.audio)
            if not isinstance(audio, Audio) or not len(audio.samples):
                raise AudioError(utterance.audio, "has no samples to change.")
        except AudioError as error:
            problems.append(utterance.problem(error))
            continue
        for name, one in [("original", None), *effects.items()]:
            played = (
                one.process_audio(audio, derive_rng(seed, utterance.id, name)) if one else audio
            )
            file = names.allocate(f"{utterance.id}-{name}") + ".flac"
            atomic_write(out / file, played.encode())
            rows.append({"file_name": file, "text": utterance.text or "", "effect": name})
        if len(rows) >= count * (len(effects) + 1):
            break
    if not rows:
        raise SonantError(f"None of the audio can be read:{format_problems(problems)}")
    log_problems(problems, "Utterances left out")
    write_csv(out / "metadata.csv", rows)
    return len(rows)
