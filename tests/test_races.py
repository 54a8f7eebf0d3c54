"""Repeated and concurrent calls give the same bits."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_attention import deterministic

import pliant


def training_step(backend, length):
    """A function that gives the output, lse, a decoded token, dK, dV, dQ and a table's gradient."""
    heads = 2 if backend.device == "cpu" else 24
    q, k, v = (x.requires_grad_() for x in backend.inputs(1, heads, length, kv_heads=heads // 2))
    table, grad_out = backend.randn(heads, 32, dtype=torch.float32).requires_grad_(), backend.randn(*q.shape)
    ids = torch.arange(length, device=q.device) * 3 // length
    mask = pliant.create_block_mask(
        lambda b, h, i, j: (i >= j) & (ids[i] == ids[j]), None, None, length, length, q.device
    )
    score_mod = lambda s, b, h, i, j: s + table[h, (i - j).clamp(0, 31)]

    def step():
        out, lse = pliant.flex_attention(q, k, v, score_mod, mask, None, True, True, backend.options)
        token = pliant.flex_attention(q[:, :, -1:], k, v, enable_gqa=True, kernel_options=backend.options)
        return out, lse, token, *torch.autograd.grad(out, [k, v, q, table], grad_out)

    return step


def differences(step, expected, repeats):
    """Counted on the device, so that launches follow one another closely."""
    return sum((a != b).any() for _ in range(repeats) for a, b in zip(step(), expected, strict=False))


@pytest.mark.parametrize("is_asked", [False, True], ids=["by default", "deterministic"])
def test_a_thousand_repeats(backend, three_threads, is_asked):
    if backend.name == "REFERENCE" or (backend.device == "cpu" and is_asked):
        pytest.skip("it would test PyTorch's operations, or the same code again")
    step = training_step(backend, 100 if backend.device == "cpu" else 1500)
    with deterministic(is_asked):
        expected = step() if is_asked or backend.device == "cpu" else step()[:5]  # the others are summed by atomics
        assert differences(step, expected, 1000) == 0


def test_two_threads_on_two_streams(backend):
    """They run each other's steps too, so each mask is used on both streams at once."""
    on_gpu = backend.device == "cuda"
    steps = [training_step(backend, length * (6 if on_gpu else 1)) for length in (150, 210)]
    together = threading.Barrier(2)

    def work(order):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            together.wait()
            launched = [step() for step in steps[::order] * 10]
            return [[x.cpu() for x in results] for results in launched]

    with deterministic(), ThreadPoolExecutor(2) as pool:
        if on_gpu:
            torch.cuda.synchronize()
        forwards, backwards = pool.map(work, (1, -1))
        expected = [[x.cpu() for x in step()] for step in steps]
    torch.testing.assert_close((forwards, backwards), (expected * 10, expected[::-1] * 10), rtol=0, atol=0)
