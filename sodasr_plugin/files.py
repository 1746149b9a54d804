"""Atomic writes, directory locks, and file hashes and names."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

import filelock

from sodasr_plugin.errors import SodaError, WriteError, format_error

PathLike = str | os.PathLike[str]

ASSETS = Path(__file__).parent / "assets"
_SAMPLE_BYTES = 2**14


def resolve_path(path: PathLike) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


@contextmanager
def open_atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the `with` block succeeds, and is deleted otherwise."""
    name = os.fsencode(path.name)
    partial = path.with_name(f".{path.name if len(name) < 200 else hashlib.sha256(name).hexdigest()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {format_error(error)}") from error


def write_atomically(path: Path, data: bytes) -> None:
    with open_atomic_file(path) as file:
        file.write(data)


def acquire_lock(path: Path, timeout: float) -> filelock.AcquireReturnProxy:
    """Lock `path`. On a network mount without `flock`, the existence of a file is the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path).acquire(timeout=timeout)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return filelock.SoftFileLock(f"{path}.soft").acquire(timeout=timeout)


@contextmanager
def lock_directory(directory: Path, lock: str = ".lock") -> Iterator[None]:
    """Create `directory`, and lock it against other runs through the file `lock` in it."""
    try:
        held = acquire_lock(directory / lock, timeout=0)
    except filelock.Timeout:
        raise SodaError(f"another run is using {directory}") from None
    except OSError as error:
        raise SodaError(f"cannot write to {directory}: {format_error(error)}") from None
    with held:
        yield


def compute_partial_hash(file: BinaryIO) -> str:
    """Return the file's size and a hash of 16 KiB from its start, middle and end."""
    size = file.seek(0, os.SEEK_END)
    digest = hashlib.sha256()
    for start in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
        file.seek(start)
        digest.update(file.read(_SAMPLE_BYTES))
    return f"{size}-{digest.hexdigest()[:24]}"


def compute_content_hash(file: BinaryIO) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()[:32]


def get_stat_key(path: Path, include_ctime: bool = False) -> str:
    """Return a key that changes when the file is written. Its ctime also reveals edits that restore the mtime."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}" + (
        f"-{status.st_ctime_ns}-{status.st_ino}" if include_ctime else ""
    )


def make_unique_name(stem: str, suffix: str, taken: set[str]) -> str:
    """Return `stem + suffix`, numbered if that is in `taken` (ignoring case), and add it to `taken`.

    The stem is truncated if the name would exceed 255 bytes.
    """
    index = 1
    while True:
        ending = suffix if index == 1 else f"_{index}{suffix}"
        while len(os.fsencode(stem + ending)) > 255:
            stem = stem[:-1]
        if (stem + ending).casefold() not in taken:
            taken.add((stem + ending).casefold())
            return stem + ending
        index += 1
