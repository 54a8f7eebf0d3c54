"""Extreme numbers, on every back end. The only mod adds a table, so that a GPU compiles little."""

import math

import pytest
import torch
from conftest import HALF_DTYPES, IS_INTERPRETED, Backend
from oracle import assert_accurate, check, dense_attention, outputs_and_gradients

import pliant

biased = lambda s, b, h, q, k, table: s + table[q, k]
ROWS = pytest.mark.parametrize("q_len", [5, 131], ids=["decoding", "prefill"])
KEYS = 300


def dtypes(backend):
    """For a GPU, each is a compile, and float32 shares its range with bfloat16."""
    return backend.dtypes if backend.device == "cpu" else backend.dtypes[:2]


def attend(backend, q, k, v, table=None):
    score_mod = None if table is None else lambda *at: biased(*at, table)
    return pliant.flex_attention(q, k, v, score_mod, None, None, True, True, backend.options)


def within_the_spacing_of(score):
    """Plain PyTorch is no yardstick: it rounds such scores to 16 bits. What is left is their spacing in float32."""

    def judge(name, got, exact, plain, dtype):
        spacing = torch.finfo(torch.promote_types(dtype, torch.float32)).eps * score
        allowed = (2 * torch.finfo(dtype).eps + 4 * spacing) * exact.nan_to_num(neginf=0).abs().max().item()
        torch.testing.assert_close(got.double(), exact, rtol=0, atol=allowed, msg=lambda text: f"{name}: {text}")

    return judge


@ROWS
def test_modified_scores_of_ten_thousand_and_minus_infinity(backend, q_len):
    levels = torch.tensor([-math.inf, -1e4, 0, 1e4], device=backend.device)
    highest = torch.arange(q_len)[:, None] % 4  # so some rows see nothing, and some see only -1e4
    table = levels[torch.randint(4, (q_len, KEYS)).minimum(highest)]
    table[1::3, :200] = -math.inf
    for dtype in dtypes(backend):
        inputs = backend.inputs(1, 2, q_len, KEYS, dtype=dtype)
        check(
            backend,
            *inputs,
            biased,
            trained=[table.to(torch.promote_types(dtype, table.dtype))],
            judge=within_the_spacing_of(1e4),
        )


@ROWS
def test_products_of_ten_thousand(backend, q_len):
    for dtype in dtypes(backend):
        q, k, v = (x / 2 for x in backend.inputs(1, 2, q_len, KEYS, dtype=dtype))
        q[:, :, 0::2, -1], q[:, :, 1::2, -1], k[..., -1] = 2e4, -2e4, 2
        check(backend, q, k, v, scale=0.25, judge=within_the_spacing_of(1e4))


