"""Upscale one photo as other tools do: `python benchmarks/other_runtimes.py RUNTIME FILE PHOTO OUT.png`.

Each runs in fp32 on the CPU, in tiles of 200 pixels with 10 of context, as Upscayl's engine does, and imports only
what it needs.
"""

import os
import sys
from collections.abc import Callable

import cv2
import numpy as np

TILE, CONTEXT = 200, 10
InferenceFunction = Callable[[np.ndarray], np.ndarray]
"""From a (3, H, W) image to its upsampling."""


def load_ncnn(file: str) -> InferenceFunction:
    import ncnn

    net = ncnn.Net()
    net.opt.use_vulkan_compute, net.opt.num_threads = False, os.cpu_count()
    net.load_param(file)
    net.load_model(file.removesuffix("param") + "bin")

    def run(tile: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("data", ncnn.Mat(tile))
            return np.array(extractor.extract("output")[1])

    return run


def load_onnx(file: str) -> InferenceFunction:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda tile: session.run(None, {"input": tile[None]})[0][0]


def load_torch(file: str) -> InferenceFunction:
    import spandrel
    import torch

    network = spandrel.ModelLoader().load_from_file(file).float()
    return lambda tile: network(torch.from_numpy(tile)[None])[0].numpy()


def main(runtime: str, file: str, input_path: str, out: str) -> None:
    run = {"ncnn": load_ncnn, "onnx": load_onnx, "torch": load_torch}[runtime](file)
    image = np.asarray(cv2.imread(input_path))[..., ::-1].transpose(2, 0, 1).astype(np.float32) / 255
    rows = []
    for top in range(0, image.shape[1], TILE):
        row = []
        for left in range(0, image.shape[2], TILE):
            y, x = max(top - CONTEXT, 0), max(left - CONTEXT, 0)
            tile = np.ascontiguousarray(image[:, y : top + TILE + CONTEXT, x : left + TILE + CONTEXT])
            sr = run(tile)
            scale = sr.shape[1] // tile.shape[1]
            sr = sr[:, scale * (top - y) :, scale * (left - x) :][:, : scale * TILE, : scale * TILE]
            row.append((255 * sr.clip(0, 1)).round().astype(np.uint8))
        rows.append(np.concatenate(row, 2))
    cv2.imwrite(out, np.concatenate(rows, 1).transpose(1, 2, 0)[..., ::-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
