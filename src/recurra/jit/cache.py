"""Compiled kernels on disk. An entry is machine code, so it is read only if nobody else could write it."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

import platformdirs

log = logging.getLogger("recurra")
_CHECKSUM_BYTES = 32


def directory() -> Path:
    chosen = os.environ.get("RECURRA_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("recurra", appauthor=False)


def entries() -> list[Path]:
    return list(directory().glob("*.kernel"))


def _is_private(status: os.stat_result) -> bool:
    if os.name == "nt":  # no owner or mode bits to read; a user's cache folder is private there
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is absent, damaged or not to be trusted."""
    folder = directory()
    try:
        with open(folder / f"{key}.kernel", "rb") as file:
            # Asking the open file leaves no moment in which another could be swapped in.
            if not (_is_private(folder.stat()) and _is_private(os.fstat(file.fileno()))):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    """Store an entry if the folder allows it. Readers see all of it or nothing."""
    folder = directory()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            log.warning("not caching kernels in %s: another user can write there", folder)
            return
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            draft = Path(staging, key)
            draft.write_bytes(_checksum(key, content) + content)
            draft.chmod(0o644)
            draft.replace(folder / f"{key}.kernel")
    except OSError as error:
        log.info("not caching a kernel in %s: %s", folder, error)