@ROWS
@pytest.mark.parametrize("floor", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_padding_that_is_masked_by_a_large_number_spoils_no_other_row(backend, q_len, floor):
    """Such a row is the mean of the values. Its lse is too coarse to give its weights back: it has no gradient."""
    q, k, v = backend.inputs(1, 2, q_len, KEYS)
    table = backend.randn(q_len, KEYS, dtype=torch.float32)
    table[3:] += floor * (1 + torch.rand(q_len - 3, 1, device=table.device) * (floor > -1e38))
    table[:3, 250:] += floor
    grad_out = backend.randn(*q.shape)
    dense = lambda q, k, v, table: dense_attention(q, k, v, lambda *at: biased(*at, table))
    tensors, is_real = [q, k, v, table], torch.arange(q_len, device=q.device)[:, None] < 3
    (got,) = outputs_and_gradients(lambda *x: attend(backend, *x), tensors, [(grad_out, None)])
    (exact,) = outputs_and_gradients(dense, [x.double() for x in tensors], [(grad_out * is_real, None)])
    mean = v.double().mean(2, keepdim=True)  # float64 would keep what is left of the products beside -1e9
    within_the_spacing_of(100)("out", got[0], torch.where(is_real, exact[0], mean), None, q.dtype)
    torch.testing.assert_close(got[1][:, :, 3:], table[3:, 0].expand(1, 2, -1).to(got[1].dtype), rtol=1e-6, atol=0)
    for name, ours, theirs in zip(("dq", "dk", "dv", "table"), got[2:], exact[2:], strict=True):
        within_the_spacing_of(100)(name, ours, theirs, None, q.dtype)


@ROWS
@pytest.mark.parametrize("floor", [-1e9, -1e30])
def test_padding_under_a_factor(backend, q_len, floor):
    """Whole tiles of it come before the other keys, or after them."""
    pad = torch.zeros(2, 640, device=backend.device)
    pad[0, :300] = pad[1, 340:] = floor
    for dtype in dtypes(backend):
        inputs = backend.inputs(2, 2, q_len, 640, dtype=dtype)
        check(backend, *inputs, lambda s, b, h, q, k: (s + pad[b, k]) * 2, judge=within_the_spacing_of(100))


@ROWS
@pytest.mark.parametrize("scale", [1e4, 1e9, 1e30])
def test_huge_products_pick_one_value(backend, q_len, scale):
    for dtype in dtypes(backend):
        q, k, v = backend.inputs(1, 2, q_len, 640, dtype=dtype)
        exact, lse, _ = dense_attention(q.double(), k.double(), v.double(), scale=scale)
        got = pliant.flex_attention(q, k, v, scale=scale, return_lse=True, kernel_options=backend.options)
        within_the_spacing_of(100)("out", got[0], exact, None, dtype)
        torch.testing.assert_close(got[1].double(), lse, rtol=1e-5, atol=0)


def test_the_gradient_of_huge_products(backend):
    """A CPU gives each value the gradients of the queries that pick it. A GPU gives such rows no gradient at all."""
    q, k, v = backend.inputs(1, 2, 70, width=128)
    seeds, inputs = [(backend.randn(*q.shape), None)], [q * 2**13, k * 2**13, v]
    (got,) = outputs_and_gradients(lambda *x: attend(backend, *x), inputs, seeds)
    (exact,) = outputs_and_gradients(dense_attention, [x.double() for x in inputs], seeds)
    if backend.name in ("CPU", "REFERENCE"):
        within_the_spacing_of(100)("dv", got[4], exact[4], None, q.dtype)
    else:
        assert got[4].abs().max() < 1e-6


def peaked(backend, dtype, length, margin, place):
    """Inputs in which each query gives the key at `place(position)` a score about `margin` above the others."""
    q, k, v = backend.inputs(1, 2, length, dtype=torch.float32)
    k = 8 * k / k.norm(dim=-1, keepdim=True)
    chosen = k[:, :, place(torch.arange(length, device=q.device))]
    return [x.to(dtype) for x in (q / 4 + margin / 8 * chosen, k, v)]


@pytest.mark.parametrize(
    ("margin", "place", "is_causal"),
    [
        (20, lambda i: 0 * i + len(i) // 2, False),
        (12, lambda i: 0 * i, True),
        (30, lambda i: 0 * i, True),
        (24, lambda i: (i - 1).clamp(min=0), True),
        (24, lambda i: i * 7 % len(i), False),
        (60, lambda i: i // 2, True),
    ],
    ids=["middle", "first", "first alone", "previous", "scattered", "far above"],
)
def test_a_peak_anywhere_in_the_row(backend, margin, place, is_causal):
    """Gradients are held to SDPA's error where that is larger: a fused pass starts from the rounded output."""
    length, mask_mod = 4096 if backend.device == "cuda" else 300, pliant.masks.causal if is_causal else None
    mask = mask_mod and pliant.create_block_mask(mask_mod, None, None, length, length, backend.device)
    ours = lambda *x: pliant.flex_attention(*x, None, mask, return_lse=True, kernel_options=backend.options)
    dense = lambda *x: dense_attention(*x, None, mask_mod)
    sdpa = lambda *x: (torch.nn.functional.scaled_dot_product_attention(*x, is_causal=is_causal), x[0])
    for dtype in [x for x in HALF_DTYPES if x in backend.dtypes]:
        inputs, seeds = (
            peaked(backend, dtype, length, margin, place),
            [(backend.randn(1, 2, length, 64, dtype=dtype), None)],
        )
        (exact,) = outputs_and_gradients(dense, [x.double() for x in inputs], seeds)
        got, plain, fused = (outputs_and_gradients(way, inputs, seeds)[0] for way in (ours, dense, sdpa))
        for i, name in enumerate(("out", "lse", "dq", "dk", "dv")):
            yardstick = max(
                [plain[i], fused[i]] if i > 1 else [plain[i]], key=lambda x, i=i: (x - exact[i]).abs().max()
            )
            assert_accurate(name, got[i], exact[i], yardstick, dtype)


@ROWS
@pytest.mark.parametrize("step", [2**-7, 2**-4, 1], ids=["creeping", "climbing", "leaping"])
def test_a_maximum_that_keeps_rising(backend, q_len, step):
    """Beside rows whose maximum stays, since a kernel may rescale its rows together."""
    slopes = torch.tensor([1, 0, -1, 0.5, 1], device=backend.device).repeat(q_len)[:q_len, None] * step
    table = slopes * torch.arange(1100, device=backend.device)
    for dtype in dtypes(backend):
        inputs = backend.inputs(1, 1, q_len, 1100, dtype=dtype)
        check(
            backend,
            *inputs,
            biased,
            trained=[table.to(torch.promote_types(dtype, table.dtype))],
            judge=within_the_spacing_of(1100 * step + 100),
        )


@ROWS
def test_huge_values(backend, q_len):
    """Most share a sign, and the maximum rises, so a sum that is normalised late grows far beyond them."""
    table = torch.arange(KEYS, device=backend.device) / 16 + backend.randn(q_len, KEYS, dtype=torch.float32)
    for dtype in dtypes(backend):
        q, k, v = backend.inputs(1, 2, q_len, KEYS, dtype=dtype)
        if dtype == torch.float16:  # up to its largest number, where the true gradients overflow
            v = (v.abs() * 2**15).clamp(max=65504)
            exact, plain = (
                dense_attention(*x, lambda *at: biased(*at, table))[0]
                for x in ([q.double(), k.double(), v.double()], [q, k, v])
            )
            assert_accurate("out", attend(backend, q, k, v, table)[0], exact, plain, dtype)
        else:
            check(
                backend, q, k, (v + 0.5) * 2.0**100, biased, trained=[table.to(torch.promote_types(dtype, table.dtype))]
            )


@ROWS
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("place", ["query", "key", "value", "grad_out"])
def test_a_nan_stays_in_its_row_or_its_head(backend, q_len, place, poison):
    """It lies just past the ragged end of the head before, where a tile that overran would meet it."""
    tensors = dict(zip(("query", "key", "value"), backend.inputs(2, 4, q_len, 139, kv_heads=2), strict=True))
    tensors["grad_out"] = backend.randn(2, 4, q_len, 64)

    def results():
        *inputs, grad_out = tensors.values()
        return outputs_and_gradients(lambda *x: attend(backend, *x), inputs, [(grad_out, None)])[0]

    clean = results()
    tensors[place][1, 0, 0] = poison
    spoiled = results()
    assert not all(x.isfinite().all() for x in spoiled)
    for name, before, after in zip(("out", "lse", "dq", "dk", "dv"), clean, spoiled, strict=True):
        may_change = (1, 0) if name in ("dk", "dv") else (1, slice(2)) if place in ("key", "value") else (1, 0, 0)
        after[may_change] = before[may_change]
        within_the_spacing_of(10)(name, after, before.double(), None, before.dtype)  # rows may be rescaled together


@pytest.mark.parametrize(("q_len", "kv_len"), [(3, 100_003), (65, 100_003), (100_003, 20)])
def test_a_hundred_thousand_terms_in_one_sum(backend, q_len, kv_len):
    if IS_INTERPRETED:
        pytest.skip("too slow to interpret")
    q, k, v = backend.inputs(1, 1, q_len, kv_len, 16 if backend.device == "cpu" else 64)
    check(backend, q, k, v, use_lse=True)
    v += 3  # so that the roundings in a sum add up
    exact, plain = dense_attention(q.double(), k.double(), v.double())[0], dense_attention(q, k, v)[0]
    assert_accurate("out", attend(backend, q, k, v)[0], exact, plain, q.dtype)


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="the backward pass works from the rounded output")
@pytest.mark.parametrize(("kv_len", "offset", "dropout_p"), [(4096, 3, 0.0), (1, 0, 0.1)], ids=["offset", "lone key"])
def test_where_the_outputs_rounding_is_the_largest_error(kv_len, offset, dropout_p):
    """The two known misses of the accuracy rule, which docs/limits.md states."""
    cpu = Backend("CPU", "cpu", HALF_DTYPES)
    q, k, v = cpu.inputs(1, 2, 128, kv_len)
    check(cpu, q, k, v + offset, dropout_p=dropout_p)
