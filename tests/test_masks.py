"""Built masks against dense ones and PyTorch's lists, and `BlockMask`'s behaviour."""

import math
import pickle

import pytest
import torch
import torch.nn.attention.flex_attention as theirs
from conftest import ALL_DTYPES, NEEDS_GPU, Backend
from oracle import check, grid
from torch.nn.attention.experimental._paged_attention import PagedAttention

import pliant
from pliant.errors import FallbackWarning, ToolchainError
from pliant.sparsity import lists

KV_LISTS = ["kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"]
Q_LISTS = ["q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"]
causal = lambda b, h, q, k: q >= k


def hard_mods(device):
    ids = torch.repeat_interleave(torch.arange(5), torch.tensor([70, 1, 100, 29, 100])).to(device)
    shuffled = torch.randint(3, (2, 300), device=device)
    times = torch.rand(300, device=device).cumsum(0)
    spoiled = times.index_fill(0, torch.tensor([17, 200], device=device), math.nan)
    spoiled[90] = math.inf
    coarse, small = times.bfloat16(), torch.arange(300, device=device).to(torch.int8)
    precise = spoiled.double()
    offset, starts = torch.tensor(37, device=device), torch.tensor([0, -90], device=device)
    rules = torch.rand(300, 2, 300, device=device) < 0.002
    return {
        "causal": causal,
        "one position": lambda b, h, q, k: (q == 131) & (k == 77),
        "all but one position": lambda b, h, q, k: (q != 131) | (k != 77),
        "offset capture": lambda b, h, q, k: (q + offset >= k) & (q + starts[b] - k < 60 * (h + 1)),
        "documents": lambda b, h, q, k: (ids[q] == ids[k]) & (q >= k),
        "unsorted ids": lambda b, h, q, k: shuffled[b, q // 40] != shuffled[b, k // 50],
        "negative index": lambda b, h, q, k: ids[q - k] < ids[-q],
        "gathered": lambda b, h, q, k: rules[q, b, k],
        "floats": lambda b, h, q, k: (times[q] - times[k]).abs() * 0.3 < 7.1,
        "nan and infinity": lambda b, h, q, k: ~(spoiled[q] - spoiled[k] > 20.0) & (spoiled[k] * 0 <= q),
        "bfloat16 rounds": lambda b, h, q, k: coarse[q] * 1.01 - coarse[k] <= 16.0,
        "circle": lambda b, h, q, k: ((q - 150) ** 2 + (k - 100) ** 2).sqrt() < 90.5,
        "ratio": lambda b, h, q, k: (q - 100) / (k - 120) > 0.5,
        "int8 wraps": lambda b, h, q, k: small[q] + small[k] >= 0,
        "int32 wraps": lambda b, h, q, k: q.int() * 2**24 - k.int() * 2**23 > 0,
        "int64 wraps": lambda b, h, q, k: (q - k) * 2**56 > 0,
        "hash": lambda b, h, q, k: ((q // 32 * 0x9E3779B97F4A7C1 ^ k // 32 * 2654435761 + h) >> 7) % 3 == 0,
        "negative divisors": lambda b, h, q, k: ((q - k) // -70 == 1) | ((k - q) % -200 > -40),
        "truncation": lambda b, h, q, k: torch.div(q - k, 64, rounding_mode="trunc") == torch.fmod(k - q, 128) // 100,
        "dilated": lambda b, h, q, k: ((q - k) % 100 < 50) ^ (k > 250),
        "terms of every type": lambda b, h, q, k: (
            ((q > 90 * h) & (k < 250 - 70 * b) & (precise[q] - precise[k] < 30 + b)) | (q.int() + b + h < k.int() - 200)
        ),
        "bits": lambda b, h, q, k: (q ^ k) < 64,
        "selection": lambda b, h, q, k: torch.where(q < 100, k < 100, torch.minimum(q, k + 70) == q),
    }


def blocks_of(dense, size):
    """Whether each block shows anything, and whether it shows everything. Padding is hidden."""
    padded = torch.nn.functional.pad(dense, (0, -dense.shape[3] % size[1], 0, -dense.shape[2] % size[0]))
    blocks = padded.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0]))
    return blocks.any((3, 5)), blocks.all((3, 5))


def assert_lists(counts, indices, marks):
    assert counts.dtype == indices.dtype == torch.int32 and counts.is_contiguous() and indices.is_contiguous()
    rows = marks.flatten(0, 2).tolist()
    assert counts.flatten().tolist() == [sum(row) for row in rows]
    assert indices.flatten(0, 2).tolist() == [sorted(range(len(row)), key=lambda j: not row[j]) for row in rows]


@pytest.mark.parametrize("name", hard_mods("cpu"))
def test_built_masks_are_exact(device, name):
    mask_mod, shape = hard_mods(device)[name], (2, 2, 290, 300)
    dense = mask_mod(*grid(*shape, device)).expand(shape)
    assert torch.equal(pliant.create_mask(mask_mod, *shape, device), dense)
    for size in (32, 32), (7, 50), (290, 3), (512, 512):
        mask = pliant.create_block_mask(mask_mod, *shape, device, size)
        live, full = blocks_of(dense, size)
        assert torch.equal(mask.to_dense().bool(), live)
        assert_lists(mask.kv_num_blocks, mask.kv_indices, live & ~full)
        assert_lists(mask.full_kv_num_blocks, mask.full_kv_indices, full)


@pytest.mark.parametrize("name", ["causal", "documents", "offset capture"])
def test_lists_equal_pytorchs(device, name):
    arguments = hard_mods(device)[name], 2, 2, 290, 300, device, (64, 32)
    ours, expected = pliant.create_block_mask(*arguments), theirs.create_block_mask(*arguments)
    assert isinstance(ours, theirs.BlockMask)
    assert (ours.shape, ours.seq_lengths, ours.BLOCK_SIZE) == (expected.shape, (290, 300), (64, 32))
    assert ours.numel() == expected.numel() and ours.to_string() == expected.to_string()
    assert torch.equal(ours.to_dense(), expected.to_dense())
    for attribute in Q_LISTS + KV_LISTS:
        assert torch.equal(getattr(ours, attribute), getattr(expected, attribute)), attribute
    assert len(ours.as_tuple()) == len(expected.as_tuple())


def test_a_long_mask_is_small(device):
    length = 2**18
    ids = torch.arange(length, device=device) // 5000
    mask = pliant.create_block_mask(lambda b, h, q, k: ids[q] == ids[k], None, None, length, length, device, 256)
    first, last = ids[::256], ids[255::256]
    assert torch.equal(mask.to_dense()[0, 0].bool(), (first[:, None] <= last) & (first <= last[:, None]))
    assert mask._planes.nbytes == 2 * (length // 256) ** 2 // 8


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_building_needs_little_more_memory_than_the_mask(device):
    ids = torch.arange(2**20, device=device) // 5000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = pliant.create_block_mask(lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]), None, None, 2**20, 2**20, device)
    assert torch.cuda.max_memory_allocated() - before < 1.25 * mask._planes.nbytes


def test_combinators(device):
    near, even = lambda b, h, q, k: q - k < 3, lambda b, h, q, k: k % 2 == 0
    for build in (
        lambda m: m.and_masks(causal, near),
        lambda m: m.or_masks(m.and_masks(causal, near), even),
        lambda m: m.and_masks(),
        lambda m: m.or_masks(),
        lambda m: m.noop_mask,
    ):
        expected = theirs.create_mask(build(theirs), 1, 1, 9, 9, device)
        for module in pliant, theirs:
            assert torch.equal(pliant.create_mask(build(module), None, None, 9, 9, device), expected)
    with pytest.raises(RuntimeError, match="callable"):
        pliant.and_masks(causal, 3)


def test_the_dense_mask_of_a_score_mod(device):
    mask = pliant.create_mask(lambda s, b, h, q, k: torch.where(q >= k, s, -math.inf), 2, None, 5, 6, device)
    assert torch.equal(mask, torch.ones(2, 1, 5, 6, dtype=torch.bool, device=device).tril())


def test_full_blocks_need_not_be_separate(device):
    mask = pliant.create_block_mask(causal, None, None, 256, 256, device, separate_full_blocks=False)
    assert mask.kv_num_blocks.tolist() == [[[1, 2]]] and mask.full_kv_num_blocks is mask.full_kv_indices is None


def test_sparsity_and_printing(device):
    mask = pliant.create_block_mask(causal, None, None, 512, 512, device)
    assert mask.sparsity() == 37.5 and "37.50%" in repr(mask) and "(1, 1, 512, 512)" in str(mask)


def test_slices_equal_pytorchs(device):
    arguments = hard_mods(device)["offset capture"], 2, 2, 256, 300, device, 32
    ours, expected = pliant.create_block_mask(*arguments), theirs.create_block_mask(*arguments)
    rows = torch.tensor([5, 1], device=device)
    for index in 1, (0, -1), (slice(None), 1, slice(2, 5)), (slice(None), slice(None), rows), (0, 0, 7):
        for attribute in KV_LISTS:
            assert torch.equal(getattr(ours[index], attribute), getattr(expected[index], attribute))
        assert ours[index].seq_lengths == (32 * ours[index].kv_indices.shape[2], 300)
    assert pliant.create_block_mask(causal, 1, 1, 70, 70, device, 32)[:, :, 1:].seq_lengths == (38, 70)


def test_decoding_slices_a_mask_and_reassigns_it(backend):
    q, k, v = backend.inputs(q_len=1, kv_len=400)
    whole, position = pliant.create_block_mask(causal, None, None, 400, 400, backend.device), 300
    mask = whole[:, :, position // 128]
    mask.seq_lengths = 1, 400
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        pliant.flex_attention(q, k, v, block_mask=mask, kernel_options=backend.options)
    mask.mask_mod = lambda b, h, q, k: q + position >= k
    check(backend, q, k, v, block_mask=mask, visible=mask.mask_mod)


def test_a_cropped_mask(backend):
    mask = pliant.create_block_mask(causal, None, None, 600, 600, backend.device)
    check(backend, *backend.inputs(q_len=300), block_mask=mask._adjust(300, 300), visible=causal)
    mask.seq_lengths = 300, 600
    check(backend, *backend.inputs(q_len=300, kv_len=600), block_mask=mask, visible=causal)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_change_takes_effect_at_the_next_call(backend, mode):
    q, k, _ = backend.inputs(1, 1, 256)
    with mode():
        mask = pliant.create_block_mask(causal, None, None, 256, 256, backend.device)

        def keys_seen():
            _, lse = pliant.flex_attention(q * 0, k, k, None, mask, return_lse=True, kernel_options=backend.options)
            return lse[0, 0, [9, 200]].exp().round().tolist()

        assert keys_seen() == [10, 201]
        mask.mask_mod = lambda b, h, q, k: q > k
        assert keys_seen() == [9, 200]
        mask.full_kv_num_blocks.zero_()
        assert keys_seen() == [9, 72]
        mask.kv_indices[0, 0, 1, 0] = 0
        assert keys_seen() == [9, 128]
        mask.kv_num_blocks = mask.kv_num_blocks * torch.tensor([0, 1], device=backend.device)
        assert keys_seen() == [0, 128]
        assert mask.q_num_blocks.tolist() == [[[1, 0]]]


def test_the_backward_pass_sees_the_lists_of_its_forward_pass(backend):
    inputs = [x.requires_grad_() for x in backend.inputs()]
    mask = pliant.create_block_mask(causal, None, None, 300, 300, backend.device)
    counts = mask.kv_num_blocks
    first, second = (pliant.flex_attention(*inputs, None, mask, kernel_options=backend.options) for _ in range(2))
    expected = torch.autograd.grad(first.sum(), inputs[1:])
    counts.zero_()
    torch.testing.assert_close(torch.autograd.grad(second.sum(), inputs[1:]), expected)


def test_only_the_key_lists_are_read(backend):
    built = theirs.create_block_mask(causal, None, None, 300, 300, backend.device)
    lists = [getattr(built, name) for name in KV_LISTS] + [getattr(built, name) * 0 for name in Q_LISTS]
    mask = pliant.BlockMask((300, 300), *lists, (128, 128), causal)
    check(backend, *backend.inputs(), block_mask=mask, visible=causal)


def test_lists_without_batch_and_heads_or_a_mod(backend):
    counts, indices = torch.tensor([1, 1], device=backend.device), torch.tensor([[1], [0]], device=backend.device)
    mask = pliant.BlockMask.from_kv_blocks(counts, indices, seq_lengths=(256, 256), compute_q_blocks=False)
    assert mask.q_indices is None and mask.shape == (256, 256)
    check(backend, *backend.inputs(q_len=256), block_mask=mask, visible=lambda b, h, q, k: q // 128 != k // 128)


def test_lists_are_packed_without_nvrtc(monkeypatch):
    def fail(*_):
        raise ToolchainError("NVRTC did not load")

    monkeypatch.setattr(lists, "is_nvidia", lambda device: True)
    monkeypatch.setattr(lists, "raises_on", lambda device: False)
    monkeypatch.setattr(lists.cuda_kernels, "pack_lists", fail)
    backend, mask = Backend("REFERENCE", "cpu", ALL_DTYPES), theirs.create_block_mask(causal, 1, 1, 300, 300, "cpu")
    with pytest.warns(FallbackWarning, match="NVRTC did not load"):
        check(backend, *backend.inputs(), mask_mod=causal, block_mask=mask)


def test_pytorchs_own_mask(backend):
    mask_mod = hard_mods(backend.device)["documents"]
    mask = theirs.create_block_mask(mask_mod, None, None, 300, 300, backend.device)
    check(backend, *backend.inputs(), block_mask=mask, visible=mask_mod)


@pytest.mark.parametrize("create", [pliant.create_block_mask, theirs.create_block_mask], ids=["ours", "theirs"])
def test_pytorchs_paged_attention(backend, create):
    device, (q, k, v) = backend.device, backend.inputs(q_len=256)
    pages, batch = PagedAttention(6, 128, 2, device), torch.arange(2, device=device)
    for length in 128, 256:  # in turns, so that the two sequences' pages interleave
        for entry in batch:
            pages.reserve(entry, torch.tensor(length, device=device))
    k_cache, v_cache = (k.new_zeros(1, 2, 6 * 128, 64) for _ in range(2))
    pages.assign(batch, torch.arange(256, device=device).expand(2, -1), k, v, k_cache, v_cache)
    score_mod = lambda s, b, h, i, j: s + (j - i) / 64
    mask = pages.convert_logical_block_mask(create(causal, 2, 1, 256, 256, device))
    paged = pliant.flex_attention(
        q, k_cache, v_cache, pages.get_score_mod(score_mod), mask, kernel_options=backend.options
    )
    tolerance = 4 * torch.finfo(q.dtype).eps + 1e-5
    torch.testing.assert_close(paged, check(backend, q, k, v, score_mod, causal)[0], atol=tolerance, rtol=tolerance)


EXPANDED = {
    "indexed at once": lambda table: lambda b, h, q, k: table[b, h, q, k],
    "step by step": lambda table: lambda b, h, q, k: table[b][h][q, k],
    "outside the language": lambda table: lambda b, h, q, k: table[b, h, q, k] & (q.gcd(k) >= 0),
}


@pytest.mark.filterwarnings("ignore::pliant.errors.FallbackWarning")
@pytest.mark.parametrize("name", EXPANDED)
def test_an_expanded_dimension_is_not_read(usual_backend, name):
    """diffusers builds its masks so."""
    backend, inputs = usual_backend, usual_backend.inputs(2, 3, 40)
    table = ((backend.randn(2, 1, 40, 40) > 0) & (backend.randn(2, 1, 1, 40) > 0)).tril().expand(2, 3, 40, 40)
    create = lambda x, batch: pliant.create_block_mask(EXPANDED[name](x), batch, None, 40, 40, backend.device, 8)
    check(backend, *inputs, block_mask=create(table, 2), visible=table)
    with pytest.raises(ValueError, match="Pass H=3"):
        pliant.flex_attention(*inputs, block_mask=create(table.contiguous(), 2))
    with pytest.raises(ValueError, match="Pass B=2"):
        pliant.flex_attention(*inputs, block_mask=create(table, None))


def test_an_expanded_dimension_is_still_checked_and_survives_a_move():
    table, x = torch.ones(1, 8, dtype=torch.bool).expand(2, 8), torch.zeros(1, 3, 8, 4)
    mask = pliant.create_block_mask(lambda b, h, q, k: table[h, k], None, None, 8, 8, "cpu", 2)
    with pytest.raises(ValueError, match="Pass H=3"):
        pliant.flex_attention(x, x, x, block_mask=mask)
    assert pickle.loads(pickle.dumps(mask)).to("meta").mask_mod.captures[0].stride() == (0, 1)
