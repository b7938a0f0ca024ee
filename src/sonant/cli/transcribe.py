"""The commands that run a model over audio: `transcribe`, `align` and `data label`."""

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
from sonant.cli import options
from sonant.utils.console import PartialTextDisplay, ProgressBar, log, warn_of_items
from sonant.utils.errors import SonantError

if TYPE_CHECKING:
    from sonant.corpus.utterance import Problem, Utterance
    from sonant.recognition.output.writer import ResultWriter
    from sonant.recognition.recognizer import Recognizer
    from sonant.recognition.transcript import Alignment, LiveTranscript, Transcript

_T = TypeVar("_T")
TranscriptFormat = Literal["txt", "jsonl", "json", "srt", "vtt", "ctm", "textgrid", "elan"]
AlignmentFormat = Literal["jsonl", "json", "srt", "vtt", "ctm", "textgrid", "elan"]
OutPath = Annotated[
    Path | None,
    Parameter(help="A new file, whose suffix sets the format, or a folder for one file per input."),
]

_MAX_UNMATCHED_FRACTION = 0.2
"""`align` warns if more than this fraction of an utterance's words do not match the speech."""


@Parameter(name="*", group="Streaming")
@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """The streaming options of `transcribe`, and the code that carries them out."""

    stream: bool = False
    """Transcribe the audio chunk by chunk, as if it were arriving live."""
    stdin: Annotated[bool, Parameter(name=["--stdin", "-"])] = False
    """Stream audio from standard input."""
    microphone: bool = False
    """Stream audio from the microphone, until you press Ctrl-C."""
    rate: int | None = None
    """The sample rate in Hz of the microphone, or of raw 16-bit input (16000 by default)."""
    partial: bool = False
    """Print each partial and final result as a line of JSON, with the field is_final."""

    def live_source(self, inputs: Sequence[str]) -> str | None:
        """Validate the options, and return "microphone", "stdin", or `None` for files."""
        source = "microphone" if self.microphone else "stdin" if self.stdin else None
        if source and len(inputs) + self.microphone + self.stdin > 1:
            raise SonantError(f"The {source} must be the only input. Leave out the other inputs.")
        if self.partial and not (self.stream or source):
            raise SonantError("--partial needs --stream. Add it.")
        if self.rate is not None and not source:
            raise SonantError("--rate is only for standard input and --microphone. Leave it out.")
        return source

    def transcribe_files(
        self, recognizer: "Recognizer", utterances: Sequence["Utterance"], shows_words: bool
    ) -> Iterator["Transcript | SonantError"]:
        """Stream each utterance's audio, and yield its transcript or the error that stopped it.

        If `shows_words` is true, partial results are shown on the terminal.
        """
        from sonant.audio.io import read_blocks
        from sonant.recognition.streaming import StreamFeeder

        for utterance in utterances:
            result: Transcript | SonantError
            try:
                with PartialTextDisplay(shows_words) as display:
                    feeder = StreamFeeder(recognizer.stream, read_blocks(utterance.audio))
                    result = feeder.transcribe(self._make_printer(utterance, display))
            except SonantError as error:
                result = error
            yield result

    def transcribe_live(self, recognizer: "Recognizer", output: "ResultWriter") -> None:
        """Transcribe the microphone or standard input until it ends or is interrupted.

        If the output format can be appended to, each utterance is written as soon as it ends.
        """
        from sonant.audio.streaming import read_microphone, read_pipe
        from sonant.recognition.streaming import StreamFeeder

        read = read_microphone if self.microphone else partial(read_pipe, sys.stdin.buffer)
        feeder = StreamFeeder(recognizer.stream, _until_interrupted(read(self.rate)))
        with PartialTextDisplay(True) as display:
            print_result = self._make_printer(output.utterances[0], display)
            if not output.can_append:
                output.write(feeder.transcribe(print_result) for _ in output.utterances)
                return
            output.make_folder()
            for result in feeder:
                print_result(result)
                if result.is_final and result.words and not self.partial:
                    output.write([result])

    def _make_printer(
        self, utterance: "Utterance", display: PartialTextDisplay
    ) -> Callable[["LiveTranscript"], None]:
        """Return a callback that prints each result as JSON, or shows the partial text."""
        from sonant.recognition.output.formats import to_json_record

        def print_result(result: "LiveTranscript") -> None:
            if self.partial:
                record = to_json_record(utterance, result) | {"is_final": result.is_final}
                print(json.dumps(record, ensure_ascii=False), flush=True)
            else:
                display.show("" if result.is_final else result.text)

        return print_result


def _until_interrupted(items: Iterator[_T]) -> Iterator[_T]:
    """Yield `items` until Ctrl-C, which lets the caller finish its work on the current item.

    A second Ctrl-C raises `KeyboardInterrupt` at once.
    """
    is_waiting = is_stopped = False

    def stop(*_: object) -> None:
        nonlocal is_stopped
        was_stopped, is_stopped = is_stopped, True
        if is_waiting or was_stopped:
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, stop)
    try:
        while not is_stopped:
            try:
                is_waiting = True
                item = next(items)
                is_waiting = False
            except (StopIteration, KeyboardInterrupt):
                return
            yield item
    finally:
        signal.signal(signal.SIGINT, previous_handler)


