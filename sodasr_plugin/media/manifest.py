"""The record, in an output directory, of the files that sodasr wrote there."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from sodasr_plugin.errors import SodaError
from sodasr_plugin.files import acquire_lock, compute_content_hash, compute_partial_hash, get_stat_key
from sodasr_plugin.media.reader import ImageFile

STATE_DIRECTORY = ".sodasr"
FORMAT_VERSION = 2
_VERSION_1_KEYS = {"content": "output_hash", "version": "input_hash"}


@dataclass(frozen=True)
class ManifestEntry:
    output: str
    """The path under the output directory, with forward slashes."""
    output_hash: str
    input: str
    """The path under the input directory. Empty for a backup of a user's file."""
    input_hash: str
    settings: str
    """A hash of the method and the output options."""
    format_version: int = FORMAT_VERSION
    """In version 1 the two file hashes are partial, and the fields below are missing."""
    variant: str | None = None
    """A hash of the settings that version 1 did not record."""
    input_root: str = ""
    """A hash of the input directory's path."""
    input_stat: str = ""
    """With an equal `get_stat_key`, the file need not be hashed again."""
    output_stat: str = ""
    capture_time: str = ""
    signature: str = ""
    """The input's `compute_signature`."""

    def matches_input(self, file: ImageFile) -> bool:
        if self.format_version == 1:
            return self.input_hash == file.partial_hash
        return bool(self.input_stat and self.input_stat == file.get_stat_key()) or self.input_hash == file.content_hash


class OutputManifest:
    """An entry is appended just before its file is renamed into place, so a crash leaves no file unrecorded."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / STATE_DIRECTORY / "outputs.jsonl"
        self.entries: dict[str, list[ManifestEntry]] = {}
        """By output name, oldest first."""
        known_keys = {field.name for field in fields(ManifestEntry)}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with suppress(ValueError, TypeError, AttributeError):  # A line that a crash truncated.
                stored: dict[str, Any] = {"format_version": 1} | {
                    _VERSION_1_KEYS.get(k, k): v for k, v in json.loads(line).items()
                }
                if stored["format_version"] > FORMAT_VERSION or stored.keys() - known_keys:
                    raise SodaError(f"{self._path} was written by a newer sodasr; upgrade to continue it")
                entry = ManifestEntry(**stored)
                self.entries.setdefault(entry.output, []).append(entry)

    def get_latest_entry(self, path: Path) -> ManifestEntry | None:
        entries = self.entries.get(path.relative_to(self.directory).as_posix())
        return entries[-1] if entries else None

    def find_entry(self, path: Path, trust_stat: bool = True) -> ManifestEntry | None:
        """Return how the file at `path` was made, or None if sodasr did not write it or it has been edited."""
        entries = self.entries.get(path.relative_to(self.directory).as_posix(), [])[::-1]
        if not (entries and path.is_file()):
            return None
        if trust_stat and entries[0].output_stat == get_stat_key(path):
            return entries[0]
        with path.open("rb") as file:
            hashes = {1: compute_partial_hash(file), FORMAT_VERSION: compute_content_hash(file)}
        return next((entry for entry in entries if entry.output_hash == hashes[entry.format_version]), None)

    def list_output_paths(self) -> set[Path]:
        """Return every path that was written. A file there is never an input, even after an edit."""
        return {self.directory / name for name in self.entries}

    def add_entry(self, entry: ManifestEntry) -> None:
        with acquire_lock(self._path.with_suffix(".lock"), timeout=-1), self._path.open("ab") as file:
            file.write(b"\n" + json.dumps(asdict(entry)).encode())
            file.flush()
            os.fsync(file.fileno())
        self.entries.setdefault(entry.output, []).append(entry)
