"""Every back end against the dense float64 oracle."""

import math
import threading

import pytest
import torch
from oracle import assert_accurate, check, dense_attention
from torch.fx.experimental.proxy_tensor import make_fx

import pliant

causal = lambda b, h, q, k: q >= k


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("mask_mod", [None, causal], ids=["dense", "causal"])
def test_dtypes(backend, mask_mod, width):
    for dtype in backend.dtypes:
        check(backend, *backend.inputs(q_len=384, width=width, dtype=dtype), mask_mod=mask_mod)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (2, 2), (1, 517), (129, 63), (257, 700), (1000, 130)])
def test_lengths(backend, q_len, kv_len, width):
    inputs = backend.inputs(2, 32 if q_len < 3 else 2, q_len, kv_len, width)
    check(backend, *inputs)
    check(backend, *inputs, mask_mod=lambda b, h, q, k: q + (kv_len - q_len) >= k)


def masks(device):
    ids = torch.repeat_interleave(torch.arange(5), torch.tensor([70, 1, 250, 129, 150])).to(device)
    valid, rules = torch.tensor([600, 141], device=device), torch.rand(600, 2, 600, device=device) < 0.5
    return {
        "window": lambda b, h, q, k: (q >= k) & (q - k < 100),
        "prefix": lambda b, h, q, k: (q >= k) | (k < 150),
        "documents": lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]),
        "padding": lambda b, h, q, k: (k < valid[b]) & (q < valid[b]),
        "by_head": lambda b, h, q, k: (q - k).abs() <= 40 + 200 * h,
        "neighbourhood": lambda b, h, q, k: ((q // 24 - k // 24).abs() <= 3) & ((q % 24 - k % 24).abs() <= 3),
        "gathered": lambda b, h, q, k: rules[q, b, k],
        "empty_rows": lambda b, h, q, k: (q > 300) & (q % 3 != 0) & (k >= 256),
        "nothing": lambda b, h, q, k: q + k < 0,
    }


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", masks("cpu"))
def test_masks(backend, name, width):
    check(backend, *backend.inputs(q_len=600, width=width), mask_mod=masks(backend.device)[name])


@pytest.mark.parametrize("block_size", [1, 16, 64, 100, 256, (32, 200), (384, 7), 2**30], ids=str)
def test_block_sizes(backend, block_size):
    for width in 64, 128:
        inputs = backend.inputs(batch=1, q_len=600, width=width)
        check(backend, *inputs, mask_mod=masks(backend.device)["documents"], block_size=block_size)


SCORES = {
    "softcap": lambda s, b, h, q, k: 3 * torch.tanh(s / 3),
    "alibi": lambda s, b, h, q, k: s + torch.exp2(-4.0 - h) * (k - q),
    "hides": lambda s, b, h, q, k: torch.where((q + k) % 3 == 0, -math.inf, s),
    "large_negative": lambda s, b, h, q, k: torch.where(k > 200, s, -1e9 * (k % 2)),
    "negated": lambda s, b, h, q, k: -2 * s,
    "ignores_score": lambda s, b, h, q, k: torch.zeros_like(s) + (q - k) * 0.015625,
    "undefined_where_hidden": lambda s, b, h, q, k: s - torch.log((q - k + 1).to(s.dtype)),
    "curved": lambda s, b, h, q, k: torch.nn.functional.silu(s) + torch.sin(s * (b + 1)),
}


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", SCORES)
def test_score_mods(backend, name, width):
    check(backend, *backend.inputs(width=width), SCORES[name], causal)


TRAINED = {
    "scalar": ([()], lambda s, b, h, q, k, t: s * (1 + t * t)),
    "per_head": ([(2,)], lambda s, b, h, q, k, t: s + t[h] * (k - q) / 64),
    "per_query": ([(2, 300)], lambda s, b, h, q, k, t: s * torch.sigmoid(t[b, q])),
    "per_key": ([(2, 300)], lambda s, b, h, q, k, t: s + t[h, k]),
    "relative": ([(2, 65)], lambda s, b, h, q, k, t: s + t[h, (q - k).clamp(-32, 32) + 32]),
    "every_diagonal": ([(599,)], lambda s, b, h, q, k, t: s + t[k + 299 - q]),
    "wrapping": ([(300,)], lambda s, b, h, q, k, t: s + t[k - q]),
    "matrix": ([(300, 300)], lambda s, b, h, q, k, t: s + t[q, k]),
    "full": ([(2, 2, 300, 300)], lambda s, b, h, q, k, t: s + t[b, h, q, k]),
    "read_twice": ([(300,)], lambda s, b, h, q, k, t: s + t[q] * t[k]),
    "two_tables": ([(2,), (7,)], lambda s, b, h, q, k, t, u: torch.tanh(s * t[h]) + u[(q * k) % 7]),
}


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", TRAINED)
def test_trained_captures(backend, name, width):
    shapes, score_mod = TRAINED[name]
    trained = [backend.randn(*shape, dtype=torch.float32) for shape in shapes]
    mask_mod = None if width == 64 else lambda b, h, q, k: q + 150 >= k
    check(backend, *backend.inputs(width=width), score_mod, mask_mod, trained=trained, use_lse=True)


def test_captures_of_any_layout_and_dtype(backend):
    base = backend.randn(301, 600)
    for table in base[:300, :300], base[1:, ::2], base[:300, 3:303].T, base[0, :300].expand(300, 300):
        check(backend, *backend.inputs(), lambda s, b, h, q, k, t: s + t[q, k], trained=[table])


def test_only_a_capture_needs_a_gradient(backend):
    q, k, v = backend.inputs()
    bias = backend.randn(300, dtype=torch.float32).requires_grad_()
    score_mod = lambda table: lambda s, b, h, i, j: s + table[j]
    gradient = lambda out, table: torch.autograd.grad(out.double().square().sum(), table)[0]
    got = gradient(pliant.flex_attention(q, k, v, score_mod(bias), kernel_options=backend.options), bias)
    plain = gradient(dense_attention(q, k, v, score_mod(bias))[0], bias)
    wide = bias.double()
    exact = gradient(dense_attention(q.double(), k.double(), v.double(), score_mod(wide))[0], wide)
    assert_accurate("gradient", got, exact, plain, q.dtype)


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(2, 6, 2), (1, 7, 1), (24, 12, 4)])
def test_grouped_heads(backend, batch, heads, kv_heads):
    inputs = backend.inputs(batch, heads, 260, width=128, kv_heads=kv_heads)
    check(backend, *inputs, lambda s, b, h, q, k: s * (1 + h / 8), causal)
    check(backend, *inputs, mask_mod=lambda b, h, q, k: q - k >= 20 * h - 100)


