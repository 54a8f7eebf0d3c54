"""`scaled_dot_product_attention`, called directly and through PyTorch's registry."""

import contextlib
import copy
import math

import pytest
import torch
from adaptors import assert_agrees, calls_of, without_waiting
from conftest import NEEDS_GPU
from oracle import assert_accurate, dense_attention, same_draws
from torch.nn import attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as stock

import pliant
from pliant import scaled_dot_product_attention as sdpa
from pliant.integrations import sdpa as home
from pliant.integrations import shared_masks


def dense(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, factors=None):
    """Broadcasts everything in memory, and gives the oracle one head for each matrix."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    leading, lengths = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), (q.shape[-2], k.shape[-2])
    flat = lambda x, last: x.expand(*leading, *last).reshape(1, -1, *last)
    visible, score_mod = torch.ones(lengths, dtype=torch.bool, device=q.device), None
    visible = visible.tril() if is_causal else visible
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & flat(attn_mask, lengths)
    elif attn_mask is not None:
        score_mod = lambda score, *_: score + flat(attn_mask, lengths)
    factors = None if factors is None else flat(factors, lengths)
    out = dense_attention(*(flat(x, x.shape[-2:]) for x in (q, k, v)), score_mod, visible, scale, None, factors)[0]
    return out.reshape(*leading, *out.shape[2:])


def inputs(backend, q=(2, 4), k=(2, 4), v=None, lengths=(150, 200)):
    shapes = (*q, lengths[0]), (*k, lengths[1]), (*(k if v is None else v), lengths[1])
    return [backend.randn(*shape, 64) for shape in shapes]


def check(tensors, **options):
    assert_agrees(lambda *x: sdpa(*x, **options), lambda *x: dense(*x, **options), tensors)


@contextlib.contextmanager
def activated():
    attention.activate_flash_attention_impl("pliant")
    try:
        yield
    finally:
        attention.restore_flash_attention_impl()


# ---- Shapes and masks


@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (), (3,), False),
        ((2, 4), (1, 1), (1, 1), False),
        ((1, 1), (2, 4), (4,), False),
        ((2, 1, 2), (3, 2), (2, 3, 1), False),
        ((2, 4), (2, 2), (2, 2), True),
        ((2, 4), (1, 2), (2, 4), True),
    ],
)
def test_leading_dimensions_broadcast(usual_backend, q, k, v, enable_gqa):
    check(inputs(usual_backend, q, k, v), is_causal=True, scale=0.2, enable_gqa=enable_gqa)


@pytest.mark.parametrize(
    ("leading", "shape", "is_causal"),
    [((2, 4), (2, 1, 1, 200), False), ((2, 4), (4, 150, 200), True), ((2, 3, 2), (2, 3, 1, 150, 200), False)],
)
def test_a_bool_mask(usual_backend, leading, shape, is_causal):
    mask = usual_backend.randn(*shape) > 0
    mask[0, ..., -1, :] = False
    check(inputs(usual_backend, leading, leading), attn_mask=mask, is_causal=is_causal)


def test_padding_is_skipped(usual_backend):
    q, k, v = inputs(usual_backend, lengths=(150, 1024))
    mask = (torch.arange(1024, device=q.device) < 100).expand(2, 1, 1, -1).contiguous().expand(2, 4, 150, -1)
    poisoned = v.index_fill(2, torch.arange(512, 1024, device=q.device), math.nan)
    assert torch.equal(sdpa(q, k, poisoned, mask), sdpa(q, k, v, mask))


@pytest.mark.parametrize(
    ("leading", "shape", "is_causal"), [((2, 4), (150, 200), False), ((2, 3, 2), (2, 1, 2, 1, 200), True)]
)
def test_a_float_mask_is_trained(usual_backend, leading, shape, is_causal):
    bias = usual_backend.randn(*shape)
    bias[..., 0] = -math.inf
    check([*inputs(usual_backend, leading, leading), bias], is_causal=is_causal)


def test_the_least_float_hides_a_key(usual_backend):
    bias = usual_backend.randn(150, 200)
    bias[:, :140] = torch.finfo(bias.dtype).min
    check([*inputs(usual_backend), bias])


@pytest.mark.parametrize(("q", "lengths"), [((0, 4), (3, 5)), ((2, 4), (0, 5)), ((2, 4), (3, 0))])
def test_empty_inputs(usual_backend, q, lengths):
    tensors = inputs(usual_backend, q, q, lengths=lengths)
    for mask in None, tensors[0].new_ones(lengths), tensors[0].new_ones(lengths, dtype=torch.bool):
        assert torch.equal(sdpa(*tensors, mask, is_causal=True), torch.zeros_like(tensors[0]))


def test_layers_share_a_causal_mask(usual_backend, monkeypatch):
    builds, tensors = calls_of(monkeypatch, shared_masks, "block_mask_of"), inputs(usual_backend, lengths=(151, 203))
    for _ in range(3):
        sdpa(*tensors, is_causal=True)
    assert len(builds) == 1


def test_a_mask_that_changes_is_read_again(usual_backend):
    tensors, mask = inputs(usual_backend), torch.ones(2, 1, 1, 200, dtype=torch.bool, device=usual_backend.device)
    sdpa(*tensors, mask)
    mask.data[..., :128] = False
    check(tensors, attn_mask=mask)


def test_it_compiles_whole(usual_backend):
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    options = {"attn_mask": usual_backend.randn(4, 150, 200) > 0, "is_causal": True}
    assert_agrees(lambda *x: compiled(*x, **options), lambda *x: dense(*x, **options), inputs(usual_backend, k=(4,)))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_host_does_not_wait(usual_backend):
    tensors, mask = inputs(usual_backend), usual_backend.randn(2, 1, 1, 200) > 0
    run = lambda: [sdpa(*tensors, mask), sdpa(*tensors, is_causal=True)]
    run()
    with without_waiting():
        run()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": torch.zeros(8)}, ValueError, "at least 2 dimensions"),
        ({"query": torch.zeros(4, 3, 8)}, ValueError, "enable_gqa=True"),
        ({"query": torch.zeros(3, 3, 8), "enable_gqa": True}, ValueError, "multiple"),
        ({"query": None}, TypeError, "must be tensors"),
        ({"attn_mask": torch.zeros(3, 4)}, ValueError, "must broadcast"),
        ({"attn_mask": torch.zeros(1, 2, 3, 5)}, ValueError, "must broadcast"),
        ({"attn_mask": torch.zeros(3, 5, dtype=torch.int64)}, TypeError, "bool or floating-point"),
        ({"attn_mask": torch.zeros(3, 5, device="meta")}, ValueError, "query's device"),
        ({"attn_mask": causal_lower_right(3, 5)}, TypeError, "CausalBias"),
        ({"dropout_p": 2.0}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        sdpa(**{"query": torch.zeros(2, 3, 8), "key": torch.zeros(2, 5, 8), "value": torch.zeros(2, 5, 8)} | change)


# ---- PyTorch's own samples


def dropout_factors(q, k, v, dropout_p, enable_gqa):
    """The next call's pattern, which equal scores and one-hot values show."""
    one_hot = torch.eye(*v.shape[-2:], dtype=v.dtype, device=v.device).expand_as(v).contiguous()
    with same_draws(q.device.type):
        kept = sdpa(q * 0, k, one_hot, dropout_p=dropout_p, enable_gqa=enable_gqa)[..., : k.shape[-2]] != 0
    assert 0.25 < kept.float().mean() / (1 - dropout_p) < 1.5
    return kept / (1 - dropout_p)


