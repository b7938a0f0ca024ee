"""`transcribe --stream`.

`transcribe` and `align`.
"""

import json
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar, get_args

from cyclopts import Parameter

from sonant.audio.sources import AudioError
from sonant.cli.options import (
    DEFAULT_DECODING,
    DEFAULT_READING,
    DecodingOptions,
    HeadName,
    Plugins,
    ReadingOptions,
    Threads,
)
from sonant.utils.console import PartialTextDisplay, ProgressBar, format_first_few, log
from sonant.utils.errors import SonantError

if TYPE_CHECKING:
    from sonant.corpus.utterance import Problem, Utterance
    from sonant.recognition.output.writer import ResultWriter
    from sonant.recognition.recognizer import Recognizer
    from sonant.recognition.transcript import Alignment, LiveTranscript, Transcript

_T = TypeVar("_T")


@Parameter(name="*", group="Streaming")
@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    stream: Annotated[bool, Parameter(help="Hear the audio as it arrives.")] = False
    stdin: Annotated[bool, Parameter(name=["--stdin", "-"], help="Stream from standard input.")] = (
        False
    )
    microphone: Annotated[bool, Parameter(help="Stream from the microphone, until Ctrl-C.")] = False
    rate: Annotated[
        int | None, Parameter(help="In Hz, of the microphone or of raw 16-bit samples (16000).")
    ] = None
    partial: Annotated[
        bool, Parameter(help="Print a line of JSON for every result, with is_final.")
    ] = False

    def live_source(self, inputs: Sequence[str]) -> str | None:
        """Its name, unless the inputs are files."""
        source = "microphone" if self.microphone else "stdin" if self.stdin else None
        if source and len(inputs) + self.microphone + self.stdin > 1:
            raise SonantError(f"The {source} is heard alone. Leave out the other inputs.")
        if self.partial and not (self.stream or source):
            raise SonantError("--partial needs --stream. Add it.")
        if self.rate is not None and not source:
            raise SonantError(
                "--rate is for - and --microphone, as files say theirs. Leave it out."
            )
        return source

    def transcribe_files(
        self, recognizer: "Recognizer", utterances: Sequence["Utterance"], shows_words: bool
    ) -> Iterator["Transcript | SonantError"]:
        from sonant.audio.io import read_blocks
        from sonant.recognition.streaming import StreamFeeder

        for one in utterances:
            try:
                with PartialTextDisplay(shows_words) as pending:
                    playback = StreamFeeder(recognizer.stream, read_blocks(one.audio))
                    result: Transcript | SonantError = playback.transcribe(
                        self._make_printer(one, pending)
                    )
            except SonantError as error:
                result = error
            yield result

    def transcribe_live(self, recognizer: "Recognizer", output: "ResultWriter") -> None:
        """Where the format has lines, each utterance is written as soon as it ends."""
        from sonant.audio.streaming import read_microphone, read_pipe
        from sonant.recognition.streaming import StreamFeeder

        read = read_microphone if self.microphone else partial(read_pipe, sys.stdin.buffer)
        playback = StreamFeeder(recognizer.stream, _until_interrupted(read(self.rate)))
        with PartialTextDisplay(True) as pending:
            watch = self._make_printer(output.utterances[0], pending)
            if not output.can_append:
                output.write(playback.transcribe(watch) for _ in output.utterances)
                return
            output.make_folder()
            for result in playback:
                watch(result)
                if result.is_final and result.words and not self.partial:
                    output.write([result])

    def _make_printer(
        self, utterance: "Utterance", pending: PartialTextDisplay
    ) -> Callable[["LiveTranscript"], None]:
        from sonant.recognition.output.formats import to_json_record

        def watch(result: "LiveTranscript") -> None:
            if self.partial:
                record = to_json_record(utterance, result) | {"is_final": result.is_final}
                print(json.dumps(record, ensure_ascii=False), flush=True)
            else:
                pending.show("" if result.is_final else result.text)

        return watch


def _until_interrupted(items: Iterator[_T]) -> Iterator[_T]:
    """Ctrl-C ends them, and lets the work on the last one finish."""
    is_waiting = is_stopped = False

    def stop(*_: object) -> None:
        nonlocal is_stopped
        was_stopped, is_stopped = is_stopped, True
        if is_waiting or was_stopped:
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGINT, stop)
    try:
        while not is_stopped:
            try:
                is_waiting = True
                item, is_waiting = next(items), False
            except (StopIteration, KeyboardInterrupt):
                return
            yield item
    finally:
        signal.signal(signal.SIGINT, usual)


_DEFAULT_STREAMING = StreamOptions()


_MAX_UNMATCHED_FRACTION = 0.2
TranscriptFormat = Literal["txt", "jsonl", "json", "srt", "vtt", "ctm", "textgrid", "elan"]
AlignmentFormat = Literal["jsonl", "json", "srt", "vtt", "ctm", "textgrid", "elan"]
OutPath = Annotated[
    Path | None,
    Parameter(help="A new file, whose suffix gives the format, or a folder for a file each."),
]


