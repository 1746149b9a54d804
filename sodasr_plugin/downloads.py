"""The download cache, and partial downloads of safetensors files from the Hugging Face hub."""

import json
import os
from pathlib import Path

from sodasr_plugin.errors import SodaError, format_error
from sodasr_plugin.files import write_atomically
from sodasr_plugin.progress import ProgressBar

_HUB_FILE_NAME = "model.safetensors"
_HEADER_LENGTH_BYTES = 8


def get_cache_directory() -> Path:
    """Return `$SODASR_CACHE`, or the system's cache directory for sodasr."""
    import pooch

    return Path(os.environ.get("SODASR_CACHE") or pooch.os_cache("sodasr")).expanduser()


def download_tensors(repository: str, key_prefix: str, show_progress: bool = False) -> Path:
    """Return a cached safetensors file with the tensors of `repository` whose keys start with `key_prefix`.

    Only their byte range is downloaded. A complete file in the hub's own cache is used as it is.
    """
    path = get_cache_directory() / f"{repository.replace('/', '_')}.{key_prefix}safetensors"
    if path.is_file():
        return path
    from huggingface_hub import hf_hub_url, try_to_load_from_cache

    if isinstance(complete_file := try_to_load_from_cache(repository, _HUB_FILE_NAME), str):
        return Path(complete_file)
    try:
        content = _download_tensor_range(hf_hub_url(repository, _HUB_FILE_NAME), key_prefix, show_progress)
    except Exception as error:  # The hub client raises the exceptions of its HTTP library.
        raise SodaError(f"cannot download {repository} from the Hugging Face hub ({format_error(error)})") from None
    write_atomically(path, content)
    return path


def _download_tensor_range(url: str, key_prefix: str, show_progress: bool) -> bytes:
    header_length = int.from_bytes(_download_byte_range(url, 0, _HEADER_LENGTH_BYTES), "little")
    header = json.loads(_download_byte_range(url, _HEADER_LENGTH_BYTES, header_length))
    entries = {key: entry for key, entry in header.items() if key.startswith(key_prefix)}
    offsets = [offset for entry in entries.values() for offset in entry["data_offsets"]]
    start, stop = min(offsets), max(offsets)
    for entry in entries.values():
        entry["data_offsets"] = [offset - start for offset in entry["data_offsets"]]
    data = _download_byte_range(url, _HEADER_LENGTH_BYTES + header_length + start, stop - start, show_progress)
    new_header = json.dumps(entries).encode()
    return len(new_header).to_bytes(_HEADER_LENGTH_BYTES, "little") + new_header + data


def _download_byte_range(url: str, start: int, length: int, show_progress: bool = False) -> bytes:
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff

    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    content = bytearray()
    with (
        http_stream_backoff("GET", url, headers=headers, max_retries=2, timeout=60) as response,
        ProgressBar("Downloading", length / 1e6, "MB", show_progress) as progress_bar,
    ):
        response.raise_for_status()
        offset = 0 if response.status_code == 206 else start  # A proxy may ignore the Range header.
        for chunk in response.iter_bytes():
            content += chunk
            progress_bar.update(len(chunk) / 1e6)
            if len(content) >= offset + length:
                return bytes(content[offset : offset + length])
    raise OSError(f"the response ended after {len(content):,} of {offset + length:,} bytes")