def test_opinfo_samples(device):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    info = next(x for x in op_db if x.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, torch.float32))
    assert len(samples) > 12
    for sample in samples:
        options = dict(sample.kwargs)
        rate, mask = options.pop("dropout_p"), options.pop("attn_mask", None)
        tensors = [sample.input, *sample.args, *([] if mask is None else [mask])]
        factors = dropout_factors(*tensors[:3], rate, options.get("enable_gqa", False)) if rate else None
        ours = lambda *x, rate=rate, options=options: sdpa(*x, dropout_p=rate, **options)
        assert_agrees(ours, lambda *x, factors=factors, options=options: dense(*x, **options, factors=factors), tensors)
        if not rate:
            assert_agrees(ours, lambda *x, options=options: stock(*x, **options), tensors)


# ---- Activation


@pytest.fixture
def calls(monkeypatch):
    return calls_of(monkeypatch, home, "flex_attention")


def test_activation_reaches_stock_calls_until_it_is_undone(usual_backend, calls):
    tensors, options = inputs(usual_backend, k=(2, 2)), {"is_causal": True, "scale": 0.2, "enable_gqa": True}
    with activated():
        assert attention.current_flash_attention_impl() == pliant.__name__
        assert_agrees(lambda *x: stock(*x, **options), lambda *x: dense(*x, **options), tensors)
        with torch.inference_mode():
            stock(*[x.clone() for x in tensors], **options)
        assert len(calls) == 2
    stock(*tensors, **options)
    assert len(calls) == 2


