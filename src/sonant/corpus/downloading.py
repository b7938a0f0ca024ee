"""Fetching an archive, resumably, and unpacking it inside one folder."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.error
import urllib.request
import zlib
from pathlib import Path, PureWindowsPath

from sonant.audio.sources import check_size
from sonant.console import Progress, log
from sonant.errors import SonantError
from sonant.files import PARTIAL

_TRIES = 5  # In a row, without getting any further.
_TIMEOUT_SECONDS = 60


def download(url: str, path: Path, md5: str | None) -> None:
    """What has arrived stays beside `path`, for this call or a later one to continue."""
    if path.exists():
        return
    partial, failures, furthest = path.with_name(path.name + PARTIAL), 0, 0
    while True:
        try:
            _fetch(url, partial)
            break
        except (OSError, http.client.HTTPException) as error:
            size = partial.stat().st_size if partial.exists() else 0
            failures, furthest = 0 if size > furthest else failures + 1, max(size, furthest)
            is_final = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if is_final or failures >= _TRIES:
                raise SonantError(
                    f"Cannot download {url} ({error}). Run the command again to continue, "
                    "or give another address with --mirror."
                ) from None
            log.warning("The download broke off (%s). Continuing.", error)
    with partial.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if md5 and found != md5:
        partial.unlink()
        raise SonantError(
            f"{url} has the checksum {found}, not the published {md5}, so it was deleted. "
            "Run the command again, or give another address with --mirror."
        )
    partial.replace(path)


def _fetch(url: str, partial: Path) -> None:
    held = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={held}-"} if held else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if held and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # There is no more to get.
        raise
    if not response.headers.get("Content-Range", "").startswith(f"bytes {held}-"):
        held = 0  # This server sends the whole file again.
    total = held + (response.length or 0)
    with (
        response,
        partial.open("ab" if held else "wb") as file,
        Progress("Downloading") as progress,
    ):
        while chunk := response.read1(1 << 20):
            held += file.write(chunk)
            if total >= held:
                progress.show(held / total, f"{held / 1e6:,.0f} MB")
    if held < total:
        raise http.client.IncompleteRead(b"", total - held)


def unpack(archive: Path, folder: Path) -> None:
    """Write the regular files, less their top folder. Links and devices are never made."""
    root = folder.resolve()
    try:
        with tarfile.open(archive, "r|*") as tar:
            for member in tar:
                name = PureWindowsPath(member.name)  # It knows both kinds of slash, and drives.
                target = root.joinpath(*name.parts[1:] or name.parts)
                if name.anchor or ".." in name.parts or not target.resolve().is_relative_to(root):
                    raise SonantError(
                        f"{archive} holds {member.name}, which would land outside {folder}. "
                        "Delete it, and download from an address that you trust."
                    )
                check_size(member.size, f"{archive}:{member.name}")
                if member.isreg() and (content := tar.extractfile(member)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as file:
                        shutil.copyfileobj(content, file)
                elif not member.isdir():
                    log.warning("Passed over %s, which is not a plain file.", member.name)
    except (tarfile.TarError, EOFError, zlib.error):
        archive.unlink()
        raise SonantError(f"{archive} was damaged, so it was deleted. Download it again.") from None
