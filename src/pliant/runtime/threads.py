"""Runs a native worker on PyTorch's own OpenMP threads, with the GIL released.

Those threads spin for milliseconds after each PyTorch operation, so a second pool would fight them for the cores.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..errors import ToolchainError

QUEUE_HEADER = Path(__file__).with_name("queue.hpp")

_QUEUE = struct.Struct("2q")
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_leader: ThreadPoolExecutor | None = None


def run(worker: int, tasks: int, arguments: bytes, threads: int) -> None:
    """Calls the function at the address `worker` on each thread, with a `Queue` of tasks followed by `arguments`."""
    job = ctypes.create_string_buffer(_QUEUE.pack(0, tasks) + arguments)
    if min(threads, tasks) <= 1:
        _Worker(worker)(job)
    elif _leader is None:
        _parallel()(worker, job, threads, 0)  # always the whole team: OpenMP ends the threads that a region leaves out
    else:
        _leader.submit(_parallel(), worker, job, threads, 0).result()
    if _QUEUE.unpack_from(job)[0] < tasks:
        raise MemoryError("no thread could allocate its working memory")


@functools.cache
def _parallel() -> Callable[..., None]:
    """Returns what `#pragma omp parallel` compiles to. The GNU, LLVM and Intel runtimes all export it."""
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    try:
        return prototype(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    except AttributeError as error:
        raise ToolchainError("this PyTorch was built without OpenMP, whose threads pliant borrows") from error


def _lead_from_a_new_thread() -> None:
    """Gives a forked process a new OpenMP team.

    A team belongs to the thread that started it, and the forking thread would wait for its lost team for ever.
    """
    global _leader
    _leader = ThreadPoolExecutor(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lead_from_a_new_thread)
