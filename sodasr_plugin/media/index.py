"""Finding the images and videos in a directory tree, a BasicSR LMDB or a single file."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from sodasr_plugin.errors import NoUsableImagesError, SodaError, format_error
from sodasr_plugin.media.formats import SUFFIXES
from sodasr_plugin.media.manifest import OutputManifest
from sodasr_plugin.media.reader import ImageFile
from sodasr_plugin.progress import ProgressBar

MAX_FILES = 200_000
_SYSTEM_DIRECTORIES = ("@eaDir", "$RECYCLE.BIN", "System Volume Information", "__MACOSX")
"""Directories in which systems keep thumbnails and deleted files."""
_databases: WeakValueDictionary[Path, Any] = WeakValueDictionary()


@dataclass
class ImageIndex:
    """Readable files in name order, and an error message for each unreadable one."""

    root: Path
    files: list[ImageFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)
    """Every file with an image or video suffix, readable or not. None of them may be overwritten."""
    ignored: list[Path] = field(default_factory=list)
    """Files with other suffixes, and subdirectories that were not searched."""

    def create_empty_error(self) -> SodaError:
        if not self.skipped:
            return NoUsableImagesError(f"no photo in {self.root}")
        more = f" ({len(self.skipped) - 1} more were skipped)" if len(self.skipped) > 1 else ""
        return NoUsableImagesError(f"no usable photo in {self.root}: {self.skipped[0]}{more}")


def index_images(
    root: Path, recursive: bool = False, out: Path | None = None, max_count: int = MAX_FILES, progress: bool = False
) -> ImageIndex:
    """Return the first `max_count` readable files at `root`, or raise an error if there is none.

    Subdirectories are searched if `recursive`, or if `root` itself contains no image. Hidden files and sodasr's outputs
    are excluded, unless `root` contains only outputs and is not `out`.
    """
    index = ImageIndex(root)
    try:
        if (root / "data.mdb").is_file():
            entries = _list_lmdb_entries(root)
        else:
            index.inputs = _find_image_paths(index, recursive, out)
            entries = [partial(ImageFile.from_path, path, None if path == root else root) for path in index.inputs]
    except OSError as error:
        raise SodaError(f"cannot read photos from {root}: {format_error(error)}") from None
    return _inspect_entries(index, entries, max_count, progress)


def index_named_images(root: Path, names: list[str]) -> ImageIndex:
    """Return the files at the paths `names` under the directory `root`."""
    if (root / "data.mdb").is_file():
        requested = set(names)
        return ImageIndex(root, [file for file in index_images(root).files if file.relative.as_posix() in requested])
    return _inspect_entries(ImageIndex(root), [partial(ImageFile.from_path, root / name, root) for name in names])


def _inspect_entries(
    index: ImageIndex, entries: Sequence[Callable[[], ImageFile]], max_count: int = MAX_FILES, progress: bool = False
) -> ImageIndex:
    if len(entries) > MAX_FILES:
        raise SodaError(f"{index.root} holds more photos than the limit of {MAX_FILES:,}")
    with ProgressBar("Reading headers", len(entries), "files", progress and len(entries) > 200) as bar:
        for inspect in entries:
            try:
                index.files.append(inspect())
            except SodaError as error:
                index.skipped.append(str(error))
            if len(index.files) == max_count:
                break
            bar.update()
    if not index.files:
        raise index.create_empty_error()
    return index


def _find_image_paths(index: ImageIndex, recursive: bool, out: Path | None) -> list[Path]:
    root = index.root
    if root.is_file():
        return [root]
    for outputs in (OutputManifest(root).list_output_paths(), set[Path]()):
        for search_subdirectories in (True,) if recursive else (False, True):
            index.skipped, index.ignored = [], []
            if paths := list(islice(_walk_directory(root, search_subdirectories, outputs, index), MAX_FILES + 1)):
                return paths
        if not outputs or (out and out.resolve() == root.resolve()):
            break
    return []


def _walk_directory(directory: Path, recursive: bool, outputs: set[Path], index: ImageIndex) -> Iterator[Path]:
    with os.scandir(directory) as scan:
        entries = sorted((entry for entry in scan if not entry.name.startswith(".")), key=lambda entry: entry.name)
    for entry in entries:
        path = directory / entry.name
        if path in outputs or entry.name in _SYSTEM_DIRECTORIES:
            continue
        if not entry.is_dir():
            if path.suffix.lower() in SUFFIXES:
                yield path
            else:
                index.ignored.append(path)
        elif not recursive:
            index.ignored.append(path)
        elif not _is_link_cycle(path):
            try:
                yield from _walk_directory(path, True, outputs | OutputManifest(path).list_output_paths(), index)
            except OSError as error:
                index.skipped.append(f"{path} cannot be read: {format_error(error)}")


def _is_link_cycle(directory: Path) -> bool:
    is_link = directory.is_symlink() or directory.is_junction()
    return is_link and any(parent.resolve().is_relative_to(directory.resolve()) for parent in directory.parents)


def open_lmdb(root: Path, **settings: Any) -> Any:
    """Return this process's read-only handle of the LMDB at `root`. lmdb refuses to open a path twice."""
    import lmdb

    root = root.resolve()
    environment = _databases.get(root) or lmdb.open(
        str(root), **{"readonly": True, "lock": False, "readahead": False} | settings
    )
    _databases[root] = environment
    return environment


class _Database:
    """An LMDB that pickles as its path, for DataLoader workers under the forkserver and spawn start methods."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.environment = open_lmdb(root)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return _Database, (self.root,)

    def open_entry(self, key: bytes) -> BinaryIO:
        with self.environment.begin() as transaction:
            return io.BytesIO(transaction.get(key) or b"")


def _list_lmdb_entries(root: Path) -> list[Callable[[], ImageFile]]:
    import lmdb

    try:
        database = _Database(root)
        with database.environment.begin() as transaction:
            keys = [bytes(key) for key in transaction.cursor().iternext(values=False)]
    except lmdb.Error as error:
        raise OSError(format_error(error)) from None
    names = (PurePath(f"{key.decode(errors='replace')}.png") for key in keys)
    return [
        partial(ImageFile.read_header, root / name, PurePath(name.name), partial(database.open_entry, key))
        for key, name in zip(keys, names, strict=True)
    ]
