"""Loads and launches kernels through the CUDA driver, in PyTorch's context and on its current stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..errors import ToolchainError
from ..torch_internals import current_cuda_stream
from .nvrtc import Source, cubin_for, runnable_architecture


@functools.cache
def driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise ToolchainError("the cuda-bindings package is missing; install a CUDA build of PyTorch") from error
    return driver


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    l2_bytes: int


@functools.cache
def card(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    return Card((properties.major, properties.minor), properties.multi_processor_count, properties.L2_cache_size)


@functools.cache
def _primary_context(index: int) -> int:
    checked(driver().cuInit(0))
    return int(checked(driver().cuDevicePrimaryCtxRetain(checked(driver().cuDeviceGet(index)))))


class Stream:
    """A device's current stream. Inside `with`, its context is current: autograd's threads may start without one."""

    __slots__ = ("_pushed", "handle", "index", "is_capturing")

    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self.handle = current_cuda_stream(self.index)

    def __enter__(self) -> "Stream":
        context = _primary_context(self.index)
        self._pushed = int(checked(driver().cuCtxGetCurrent())) != context
        if self._pushed:
            checked(driver().cuCtxPushCurrent(context))
        self.is_capturing = bool(self.handle) and bool(checked(driver().cuStreamIsCapturing(self.handle)))
        return self

    def __exit__(self, *_: object) -> None:
        if self._pushed:
            checked(driver().cuCtxPopCurrent())


class Kernel:
    def __init__(self, function: Any, threads: int, shared_bytes: int) -> None:
        self.function, self.threads, self.shared_bytes = function, threads, shared_bytes

    def launch(self, stream: Stream, blocks: int, *arguments: bytes) -> None:
        """Each argument is the bytes of one of the kernel's parameters."""
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        shape = blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
        checked(driver().cuLaunchKernel(self.function, *shape, stream.handle, ctypes.addressof(pointers), 0))


class Module:
    """Compiled code in the current context. It is never unloaded, since a CUDA graph may still refer to it."""

    def __init__(self, source: Source) -> None:
        status, self.handle = driver().cuModuleLoadData(cubin_for(source))
        if status:
            raise ToolchainError(f"the CUDA driver refused {source.name} with {status.name}")

    def kernel(self, name: str, threads: int, shared_bytes: int = 0) -> Kernel:
        function = checked(driver().cuModuleGetFunction(self.handle, name.encode()))
        limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver().cuFuncSetAttribute(function, limit, shared_bytes))
        return Kernel(function, threads, shared_bytes)


def capture_id(stream_handle: int) -> int:
    """Tells one capture of a CUDA graph from every other."""
    return int(checked(driver().cuStreamGetCaptureInfo(stream_handle)[:3]))


def permanent_zero(stream_handle: int) -> int:
    """The address of a word that is never freed. Not from PyTorch, whose allocator may be filling a graph's pool."""
    address = checked(driver().cuMemAlloc(4))
    checked(driver().cuMemsetD32Async(address, 0, 1, stream_handle))
    return int(address)


def architecture(index: int) -> str:
    return runnable_architecture(*card(index).capability)


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, shape: Sequence[int], strides: Sequence[int], rows: int) -> bytes:
    """Describes a tensor of 16-bit elements to the copy engine, in swizzled boxes of `rows` by 64 elements.

    Reads past an edge give zeros, and writes there are dropped.
    """
    cu = driver()
    sizes, box = shape[::-1], [64, rows] + [1] * (len(shape) - 2)
    byte_strides = [2 * stride if size > 1 else 16 for size, stride in zip(shape, strides, strict=True)][-2::-1]
    encoded = checked(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(stride) for stride in byte_strides],
            [cu.cuuint32_t(size) for size in box],
            [cu.cuuint32_t(1)] * len(sizes),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)
