"""`sonant data get`: downloading public corpora, resumably, and unpacking them safely."""

import ast
import re
import tarfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import pooch

from sonant.audio.sources import check_byte_limit
from sonant.utils import files
from sonant.utils.console import ProgressBar, log
from sonant.utils.errors import SonantError, suggest
from sonant.utils.spreadsheets import write_csv
from sonant.utils.text_files import read_text

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 16
_DOWNLOAD_DIR = ".downloads"
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclass(frozen=True)
class PublicCorpus:
    """A corpus that can be downloaded."""

    credit: str
    """Its authors and its licence."""
    base_url: str
    """Each part is at `BASE_URL/PART.tar.gz`."""
    parts: Mapping[str, str | None]
    """Each part's published MD5, if it has one."""
    default_parts: Sequence[str] = ()
    """The parts that are fetched unless the user names others. If empty, all are fetched."""
    postprocess: Callable[[Path], None] | None = None
    """A function that completes the unpacked folder, such as by writing a manifest."""


def _write_fsdd_manifest(folder: Path) -> None:
    """Write a manifest for FSDD, whose transcripts and official split are in its file names."""
    speakers = {}
    with suppress(SonantError, SyntaxError, ValueError):  # The file is parsed, and never run.
        speakers = ast.literal_eval(read_text(folder / "metadata.py").partition("metadata = ")[2])
    rows = [
        {
            "file_name": f"recordings/{file.name}",
            "text": _DIGITS[int(match[1])],
            "speaker": match[2],
            "accent": speakers.get(match[2], {}).get("accent", ""),
            "split": "test" if int(match[3]) < 5 else "train",
        }
        for file in sorted(folder.glob("recordings/*.wav"))
        if (match := re.fullmatch(r"(\d)_(\w+)_(\d+)", file.stem))
    ]
    write_csv(folder / "metadata.csv", rows)


_LIBRISPEECH_CREDIT = "V. Panayotov, G. Chen, D. Povey and S. Khudanpur, from LibriVox; CC BY 4.0"
CATALOG = {
    "an4": PublicCorpus(
        "Carnegie Mellon University; BSD-style licence",
        "https://github.com/cmusphinx/an4/archive",
        {"HEAD": None},
    ),
    "fsdd": PublicCorpus(
        "Z. Jackson and contributors; CC BY-SA 4.0",
        "https://github.com/Jakobovski/free-spoken-digit-dataset/archive",
        {"v1.0.10": None},
        postprocess=_write_fsdd_manifest,
    ),
    "mini-librispeech": PublicCorpus(
        _LIBRISPEECH_CREDIT,
        "https://www.openslr.org/resources/31",
        {
            "train-clean-5": "5df7d4e78065366204ca6845bb08f490",
            "dev-clean-2": "6d7ab67ac6a1d2c993d050e16d61080d",
        },
    ),
    "librispeech": PublicCorpus(
        _LIBRISPEECH_CREDIT,
        "https://www.openslr.org/resources/12",
        {
            "dev-clean": "42e2234ba48799c1f50f24a7926300a1",
            "dev-other": "c8d0bcc9cca99d4f8b62fcc847357931",
            "test-clean": "32fa31d27d2e1cad72775fee3f4849a9",
            "test-other": "fb5a50374b501bb3bac4815ee91d3135",
            "train-clean-100": "2a93770f6d5c6c964bc36631d331a522",
            "train-clean-360": "c0e676e450a7ff2f54aeade5171606fa",
            "train-other-500": "d1a0fd59409feb2c614ce4d30c387708",
        },
        default_parts=("dev-clean", "test-clean", "train-clean-100"),
    ),
}


