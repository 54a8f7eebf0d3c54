"""`create_index_mask`."""

import copy
import io
import math
import warnings
from unittest import mock

import pytest
import torch
from compiled import assert_same
from oracle import assert_accurate, check, dense_attention
from random_attention import deterministic
from torch.utils._pytree import tree_map
from variations import drawn, indexed, varied  # noqa: F401

import pliant
from pliant.errors import FallbackWarning, ToolchainError
from pliant.masks import causal
from pliant.runtime import host
from pliant.sparsity import cuda_kernels


def attend(backend, *arguments, **options):
    return pliant.flex_attention(*arguments, enable_gqa=True, kernel_options=backend.options, **options)


@pytest.mark.parametrize(("slices", "block_size", "count"), [((2, 2), 1, 70), ((1, 1), 16, 3), ((2, 4), 7, 5)], ids=str)
def test_each_query_sees_its_own_keys(varied, slices, block_size, count):
    indices = drawn((*slices, 11, count), -(-150 // block_size), varied.device)
    indices[0, 0, 3] = -1
    mask = indexed(indices, 150, 4, block_size)
    check(varied, *varied.inputs(2, 4, 11, 150, 32, kv_heads=2), **mask, use_lse=True)


def test_with_every_other_feature(varied):
    q, k, v = varied.inputs(2, 6, 13, 90, 32, kv_heads=2)
    mask = indexed(drawn((2, 2, 13, 9), 23, varied.device), 90, 6, 4, lambda b, h, i, j: (i + b + h + j) % 5 > 0)
    trained = [varied.randn(*shape, dtype=torch.float32) for shape in ((6, 200), (2, 90), (13,))]
    score_mod = lambda s, b, h, i, j, t, u, w: 4 * torch.tanh(s / 4) * w[i] + t[h, i - j + 90] + u[b, j]
    options = {"trained": trained, "sinks": varied.randn(6, dtype=torch.float32), "dropout_p": 0.5, "use_lse": True}
    check(varied, q, k[:1], v[:1, :, :, :16], score_mod, **mask, **options)


def test_without_softmax(varied):
    mask = indexed(drawn((1, 1, 12, 6), 10, varied.device), 40, 2, 4, lambda b, h, i, j: 3 * i >= j)
    check(varied, *varied.inputs(1, 2, 12, 40, 16), lambda s, *_: torch.sigmoid(s), **mask, softmax=False)


def test_latent_attention_reads_its_values_from_its_keys(varied):
    q, k, _ = varied.inputs(1, 20, 3, 100, 576, kv_heads=1)
    check(varied, q, k, k[..., :512], **indexed(drawn((1, 1, 3, 40), 100, varied.device), 100, 20))


def test_decoding_and_the_maxima(varied):
    inputs = varied.inputs(2, 8, 1, 3000, 32, kv_heads=2)
    mask = indexed(drawn((2, 2, 1, 12), 47, varied.device), 3000, 8, 64)
    out, aux = attend(varied.decoder, *inputs, None, mask["block_mask"], return_aux=pliant.AuxRequest(True, True))
    exact, plain = (dense_attention(*x, None, mask["visible"]) for x in ([x.double() for x in inputs], inputs))
    for name, *ways in zip(("out", "lse", "max"), (out, *aux), exact, plain, strict=True):
        assert_accurate(name, *ways, out.dtype)


def test_keys_that_nobody_lists_may_hold_anything(varied):
    q, k, v = varied.inputs(1, 2, 9, 64, 16, kv_heads=1)
    indices = drawn((1, 1, 9, 7), 30, varied.device) * 2 + 1
    mask = pliant.create_index_mask(indices, 64)
    junk = [x.index_fill(2, torch.arange(0, 64, 2, device=x.device), math.nan).requires_grad_() for x in (k, v)]
    out = attend(varied, q.requires_grad_(), *junk, None, mask)
    assert torch.equal(out, attend(varied, q, k, v, None, mask))
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, *junk)))


