"""Writing a file so that readers, and a failure, find either all of it or what was there before."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

DRAFTS = ".recurra-*.draft"


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """An empty file to fill, which then takes the place of `path`. It has at most the permissions `mode`."""
    # Not by `tempfile`, which on Windows tries for hours in a folder that it cannot write.
    draft = path.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
    draft.touch(mode, exist_ok=False)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
