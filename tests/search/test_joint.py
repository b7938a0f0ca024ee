import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.model.heads.lm import NeuralLmFile
from sonant.search.base import GreedySettings
from sonant.search.beam import BeamSettings
from sonant.search.joint import JointSettings, TokenHypothesis, splice_directions
from sonant.search.lexicon import SearchLexicon
from sonant.search.rescoring import RescoreSettings
from sonant.search.scorers import ScorerSet, SequenceScorer, StepScores
from tests.helpers import hear, tiny_hybrid, tiny_lm

LONGEST = 4
UNPRUNED = {"size": 200, "nbest": 200, "threshold": 1e4, "max_rate": 0, "backward_weight": 0}
UNPRUNED["length_power"] = 0
ALL_SEQUENCES = [ids for n in range(LONGEST + 1) for ids in itertools.product(range(3), repeat=n)]
DECODERS = [{"kind": "lstm"}, {"kind": "transformer"}]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr("sonant.search.scorers._EXTRA_TOKENS", LONGEST)


def search(model, taps, settings, head_name="attention", **language):
    head = model.text_head(head_name)
    searcher = settings.build(SearchLexicon(head.units, model.settings.text, **language))
    return searcher(model.scorer(head, taps))


def text_of(hypothesis):
    return " ".join(hyp.word for hyp in hypothesis.words)


def alone(head, taps, ids):
    """By teacher forcing, with no search."""
    return head.teacher_force(taps, [list(ids)]).target_log_probs().sum().item()


def by_ctc(model, taps, ids):
    log_probs, target = model.head("ctc")(taps)[0].double(), torch.tensor(ids, dtype=int)
    return -F.ctc_loss(log_probs, target, [len(log_probs)], [len(ids)], 3, reduction="sum").item()


def best_by_text(score):
    best = {}
    for ids in ALL_SEQUENCES:
        text = " ".join("".join(" ab"[i] for i in ids).split())
        best[text] = max(best.get(text, -np.inf), score(ids, text.split()))
    return {text: total for text, total in best.items() if total > -np.inf}


@pytest.mark.parametrize("decoder", DECODERS, ids=str)
@pytest.mark.parametrize("head_name", ["attention", "backward"])
@pytest.mark.parametrize(("ctc_weight", "length_power"), [(0, 0), (0.3, 1), (1, 0)])
def test_an_unpruned_search_equals_enumeration(
    short, tmp_path, decoder, head_name, ctc_weight, length_power
):
    model = tiny_hybrid(decoder=decoder)
    tiny_lm(tmp_path / "lm", decoder=decoder, backward=head_name == "backward")
    lm, (taps, _) = NeuralLmFile(tmp_path / "lm").load_for(model.text_head()), hear(model, 22)

    def score(ids, _):
        total = (1 - ctc_weight) * alone(model.head(head_name), taps, ids) + 0.2 * len(ids)
        total += 0.5 * alone(lm, taps, ids) + (ctc_weight and ctc_weight * by_ctc(model, taps, ids))
        return total / (len(ids) + 1) ** length_power

    weights = {"ctc_weight": ctc_weight, "length_power": length_power, "neural_weight": 0.5}
    settings = JointSettings(**UNPRUNED | weights, token_score=0.2)
    [hyps] = search(model, taps, settings, head_name, neural_lms=[lm])
    assert {text_of(hyp): hyp.score for hyp in hyps} == pytest.approx(best_by_text(score), abs=1e-4)
    assert [hyp.score for hyp in hyps] == sorted((hyp.score for hyp in hyps), reverse=True)


@pytest.mark.parametrize("head_name", ["attention", "backward"])
def test_with_an_n_gram_lm_and_a_closed_vocabulary_it_equals_enumeration(short, head_name):
    model, sentences = tiny_hybrid(), [["a", "b"], ["ab"], ["b", "ba", "a"], ["a", "ab"]]
    lm, (taps, _) = train_ngram(sentences, NgramSettings()).model, hear(model, 22)

    def score(ids, words):
        if not set(words) <= set(lm.words):
            return -np.inf
        acoustic = (alone(model.head(head_name), taps, ids) + by_ctc(model, taps, ids)) / 2
        return acoustic + 2 * lm.score(words).sum() + 0.5 * len(words)

    settings = JointSettings(**UNPRUNED, lm_weight=2, word_score=0.5, vocabulary="closed")
    [hyps] = search(model, taps, settings, head_name, lm=lm)
    assert {text_of(hyp): hyp.score for hyp in hyps} == pytest.approx(best_by_text(score), abs=1e-4)


