"""Compiles C++ for this very processor with the host's compiler, and loads it."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import ToolchainError
from . import cache

_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fvisibility-inlines-hidden"),
    *("-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"),  # these let loops vectorise, and keep IEEE's values
)
_NATIVE = ("-march=native", "-mprefer-vector-width=512") if platform.machine() == "x86_64" else ("-mcpu=native",)
_ADVICE = (
    "Install g++ or clang++ (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), or name one in the "
    "environment variable CXX"
)


class Source(NamedTuple):
    """A library's main file, and each file that it may include, by name."""

    name: str
    files: Mapping[str, str]
    fuses: bool = True  # whether a product and a sum may be rounded as one


class Compiler(NamedTuple):
    command: tuple[str, ...]
    macros: str  # all that it predefines, which covers its version and each instruction set that it may use


def compiler() -> Compiler:
    found = _probe(os.environ.get("CXX"))
    if isinstance(found, str):
        raise ToolchainError(found)
    return found


def has_compiler() -> bool:
    return isinstance(_probe(os.environ.get("CXX")), Compiler)


@functools.cache
def _probe(command: str | None) -> Compiler | str:
    """Tries a compiler.

    A failure is remembered too, so that calls on the reference back end do not each start a process.
    """
    try:
        return compiler_for(*shlex.split(command or "c++"), *_NATIVE)
    except (ToolchainError, ValueError) as error:
        return f"there is no working C++ compiler ({error}). {_ADVICE}"


def compiler_for(*command: str) -> Compiler:
    return Compiler(command, _execute(*command, "-dM", "-E", "-x", "c++", os.devnull))


@functools.cache
def may_use_amx(compiler: Compiler) -> bool:
    """Whether there is Intel's matrix unit. Linux keeps it from a process until it has asked."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    is_there = sys.platform == "linux" and "__AMX_BF16__" in compiler.macros
    return is_there and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def library_for(source: Source, compiler: Compiler) -> bytes:
    """Compiles a shared library, or takes it from the disk cache."""
    command = (*compiler.command, *_FLAGS, f"-ffp-contract={'fast' if source.fuses else 'off'}")
    key = (source.name, compiler.macros, *command, *map(repr, sorted(source.files.items())))
    return cache.read_or_build(key, ".so", lambda: _compile(source, command))


def load(source: Source, *functions: str) -> tuple[int, ...]:
    """Returns the addresses of some functions, which stay loaded for good."""
    try:
        library = _loaded(library_for(source, compiler()))
    except OSError as error:
        raise ToolchainError(
            f"{source.name} did not build or load ({error}). TMPDIR must be writable, and allow programs to run"
        ) from error
    return tuple(address_of(library, name) for name in functions)


def address_of(library: ctypes.CDLL, function: str) -> int:
    return ctypes.c_size_t.from_buffer(library[function]).value


@functools.cache
def _loaded(binary: bytes) -> ctypes.CDLL:
    """Loads a private copy: the cache may be unwritable, and its files may change while they are mapped."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(binary)
        return ctypes.CDLL(str(path))


def _compile(source: Source, command: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in source.files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        output = Path(folder, "kernel.so")
        _execute(*command, str(Path(folder, source.name)), "-o", str(output))
        return output.read_bytes()


def _execute(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ToolchainError(f"`{command[0]}` did not start: {error.strerror}") from error
    if done.returncode:
        raise ToolchainError(f"`{command[0]}` failed with status {done.returncode}: {done.stderr.strip()}")
    return done.stdout
