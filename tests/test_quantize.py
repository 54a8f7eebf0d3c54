"""`quantize=True`. The bar for its error is that of exact attention on inputs that are rounded to float8 by tensor."""

import math

import eight_bits
import pytest
import torch
from conftest import HALF_DTYPES, Backend, on_hopper
from hopper_stand_in import hopper_card
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import dense_attention
from random_attention import band, cases, inputs
from random_mods import seeded

import pliant
from pliant.attention import check_call
from pliant.backends import hopper
from pliant.inspection.explanation import specified
from pliant.masks import causal

HOPPER = Backend("FLASH", "cuda", HALF_DTYPES)
E4M3 = torch.float8_e4m3fn


def quantized(q, k, v, score_mod=None, mask_mod=None, **options):
    mask = mask_mod and pliant.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], q.device)
    options |= {"enable_gqa": True, "quantize": True, "kernel_options": HOPPER.options}
    assert "8-bit" in pliant.explain(q, k, v, score_mod, mask, **options).kernels["forward"]
    return pliant.flex_attention(q, k, v, score_mod, mask, **options)


def rounded_by_tensor(x):
    step = x.double().abs().max() / 448
    return (x.double() / step).to(E4M3).double() * step


def error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


def assert_within_the_bar(got, tensors, *mods, **options):
    exact = dense_attention(*[x.double() for x in tensors], *mods, **options)[0]
    bar = dense_attention(*map(rounded_by_tensor, tensors), *mods, **options)[0]
    assert error(got, exact) <= error(bar, exact)


def test_a_back_end_without_the_kernel_computes_as_usual_and_says_so():
    q, k, v = torch.randn(3, 1, 2, 100, 32, dtype=torch.bfloat16)
    assert torch.equal(pliant.flex_attention(q, k, v, quantize=True), pliant.flex_attention(q, k, v))
    assert "in 16 bits, since the cpu back end" in pliant.explain(q, k, v, quantize=True).declined["quantize"]
    assert "quantize" not in pliant.explain(q, k, v).declined


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile, torch.vmap], ids=["eager", "compiled", "vmap"])
def test_float8_inputs_are_widened_where_there_is_no_kernel(wrap):
    tensors = torch.randn(3, 1, 1, 2, 100, 32).to(E4M3)
    tensors = tensors if wrap is torch.vmap else tensors[:, 0]
    got = wrap(lambda *x: pliant.flex_attention(*x, quantize=True))(*tensors)
    exact = dense_attention(*tensors.double().view(3, 1, 2, 100, 32))[0]
    assert got.dtype == E4M3 and error(got, exact) < 2**-4


def test_float8_inputs_have_gradients():
    tensors = [x.to(E4M3).requires_grad_() for x in torch.randn(3, 1, 2, 100, 32)]
    ours, usual = (pliant.flex_attention(*tensors, quantize=x).float().sum() for x in (True, False))
    for got, expected in zip(*(torch.autograd.grad(x, tensors) for x in (ours, usual)), strict=True):
        assert torch.equal(got.float(), expected.float())


def launches(dtype, length=2048, width=128, **options):
    x = torch.zeros(1, 16, length, width).to(dtype)
    with hopper_card() as card:
        out = pliant.flex_attention(x, x, x, kernel_options=HOPPER.options, **options)
        reason = pliant.explain(x, x, x, kernel_options=HOPPER.options, **options).declined.get("quantize")
    assert out.dtype == dtype
    return card.launched, reason


def test_it_is_never_chosen_unasked_and_float8_inputs_need_no_copy():
    assert launches(torch.bfloat16) == (["forward"], None)
    assert launches(torch.bfloat16, quantize=True) == (["balance", "quantize", "forward", "forward"], None)
    assert launches(E4M3, quantize=True) == (["forward"], None)


@pytest.mark.parametrize(
    ("call", "cause"), [({"length": 500}, "too short"), ({"width": 32}, "head size"), ({"dropout_p": 0.1}, "dropout")]
)
def test_explain_says_why_a_call_stays_in_16_bits(call, cause):
    launched, reason = launches(torch.bfloat16, quantize=True, **call)
    assert launched == ["forward"] and "16 bits" in reason and cause in reason


@pytest.mark.parametrize(
    ("length", "width", "dtype", "cause"),
    [
        (16384, 128, torch.bfloat16, None),
        (4096, 128, torch.bfloat16, "repay"),
        (16384, 64, torch.bfloat16, "head size"),
        (16384, 256, torch.bfloat16, "head size"),
        (4096, 64, E4M3, None),
    ],
)
def test_unless_the_back_end_is_forced_copies_are_made_only_where_they_gain(length, width, dtype, cause):
    x = torch.empty(1, 2, length, width, dtype=dtype)
    with hopper_card():
        reason = hopper.why_not_quantized(specified(check_call(x, x, x, quantize=True))[0])
    assert reason is None if cause is None else cause in reason


@on_hopper
@pytest.mark.parametrize("kind", eight_bits.INPUTS)
@pytest.mark.parametrize("width", [64, 128, 256])
def test_the_error_is_within_the_bar(kind, width):
    tensors = eight_bits.drawn(kind, 2, 1100, 4000, "cuda", width)
    assert_within_the_bar(quantized(*tensors), tensors)


