"""`sinks`."""

import functools
import math

import pytest
import torch
from compiled import assert_same, outcome
from conftest import Backend
from oracle import check, dense_attention
from torch.utils.checkpoint import checkpoint

import pliant
from pliant.errors import FallbackWarning

REFERENCE = Backend("REFERENCE", "cpu", (torch.float64,))

causal = lambda b, h, i, j: i >= j
window = lambda b, h, i, j: (i >= j) & (i - j < 40 + b) & (i % 50 != 7) & (i < 256)  # rows and a block see nothing


def sinks_for(backend, heads=2):
    return 2 * backend.randn(heads, dtype=torch.float32) + 2


def model_for(backend):
    def model(q, k, v, sinks, bias):
        score_mod = lambda s, b, h, i, j: s + bias[j]
        options = {"kernel_options": backend.options, "return_aux": pliant.AuxRequest(lse=True, max_scores=True)}
        out, aux = pliant.flex_attention(q, k, v, score_mod, sinks=sinks, **options)
        return out, aux.lse

    return model


def arguments_for(backend):
    tensors = *backend.inputs(q_len=40), sinks_for(backend), backend.randn(40, dtype=torch.float32)
    return [x.requires_grad_() for x in tensors]


@pytest.mark.parametrize("width", [64, 128, 256])
def test_head_sizes(backend, width):
    check(backend, *backend.inputs(q_len=389, width=width), None, causal, sinks=sinks_for(backend))


def test_no_mod_scale_or_mask_touches_a_sink(backend):
    q, k, v = backend.inputs(2, 4, 400, 333, kv_heads=2)
    score_mod = lambda s, b, h, i, j, bias: 5 * torch.tanh(s / 5) + bias[j]
    trained, sinks = [backend.randn(333, dtype=torch.float32)], sinks_for(backend, 4)
    out, lse, *_ = check(backend, q, k, v, score_mod, window, trained=trained, scale=0.2, use_lse=True, sinks=sinks)
    assert not out[:, :, 256:].any() and not out[:, :, 7].any()
    torch.testing.assert_close(lse[:, :, 256:], sinks[:, None].expand(2, -1, 144))


def test_extreme_sinks(backend):
    sinks = torch.tensor([-math.inf, -1e30, -200, 0, 30, 200, 1e4, 1e30], device=backend.device)
    q, k, v = backend.inputs(heads=8)
    mask = pliant.create_block_mask(window, 2, None, 300, 300, backend.device)
    out, lse = pliant.flex_attention(q, k, v, None, mask, None, False, True, backend.options, sinks=sinks)
    expected = dense_attention(q.double(), k.double(), v.double(), None, window, sinks=sinks)[1]
    torch.testing.assert_close(lse.double(), expected, rtol=1e-5, atol=0.01)
    assert not out[:, 5:].any()
    check(backend, q[:, :6], k[:, :6], v[:, :6], None, window, sinks=sinks[[0, 0, 2, 3, 4, 5]], use_lse=True)
    inputs = [x.requires_grad_() for x in (q, k, v, sinks)]
    out = pliant.flex_attention(q, k, v, None, mask, kernel_options=backend.options, sinks=sinks)
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("q_len", [1, 13])
def test_decoding(backend, q_len):
    inputs, sinks = backend.inputs(2, 8, q_len, 2500, kv_heads=2), sinks_for(backend, 8) + 5
    check(backend.decoder, *inputs, sinks=sinks, use_lse=True)


def test_the_maxima_leave_sinks_out(backend):
    inputs, request = backend.inputs(), pliant.AuxRequest(max_scores=True)
    attend = functools.partial(pliant.flex_attention, *inputs, kernel_options=backend.options, return_aux=request)
    torch.testing.assert_close(attend(sinks=sinks_for(backend) + 20)[1].max_scores, attend()[1].max_scores)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_sinks_alone_are_trained_in_any_dtype_and_strides(backend, dtype):
    inputs, wide = backend.inputs(), backend.randn(2, 3, dtype=dtype).requires_grad_()
    model = lambda sinks: pliant.flex_attention(*inputs, kernel_options=backend.options, sinks=sinks)
    dense = lambda sinks: dense_attention(*(x.double() for x in inputs), sinks=sinks)[0]
    for view in (lambda x: x[:, 1]), (lambda x: x[0, 0].expand(2)):
        got, expected = (torch.autograd.grad(f(view(wide)).float().square().sum(), wide)[0] for f in (model, dense))
        roundoff = max(1e-4, 2 * torch.finfo(dtype).eps, 2 * torch.finfo(inputs[0].dtype).eps)
        torch.testing.assert_close(got, expected, rtol=roundoff, atol=0)


