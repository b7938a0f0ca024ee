import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from sonant.text.bleu import bleu

SENTENCES = st.lists(st.sampled_from("ab"), max_size=9).map(" ".join)


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=8))
def test_bleu_equals_sacrebleus(pairs):
    references, hypotheses = zip(*pairs, strict=True)
    oracle = sacrebleu.BLEU(tokenize="none", smooth_method="none", effective_order=True)
    assert bleu(pairs) == pytest.approx(oracle.corpus_score(hypotheses, [references]).score)
