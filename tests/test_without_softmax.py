"""`softmax=False`."""

import math

import pytest
import torch
from compiled import assert_same
from oracle import check
from torch.nn.functional import silu
from variations import varied  # noqa: F401

import pliant

KINDS = {
    "linear": None,
    "sigmoid": pliant.scores.sigmoid(-3.0),
    "squared_relu": lambda s, b, h, i, j: torch.relu(s) ** 2 / 64,
    "minus_infinity": lambda s, b, h, i, j: torch.where((i + j) % 3 == 0, -math.inf, s),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_are_the_scores(varied, kind):
    inputs = varied.inputs(2, 4, 150, 140, 32, kv_heads=2)
    check(varied, *inputs, KINDS[kind], lambda b, h, i, j: i - 9 >= j, softmax=False, block_size=64)


def test_retention_is_its_recurrence(varied):
    q, k, v = varied.inputs(1, 2, 20, width=16)
    decays = torch.tensor([0.5, 0.9], device=varied.device)
    score_mod = lambda s, b, h, i, j, decays: pliant.scores.retention(decays)(s, b, h, i, j)
    out = check(varied, q, k, v, score_mod, pliant.masks.causal, trained=[decays], scale=1.0, softmax=False)[0]
    state = 0
    for query, key, value in zip(*(x[0].double().unbind(1) for x in (q, k, v)), strict=True):
        state = decays[:, None, None] * state + key[:, :, None] * value[:, None, :]
        last = (query[:, None] @ state)[:, 0]
    assert (out[0, :, -1] - last).norm() < max(1e-5, 4 * torch.finfo(q.dtype).eps) * last.norm()


def test_without_a_mask_and_with_a_negative_scale(varied):
    check(varied, *varied.inputs(1, 2, 70, 131, 32), scale=-0.1, softmax=False)


def test_trained_captures_and_dropout(varied):
    trained = [varied.randn(2, 17, dtype=torch.float32), varied.randn(2, dtype=torch.float32)]
    score_mod = lambda s, b, h, i, j, table, gains: silu(s + table[h, (i - j).clamp(-8, 8) + 8]) * gains[h]
    options = {"trained": trained, "dropout_p": 0.25, "softmax": False}
    check(varied, *varied.inputs(2, 2, 130, width=32), score_mod, pliant.masks.causal, **options)


def test_a_weight_of_zero_has_a_gradient(varied):
    q, k, v = varied.inputs(1, 2, 70, width=16)
    assert check(varied, q * 0, k, v, softmax=False)[2].abs().max() > 1


def test_split_keys(varied, three_threads):
    check(varied.decoder, *varied.inputs(1, 4, 2, 2500, 32, kv_heads=1), KINDS["sigmoid"], softmax=False)


def test_an_index_out_of_range(varied):
    table = torch.ones(30, device=varied.device)
    arguments = *varied.inputs(1, 1, 40, width=16), lambda s, b, h, i, j: s * table[i]
    attend = lambda: pliant.flex_attention(*arguments, kernel_options=varied.options, softmax=False)
    if varied.device == "cpu":
        with pytest.raises(IndexError, match="index 30 is out of range"):
            attend()
    else:
        assert attend().isnan().all(-1).flatten().tolist() == [False] * 30 + [True] * 10


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"return_lse": True}, "no lse"),
        ({"return_aux": pliant.AuxRequest(lse=True)}, "no lse"),
        ({"return_aux": pliant.AuxRequest(max_scores=True)}, "no max_scores"),
        ({"sinks": torch.zeros(1)}, "no sinks"),
    ],
)
def test_what_belongs_to_the_softmax_is_refused(options, cause):
    with pytest.raises(ValueError, match=f"softmax=False.*{cause}"):
        pliant.flex_attention(*torch.randn(3, 1, 1, 4, 8), softmax=False, **options)


def test_compiled(varied):
    model = lambda *x: pliant.flex_attention(*x, KINDS["sigmoid"], kernel_options=varied.options, softmax=False)
    inputs = [x.requires_grad_() for x in varied.inputs(q_len=70, width=32)]
    model(*inputs)
    torch.compiler.reset()
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True), model, *inputs)


def test_a_mod_that_cannot_be_compiled():
    q, k, v = torch.randn(3, 1, 2, 20, 8, dtype=torch.float64)
    with pytest.warns(pliant.errors.FallbackWarning):
        out = pliant.flex_attention(q, k, v, lambda s, *_: torch.special.airy_ai(s), softmax=False)
    torch.testing.assert_close(out, torch.special.airy_ai(q @ k.mT / 8**0.5) @ v)
