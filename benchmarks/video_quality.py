"""Score `enhance` on clips that were downsampled x4 and compressed with H.264.

    python benchmarks/video_quality.py OUT CHECKPOINT GROUND_TRUTH_CLIP... [--crf 23 30]

Each cell is Y-channel PSNR / flicker / DISTS on the written video, at `--quality 100`. Flicker is the mean of
abs(diff(output) - diff(ground truth)) over time, in 8-bit units. DISTS is on every eighth frame.
"""

import argparse
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

import sodasr_plugin
from sodasr_plugin.degradation.video_codec import get_accurate_interpolation
from sodasr_plugin.evaluation.metrics import calculate_dists
from sodasr_plugin.media.time_range import TimeRange
from sodasr_plugin.media.video_reader import iterate_frames, read_video_info

SCALE = 4
_Y_WEIGHTS = np.array([65.481, 128.553, 24.966], np.float32) / 255


def read_frames(path: Path) -> np.ndarray:
    return np.stack([frame.pixels for frame in iterate_frames(path, read_video_info(path), TimeRange())])


def resize_frames(frames: np.ndarray, factor: float) -> np.ndarray:
    size = (round(frames.shape[2] * factor), round(frames.shape[1] * factor))
    return np.stack([np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC)) for frame in frames])


def write_clip(path: Path, frames: np.ndarray, crf: int) -> None:
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("libx264", 25, options={"crf": str(crf)})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", interpolation=get_accurate_interpolation())))
        container.mux(stream.encode())


def score_frames(frames: np.ndarray, gt_frames: np.ndarray, with_dists: bool) -> np.ndarray:
    error = ((frames.astype(np.float32) - gt_frames) @ _Y_WEIGHTS)[:, SCALE:-SCALE, SCALE:-SCALE]
    psnr, flicker = (
        np.mean(10 * np.log10(255**2 / np.square(error).mean((1, 2)))),
        np.abs(np.diff(error, axis=0)).mean(),
    )
    if not with_dists:
        return np.array([psnr, flicker])
    with torch.autocast("cpu", torch.bfloat16):
        dists = [
            calculate_dists(a[..., ::-1], b[..., ::-1]) for a, b in zip(frames[4::8], gt_frames[4::8], strict=True)
        ]
    return np.array([psnr, flicker, np.mean(dists)])


def format_row(name: str, scores: np.ndarray) -> str:
    cells = (" / ".join(f"{value:.{digits}f}" for value, digits in zip(row, (2, 2, 3), strict=False)) for row in scores)
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--crf", type=int, nargs="+", default=[23, 30])
    parser.add_argument("--look", choices=["auto", "faithful", "crisp"], default="auto")
    parser.add_argument("--no-dists", action="store_true")
    args, rows = parser.parse_args(), []
    args.out.mkdir(parents=True, exist_ok=True)
    print("| Clip, CRF | Bicubic | Source | `enhance` |\n|---|--:|--:|--:|")
    for clip in args.clips:
        gt_frames = read_frames(clip)
        for crf in args.crf:
            lq, source, result = (args.out / f"{clip.stem}_{crf}_{name}.mp4" for name in ("lq", "source", "result"))
            write_clip(lq, resize_frames(gt_frames, 1 / SCALE), crf)
            if not source.exists():
                sodasr_plugin.upscale(args.checkpoint, lq, source, quality=100)
            if not result.exists():
                sodasr_plugin.enhance(lq, result, model=args.checkpoint, look=args.look, quality=100)
            outputs = (resize_frames(read_frames(lq), SCALE), read_frames(source), read_frames(result))
            rows.append(np.stack([score_frames(frames, gt_frames, not args.no_dists) for frames in outputs]))
            print(format_row(f"{clip.stem}, {crf}", rows[-1]), flush=True)
    print(format_row("**mean**", np.mean(rows, 0)))


if __name__ == "__main__":
    main()
