"""The paths that only Triton has for serving: float8 keys and values, split keys under many queries, and page tables.

Runs on a GPU, or, through `test_triton_interpreted.py`, on the CPU.
"""

import math
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from oracle import check
from random_attention import cases
from test_random_attention import PLAIN, try_cases
from test_serving_packed import Batch, fixed_shapes, slanted  # noqa: F401
from test_serving_step import Server, attend_to_picks
from test_triton import IS_INTERPRETED, backend, check_forward, gpu, launched, on_a_card, pytestmark  # noqa: F401
from variations import drawn, indexed

import pliant
from pliant import masks
from pliant.backends import plans, triton
from pliant.backends.triton import launch, passes
from pliant.compiler import dense
from pliant.serving import gathering, layouts, step

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture
def keys_read(monkeypatch):
    """The keys of each launch of an attention kernel."""
    keys, run = [], launch.Launch.__call__
    monkeypatch.setattr(launch.Launch, "__call__", lambda self, x, *own: keys.append(x.key) or run(self, x, *own))
    return keys


# ---- Float8


@pytest.fixture
def float8(backend):
    """The interpreter can take bfloat16 queries here, since the products are in float16."""
    if not passes.has_float8(backend.randn(0).device):
        pytest.skip("this card converts float8")
    return backend._replace(dtypes=(torch.bfloat16,))


@pytest.mark.parametrize(
    ("dtype", "stored", "q_len", "widths"),
    [
        (torch.bfloat16, E4M3, 1, (128, 128)),
        (torch.bfloat16, E5M2, 5, (96, 192)),
        (torch.float16, E4M3, 2, (32, 80)),
        (torch.bfloat16, E4M3, 16, (64, 64)),
        (torch.bfloat16, E4M3, 70, (64, 64)),
        (torch.float32, E5M2, 1, (16, 32)),
    ],
    ids=str,
)
def test_float8_is_read_where_it_lies(float8, keys_read, dtype, stored, q_len, widths):
    q, k, _ = float8.inputs(1, 8, q_len, 333, widths[0], kv_heads=2, dtype=dtype)
    k, v = k.to(stored), float8.randn(1, 333, 2, widths[1], dtype=stored).transpose(1, 2)
    check_forward(float8, q, k, v, slanted, lambda b, h, i, j: (j <= i + 260) & (j != 7))
    assert [key.data_ptr() for key in keys_read] == [k.data_ptr()]


@pytest.mark.parametrize("stored", [E4M3, E5M2], ids=str)
def test_every_float8_value_is_widened_exactly(float8, stored):
    """Each query sees one key, whose value holds all the finite numbers in some order."""
    numbers = torch.arange(256, dtype=torch.uint8).view(stored).float().nan_to_num(0, 0, 0)
    v = torch.stack([numbers[torch.randperm(256)] for _ in range(20)])[None, None].to(float8.device)
    q, k, _ = float8.inputs(1, 1, 16, 20, 32)
    mask = pliant.create_block_mask(lambda b, h, i, j: i == j, None, None, 16, 20, q.device)
    out = pliant.flex_attention(q, k.to(stored), v.to(stored), block_mask=mask, kernel_options=float8.options)
    assert torch.equal(out.float(), v[:, :, :16])


def test_bfloat16_queries_keep_their_range_over_float8(float8):
    q, k, v = float8.inputs(1, 4, 1, 200, 32, kv_heads=1)
    k, v, sizes = k.to(E4M3), v.to(E4M3), torch.tensor([2.0**-60, 2.0**-20, 2.0**20, 2.0**90], device=q.device)
    check_forward(float8, q * sizes.to(q.dtype).view(4, 1, 1), k, v, lambda s, b, h, i, j: s / sizes[h])
    q[0, 0], q[0, 1, 0, 3] = 0, math.nan
    out = pliant.flex_attention(q, k, v, enable_gqa=True, kernel_options=float8.options)
    assert out.isnan().any(-1).flatten().tolist() == [False, True, False, False]


def test_float8_under_an_index_mask(float8, keys_read):
    q, k, v = float8.inputs(1, 4, 2, 100, 32, kv_heads=1)
    options = indexed(drawn((1, 1, 2, 9), 25, q.device), 100, 4, 4)
    check_forward(float8, q, k.to(E4M3), v.to(E4M3), None, options["visible"], block_mask=options["block_mask"])
    assert [key.dtype for key in keys_read] == [E4M3]


