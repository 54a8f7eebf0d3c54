"""The Hopper kernel's paths for serving: tiles of several heads, latent attention, and gathered keys."""

import contextlib
import math

import pytest
import torch
from conftest import NEEDS_HOPPER, Backend
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_accurate, check, contestants, tensors_of
from random_attention import cases, inputs, masking, settings_of
from random_mods import seeded
from test_random_attention import PLAIN, try_cases
from test_serving import assert_matches
from test_serving_packed import Batch, slanted
from test_triton import check_forward
from variations import drawn, indexed

import pliant
from pliant import masks
from pliant.backends import packed_heads
from pliant.backends.hopper import launch
from pliant.errors import BackendError
from pliant.serving import PagedCache, Step

pytestmark = NEEDS_HOPPER
HOPPER = Backend("FLASH", "cuda", (torch.bfloat16, torch.float16))
AUTO = HOPPER._replace(name="AUTO")


@pytest.fixture
def launches(monkeypatch):
    """The queries in a tile and the keys' address, for each launch of a Hopper kernel."""
    seen, run = [], launch.Launch.__call__

    def record(self, stream, inputs, values):
        seen.append((self.lists.tiling[0], inputs.key.data_ptr()))
        run(self, stream, inputs, values)

    monkeypatch.setattr(launch.Launch, "__call__", record)
    return seen


@pytest.fixture
def any_tiles_are_many(monkeypatch):
    monkeypatch.setattr(packed_heads, "FEW_TILES", 0)


def check_inference(q, k, v, score_mod=None, mask_mod=None, **options):
    ours, dense = contestants(HOPPER, q, k, v, score_mod, mask_mod, **options)
    tensors = tensors_of(q, k, v, options)
    ways = ours(*tensors), dense(*[x.double() for x in tensors]), dense(*tensors)
    for name, *results in zip(("out", "lse"), *ways, strict=True):
        assert_accurate(name, *results, q.dtype)


def by_head_and_distance(s, b, h, i, j):
    return s * (1 + h % 5 / 2) + (i - j).abs() * (b + 1) / 64


# ---- Tiles of several heads


@pytest.mark.parametrize(("q_len", "width", "height"), [(16, 128, 16), (13, 128, 16), (32, 64, 32), (50, 256, 64)])
def test_draft_tokens_of_a_group_share_a_tile(launches, q_len, width, height):
    q, k, v = AUTO.inputs(35, 16, q_len, 300, width, kv_heads=2)
    check_forward(AUTO, q, k, v, by_head_and_distance, lambda b, h, i, j: j <= i + 280 - 9 * b)
    assert launches == [(height, k.data_ptr())]