def test_gradients_repeat_when_asked_to(varied, three_threads):
    inputs = varied.inputs(1, 4, 24, 20, 16, kv_heads=1)
    options = indexed(drawn((1, 1, 24, 8), 20, varied.device), 20, 4)
    options |= {"score_mod": lambda s, b, h, i, j, t: s + t[j], "trained": [varied.randn(20, dtype=torch.float32)]}
    with deterministic():
        first, second = ((torch.manual_seed(1), check(varied, *inputs, **options))[1] for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(("q_len", "count"), [(0, 3), (5, 0)])
def test_nothing_to_list(backend, q_len, count):
    q, k, v = (x.requires_grad_() for x in backend.inputs(1, 2, q_len, 10, 16))
    mask = pliant.create_index_mask(torch.zeros(1, 1, q_len, count, dtype=torch.int64, device=backend.device), 10)
    out = attend(backend, q, k, v, None, mask)
    assert out.shape == q.shape and not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


@pytest.mark.parametrize("entry", [5, 2**31, 2**40 + 1])
def test_an_entry_past_the_keys(varied, entry):
    indices = torch.tensor([[0, 4], [1, entry], [2, -(2**40)]], device=varied.device)[None, None]
    mask = pliant.create_index_mask(indices, 18, BLOCK_SIZE=4)
    if varied.device == "cpu":
        with pytest.raises(IndexError, match=r"indices\[0, 0, 1, 1\] lies past the 18 keys"):
            attend(varied, *varied.inputs(1, 1, 3, 18, 16), None, mask)
    else:
        out = attend(varied, *varied.inputs(1, 1, 3, 18, 16), None, mask)
        assert out.isnan().all(-1).flatten().tolist() == [False, True, False]


def test_compiled_with_the_mask_built_inside(varied):
    def model(q, k, v, indices, bias):
        mask = pliant.create_index_mask(indices, k.shape[2], BLOCK_SIZE=2, mask_mod=causal)
        return attend(varied, q, k, v, lambda s, b, h, i, j: s + bias[h], mask)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for length in 10, 14:
        trained = *varied.inputs(1, 4, length, width=16, kv_heads=2), varied.randn(4, dtype=torch.float32)
        q, k, v, bias = (x.requires_grad_() for x in trained)
        arguments = q, k, v, drawn((1, 2, length, 3), 5, varied.device), bias
        model(*arguments)
        assert_same(compiled, model, *arguments)


# ---- Above the back ends


@pytest.fixture
def call():
    inputs, ids = torch.randn(3, 2, 4, 12, 8), torch.arange(12) // 5
    indices = drawn((2, 1, 12, 4), 6, "cpu")
    mask = pliant.create_index_mask(indices, 12, BLOCK_SIZE=2, mask_mod=lambda b, h, i, j: ids[i] >= ids[j])
    return lambda mask: pliant.flex_attention(*inputs, block_mask=mask, kernel_options={"BACKEND": "REFERENCE"}), mask


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.uint32, torch.int32, torch.uint64])
def test_any_integer_dtype_and_strides(dtype):
    indices = torch.randint(100, (5, 9, 1, 2)).permute(2, 3, 1, 0)
    dense = lambda x: pliant.create_index_mask(x, 300).to_dense()
    expected = torch.zeros(1, 2, 9, 300, dtype=torch.int32).scatter(-1, indices, 1)
    assert torch.equal(dense(indices.to(dtype)), expected)


@pytest.mark.parametrize(
    ("lists", "count", "blocks"),
    [(700, 50, 40), (2, 20000, 2**30), (5000, 1, 2), (90, 32, 40), (9, 4096, 2**30), (9, 4096, 3), (3, 4097, 9000)],
)
@pytest.mark.parametrize("has_compiler", [True, False])
def test_only_the_first_of_equal_entries_stays(monkeypatch, device, three_threads, has_compiler, lists, count, blocks):
    if not has_compiler:
        monkeypatch.setattr(host, "has_compiler", lambda: False)
        monkeypatch.setattr(cuda_kernels, "blank_repeats", mock.Mock(side_effect=ToolchainError("no NVRTC")))
        warnings.simplefilter("ignore", FallbackWarning)
    indices = drawn((1, 1, lists, count), blocks, device).int()
    indices[..., -1] = indices[..., 0]
    given, expected = indices.tolist(), []
    for row in given[0][0]:
        first = {entry: place for place, entry in reversed(list(enumerate(row)))}
        expected.append([entry if entry >= 0 and first[entry] == place else -1 for place, entry in enumerate(row)])
    assert pliant.create_index_mask(indices, blocks)._entries[0, 0].tolist() == expected
    assert indices.tolist() == given


