"""Whole runs, which show that each part learns."""

import pytest
import yaml

import sonant
from sonant.corpus.reader import read_corpus
from tests.helpers import ROOT, events, make_corpus, real_data, train, write_table


def test_the_default_recipe_learns_with_both_heads(trained, corpus):
    for head in ("ctc", "intermediate"):
        assert sonant.evaluate(sonant.load(trained, head=head), corpus).wer == 0


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("conformer", {}),
        ("transformer", {}),
        ("ctc", yaml.safe_load((ROOT / "examples/stages.yaml").read_text()) | {"extends": None}),
        ("ctc", {"model.heads.ctc.units": "word"}),
        ("ctc", {"model.heads.ctc.units": {"kind": "subword", "size": 9}}),
        ("ctc", {"optimizer": {"kind": "adamw", "lr": 0.01}}),
    ],
)
@pytest.mark.slow
def test_other_recipes_learn(tmp_path, preset, settings):
    make_corpus(tmp_path / "data", 300, test=30)  # A Transformer memorises fewer than this.
    run = train(tmp_path / "data", tmp_path / "run", settings, preset=preset, updates=300)
    assert sonant.evaluate(sonant.load(run), tmp_path / "data").wer <= 10


@pytest.mark.slow
def test_a_plug_in_adds_an_encoder_a_head_and_a_loss(corpus, tmp_path):
    example = ROOT / "examples/plugin"
    plugins = [example.with_suffix(".py")]
    run = train(corpus, tmp_path, config=example.with_suffix(".yaml"), plugins=plugins, updates=400)
    first, *_, last = (line["losses"] for line in events(run, "train"))
    assert first.keys() == {"ctc", "intermediate", "count", "smooth", "total"}
    assert last["count"] < first["count"]
    assert sonant.evaluate(sonant.load(run, plugins=plugins), corpus).wer <= 10
    with pytest.raises(sonant.SonantError, match="--plugin"):
        sonant.resume(run)


def test_a_head_can_learn_another_column(tmp_path):
    make_corpus(tmp_path / "data", 30)
    settings = {"model.heads.intermediate": {"transcript": "speaker", "units": "word"}}
    run = train(tmp_path / "data", tmp_path / "run", settings, updates=40)
    assert sonant.load(run, head="intermediate").head.units.tokens[0] == " s0"


@pytest.mark.slow
def test_ten_real_utterances_are_memorised_with_no_settings(tmp_path):
    ten = read_corpus(real_data("an4"), "train").utterances[::95]
    write_table(tmp_path / "ten.csv", [{"path": utt.audio, "text": utt.text} for utt in ten])
    run = sonant.train(tmp_path / "ten.csv", out=tmp_path / "run", quiet=True)
    hyps = sonant.load(run).transcribe([utt.audio.source.path for utt in ten])
    assert [hyp.text for hyp in hyps] == [utt.text for utt in ten]
