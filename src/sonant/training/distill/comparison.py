"""Measuring the teacher and the student in the same way, and comparing them in plain words."""

from collections.abc import Sequence

from sonant.corpus.utterance import Utterance
from sonant.recognition.labelling import Labeller
from sonant.recognition.scoring import ErrorCalculator
from sonant.text.scoring import ErrorRates
from sonant.training.distill.folder import Measurement
from sonant.utils.console import format_interval, format_table
from sonant.utils.errors import SonantError


def measure(labeller: Labeller, validation: Sequence[Utterance]) -> Measurement:
    """Score a model with its own best decoding, and find its size and speed."""
    results = labeller.transcribe(validation, "Scoring")
    hyps = ["" if isinstance(result, SonantError) else result.text for result in results]
    model, spelling = labeller.recognizer.model, labeller.recognizer.head.spelling
    scores = ErrorRates(ErrorCalculator(spelling, validation).score(hyps))
    weights = (tensor.nbytes for tensor in model.state_dict().values())  # Of an `hf:` model.
    return Measurement(
        utterances=len(validation),
        wer=scores.wer,
        wer_interval=scores.wer_interval(),
        cer=scores.cer,
        cer_interval=scores.cer_interval(),
        bytes=model.path.stat().st_size if model.path else sum(weights),
        speed=labeller.throughput.speed,
        hardware=labeller.throughput.hardware,
    )


def format_speed(speed: float) -> str:
    """Format a multiple of real time, with no more digits than a brief timing can support."""
    return f"{float(f'{speed:.2g}'):,g}× real time"


def describe_comparison(teacher: Measurement, student: Measurement) -> str:
    """Return a table of the two models, and what it means."""
    rows = [["", "WER (95% interval)", "CER (95% interval)", "file", "speed"]]
    for name, model in (("teacher", teacher), ("student", student)):
        wer = f"{model.wer:.1f}% ({format_interval(model.wer_interval)})"
        cer = f"{model.cer:.1f}% ({format_interval(model.cer_interval)})"
        speed = f"{format_speed(model.speed)} on {model.hardware}"
        rows.append([name, wer, cer, f"{model.bytes / 1e6:,.1f} MB", speed])
    size = _describe_ratio(teacher.bytes / student.bytes, "smaller", "larger", "as large")
    speed = _describe_ratio(student.speed / max(teacher.speed, 1e-9), "faster", "slower", "as fast")
    verdict = f"Compared with its teacher, the student is {size}"
    verdict += f" and {speed}." if student.hardware == teacher.hardware else "."
    verdict += (
        f" Of every 100 letters it gets {student.cer:.1f} wrong, where the teacher gets "
        f"{teacher.cer:.1f}."
    )
    if student.cer > teacher.cer_interval[1]:
        verdict += " More recordings, even with no transcripts, or longer training narrow the gap."
    heading = f"On the same {student.utterances:,} validation utterances:"
    return "\n".join([heading, format_table(rows), verdict])


def _describe_ratio(ratio: float, more: str, less: str, same: str) -> str:
    times = max(ratio, 1 / max(ratio, 1e-9))
    if times < 1.25:
        return f"about {same}"
    return f"{float(f'{times:.2g}'):,g} times {more if ratio > 1 else less}"
