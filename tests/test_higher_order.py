"""Second and higher derivatives."""

import functools
import math

import pytest
import torch
from compiled import assert_same
from oracle import assert_accurate, contestants, same_draws, tensors_of
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from variations import drawn, indexed

import pliant
from pliant.backends.reference import higher_order
from pliant.errors import FallbackWarning

pytestmark = pytest.mark.filterwarnings("ignore:pliant runs second and higher:pliant.errors.FallbackWarning")


def score_mod(s, b, h, i, j, table):
    """Its derivatives are NaN above the diagonal."""
    return torch.tanh(s) * table[(i - j) % 4] * torch.sqrt(1.0 + i - j)


def tiny(kind):
    """A function of float64 tensors, and those."""
    masks = {
        "blocks": pliant.create_block_mask(lambda b, h, i, j: i > j, None, None, 4, 4, "cpu", 2),
        "indices": pliant.create_index_mask(drawn((1, 1, 4, 3), 4, "cpu"), 4, mask_mod=pliant.masks.causal),
    }

    def model(x, v, table, *sinks):
        arguments = x, x[:, :1], v, lambda *at: score_mod(*at, table), masks.get(kind, masks["blocks"]), None, True
        if kind == "no softmax":
            return pliant.flex_attention(*arguments, softmax=False)
        with same_draws("cpu"):
            return pliant.flex_attention(*arguments, True, sinks=sinks[0], dropout_p=0.25)

    shapes = [(1, 2, 4, 2), (1, 1, 4, 2), (4,), (2,)][: 3 if kind == "no softmax" else 4]
    return model, [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("kind", ["blocks", "indices", "no softmax"])
def test_against_finite_differences(kind):
    model, inputs = tiny(kind)
    assert torch.autograd.gradcheck(model, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(model, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_a_gradient_penalty(backend):
    inputs = backend.inputs(2, 4, 300, width=16, kv_heads=2)
    options = {"trained": [backend.randn(4, dtype=torch.float32)], "sinks": backend.randn(4, dtype=torch.float32)}
    bounded = lambda s, b, h, i, j, table: torch.tanh(s) * table[(i - j) % 4]
    ours, dense = contestants(backend, *inputs, bounded, pliant.masks.causal, dropout_p=0.5, **options)

    def gradients(attention, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        slopes = torch.autograd.grad(sum(x.sin().sum() for x in attention(*leaves)), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.double().square().sum() for x in slopes), leaves)

    tensors = tensors_of(*inputs, options)
    ways = gradients(ours, tensors), gradients(dense, [x.double() for x in tensors]), gradients(dense, tensors)
    for place, found in enumerate(zip(*ways, strict=True)):
        assert_accurate(f"input {place}", *found, inputs[0].dtype)


def along(direction):
    return lambda f: lambda x: jvp(f, (x,), (direction,))[1]


@pytest.mark.parametrize("order", ["rr", "rf", "fr", "ff", "frf", "rrr", "fff"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_modes_in_any_order(usual_backend, order, is_indexed):
    backend = usual_backend._replace(name="REFERENCE", dtypes=(torch.float64,))
    (x, direction, v), table = backend.inputs(2, 2, 5, width=3), backend.randn(4)
    mask = indexed(drawn((1, 1, 5, 4), 5, backend.device), 5, 2) if is_indexed else {}
    bounded = lambda s, b, h, i, j, table: torch.tanh(s) * table[(i - j + b) % 4]
    results = []
    for attention in contestants(backend, x, x, v, bounded, None, [table], **mask):
        f = lambda x, attention=attention: attention(x, x.cos(), v * x, table * x.mean())[0].sin().sum()
        for mode in order:
            f = along(direction)(f) if mode == "f" else functools.partial(lambda f, x: grad(f)(x).sin().sum(), f)
        results.append(f(x))
    assert results[1].abs() > 1e-6
    torch.testing.assert_close(*results)


def test_hessians():
    model, (x, *rest) = tiny("no softmax")
    loss = lambda x: model(x, *rest).square().sum()
    expected = torch.autograd.functional.hessian(loss, x)
    for way in hessian(loss), jacrev(jacrev(loss)), jacrev(jacfwd(loss)), jacfwd(jacfwd(loss)):
        torch.testing.assert_close(way(x), expected)
    for strategy in "reverse-mode", "forward-mode":
        found = torch.autograd.functional.hessian(loss, x, vectorize=True, outer_jacobian_strategy=strategy)
        torch.testing.assert_close(found, expected)


def test_a_gradient_through_a_tangent_compiled():
    _, (x, _, table) = tiny("no softmax")
    mask = pliant.create_block_mask(pliant.masks.causal, None, None, 4, 4, "cpu")
    attend = lambda table, x: pliant.flex_attention(x, x, x, lambda *at: score_mod(*at, table), mask)
    model = lambda x, table: jvp(lambda x: attend(table, x), (x,), (x.cos(),))
    torch.compiler.reset()
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True), model, x, table)


def test_it_warns_once_and_only_when_it_is_slow():
    q = torch.randn(1, 1, 4, 2, requires_grad=True)
    with pytest.warns(FallbackWarning, match="second and higher") as said:
        (slope,) = torch.autograd.grad(pliant.flex_attention(q, q, q).square().sum(), q, create_graph=True)
        assert not said
        for _ in range(2):
            torch.autograd.grad(slope.sum(), q, retain_graph=True)
    assert len(said) == 1


def test_an_exported_program_refuses():
    q = torch.randn(1, 1, 3, 2)
    module = type("Attend", (torch.nn.Module,), {"forward": lambda _, q: pliant.flex_attention(q, q, q).sum()})()
    (slope,) = torch.autograd.grad(torch.export.export(module, (q,)).module()(q.requires_grad_()), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        slope.sum().backward()


def most_bytes_saved(length, monkeypatch):
    """By autograd, while one tile of queries is differentiated."""
    totals, attend = [], higher_order._attend
    monkeypatch.setattr(higher_order, "_attend", lambda *x: totals.append(0) or attend(*x))

    def count(x):
        totals[-1] += x.nbytes
        return x

    q = torch.randn(1, 1, length, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(pliant.flex_attention(q, q, q).sum(), q, create_graph=True)
    loss = slope.sum()
    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        loss.backward()
    monkeypatch.undo()
    return max(totals)


def test_memory_is_linear_in_the_length(monkeypatch):
    assert math.isclose(most_bytes_saved(2048, monkeypatch) / most_bytes_saved(1024, monkeypatch), 2, rel_tol=0.1)