@pytest.mark.parametrize(("q_len", "width", "softmax"), [(100, 32, True), (1, 24, True), (1, 32, False)])
def test_float8_is_converted_for_many_queries_odd_rows_or_no_softmax(backend, keys_read, q_len, width, softmax):
    q, k, v = backend.inputs(1, 1, q_len, 100, width)
    attend = lambda *x: pliant.flex_attention(q, *x, kernel_options=backend.options, softmax=softmax)
    k, v = k.to(E4M3), v.to(E4M3)
    assert torch.equal(attend(k, v), attend(k.to(q.dtype), v.to(q.dtype)))
    assert {key.dtype for key in keys_read} == {q.dtype}


@pytest.mark.parametrize("kind", ["float8", "float8 latent", "unscaled float8"])
def test_a_float8_cache_is_read_in_place(float8, keys_read, fixed_shapes, monkeypatch, kind):
    if IS_INTERPRETED:
        monkeypatch.setattr(step, "card_reads", lambda pool: True)
    server = Server(float8, kind)
    server.run({"a": 40, "b": 20})
    server.run({"b": 1, "a": 1}, score_mod=slanted)
    attend_to_picks(server, {"b": 5, "a": 2}, 8, True)
    assert {key.untyped_storage().data_ptr() for key in keys_read} == {server.cache._keys.data_ptr()}


# ---- Few tiles of queries


@pytest.fixture
def shapes_run(monkeypatch):
    """The splits and the tile's height in each forward pass that may split its keys."""
    shapes, run = [], passes.Decoding.__call__
    record = lambda self, x: shapes.append((self.splits, self.attend.static.outer.value)) or run(self, x)
    monkeypatch.setattr(passes.Decoding, "__call__", record)
    return shapes


@pytest.fixture
def any_keys_are_many(gpu, monkeypatch):
    monkeypatch.setattr(triton, "_MANY_KEYS", 1)
    if IS_INTERPRETED:
        monkeypatch.setattr(gpu, "chip", gpu.chip._replace(multiprocessors=16))


@pytest.mark.parametrize(("group", "block_size"), [(1, 128), (3, 128), (2, (256, 16)), (2, (50, 64))], ids=str)
def test_a_chunk_splits_its_keys(backend, any_keys_are_many, shapes_run, group, block_size):
    window = lambda b, h, i, j: (j <= i + 400) & (j > i + 100)
    check_forward(backend, *backend.inputs(1, group, 270, 670, 32, kv_heads=1), slanted, window, block_size)
    assert shapes_run[0][0] > 1


