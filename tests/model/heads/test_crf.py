"""A CTC head's second scores, which are trained by CTC-CRF and searched with an LM."""

import math

import numpy as np
import pytest
import torch

from sonant import evaluate, load
from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.model.heads.crf import estimate_trigram
from sonant.model.io import load_model
from sonant.search.beam import BeamSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Emissions
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import CharTokenizer
from sonant.training.autoconfig.resolve import lm_decoding_defaults
from sonant.utils.devices import CPU
from tests.helpers import posteriors, recipe, train, utterance


def test_the_trigram_is_interpolated_absolute_discounting_of_shared_ngrams():
    targets = [np.array(ids) for ids in ([0, 1, 2], [0, 1, 2], [0, 1, 1], [0, 1])]
    weights = np.exp(estimate_trigram(targets, 3))
    probs = weights / weights.sum(axis=2, keepdims=True)
    assert np.ptp(weights.sum(axis=2)) == pytest.approx(0, abs=1e-9)
    # The three distinct transcripts have 8 tokens. Only one of them has token 2, `1 1` or `1 2`.
    unigram = np.array([3 - 0.8, 4 - 0.8, 0]) / 8 + (1 - 5.4 / 8) / 3
    bigram = (np.array([0, 3 - 0.8, 0]) + 0.8 * unigram) / 3
    assert probs[2, 0] == pytest.approx(bigram)
    assert probs[3, 0] == pytest.approx((np.array([0, 3 - 0.8, 0]) + 0.8 * bigram) / 3)
    assert probs[0, 1] == pytest.approx(unigram)
    assert np.isfinite(estimate_trigram([], 3)).all()


def test_the_search_takes_the_second_scores_only_as_far_as_it_has_an_lm():
    tokenizer = CharTokenizer(list(" ab"), TextPolicy())
    lm = train_ngram([["a"], ["b"]], NgramSettings()).model
    plain, second = (posteriors(tokenizer.tokens, letter) for letter in "ab")

    def decode(lm, **settings):
        search = BeamSettings(**{"crf_share": 1} | settings).build(
            SearchLexicon(tokenizer, TextPolicy(), lm)
        )
        return search.search(Emissions(plain, lm_frames=second))[0].words[0].word

    assert decode(lm, lm_weight=2) == "b"
    assert decode(lm, lm_weight=2, crf_share=0) == "a"
    assert decode(None, lm_weight=2) == decode(lm, lm_weight=0.1) == "a"


def test_it_learns_and_is_tuned_stored_and_streamed(corpus, tmp_path):
    settings = {"model.heads.ctc.crf_weight": 0.75, "model.heads.ctc.crf_start": 0.2}
    run = train(corpus, tmp_path / "run", settings, preset="streaming", updates=300)
    model = load_model(run)
    crf, search = model.text_head().crf, model.settings.decode.search
    assert crf.trigram.std() > 0.5 and crf.output.weight.abs().max() > 0.01
    assert (search.kind, search.crf_share) == ("beam", 1)
    assert evaluate(load(run), corpus).wer <= 5
    losses = [line["losses"]["ctc"] for line in run.metrics() if line["event"] == "train"]
    assert all(map(math.isfinite, losses)) and 0 <= losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(
    ("num_words", "settings", "preset", "is_proposed"),
    [
        (400, {}, "ctc", True),
        (100, {}, "ctc", False),
        (400, {"lm.enabled": False}, "ctc", False),
        (400, {}, "streaming", False),
        (400, {}, "hybrid", False),
    ],
)
def test_the_plan_chooses_it_for_a_ctc_model_with_many_words(
    num_words, settings, preset, is_proposed
):
    deep = {"model.encoder.layers": 12, "model.encoder.attention_every": 0}
    base = recipe(settings | deep, preset)
    utterances = [utterance("u", f"word{number}") for number in range(num_words)]
    inventories = {name: {"symbols": list("abc")} for name in base.model.heads}
    model = base.with_defaults(lm_decoding_defaults(base, inventories, utterances, CPU)).model
    assert (model.heads["ctc"].crf_weight > 0, model.encoder.kernel == 5) == (is_proposed,) * 2
    assert not lm_decoding_defaults(base, inventories, utterances, torch.device("cuda"))
    repeated = base.with_defaults(
        lm_decoding_defaults(base, inventories, 3 * utterances, CPU)
    ).model
    assert (repeated.heads["ctc"].crf_weight, repeated.encoder.kernel) == (0, model.encoder.kernel)
