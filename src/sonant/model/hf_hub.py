"""Finding the files of a Hugging Face speech model: in a folder, in the cache, or on the hub.

A model is named `hf:NAME[@REVISION][:LANGUAGE]`. Only the files that sonant reads are downloaded,
and the hub is not asked again about a model that is in the cache.
"""

import errno
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub

from sonant.model.file_format import HF_PREFIX
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.settings import RawConfig

ALLOW_PICKLE_ENV = "SONANT_ALLOW_PICKLE"
PICKLE_CURE = f"If it has only pickled weights and you trust it, set {ALLOW_PICKLE_ENV}=1."

_SOURCE = re.compile(r"(?P<name>.*?)(@(?P<revision>[^@:]+))?(:(?P<language>[\w-]+))?", re.DOTALL)
_PREPROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
# `vocab.json` is fetched last, so a cache that has it has the others too.
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)
_CONNECT_SECONDS = 4.0
"""How long to wait for a connection, where a firewall drops it without an answer."""


class DownloadError(SonantError):
    """A model that is not in the cache could not be downloaded. `reason` is a clause for why."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class HfSource:
    """A model on the hub or in a folder, and perhaps one of its language adapters."""

    name: str
    revision: str | None = None
    """A branch, a tag or a commit on the hub."""
    language: str | None = None

    @classmethod
    def parse(cls, source: str) -> Self:
        """Read `hf:NAME[@REVISION][:LANGUAGE]`. A folder's own name may hold either mark."""
        text = os.path.expanduser(source.removeprefix(HF_PREFIX))
        if os.path.isdir(text):
            return cls(text)
        match = _SOURCE.fullmatch(text)
        assert match
        name, revision, language = match.group("name", "revision", "language")
        if language and os.path.isdir(folder := text.removesuffix(f":{language}")):
            return cls(folder, None, language)
        if os.path.isdir(name):
            raise SonantError(f"{source}: a folder has no revisions. Leave out @{revision}.")
        if not name or name.startswith(".") or os.path.isabs(name):
            raise SonantError(f"{source}: there is no such folder. Check the path.")
        return cls(name, revision, language)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{HF_PREFIX}{self.name}{revision}{f':{self.language}' if self.language else ''}"


@dataclass(frozen=True)
class HfFiles:
    """The folder that holds a model's files, or as many of them as have been downloaded."""

    source: HfSource
    folder: Path

    def has(self, name: str) -> bool:
        """Return whether the folder has this file."""
        return (self.folder / name).is_file()

    def read_json(self, name: str, required: bool = True) -> RawConfig:
        """Return the keys and values in a file. One that is not `required` may be absent."""
        if not self.has(name):
            if required:
                raise self.error(f"it has no {name}. Check the name or the folder.")
            return {}
        try:
            document = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.damaged(name, error) from None
        if not isinstance(document, dict):
            raise self.damaged(name, "it should hold keys and values")
        return document

    def preprocessor_config(self) -> RawConfig:
        """Return the feature extractor's settings, which may be within the processor's."""
        own_file, processor_file = _PREPROCESSOR_FILES
        nested = self.read_json(processor_file, required=False).get("feature_extractor")
        return nested if isinstance(nested, dict) else self.read_json(own_file)

    def is_ctc(self) -> bool:
        """Return whether the model was trained for CTC, and so has a vocabulary."""
        architectures = self.read_json("config.json").get("architectures")
        return isinstance(architectures, list) and any(
            str(name).endswith("ForCTC") for name in architectures
        )

    def weight_files(self, available: Callable[[str], bool] | None = None) -> list[str]:
        """Return the files of weights: one or all its shards, and then any language adapter.

        The choice is among the files that are `available`, by default those in the folder.
        """
        available = available or self.has
        wholes, adapters = ["model.safetensors"], [f"adapter.{self.source.language}.safetensors"]
        if is_pickle_allowed():
            wholes.append("pytorch_model.bin")
            adapters.append(f"adapter.{self.source.language}.bin")
        choices = [name for whole in wholes for name in (whole, f"{whole}.index.json")]
        if not (main := next(filter(available, choices), None)):
            raise self.error(f"it has no {wholes[0]}. {PICKLE_CURE}")
        names = self._shards(main) if main.endswith(".json") else [main]
        if self.source.language:
            names.append(next(filter(available, adapters), adapters[0]))
        if missing := [name for name in names if not available(name)]:
            cure = PICKLE_CURE if missing[0] in adapters else "Copy or download it again."
            raise self.error(f"it has no {missing[0]}. {cure}")
        return names

    def _shards(self, index: str) -> list[str]:
        shards = self.read_json(index).get("weight_map")
        suffix = re.escape(Path(index.removesuffix(".index.json")).suffix)
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if not names or not all(re.fullmatch(rf"[\w.-]+{suffix}", name) for name in names):
            raise self.damaged(index, "its weight_map should name files of its kind beside it")
        return names

    def error(self, problem: str) -> SonantError:
        """Return an error about this model. `problem` gives the cause and the cure."""
        return SonantError(f"Cannot open {self.source}: {problem}")

    def damaged(self, name: str, cause: object) -> SonantError:
        """Return an error about a file that cannot be read."""
        path, cure = self.folder / name, "Copy or download it again."
        return self.error(f"{path} is damaged ({summarize_error(cause)}). {cure}")


