"""`sodasr export`."""

import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from sodasr_plugin.commands.arguments import check_output_directory, validate_flag
from sodasr_plugin.errors import MissingDependencyError, SodaError, format_error
from sodasr_plugin.files import PathLike, resolve_path, write_atomically
from sodasr_plugin.image_ops import compute_psnr, pad_symmetric
from sodasr_plugin.networks import converters
from sodasr_plugin.networks.checkpoint import hash_weights
from sodasr_plugin.networks.loader import LoadedNetwork, NetworkConfig, open_network
from sodasr_plugin.networks.properties import get_reference_pair, get_reference_patch
from sodasr_plugin.networks.spandrel_export import export_for_spandrel

Target = Literal["onnx", "ncnn", "safetensors"]

_SUFFIXES = {"onnx": (".onnx",), "ncnn": (".param", ".bin"), "safetensors": (".safetensors",)}
_RUNTIMES = {"onnx": converters.ONNX_RUNTIME_NAME, "ncnn": "ncnn", "safetensors": "spandrel"}
_MIN_AGREEMENT_DB = 50
_SCALE_PATTERN = re.compile(r"(?i)x[1-4]|[1-4]x")


@dataclass(frozen=True)
class ExportResult:
    files: list[Path]
    runtime: str
    """The runtime in which the files' output was verified."""
    multiple: int
    """The sides of an input must be a multiple of this."""
    warnings: list[str]

    def summary(self) -> str:
        lengths = f" The sides of an input must be multiples of {self.multiple}." * (self.multiple > 1)
        return (
            f"Wrote {' and '.join(map(str, self.files))}, and checked the output in {self.runtime}.{lengths}\n"
            + "".join(f"Warning: {line}\n" for line in self.warnings)
        )


def export(
    checkpoint: PathLike,
    out: PathLike,
    *,
    to: Target,
    fp16: bool = False,
    network: NetworkConfig = None,
    arch: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> ExportResult:
    """Convert `checkpoint` for another runtime. `out` is a file with the format's suffix, or a directory.

    Nothing is written unless that runtime, given the files, reproduces the network's output. Raises `SodaError` if not.
    """
    to, out = validate_flag(Target, to, "--to"), resolve_path(out)
    is_file = out.suffix.lower() in _SUFFIXES[to] and not out.is_dir()
    if not is_file and not out.is_dir() and any(out.suffix.lower() in others for others in _SUFFIXES.values()):
        raise SodaError(f"--to {to} contradicts -o {out.name}")
    if fp16 and to != "onnx":
        raise SodaError("--fp16 applies only to --to onnx")
    check_output_directory(out.parent if is_file else out)
    source = open_network(checkpoint, network, arch, progress)
    stem = out.stem if is_file else _build_file_stem(source, to, fp16)
    if to == "ncnn" and _parse_upscayl_scale(stem) != source.properties.scale:
        raise SodaError(
            f"-o: Upscayl would read a scale of {_parse_upscayl_scale(stem)} from the name {stem}; "
            f"name this network with x{source.properties.scale} only"
        )
    paths = [(out.parent if is_file else out) / f"{stem}{suffix}" for suffix in _SUFFIXES[to]]
    for path in (path for path in paths if path.exists()):
        if path.samefile(source.checkpoint.path):
            raise SodaError(f"{path} is the checkpoint itself; choose another path for -o")
        if not overwrite:
            raise SodaError(f"{path} exists already; choose another path for -o, or pass --overwrite")
    try:
        contents = _convert_and_verify(source, to, fp16)
    except MissingDependencyError:
        raise
    except Exception as error:  # Converters and runtimes each have exceptions of their own.
        name = type(source.network).__name__
        raise SodaError(
            f"{source.checkpoint.path}: this {name} cannot be exported to {to}: {format_error(error)}"
        ) from None
    for path, content in zip(paths, contents, strict=True):
        write_atomically(path, content)
    multiple = 1 if to == "safetensors" else source.properties.window
    return ExportResult(paths, _RUNTIMES[to], multiple, _list_upscayl_warnings(source) if to == "ncnn" else [])


def _build_file_stem(source: LoadedNetwork, to: Target, fp16: bool) -> str:
    """Every run of `adapt` names its network `adapted`, so that name gets a hash of the weights."""
    stem, scale = source.checkpoint.path.stem, source.properties.scale
    if stem == "adapted" or stem.startswith("net_g_"):
        stem += f"_{hash_weights(source.checkpoint.weights)[:6]}"
    if to == "ncnn" and _parse_upscayl_scale(stem) != scale:
        stem = f"{_SCALE_PATTERN.sub('', stem).strip('_-')}_x{scale}"
    return f"{stem}_fp16" if fp16 else stem


def _parse_upscayl_scale(stem: str) -> int:
    """Upscayl takes a network's scale from its file name."""
    return next(
        (scale for scale in (2, 3) if re.search(f"(?i)x{scale}|{scale}x", stem)),
        1 if re.search("(?i)x1|1x", stem) else 4,
    )


def _list_upscayl_warnings(source: LoadedNetwork) -> list[str]:
    warnings = []
    if source.properties.channels != 3:
        warnings.append("Upscayl cannot run a one-channel network.")
    if source.properties.window > 1:
        warnings.append(
            f"Upscayl does not pad its tiles to multiples of {source.properties.window}, so edges may be wrong."
        )
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        if not source.network(get_reference_patch(source.properties, torch.device("cpu"), 16)).isfinite().all():
            warnings.append("This network overflows fp16, in which Upscayl stores activations.")
    return warnings


@torch.no_grad()
def _convert_and_verify(source: LoadedNetwork, to: Target, fp16: bool) -> list[bytes]:
    if to == "safetensors":
        if content := export_for_spandrel(source, source.network):
            return [content]
        raise SodaError("spandrel, with which chaiNNer and ComfyUI load such files, does not know it; try --to onnx")
    convert, load = (
        (partial(converters.convert_to_onnx, fp16=fp16), converters.load_onnx_model)
        if to == "onnx"
        else (converters.convert_to_ncnn, converters.load_ncnn_model)
    )
    image, step = get_reference_pair(source.properties)[0], source.properties.round_up_to_window(8)
    # The last is of a size that the converter has not seen.
    images = [
        pad_symmetric(image, 0, n * step, 0, n * step * (1 if source.properties.square else 2)) for n in (0, 1, 2)
    ]
    with tempfile.TemporaryDirectory() as directory:
        files = convert(source.network, [image.clone() for image in images[:2]], Path(directory))
        run = load(files)
        for image in images[::2]:
            output, expected = run(image).clamp(0, 1), source.network(image.clone()).clamp(0, 1)
            if output.shape != expected.shape or compute_psnr(output, expected) < _MIN_AGREEMENT_DB - 5 * fp16:
                raise SodaError(f"{_RUNTIMES[to]} gives another output for {image.shape[3]}x{image.shape[2]} pixels")
        return [file.read_bytes() for file in files]
