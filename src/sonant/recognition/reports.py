"""An evaluation as files: an HTML report, and TRN for sclite."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sonant.audio.reading import Audio, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.utterance import Utterance, as_key
from sonant.files import write_atomically
from sonant.locking import locked
from sonant.pages import render
from sonant.recognition.evaluation import Scored
from sonant.staging import writing_folder
from sonant.text.alignment import tokens_of

_WORST_SHOWN = 200
_CONFUSIONS_SHOWN = 15
_AUDIO_SECONDS = 900.0  # Embedded for each corpus, at about 4 kB a second.


@dataclass(frozen=True)
class Difference:
    """One system's WER minus another's, in points."""

    against: str
    difference: float
    interval: tuple[float, float]
    p_value: float


def differences(systems: Mapping[str, Scored]) -> dict[str, Difference]:
    """Each later system against the first, by paired bootstrap."""
    (first, baseline), *others = systems.items()
    return {
        name: Difference(
            first, one.scores.wer - baseline.scores.wer, *one.scores.compare(baseline.scores)
        )
        for name, one in others
    }


def write_report(path: Path, corpora: Sequence[Mapping[str, Scored]], by: Sequence[str]) -> None:
    """`corpora` holds each corpus's systems, by name."""
    sections = [_section(systems, by) for systems in corpora]
    with locked(path):
        write_atomically(path, render("evaluation.html", title="Evaluation", sections=sections))


def _section(systems: Mapping[str, Scored], by: Sequence[str]) -> dict[str, Any]:
    references = next(iter(systems.values())).references
    rows = zip(*(one.scores.comparisons for one in systems.values()), strict=True)
    wrong = [
        (utterance, row)
        for utterance, row in zip(references.utterances, rows, strict=True)
        if any(one.word_errors for one in row)
    ]
    wrong.sort(key=lambda item: -max(one.word_errors for one in item[1]))
    worst, room = [], _AUDIO_SECONDS
    for utterance, row in wrong[:_WORST_SHOWN]:
        audio = _audio(utterance) if room > 0 else None
        room -= audio.seconds if audio else 0
        worst.append((utterance.id, _address(audio) if audio and room > 0 else None, row))
    return {
        "data": references.source,
        "summaries": {name: one.summary(by) for name, one in systems.items()},
        "differences": differences(systems),
        "confusions": {
            name: one.scores.confusions.most_common(_CONFUSIONS_SHOWN)
            for name, one in systems.items()
        },
        "wrong": len(wrong),
        "worst": worst,
    }


def _audio(utterance: Utterance) -> Audio | None:
    try:
        signal = read_signal(utterance.audio)
    except AudioError:
        return None
    return signal if isinstance(signal, Audio) and signal.seconds else None


def _address(audio: Audio) -> str:
    mp3 = Audio(audio.at_rate(16_000), 16_000).encode("MP3")  # Every browser plays it.
    return "data:audio/mpeg;base64," + base64.b64encode(mp3).decode()


def write_trn(folder: Path, corpora: Sequence[Mapping[str, Scored]]) -> None:
    """`ref.trn`, and `hyp.trn`, `hyp2.trn` and so on, holding the text as it was scored."""
    files: dict[str, list[str]] = {}
    for index, systems in enumerate(corpora, start=1):
        for number, scored in enumerate(systems.values(), start=1):
            for one in scored.scores.comparisons:
                name = as_key(one.id) + (f"-{index}" if len(corpora) > 1 else "")
                texts = {f"hyp{number if number > 1 else ''}": one.hypothesis}
                for file, text in (
                    texts | {"ref": one.reference} if number == 1 else texts
                ).items():
                    files.setdefault(file, []).append(" ".join([*tokens_of(text), f"({name})\n"]))
    with writing_folder(folder, "--trn") as staging:
        for file, lines in files.items():
            write_atomically(staging / f"{file}.trn", "".join(lines))