def test_each_tile_of_a_chunk_reads_only_its_own_keys(backend, any_keys_are_many):
    q, k, v = backend.inputs(1, 3, 256, 256, 16, kv_heads=1)
    mask = pliant.create_block_mask(lambda b, h, i, j: i // 128 == j // 128, None, None, 256, 256, q.device)
    v[:, :, 128:] = math.nan
    out = pliant.flex_attention(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=backend.options)
    assert out[:, :, :128].isfinite().all() and out[:, :, 128:].isnan().all()


def test_random_calls_with_split_keys(backend, any_keys_are_many):
    fixed = {"widths": (32, 32), "q_len": st.integers(65, 300), "mask": "band", "block_size": (128, 128)}
    fixed |= {"has_sinks": st.booleans(), "dropout_p": 0.5}
    strategy = cases(backend.dtypes[1:] if IS_INTERPRETED else backend.dtypes[:1], 300, 2, **PLAIN | fixed)
    try_cases(backend, strategy, 1 if IS_INTERPRETED else 25)


@on_a_card
def test_a_chunk_over_a_long_context_splits_by_itself(backend, shapes_run):
    inputs = backend.inputs(1, 8, 256, 4200, 128, kv_heads=1)
    check(backend._replace(name="AUTO"), *inputs, sinks=backend.randn(8, dtype=torch.float32))
    assert shapes_run and all(splits > 1 for splits, _ in shapes_run)


@pytest.mark.parametrize(("q_len", "width", "is_masked"), [(16, 128, False), (13, 128, True), (20, 64, True)])
def test_draft_tokens_of_a_group_share_a_tile(backend, gpu, shapes_run, q_len, width, is_masked):
    mask_mod = (lambda b, h, i, j: (j <= i + 280) & (j // 16 % 3 > 0)) if is_masked else None
    check_forward(backend, *backend.inputs(1, 16, q_len, 300, width, kv_heads=2), None, mask_mod, (128, 16))
    assert shapes_run[0][1] == 128 or gpu.chip.target.arch != 90


@pytest.mark.parametrize(("heads", "is_masked"), [(128, False), (70, True), (16, False)])
def test_latent_decoding(backend, heads, is_masked):
    q, k, other = backend.inputs(1, heads, 1, 200, 576, kv_heads=1)
    mask_mod = (lambda b, h, i, j: (j < 190) & (j // 16 % 3 > 0)) if is_masked else None
    for v in (k[..., :512], other[..., :512])[: 1 + is_masked]:
        check_forward(backend, q, k, v, None, mask_mod, 16)


def test_latent_decoding_in_float8(float8, keys_read):
    q, k, _ = float8.inputs(1, 64, 1, 200, 576, kv_heads=1)
    k = k.to(E4M3)
    check_forward(float8, q, k, k[..., :512])
    assert [key.dtype for key in keys_read] == [E4M3]


# ---- Page tables. In a `Batch`, every slot without a token is NaN, and every unused page number is junk.

MIX = [1, 20, 0, 4, 1], [300, 170, 50, 33, 0]  # new tokens, and all tokens
STRIDES = {"slots": (0, 1, 2, 3), "heads": (0, 2, 1, 3), "heads first": (2, 0, 1, 3)}


def reads_only(pool, keys):
    return {key.data_ptr() for key in keys} == {pool.data_ptr()}


@pytest.mark.usefixtures("fixed_shapes")
@pytest.mark.parametrize(("page_size", "order"), [(16, "slots"), (16, "heads"), (1, "slots"), (200, "heads first")])
def test_pages_are_read_where_they_lie(backend, keys_read, page_size, order):
    batch, back = Batch(backend, *MIX, page_size), torch.tensor(STRIDES[order]).argsort().tolist()
    pools = [pool.permute(STRIDES[order]).contiguous().permute(back) for pool in batch.pools]
    mods = {"score_mod": slanted, "sinks": backend.randn(4)}
    batch.check(batch.attend(pools, **mods), **mods)
    assert reads_only(pools[0], keys_read)


@pytest.mark.usefixtures("fixed_shapes")
@pytest.mark.parametrize("counts", [[1, 1], [260, 40]], ids=str)
def test_rows_of_single_tokens_and_of_long_chunks_follow_the_table(backend, keys_read, counts):
    batch, window = Batch(backend, counts, [290, 131], tokens=sum(counts)), masks.window(140)
    batch.table[1, :2], batch.keys[1][:, :32] = batch.table[0, 0], batch.keys[0][:, :16].repeat(1, 2, 1, 1)
    batch.check(batch.attend(mask_mod=window), mask_mod=window)
    assert reads_only(batch.pools, keys_read)


@pytest.mark.usefixtures("fixed_shapes")
def test_float8_pages(float8, keys_read, monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(gathering, "card_reads", lambda pool: True)
    batch = Batch(float8, *MIX)
    batch.keys, pools = [x.to(E4M3).to(x.dtype) for x in batch.keys], batch.pools.to(E4M3)
    batch.check(batch.attend(pools))
    assert reads_only(pools, keys_read)


@pytest.mark.usefixtures("fixed_shapes")
@pytest.mark.parametrize("page", [-1, 10**6])
def test_a_page_out_of_range_is_never_read(backend, monkeypatch, page):
    monkeypatch.setattr(plans, "raises_on", lambda device: False)
    monkeypatch.setattr(dense, "raises_on", lambda device: False)
    batch, window = Batch(backend, *MIX), masks.window(280)
    batch.table[0, 0] = page
    batch.check(batch.attend(mask_mod=window), mask_mod=window)
    assert batch.attend()[0].isnan().flatten(1).any(1).nonzero().tolist() == [[0]]


@pytest.mark.usefixtures("fixed_shapes")
def test_a_pass_that_cannot_follow_the_table_gathers(backend, keys_read):
    batch, sinks = Batch(backend, *MIX), backend.randn(4).requires_grad_()
    batch.check([x.detach() for x in batch.attend(sinks=sinks)], sinks=sinks.detach())
    batch.check(batch.attend([pool.mT.contiguous().mT for pool in batch.pools]))
    assert keys_read and all(key.shape[2] == batch.table.shape[1] * 16 for key in keys_read)


@pytest.mark.usefixtures("fixed_shapes")
def test_a_single_token_in_a_wide_row_has_full_blocks(backend):
    """Were the row's padding hidden, every tile would pay for the mask."""
    batch = Batch(backend, [1, 20], [256, 20])
    with mock.patch.object(layouts, "check_call", wraps=layouts.check_call) as check_call:
        batch.attend()
    mask = check_call.call_args.args[4]
    assert mask.shape[2] > 1 and mask.full_kv_num_blocks[0, 0].tolist() == [2] and not mask.kv_num_blocks[0].any()
