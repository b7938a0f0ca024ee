"""Writing a few utterances through each augmentation effect, for the user to listen to."""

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
    """Write `count` utterances unchanged and through each effect, and return how many files."""
    rows, problems, names = [], [], UniqueFileNames()
    with staged_dir(out) as staging:
        for effect in effects.values():
            effect.check()
        for utterance in sample_utterances(utterances, None):
            try:
                audio = read_signal(utterance.audio)
                if not isinstance(audio, Audio) or not len(audio.samples):
                    raise AudioError(utterance.audio, "has no samples to change.")
            except AudioError as error:
                problems.append(utterance.problem(error))
                continue
            versions = [("original", audio)]
            for name, effect in effects.items():
                rng = derive_rng(seed, utterance.id, name)
                versions.append((name, effect.process_audio(audio, rng)))
            for name, version in versions:
                file = names.allocate(f"{utterance.id}-{name}") + ".flac"
                atomic_write(staging / file, version.encode())
                rows.append({"file_name": file, "text": utterance.text or "", "effect": name})
            if len(rows) >= count * len(versions):
                break
        if not rows:
            raise SonantError(f"None of the audio can be read:{format_problems(problems)}")
        log_problems(problems, "Utterances left out")
        write_csv(staging / "metadata.csv", rows)
    return len(rows)
