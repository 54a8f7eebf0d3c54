"""`attention_weights`."""

import math

import pytest
import torch
from oracle import assert_accurate, dense_attention
from variations import drawn, indexed, varied  # noqa: F401

import pliant


def dense_weights(q, k, score_mod=None, visible=None, sinks=None):
    one_hot = torch.eye(k.shape[2], dtype=q.dtype, device=q.device).expand(*k.shape[:2], -1, -1)
    return dense_attention(q, k, one_hot, score_mod, visible, sinks=sinks)[0]


def check_weights(backend, q, k, per, reduce, score_mod=None, block_mask=None, visible=None, sinks=None):
    arguments, options = (score_mod, block_mask, None, True), {"sinks": sinks, "kernel_options": backend.options}
    exact, plain = (
        reduce(dense_weights(q.to(x), k.to(x), score_mod, visible, sinks)) for x in (torch.float64, q.dtype)
    )
    _, lse = pliant.flex_attention(q, k, k, *arguments, return_lse=True, **options)
    for given in None, lse:
        got = pliant.attention_weights(q, k, *arguments, per=per, lse=given, **options)
        assert got.dtype == torch.float32 and not got.requires_grad
        assert_accurate(per, got, exact, plain, q.dtype if q.itemsize == 2 else torch.float32)


REDUCTIONS = {"pair": lambda x: x, "key": lambda x: x.sum(2)}


@pytest.mark.parametrize("per", REDUCTIONS)
def test_plain(varied, per):
    q, k, _ = varied.inputs(1, 2, 70, 131, 32)
    check_weights(varied, q.requires_grad_(), k, per, REDUCTIONS[per])


@pytest.mark.parametrize("per", REDUCTIONS)
def test_with_mods_sinks_and_grouped_heads(varied, per):
    q, k, _ = varied.inputs(2, 4, 150, 140, 32, kv_heads=2)
    slopes, sinks = (varied.randn(4, dtype=torch.float32) for _ in range(2))
    score_mod = lambda s, b, h, i, j: s + slopes[h] * (j - i) / 64
    visible = lambda b, h, i, j: (i - 5 * b > j) & (i - j < 70)
    mask = pliant.create_block_mask(visible, 2, None, 150, 140, varied.device, 32)
    check_weights(varied, q, k[:1], per, REDUCTIONS[per], score_mod, mask, visible, sinks)


@pytest.mark.parametrize("per", REDUCTIONS)
def test_under_an_index_mask(varied, per):
    q, k, _ = varied.inputs(2, 4, 9, 50, 16, kv_heads=2)
    mask = indexed(drawn((2, 2, 9, 6), 17, varied.device), 50, 4, 3, lambda b, h, i, j: (i + h + j) % 4 > 0)
    check_weights(varied, q, k, per, REDUCTIONS[per], **mask)


@pytest.mark.parametrize(("slices", "block_size"), [((2, 2), 1), ((1, 1), 5), ((2, 4), 32)], ids=str)
def test_each_entry_gets_what_its_keys_got(varied, slices, block_size):
    q, k, _ = varied.inputs(2, 4, 7, 99, 16, kv_heads=2)
    indices = drawn((*slices, 7, 12), -(-99 // block_size), varied.device)
    is_repeat = (indices[..., :, None] == indices[..., None, :]).tril(-1).any(-1)
    shows = (indices[..., None] == torch.arange(99, device=varied.device) // block_size) & ~is_repeat[..., None]

    def by_entry(weights):
        shared = weights.double().unflatten(1, (slices[1], -1)).sum(2)
        return (shared[..., None, :] * shows).sum(-1).sum_to_size(indices.shape)

    mask = indexed(indices, 99, 4, block_size, lambda b, h, i, j: j != i)
    check_weights(varied, q, k, "index", by_entry, lambda s, b, h, i, j: s * (1 + h), **mask)


def test_compiled_and_mapped(varied):
    def model(q, k, bias):
        options = {"per": "key", "kernel_options": varied.options}
        return pliant.attention_weights(q, k, lambda s, b, h, i, j: s + bias[j], **options)

    q, k, bias = (x.requires_grad_() for x in (*varied.inputs(1, 2, 20, width=16)[:2], varied.randn(20)))
    expected = model(q, k, bias)
    torch.compiler.reset()
    got = torch.compile(model, backend="aot_eager", fullgraph=True)(q, k, bias)
    assert not got.requires_grad
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.vmap(model, (0, None, None))(torch.stack([-q, q]), k, bias)[1], expected)


def test_a_row_that_a_huge_bias_hides_weighs_nothing():
    q, k = torch.randn(2, 1, 1, 3, 8)
    score_mod = lambda s, b, h, i, j: torch.where(i == 0, torch.finfo(s.dtype).min, s)
    weights = pliant.attention_weights(q, k, score_mod, kernel_options={"BACKEND": "REFERENCE"})
    torch.testing.assert_close(weights.sum(-1).flatten(), torch.tensor([0.0, 1.0, 1.0]))


@pytest.mark.parametrize("per", REDUCTIONS)
@pytest.mark.parametrize("bias", [-1e30, -math.inf])
def test_a_hidden_row_weighs_nothing_on_any_back_end(varied, per, bias):
    q, k, _ = varied.inputs(1, 1, 3, 70, 16)
    score_mod = lambda s, b, h, i, j: torch.where(i == 0, bias, s)
    expected = dense_weights(q.double(), k.double())
    expected[:, :, 0] = 0
    weights = pliant.attention_weights(q, k, score_mod, per=per, kernel_options=varied.options)
    torch.testing.assert_close(weights, REDUCTIONS[per](expected).float(), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("per", REDUCTIONS)
def test_a_huge_score_takes_all_of_its_row(usual_backend, per):
    q, k, _ = usual_backend.inputs(1, 2, 200, 140, 128)
    q[..., 1:], k[..., 0] = 0, torch.arange(-70, 70) * 2.0**30  # the products are exact, and scaling them rounds
    expected = dense_weights(q.double(), k.double()).float()
    torch.testing.assert_close(pliant.attention_weights(q, k, per=per), REDUCTIONS[per](expected), atol=1e-4, rtol=1e-4)


def test_a_mod_that_cannot_be_compiled():
    q, k = torch.randn(2, 1, 2, 20, 8)
    with pytest.warns(pliant.errors.FallbackWarning):
        weights = pliant.attention_weights(q, k, lambda s, *_: torch.special.airy_ai(s))
    torch.testing.assert_close(weights, torch.special.airy_ai(q @ k.mT / math.sqrt(8)).softmax(-1))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"per": "row"}, ValueError, "per must be"),
        ({"per": "index"}, ValueError, "create_index_mask"),
        ({"lse": torch.zeros(1, 4)}, ValueError, r"lse must be \(1, 1, 4\)"),
        ({"lse": torch.zeros(1, 1, 4).int()}, TypeError, "lse must be a floating-point"),
        ({"lse": torch.zeros(1, 1, 4), "score_mod": lambda s, b, h, i, j: s + TABLE[j]}, IndexError, "index 3"),
    ],
)
def test_bad_arguments(options, error, cause):
    with pytest.raises(error, match=cause):
        pliant.attention_weights(*torch.randn(2, 1, 1, 4, 8), kernel_options={"BACKEND": "REFERENCE"}, **options)


TABLE = torch.zeros(3)
