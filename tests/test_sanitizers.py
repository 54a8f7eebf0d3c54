"""The kernels under AddressSanitizer and compute-sanitizer, on the calls of sanitized_calls.py."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import NEEDS_GPU, NEEDS_HOPPER

import pliant

SCENARIOS = ["plain", "masked", "hostile"]
COMPUTE_SANITIZER = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
IS_LONG = bool(os.environ.get("PLIANT_LONG"))
LONG = pytest.mark.skipif(not IS_LONG, reason="compiles for long; set PLIANT_LONG=1")


def run_calls(arguments, under=(), **environment):
    """All that the process printed."""
    command = *under, sys.executable, Path(__file__).with_name("sanitized_calls.py"), *arguments
    environment = os.environ | environment | {"PYTHONPATH": str(Path(pliant.__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", timeout=900)
    return done.stdout + done.stderr


def library_of_gcc(name):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path = subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
    return path if os.path.isabs(path) else pytest.skip(f"g++ has no {name}")


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=LONG) for x in ("bfloat16", "float16", "float64"))]
)
def test_the_cpu_kernels_stay_within_their_memory(dtype):
    """The first report ends the process, and it must be the planted one."""
    printed = run_calls(
        ["CPU", "cpu", dtype, *SCENARIOS, "overrun"],
        CXX="g++ -fsanitize=address",
        LD_PRELOAD=" ".join(map(library_of_gcc, ("libasan.so", "libstdc++.so"))),
        ASAN_OPTIONS="detect_leaks=0:symbolize=0:protect_shadow_gap=0",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="3",
        OMP_WAIT_POLICY="passive",
    )
    assert "finished hostile" in printed, printed
    assert "heap-buffer-overflow" in printed and "finished overrun" not in printed, printed


def compute_sanitizer(tool, arguments):
    """PyTorch's kernels have mangled names, and pliant's do not. With no caching, each tensor is an allocation."""
    under = COMPUTE_SANITIZER, "--tool", tool, "--kernel-name-exclude", "kns=_Z", "--print-limit", "5"
    if tool == "memcheck":
        under += "--padding", "4096", "--report-api-errors", "no"
    return run_calls(arguments, under, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


@pytest.mark.skipif(not COMPUTE_SANITIZER, reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("scenario", [*SCENARIOS, "staged", "overrun"])
@pytest.mark.parametrize("name", [pytest.param("FLASH", marks=NEEDS_HOPPER), pytest.param("TRITON", marks=NEEDS_GPU)])
def test_the_gpu_kernels_stay_within_their_memory_and_meet_at_their_barriers(name, scenario):
    if (name, scenario) in (("TRITON", "hostile"), ("TRITON", "staged")) and not IS_LONG:
        pytest.skip("takes two minutes; set PLIANT_LONG=1")
    arguments, is_planted = [name, "cuda", "bfloat16", scenario], scenario == "overrun"
    if not is_planted:  # compiling is much slower under the tool
        assert "finished" in (printed := run_calls(arguments)), printed
    tools = ["memcheck"] if is_planted else ["memcheck", "synccheck"]
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda tool: compute_sanitizer(tool, arguments), tools))
    for printed in reports:
        if "Device not supported" in printed:
            pytest.skip("compute-sanitizer refuses this device")
        if is_planted:
            assert "Invalid __global__ read" in printed, printed
        else:
            assert "finished" in printed and "ERROR SUMMARY: 0 errors" in printed, printed