def test_sdpa_kernel_still_picks_the_math(usual_backend, calls):
    tensors = [x.float() for x in inputs(usual_backend)]
    with activated(), attention.sdpa_kernel(attention.SDPBackend.MATH):
        assert_agrees(stock, dense, tensors)
    assert not calls


def test_activation_leaves_torch_func_working(usual_backend):
    q, k, v = [x.float() for x in inputs(usual_backend)]
    with activated():
        got = torch.func.grad(lambda q: stock(q, k, v).sum())(q)
    exact = torch.func.grad(lambda q: dense(q, k.double(), v.double()).sum())(q.double())
    assert_accurate("dq", got, exact, None, torch.float32)


def test_a_cached_graph_is_not_shared_with_stock_sdpa(usual_backend):
    tensors = inputs(usual_backend)

    def runs_on_pliant():
        torch.compiler.reset()
        compiled = torch.compile(lambda *x: stock(*x), fullgraph=True)
        compiled(*tensors)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(*tensors)
        return any(event.name.startswith("pliant::") for event in profile.events())

    assert not runs_on_pliant()
    with activated():
        assert runs_on_pliant()
    assert not runs_on_pliant()


def test_activation_reaches_a_compiled_call(usual_backend):
    causal = lambda *x: stock(*x, is_causal=True)
    compiled, tensors = torch.compile(causal, fullgraph=True, backend="aot_eager", dynamic=True), inputs(usual_backend)
    with activated():
        assert_agrees(compiled, lambda *x: dense(*x, is_causal=True), tensors)
        assert torch.equal(compiled(*tensors), sdpa(*tensors, is_causal=True))


def check_model(model, run, device, calls, layers):
    """Holds the output and all gradients to the stock model's in float64. `run` takes a model and a cast."""

    def results(model, dtype):
        out = run(model.to(device, dtype), lambda x: x.to(device, dtype))
        gradients = torch.autograd.grad(out.square().sum(), list(model.parameters()), materialize_grads=True)
        return out.detach(), torch.cat([x.flatten() for x in gradients])

    exact = results(copy.deepcopy(model.eval()), torch.float64)
    with activated(), torch.backends.cudnn.flags(allow_tf32=False):
        got = results(model, torch.float32)
    assert len(calls) == layers
    for name, ours, theirs in zip(("output", "gradients"), got, exact, strict=True):
        assert_accurate(name, ours, theirs, None, torch.float32)


def test_a_timm_model_with_a_trained_bias(device, calls):
    beit = pytest.importorskip("timm.models.beit")
    model = beit.Beit(32, 8, num_classes=5, embed_dim=128, depth=2, num_heads=2, use_rel_pos_bias=True)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    images = torch.randn(2, 3, 32, 32)
    check_model(model, lambda model, cast: model(cast(images)), device, calls, 2)


def test_a_diffusers_transformer_with_padded_text(device, calls):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "cross_attention_dim": 16, "norm_num_groups": 2}
    model = diffusers.Transformer2DModel(**sizes, in_channels=4, num_layers=2)
    latents, text, is_token = torch.randn(2, 4, 6, 6), torch.randn(2, 7, 16), torch.ones(2, 7).tril(3)
    run = lambda model, cast: model(cast(latents), cast(text), encoder_attention_mask=cast(is_token)).sample
    check_model(model, run, device, calls, 4)
