from dataclasses import replace

import numpy as np
import pytest
import torch

from sonant.corpus.utterance import TimedLabel
from sonant.model.heads.base import NoTargetError
from sonant.model.model import Model, ModelSettings
from sonant.model.taps import Frames
from tests.helpers import batch_of, example, utterance
from tests.model.heads.test_asg_loss import every_path

WORDS = (TimedLabel(0.02, 0.06, "AB"), TimedLabel(0.06, 0.07, "<sil>"), TimedLabel(0.07, 0.09, "b"))


def head_of(symbols=" ab", **settings):
    torch.manual_seed(0)
    inventory = symbols if isinstance(symbols, dict) else {"symbols": list(symbols), "lexicon": {}}
    document = {
        "encoder": {"kind": "lean", "width": 8},
        "heads": {"asg": {"kind": "asg", **settings}},
    }
    head = Model(ModelSettings.parse(document), {"asg": inventory}).head("asg")
    torch.nn.init.normal_(head.criterion.transitions)
    return head


def case(head, frames, text="ab", **timings):
    sample = example("u", frames)
    sample.targets["asg"] = head.target(replace(utterance("u", text), timings=timings))
    return {"encoder": Frames(torch.randn(1, frames, 8), torch.tensor([frames]))}, batch_of(
        [sample]
    )


def test_targets_are_surrounded_and_packed():
    assert head_of().tokenize("abb a").labels.tolist() == [0, 1, 2, 3, 0, 1, 0]
    assert head_of(surround="a", replabels=0).tokenize("abb").labels.tolist() == [1, 2, 1]
    words = head_of([" go", " on"], units="word", surround=False)
    assert words.tokenize("go go on").labels.tolist() == [0, 2, 0, 2, 1]


def test_word_pieces_need_no_silence_between_words_and_each_has_its_row():
    tokens = {"symbols": [" a", "a", " b"], "aliases": {}, "spellings": {}, "ending": []}
    head = head_of(tokens, units={"kind": "tokens", "file": "given"}, surround=False)
    assert head.tokenize("aa b").labels.tolist() == [0, 1, 2]
    assert len(head.heatmap_labels()[1]) == head.criterion.outputs


def test_segments_are_folded_and_one_that_is_no_unit_is_reported():
    head = head_of(
        [" aa", " h#"], units={"kind": "phone", "fold": True}, segmentation="phones", surround=False
    )
    phones = [TimedLabel(i, i + 1, label) for i, label in enumerate(["pau", "ao", "q", "h#"])]
    assert case(head, 9, phones=phones)[1].targets("asg")[0].labels.tolist() == [1, 0, 1]
    with pytest.raises(NoTargetError, match="'zh' in its segmentation"):
        case(head, 9, phones=[TimedLabel(0, 1, "zh")])


def test_each_stage_has_the_loss_that_enumeration_gives():
    head = head_of(replabels=0, surround=False)
    taps, batch = case(head, 5)
    scores, moves = head.logits(taps)[0], head.criterion.transitions

    def loss(name):
        return head.loss(name, taps, batch).values.sum()

    def linseg(scores):
        all_paths = np.logaddexp.reduce(
            [score for score, _ in every_path(scores.tolist(), moves.tolist())]
        )
        path = [1, 1, 1, 2, 2]
        return all_paths - (scores[range(5), path].sum() + moves[path[1:], path[:-1]].sum()).item()

    paths = every_path(scores.log_softmax(-1).tolist(), moves.tolist())
    aligned = -np.logaddexp.reduce([score for score, labels in paths if labels == [1, 2]])
    expected = {"linseg": linseg(scores), "zeronet": linseg(0 * scores), "aligned": aligned}
    assert {name: loss(name).item() for name in expected} == pytest.approx(expected, abs=1e-4)
    for name, learners in (("zeronet", [False, True]), ("aligned", [True, False])):
        gradients = torch.autograd.grad(loss(name), [head.output.weight, moves], allow_unused=True)
        assert [grad is not None for grad in gradients] == learners


def test_the_zero_net_gradient_is_expected_less_observed_counts():
    head = head_of(replabels=0, surround=False)
    torch.nn.init.zeros_(head.criterion.transitions)
    head.loss("zeronet", *case(head, 4)).values.sum().backward()
    observed = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 1, 1]])
    torch.testing.assert_close(head.criterion.transitions.grad, 3 / 9 - observed)


@pytest.mark.parametrize(("frames", "path"), [(10, "0011220220"), (6, "012020")])
def test_a_segmentation_gives_each_frame_its_label_and_loses_none(frames, path):
    head = head_of(segmentation="words")
    taps, batch = case(head, frames, words=WORDS)
    batch.examples[0].seconds = 0.1
    paths = head._segmented_paths(batch, torch.tensor([frames]))
    assert "".join(map(str, paths[0].tolist())) == path
    wrong = head.scorer(taps).emissions[0].best_path() != paths[0]
    assert head.metrics(taps, batch)["fer"].mean().item() == pytest.approx(100 * wrong.mean())
    with pytest.raises(NoTargetError, match="no timings called 'words'"):
        case(head, frames, phones=WORDS)


@pytest.mark.parametrize("variant", [{}, {"garbage": True}, {"states": 2}])
def test_viterbi_finds_the_best_path_with_its_transitions(variant):
    head = head_of(replabels=0, **variant)
    for _ in range(3):
        taps, _ = case(head, 5)
        paths = every_path(
            head.logits(taps)[0].tolist(), head.criterion.transitions.tolist(), **variant
        )
        _, labels = max(paths, key=lambda path: path[0])
        assert labels is None or [token.id for token in head.scorer(taps).best_path()[0]] == labels