def transcribe(
    model: str,
    /,
    *inputs: str,
    format: TranscriptFormat | None = None,
    out: OutPath = None,
    nbest: int | None = None,
    plugins: Plugins = (),
    decoding: DecodingOptions = DEFAULT_DECODING,
    streaming: StreamOptions = _DEFAULT_STREAMING,
    reading: ReadingOptions = DEFAULT_READING,
) -> None:
    """Transcribe recordings of any length, in the order given.

    Args:
        model: A run folder (its best model), a .sonant file, or hf:NAME.
        inputs: Audio files, folders of them, or corpora.
        format: txt, the default, is the text, after the id and a tab unless one file was named.
            The others have times.
        nbest: With jsonl, list this many transcripts in all, the others as alternatives.
    """
    if not ((live := streaming.live_source(inputs)) or inputs):
        raise SonantError("There is nothing to transcribe. Name an audio file after the model.")
    if live and replace(reading, encoding=None) != DEFAULT_READING:
        raise SonantError(f"Options for reading data do not apply to the {live}. Leave them out.")
    if streaming.partial and (out or format not in (None, "jsonl")):
        raise SonantError("--partial prints lines of JSON. Leave out --format and --out.")
    from sonant.audio.io import AudioSpan
    from sonant.corpus.inputs import list_inputs
    from sonant.corpus.utterance import Utterance
    from sonant.recognition.output.formats import FormatOptions
    from sonant.recognition.output.writer import ResultWriter, choose_format

    kind = "jsonl" if streaming.partial else choose_format(format, out, get_args(TranscriptFormat))
    options = {"nbest": nbest, "stream": streaming.stream, "plugins": plugins}
    method = _options_digest(model, out, decoding, **options)
    search = {} if nbest is None else {"nbest": nbest}
    recognizer = decoding.load_recognizer(model, plugins, reading.encoding, **search)
    if (nbest or any(one.startswith("nbest=") for one in decoding.search)) and "json" not in kind:
        raise SonantError(f"--format {kind} has no place for --nbest. Add --format jsonl.")
    if live or streaming.stream:
        recognizer.stream()  # One that cannot says so once, and before any audio is read.
    if live and kind == "elan":
        raise SonantError(f"ELAN needs a recording, and the {live} leaves none. Use textgrid.")
    if live:
        source = [Utterance(live, AudioSpan.of(live))]
        with ResultWriter(source, kind, out, FormatOptions(has_ids=False)) as output:
            return streaming.transcribe_live(recognizer, output)
    utterances, problems = list_inputs(inputs, reading.to_reading())
    job = _ResultTracker("transcribed", utterances, problems, inputs)
    with ResultWriter(
        utterances, kind, out, FormatOptions(has_ids=not job.is_single_file), method
    ) as output:
        if streaming.stream:
            results = streaming.transcribe_files(recognizer, output.utterances, shows_words=not out)
        else:
            results = recognizer.transcribe_corpus(output.utterances)
        results = job.track(output.utterances, results, bool(out))
        if streaming.partial:
            deque(results, maxlen=0)
        else:
            output.write(results)
    job.raise_if_failed()


def _options_digest(
    model: str, out: Path | None, decoding: DecodingOptions, **options: object
) -> str:
    """A digest of all that decides the results, if they are to be saved."""
    from sonant.recognition.output.writer import hash_model_and_options

    options |= vars(replace(decoding, threads=None, device="cpu"))
    return hash_model_and_options(model, options) if out else ""


def align(
    model: str,
    data: Annotated[str, Parameter(name="AUDIO|DATA")],
    text: str | None = None,
    /,
    *,
    format: AlignmentFormat | None = None,
    out: OutPath = None,
    tokens: bool = False,
    cut: Path | None = None,
    head: HeadName = None,
    threads: Threads = None,
    plugins: Plugins = (),
    reading: ReadingOptions = DEFAULT_READING,
) -> None:
    """Find when each word of a transcript is said, or cut long recordings into a corpus.

    Args:
        model: A run folder (its best model), a .sonant file, or hf:NAME.
        data: A recording of any length, or a corpus.
        text: For a recording, its transcript: a text file, or the words in quotes.
        format: jsonl by default.
        tokens: With ctm, a line for each letter or phone instead of each word.
        cut: A new folder, for a corpus of the stretches in which the speech matches the text.
    """
    from sonant.corpus.inputs import list_alignment_inputs
    from sonant.recognition.output.clips import ClipWriter
    from sonant.recognition.output.formats import FormatOptions
    from sonant.recognition.output.writer import ResultWriter, choose_format

    kind = choose_format(format, out, get_args(AlignmentFormat))
    if tokens and kind != "ctm":
        raise SonantError("--tokens is for --format ctm. JSON, TextGrid and ELAN always have them.")
    clips = ClipWriter(cut) if cut else None
    decoding = DecodingOptions(head=head, greedy=True, threads=threads)
    method = _options_digest(model, out, decoding, aligns=True, tokens=tokens, plugins=plugins)
    recognizer = decoding.load_recognizer(model, plugins)
    spelling = recognizer.head.spelling
    utterances, problems = list_alignment_inputs(
        data, text, spelling.transcript, reading.to_reading()
    )
    job = _ResultTracker("aligned", utterances, problems, [data])
    style = FormatOptions(
        by_token=tokens, token_tier="phones" if spelling.tokenizer.is_phonetic else "tokens"
    )

    def results(utterances: Sequence["Utterance"]) -> Iterator["Alignment | SonantError"]:
        recognizer.head.prepare_targets(utterances)
        pairs = ((one.audio, one.transcript(spelling.transcript) or "") for one in utterances)
        aligned = job.track(utterances, recognizer.align_each(pairs), bool(out or cut))
        for utterance, result in zip(utterances, aligned, strict=True):
            if clips and not isinstance(result, SonantError):
                clips.add(utterance, result)
            elif not isinstance(result, SonantError):
                _warn_of_mismatches(utterance, result)
            yield result

    with (
        clips or nullcontext(),
        ResultWriter(utterances, kind, out, style, method, spelling.transcript) as output,
    ):
        if clips and len(output.utterances) < len(utterances):
            raise SonantError(
                f"--cut needs every recording, and {out} has some. Choose another --out."
            )
        if format or out or not cut:
            output.write(results(output.utterances))
        else:
            deque(results(output.utterances), maxlen=0)
    job.raise_if_failed()


