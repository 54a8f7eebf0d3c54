"""Fresh closures keep neither memory nor tensors. PLIANT_CALLS sets the number of calls."""

import gc
import os
import resource
import sys
import weakref
from pathlib import Path

import pytest
import torch
from conftest import ALL_DTYPES, HALF_DTYPES, NEEDS_HOPPER, Backend

import pliant

CALLS = int(os.environ.get("PLIANT_CALLS", 1000))
# Caches in memory keep the last 4096 calls' numbers. A run that is too short to fill them first repeats its numbers.
# The interpreter's own caches take some hundreds of calls to settle.
WARM_UP, PERIOD = (5000, 2**20) if CALLS > 10_000 else (1000, 100)


def step(backend, inputs, number, trains=True):
    """One call, whose mods, numbers and tensors are all new. Gives weak references to the tensors."""
    bias, ids = torch.zeros(20, device=backend.device, requires_grad=True), torch.arange(20, device=backend.device) // 7
    mask = pliant.create_block_mask(lambda b, h, q, k: ids[q] == ids[k], None, None, 20, 20, backend.device)
    score_mod = lambda s, b, h, q, k: s * (1 + number / 2**20) + (bias[k] if q > k else 0)
    out = pliant.flex_attention(*inputs, score_mod, mask, kernel_options=backend.options)
    if trains:
        torch.autograd.grad(out, bias, out.detach())
    return [weakref.ref(x) for x in (bias, ids, out)]


@pytest.mark.parametrize("trains", [False, True])
def test_tensors_are_freed_without_the_garbage_collector(backend, trains):
    inputs = backend.inputs(1, 1, 20)
    for number in range(2):  # a compiler may leave cycles behind
        step(backend, inputs, number, trains)
    gc.disable()
    try:
        assert [reference() for reference in step(backend, inputs, 2, trains)] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "chosen",
    [Backend("CPU", "cpu", ALL_DTYPES), pytest.param(Backend("FLASH", "cuda", HALF_DTYPES), marks=NEEDS_HOPPER)],
    ids=["cpu", "hopper"],
)
def test_memory_does_not_grow(chosen):
    inputs = chosen.inputs(1, 1, 20)

    def usage_after(numbers):
        for number in numbers:
            step(chosen, inputs, number % PERIOD)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return sys.getallocatedblocks(), resident, torch.cuda.memory_allocated()

    before, after = usage_after(range(-WARM_UP, 0)), usage_after(range(CALLS))
    objects, resident, on_the_gpu = (b - a for a, b in zip(before, after, strict=True))
    assert objects < 500 and resident < 2**22 and on_the_gpu <= 0
