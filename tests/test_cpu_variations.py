"""Index masks, weights, tangents and attention without softmax, in every way that the CPU divides their work."""

import math

import pytest
import torch
from oracle import check, check_tangents
from test_cpu import CPU, many_gradients, team  # noqa: F401
from test_weights import REDUCTIONS, check_weights
from variations import drawn, indexed

import pliant
from pliant.backends import plans

pytestmark = pytest.mark.usefixtures("team")
hides_some = lambda b, h, q, k: (k >= 13 * (h % 3)) & (k <= q + 500) & (q != 7)


def check_every_pass(q, k, v, **mask):
    check(CPU, q, k, v, **mask, use_lse=True)
    check_tangents(CPU, q, k, v, **mask)
    for per, reduce in REDUCTIONS.items():
        check_weights(CPU, q, k, per, reduce, **mask)


@pytest.mark.parametrize(("heads", "q_len", "kv_len"), [(1, 530, 300), (70, 1, 50), (4, 19, 600)])
def test_every_pass_under_a_block_mask(heads, q_len, kv_len):
    mask = pliant.create_block_mask(hides_some, None, heads, q_len, kv_len, "cpu", 40)
    check_every_pass(*CPU.inputs(1, heads, q_len, kv_len, 24, kv_heads=1), block_mask=mask, visible=hides_some)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "lists", "q_len", "kv_len", "count", "block_size"),
    [
        (8, 1, 1, 20, 200, 300, 1),  # hands, each with its copy of the keys' gradients
        (4, 2, 2, 1, 600, 600, 1),  # a list in several parts
        (4, 2, 1, 2, 600, 5, 170),  # entries that span tiles, in a list that key heads share
        (6, 2, 6, 11, 200, 30, 7),  # a list for each head
        (70, 1, 1, 3, 60, 20, 3),  # two query tiles with one list
        (130, 1, 1, 2, 40, 1, 2**30),  # three, and one entry for all the keys
    ],
)
def test_every_pass_under_an_index_mask(heads, kv_heads, lists, q_len, kv_len, count, block_size):
    q, k, v = CPU.inputs(2, heads, q_len, kv_len, 24, kv_heads=kv_heads)
    indices = drawn((2, lists, q_len, count), -(-kv_len // block_size), "cpu")
    indices[0, 0, 0, 0] = 0
    mask = indexed(indices, kv_len, heads, block_size, hides_some)
    check_every_pass(q, k[:1], v[:1], **mask)

    is_repeat = (indices[..., :, None] == indices[..., None, :]).tril(-1).any(-1)
    shows = (indices[..., None] == torch.arange(kv_len) // block_size) & ~is_repeat[..., None]
    by_entry = lambda x: (shows.double() @ x.double().unflatten(1, (lists, -1)).sum(2)[..., None])[..., 0]
    check_weights(CPU, q, k, "index", by_entry, **mask)


def test_dropout_in_lists_of_several_tiles_and_parts():
    inputs, mask = CPU.inputs(1, 2, 9, 500, 16, kv_heads=1), indexed(drawn((1, 1, 9, 600), 500, "cpu"), 500, 2)
    check(CPU, *inputs, **mask, dropout_p=0.3)
    check_tangents(CPU, *inputs, **mask, dropout_p=0.3)


def test_gradients_under_an_index_mask_repeat_without_being_asked_to():
    inputs = CPU.inputs(2, 4, 60, width=16, kv_heads=2)
    tables = [CPU.randn(*shape) for shape in ((17,), (60,), (4, 60, 60), (2, 60, 60), (2,))]
    options = indexed(drawn((2, 2, 60, 40), 60, "cpu"), 60, 4) | {"trained": tables}
    runs = [(torch.manual_seed(1), check(CPU, *inputs, many_gradients, **options))[1] for _ in range(3)]
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("mask_mod", [None, lambda b, h, q, k: k < 100], ids=["plain", "masked"])
def test_forged_entries_do_what_they_do_on_a_gpu(monkeypatch, mask_mod, softmax):
    """A large one makes its row NaN, whatever the mask mod and dropout hide, and a negative one shows nothing."""
    monkeypatch.setattr(plans, "raises_on", lambda device: False)
    inputs = CPU.inputs(1, 2, 4, 600, 16, kv_heads=1)
    mask = pliant.create_index_mask(torch.arange(200).expand(1, 1, 4, -1), 600, BLOCK_SIZE=3, mask_mod=mask_mod)
    lists = mask._entries[0, 0]
    lists[1, 150], lists[2, 0], lists[3] = 200, 2**31 - 1, -(2**31)
    out = pliant.flex_attention(*inputs, None, mask, enable_gqa=True, softmax=softmax, dropout_p=0.9)
    assert out[:, :, 0].isfinite().all() and out[:, :, 1:3].isnan().all() and not out[:, :, 3].any()


def test_the_keys_that_nobody_lists_cost_nothing():
    """There are 2**30 of them, so that a pass over each query's would take hours."""
    q, k, v = CPU.inputs(1, 1, 4096, 1, 16)
    length = 2**30
    mask = pliant.create_index_mask(torch.randint(length, (1, 1, 4096, 3)), length)
    out = pliant.flex_attention(q, k.expand(-1, -1, length, -1), v.expand(-1, -1, length, -1), None, mask)
    torch.testing.assert_close(out, v.expand_as(out))


def test_weights_under_an_lse_far_from_the_scores():
    q, k = torch.zeros(2, 1, 1, 5, 16)
    lse = torch.tensor([[[-1000, -80, 0, 1000, math.inf]]])
    torch.testing.assert_close(pliant.attention_weights(q, k, lse=lse)[..., 0], (-lse).exp(), rtol=1e-5, atol=0)


def test_a_row_of_padding_has_no_tangent():
    inputs = tuple(CPU.inputs(1, 1, 6, width=16))
    padding = torch.tensor([0, 0, 0, 0, -1e30, -1e30])
    attend = lambda *x: pliant.flex_attention(*x, lambda s, b, h, q, k: s + padding[q])
    tangent = torch.func.jvp(attend, inputs, inputs)[1]
    assert tangent[:, :, :4].all() and not tangent[:, :, 4:].any()
