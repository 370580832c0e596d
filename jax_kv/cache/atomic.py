"""Replacing a file so that a reader, even after a crash, finds either the whole old file or the whole new."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Path]:
    """A temporary file to write, which takes the place of `path` if the block ends without an exception."""
    target = Path(os.path.realpath(path))  # A symbolic link is followed, not replaced.
    temporary = target.parent / f".{target.name[:40]}.{secrets.token_hex(6)}.tmp"
    try:
        if target.is_dir() or path.endswith(os.sep):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "Not a regular file")
        temporary.touch(exist_ok=False)
        try:
            # The mode is set after writing, since the writer may replace the file with a private file.
            mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
            temporary.chmod(0o600)
            yield temporary
            temporary.chmod(mode)
            _flush(temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from error  # The caller's name, not the temporary.
    with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
        _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