def test_its_operator_is_traced_and_mapped_like_any_other(device):
    indices = drawn((3, 2, 5, 9, 1), 6, device).permute(4, 1, 0, 2, 3)
    torch.library.opcheck(torch.ops.pliant.build_entries, (indices[:, :, 0], 6))
    entries = lambda x: pliant.create_index_mask(x, 6)._entries
    assert torch.equal(torch.vmap(entries, 2)(indices), torch.stack([entries(x) for x in indices.unbind(2)]))


def test_later_edits_of_the_indices_change_nothing():
    indices = torch.tensor([[[[0, 1]]]], dtype=torch.int32)
    mask = pliant.create_index_mask(indices, 4)
    indices += 2
    assert mask.to_dense().flatten().tolist() == [1, 1, 0, 0] and mask.sparsity() == 50


def test_it_is_saved_copied_and_moved_like_any_mask(call):
    attention, mask = call
    torch.save(mask, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for twin in loaded, copy.deepcopy(mask), copy.copy(mask), mask.to("cpu"), tree_map(torch.clone, mask):
        assert type(twin) is type(mask) and torch.equal(attention(twin), attention(mask))
    assert loaded.to("meta")._entries.is_meta and "shape=(2, 1, 12, 12)" in repr(mask)


def test_an_exported_program_takes_one(call):
    attention, mask = call
    module = type("Attend", (torch.nn.Module,), {"forward": lambda _, mask: attention(mask)})()
    torch.export.save(torch.export.export(module, (mask,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(mask), attention(mask))


@pytest.mark.parametrize(
    ("indices", "options", "error", "cause"),
    [
        (torch.zeros(1, 1, 4, 2), {}, TypeError, "integer dtype, got torch.float32"),
        (torch.zeros(1, 1, 4, 2, dtype=torch.bool), {}, TypeError, "integer dtype, got torch.bool"),
        ([[0]], {}, TypeError, "indices must be a tensor"),
        (torch.zeros(1, 4, 2).int(), {}, ValueError, r"shape \[B or 1, heads, Lq, count\], got \(1, 4, 2\)"),
        (torch.zeros(1, 1, 4, 2).int(), {"BLOCK_SIZE": 0}, ValueError, "BLOCK_SIZE must be a positive"),
        (torch.zeros(1, 1, 4, 2).int(), {"BLOCK_SIZE": (1, 2)}, TypeError, "one number"),
        (torch.zeros(1, 1, 4, 2).int(), {"mask_mod": lambda s, b, h, i, j: s}, TypeError, "five arguments"),
        (torch.zeros(1, 1, 5, 2).int(), {}, ValueError, "other lengths"),
        (torch.zeros(1, 3, 4, 2).int(), {}, ValueError, "the query's heads, the key's or 1"),
        (torch.zeros(3, 1, 4, 2).int(), {}, ValueError, "the query's batch size or 1"),
    ],
)
def test_bad_arguments(indices, options, error, cause):
    q, k = torch.randn(2, 6, 4, 8), torch.randn(2, 2, 4, 8)
    with pytest.raises(error, match=cause):
        pliant.flex_attention(q, k, k, None, pliant.create_index_mask(indices, 4, **options), enable_gqa=True)


def test_explain_counts_what_is_listed():
    q, indices = torch.zeros(1, 2, 4, 8), torch.tensor([0, -1, 0]).expand(1, 1, 4, 3)
    mask = pliant.create_index_mask(indices, 16, BLOCK_SIZE=4, mask_mod=causal)
    found = pliant.explain(q, *[torch.zeros(1, 2, 16, 8)] * 2, None, mask)
    assert (found.skipped, found.partial, found.full, found.wasted) == (0.75, 0.25, 0, 6 / 16)


def test_what_needs_blocks_says_so(call):
    _, mask = call
    with pytest.raises(AttributeError, match="index mask has no block lists"):
        _ = mask.kv_indices
    for refuse in lambda: mask[0], lambda: mask._adjust(4, 4), lambda: pliant.plot(mask):
        with pytest.raises(NotImplementedError, match="index mask"):
            refuse()


def test_the_cost_does_not_follow_the_number_of_keys(varied):
    """Dense attention here would have 2**36 scores."""
    q, k = varied.randn(1, 1, 64, 16), varied.randn(1, 1, 1, 16).expand(-1, -1, 2**30, -1)
    mask = pliant.create_index_mask(torch.randint(2**30, (1, 1, 64, 1), device=varied.device), 2**30)
    torch.testing.assert_close(attend(varied, q, k, k, None, mask), k[:, :, :64])
