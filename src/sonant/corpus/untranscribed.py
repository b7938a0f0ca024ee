"""Finding the audio that has no transcript, and cutting it into pieces of a size to train on.

No model takes part, so the same audio always gives the same pieces, and whatever is cached for them
stays valid. A piece is a span of its recording, and no audio is copied. `recognition.labelling`
gives the pieces their transcripts.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sonant.audio.backends.decode import LostSpan
from sonant.audio.io import collect_lost_spans, damage_error, measure_seconds, read_blocks
from sonant.audio.segmentation import VadSegmenter, max_segment_seconds
from sonant.audio.sources import AudioError
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.utterance import Problem, Utterance
from sonant.utils.console import ProgressBar
from sonant.utils.parallel import prefetch_map

PIECE_SECONDS = 7.5
"""The usual length of a piece. None is longer than twice this."""
_MIN_GAP_SECONDS = 1.0  # A shorter stretch between two transcribed ones is only their margins.

_Interval = tuple[float, float]


def has_transcript(utterance: Utterance) -> bool:
    """Return whether an utterance has a transcript. A table's empty cell counts as none."""
    return bool(utterance.text and utterance.text.strip())


def find_untranscribed(
    utterances: Sequence[Utterance],
    exclude: AudioHashes | None = None,
    hasher: AudioHasher | None = None,
) -> tuple[list[Utterance], list[Problem]]:
    """Return the stretches of the untranscribed utterances that nothing else covers.

    They share no audio with each other, with the transcribed utterances or with `exclude`, which
    is for validation and test data. Each utterance of which nothing is left gets a `Problem`.
    """
    hasher = hasher or AudioHasher()
    bare = [utt for utt in utterances if not has_transcript(utt)]
    if not bare:
        return [], []
    covered: dict[int, list[list[int]]] = defaultdict(list)  # By the recording's digest.
    known = hasher(filter(has_transcript, utterances)) | (exclude or AudioHashes())
    for digest, *span in known.rows.tolist():
        covered[digest].append(span)
    hashes, found, problems = hasher(bare), [], []
    is_readable = hashes.overlaps(hashes)  # Audio that cannot be read overlaps nothing.
    for utt, row, can_read in zip(bare, hashes.rows.tolist(), is_readable, strict=True):
        digest, start, end, channel = row
        ms_per_second = 1000 * utt.audio.speed
        taken = [
            ((first - start) / ms_per_second, (last - start) / ms_per_second)
            for first, last, other in (covered[digest] if can_read else ())
            # A negative channel stands for all of them.
            if first < end and start < last and (other == channel or min(other, channel) < 0)
        ]
        covered[digest].append([start, end, channel])
        if not taken:
            found.append(replace(utt, text=None))
        elif gaps := _find_gaps(taken, measure_seconds(utt.audio)):
            found += [_slice(utt, *gap) for gap in gaps]
        else:
            reason = "its audio is also listed elsewhere, and is not labelled again."
            problems.append(utt.problem(reason, "skipped"))
    return found, problems


def _find_gaps(taken: Iterable[_Interval], seconds: float) -> list[_Interval]:
    """Return the parts of the time from 0 to `seconds` that lie outside all `taken` intervals."""
    gaps, position = [], 0.0
    for start, end in [*sorted(taken), (seconds, seconds)]:
        if min(start, seconds) - position >= _MIN_GAP_SECONDS:
            gaps.append((position, min(start, seconds)))
        position = max(position, end)
    return gaps


def _slice(utterance: Utterance, start: float, end: float) -> Utterance:
    """Return a part of an utterance, named after its start in the recording."""
    offset = round(utterance.audio.offset + start, 3)
    audio = replace(utterance.audio, offset=offset, duration=round(end - start, 3))
    name = utterance.id.removesuffix(f"@{utterance.audio.offset:.3f}")
    return replace(utterance, id=f"{name}@{offset:.3f}", audio=audio, text=None, timings={})


def cut_at_pauses(
    utterances: Sequence[Utterance], piece_seconds: float = PIECE_SECONDS
) -> tuple[list[Utterance], list[Problem]]:
    """Cut long utterances into pieces of about `piece_seconds`, without the silence between them.

    Short utterances stay whole. The problems are of audio that is unreadable, damaged or silent.
    """
    pieces, problems = [], []
    with ProgressBar("Finding pauses") as progress:
        results = prefetch_map(lambda utt: _cut(utt, piece_seconds), utterances)
        for count, (new_pieces, new_problems) in enumerate(results, start=1):
            pieces += new_pieces
            problems += new_problems
            progress.update(count / len(utterances))
    return pieces, problems


def _cut(utterance: Utterance, piece_seconds: float) -> tuple[list[Utterance], list[Problem]]:
    if 0 < measure_seconds(utterance.audio) <= max_segment_seconds(piece_seconds):
        return [utterance], []
    lost: list[LostSpan] = []
    try:
        blocks = collect_lost_spans(read_blocks(utterance.audio, warn=False), lost)
        segments = VadSegmenter(blocks, piece_seconds)
        spans = [[part.start, part.start + part.signal.seconds] for part in segments]
    except AudioError as error:
        return [], [utterance.problem(error)]
    for left, right in itertools.pairwise(spans):
        if right[0] < left[1]:  # Segments overlap where there was no pause to cut at.
            left[1] = right[0] = round((left[1] + right[0]) / 2, 3)
    pieces = [_slice(utterance, start, end) for start, end in spans if end > start]
    if lost:
        return pieces, [utterance.problem(damage_error(utterance.audio, lost), "warning")]
    return pieces, [] if pieces else [utterance.problem("it holds only silence.", "skipped")]