def test_the_other_direction_rescores_with_its_decoder_and_its_lm(short, tmp_path):
    model, _ = tiny_hybrid(), tiny_lm(tmp_path / "lm", backward=True)
    lm, (taps, _) = NeuralLmFile(tmp_path / "lm").load_for(model.text_head()), hear(model, 22)

    def score(ids, _):
        judges = {model.head("attention"): 0.6, model.head("backward"): 0.4, lm: 0.3}
        return sum(weight * alone(head, taps, ids) for head, weight in judges.items())

    settings = JointSettings(**UNPRUNED | {"backward_weight": 0.4}, ctc_weight=0)
    [hyps] = search(model, taps, settings, neural_lms=[lm])
    assert {text_of(hyp): hyp.score for hyp in hyps} == pytest.approx(best_by_text(score), abs=1e-4)


@pytest.mark.parametrize("decoder", DECODERS, ids=str)
@pytest.mark.parametrize("head_name", ["attention", "backward"])
def test_a_beam_of_one_is_greedy(decoder, head_name):
    model = tiny_hybrid(" abcdefg", decoder=decoder)
    taps, _ = hear(model, 90, 40, 7, 61)
    head = model.text_head(head_name)
    head.output.bias[-1] -= 2
    language, scorer = SearchLexicon(head.units, model.settings.text), head.scorer(taps)
    greedy, narrow = (
        settings.build(language)(scorer) for settings in (GreedySettings(), JointSettings(size=1))
    )
    assert [hyps[0].words for hyps in narrow] == [hyps[0].words for hyps in greedy]
    assert any(hyps[0].words for hyps in greedy)


@pytest.mark.parametrize("decoder", DECODERS, ids=str)
@pytest.mark.parametrize(
    "settings",
    [JointSettings(nbest=3), JointSettings(splice=True), RescoreSettings(nbest=3)],
    ids=str,
)
def test_a_batch_finds_what_each_utterance_does_alone(decoder, settings):
    model, frames = tiny_hybrid(decoder=decoder), (60, 9, 33, 1)
    together = search(model, hear(model, *frames)[0], settings)
    for count, hyps in zip(frames, together, strict=True):
        [expected] = search(model, hear(model, count)[0], settings)
        assert list(map(text_of, hyps)) == list(map(text_of, expected))
        assert [hyp.score for hyp in hyps] == pytest.approx(
            [hyp.score for hyp in expected], abs=1e-3
        )


def test_a_neural_lm_with_no_weight_changes_nothing(tmp_path):
    model, _ = tiny_hybrid(), tiny_lm(tmp_path / "lm")
    lm, (taps, _) = NeuralLmFile(tmp_path / "lm").load_for(model.text_head()), hear(model, 50)
    plain = search(model, taps, JointSettings(nbest=5))
    assert search(model, taps, JointSettings(nbest=5, neural_weight=0), neural_lms=[lm]) == plain
    assert search(model, taps, JointSettings(nbest=5, neural_weight=2), neural_lms=[lm]) != plain


def test_rescoring_adds_the_decoders_scores_to_the_first_passs():
    model = tiny_hybrid()
    taps, _ = hear(model, 30)
    [first], expected = search(model, taps, BeamSettings(nbest=10), "ctc"), {}
    for hyp in first:
        ids = model.text_head().units.encode(text_of(hyp))
        both = [alone(model.head(name), taps, ids) for name in ("attention", "backward")]
        expected[text_of(hyp)] = hyp.score + 2 * np.dot(both, [0.7, 0.3])
    [hyps] = search(model, taps, RescoreSettings(nbest=10, attention_weight=2, margin=99))
    assert {text_of(hyp): hyp.score for hyp in hyps} == pytest.approx(expected, abs=1e-4)
    assert text_of(hyps[0]) == max(expected, key=expected.get)