def test_keys_of_batch_one_broadcast(backend):
    q, k, v = backend.inputs(3, 4, kv_heads=2)
    check(backend, q, k[:1], v[:1], mask_mod=causal)


def test_lse_is_differentiable_and_scale_is_any_number(backend):
    for scale in 0.3, -0.2, 0.0:
        check(backend, *backend.inputs(), mask_mod=causal, scale=scale, use_lse=True)


LAYOUTS = {
    "length_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "fused_projection": lambda x: torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2),
    "sequence_major": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "width_outside": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(backend, layout):
    inputs = [LAYOUTS[layout](x) for x in backend.inputs()]
    out, _, *grads = check(backend, *inputs, mask_mod=causal)
    order = lambda x: sorted(range(4), key=x.stride)
    if layout != "expanded":
        assert [order(x) for x in (out, *grads)] == [order(inputs[0])] * 4


def test_one_tensor_as_query_key_and_value(backend):
    x = backend.inputs()[0] / 2
    check(backend, x, x, x, mask_mod=causal)


def test_a_gradient_that_is_expanded(backend):
    inputs = [x.requires_grad_() for x in backend.inputs()]
    out = pliant.flex_attention(*inputs, kernel_options=backend.options)
    expanded = torch.autograd.grad(out.sum(), inputs, retain_graph=True)
    torch.testing.assert_close(expanded[1:], torch.autograd.grad(out, inputs, torch.ones_like(out))[1:])


@pytest.mark.parametrize("width", [64, 128])
def test_wide_scores_and_a_rising_maximum(backend, width):
    for dtype in backend.dtypes:
        q, k, v = backend.inputs(1, 2, 700, width=width, dtype=dtype)
        check(backend, q * 8, k, v, mask_mod=causal)
        for slope in 0.125, -0.125:
            check(backend, q, k, v, lambda s, b, h, i, j, slope=slope: s + j * slope)


def test_huge_values_stay_finite(backend):
    q, k, v = backend.inputs(1, 1, 700)
    score_mod = lambda s, b, h, i, j: s - j * 0.0625
    out = pliant.flex_attention(q, k, v * 2.0**115, score_mod, kernel_options=backend.options)
    exact = dense_attention(q.double(), k.double(), v.double(), score_mod)[0]
    assert_accurate("out", out / 2.0**115, exact, dense_attention(q, k, v, score_mod)[0], q.dtype)


def test_a_nan_stays_in_its_row(backend):
    q, k, v = backend.inputs()
    q[1, 0, 77, 3] = math.nan
    out = pliant.flex_attention(q, k, v, kernel_options=backend.options)
    assert out.isnan().any(-1).nonzero().tolist() == [[1, 0, 77]]


def test_a_row_that_sees_nothing_is_exactly_zero(backend):
    out, lse, dq, _, _ = check(backend, *backend.inputs(), mask_mod=lambda b, h, q, k: (q % 2 == 0) & (q > 130))
    blind = torch.tensor([q % 2 == 1 or q <= 130 for q in range(300)])
    assert not out[:, :, blind].any() and not dq[:, :, blind].any() and lse[:, :, blind].isneginf().all()


def test_statistics_without_autograd(backend):
    q, k, v = backend.inputs()
    mask_mod, score_mod = lambda b, h, i, j: i > j, lambda s, b, h, i, j: s * 2 - j * 0.125
    mask = pliant.create_block_mask(mask_mod, None, None, 300, 300, backend.device)
    with torch.inference_mode():
        request = pliant.AuxRequest(lse=True, max_scores=True)
        _, aux = pliant.flex_attention(q, k, v, score_mod, mask, kernel_options=backend.options, return_aux=request)
    exact = dense_attention(q.double(), k.double(), v.double(), score_mod, mask_mod)
    assert aux.lse.dtype == aux.max_scores.dtype == torch.float32
    for got, expected in zip(aux, exact[1:], strict=True):
        assert_accurate("statistic", got, expected, expected, torch.float32)


@pytest.mark.parametrize("shape", [(0, 2, 9, 9), (2, 2, 0, 9), (2, 2, 9, 0), (2, 0, 9, 9)], ids=str)
def test_empty_dimensions(backend, shape):
    q, k, v = (x.requires_grad_() for x in backend.inputs(*shape))
    for mask in None, pliant.create_block_mask(causal, *shape, backend.device):
        out, lse = pliant.flex_attention(q, k, v, block_mask=mask, return_lse=True, kernel_options=backend.options)
        assert out.shape == q.shape and not out.any() and lse.isneginf().all()
        for x, grad in zip((q, k, v), torch.autograd.grad(out.sum(), (q, k, v)), strict=True):
            assert grad.shape == x.shape and not grad.any()


@pytest.mark.parametrize("block_size", [128, 48])
def test_hand_made_lists_rule(backend, block_size):
    """Unsorted, int64, expanded, narrow, with junk past the count, and at odds with the mod."""
    on_device = lambda rows: torch.tensor(rows, device=backend.device).expand(2, 2, *torch.tensor(rows).shape)
    partial = on_device([2, 0, 1, 1]), on_device([[3, 0], [99, -7], [1, 99], [3, 2]])
    full = on_device([1, 0, 1, 0]), on_device([[2], [99], [3], [0]])
    length = 4 * block_size - 5
    mask_mod = lambda b, h, q, k: (q + k) % 2 == 0
    mask = pliant.BlockMask.from_kv_blocks(*partial, *full, block_size, mask_mod, (length, length))
    kinds = torch.tensor([[1, 0, 2, 1], [0, 0, 0, 0], [0, 1, 0, 2], [0, 0, 0, 1]], device=backend.device)

    def visible(b, h, q, k):
        kind = kinds[q // block_size, k // block_size]
        return (kind == 2) | ((kind == 1) & mask_mod(b, h, q, k))

    for width in 64, 128:
        check(backend, *backend.inputs(q_len=length, width=width), block_mask=mask, visible=visible)


def test_partial_blocks_read_captures_at_each_call(backend):
    reach = torch.tensor(10, device=backend.device)
    mask = pliant.create_block_mask(lambda b, h, q, k: (q - k).abs() < reach, None, None, 384, 384, backend.device)
    reach.fill_(1000)
    check(
        backend, *backend.inputs(q_len=384), block_mask=mask, visible=lambda b, h, q, k: (q // 128 - k // 128).abs() < 2
    )


def test_changing_numbers_are_never_stale(backend):
    inputs = backend.inputs()
    for width, gain in (5, 0.5), (90, 0.5), (200, 1.5), (5, 0.5):
        mask_mod = lambda b, h, q, k, width=width: q // width == k // width
        check(backend, *inputs, lambda s, b, h, q, k, gain=gain: gain * torch.tanh(s / gain), mask_mod)


def test_index_arithmetic_does_not_overflow(backend):
    check(backend, *backend.inputs(), mask_mod=lambda b, h, q, k: (q * 2**27 + k * 40503) % 11 < 5)


def test_an_edit_between_forward_and_backward_raises(backend):
    q, k, v = backend.inputs()
    bias = backend.randn(300)
    out = pliant.flex_attention(
        q.requires_grad_(), k, v, lambda s, b, h, i, j: s + bias[j], kernel_options=backend.options
    )
    bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_autocast_and_narrow_keys(backend):
    q, k, v = backend.inputs(dtype=torch.float32)
    attend = lambda *inputs: pliant.flex_attention(*inputs, kernel_options=backend.options)
    with torch.autocast(backend.device, torch.bfloat16):
        cast = attend(q, k, v)
    assert torch.equal(cast, attend(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    assert torch.equal(attend(q.bfloat16(), k, v), attend(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_float8_keys_in_every_kind_of_pass(usual_backend):
    """Only a forward pass may read them as they are."""
    q, k, v = usual_backend.inputs(1, 2, 3, 70, 16)
    stored = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)

    def results(k, v):
        attend = lambda q: pliant.flex_attention(q, k, v)
        leaves = [x.detach().requires_grad_() for x in (q, k)]
        grads = torch.autograd.grad(pliant.flex_attention(*leaves, v), leaves, q)
        exported = make_fx(attend)(q)
        (late_grad,) = torch.autograd.grad(exported(leaves[0]), leaves[0], q)
        others = torch.func.jvp(attend, (q,), (q,))[1], pliant.attention_weights(q, k, lse=q[..., 0])
        return grads[0], grads[1].to(stored[0].dtype).float(), *others, late_grad

    *got, late_grad = results(*stored)
    torch.testing.assert_close(got, results(*(x.to(q.dtype) for x in stored))[:-1])
    assert (late_grad - got[0]).abs().max() <= 4 * torch.finfo(q.dtype).eps * got[0].abs().max()


def test_a_fresh_thread(backend):
    inputs, results = backend.inputs(), []
    attend = lambda: pliant.flex_attention(*inputs, kernel_options=backend.options)
    thread = threading.Thread(target=lambda: results.append(attend()))
    thread.start()
    thread.join()
    assert torch.equal(results[0], attend())
