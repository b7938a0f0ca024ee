"""`transcribe --stream`."""

import json
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

from cyclopts import Parameter

from sonant.console import Pending
from sonant.errors import SonantError

if TYPE_CHECKING:
    from sonant.corpus.utterance import Utterance
    from sonant.recognition.outputs import Output
    from sonant.recognition.recognizer import Recognizer
    from sonant.recognition.transcript import LiveTranscript, Transcript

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

    def from_files(
        self, recognizer: "Recognizer", utterances: Sequence["Utterance"], shows_words: bool
    ) -> Iterator["Transcript | SonantError"]:
        from sonant.audio.reading import read_blocks
        from sonant.recognition.playback import Playback

        for one in utterances:
            try:
                with Pending(shows_words) as pending:
                    playback = Playback(recognizer.stream, read_blocks(one.audio))
                    result: Transcript | SonantError = playback.transcript(
                        self._watcher(one, pending)
                    )
            except SonantError as error:
                result = error
            yield result

    def from_live(self, recognizer: "Recognizer", output: "Output") -> None:
        """Where the format has lines, each utterance is written as soon as it ends."""
        from sonant.audio.live import read_microphone, read_pipe
        from sonant.recognition.playback import Playback

        read = read_microphone if self.microphone else partial(read_pipe, sys.stdin.buffer)
        playback = Playback(recognizer.stream, _until_interrupted(read(self.rate)))
        with Pending(True) as pending:
            watch = self._watcher(output.utterances[0], pending)
            if not output.can_append:
                output.write(playback.transcript(watch) for _ in output.utterances)
                return
            output.prepare()
            for result in playback:
                watch(result)
                if result.is_final and result.words and not self.partial:
                    output.write([result])

    def _watcher(
        self, utterance: "Utterance", pending: Pending
    ) -> Callable[["LiveTranscript"], None]:
        from sonant.recognition.layouts import as_record

        def watch(result: "LiveTranscript") -> None:
            if self.partial:
                record = as_record(utterance, result) | {"is_final": result.is_final}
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


NOT_STREAMED = StreamOptions()
