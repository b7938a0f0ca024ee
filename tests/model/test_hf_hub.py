"""Downloading, through the hub's own client, from a mock of the hub that opens no socket."""

import errno
import hashlib
import re
import shutil

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils import _http

import sonant
from sonant.model.hf_hub import DownloadError, HfSource, download_model, is_downloaded
from sonant.model.io import load_model
from tests.helpers import tiny_pretrained

COMMIT = "a" * 40
SOURCE = "hf:someone/model"


class MockHub:
    """Serves a folder as the one commit of someone/model, and notes what is asked of it."""

    def __init__(self, folder):
        self.folder, self.requests, self.downloads = folder, 0, []
        self.failure, self.fails_on = None, ""

    def __call__(self, request):
        self.requests += 1
        path = request.url.path
        if self.failure and path.endswith(self.fails_on):
            if isinstance(self.failure, int):
                return httpx2.Response(self.failure)
            raise self.failure
        listing = re.fullmatch(r"/api/models/someone/model(?:/revision/(\w+))?", path)
        file = re.fullmatch(r"/someone/model/resolve/(\w+)/(.+)", path)
        if not (match := listing or file):
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if match[1] not in (None, "main", COMMIT):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if listing:
            assert request.extensions["timeout"]["connect"] <= 5
            names = [{"rfilename": path.name} for path in self.folder.iterdir()]
            return httpx2.Response(200, json={"id": "model", "sha": COMMIT, "siblings": names})
        content = (self.folder / file[2]).read_bytes()
        if request.method == "GET":
            self.downloads.append(file[2])
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx2.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = MockHub(tmp_path / "hub")
    mock.network = tiny_pretrained(mock.folder)
    for name in ("pytorch_model.bin", "README.md", "adapter.eng.safetensors"):
        (mock.folder / name).write_text(name)
    hooks = {"request": [_http.hf_request_event_hook]}  # It enforces the offline mode.
    transport = httpx2.MockTransport(mock)
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=transport, event_hooks=hooks)
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("source", [SOURCE, f"{SOURCE}@{COMMIT}"])
def test_only_what_is_read_is_downloaded_and_then_the_hub_is_left_alone(hub, source):
    assert not is_downloaded(source) and not hub.requests
    folder = download_model(source)
    configs = ["config.json", "preprocessor_config.json", "tokenizer_config.json", "vocab.json"]
    assert hub.downloads == [*configs, "model.safetensors"]
    hub.requests = 0
    assert is_downloaded(source) and is_downloaded(f"{SOURCE}@{COMMIT}")
    assert download_model(source) == folder and load_model(source).has_vocabulary
    assert not hub.requests


def test_a_download_that_stopped_among_the_shards_goes_on_from_there(hub):
    (hub.folder / "model.safetensors").unlink()
    hub.network.save_pretrained(hub.folder, max_shard_size="20kB")
    *_, last = sorted(path.name for path in hub.folder.glob("model-*"))
    hub.failure, hub.fails_on = 403, last
    with pytest.raises(DownloadError):
        download_model(SOURCE)
    assert not is_downloaded(SOURCE)
    hub.failure, hub.downloads = None, []
    assert load_model(SOURCE).has_vocabulary and hub.downloads == [last]


def test_a_cache_that_another_program_filled_in_part_is_completed(hub):
    for name in ("config.json", "model.safetensors", "preprocessor_config.json"):
        huggingface_hub.hf_hub_download("someone/model", name)
    assert not is_downloaded(SOURCE)
    assert load_model(SOURCE).has_vocabulary and hub.downloads.count("model.safetensors") == 1


@pytest.mark.parametrize(
    ("source", "failure", "reason"),
    [
        (SOURCE, httpx2.ConnectError("No route to host"), "connection .* failed .No route"),
        (SOURCE, httpx2.ConnectTimeout(""), "connection .* failed .ConnectTimeout"),
        (SOURCE, 403, "status 403"),
        (SOURCE, 503, "status 503"),
        (f"{SOURCE}@old", None, "no such revision"),
        ("hf:someone/else", None, "no such model"),
    ],
)
def test_a_failure_is_reported_after_one_attempt(hub, source, failure, reason):
    hub.failure = failure
    with pytest.raises(DownloadError, match=f"Cannot download {source}: .*{reason}") as caught:
        download_model(source)
    assert re.search(reason, caught.value.reason) and hub.requests == 1


def test_offline_mode_a_bad_name_and_a_full_disk_are_named(hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(DownloadError, match="HF_HUB_OFFLINE is set"):
            load_model(SOURCE)
    with pytest.raises(DownloadError, match="no such folder"):
        load_model("hf:not/a/folder")
    assert not hub.requests and not is_downloaded("hf:not/a/folder")

    def fill_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub.file_download, "http_get", fill_disk)
    with pytest.raises(DownloadError, match=r"cache is full.*HF_HOME"):
        download_model(SOURCE)


def test_a_model_that_will_be_refused_has_no_weights_downloaded(hub):
    with pytest.raises(sonant.SonantError, match="no language adapters"):
        load_model(f"{SOURCE}:eng")
    (hub.folder / "model.safetensors").unlink()
    with pytest.raises(sonant.SonantError, match="SONANT_ALLOW_PICKLE=1"):
        load_model(SOURCE)
    assert all(name.endswith(".json") for name in hub.downloads)


def test_a_name_may_have_a_revision_and_a_language(tmp_path):
    for text, parts in (
        ("hf:a/b", ("a/b", None, None)),
        ("hf:a/b@refs/pr/1", ("a/b", "refs/pr/1", None)),
        ("hf:a/b@v1.0:urd-script_arabic", ("a/b", "v1.0", "urd-script_arabic")),
    ):
        assert HfSource.parse(text) == HfSource(*parts) and str(HfSource(*parts)) == text
    (folder := tmp_path / "a@b").mkdir()
    assert HfSource.parse(f"hf:{folder}") == HfSource(str(folder))
    assert HfSource.parse(f"hf:{folder}:qug") == HfSource(str(folder), None, "qug")
    with pytest.raises(sonant.SonantError, match="a folder has no revisions"):
        HfSource.parse(f"hf:{tmp_path}@main")
    shutil.rmtree(folder)
    with pytest.raises(sonant.SonantError, match="no such folder"):
        HfSource.parse(f"hf:{folder}")
