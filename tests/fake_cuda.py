"""A fake CUDA device on the CPU. It enforces device placement, counts synchronizations, and can round to TF32.

Each storage is marked as GPU or CPU memory. It cannot check real kernels, autocast or NCCL.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA_DEVICE = torch.device("cuda", 0)
aten = torch.ops.aten


@dataclass
class FakeGpu:
    memory: int = 8 * 2**30
    tf32: bool = False
    largest_input: float = float("inf")
    """A convolution over more pixels than this runs out of memory."""
    synchronization_count: int = 0


def is_on_gpu(tensor):
    return vars(tensor.untyped_storage()).get("is_on_gpu", False)


def mark_device(values, on_gpu=True):
    for tensor in list_tensors(values):
        tensor.untyped_storage().is_on_gpu = on_gpu
    return values


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def is_cuda_device(value):
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class Kernels(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        provided, name = list_tensors((args, kwargs)), func.overloadpacket
        on_gpu = any(map(is_on_gpu, provided))
        if torch._C._current_graph_task_id() >= 0:  # Gradients are made wherever their tensors are.
            on_gpu = True
        elif name in (aten.copy_, aten.index, aten.index_put_, aten.set_):
            on_gpu = is_on_gpu(provided[0])
        elif on_gpu and not all(is_on_gpu(tensor) or tensor.ndim == 0 or not tensor.numel() for tensor in provided):
            raise AssertionError(f"{func} was given tensors on both devices")
        self.gpu.synchronization_count += on_gpu and name is aten._local_scalar_dense
        if on_gpu and name is aten.convolution:
            if args[0][:, 0].numel() > self.gpu.largest_input:
                raise torch.OutOfMemoryError("CUDA out of memory")
            if self.gpu.tf32 and torch.backends.cudnn.conv.fp32_precision != "ieee":
                args = (
                    *(x.view(torch.int32).add(2**12).bitwise_and(-(2**13)).view(x.dtype) for x in args[:2]),
                    *args[2:],
                )
        result = func(*args, **(kwargs or {}))
        return mark_device(result) if on_gpu else result


class Transfers(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), {k: v for k, v in (kwargs or {}).items() if k != "pin_memory"}
        on_gpu = (
            bool(args) and isinstance(args[0], torch.Tensor) and args[0].layout == torch.strided and is_on_gpu(args[0])
        )
        if getattr(func, "__self__", None) is torch.Tensor.device and on_gpu:
            return CUDA_DEVICE
        if name == "_parse_to":
            return func(*args, **kwargs)
        assert not (on_gpu and name in ("numpy", "__array__")), "numpy was given a tensor on the GPU"
        self.gpu.synchronization_count += on_gpu and name == "tolist"
        overrides = [value for value in (*args[1:], kwargs.get("device")) if isinstance(value, str | torch.device)]
        requested = any(map(is_cuda_device, overrides))
        plain_args, plain_kwargs = (
            tree_map(lambda x: "cpu" if is_cuda_device(x) else x, (args, kwargs)) if requested else (args, kwargs)
        )
        if name not in ("to", "cpu", "type_as"):
            requested = requested or (on_gpu and name in ("new_tensor", "__deepcopy__"))
            self.gpu.synchronization_count += requested and name in ("tensor", "new_tensor")
            result = func(*plain_args, **plain_kwargs)
            return mark_device(result) if requested else result
        like = list_tensors(args[1:])
        requested = is_on_gpu(like[0]) if like else requested or (on_gpu and name == "to" and not overrides)
        result = args[0].to(like[0].dtype) if like else func(*plain_args, **plain_kwargs)
        self.gpu.synchronization_count += requested != on_gpu and not kwargs.get("non_blocking")
        return result if requested == on_gpu else mark_device(result.clone(), requested)


@contextmanager
def use_fake_cuda(**properties):
    gpu = FakeGpu(**properties)
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (7, 5),
        "get_device_name": "Pretend 8G",
        "mem_get_info": (gpu.memory, gpu.memory),
        "is_current_stream_capturing": False,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **{name: lambda *_, a=a: a for name, a in answers.items()}))
        stack.enter_context(patch("torch.accelerator.current_accelerator", return_value=None))
        stack.enter_context(Transfers(gpu))
        stack.enter_context(Kernels(gpu))
        yield gpu
