"""Examples of sound effects, to listen to."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sonant.audio.effects import Effect
from sonant.audio.reading import Audio, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.splits import sample
from sonant.corpus.utterance import Utterance, list_problems, warn_of
from sonant.errors import SonantError
from sonant.files import FileNames, write_atomically
from sonant.seeds import derive_rng
from sonant.staging import writing_folder
from sonant.tables import write_table


def write_examples(
    utterances: Sequence[Utterance], effects: Mapping[str, Effect], out: Path, count: int, seed: int
) -> int:
    """Each utterance as it is, and through each effect alone. Returns how many files that is."""
    with writing_folder(out) as staging:
        return _write_examples(utterances, effects, staging, count, seed)


def _write_examples(
    utterances: Sequence[Utterance], effects: Mapping[str, Effect], out: Path, count: int, seed: int
) -> int:
    for effect in effects.values():
        effect.check()
    rows, problems, names = [], [], FileNames()
    for utterance in sample(utterances, None):
        try:
            audio = read_signal(utterance.audio)
            if not isinstance(audio, Audio) or not len(audio.samples):
                raise AudioError(utterance.audio, "has no samples to change.")
        except AudioError as error:
            problems.append(utterance.problem(error))
            continue
        for name, one in [("original", None), *effects.items()]:
            played = one.play(audio, derive_rng(seed, utterance.id, name)) if one else audio
            file = names.new(f"{utterance.id}-{name}") + ".flac"
            write_atomically(out / file, played.encode())
            rows.append({"file_name": file, "text": utterance.text or "", "effect": name})
        if len(rows) >= count * (len(effects) + 1):
            break
    if not rows:
        raise SonantError(f"None of the audio can be read:{list_problems(problems)}")
    warn_of(problems, "Utterances left out")
    write_table(out / "metadata.csv", rows)
    return len(rows)
