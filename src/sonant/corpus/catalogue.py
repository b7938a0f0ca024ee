"""Public corpora that `sonant data get` can fetch."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sonant.console import log
from sonant.corpus.downloading import download, unpack
from sonant.errors import SonantError, suggest
from sonant.files import need_empty_folder
from sonant.locking import locked_folder
from sonant.staging import move_contents, start_staging
from sonant.tables import write_table
from sonant.textfiles import read_text

_WORKSPACE = ".downloads"
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclass(frozen=True)
class PublicCorpus:
    credit: str
    address: str
    """Each part is `ADDRESS/PART.tar.gz`."""
    parts: Mapping[str, str | None]
    """Each part's published MD5, if it has one."""
    usual: Sequence[str] = ()
    """The parts fetched unless others are named. By default, all."""
    finish: Callable[[Path], None] | None = None


def _list_fsdd(folder: Path) -> None:
    """Its transcripts and its official split are in the file names."""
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
    write_table(folder / "metadata.csv", rows)


_LIBRISPEECH = "V. Panayotov, G. Chen, D. Povey and S. Khudanpur, from LibriVox; CC BY 4.0"
CATALOGUE = {
    "an4": PublicCorpus(
        "Carnegie Mellon University; BSD-style licence",
        "https://github.com/cmusphinx/an4/archive",
        {"HEAD": None},
    ),
    "fsdd": PublicCorpus(
        "Z. Jackson and contributors; CC BY-SA 4.0",
        "https://github.com/Jakobovski/free-spoken-digit-dataset/archive",
        {"v1.0.10": None},
        finish=_list_fsdd,
    ),
    "mini-librispeech": PublicCorpus(
        _LIBRISPEECH,
        "https://www.openslr.org/resources/31",
        {
            "train-clean-5": "5df7d4e78065366204ca6845bb08f490",
            "dev-clean-2": "6d7ab67ac6a1d2c993d050e16d61080d",
        },
    ),
    "librispeech": PublicCorpus(
        _LIBRISPEECH,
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
        usual=("dev-clean", "test-clean", "train-clean-100"),
    ),
}


def get_corpus(name: str, out: Path, parts: Sequence[str] = (), mirror: str | None = None) -> None:
    """Parts that are there already are left alone, so it can be run again to continue."""
    if name not in CATALOGUE:
        raise SonantError(f"There is no corpus '{name}'. {suggest(name, CATALOGUE)}")
    corpus, workspace = CATALOGUE[name], out / _WORKSPACE / name
    for part in set(parts) - corpus.parts.keys():
        raise SonantError(f"{name} has no part '{part}'. {suggest(part, corpus.parts)}")
    if mirror and not re.match(r"https?://[^\s/]+\S*$", mirror):
        raise SonantError(f"--mirror {mirror}: write an address that starts with https://.")
    if not workspace.is_dir():
        need_empty_folder(out)
    log.info("%s is by %s.", name, corpus.credit)
    try:
        with locked_folder(out):
            workspace.mkdir(parents=True, exist_ok=True)
            staging = start_staging(out)  # Until it goes, `out` is refused as a corpus.
            for part in parts or corpus.usual or corpus.parts:
                archive, done = workspace / f"{part}.tar.gz", workspace / f"{part}.done"
                if done.exists():
                    continue
                url = f"{(mirror or corpus.address).rstrip('/')}/{archive.name}"
                log.info("Fetching %s%s", url, "" if corpus.parts[part] else ", with no checksum")
                download(url, archive, corpus.parts[part])
                unpack(archive, staging)
                if corpus.finish:
                    corpus.finish(staging)
                move_contents(staging, out)
                done.touch()
                archive.unlink()
            staging.rmdir()
    except OSError as error:
        raise SonantError(
            f"Cannot write in {out}: {error.strerror}. Mend that and repeat."
        ) from None