def download_corpus(
    name: str, out: Path, parts: Sequence[str] = (), mirror: str | None = None
) -> None:
    """Download a corpus of the `CATALOG` into `out`, skipping the parts that are already there."""
    if name not in CATALOG:
        raise SonantError(f"There is no corpus '{name}'. {suggest(name, CATALOG)}")
    corpus, workspace = CATALOG[name], out / _DOWNLOAD_DIR / name
    for part in set(parts) - corpus.parts.keys():
        raise SonantError(f"{name} has no part '{part}'. {suggest(part, corpus.parts)}")
    if mirror and not re.match(r"https?://[^\s/]+\S*$", mirror):
        raise SonantError(f"--mirror {mirror}: write an address that starts with https://.")
    if not workspace.is_dir():
        files.require_empty_dir(out)
    log.info("%s is by %s.", name, corpus.credit)
    try:
        with files.dir_lock(out):
            workspace.mkdir(parents=True, exist_ok=True)
            staging = files.make_staging_dir(out)  # Until it goes, `out` is refused as a corpus.
            for part in parts or corpus.default_parts or corpus.parts:
                archive, done = workspace / f"{part}.tar.gz", workspace / f"{part}.done"
                if done.exists():
                    continue
                url = f"{(mirror or corpus.base_url).rstrip('/')}/{archive.name}"
                log.info("Fetching %s%s", url, "" if corpus.parts[part] else ", with no checksum")
                download_file(url, archive, corpus.parts[part])
                extract_archive(archive, staging)
                if corpus.postprocess:
                    corpus.postprocess(staging)
                files.move_contents(staging, out)
                done.touch()
                archive.unlink()
            staging.rmdir()
    except OSError as error:
        reason = f"Cannot write in {out}: {error.strerror}."
        raise SonantError(f"{reason} Fix that, and run the command again.") from None


def download_file(url: str, path: Path, md5: str | None) -> None:
    """Download a file and verify its checksum. A later call resumes an interrupted download."""

    def downloader(url: str, destination: str, _: object) -> None:
        partial = path.with_name(path.name + files.PARTIAL_SUFFIX)
        _resume_download(url, partial)
        partial.replace(destination)

    pooch.get_logger().setLevel("WARNING")
    cure = "or give another address with --mirror."
    try:
        pooch.retrieve(url, md5 and f"md5:{md5}", path.name, path.parent, downloader=downloader)
    except OSError as error:
        raise SonantError(
            f"Cannot download {url} ({error}). Run the command again to continue, {cure}"
        ) from None
    except ValueError:
        raise SonantError(
            f"{url} does not have the published checksum {md5}, so it was deleted. "
            f"Run the command again, {cure}"
        ) from None


def _resume_download(url: str, partial: Path) -> None:
    """Download into `partial`, continuing after the bytes that it already has.

    pooch would restart a broken download from nothing, and LibriSpeech's are up to 30 GB.
    """
    with partial.open("ab") as file, ProgressBar("Downloading") as progress:

        def start_over_unless_continued(response: Any, **_: object) -> None:
            if response.status_code in (HTTPStatus.OK, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
                file.seek(file.truncate(0))
            bar.before = file.tell()

        def show(_: int) -> None:
            if file.tell() and bar.total:
                share = file.tell() / (bar.before + bar.total)
                progress.update(share, f"{file.tell() / 1e6:,.0f} MB")

        bar = SimpleNamespace(update=show, reset=lambda: None, close=lambda: None)
        pooch.HTTPDownloader(
            bar,
            _CHUNK_BYTES,
            headers={"Accept-Encoding": "identity", "Range": f"bytes={file.tell()}-"},
            hooks={"response": start_over_unless_continued},
            timeout=_TIMEOUT_SECONDS,
        )(url, file, None)


def extract_archive(archive: Path, folder: Path) -> None:
    """Unpack a tar archive's regular files, without its top folder. Links and devices are
    skipped."""

    def plain_file(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        if not member.isreg():
            if not member.isdir():
                log.warning("Passed over %s, which is not a plain file.", member.name)
            return None
        check_byte_limit(member.size, f"{archive}:{member.name}")
        parts = PureWindowsPath(member.name).parts  # It knows both kinds of slash.
        return tarfile.data_filter(member.replace(name="/".join(parts[1:] or parts)), destination)

    if not hasattr(tarfile, "data_filter"):
        raise SonantError(f"Unpacking {archive} safely needs Python 3.11.4 or later. Upgrade it.")
    try:
        with tarfile.open(archive, "r|*") as tar:
            tar.extractall(folder, filter=plain_file)
    except tarfile.FilterError as error:
        raise SonantError(
            f"{archive}: {error}. Delete it, and download from an address that you trust."
        ) from None
    except (tarfile.TarError, EOFError, zlib.error):
        archive.unlink()
        raise SonantError(f"{archive} was damaged, so it was deleted. Download it again.") from None