def lengths(model, **settings):
    settings = JointSettings(**{"length_power": 0} | settings)
    head, (taps, _) = model.text_head(), hear(model, 100)  # A second.
    searcher = settings.build(SearchLexicon(head.units, model.settings.text))
    return [len(hyp.ids) for hyp in searcher.search_tokens(ScorerSet.wrap(head.scorer(taps)))[0]]


def test_the_length_and_the_end_can_be_controlled(monkeypatch):
    monkeypatch.setattr("sonant.search.scorers._EXTRA_TOKENS", 0)
    model = tiny_hybrid(" abcdefghijklmnop")
    assert lengths(model)[0] < 2
    assert set(lengths(model, min_rate=6, max_rate=6)) == {6}
    assert lengths(model, token_score=9, max_rate=7)[0] == 7
    assert lengths(model, end_threshold=1.01, max_rate=7)[0] >= 2


@pytest.mark.parametrize(
    "settings", [GreedySettings(), JointSettings(size=1, ctc_weight=0), JointSettings()], ids=str
)
def test_a_decoder_that_is_stuck_does_not_run_away(settings):
    model = tiny_hybrid()
    model.head("attention").output.bias[1] += 12  # It would write "a" for ever,
    model.head("ctc").output.bias[3] += 50  # though nothing is said.
    [[hyp]] = search(model, hear(model, 1500)[0], settings)
    assert len(text_of(hyp)) <= (0 if settings == JointSettings() else 12)


def make_hyp(text, peaks, scores):
    return TokenHypothesis(
        np.array([list(map(ord, text)), peaks, scores, scores], float).T, sum(scores)
    )


def test_the_best_answer_can_be_a_splice():
    forward = make_hyp("abcxy", [0, 2, 4, 6, 8], [-1, -1, -2, -9, -9])
    backward = make_hyp("zzcde", [0, 2, 5, 6, 8], [-9, -9, -1, -1, -1])
    [joined] = splice_directions([forward], [backward])
    assert ("".join(map(chr, joined.ids)), joined.score) == ("abcde", -5)
    elsewhere = make_hyp("zzcde", [0, 5, 6, 7, 8], [-9, -9, -1, -1, -1])  # It is another "c".
    assert not list(splice_directions([forward], [elsewhere]))


def test_an_early_end_does_not_prune_a_long_text_that_is_better_for_each_token():
    class Unsure(SequenceScorer):
        def make_step_fn(self):
            count = itertools.count()

            def step(going, parents, tokens):
                i = next(count)
                shares = np.array([0.15, 0.15, 0.15, 0.01] if i < 100 else [0, 0, 0, 1]) + 1e-9
                shares[1 + i % 2] += 0.54 * (i < 100)
                peaks = np.full((*tokens.shape, 1), i)
                return StepScores(np.tile(np.log(shares, dtype="f4"), (*tokens.shape, 1)), peaks)

            return step

    model = tiny_hybrid()
    searcher = JointSettings().build(SearchLexicon(model.text_head().units, model.settings.text))
    [[best]] = searcher(Unsure(3, False, np.array([200]), 0.04, 40))
    assert text_of(best) == "ab" * 50


def test_spliced_hypotheses_are_scored_as_any_other():
    model = tiny_hybrid()
    taps, _ = hear(model, 60)
    head, settings = model.text_head(), JointSettings(splice=True, token_score=1.5)
    [hyps] = settings.build(SearchLexicon(head.units, model.settings.text)).search_tokens(
        model.scorer(head, taps)
    )
    expected = [
        (alone(head, taps, hyp.ids) + by_ctc(model, taps, hyp.ids)) / 2 + 1.5 * len(hyp.ids)
        for hyp in hyps
    ]
    scores = np.array([hyp.score for hyp in hyps])  # Some have too many tokens for CTC.
    assert np.where(scores < -1e5, -np.inf, scores).tolist() == pytest.approx(expected, abs=1e-3)