_DEFAULT_STREAMING = StreamOptions()


def transcribe(
    model: str,
    /,
    *inputs: str,
    format: TranscriptFormat | None = None,
    out: OutPath = None,
    nbest: int | None = None,
    punctuate: bool = False,
    plugins: options.Plugins = (),
    decoding: options.DecodingOptions = options.DEFAULT_DECODING,
    streaming: StreamOptions = _DEFAULT_STREAMING,
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Transcribe recordings of any length, in the order given.

    Args:
        model: A run folder (its best model is used), a .sonant file, or hf:NAME.
        inputs: Audio files, folders of audio files, or corpora.
        format: The output format. The default, txt, is the text alone for a single file, and
            otherwise an id, a tab and the text. The other formats have timestamps.
        nbest: With jsonl, output an n-best list of this many hypotheses: the best one and its
            alternatives.
        punctuate: Restore capitals and punctuation. The words and their times stay the same.
    """
    live = streaming.live_source(inputs)
    if not (live or inputs):
        raise SonantError("There is nothing to transcribe. Name an audio file after the model.")
    if live and replace(reading, encoding=None) != options.DEFAULT_READING:
        raise SonantError(f"Options for reading data do not apply to the {live}. Leave them out.")
    if streaming.partial and (out or format not in (None, "jsonl")):
        raise SonantError("--partial prints lines of JSON. Leave out --format and --out.")
    from sonant.audio.io import AudioSpan
    from sonant.corpus.inputs import list_inputs
    from sonant.corpus.utterance import Utterance
    from sonant.recognition.output.formats import FormatOptions
    from sonant.recognition.output.writer import ResultWriter, choose_format

    kind = "jsonl" if streaming.partial else choose_format(format, out, get_args(TranscriptFormat))
    # Left out when it is off, so that the results in an existing folder stay valid.
    punctuation = {"punctuate": True} if punctuate else {}
    digest = _options_digest(
        model, out, decoding, nbest=nbest, stream=streaming.stream, plugins=plugins, **punctuation
    )
    search = {} if nbest is None else {"nbest": nbest}
    recognizer = decoding.load_recognizer(model, plugins, reading.encoding, punctuate, **search)
    wants_nbest = nbest or any(setting.startswith("nbest=") for setting in decoding.search)
    if wants_nbest and "json" not in kind:
        raise SonantError(f"--format {kind} has no place for --nbest. Add --format jsonl.")
    if live or streaming.stream:
        recognizer.stream()  # If the model cannot stream, fail once, before any audio is read.
    if live and kind == "elan":
        raise SonantError(f"ELAN needs a recording, and the {live} leaves none. Use textgrid.")
    if live:
        source = [Utterance(live, AudioSpan.of(live))]
        with ResultWriter(source, kind, out, FormatOptions(has_ids=False)) as output:
            return streaming.transcribe_live(recognizer, output)
    utterances, problems = list_inputs(inputs, reading.to_reading())
    tracker = _ResultTracker("transcribed", utterances, problems, inputs)
    format_options = FormatOptions(has_ids=not tracker.is_single_file)
    with ResultWriter(utterances, kind, out, format_options, digest) as output:
        if streaming.stream:
            results = streaming.transcribe_files(recognizer, output.utterances, shows_words=not out)
        else:
            results = recognizer.transcribe_corpus(output.utterances)
        results = tracker.track(output.utterances, results, bool(out))
        if streaming.partial:
            deque(results, maxlen=0)  # The results are printed as they are produced.
        else:
            output.write(results)
    tracker.raise_if_failed()


def _options_digest(
    model: str, out: Path | None, decoding: options.DecodingOptions, **settings: object
) -> str:
    """Hash everything that decides the results, or return "" if they are not saved to `out`."""
    from sonant.recognition.output.writer import hash_model_and_options

    settings |= vars(replace(decoding, threads=None, device="cpu"))
    return hash_model_and_options(model, settings) if out else ""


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
    head: options.HeadName = None,
    threads: options.Threads = None,
    plugins: options.Plugins = (),
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Force-align transcripts to find each word's times, or cut long recordings into a corpus.

    Args:
        model: A run folder (its best model is used), a .sonant file, or hf:NAME.
        data: A recording of any length, or a corpus.
        text: The transcript of a single recording, as a text file or as the words in quotes.
        format: The output format. Default: jsonl.
        tokens: With ctm, write a line for each token (letter or phone) instead of each word.
        cut: Write the segments in which the speech matches the text as a corpus, in this new
            folder.
    """
    from sonant.corpus.inputs import list_alignment_inputs
    from sonant.recognition.output.clips import ClipWriter
    from sonant.recognition.output.formats import FormatOptions
    from sonant.recognition.output.writer import ResultWriter, choose_format

    kind = choose_format(format, out, get_args(AlignmentFormat))
    if tokens and kind != "ctm":
        raise SonantError("--tokens is for --format ctm. JSON, TextGrid and ELAN always have them.")
    clips = ClipWriter(cut) if cut else None
    decoding = options.DecodingOptions(head=head, greedy=True, threads=threads)
    digest = _options_digest(model, out, decoding, aligns=True, tokens=tokens, plugins=plugins)
    recognizer = decoding.load_recognizer(model, plugins)
    spelling = recognizer.head.spelling
    utterances, problems = list_alignment_inputs(
        data, text, spelling.transcript, reading.to_reading()
    )
    tracker = _ResultTracker("aligned", utterances, problems, [data])
    token_tier = "phones" if spelling.tokenizer.is_phonetic else "tokens"
    format_options = FormatOptions(by_token=tokens, token_tier=token_tier)

    def align_all(utterances: Sequence["Utterance"]) -> Iterator["Alignment | SonantError"]:
        recognizer.head.prepare_targets(utterances)
        pairs = ((utt.audio, utt.transcript(spelling.transcript) or "") for utt in utterances)
        aligned = tracker.track(utterances, recognizer.align_each(pairs), bool(out or cut))
        for utterance, result in zip(utterances, aligned, strict=True):
            if clips and not isinstance(result, SonantError):
                clips.add(utterance, result)
            elif not isinstance(result, SonantError):
                _warn_of_mismatches(utterance, result)
            yield result

    with (
        clips or nullcontext(),
        ResultWriter(utterances, kind, out, format_options, digest, spelling.transcript) as output,
    ):
        if clips and len(output.utterances) < len(utterances):
            raise SonantError(
                f"--cut needs every recording, and {out} has some. Choose another --out."
            )
        if format or out or not cut:
            output.write(align_all(output.utterances))
        else:
            deque(align_all(output.utterances), maxlen=0)
    tracker.raise_if_failed()


def label(
    model: str,
    /,
    *inputs: Annotated[str, Parameter(name="INPUT")],
    out: Path,
    confidence: float = 0.5,
    plugins: options.Plugins = (),
    decoding: options.DecodingOptions = options.DEFAULT_DECODING,
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Pseudo-label audio: make a corpus from the segments that a model transcribes confidently.

    Args:
        model: A run folder (its best model is used), a .sonant file, or hf:NAME.
        inputs: Recordings of any length, folders of recordings, or corpora.
        out: A new folder for the corpus.
        confidence: The minimum confidence of each word, from 0 to 1. Default: 0.5.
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
    tracker = _ResultTracker("labelled", utterances, problems, inputs)
    results = recognizer.transcribe_corpus(utterances)
    results = tracker.track(utterances, results, shows_progress=True)
    with clips:
        for utterance, result in zip(utterances, results, strict=True):
            if not isinstance(result, SonantError):
                clips.add(utterance, pseudo_label(result, confidence))
    print(out)
    tracker.raise_if_failed()


def _warn_of_mismatches(utterance: "Utterance", alignment: "Alignment") -> None:
    """Warn if many words do not match the speech, or if any word could not be aligned."""
    words = alignment.words
    unmatched = sum(not word.matched for word in words)
    if unmatched > _MAX_UNMATCHED_FRACTION * len(words):
        message = "%s: words that the speech does not match, whose times are guesses: %d of %d"
        log.warning(message, utterance.id, unmatched, len(words))
    untimed = [word.word for word in words if not word.tokens]
    heading = f"{utterance.id}: words with no time, as they were not said or cannot be spelt"
    warn_of_items(heading, untimed)


class _ResultTracker:
    """Shows progress and counts failures, so that one bad input does not stop the others."""

    def __init__(
        self,
        verb: str,
        utterances: Sequence["Utterance"],
        problems: Sequence["Problem"],
        sources: Sequence[str],
    ) -> None:
        """Log the inputs' `problems`. `verb` is a past participle for messages, as in "aligned"."""
        from sonant.corpus.utterance import log_problems

        log_problems(problems, f"Entries that cannot be {verb}")
        self._verb = verb
        self._failed = len(problems)
        self._total = len(utterances) + len(problems)
        self.is_single_file = len(sources) == 1 and [utt.where for utt in utterances] == [*sources]

    def track(
        self, utterances: Sequence["Utterance"], results: Iterable[_T], shows_progress: bool
    ) -> Iterator[_T]:
        """Yield `results`, logging each error. The error of a single input file is raised."""
        with ProgressBar("Listening") if shows_progress else nullcontext() as progress:
            for count, (utterance, result) in enumerate(zip(utterances, results, strict=True), 1):
                if isinstance(result, SonantError):
                    if self.is_single_file:
                        raise result
                    names_file = isinstance(result, AudioError)
                    log.error("%s", result if names_file else utterance.problem(result))
                    self._failed += 1
                if progress:
                    progress.update(count / len(utterances))
                yield result

    def raise_if_failed(self) -> None:
        """Raise an error that says how many inputs failed, if any did."""
        if self._failed:
            counts = f"{self._failed} of the {self._total}"
            raise SonantError(f"{counts} inputs could not be {self._verb}; see above.")
