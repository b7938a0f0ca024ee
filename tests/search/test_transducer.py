import itertools

import numpy as np
import pytest
import torch

from sonant.lm.ngram import NgramSettings, train_ngram
from sonant.model.heads.lm import NeuralLmFile
from sonant.search.base import GreedySettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.transducer import TransducerSearchSettings
from tests.helpers import hear, tiny_lm, tiny_transducer, transducer_score

UNPRUNED = {"size": 1000, "nbest": 1000, "threshold": 1e4, "max_tokens": 2}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def search(model, frames, settings, **language):
    searcher = settings.build(
        SearchLexicon((head := model.text_head()).units, model.settings.text, **language)
    )
    actual = searcher(model.scorer(head, hear(model, *frames)[0]))
    return [
        {" ".join(word.word for word in words): score for words, score in hyps} for hyps in actual
    ]


def enumerated(model, added):
    best, (taps, _) = {}, hear(model, 8)  # Two frames.
    for ids in (ids for count in range(5) for ids in itertools.product(range(3), repeat=count)):
        words = "".join(" ab"[i] for i in ids).split()
        score = transducer_score(model.text_head(), taps, ids, max_per_frame=2) + added(ids, words)
        best[" ".join(words)] = max(best.get(" ".join(words), -np.inf), score)
    return {text: score for text, score in best.items() if score > -np.inf}


@pytest.mark.parametrize("decoder", ["stateless", "lstm"])
@pytest.mark.parametrize(
    "lm_settings", [{}, {"backward": True}, {"decoder": {"kind": "transformer"}}], ids=str
)
def test_an_unpruned_search_with_a_neural_lm_equals_enumeration(tmp_path, decoder, lm_settings):
    model, _ = tiny_transducer(decoder), tiny_lm(tmp_path / "lm", **lm_settings)
    lm = NeuralLmFile(tmp_path / "lm").load_for(model.text_head())
    expected = enumerated(
        model, lambda ids, _: 0.3 * lm.batch_scorer(1).score([[ids]])[0][0] + len(ids)
    )
    [actual] = search(
        model, [8], TransducerSearchSettings(**UNPRUNED, token_score=1), neural_lms=[lm]
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_with_an_n_gram_lm_and_a_closed_vocabulary_it_equals_enumeration():
    model, lm = (
        tiny_transducer(),
        train_ngram([["a", "b"], ["ab"], ["ba", "a"]], NgramSettings()).model,
    )
    expected = enumerated(
        model, lambda _, words: 2 * lm.score(words).sum() if {*words} <= {*lm.words} else -np.inf
    )
    settings = TransducerSearchSettings(**UNPRUNED, lm_weight=2, vocabulary="closed")
    [actual] = search(model, [8], settings, lm=lm)
    assert {text: score for text, score in actual.items() if score > -500} == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("decoder", ["stateless", "lstm"])
@pytest.mark.parametrize("blank", [-9, 0, 2])
def test_greedy_takes_the_likeliest_move_at_each_node(decoder, blank):
    head = (model := tiny_transducer(decoder)).text_head()
    head.joiner.output.bias[-1] += blank
    taps, _ = hear(model, 150, 30, 1)
    for row, actual in enumerate(head.scorer(taps).best_path()):
        expected, read = [], [3]
        for t, frame in enumerate(taps["encoder"].values[row, : taps["encoder"].lengths[row]]):
            for _ in range(4):
                features = head.decoder(
                    torch.tensor([read]), head.decoder.init_state(1, ()), ()
                ).features
                token = int(
                    head.joiner(
                        head.joiner.hear(frame), head.joiner.recall(features[0, -1])
                    ).argmax()
                )
                if token == 3:
                    break
                read.append(token)
                expected.append((token, t))
        assert [(emitted.id, emitted.start) for emitted in actual] == expected
        assert expected or row or blank > 0


@pytest.mark.parametrize("settings", [GreedySettings(), TransducerSearchSettings(nbest=3)], ids=str)
def test_a_batch_finds_what_each_utterance_does_alone(settings):
    model, frames = tiny_transducer("lstm"), (60, 9, 33, 1)
    for count, actual in zip(frames, search(model, frames, settings), strict=True):
        assert [actual] == [
            pytest.approx(scores, abs=1e-3) for scores in search(model, [count], settings)
        ]
