"""The CPU kernels on other instruction sets and compilers than this machine's own."""

import ctypes
import gc
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from conftest import ALL_DTYPES, Backend
from oracle import check, check_tangents
from test_weights import REDUCTIONS, check_weights
from variations import drawn, indexed

from pliant.backends.cpu import sources
from pliant.runtime import host, threads
from pliant.sparsity import cpu_builder

CPU = Backend("CPU", "cpu", ALL_DTYPES)
IS_LONG = bool(os.environ.get("PLIANT_LONG"))
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


@pytest.fixture(autouse=True)
def forget_loaded_functions():
    def forget():
        for module in sources, cpu_builder:
            for function in vars(module).values():
                if hasattr(function, "cache_clear") and function.__module__ == module.__name__:
                    function.cache_clear()

    forget()
    yield
    forget()


def check_all_kernels(dtype):
    """The builder, both passes and all three mods, on sizes that leave a remainder everywhere."""
    q, k, v = CPU.inputs(1, 2, 83, 150, width=43, kv_heads=1, dtype=dtype)
    score_mod = lambda s, b, h, i, j, table: 4 * torch.tanh(s / 4) + table[h, (i - j).clamp(-8, 8)]
    mask_mod = lambda b, h, i, j: (i + 60 >= j) & (i != 5)
    extras = {"sinks": CPU.randn(2), "dropout_p": 0.25, "use_lse": True}
    check(CPU, q, k, v[..., :37], score_mod, mask_mod, trained=[CPU.randn(2, 17)], block_size=48, **extras)
    if IS_LONG:
        check_variations(q, k, v[..., :37])


def check_variations(q, k, v):
    """Each is a build of its own."""
    score_mod = lambda s, b, h, i, j: torch.sigmoid(s) * (1 + h) + (i - j) / 64
    mask = indexed(drawn((1, 1, 83, 60), 50, "cpu"), 150, 2, 3, lambda b, h, i, j: i + 60 >= j)
    for options in mask, {"softmax": False}:
        check(CPU, q, k, v, score_mod, dropout_p=0.25, **options)
        check_tangents(CPU, q, k, v, score_mod, dropout_p=0.25, **options)
    for per, reduce in REDUCTIONS.items():
        check_weights(CPU, q, k, per, reduce, score_mod, **mask)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
@pytest.mark.parametrize(
    ("flag", "macro", "dtype"),
    [
        ("-mno-amx-bf16", "__AMX_BF16__", torch.bfloat16),
        ("-mno-avx512f", "__AVX512F__", torch.float32),
        ("-mno-avx", "__AVX__", torch.float32),
    ],
    ids=["avx512_bf16", "avx2", "sse"],
)
def test_narrower_x86(monkeypatch, flag, macro, dtype):
    if macro not in host.compiler().macros:
        pytest.skip(f"this processor has no {macro} to do without")
    monkeypatch.setenv("CXX", f"c++ {flag}")
    assert macro not in host.compiler().macros
    check_all_kernels(dtype)


@needs("clang++")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    check_all_kernels(torch.bfloat16)


@needs("objdump")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
@pytest.mark.parametrize(("name", "is_indexed"), [("forward.cpp", False), ("tangents.cpp", True)])
def test_the_widest_x86_kernels_compile(monkeypatch, tmp_path, name, is_indexed):
    monkeypatch.setattr(host, "may_use_amx", lambda compiler: True)
    source = sources.pass_source(name, torch.bfloat16, is_indexed)
    (tmp_path / "kernel.so").write_bytes(host.library_for(source, host.compiler_for("c++", "-march=sapphirerapids")))
    listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.so"], text=True)
    assert "tdpbf16ps %tmm" in listing and "vdpbf16ps %zmm" in listing


class Emulator:
    """Stands in for `host.load` and `threads.run`. A job travels as an image of all the memory that it points into."""

    BASE, HANDLES = 2**40, 2**62

    def __init__(self, folder, compiler):
        self.folder, self.compiler, self.functions, self.ran = folder, compiler, {}, set()
        worker = Path(__file__).with_name("emulated_worker.cpp")
        subprocess.run([CROSS_COMPILER, worker, "-o", folder / "worker"], check=True)

    def load(self, source, *names):
        library = self.folder / f"{len(self.functions)}.so"
        library.write_bytes(host.library_for(source, self.compiler))
        handles = tuple(self.HANDLES + len(self.functions) + n for n in range(len(names)))
        self.functions |= {handle: (library, name) for handle, name in zip(handles, names, strict=True)}
        return handles

    def run(self, worker, tasks, arguments, team):
        words = [worker, 0, tasks, *memoryview(arguments).cast("q")]
        links = [
            str(x) for n, word in enumerate(words) if word in self.functions for x in (8 * n, *self.functions[word])
        ]
        image, places = self.relocate(words)
        path = self.folder / "image"
        path.write_bytes(image)
        subprocess.run([*EMULATOR, self.folder / "worker", path, str(self.BASE), *links], check=True)
        image = path.read_bytes()
        for (start, size), place in places.items():
            ctypes.memmove(start, image[place : place + size], size)
        self.ran.update(links[2::3])

    def relocate(self, words):
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu)
        storages = (x.untyped_storage() for x in tensors if not torch._C._functorch.is_functorch_wrapped_tensor(x))
        image, places = bytearray(8 * len(words)), {}
        for start, size in {(storage.data_ptr(), storage.nbytes()) for storage in storages}:
            for n in (n for n, word in enumerate(words) if start <= word < start + size):
                if (start, size) not in places:
                    places[start, size] = len(image)
                    image += ctypes.string_at(start, size) + bytes(-size % 8)
                words[n] += self.BASE + places[start, size] - start
        struct.pack_into(f"{len(words)}q", image, 0, *words)
        return image, places


@needs(CROSS_COMPILER, EMULATOR[0])
@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [("armv8-a", torch.float32, "fmla"), ("armv8.6-a+bf16", torch.bfloat16, "bfdot")],
    ids=["neon", "neon_bf16"],
)
def test_arm_under_emulation(monkeypatch, tmp_path, architecture, dtype, instruction):
    emulator = Emulator(tmp_path, host.compiler_for(CROSS_COMPILER, f"-march={architecture}"))
    monkeypatch.setattr(host, "compiler", lambda: emulator.compiler)
    monkeypatch.setattr(host, "load", emulator.load)
    monkeypatch.setattr(threads, "run", emulator.run)
    check_all_kernels(dtype)
    assert emulator.ran >= {"build", "attend", "differentiate", "mask", "score", "derivative"}
    library = next(library for library, name in emulator.functions.values() if name == "attend")
    assert f"{instruction}\tv" in subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", library], text=True)
