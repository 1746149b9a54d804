"""Writing a self-contained HTML page that contains no absolute path."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
from torch import Tensor

from sodasr_plugin.files import ASSETS, write_atomically
from sodasr_plugin.media.image import DecodedImage, to_pixels
from sodasr_plugin.media.writer import encode_to_bytes


def write_page(path: Path, template: str, **content: Any) -> None:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True)
    write_atomically(path, pages.get_template(template).render(**content).encode(errors="replace"))


def is_generated_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="sodasr">' in file.read(200)


def encode_png_uri(image: Tensor) -> str:
    """Encode only the pixels, so that no metadata such as a GPS position reaches a page."""
    return encode_data_uri(encode_to_bytes(DecodedImage(to_pixels(image))), "png")


def encode_data_uri(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def strip_root(lines: Iterable[str], root: Path) -> list[str]:
    """Make the paths in `lines` relative to `root`, or to its directory if it is a file."""
    directory = root if root.is_dir() else root.parent
    return [line.replace(str(directory / "_")[:-1], "") for line in lines]