def is_pickle_allowed() -> bool:
    """Return whether the user has allowed weights that exist only as a pickle."""
    return os.environ.get(ALLOW_PICKLE_ENV) == "1"


def summarize_error(error: object) -> str:
    """Return the first line of another library's error, to quote in a message."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def is_downloaded(source: str) -> bool:
    """Return whether `hf:NAME` can be opened with no download. This never uses the network."""
    parsed = HfSource.parse(source)
    files = _find_in_cache(parsed)
    return os.path.isdir(parsed.name) or bool(files and _has_configs(files) and _has_weights(files))


def download_model(source: str) -> Path:
    """Download what the cache lacks of `hf:NAME`, and return its folder, or raise `DownloadError`.

    Without a network, this fails within seconds.
    """
    return fetch_weights(fetch_configs(HfSource.parse(source))).folder


def fetch_configs(source: HfSource) -> HfFiles:
    """Find or download a model's small files, which show whether its weights are worth fetching."""
    if os.path.isdir(source.name):
        return HfFiles(source, Path(source.name))
    if (cached := _find_in_cache(source)) and _has_configs(cached):
        return cached
    available = _list_files(source, source.revision)
    if "config.json" not in available:
        raise SonantError(f"Cannot open {source}: it has no config.json. Check the name.")
    files = HfFiles(source, _download(source, "config.json", source.revision).parent)
    for name in _PREPROCESSOR_FILES + (_TOKENIZER_FILES if files.is_ctc() else ()):
        if name in available:
            _download(source, name, files.folder.name)  # The folder is named after the commit.
    return files


def fetch_weights(files: HfFiles) -> HfFiles:
    """Download any weights that the folder lacks, from the same commit as its other files."""
    source, commit = files.source, files.folder.name
    if os.path.isdir(source.name) or _has_weights(files):
        return files
    on_hub = _list_files(source, commit)

    def is_available(name: str) -> bool:
        if name.endswith(".index.json") and name in on_hub:
            _download(source, name, commit)  # It is read to find the shards.
        return name in on_hub

    names = files.weight_files(is_available)
    log.info("Downloading %s into %s", source, huggingface_hub.constants.HF_HUB_CACHE)
    for name in names:
        _download(source, name, commit)
    return files


def _find_in_cache(source: HfSource) -> HfFiles | None:
    try:
        path = huggingface_hub.try_to_load_from_cache(
            source.name, "config.json", revision=source.revision
        )
    except (OSError, ValueError):  # The name is not one that the hub could have.
        return None
    return HfFiles(source, Path(path).parent) if isinstance(path, str) else None


def _has_configs(files: HfFiles) -> bool:
    """Return whether the small files are there. Another program may have fetched only some."""
    try:
        if files.read_json("config.json").get("model_type") != "whisper":
            files.preprocessor_config()
        return not files.is_ctc() or files.has("vocab.json")
    except SonantError:
        return False


def _has_weights(files: HfFiles) -> bool:
    try:
        return bool(files.weight_files())
    except SonantError:
        return False


def _list_files(source: HfSource, revision: str | None) -> Collection[str]:
    """Ask the hub which files a model has. Unlike a download, this does not retry if it fails."""
    timeout: Any = _CONNECT_SECONDS, huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
    with _as_download_error(source):
        info = huggingface_hub.model_info(source.name, revision=revision, timeout=timeout)
    return {file.rfilename for file in info.siblings or ()}


def _download(source: HfSource, name: str, revision: str | None) -> Path:
    """Download a file into the cache. On a terminal, the hub's client shows a progress bar."""
    with _as_download_error(source):
        return Path(huggingface_hub.hf_hub_download(source.name, name, revision=revision))


@contextmanager
def _as_download_error(source: HfSource) -> Iterator[None]:
    """Silence the warnings of the hub's client, and turn its failures into a `DownloadError`."""
    from huggingface_hub import errors  # It imports an HTTP library, which takes a while.

    logger = huggingface_hub.logging.get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:  # They come from the hub's client, and from its HTTP library.
        reason, cure = summarize_error(error), "Check the connection."
        cache = huggingface_hub.constants.HF_HUB_CACHE
        if isinstance(error, errors.OfflineModeIsEnabled):
            reason, cure = "HF_HUB_OFFLINE is set", "Unset it."
        elif isinstance(error, errors.RevisionNotFoundError):
            reason, cure = "the hub has no such revision", "Check what follows the @."
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            reason = "there is no such folder, and no such model on the hub that you may read"
            cure = "Check the name. For a private or gated model, run: hf auth login"
        elif isinstance(error, errors.HfHubHTTPError):
            reason = f"the hub answered with the HTTP status {error.response.status_code}"
            cure = "Check the name, or try again later."
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason = f"the disk that holds {cache} is full"
            cure = "Free some space, or set HF_HOME to a folder on another disk."
        elif isinstance(error, OSError) and error.filename:
            reason = f"{cache} cannot be written ({error.strerror})"
            cure = "Set HF_HOME to another folder."
        else:
            reason = f"the connection to the hub failed ({reason})"
        raise DownloadError(f"Cannot download {source}: {reason}. {cure}", reason) from None
    finally:
        logger.setLevel(level)
