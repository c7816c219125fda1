"""Checked, resumable downloads, and unpacking that a crash cannot leave half done."""

import hashlib
import http.client
import logging
import shutil
import tarfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path

from nunatak.errors import UserError, describe
from nunatak.files import Stamp, writing_to
from nunatak.files.ownership import refuse_foreign
from nunatak.logs import progress_bar

logger = logging.getLogger(__name__)

OPENSLR = "https://www.openslr.org"
TIMEOUT_SECONDS = 30
TRIES_WITHOUT_PROGRESS = 3
_BLOCK_BYTES = 1 << 20
_CORPUS_ADVICE = "If you have the corpus, give its folder with --corpus-dir."


@dataclass(frozen=True)
class Archive:
    """A published tar archive, and where its contents belong under `download/`."""

    url: str
    md5: str | None  # None if the publisher gives none: gzip's own checksum is then the check
    member: str  # the folder inside the archive that is wanted
    target: str  # where that folder goes, from download/
    inner_archives: str | None = None  # a pattern, from the member, of archives to unpack in place


def from_mirror(url: str, mirror: str | None) -> str:
    return mirror.rstrip("/") + urllib.parse.urlsplit(url).path if mirror else url


def download(url: str, path: Path, md5: str | None, advice: str = _CORPUS_ADVICE) -> None:
    """Fetch `url` to `path`, resuming any earlier attempt. `advice` ends each error message."""
    partial = path.with_name(path.name + ".part")
    if path.exists():
        if md5 is None or _md5(path) == md5:
            return
        raise UserError(f"{path}: its MD5 is not {md5}. Delete it and run again. {advice}")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    failures = 0
    while True:
        before = partial.stat().st_size
        try:
            _fetch_rest(url, partial)
            break
        except (
            urllib.error.URLError,
            http.client.HTTPException,
            ConnectionError,
            TimeoutError,
        ) as e:
            failures = 0 if partial.stat().st_size > before else failures + 1
            is_final = isinstance(e, urllib.error.HTTPError) and e.code < 500
            if is_final or failures >= TRIES_WITHOUT_PROGRESS:
                reason = getattr(e, "reason", None)
                cause = describe(reason if isinstance(reason, OSError) else e)
                raise UserError(
                    f"cannot download {url} ({cause}). Run the same command to go on, or try a "
                    f"--mirror. {advice}"
                ) from None
            time.sleep(failures / 2)
    if md5 is not None and (found := _md5(partial)) != md5:
        partial.unlink()
        raise UserError(
            f"{url}: the download's MD5 is {found}, not {md5}, so it was deleted. "
            f"Run the same command to try again. {advice}"
        )
    partial.replace(path)


def _fetch_rest(url: str, partial: Path) -> None:
    have = partial.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the download is already complete
        raise
    if response.status != http.HTTPStatus.PARTIAL_CONTENT:
        have = 0  # the server cannot resume
    length = response.headers.get("Content-Length")
    total = have + int(length) if length else None
    label = partial.stem
    with (
        response,
        writing_to(partial),
        partial.open("ab" if have else "wb") as file,
        progress_bar(label, total, "B") as bar,
    ):
        bar.update(have)
        while block := response.read1(_BLOCK_BYTES):
            bar.update(file.write(block))
        if total is not None and file.tell() < total:
            raise ConnectionError("the connection closed early")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def fetch_archive(archive: Archive, download_dir: Path, mirror: str | None = None) -> None:
    """Download and unpack, unless that is done. The target appears whole or not at all."""
    path = download_dir / archive.url.rsplit("/", 1)[1]
    target = download_dir / archive.target
    stamp = Stamp(download_dir / f".{path.name}.done", archive.md5, archive.target)
    if stamp.is_current() and target.is_dir():
        logger.info("%s is already there.", target)
        return
    if not target.is_dir() or any(target.iterdir()):
        refuse_foreign([target], f"{_CORPUS_ADVICE} To download it again, move that folder away.")
    download(from_mirror(archive.url, mirror), path, archive.md5)
    logger.info("Unpacking %s", path)
    scratch = download_dir / f".{path.name}.unpacking"
    shutil.rmtree(scratch, ignore_errors=True)
    _unpack(path, scratch)
    member = scratch / archive.member
    if not member.is_dir():
        raise UserError(f"{path} has no folder {archive.member}. Delete it. {_CORPUS_ADVICE}")
    for inner in sorted(member.glob(archive.inner_archives)) if archive.inner_archives else []:
        _unpack(inner, inner.parent)
        inner.unlink()
    target.parent.mkdir(parents=True, exist_ok=True)
    stamp.write([])  # first, so that a kill cannot leave a folder that seems to be the user's
    member.rename(target)
    shutil.rmtree(scratch)


def _unpack(path: Path, folder: Path) -> None:
    try:
        with writing_to(folder), tarfile.open(path) as tar:
            tar.extractall(folder, filter="data")
            while tar.fileobj and tar.fileobj.read(_BLOCK_BYTES):
                pass  # gzip checks its sum only at the very end
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(
            f"{path}: cannot be unpacked ({describe(error)}). Delete it and run again."
        ) from None
