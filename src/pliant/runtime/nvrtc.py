"""Compiles CUDA C++ with NVRTC, which PyTorch's CUDA builds bring along. It needs neither a toolkit nor a GPU."""

import contextlib
import functools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from ..errors import ToolchainError
from . import cache

_FLAGS = ("-std=c++17", "-default-device", "--ptxas-options=-v")

_background = ThreadPoolExecutor(3, "pliant-nvrtc")  # it starts threads only when given work
_ahead: dict[tuple[str, ...], Future[bytes]] = {}


class Source(NamedTuple):
    """A kernel's main file, and each file that it may include, by name."""

    name: str
    files: Mapping[str, str]
    architecture: str


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # ptxas's report of registers and spills


@functools.cache
def _library() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # a missing shared library has no stable exception type
        raise ToolchainError(f"NVRTC did not load ({error}); install a CUDA build of PyTorch") from error
    return nvrtc, (major, minor)


def runnable_architecture(major: int, minor: int) -> str:
    """Returns the architecture to compile for.

    A card may be newer than NVRTC. It runs the code of an earlier minor version too.
    """
    known = [x % 10 for x in _library()[0].nvrtcGetSupportedArchs()[1] if x // 10 == major and x % 10 <= minor]
    return f"sm_{major}{max(known, default=minor)}"


def cubin_for(source: Source) -> bytes:
    """Compiles a source, or takes its code from the disk cache."""
    key = _key(source)
    started = _ahead.pop(key, None)
    return _read_or_compile(key, source) if started is None or started.cancel() else started.result()


def compile_ahead(source: Source) -> None:
    """Compiles in another thread, for a later `cubin_for`. NVRTC works without the GIL."""
    key = _key(source)
    with contextlib.suppress(RuntimeError):  # a pool takes no work once the main thread has ended
        _ahead[key] = _background.submit(_read_or_compile, key, source)


def _key(source: Source) -> tuple[str, ...]:
    return source.name, source.architecture, str(_library()[1]), *_FLAGS, *map(repr, sorted(source.files.items()))


def _read_or_compile(key: tuple[str, ...], source: Source) -> bytes:
    return cache.read_or_build(key, ".cubin", lambda: compile_source(source).cubin)


def compile_source(source: Source) -> Compiled:
    nvrtc, version = _library()
    names, texts = ([text.encode() for text in column] for column in (source.files, source.files.values()))
    flags = [f"-arch={source.architecture}", *_FLAGS, *(["--minimal"] if version >= (12, 4) else [])]
    main = f'#include "{source.name}"\n'.encode()
    _, program = nvrtc.nvrtcCreateProgram(main, b"kernel.cu", len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise ToolchainError(f"NVRTC failed on {source.name} with {status.name}:\n{log}")
        return Compiled(_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get_bytes(program, buffer)
    return bytes(buffer)
