"""`torch.func.jvp` and `torch.autograd.forward_ad`."""

import pytest
import torch
from compiled import assert_same
from oracle import check_tangents, dense_attention
from torch.autograd import forward_ad
from variations import drawn, indexed, varied  # noqa: F401

import pliant
from pliant.masks import causal


def score_mod(s, b, h, i, j, table, gain):
    """Its derivatives are NaN above the diagonal."""
    return 4 * torch.tanh(s / 4) * gain + table[h, (i - j).clamp(-8, 8) + 8] * torch.log(1.0 + i - j)


def tables(backend, heads):
    return [backend.randn(17, heads, dtype=torch.float32).T, backend.randn(dtype=torch.float32)]


@pytest.mark.parametrize("moved", [(0, 1, 2), (0,), (1,), (2,)], ids=str)
def test_any_of_query_key_and_value(varied, moved):
    check_tangents(varied, *varied.inputs(1, 2, 70, 131, 32), moved=moved)


@pytest.mark.parametrize("moved", [None, (3,), (5,)], ids=str)
def test_captures_sinks_dropout_and_a_mask(varied, moved):
    q, k, v = varied.inputs(2, 4, 140, width=32, kv_heads=2)
    options = {"trained": tables(varied, 4), "sinks": varied.randn(4, dtype=torch.float32), "dropout_p": 0.25}
    mask_mod = lambda b, h, i, j: i - 3 * b >= j
    check_tangents(varied, q, k[:1], v[:1, ..., :24], score_mod, mask_mod, moved=moved, block_size=64, **options)


def test_without_softmax(varied):
    options = {"trained": tables(varied, 2), "dropout_p": 0.25, "softmax": False}
    check_tangents(varied, *varied.inputs(1, 2, 70, width=16), score_mod, causal, **options)


@pytest.mark.parametrize("softmax", [True, False])
def test_an_index_mask(varied, softmax):
    mask = indexed(drawn((1, 2, 14, 4), 7, varied.device), 14, 4, 2, causal)
    inputs = varied.inputs(1, 4, 14, width=16, kv_heads=2)
    check_tangents(varied, *inputs, score_mod, trained=tables(varied, 4), softmax=softmax, **mask)


def test_dual_tensors_with_any_strides(varied):
    q, k, v = varied.inputs(1, 2, 40, width=16)
    tangents = varied.randn(1, 40, 2, 16).transpose(1, 2), varied.randn(16).expand_as(k), varied.randn(1, 2, 16, 40).mT
    attend = lambda *x: pliant.flex_attention(*x, kernel_options=varied.options)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(attend(*map(forward_ad.make_dual, (q, k, v), tangents))).tangent
    torch.testing.assert_close(got, torch.func.jvp(attend, (q, k, v), tuple(x.contiguous() for x in tangents))[1])


def mean_flow(attend):
    """The output is trained towards a target that is made of its own tangent."""

    def loss(x, weight, direction):
        out, tangent = torch.func.jvp(lambda x: attend(x @ weight, x, x), (x,), (direction,))
        return out - tangent.detach(), tangent

    return loss


def test_the_output_stays_differentiable_eager_and_compiled(varied):
    x, direction, _ = varied.inputs(1, 2, 40, width=16)
    arguments = x, (varied.randn(16, 16) / 4).requires_grad_(), direction
    ours = mean_flow(lambda *x: pliant.flex_attention(*x, kernel_options=varied.options))
    first = lambda model: lambda *x: model(*x)[0]
    if x.itemsize > 2:
        assert_same(first(ours), first(mean_flow(lambda *x: dense_attention(*x)[0])), *arguments)
    ours(*arguments)
    torch.compiler.reset()
    assert_same(torch.compile(first(ours), backend="aot_eager", fullgraph=True), first(ours), *arguments)


def test_a_jacobian_by_columns(varied):
    q, k, v = varied.inputs(2, 1, 2, width=16)
    attend = lambda k: pliant.flex_attention(q, k, v[:1], kernel_options=varied.options)
    tolerance = max(1e-5, 4 * torch.finfo(q.dtype).eps)
    exact = torch.func.jacfwd(lambda k: dense_attention(q.double(), k, v[:1].double())[0])(k[:1].double())
    torch.testing.assert_close(torch.func.jacfwd(attend)(k[:1]).double(), exact, rtol=tolerance, atol=tolerance)


def test_an_exported_program_refuses_tangents():
    q, k, v = torch.randn(3, 1, 1, 3, 2)
    module = type("Attend", (torch.nn.Module,), {"forward": lambda _, q: pliant.flex_attention(q, k, v).sum()})()
    exported = torch.export.export(module, (q,)).module()
    with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level():
        exported(forward_ad.make_dual(q, q))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(exported, (q,), (q,))
