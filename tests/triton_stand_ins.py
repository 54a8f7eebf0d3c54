"""Stand-ins for a GPU: one that interprets the Triton kernels on CPU tensors, and one that only compiles them."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice

from pliant.backends import plans
from pliant.backends import triton as backend
from pliant.backends.triton.kernels import float8
from pliant.runtime import triton_launcher
from pliant.runtime.triton_launcher import Chip, Gpu
from pliant.runtime.tuner import DoesNotFitError

EXACT_FUNCTIONS = "exp", "exp2", "expm1", "log", "log2", "log1p", "rsqrt", "pow", "fmod", "trunc", "erf"
EXACT_FUNCTIONS += "sin", "cos", "tan", "tanh", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"
EXACT_FUNCTIONS += "erfc", "erfinv", "lgamma", "atan2", "hypot", "copysign", "nextafter"
SPECIAL_FUNCTIONS = {"erfcx": "erfcx", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"}
SPECIAL_FUNCTIONS |= {name: f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")}
FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FLOATS |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
KIB = 1024
# The most shared memory that one block may use, from the CUDA programming guide and AMD's CDNA 3 manual.
CHIPS = {
    "sm_80": Chip("A100", GPUTarget("cuda", 80, 32), 163 * KIB, 108),
    "sm_86": Chip("RTX 3090", GPUTarget("cuda", 86, 32), 99 * KIB, 82),
    "sm_90": Chip("H100", GPUTarget("cuda", 90, 32), 227 * KIB, 132),
    "sm_100": Chip("B200", GPUTarget("cuda", 100, 32), 227 * KIB, 148),
    "sm_120": Chip("RTX 5090", GPUTarget("cuda", 120, 32), 99 * KIB, 170),
    "gfx942": Chip("MI300X", GPUTarget("hip", "gfx942", 64), 64 * KIB, 304),
}


@contextlib.contextmanager
def no_plans():
    """Calls inside choose their kernels anew, and leave none behind."""
    plans.forget()
    yield
    plans.forget()


class StandIn(Gpu):
    def __init__(self, chip):
        super().__init__(0)
        self.chip, self.loaded, self.launched = chip, [], []

    def stream(self):
        return 0

    def resident_programs(self, kernel):
        return self.chip.multiprocessors

    @contextlib.contextmanager
    def installed(self):
        triton_launcher.gpu_of.cache_clear()
        as_the_gpu = mock.patch.object(triton_launcher, "Gpu", lambda index: self)
        with no_plans(), as_the_gpu, mock.patch.object(backend, "_DEVICE_TYPES", ("cpu",)):
            yield self
        triton_launcher.gpu_of.cache_clear()


class Compiler(StandIn):
    """Results are left unwritten."""

    def load(self, function, arguments, options):
        kernel = triton_launcher.compile_for(self.chip.target, function, arguments, options)
        self.loaded.append(kernel)
        if kernel.metadata.shared > self.chip.shared_bytes:
            raise DoesNotFitError(f"it needs {kernel.metadata.shared} of shared memory")
        return kernel

    def launch(self, kernel, programs, arguments):
        self.launched.append(kernel)


class Interpreter(StandIn):
    """Needs TRITON_INTERPRET=1 from before Triton's import."""

    has_ptx = False

    def __init__(self):
        super().__init__(CHIPS["sm_90"]._replace(multiprocessors=6))

    def load(self, function, arguments, options):
        return functools.partial(function.run, warmup=False)

    def launch(self, kernel, programs, arguments):
        with np.errstate(all="ignore"):
            kernel(*map(_as_on_a_gpu, arguments), grid=(programs,))


def _as_on_a_gpu(argument):
    """The interpreter leaves a float as Python's own."""
    if not hasattr(argument, "scale"):
        return argument
    return argument._replace(scale=_tensor(np.array([argument.scale], np.float32), tl.float32))


def _tensor(data, kind):
    return tl.tensor(triton.runtime.interpreter.TensorHandle(data, kind.scalar), kind)


def _typed_as_bool(handle):
    return type(handle)(handle.data, tl.int1) if handle.data.dtype == bool else handle


def _convert_float(data, source, target, rounding):
    """Numpy has no bfloat16 or float8, so their bits are stored as unsigned integers."""
    bits = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
    converted = torch.tensor(data).view(FLOATS[source.name]).to(FLOATS[target.name])
    return converted.view(bits[converted.itemsize]).numpy()


def _byte_of(pairs, byte, static):
    """What the PTX of its namesake does."""
    bits = (pairs >> 8 * byte).to(tl.int8)
    return bits.to(tl.float8e4nv if static.float8 == "e4m3" else tl.float8e5, bitcast=True).to(tl.float16)


@functools.cache
def complete_the_interpreter():
    """It lacks libdevice and PTX, mistypes comparisons, truncates to bfloat16, and patches at every call."""
    interpreter = triton.runtime.interpreter

    def through_torch(function):
        def call(*arguments):
            result = function(*(torch.tensor(x.handle.data) for x in arguments)).numpy()
            is_tile = any(x.type.is_block() for x in arguments)
            return _tensor(
                result, tl.block_type(arguments[0].dtype, list(result.shape)) if is_tile else arguments[0].dtype
            )

        return call

    for name in EXACT_FUNCTIONS:
        setattr(libdevice, name, through_torch(getattr(torch, name)))
    for name, namesake in SPECIAL_FUNCTIONS.items():
        setattr(libdevice, name, through_torch(getattr(torch.special, namesake)))
    libdevice.nearbyint = through_torch(torch.round)
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    builder, binary_op = interpreter.interpreter_builder, interpreter.interpreter_builder.binary_op
    builder.binary_op = lambda *arguments: _typed_as_bool(binary_op(*arguments))
    interpreter._convert_float, float8.byte_of = _convert_float, _byte_of
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
