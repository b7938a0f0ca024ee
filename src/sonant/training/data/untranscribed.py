"""Choosing the untranscribed audio that a run learns from by self-training."""

from collections.abc import Sequence

from sonant.corpus.hashing import AudioHasher
from sonant.corpus.labels import speaker_key
from sonant.corpus.splits import sample_utterances
from sonant.corpus.untranscribed import cut_at_pauses, find_untranscribed, has_transcript
from sonant.corpus.utterance import Problem, Utterance

_RECORDINGS_AT_ONCE = 8
_SPARE_PIECES = 3  # Cut this many times the pieces wanted, so that they are from more recordings.


def without_held_out(
    utterances: Sequence[Utterance], validation: Sequence[Utterance], training: Sequence[Utterance]
) -> list[Utterance]:
    """Drop the untranscribed audio of the speakers and recordings that only validation has."""
    training = list(filter(has_transcript, training))
    speakers = set(map(speaker_key, validation)) - set(map(speaker_key, training)) - {""}
    recordings = {utt.audio.source for utt in validation} - {utt.audio.source for utt in training}
    return [
        utt
        for utt in utterances
        if has_transcript(utt)
        or not (speaker_key(utt) in speakers or utt.audio.source in recordings)
    ]


def untranscribed_pieces(
    utterances: Sequence[Utterance],
    barred: Sequence[Utterance],
    hasher: AudioHasher,
    max_pieces: int | None,
) -> tuple[list[Utterance], list[Problem]]:
    """Cut the audio that has no transcript at its pauses, and say what is left out, and why.

    No piece shares audio with the `barred` utterances. Of a large archive, only enough recordings
    are read to draw `max_pieces` from. They are the same in every run.
    """
    recordings, problems = find_untranscribed(utterances, hasher(barred), hasher)
    recordings, pieces = sample_utterances(recordings, None), list[Utterance]()
    while recordings and not (max_pieces and len(pieces) >= _SPARE_PIECES * max_pieces):
        count = max(_RECORDINGS_AT_ONCE, len(pieces) // 20) if max_pieces else len(recordings)
        new_pieces, new_problems = cut_at_pauses(recordings[:count])
        pieces += new_pieces
        problems += new_problems
        del recordings[:count]
    reason = "it has no transcript, and self-training has enough other recordings."
    return pieces, problems + [utt.problem(reason, "skipped") for utt in recordings]
