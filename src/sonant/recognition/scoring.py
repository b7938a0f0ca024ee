"""Scoring a recogniser's hypotheses against a corpus's transcripts.

Validation, decoder tuning and `sonant eval` all score through `ErrorCalculator`, so they normalise
text and count errors alike. The edit distance, WER, CER and BLEU are in `sonant.text.scoring`.
"""

from collections.abc import Iterable

from sonant.corpus.utterance import Utterance
from sonant.text.scoring import AlignMethod, ErrorRates, UtteranceScore
from sonant.text.tokenizer import TextProcessor


class ErrorCalculator:
    """Holds the normalised references of some utterances, and scores hypotheses against them."""

    def __init__(
        self,
        spelling: TextProcessor,
        utterances: Iterable[Utterance],
        method: AlignMethod = "levenshtein",
    ) -> None:
        self._spelling, self._method = spelling, method
        self.utterances = list(utterances)
        transcripts = (utt.transcript(spelling.transcript) for utt in self.utterances)
        self.refs = [spelling.reference(text) for text in transcripts]
        """The reference of each utterance, or `None` if it has no transcript."""

    def score(self, hyps: Iterable[str]) -> list[UtteranceScore]:
        """Align each utterance's hypothesis with its reference, skipping any that has none."""
        return [
            UtteranceScore(utt.id, ref, self._spelling.for_scoring(hyp), self._method)
            for utt, ref, hyp in zip(self.utterances, self.refs, hyps, strict=True)
            if ref is not None
        ]


def error_rates_by_group(
    scores: Iterable[UtteranceScore], groups: Iterable[str]
) -> dict[str, ErrorRates]:
    """Return each group's error rates, sorted by name. `groups` names the group of each score."""
    members: dict[str, list[UtteranceScore]] = {}
    for score, group in zip(scores, groups, strict=True):
        members.setdefault(group, []).append(score)
    return {group: ErrorRates(members[group]) for group in sorted(members)}
