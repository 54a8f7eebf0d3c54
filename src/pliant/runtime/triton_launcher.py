"""Compiles and launches Triton kernels on any GPU, by a signature that only the types of the arguments decide.

Triton's own launcher looks at values too, and compiles anew when an integer becomes 1 or a multiple of 16.
"""

import functools
import hashlib
import linecache
import subprocess
from collections.abc import Callable, Hashable, Iterator
from typing import Annotated, Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from ..errors import ToolchainError
from .loading import with_room
from .tuner import DoesNotFitError

# For the fields of a named tuple among the arguments. Elsewhere, numbers have 64 bits and a tensor lies anywhere.
Int32 = Annotated[Any, "i32"]
Int64 = Annotated[Any, "i64"]
Float32 = Annotated[Any, "fp32"]
Pointer = Annotated[Any, "pointer"]
AlignedPointer = Annotated[Any, "aligned"]
_ALIGNMENT = 16  # bytes

_FAILURES = triton.TritonError, RuntimeError, OSError, subprocess.CalledProcessError


class Chip(NamedTuple):
    name: str
    target: GPUTarget
    shared_bytes: int  # that one program may use
    multiprocessors: int


class Constant:
    """A base for what a kernel takes as a `tl.constexpr`. Its `repr` must hold all that the kernel reads of it."""

    @property
    def cache_key(self) -> str:
        return repr(self)


class Functions(Constant):
    """The Triton functions that a rendered source defines."""

    def __init__(self, source: str) -> None:
        self.source, self.digest = source, hashlib.sha256(source.encode()).hexdigest()[:32]
        file = f"<pliant mods {self.digest}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the text
        scope = {"__name__": f"mods_{self.digest}"}
        exec(compile(source, file, "exec"), scope)
        functions = {name: value for name, value in scope.items() if isinstance(value, triton.KernelInterface)}
        vars(self).update(functions)
        self._digests = [self.digest, *(getattr(function, "cache_key", "") for function in functions.values())]

    def __repr__(self) -> str:
        """Returns a digest that covers the support functions too, since Triton's cache outlives a version of pliant."""
        return hashlib.sha256(repr(self._digests).encode()).hexdigest()[:32]


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    enable_fp_fusion: bool = True
    launch_pdl: bool = False  # see `Gpu.launches_early`


_PLAIN = Options()


