"""The paths that only Triton has for index masks, weights, tangents and `softmax=False`.

Runs on a GPU, or, through `test_triton_interpreted.py`, on the CPU.
"""

import math

import pytest
import torch
from oracle import check, check_tangents
from random_attention import deterministic
from test_triton import backend, gpu, launched, pytestmark  # noqa: F401
from test_weights import check_weights
from variations import drawn, indexed

import pliant
from pliant.backends import plans
from pliant.backends.triton import listed_keys


@pytest.fixture
def in_float32(backend):
    """The oracle checks a small problem once in float32, and sixteen times in 16 bits."""
    return backend._replace(dtypes=(torch.float32,))


@pytest.fixture
def one_split(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "chip", gpu.chip._replace(multiprocessors=1))


@pytest.fixture
def without_checks(monkeypatch):
    """As on a GPU, where nobody waits to look."""
    monkeypatch.setattr(plans, "raises_on", lambda device: False)


def by_head_and_distance(s, b, h, i, j, gains, table):
    return s * gains[h] + table[(i - j).clamp(-8, 8) + 8]


@pytest.mark.parametrize("softmax", [True, False])
def test_narrow_entries_add_to_the_keys_a_few_lists_at_a_time(in_float32, launched, one_split, monkeypatch, softmax):
    monkeypatch.setattr(listed_keys, "_WORKSPACE_BYTES", 3 * 2 * 5 * 128 * 4)  # three of the four lists
    q, k, v = in_float32.inputs(2, 5, 2, 40, 24, kv_heads=1)
    options = indexed(drawn((2, 1, 2, 20), 40, q.device), 40, 5) | {"dropout_p": 0.3, "softmax": softmax}
    check(in_float32, q, k[:1], v[:1], by_head_and_distance, trained=[*map(in_float32.randn, (5, 17))], **options)
    assert len(set(launched)) == 4 and len(launched) == 2 * (1 + 2 * 3)


def test_narrow_entries_of_more_heads_and_columns_than_a_tile_has(in_float32, one_split):
    q, k, v = in_float32.inputs(1, 80, 2, 30, 72, kv_heads=2)
    check(in_float32, q, k, v[..., :16].clone(), **indexed(drawn((1, 2, 2, 11), 10, q.device), 30, 80, 3))


@pytest.mark.parametrize(("heads", "widths"), [(8, (32, 16)), (64, (128, 128))], ids=str)
def test_narrow_entries_in_16_bits(backend, one_split, heads, widths):
    q, k, v = backend.inputs(1, heads, 3, 100, widths[0], kv_heads=1)
    check(backend, q, k, v[..., : widths[1]].clone(), **indexed(drawn((1, 1, 3, 70), 100, q.device), 100, heads))


def test_narrow_entries_are_turned_around_for_repeatable_gradients(in_float32, launched, one_split):
    q, k, v = in_float32.inputs(1, 5, 4, 9, 16, kv_heads=1)
    with deterministic():
        check(in_float32, q, k, v, **indexed(drawn((1, 1, 4, 6), 9, q.device), 9, 5), dropout_p=0.3)
    assert len(set(launched)) == 3


@pytest.mark.parametrize(("heads", "block_size"), [(3, 16), (70, 100)])
def test_more_heads_and_longer_entries_than_a_tile_has(backend, one_split, heads, block_size):
    q, k, v = backend.inputs(1, heads, 2, 130, 16, kv_heads=1)
    indices = torch.tensor([[1, -1, 0], [-1, 129 // block_size, -1]], device=q.device)[None, None]
    mask = indexed(indices, 130, heads, block_size, lambda b, h, i, j: (h + j) % 7 > 0)
    check(backend, q, k, v, **mask, dropout_p=0.3)

    def by_entry(weights):
        shows = indices[..., None] == torch.arange(130, device=q.device) // block_size
        return (weights.double().sum(1, keepdim=True)[..., None, :] * shows).sum(-1)

    check_weights(backend, q, k, "index", by_entry, **mask)


def test_values_that_only_look_like_a_view_of_the_keys(in_float32, launched, one_split):
    q, k, other = in_float32.inputs(1, 2, 2, 20, 80, kv_heads=1)
    mask = indexed(drawn((1, 1, 2, 2), 2, q.device).abs(), 20, 2, 16)
    for v in k[..., :64], other[..., :64]:
        check(in_float32, q, k, v, **mask)
        check_tangents(in_float32, q, k, v, **mask, moved=(0,))
    assert len(set(launched)) == 2 * 3 + 1  # the kernel that owns keys loads its values either way


@pytest.mark.parametrize("softmax", [True, False])
def test_entries_that_were_edited_to_lie_past_the_keys(backend, without_checks, softmax):
    indices = torch.tensor([[0, 4], [1, 2**31 - 1], [2, -(2**31)], [5, -1]], device=backend.device)[None, None]
    mask = pliant.create_index_mask(indices, 18, BLOCK_SIZE=4, mask_mod=lambda b, h, i, j: i < 3)
    mask._entries.copy_(indices)
    q, k, v = (x.requires_grad_() for x in backend.inputs(1, 1, 4, 18, 16))
    out = pliant.flex_attention(q, k, v, None, mask, kernel_options=backend.options, softmax=softmax)
    assert out.isnan().all(-1).flatten().tolist() == [False, True, False, True]
    _, grad_value = torch.autograd.grad(out, (q, v), torch.ones_like(out))
    assert grad_value.isfinite().all(-1).flatten().tolist()[8:] == [True] * 10


def test_poison_survives_dropout_without_a_softmax(backend, without_checks):
    table = torch.ones(7, device=backend.device)
    score_mod = lambda s, b, h, i, j: s * table[torch.where(j == 5, i, 0)]
    options = {"kernel_options": backend.options, "dropout_p": 0.9, "softmax": False}
    out = pliant.flex_attention(*backend.inputs(1, 1, 20, width=16), score_mod, **options)
    assert out.isnan().all(-1).flatten().tolist() == [False] * 7 + [True] * 13


def test_a_row_that_a_huge_bias_hides_has_no_tangent(backend):
    q, k, v = backend.inputs(1, 1, 3, 20, 16)
    score_mod = lambda s, b, h, i, j: s + torch.where(i == 0, -1e30, torch.where(i == 1, -math.inf, 0.0))
    attend = lambda *x: pliant.flex_attention(*x, score_mod, return_lse=True, kernel_options=backend.options)
    for tangent in torch.func.jvp(attend, (q, k, v), (q, k, v))[1]:
        assert not tangent[0, 0, :2].any() and tangent[0, 0, 2].all()
