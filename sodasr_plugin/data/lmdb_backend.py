"""Sharing LMDB handles with BasicSR's datasets."""

from pathlib import Path
from typing import Any

from basicsr.utils.file_client import LmdbBackend

from sodasr_plugin.media.index import open_lmdb


class SharedLmdbBackend(LmdbBackend):
    """BasicSR's LMDB backend, with the handles that this process may already have opened."""

    def __init__(self, db_paths: str | list[str], client_keys: str | list[str] = "default", **settings: Any) -> None:
        self.db_paths = [str(path) for path in (db_paths if isinstance(db_paths, list) else [db_paths])]
        keys = [client_keys] if isinstance(client_keys, str) else client_keys
        self._client = {key: open_lmdb(Path(path), **settings) for key, path in zip(keys, self.db_paths, strict=True)}