class Gpu:
    """A device, and the kernels loaded on it. They stay loaded, since a CUDA graph may still refer to them."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._kernels: dict[Any, Any] = {}
        self._variants: dict[Any, Any] = {}

    @functools.cached_property
    def chip(self) -> Chip:
        try:
            with torch.accelerator.device_index(self.index):
                driver = triton.runtime.driver.active
                target, properties = driver.get_current_target(), driver.utils.get_device_properties(self.index)
        except _FAILURES as error:
            raise ToolchainError(f"Triton cannot start: {error}") from error
        name = torch.get_device_module().get_device_name(self.index)
        return Chip(name, target, properties["max_shared_mem"], properties["multiprocessor_count"])

    @property
    def has_ptx(self) -> bool:
        """Whether kernels may use the instructions of NVIDIA's cards since Ampere."""
        return self.chip.target.backend == "cuda" and self.chip.target.arch >= 80

    @property
    def launches_early(self) -> bool:
        """Whether a kernel can be set up while the one before it drains. It must then start with `gdc_wait`."""
        return self.has_ptx and self.chip.target.arch >= 90

    @functools.cached_property
    def stream(self) -> Callable[[], int]:
        """Gives the handle of the current stream."""
        return functools.partial(triton.runtime.driver.active.get_current_stream, self.index)

    @functools.cached_property
    def _is_alone(self) -> bool:
        return torch.accelerator.device_count() == 1

    def kernel(self, function: Any, arguments: tuple[Any, ...], options: Options) -> Any:
        """Returns the loaded kernel for arguments of these types, and these constants."""
        key = function, _type_of(arguments), tuple([x for x in arguments if isinstance(x, Constant)]), options
        if key not in self._kernels:
            self._kernels[key] = self.load(function, arguments, options)
        return self._kernels[key]

    def load(self, function: Any, arguments: tuple[Any, ...], options: Options) -> Any:
        def attempt() -> Any:
            try:
                kernel = compile_for(self.chip.target, function, arguments, options)
                kernel[1, 1, 1]  # loads it, and checks it against the device's limits
            except triton.OutOfResources as error:
                raise DoesNotFitError(f"it needs {error.required} of {error.name}, not {error.limit}") from error
            return kernel

        with torch.accelerator.device_index(self.index):
            return with_room(attempt, _FAILURES, "building a Triton kernel")

    def resident_programs(self, kernel: Any) -> int:
        """Returns about how many programs of a loaded kernel run at once, on a chip with NVIDIA's register file."""
        registers = 32 * kernel.metadata.num_warps * max((kernel.n_regs + 7) // 8 * 8, 64)
        each = min(65536 // registers, self.chip.shared_bytes // (kernel.metadata.shared + 1024))
        return self.chip.multiprocessors * max(each, 1)

    def launch(self, kernel: Any, programs: int, arguments: tuple[Any, ...]) -> None:
        """Launches on a grid of one dimension, as the others end at 65,535. Triton's launch hooks are not called."""
        launch = programs, 1, 1, self.stream(), kernel.function, kernel.packed_metadata, None, None, None, *arguments
        if self._is_alone or torch.accelerator.current_device_index() == self.index:
            kernel.run(*launch)
        else:
            with torch.accelerator.device_index(self.index):
                kernel.run(*launch)

    def run(
        self,
        function: Any,
        programs: int,
        arguments: tuple[Any, ...],
        variant: Hashable = (),
        options: Options = _PLAIN,
    ) -> None:
        """Launches a kernel that has nothing to tune. `variant` must decide the arguments' types and the constants."""
        key = function.fn, variant  # hashing the function itself takes a lock
        if key not in self._variants:
            self._variants[key] = self.kernel(function, arguments, options)
        self.launch(self._variants[key], programs, arguments)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    return Gpu(device.index)


def pointer_to(dtype: torch.dtype) -> torch.Tensor:
    """Returns an argument that has a pointer's type and no memory, to compile a kernel with."""
    return torch.empty((), dtype=dtype, device="meta")


def compile_for(target: GPUTarget, function: Any, arguments: tuple[Any, ...], options: Options) -> Any:
    """Needs no GPU."""
    signature = dict(zip(function.arg_names, _type_of(arguments), strict=True))
    constants = {(place,): x for place, x in enumerate(arguments) if isinstance(x, Constant)}
    alignments = {path: [["tt.divisibility", _ALIGNMENT]] for path in _aligned_paths(arguments)}
    return triton.compile(
        triton.compiler.ASTSource(function, signature, constants, alignments), target, options._asdict()
    )


def _annotations(values: tuple[Any, ...]) -> list[Any]:
    return list(getattr(type(values), "__annotations__", {}).values()) or [None] * len(values)


def _type_of(value: Any, annotation: Any = None) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_type_of, value, _annotations(value)))
    if isinstance(value, torch.Tensor):
        return mangle_type(value)
    if isinstance(value, Constant):
        return "constexpr"
    if annotation in (Int32, Float32):
        return annotation.__metadata__[0]
    return "fp64" if isinstance(value, float) else "i64"


def _aligned_paths(values: tuple[Any, ...]) -> Iterator[tuple[int, ...]]:
    for place, (value, annotation) in enumerate(zip(values, _annotations(values), strict=True)):
        if annotation == AlignedPointer:
            yield (place,)
        elif isinstance(value, tuple):
            yield from ((place, *path) for path in _aligned_paths(value))
