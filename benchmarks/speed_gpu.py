"""Time the GPU backend beside eager fp16 PyTorch, in one run.

    python benchmarks/speed_gpu.py CHECKPOINT... [--photos 20] [--size 4000x3000]

It times the forward pass, then `sodasr upscale` against a plain script that reads, runs tiles and writes.
`--device cpu` uses bf16 for the peer, and serves only to test this script.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from timing import SODASR, make_collage, measure_matmul_peak, measure_seconds, time_command

from sodasr_plugin import Upscaler
from sodasr_plugin.image_ops import compute_psnr
from sodasr_plugin.networks.cost import count_operations_per_pixel
from sodasr_plugin.networks.loader import load_network

_PEER_TILE_SIZE, _PEER_OVERLAP = 512, 10


def build_peer(checkpoint: Path, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    network = load_network(checkpoint).network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return lambda lq: network(lq.to(device, dtype, memory_format=torch.channels_last))


def run_plain_script(checkpoint: Path, device: str) -> None:
    peer = build_peer(checkpoint, device)
    Path("plain").mkdir(exist_ok=True)
    for path in sorted(Path("photos").iterdir()):
        lq, rows = torch.from_numpy(np.asarray(cv2.imread(str(path)))).flip(2).permute(2, 0, 1)[None] / 255, []
        for top in range(0, lq.shape[2], _PEER_TILE_SIZE):
            row = []
            for left in range(0, lq.shape[3], _PEER_TILE_SIZE):
                y, x, extent = (
                    max(top - _PEER_OVERLAP, 0),
                    max(left - _PEER_OVERLAP, 0),
                    _PEER_TILE_SIZE + _PEER_OVERLAP,
                )
                sr = peer(tile := lq[..., y : top + extent, x : left + extent])[0]
                scale = sr.shape[1] // tile.shape[2]
                sr = sr[:, scale * (top - y) :, scale * (left - x) :][
                    :, : scale * _PEER_TILE_SIZE, : scale * _PEER_TILE_SIZE
                ]
                row.append((sr.float().clamp(0, 1) * 255).round().byte().flip(0).permute(1, 2, 0).cpu().numpy())
            rows.append(np.hstack(row))
        cv2.imwrite(f"plain/{path.name}", np.vstack(rows), [cv2.IMWRITE_JPEG_QUALITY, 92])


def compare_forward_passes(checkpoint: Path, device: str, size: int) -> str:
    source, peer = load_network(checkpoint), build_peer(checkpoint, device)
    operation_count, reference = count_operations_per_pixel(source) * size**2, copy.deepcopy(source.network).to(device)
    upscaler = Upscaler(source, device=device)  # type: ignore[arg-type]
    upscaler.expected_pixel_count = 1e9
    lq = (torch.from_numpy(make_collage(size, size, 0)).permute(2, 0, 1)[None] / 255).to(device)
    wrapper, matrix = upscaler.get_wrapper(), peer(lq[..., :16, :16]).new_ones(16 * size, 16 * size)
    peak = measure_matmul_peak(matrix)
    ours, theirs = measure_seconds(lambda: wrapper(lq)), measure_seconds(lambda: peer(lq))
    return (
        f"forward: {1e9 * ours / size**2:.0f} ms/MP ({operation_count / ours / peak:.0%} of the matmul peak), "
        f"{theirs / ours:.2f}x eager, {compute_psnr(wrapper(lq), reference(lq)):.0f} dB from fp32"
    )


def compare_commands(checkpoint: Path, device: str, photo_count: int, width: int, height: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        (photos := Path(name, "photos")).mkdir()
        for index in range(photo_count):
            cv2.imwrite(str(photos / f"{index}.jpg"), make_collage(height, width, index))
        command = [*SODASR, "upscale", checkpoint, "photos", "-o", "out", "--format", "jpg", "--device", device]
        ours = time_command(command, photos.parent)[0]
        theirs = time_command([sys.executable, __file__, checkpoint, "--plain", "--device", device], photos.parent)[0]
    return f"command: {ours:.1f} s, {theirs / ours:.2f}x the plain script"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="+", type=lambda text: Path(text).resolve())
    parser.add_argument("--photos", type=int, default=20)
    parser.add_argument("--size", default="4000x3000", metavar="WxH")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--plain", action="store_true", help="run only the plain script, on ./photos")
    args = parser.parse_args()
    width, height = map(int, args.size.split("x"))
    for checkpoint in args.checkpoints:
        if args.plain:
            run_plain_script(checkpoint, args.device)
            continue
        print(
            checkpoint.stem, compare_forward_passes(checkpoint, args.device, min(height, _PEER_TILE_SIZE)), flush=True
        )
        print(checkpoint.stem, compare_commands(checkpoint, args.device, args.photos, width, height), flush=True)


if __name__ == "__main__":
    main()