@on_hopper
def test_mods_see_the_true_score_and_the_statistics_are_true():
    q, k, v = HOPPER.inputs(2, 4, 2100, width=96, kv_heads=2, dtype=torch.float16)
    k, sinks = k + 4 * HOPPER.randn(96, dtype=k.dtype), torch.randn(4, device="cuda")
    mods = lambda s, b, h, i, j: 5 * torch.tanh(s / 5) + (j - i) / 512, causal
    out, aux = quantized(q, k, v, *mods, sinks=sinks, return_aux=pliant.AuxRequest(lse=True, max_scores=True))
    assert_within_the_bar(out, (q, k, v), *mods, sinks=sinks)
    _, lse, largest = dense_attention(q.double(), k.double(), v.double(), *mods, sinks=sinks)
    assert (aux.lse - lse).abs().max() < 0.1 and (aux.max_scores - largest).abs().max() < 0.1


@on_hopper
def test_float8_inputs_lose_only_the_rounding_of_the_weights_and_of_the_output():
    tensors = [x.to(E4M3) for x in HOPPER.inputs(2, 4, 2100, width=128, kv_heads=2)]
    out = quantized(*tensors, None, causal)
    assert out.dtype == E4M3 and error(out, dense_attention(*[x.double() for x in tensors], None, causal)[0]) < 2**-4


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
@pytest.mark.parametrize("share", [0.99, 0.5])
def test_a_strong_key_among_128k_is_retrieved_and_the_flat_tail_counts(dtype, share):
    length, place = 2**17, 70_001
    q, k, v = torch.ones(1, 1, 1024, 128), torch.randn(1, 1, length, 128) / 16, torch.zeros(1, 1, length, 128)
    k[0, 0, place], v[..., 0], v[0, 0, place, :2] = 1, 1, torch.tensor([0, 1])
    tensors, scale = [x.to("cuda", dtype) for x in (q, k, v)], math.log(length * share / (1 - share)) / 128
    exact = dense_attention(tensors[0].double()[:, :, :1], *[x.double() for x in tensors[1:]], scale=scale)[0]
    assert float(exact[0, 0, 0, 1]) == pytest.approx(share, abs=0.01)
    torch.testing.assert_close(quantized(*tensors, scale=scale).double(), exact.expand_as(q), rtol=2**-4, atol=1e-3)


@on_hopper
@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("place", range(3))
def test_junk_behaves_as_in_16_bits_and_stays_in_its_head(junk, place):
    tensors = HOPPER.inputs(2, 3, 2100, width=128)
    clean = quantized(*tensors, None, causal)
    tensors[place][1, 1, 1500, 7] = junk
    got, mask = quantized(*tensors, None, causal), pliant.create_block_mask(causal, None, None, 2100, 2100)
    usual = pliant.flex_attention(*tensors, None, mask, kernel_options=HOPPER.options)
    clean[1, 1] = usual[1, 1]
    torch.testing.assert_close(got, clean, rtol=0, atol=0, equal_nan=True)


@on_hopper
def test_blocks_of_zeros():
    q, k, v = tensors = HOPPER.inputs(1, 3, 2100, width=128)
    q[:, :, 128:400], k[:, :, 256:600], v[:, :, 512:900], k[:, 1], v[:, 2] = 0, 0, 0, 0, 0
    out = quantized(*tensors)
    assert_within_the_bar(out, tensors)
    assert not out[:, 2].any()


@on_hopper
def test_an_image_window_is_quantized_in_its_own_order():
    tensors, mask_mod = HOPPER.inputs(1, 4, 8192, width=128), pliant.masks.neighborhood((16, 512), (9, 65))
    mask = pliant.create_block_mask(mask_mod, None, None, 8192, 8192)
    options = {"quantize": True, "kernel_options": HOPPER.options}
    kernels = pliant.explain(*tensors, None, mask, **options).kernels["forward"]
    assert "8-bit" in kernels and "patches" in kernels
    assert_within_the_bar(pliant.flex_attention(*tensors, None, mask, **options), tensors, None, mask_mod)


@on_hopper
def test_the_gradients_are_within_the_bar_too():
    tensors = [x.requires_grad_() for x in HOPPER.inputs(1, 2, 2100, width=128)]
    wide = [[f(x.detach()).requires_grad_() for x in tensors] for f in (torch.Tensor.double, rounded_by_tensor)]
    outs = quantized(*tensors, None, causal), *(dense_attention(*x, None, causal)[0] for x in wide)
    seed = torch.randn_like(outs[0])
    found = [torch.autograd.grad(out, x, seed.to(out.dtype)) for out, x in zip(outs, [tensors, *wide], strict=True)]
    for got, exact, bar in zip(*found, strict=True):
        assert error(got, exact) <= error(bar, exact)


@on_hopper
def test_random_calls():
    lengths = {"q_len": st.integers(1024, 1300), "kv_len": st.integers(2048, 2400)}

    @settings(seeded("PLIANT_CASES", 30), phases=[Phase.generate])
    @given(cases([torch.bfloat16], 64, most_heads=2, widths=(104, 120), **lengths))
    def holds(case):
        torch.manual_seed(case.seed)
        tensors, mask_mod = inputs(HOPPER, case), band(case, "cuda")
        out = quantized(*tensors, None, mask_mod)
        if dense_attention(*tensors, None, mask_mod)[0].any():
            assert_within_the_bar(out, tensors, None, mask_mod)
        else:
            assert not out.any()

    holds()
