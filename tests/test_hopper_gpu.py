"""What is particular to the hopper back end, on a Hopper card. test_attention.py holds the rest."""

import pytest
import torch
from conftest import HALF_DTYPES, NEEDS_HOPPER, Backend
from oracle import check

import pliant
from pliant.backends.hopper import mask_bits
from pliant.runtime import cuda

pytestmark = NEEDS_HOPPER
hopper = Backend("FLASH", "cuda", HALF_DTYPES)
causal = lambda b, h, q, k: q >= k


def training_step(inputs, table, ids):
    mask = pliant.create_block_mask(lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]), None, None, len(ids), len(ids))
    score_mod = lambda s, b, h, q, k: s + table[h, (q - k).clamp(0, 31)]
    out = pliant.flex_attention(*inputs, score_mod, mask, kernel_options=hopper.options)
    return out.detach(), *torch.autograd.grad(out, [*inputs, table], out.detach())


def step_arguments():
    inputs = [x.requires_grad_() for x in hopper.inputs(2, 4, 1000)]
    return inputs, torch.randn(4, 32, device="cuda", requires_grad=True), torch.arange(1000, device="cuda") // 300


def assert_same_step(got, expected):
    """Only sums by atomics may differ, in their last bits."""
    for a, b in zip(got, expected, strict=True):
        assert (a.float() - b.float()).norm() < 1e-3 * b.float().norm()


@pytest.mark.parametrize(
    ("qk_width", "v_width"),
    [
        *((n, n) for n in (8, 32, 40, 72, 96, 120, 136, 160, 192, 256)),
        (64, 128),
        (128, 32),
        (192, 128),
        (144, 96),
        (64, 256),
        (256, 64),
    ],
)
def test_head_sizes(qk_width, v_width):
    q, k, _ = hopper.inputs(2, 4, 500, width=qk_width, kv_heads=2)
    check(hopper, q, k, hopper.randn(2, 2, 500, v_width), mask_mod=causal)


@pytest.mark.parametrize("width", [64, 128, 256])
def test_many_items_a_block_with_shared_mask_bits(width):
    rules = torch.rand(4, 1100, 700, device="cuda") < 0.5
    inputs = hopper.inputs(4, 48, 1100, 700, width, kv_heads=24)
    check(hopper, *inputs, mask_mod=lambda b, h, q, k: (rules[b, q, k] | (k < 128)) & (k < q) & (q // 300 != 2))


@pytest.mark.parametrize("is_repeatable", [False, True])
@pytest.mark.parametrize("memory", [0.05, 1], ids=["too few", "enough"])
def test_mask_bits_are_numbered_through_the_outer_tiles_as_far_as_there_is_room(monkeypatch, memory, is_repeatable):
    monkeypatch.setattr(mask_bits, "_budget", lambda *_: mask_bits._Budget(0, memory))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: is_repeatable)
    ids = (torch.rand(2, 4500, device="cuda") < 0.001).cumsum(1)
    inputs = hopper.inputs(2, 3, 700, 4500, kv_heads=1)
    check(hopper, *inputs, mask_mod=lambda b, h, q, k: ids[b, 6 * q] == ids[b, k])


@pytest.mark.parametrize("outer_tiles", [3, 5, 10])
def test_every_outer_tile_of_every_swizzle_is_taken(monkeypatch, outer_tiles):
    monkeypatch.setattr(cuda, "card", lambda index: cuda.Card((9, 0), 5, 2**21))
    check(hopper, *hopper.inputs(3, 7, 128 * outer_tiles - 9, width=128), mask_mod=causal)


@pytest.mark.parametrize(
    ("width", "dtype", "is_repeatable"),
    [(128, torch.float32, False), (128, torch.bfloat16, True), (64, torch.float16, False), (64, torch.float32, True)],
    ids=str,
)
def test_a_matrix_is_staged_whatever_its_alignment(monkeypatch, width, dtype, is_repeatable):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: is_repeatable)
    score_mod = lambda s, b, h, q, k, matrix: s + matrix[h, q, k]
    for q_len, kv_len, pitch, first in (256, 384, 384, 0), (300, 333, 336, 0), (300, 333, 335, 0), (130, 128, 136, 3):
        matrix = torch.randn(3, q_len, pitch, device="cuda").to(dtype)[..., first : first + kv_len]
        inputs = hopper.inputs(2, 3, q_len, kv_len, width)
        check(hopper, *inputs, score_mod, lambda b, h, q, k: (q + 100 >= k) & (q // 128 != 1), trained=[matrix])


def test_buckets_of_many_diagonals():
    buckets = (torch.arange(-900, 900, device="cuda").abs().log1p() * 3).long()
    score_mod = lambda s, b, h, q, k, table: s + table[buckets[q - k + 900], h]
    for width in 64, 128:
        check(hopper, *hopper.inputs(2, 2, 900, width=width), score_mod, trained=[torch.randn(21, 2, device="cuda")])


def test_wide_heads_train_captures():
    trained = [torch.randn(shape, device="cuda") for shape in ((2, 599), (300,), (300,))]
    score_mod = lambda s, b, h, q, k, t, u, v: s * torch.sigmoid(u[q]) + t[h, q - k + 299] + v[k]
    check(hopper, *hopper.inputs(width=256), score_mod, causal, trained=trained)


def test_long_rows_span_words_of_the_tile_lists():
    inputs = hopper.inputs(1, 1, 9000, width=128)
    check(hopper, *inputs, mask_mod=lambda b, h, q, k: ((q - k).abs() < 200) | (k < 10) | (q < 5))


def test_a_training_step_never_synchronises():
    arguments = step_arguments()
    expected = training_step(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = training_step(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_step(got, expected)


def test_it_runs_on_the_current_stream():
    inputs, table, ids = step_arguments()
    expected = training_step(inputs, table, ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the copies before they are made
        got = training_step([x.detach().clone().requires_grad_() for x in inputs], table, ids.clone())
    torch.cuda.synchronize()
    assert_same_step(got, expected)


def test_a_whole_step_replays_in_a_cuda_graph():
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs, table, ids = step_arguments()
        training_step(inputs, table, ids)
    with torch.cuda.graph(graph, stream=stream):
        got = training_step(inputs, table, ids)
    with torch.cuda.stream(stream):
        ids.copy_(torch.arange(1000) // 170)
        for _ in range(2):
            graph.replay()
        assert_same_step(got, training_step(inputs, table, ids))


def test_the_usual_layout_is_not_copied():
    fused = hopper.randn(2, 4096, 3, 8, 128)
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = pliant.flex_attention(q, k, v, kernel_options=hopper.options)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * out.nbytes
