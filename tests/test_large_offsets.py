"""Offsets past 2^31. On a CPU the memory between the rows is never touched, and so never allocated."""

import pytest
import torch
from conftest import HAS_HOPPER, NEEDS_GPU
from oracle import assert_accurate, check, dense_attention, outputs_and_gradients

import pliant


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    torch.cuda.empty_cache()


def spread(tensors, dimension):
    """Equal tensors, side by side in one storage, whose last index along a dimension lies past 2^31 elements."""
    joined = torch.stack(tensors, -2).movedim(dimension, 0)
    step = 2**31 // (len(joined) - 1) // 64 * 64 + 64
    storage = joined.new_empty(len(joined) - 1, step + joined[0].numel()).flatten()
    wide = storage.as_strided(joined.shape, (step, *joined[0].contiguous().stride()))
    return wide.copy_(joined).movedim(0, dimension).unbind(-2)


@pytest.mark.parametrize("dimension", range(3), ids=["batch", "heads", "rows"])
def test_inputs(backend, dimension):
    dtype = next(x for x in backend.dtypes if x.itemsize == 2)
    q, k, v = spread(backend.inputs(3, 3, 130, dtype=dtype), dimension)
    check(backend, q, k, v, mask_mod=lambda b, h, q, k: q >= k)
    check(backend, q[:, :, -9:], k, v)


def test_captures(backend):
    table, rules = (spread([x], 0)[0] for x in (backend.randn(130, 130).half(), backend.randn(130, 130) > 0))
    score_mod = lambda s, b, h, q, k, t: s + t[q, k]
    q, k, v = backend.inputs(1, 2, 130, dtype=next(x for x in backend.dtypes if x.itemsize == 2))
    check(backend, q, k, v, score_mod, lambda b, h, q, k: rules[q, k], trained=[table])


@pytest.mark.parametrize("shape", [pytest.param((4200, 8, 512, 128), marks=NEEDS_GPU)])
def test_outputs_and_gradients(shape):
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB")
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16).div_(4)
    last = x[-2:]
    exact, plain = (outputs_and_gradients(dense_attention, [y] * 3, [(last, None)])[0] for y in (last.double(), last))
    for name in ["FLASH"] * HAS_HOPPER + ["TRITON"]:
        attend = lambda *inputs, name=name: pliant.flex_attention(
            *inputs, return_lse=True, kernel_options={"BACKEND": name}
        )
        got = [y[-2:].clone() for y in outputs_and_gradients(attend, [x] * 3, [(x, None)])[0]]
        for row in zip(("out", "lse", "dq", "dk", "dv"), got, exact, plain, strict=True):
            assert_accurate(*row, x.dtype)
