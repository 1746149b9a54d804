"""Converting a network to ONNX and ncnn, and running the converted files."""

import copy
import re
import subprocess
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.jit._trace import trace  # torch 2.16 no longer exports it, and pnnx needs TorchScript.

from sodasr_plugin.errors import SodaError, import_optional_module

InferenceFunction = Callable[[Tensor], Tensor]

HAS_ONNX_RUNTIME = find_spec("onnxruntime") is not None
"""False on Python 3.15, for which onnxruntime 1.32 has no wheel."""
ONNX_RUNTIME_NAME = "ONNX Runtime" if HAS_ONNX_RUNTIME else "ONNX's reference evaluator"


class _OnnxInterface(nn.Module):
    """Takes and returns fp32 in [0, 1], whatever precision the network computes in."""

    def __init__(self, network: nn.Module, fp16: bool) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).half() if fp16 else network
        self.fp16 = fp16

    def forward(self, images: Tensor) -> Tensor:
        return (self.network(images.half()).float() if self.fp16 else self.network(images)).clamp(0, 1)


def convert_to_onnx(network: nn.Module, examples: list[Tensor], directory: Path, fp16: bool = False) -> list[Path]:
    """Write one file, whose `input` and `output` are (batch, channels, height, width) in [0, 1]."""
    onnx, path = import_optional_module("onnx", "export"), directory / "network.onnx"
    axes = {"input": {0: "batch", 2: "height", 3: "width"}, "output": {0: "batch", 2: "new_height", 3: "new_width"}}
    # The tracer is deprecated, but torch.export 2.16 fixes the input size of SwinIR and DCTLSA, and embeds local paths.
    # The tracer warns of every size that it sees; the caller verifies the output at another size.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _OnnxInterface(network, fp16).eval(), (examples[0].clone(),), path, input_names=["input"],
            output_names=["output"], dynamic_axes=axes, opset_version=17, dynamo=False,
        )  # fmt: skip
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"scale": str(network(examples[0].clone()).shape[-1] // examples[0].shape[-1])})
    onnx.save(model, path)
    return [path]


def load_onnx_model(files: list[Path], threads: int = 0) -> InferenceFunction:
    if HAS_ONNX_RUNTIME:
        runtime = import_optional_module("onnxruntime", "export")
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 4
        session = runtime.InferenceSession(files[0], settings, providers=["CPUExecutionProvider"])
    else:
        session = import_optional_module("onnx.reference", "export").ReferenceEvaluator(str(files[0]))
    return lambda image: torch.from_numpy(session.run(None, {"input": image.contiguous().numpy()})[0])


def convert_to_ncnn(network: nn.Module, examples: list[Tensor], directory: Path) -> list[Path]:
    """Write the `.param` and `.bin` files, with the input and output names that Upscayl requires."""
    converter = import_optional_module("pnnx", "export").EXEC_PATH
    with warnings.catch_warnings(action="ignore"):
        trace(_prepare_for_pnnx(network), examples[0], check_trace=False).save(str(directory / "network.pt"))
    first, second = (str(list(example.shape)).replace(" ", "") for example in examples)
    command = [converter, "network.pt", f"inputshape={first}", f"inputshape2={second}", "fp16=0"]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SodaError(f"pnnx failed: {done.stderr.strip().rpartition('\n')[2]}")
    graph = (directory / "network.ncnn.param").read_text(encoding="utf-8")
    graph = re.sub(r"(?<= )out0(?=\s)", "output", re.sub(r"(?<= )in0(?=\s)", "data", graph))
    (directory / "network.param").write_text(graph, encoding="utf-8")
    return [directory / "network.param", (directory / "network.ncnn.bin").rename(directory / "network.bin")]


def _prepare_for_pnnx(network: nn.Module) -> nn.Module:
    """Return a copy that pnnx can convert. A clone after each RRDB stops its memory from doubling with every block."""
    network = copy.deepcopy(network)
    for block in network.modules():
        if type(block).__name__ == "RRDB":
            block.register_forward_hook(lambda _, __, output: output.clone())
    # BasicSR's pixel_unshuffle, which RRDBNet uses at x1 and x2, needs six dimensions; ncnn has four.
    if type(network).__name__ == "RRDBNet" and (scale := getattr(network, "scale", 4)) in (1, 2):
        network.scale = 4  # type: ignore[assignment]
        return nn.Sequential(nn.PixelUnshuffle(4 // scale), network)
    return network


def load_ncnn_model(files: list[Path], threads: int = 0) -> InferenceFunction:
    ncnn = import_optional_module("ncnn", "export")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.num_threads = threads or net.opt.num_threads
    if net.load_param(str(files[0])) or net.load_model(str(files[1])):
        raise SodaError("ncnn lacks one of its operations")

    def run(image: Tensor) -> Tensor:
        pixels = image[0].contiguous().numpy()
        with net.create_extractor() as extractor:
            extractor.input("data", ncnn.Mat(pixels).clone())
            failed, output = extractor.extract("output")
            if failed:
                raise SodaError("ncnn cannot run it")
            return torch.tensor(output.numpy())[None]

    return run