def label(
    model: str,
    /,
    *inputs: Annotated[str, Parameter(name="INPUT")],
    out: Path,
    confidence: float = 0.5,
    plugins: Plugins = (),
    decoding: DecodingOptions = DEFAULT_DECODING,
    reading: ReadingOptions = DEFAULT_READING,
) -> None:
    """Make a model-labelled corpus from the stretches of audio that a model is sure of.

    Args:
        model: A run folder (its best model), a .sonant file, or hf:NAME.
        inputs: Recordings of any length, folders of them, or corpora.
        out: A new folder.
        confidence: The least that each word must have, from 0 to 1 (0.5).
    """
    if not inputs:
        raise SonantError("There is nothing to label. Name a folder of audio after the model.")
    if not 0 <= confidence <= 1:
        raise SonantError(f"--confidence is from 0 to 1, not {confidence:g}. Change it.")
    from sonant.corpus.inputs import list_inputs
    from sonant.recognition.output.clips import ClipWriter, pseudo_label

    clips = ClipWriter(out, labelled_by=model)
    recognizer = decoding.load_recognizer(model, plugins, reading.encoding)
    utterances, problems = list_inputs(inputs, reading.to_reading())
    job = _ResultTracker("labelled", utterances, problems, inputs)
    results = job.track(utterances, recognizer.transcribe_corpus(utterances), shows_progress=True)
    with clips:
        for utterance, result in zip(utterances, results, strict=True):
            if not isinstance(result, SonantError):
                clips.add(utterance, pseudo_label(result, confidence))
    print(out)
    job.raise_if_failed()


def _warn_of_mismatches(utterance: "Utterance", alignment: "Alignment") -> None:
    words = alignment.words
    if (unmatched := sum(not word.matched for word in words)) > _MAX_UNMATCHED_FRACTION * len(
        words
    ):
        message = "%s: words that the speech does not match, whose times are guesses: %d of %d"
        log.warning(message, utterance.id, unmatched, len(words))
    if untimed := [word.word for word in words if not word.tokens]:
        message = "%s: words with no time, as they were not said or cannot be spelt (%d): %s"
        log.warning(message, utterance.id, len(untimed), format_first_few(untimed))


class _ResultTracker:
    """Among many inputs, one that fails is reported and stops nothing."""

    def __init__(
        self,
        done: str,
        utterances: Sequence["Utterance"],
        problems: Sequence["Problem"],
        sources: Sequence[str],
    ) -> None:
        from sonant.corpus.utterance import log_problems

        log_problems(problems, f"Entries that cannot be {done}")
        self._verb, self._failed, self._total = done, len(problems), len(utterances) + len(problems)
        self.is_single_file = [one.where for one in utterances] == list(sources) and len(
            sources
        ) == 1

    def track(
        self, utterances: Sequence["Utterance"], results: Iterable[_T], shows_progress: bool
    ) -> Iterator[_T]:
        with ProgressBar("Listening") if shows_progress else nullcontext() as progress:
            for count, (utterance, result) in enumerate(zip(utterances, results, strict=True), 1):
                if isinstance(result, SonantError):
                    if self.is_single_file:
                        raise result
                    is_named = isinstance(result, AudioError)
                    log.error("%s", result if is_named else utterance.problem(result))
                    self._failed += 1
                if progress:
                    progress.update(count / len(utterances))
                yield result

    def raise_if_failed(self) -> None:
        if self._failed:
            counts = f"{self._failed} of the {self._total}"
            raise SonantError(f"{counts} inputs could not be {self._verb}; see above.")
