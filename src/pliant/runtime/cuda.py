"""Loads and launches kernels through the CUDA driver, in PyTorch's context and on its current stream."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import ToolchainError
from ..torch_internals import current_cuda_stream
from .loading import with_room
from .nvrtc import Source, cubin_for, runnable_architecture
from .structs import Declarations, Layout, Values


@functools.cache
def driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise ToolchainError("the cuda-bindings package is missing; install a CUDA build of PyTorch") from error
    return driver


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        kind = torch.OutOfMemoryError if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"the CUDA driver reports {result[0].name}")
    return result[-1]


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def is_hopper(device: torch.device) -> bool:
    return is_nvidia(device) and card(device.index).capability == (9, 0)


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
    """A device's current stream. Inside `with`, its context is current: autograd's threads may start without one.

    Attributes:
        capture: the `capture_id` of the stream.
    """

    __slots__ = ("_pushed", "capture", "handle", "index")

    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self.handle = current_cuda_stream(self.index)

    def __enter__(self) -> "Stream":
        context = _primary_context(self.index)
        self._pushed = int(driver().cuCtxGetCurrent()[1]) != context
        if self._pushed:
            checked(driver().cuCtxPushCurrent(context))
        self.capture = self.handle and capture_id(self.handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._pushed:
            checked(driver().cuCtxPopCurrent())


Launcher = Callable[[Stream, Values], None]


class _Parameters(threading.local):
    """A thread's buffer for a kernel's arguments, and the array of pointers to each that the driver takes."""

    def __init__(self, layout: Layout) -> None:
        self.buffer = ctypes.create_string_buffer(layout.size)
        starts = {member.path[0]: member.offset for member in reversed(layout.members)}
        pointers = sorted(ctypes.addressof(self.buffer) + start for start in starts.values())
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self.address = ctypes.addressof(self._pointers)


class Kernel:
    def __init__(self, function: Any, layout: Layout, threads: int, shared_bytes: int) -> None:
        self._function, self._layout, self._parameters = function, layout, _Parameters(layout)
        self.threads, self._block = threads, (1, 1, threads, 1, 1, shared_bytes)

    def launch(self, stream: Stream, blocks: int, values: Values) -> None:
        self._parameters.buffer.raw = self._layout.pack(values)
        checked(
            driver().cuLaunchKernel(self._function, blocks, *self._block, stream.handle, self._parameters.address, 0)
        )

    @property
    def registers(self) -> int:
        """The registers that each thread starts with. They are allotted in eights."""
        attribute = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        return (checked(driver().cuFuncGetAttribute(attribute, self._function)) + 7) // 8 * 8

    def bound(self, blocks: int, fixed: Values) -> Launcher:
        """Returns a function that launches it, given a stream and the arguments that are not `fixed`."""
        pack, parameters, launch_kernel = self._layout.packer(fixed), self._parameters, driver().cuLaunchKernel
        grid = self._function, blocks, *self._block

        def launch(stream: Stream, values: Values) -> None:
            pack(parameters.buffer, values)
            result = launch_kernel(*grid, stream.handle, parameters.address, 0)
            if result[0]:
                checked(result)

        return launch


class Module:
    """Compiled code on a device. It is never unloaded, since a CUDA graph may still refer to it."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self._name, self._device, self._declarations = source.name, device, Declarations(source.files)
        self._handle = self._load(driver().cuModuleLoadData, cubin_for(source))
        self.kernel = functools.cache(self._kernel)

    def _kernel(self, name: str, threads: int, shared_bytes: int = 0) -> Kernel:
        function = self._load(driver().cuModuleGetFunction, self._handle, name.encode())  # which may load lazily
        limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._load(driver().cuFuncSetAttribute, function, limit, shared_bytes)
        return Kernel(function, self._declarations.parameters_of(name), threads, shared_bytes)

    def _load(self, call: Any, *arguments: Any) -> Any:
        with Stream(self._device):
            return with_room(lambda: checked(call(*arguments)), RuntimeError, f"loading {self._name}")


def capture_id(stream_handle: int) -> int:
    """Returns a number that tells one capture of a CUDA graph from every other, or 0 outside any."""
    if not checked(driver().cuStreamIsCapturing(stream_handle)):
        return 0
    return 1 + int(checked(driver().cuStreamGetCaptureInfo(stream_handle)[:3]))


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, on a GPU of any make."""
    return device.type in ("cuda", "xpu") and torch.get_device_module(device).is_current_stream_capturing()


def capture_on(device: torch.device, stream_handle: int) -> int | None:
    """Returns `capture_id` on a GPU of any make, or None during a capture that cannot be told from others."""
    if is_nvidia(device):
        return stream_handle and capture_id(stream_handle)
    return None if is_capturing(device) else 0


def permanent_zero(stream_handle: int) -> int:
    """Returns the address of a word that is never freed. PyTorch's allocator may be filling a graph's pool."""
    address = with_room(lambda: checked(driver().cuMemAlloc(4)), (), "allocating a counter")
    checked(driver().cuMemsetD32Async(address, 0, 1, stream_handle))
    return int(address)


def architecture(index: int) -> str:
    return runnable_architecture(*card(index).capability)


@functools.lru_cache(maxsize=4096)
def tensor_map(device: torch.device, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> bytes:
    """Returns a TMA descriptor for 16-bit elements in swizzled boxes, less the address at its start.

    A box has 64 columns, and the sizes of `box` in the dimensions before them.

    Reads past an edge give zeros, and writes there are dropped. Encoding takes longer than a launch, so launches fill
    the address in themselves. The format is the driver's own, so two addresses are tried to see that this is sound.
    """
    with Stream(device):
        encoded = {address: _encode(address, shape, strides, box) for address in (2**20, 2**46 + 16)}
    rest = encoded[2**20][8:]
    if any(whole != address.to_bytes(8, "little") + rest for address, whole in encoded.items()):
        raise ToolchainError("this CUDA driver's tensor maps do not start with their address")
    return rest


def _encode(address: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> bytes:
    cu = driver()
    sizes, box = shape[::-1], [64, *reversed(box)] + [1] * (len(shape) - 1 - len(box))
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
