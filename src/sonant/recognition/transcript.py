"""What a recogniser returns: transcripts and alignments, made of timed words."""

import re
from dataclasses import dataclass, field

from sonant.text.characters import UNSPACED_SCRIPTS

_SPACE_AFTER_WIDE_MARK = re.compile(f"(?<=[。，、？！：；]) (?=[{UNSPACED_SCRIPTS}])")


@dataclass(frozen=True)
class Word:
    """A recognised word. Its times are in seconds from the start of the input."""

    word: str
    start: float
    end: float
    confidence: float
    """The probability of the word's least certain token, from 0 to 1."""


@dataclass(frozen=True)
class Transcript:
    """The words that were recognised in one input."""

    words: tuple[Word, ...]
    duration: float
    """The length of the input, in seconds."""
    alternatives: tuple["Transcript", ...] = ()
    """The rest of the n-best list, if one was asked for."""
    score: float = 0.0
    """For an alternative, its search score minus that of the best transcript."""
    lost: tuple[tuple[float, float], ...] = field(default=(), kw_only=True)
    """The start and end of each stretch of a damaged file that could not be decoded. Where a file
    is cut short and does not say how long it was, the two are equal."""

    @property
    def text(self) -> str:
        """The words, joined by spaces. Chinese and Japanese have none after a full-width mark."""
        return _SPACE_AFTER_WIDE_MARK.sub("", " ".join(word.word for word in self.words))

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class LiveTranscript(Transcript):
    """A partial or final result for one utterance of a stream.

    Its `duration` is how much audio the stream had received when it gave this result.
    """

    is_final: bool = False
    """Whether the utterance has ended. If it has not, the next result replaces this one."""


@dataclass(frozen=True)
class AlignedWord(Word):
    """A word as it is written in the text. If it could be given no time, `end` equals `start`."""

    matched: bool
    """Whether the speech agrees with the word. If it does not, the times are a guess."""
    place: tuple[int, int]
    """The character offsets at which the word starts and ends in the text."""
    tokens: tuple[Word, ...]
    """The word's letters, subwords or phones, each with its times."""


@dataclass(frozen=True)
class Alignment:
    """The forced alignment of a text with a recording."""

    words: tuple[AlignedWord, ...]
    duration: float
    """The length of the recording, in seconds."""
    text: str
    mismatches: tuple[tuple[float, float], ...]
    """The start and end of each stretch where the speech and the text differ."""
    lost: tuple[tuple[float, float], ...] = ()
    """The stretches of a damaged file that could not be decoded, as in a `Transcript`."""
