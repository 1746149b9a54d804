"""Pretrained networks that can be requested by name."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from sodasr_plugin.downloads import get_cache_directory
from sodasr_plugin.errors import SodaError, format_error, suggest_name
from sodasr_plugin.files import ASSETS

_REAL_ESRGAN = "https://github.com/xinntao/Real-ESRGAN/releases/download"


@dataclass(frozen=True)
class Release:
    url: str
    sha256: str


RELEASES = {
    name: Release(f"{_REAL_ESRGAN}/{version}/{name}.pth", sha256)
    for name, version, sha256 in (
        ("RealESRGAN_x4plus", "v0.1.0", "4fa0d38905f75ac06eb49a7951b426670021be3018265fd191d2125df9d682f1"),
        ("RealESRGAN_x2plus", "v0.2.1", "49fafd45f8fd7aa8d31ab2a22d14d91b536c34494a5cfe31eb5d89c2fa266abb"),
        ("realesr-general-x4v3", "v0.2.5.0", "8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292"),
        ("realesr-animevideov3", "v0.2.5.0", "b8a8376811077954d82ca3fcf476f1ac3da3e8a68a4f4d71363008000a18b75d"),
    )
}
DEFAULT, STUDENT, STARTER = "RealESRGAN_x4plus", "realesr-animevideov3", "starter"
VIDEO_DEFAULT = "realesr-general-x4v3"
NAMES = (*RELEASES, STARTER)


def locate_checkpoint(name_or_file: str | os.PathLike[str], progress: bool = False) -> Path:
    """Return the path of an existing file, or of the named network, which is downloaded on first use."""
    path = Path(os.path.abspath(os.path.expanduser(name_or_file)))
    text = os.fspath(name_or_file)
    if path.is_file() or not isinstance(name_or_file, str) or text != path.name:
        return path
    name = next((name for name in NAMES if name.lower() == text.lower()), None)
    if name is None and not path.suffix and not path.exists():
        raise SodaError(f"'{text}' is neither a file nor one of {', '.join(NAMES)}{suggest_name(text, NAMES)}")
    return (
        path
        if name is None
        else ASSETS / "starter_rcan_x4.pth"
        if name == STARTER
        else _download_release(name, progress)
    )


def _download_release(name: str, progress: bool) -> Path:
    import pooch

    release, directory = RELEASES[name], get_cache_directory()
    pooch.get_logger().setLevel("INFO" if progress else "WARNING")
    file_name = f"{name}.pth"
    registry = pooch.create(
        directory,
        "",
        registry={file_name: f"sha256:{release.sha256}"},
        urls={file_name: release.url},
        retry_if_failed=2,
    )
    try:
        return Path(registry.fetch(file_name, progressbar=progress and sys.stderr.isatty()))
    except ValueError:
        raise SodaError(f"the download of {name} is not the file that its makers released; try again later") from None
    except OSError as error:
        cause = format_error(error) if error.strerror else type(error).__name__
        if (response := getattr(error, "response", None)) is not None:
            cause = f"HTTP status {response.status_code}"
        raise SodaError(
            f"cannot download {name} ({cause}). Get {release.url} another way and give its path, "
            f"or name the small network that is bundled: {STARTER}"
        ) from None