def test_few_tiles_and_blocks_that_lie_apart_are_left_to_triton(launches):
    check_forward(AUTO, *AUTO.inputs(32, 16, 16, 300, 64, kv_heads=2))
    check_forward(AUTO, *AUTO.inputs(35, 16, 16, 300, 64, kv_heads=2), None, lambda b, h, i, j: j // 16 % 3 > 0, 16)
    assert not launches


def test_random_calls_in_tiles_of_several_heads(any_tiles_are_many, launches):
    fixed = {"widths": (32, 32), "q_len": st.integers(25, 32), "group": st.sampled_from([4, 8]), "mask": "documents"}
    fixed |= {"has_sinks": st.booleans(), "dropout_p": 0.5, "score": "matrix"}
    try_cases(HOPPER, cases(HOPPER.dtypes[:1], 300, 2, **PLAIN | fixed), 15)
    assert 32 in dict(launches)


# ---- Latent attention


def latent(batch, heads, q_len, kv_len, widths=(576, 512), kv_heads=1, dtype=None):
    q, k, _ = HOPPER.inputs(batch, heads, q_len, kv_len, widths[0], kv_heads=kv_heads, dtype=dtype)
    return q, k, k[..., : widths[1]]


@pytest.mark.parametrize(("batch", "kv_len"), [(40, 1), (40, 200), (150, 128)])
def test_latent_decoding(launches, batch, kv_len):
    q, k, v = latent(batch, 128, 1, kv_len)
    check_forward(AUTO, q, k, v)
    assert launches == [(1, k.data_ptr())]


@pytest.mark.parametrize(("widths", "dtype"), [((576, 512), torch.bfloat16), ((296, 256), torch.float16)], ids=str)
def test_latent_attention_with_mods_and_sinks(widths, dtype):
    q, k, v = latent(3, 128, 5, 333, widths, kv_heads=2, dtype=dtype)
    q, sinks = 3 * q.transpose(1, 2).contiguous().transpose(1, 2), HOPPER.randn(128, dtype=torch.float32)
    mask_mod = lambda b, h, i, j: (j < 80 * i - 20 * b) & (j != 70)
    for block_size in 64, (2, 48):
        check_inference(q, k, v, by_head_and_distance, mask_mod, sinks=sinks, block_size=block_size)


def test_latent_attention_without_softmax():
    check_inference(*latent(2, 64, 2, 100), lambda s, *_: torch.sigmoid(s), lambda b, h, i, j: j > i, softmax=False)


def test_values_that_only_look_like_a_view_are_left_to_triton(launches):
    (q, k, _), (_, _, v) = latent(40, 128, 1, 70), latent(40, 128, 1, 70)
    check_forward(AUTO, q, k, v)
    assert not launches


@pytest.mark.parametrize(("slices", "block_size", "count"), [((2, 1), 1, 200), ((1, 2), 7, 19)], ids=str)
def test_each_token_picks_its_latent_keys(slices, block_size, count):
    q, k, v = latent(2, 128, 45, 300, kv_heads=slices[1])
    indices = drawn((*slices, 45, count), -(-300 // block_size), q.device)
    indices[0, 0, 3] = -1
    mask = indexed(indices, 300, 128, block_size, lambda b, h, i, j: (i + b + h + j) % 5 > 0)
    check_inference(q, k, v, by_head_and_distance, **mask)
    check_inference(q, k[:1], v[:1], by_head_and_distance, **mask)


def test_random_latent_calls():
    fixed = {"widths": (576, 576), "q_len": st.integers(1, 9), "group": st.sampled_from([64, 128]), "scale": None}
    fixed |= {"mask": st.sampled_from([None, "gathered", "indices"]), "score": st.sampled_from([None, "relative"])}
    ran = []

    @seeded("PLIANT_CASES", 25)
    @given(cases(HOPPER.dtypes[:1], 300, 2, **fixed, dropout_p=0.0, layouts=(None, None, None)))
    def check_case(case):
        torch.manual_seed(case.seed)
        (q, k, _), mask = inputs(HOPPER, case), masking(case, "cuda")
        with contextlib.suppress(BackendError):  # of a list for each head
            check_inference(q, k, k[..., :512], **mask, **settings_of(HOPPER, case))
            ran.append(case.mask)

    check_case()
    assert set(ran) == {None, "gathered", "indices"}


def test_unlisted_latent_keys_may_hold_anything_and_an_entry_past_them_is_nan():
    q, k, v = latent(1, 64, 3, 64)
    indices = drawn((1, 1, 3, 70), 30, q.device) * 2 + 1
    attend = lambda: pliant.flex_attention(
        q, k, v, None, pliant.create_index_mask(indices, 64), enable_gqa=True, kernel_options=HOPPER.options
    )
    clean = attend()
    k[:, :, ::2], indices[0, 0, 1, 66] = math.nan, 2**31
    out = attend()
    assert torch.equal(out[:, :, ::2], clean[:, :, ::2]) and out[:, :, 1].isnan().all()


def test_a_latent_forward_pass_here_has_its_backward_pass_in_triton(launches):
    q, k, v = latent(1, 128, 40, 100)
    check(AUTO, q, k, v, **indexed(drawn((1, 1, 40, 90), 100, q.device), 100, 128), use_lse=True)
    assert set(launches) == {(1, k.data_ptr())}


# ---- Pages. In a `Batch`, every slot without a token is NaN, and every unused page number is junk.

MIX = [1, 150, 0, 4, 1], [300, 170, 50, 33, 0]  # new tokens, and all tokens


@pytest.mark.parametrize(("page_size", "width"), [(16, 128), (1, 72), (200, 256)])
def test_a_mix_is_read_from_its_pages_in_tiles_of_several_heads(any_tiles_are_many, launches, page_size, width):
    batch = Batch(AUTO, *MIX, page_size, tokens=170, shape=(8, 2, width))
    mods = {"score_mod": slanted, "sinks": AUTO.randn(8)}
    for pools in batch.pools, batch.pools.transpose(2, 3).contiguous().transpose(2, 3):
        batch.check(batch.attend(pools, **mods), **mods)
        assert launches.pop() == (32, pools.data_ptr())


def test_tiles_that_share_a_head_of_keys_follow_the_table(any_tiles_are_many, launches):
    batch = Batch(AUTO, *MIX, tokens=170, shape=(24, 3, 64))
    batch.check(batch.attend(score_mod=slanted), score_mod=slanted)
    assert launches == [(32, batch.pools.data_ptr())]


def test_long_chunks_follow_the_table(any_tiles_are_many, launches):
    batch, window = Batch(AUTO, [260, 40], [290, 131], shape=(3, 1, 64)), masks.window(140)
    batch.check(batch.attend(mask_mod=window), mask_mod=window)
    assert launches == [(128, batch.pools.data_ptr())]


@pytest.mark.parametrize("page", [-1, 10**6])
def test_a_page_out_of_range_is_never_read(page):
    batch, window = Batch(HOPPER, *MIX), masks.window(280)
    batch.table[0, 0] = page
    batch.check(batch.attend(mask_mod=window), mask_mod=window)
    assert batch.attend()[0].isnan().flatten(1).any(1).nonzero().tolist() == [[0]]


@pytest.mark.parametrize(
    ("heads", "options", "height"),
    [(4, {"head_size": 128}, 32), (64, {"head_size": 576, "value_size": 512, "latent": True}, 1)],
    ids=["plain", "latent"],
)
def test_a_step_replays_over_scattered_pages(any_tiles_are_many, launches, heads, options, height):
    cache = PagedCache(20, 16, max_length=200, kv_heads=1, dtype=torch.bfloat16, device="cuda", **options)
    step, width, value_size = Step(cache, 2, 70, packed=True), options["head_size"], options.get("value_size")
    q, k, v = (AUTO.randn(70, n, width) for n in (heads, 1, 1))
    v = k[..., :value_size] if value_size else v
    history = dict.fromkeys("ab", (k[:0], v[:0]))

    def layer():
        step.append(k, None if value_size else v)
        return step.attend(q, step.block_mask(), score_mod=slanted)

    for name in history:
        cache.reserve(name)
    step.plan({})
    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer()
    for counts in {"a": 60, "b": 9}, {"b": 69, "a": 1}, {"a": 70}, {"a": 1, "b": 1}:
        q.normal_(), k.normal_(), v.normal_(), step.plan(counts), graph.replay()
        parts = [x[: sum(counts.values())].split(list(counts.values())) for x in (out, q, k, v)]
        for b, (name, got, query, *new) in enumerate(zip(counts, *parts, strict=True)):
            history[name] = [torch.cat(pair) for pair in zip(history[name], new, strict=True)]
            assert_matches(*(x.transpose(0, 1)[None] for x in (got, query, *history[name])), slanted, b=b)
    assert set(launches) == {(height, cache._keys.data_ptr())}
