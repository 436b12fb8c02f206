"""Compiled kernels on disk. An entry is machine code, so it is read only if nobody else could write it."""

import contextlib
import hashlib
import logging
import os
import time
from pathlib import Path

import platformdirs

from recurra.jit import files

log = logging.getLogger("recurra")
MOST_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
_ABANDONED_SECONDS = 3600  # a draft this old belongs to a process that was killed
_bytes_until_trim = 0  # to look at every entry takes longer than a compilation


def directory() -> Path | None:
    """The cache's folder, or None if that would be in a home folder and the user has none."""
    try:
        if chosen := os.environ.get("RECURRA_CACHE_DIR"):
            return Path(chosen).expanduser()
        folder = platformdirs.user_cache_path("recurra", appauthor=False)
    except (RuntimeError, KeyError, ValueError, OSError):
        return None
    return folder if folder.is_absolute() else None


def entries() -> list[Path]:
    return list(folder.glob("*.kernel")) if (folder := directory()) else []


def _is_private(status: os.stat_result) -> bool:
    if os.name == "nt":  # no owner or mode bits to read; a user's cache folder is private there
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is absent, damaged or not to be trusted."""
    if (folder := directory()) is None:
        return None
    try:
        with open(path := folder / f"{key}.kernel", "rb") as file:
            # Asking the open file leaves no moment in which another could be swapped in.
            if not (_is_private(folder.stat()) and _is_private(os.fstat(file.fileno()))):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # its time of last use
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    """Store an entry if the folder allows it. Readers see all of it or nothing."""
    global _bytes_until_trim
    if (folder := directory()) is None:
        log.info("not caching a kernel: there is no home folder; set RECURRA_CACHE_DIR")
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            log.warning("not caching kernels in %s: another user can write there", folder)
            return
        with files.replacing(folder / f"{key}.kernel", 0o644) as draft:
            draft.write_bytes(_checksum(key, content) + content)
    except OSError as error:
        log.info("not caching a kernel in %s: %s", folder, error)
        return
    _bytes_until_trim -= len(content)
    if _bytes_until_trim < 0:
        _bytes_until_trim = MOST_BYTES // 16
        _trim(folder, MOST_BYTES - _bytes_until_trim)


def _trim(folder: Path, most_bytes: int) -> None:
    """Drop the entries that were used longest ago. Other processes may be doing the same."""
    found = {}
    for path in [*folder.glob("*.kernel"), *folder.glob(files.DRAFTS)]:
        with contextlib.suppress(OSError):
            found[path] = path.stat()
    kept = 0
    for path, status in sorted(found.items(), key=lambda each: -each[1].st_mtime_ns):
        kept += status.st_size
        if (
            time.time() - status.st_mtime > _ABANDONED_SECONDS
            if path.suffix == ".draft"
            else kept > most_bytes
        ):
            with contextlib.suppress(OSError):
                path.unlink()
