import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

from tests.helpers import make_corpus, train

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SONANT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_downloads(tmp_path_factory):
    """No test may fetch a large model, or find one that this machine happens to have."""
    cache = str(tmp_path_factory.mktemp("hub-cache"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": cache}.items():
            patch.setenv(name, str(value))  # For the processes that tests start.
            patch.setattr(huggingface_hub.constants, name, value)
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    make_corpus(folder, 60, test=12)
    return folder


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A run that has learned the tones."""
    settings = {"validation.every": "25%", "validation.train_sample": 10}
    return train(corpus, tmp_path_factory.mktemp("trained"), settings, updates=240)


@pytest.fixture(scope="session")
def streaming(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("streaming"), preset="streaming", updates=400)


@pytest.fixture(autouse=True)
def skip_drawing(request, monkeypatch):
    """Drawing the report's figures takes longer than most tests' training."""
    if "test_report" not in request.node.nodeid:
        monkeypatch.setattr("sonant.training.reporting.plots.plot_curves", lambda *_, **__: "")
        monkeypatch.setattr("sonant.training.reporting.plots.plot_heat_map", lambda *_: "")