def test_no_keys(device):
    q, k, v = Backend("AUTO", device, (torch.float32,)).inputs(q_len=5, kv_len=0)
    sinks = torch.tensor([1.5, -math.inf], device=device, requires_grad=True)
    out, lse = pliant.flex_attention(q, k, v, return_lse=True, sinks=sinks)
    assert not out.any() and torch.equal(lse, sinks[:, None].expand(2, 2, 5))
    assert torch.autograd.grad(lse, sinks, torch.ones_like(lse))[0].tolist() == [10, 0]


def test_an_uncompiled_mod():
    inputs, score_mod = REFERENCE.inputs(q_len=60), lambda s, *_: torch.polygamma(2, s * s + 2)
    with pytest.warns(FallbackWarning):
        check(REFERENCE, *inputs, score_mod, window, sinks=REFERENCE.randn(2), use_lse=True)


def test_higher_and_forward_derivatives_on_the_reference():
    mask = pliant.create_block_mask(lambda b, h, i, j: i > j, None, None, 3, 3, "cpu")
    model = lambda x, sinks: pliant.flex_attention(x, x, x, None, mask, 1, False, True, REFERENCE.options, sinks=sinks)
    inputs = [REFERENCE.randn(*shape).requires_grad_() for shape in ((1, 2, 3, 2), (2,))]
    assert torch.autograd.gradcheck(model, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(model, inputs)


def test_compiled_and_checkpointed(usual_backend):
    model, arguments = model_for(usual_backend), arguments_for(usual_backend)
    torch.compiler.reset()
    assert_same(torch.compile(model, fullgraph=True), model, *arguments)
    assert_same(functools.partial(checkpoint, model, use_reentrant=False), model, *arguments)


def test_vmap_over_sinks():
    model, (q, k, v, _, bias) = model_for(REFERENCE), arguments_for(REFERENCE)
    many = REFERENCE.randn(2, 3).requires_grad_()
    loss = lambda sinks: sum(x.sin().sum() for x in model(q, k, v, sinks, bias))
    expected = torch.autograd.grad(sum(map(loss, many.T)), many)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), 1, 1)(many), expected)


def test_the_operators_keep_their_promises():
    calls = []

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.extend([(func, args)] if func.namespace == "pliant" else [])
            return func(*args, **(kwargs or {}))

    with Recording():
        outcome(model_for(REFERENCE), *arguments_for(REFERENCE))
    for (func, args), is_trained in zip(calls, (True, False), strict=True):
        leaf = lambda x, is_trained=is_trained: x.detach().requires_grad_(is_trained)
        torch.library.opcheck(func, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args))


@pytest.mark.parametrize(
    ("sinks", "error", "message"),
    [
        ([0.0, 0.0], TypeError, "floating-point tensor, got list"),
        (torch.zeros(2, dtype=torch.int64), TypeError, "got torch.int64"),
        (torch.zeros(()), ValueError, r"shape \(2,\); got \(\)"),
        (torch.zeros(1), ValueError, r"shape \(2,\); got \(1,\)"),
        (torch.zeros(2, 1), ValueError, r"shape \(2,\); got \(2, 1\)"),
        (torch.zeros(2, device="meta"), ValueError, "query's device, cpu, and is on meta"),
    ],
)
def test_bad_sinks(sinks, error, message):
    with pytest.raises(error, match=message):
        pliant.flex_attention(*REFERENCE.inputs(kv_heads=1), enable_gqa=True, sinks=sinks)
