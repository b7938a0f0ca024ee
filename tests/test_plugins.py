import pytest
import torch

import sonant
from sonant.corpus.formats.base import CorpusFormat
from sonant.corpus.reader import read_corpus
from sonant.model.io import save_model
from sonant.training.optim.param_groups import GroupedOptimizer
from sonant.utils.errors import SonantError
from sonant.utils.plugins import load_plugins
from tests.corpus.writers import put
from tests.helpers import ROOT, events, train

METHOD = ROOT / "examples/plugin_method.py"
FORMAT = """
from sonant import extend

class Arrows(extend.CorpusFormat):
    name = "arrows"

    def detect(self, path):
        return path.suffix == ".arrows"

    def read(self, path, reading):
        name, text = path.read_text().split(" -> ")
        yield extend.Utterance(name, extend.AudioSpan.of(name), text)
"""


def test_an_entry_point_adds_a_corpus_format_only_when_it_is_named(tmp_path, monkeypatch):
    put(tmp_path / "arrows_plugin.py", FORMAT)
    put(tmp_path / "arrows-1.dist-info/METADATA", "Name: arrows\nVersion: 1\n")
    put(
        tmp_path / "arrows-1.dist-info/entry_points.txt", "[sonant.plugins]\narrows = arrows_plugin"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(CorpusFormat, "registry", list(CorpusFormat.registry))
    data = put(tmp_path / "list.arrows", "a -> go")
    with pytest.raises(SonantError, match="not in a corpus format"):
        read_corpus(data)
    load_plugins(["arrows"])
    assert [utterance.text for utterance in read_corpus(data).utterances] == ["go"]


def train_method(corpus, out, settings=None, **options):
    config = METHOD.with_suffix(".yaml")
    return train(corpus, out, settings, config=config, plugins=[METHOD], **options)


@pytest.fixture(scope="module")
def method_run(corpus, tmp_path_factory):
    # At one tempo, so few utterances are learned by heart, and new ones then lose their spaces.
    settings = {"validation.every": "25%", "augment.speed": {"tempo": 0.2, "pitch": 0}}
    return train_method(corpus, tmp_path_factory.mktemp("method"), settings, updates=240)


def test_a_plug_in_frontend_and_head_learn_and_decode_with_their_own_search(method_run, corpus):
    recognizer = sonant.load(method_run, plugins=[METHOD])
    settings = recognizer.model.settings
    assert settings.frontend.kind == "example-bands"
    assert settings.decode.search.kind == "example-blank-penalty"
    assert sonant.evaluate(recognizer, corpus).wer <= 10
    assert recognizer.transcribe(corpus / "u0.wav").text
    only_blanks = sonant.load(method_run, plugins=[METHOD], search={"penalty": -100})
    assert not only_blanks.transcribe(corpus / "u0.wav").text


def test_a_plug_in_metric_is_shown_and_selects_the_model(method_run):
    lines = events(method_run, "valid", set="valid")
    best = max(lines, key=lambda line: line["confidence"])
    assert best["confidence"] > lines[0]["confidence"]
    assert f"confidence {best['confidence']:.1f}%" in (method_run.path / "log.txt").read_text()
    assert (method_run.path / f"checkpoints/top-{best['update']:09}.sonant").exists()


def test_a_plug_in_search_has_its_weight_tuned(method_run, corpus, tmp_path):
    """The blank's bias is raised until errors first appear, so one step of penalty undoes them."""
    model, path = sonant.load(method_run, plugins=[METHOD]).model, tmp_path / "biased.sonant"
    for _ in range(40):
        model.text_head().output.bias.data[-1] += 0.5
        save_model(model, path)
        tuning = sonant.tune(path, corpus, plugins=[METHOD])
        if tuning.greedy_cer > 0:
            break
    assert (tuning.search["penalty"], tuning.cer) == (0.5, 0)
    assert sonant.load(path, plugins=[METHOD]).model.settings.decode.search.penalty == 0.5


def test_a_plug_in_update_rule_makes_the_gradients(corpus, tmp_path, monkeypatch):
    grads, step = [], GroupedOptimizer.step

    def record_and_step(optimizer, clocks):
        grads.extend(param.grad.clone() for param in optimizer.parameters if param.ndim == 2)
        return step(optimizer, clocks)

    monkeypatch.setattr(GroupedOptimizer, "step", record_and_step)
    train_method(corpus, tmp_path, updates=1)
    assert max(grad.abs().max() for grad in grads) > 1e-3
    assert torch.cat([grad.mean(dim=1) for grad in grads]).abs().max() < 1e-6
