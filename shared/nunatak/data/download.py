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
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nunatak.errors import UserError, describe, size_text
from nunatak.files import Stamp, file_state, read_lines, writing_to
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
    md5_list: str | None = None  # in place of `md5`: the URL of the publisher's md5sum.txt
    note: str = ""  # shown with the size, before the download starts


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
    _require_space(partial.parent, int(length or 0), f"the rest of {label}")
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


def _require_space(folder: Path, needed: float, purpose: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{folder} has {size_text(free)} of free space, and {purpose} needs about "
            f"{size_text(needed)}. Free some, or make that folder a link to a larger disk. "
            f"{_CORPUS_ADVICE}"
        )


def _remote_size(url: str) -> int:
    """0 if the server does not say. The download itself then reports any fault."""
    try:
        request = urllib.request.Request(url, method="HEAD")
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return int(response.headers.get("Content-Length") or 0)
    except (OSError, http.client.HTTPException):
        return 0


def _published_md5(archive: Archive, path: Path, mirror: str | None) -> str | None:
    if archive.md5_list is None:
        return archive.md5
    url, listing = from_mirror(archive.md5_list, mirror), path.with_name(f".{path.name}.md5sum")
    try:
        download(url, listing, None)
    except UserError:
        # A mirror may hold only the archives, and a user may have fetched one by hand.
        if not (mirror or path.exists()):
            raise
        logger.warning("%s cannot be fetched, so only gzip's checksum will check %s.", url, path)
        return None
    lines = [line.split() for _, line in read_lines(listing)]
    listing.unlink()  # The next try must not meet a stale one.
    for words in lines:
        if Path(words[-1].lstrip("*")).name == path.name:
            return words[0].lower()
    raise UserError(f"{url} has no MD5 of {path.name}. Try a --mirror. {_CORPUS_ADVICE}")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _path_of(archive: Archive, download_dir: Path) -> Path:
    return download_dir / archive.url.rsplit("/", 1)[1]


def _stamp_of(archive: Archive, download_dir: Path) -> Stamp:
    name = _path_of(archive, download_dir).name
    return Stamp(download_dir / f".{name}.done", archive.md5, archive.target)


def _is_done(archive: Archive, download_dir: Path) -> bool:
    return (
        _stamp_of(archive, download_dir).is_current() and (download_dir / archive.target).is_dir()
    )


def announce_cost(archives: Iterable[Archive], download_dir: Path, mirror: str | None) -> None:
    """Say what the archives that are still missing will take, and stop if it is not free."""
    missing = [archive for archive in archives if not _is_done(archive, download_dir)]
    to_fetch = to_unpack = 0
    for archive in missing:
        path = _path_of(archive, download_dir)
        whole, begun = (file_state(each) for each in (path, path.with_name(f"{path.name}.part")))
        size = whole[0] if whole else _remote_size(from_mirror(archive.url, mirror))
        to_fetch += 0 if whole else max(0, size - (begun[0] if begun else 0))
        to_unpack += size  # Audio hardly compresses.
    if to_unpack:
        logger.info(
            f"Downloading {size_text(to_fetch)}, which unpacks to at least "
            f"{size_text(to_unpack)} more."
        )
    for note in dict.fromkeys(archive.note for archive in missing if archive.note):
        logger.info("%s", note)
    if missing:
        _require_space(download_dir, to_fetch + to_unpack, "downloading and unpacking")


def fetch_archive(archive: Archive, download_dir: Path, mirror: str | None = None) -> None:
    """Download and unpack, unless that is done. The target appears whole or not at all."""
    path, target = _path_of(archive, download_dir), download_dir / archive.target
    stamp = _stamp_of(archive, download_dir)
    if _is_done(archive, download_dir):
        logger.info("%s is already there.", target)
        return
    if not target.is_dir() or any(target.iterdir()):
        refuse_foreign([target], f"{_CORPUS_ADVICE} To download it again, move that folder away.")
    download(from_mirror(archive.url, mirror), path, _published_md5(archive, path, mirror))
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
