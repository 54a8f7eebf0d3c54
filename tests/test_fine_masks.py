"""Masks that are finer than a tile: small tiles, shared tiles, and other orders of the tokens."""

import math

import pytest
import torch
from conftest import HALF_DTYPES, NEEDS_GPU, NEEDS_HOPPER, Backend, on_hopper
from hopper_stand_in import backward_of, hopper_card
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import check
from random_attention import deterministic
from random_mods import seeded

import pliant
from pliant.attention import check_call
from pliant.backends import hopper, plans, retiling
from pliant.backends.hopper import fine_masks
from pliant.inspection.explanation import specified
from pliant.sparsity import tile_counts
from pliant.sparsity.lists import blocks_of
from pliant.sparsity.tile_map import unpack_planes
from pliant.sparsity.token_order import Region, TokenOrder

HOPPER, TRITON = (Backend(name, "cuda", HALF_DTYPES) for name in ("FLASH", "TRITON"))


def image(columns, reach=3, text=0):
    """A window on a grid, which comes after some text. The text sees all, and all see it."""

    def is_near(b, h, q, k):
        i, j = q - text, k - text
        is_close = ((i // columns - j // columns).abs() <= reach) & ((i % columns - j % columns).abs() <= reach)
        return is_close | (q < text) | (k < text)

    return is_near


def dilated(step, reach):
    return lambda b, h, q, k: ((q - k).abs() < reach) & ((q - k) % step == 0)


def window(size):
    return lambda b, h, q, k: (q >= k) & (q - k < size)


def spec_of(mask_mod, length, width=64, heads=16, block_size=128, **options):
    x = torch.zeros((), dtype=torch.bfloat16).expand(2, heads, length, width)
    mask = pliant.create_block_mask(mask_mod, None, None, length, length, "cpu", block_size)
    with hopper_card():
        return specified(check_call(x, x, x, options.pop("score_mod", None), mask, **options))


def choice_for(*arguments, **options):
    return fine_masks.cheapest_count(spec_of(*arguments, **options)[0])


@given(
    st.integers(0, 300), st.integers(1, 70), st.integers(17, 50), st.integers(0, 300), st.sampled_from([1, 4, 8, 16])
)
def test_an_order_has_every_token_once(start, rows, columns, after, width):
    order = TokenOrder(start + rows * columns + after, Region(start, rows, columns, width), 128 // width)
    tokens = order.tokens("cpu")
    assert tokens[tokens >= 0].sort().values.tolist() == list(range(order.length))
    assert order.padded_length % 128 == 0 and (tokens[order.padded_length :] < 0).sum() >= 128
    assert (tokens[order.padded_length :] < 0).all()
    runs = tokens[: order.padded_length].view(-1, 16)
    assert (runs[runs[:, 0] < 0] < 0).all()  # kernels find a run by its first token


SPELLINGS = {
    "divisions": image(128, 6),
    "bits": lambda b, h, q, k: (((q >> 7) - (k >> 7)).abs() <= 6) & (((q & 127) - (k & 127)).abs() <= 6),
    "a difference": lambda b, h, q, k: ((q // 128 - k // 128).abs() < 7) & ((q - q // 128 * 128 - k % 128).abs() < 7),
    "the library's": pliant.masks.neighborhood((32, 128), (13, 13)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_grid_is_found_however_it_is_spelled(spelling):
    order, tile, live, _ = choice_for(SPELLINGS[spelling], 4096)
    assert order.grid[:3] == (0, 32, 128) and tile == (64, 64) and live <= 1.02 * 9 * 64 / 4096


def test_a_grid_is_found_between_texts():
    assert choice_for(image(150, 7, text=77), 77 + 150 * 50 + 20).order.grid[:3] == (77, 50, 150)


def test_each_grid_of_one_mod_gets_its_own_order():
    assert [choice_for(image(columns), 8000).order.grid.columns for columns in (80, 100, 125)] == [80, 100, 125]


@pytest.mark.parametrize("mask_mod", [dilated(4, 2048), lambda b, h, q, k: q % 4 == k % 4], ids=["diagonal", "sides"])
def test_a_dilation_is_sorted_by_residue(mask_mod):
    assert choice_for(mask_mod, 8192).order.grid[2:] == (4, 1)


def test_a_video_pairs_its_frames():
    assert choice_for(pliant.masks.neighborhood((16, 48, 48), (7, 15, 15)), 36864, 128).order.pair_rows == 48


def test_an_order_is_taken_only_if_it_clearly_wins():
    assert choice_for(pliant.masks.causal, 8192) is None
    assert choice_for(lambda b, h, q, k: q // 1024 >= k // 1024, 8192) is None
    assert choice_for(window(128), 8192)[:2] == (None, (64, 64))
    assert choice_for(dilated(4, 2048), 8192, dropout_p=0.1).order is None


@pytest.mark.parametrize(("size", "has_two"), [(128, True), (512, False)])
def test_rows_of_few_keys_get_a_kernel_for_their_queries(size, has_two):
    backward = backward_of(spec_of(window(size), 8192)[0])
    assert fine_masks.has_two_kernels(retiling.retiled(backward, fine_masks.cheapest_count(backward))) == has_two


def test_the_part_of_a_mask_that_reads_tensors_is_left_out_of_the_count():
    ids = torch.arange(8192) // 1000
    assert choice_for(lambda b, h, q, k: window(128)(b, h, q, k) & (ids[q] == ids[k]), 8192).tile == (64, 64)
    assert choice_for(lambda b, h, q, k: window(128)(b, h, q, k) | (ids[q] == ids[k]), 8192) is None
    assert choice_for(lambda b, h, q, k: ~(window(8000)(b, h, q - 128, k) & (ids[q] == ids[k])), 8192) is None


TABLES = {
    "divisions": (lambda t: lambda b, h, q, k: t[q // 64, k // 64], (64, 64)),
    "shifts": (lambda t: lambda b, h, q, k: t[q >> 6, k >> 6] & (q >= k), (64, 64)),
    "one index": (lambda t: lambda b, h, q, k: t.view(-1)[q // 64 * 128 + k // 64], (64, 64)),
    "tall blocks": (lambda t: lambda b, h, q, k: t[q // 128, k // 64], (64, 64)),
    "whole tiles": (lambda t: lambda b, h, q, k: t[q // 256, k // 128], None),
    "smaller blocks": (lambda t: lambda b, h, q, k: t[q // 32, k // 64], None),
}


@pytest.mark.parametrize("spelling", TABLES)
def test_a_table_of_small_blocks_is_found_however_it_is_spelled(spelling):
    mod_of, tile = TABLES[spelling]
    count = choice_for(mod_of(torch.rand(128, 128) < 0.1), 4096, 128)
    assert (count and count.tile) == tile


@pytest.mark.parametrize("block_size", [48, 64, 128])
@pytest.mark.parametrize("spelling", TABLES)
def test_a_table_bounds_the_blocks_that_read_one_element(device, spelling, block_size):
    mask_mod = TABLES[spelling][0](torch.rand(128, 128, device=device) < 0.3)
    mask, places = pliant.create_block_mask(mask_mod, None, None, 768, 768, device, block_size), torch.arange(768)
    visible = mask_mod(0, 0, places[:, None].to(device), places.to(device))
    counts = visible.unflatten(1, (-1, block_size)).unflatten(0, (-1, block_size)).sum((1, 3))
    assert torch.equal(mask.to_dense()[0, 0] > 0, counts > 0)
    assert torch.equal(mask.full_kv_num_blocks[0, 0], (counts == block_size**2).sum(1).int())


def test_explain_gives_the_tiles_the_order_and_the_visible_share():
    x = torch.empty(2, 16, 16384, 64, dtype=torch.bfloat16)
    mask = pliant.create_block_mask(image(128, 6), None, None, 16384, 16384, "cpu")
    with hopper_card():
        report = pliant.explain(x, x, x, block_mask=mask, kernel_options=HOPPER.options)
    assert "64 queries by 64 keys, with the tokens in patches of 8 by 8 of a grid of 128 by 128" in str(report)
    assert report.wasted > 0.89 and report.visible["forward"] == pytest.approx(13**2 / 24**2, abs=0.04)


def test_mods_see_the_callers_positions_and_the_masks_own_blocks():
    spec, inputs = spec_of(image(150, 7, text=77), 4597, score_mod=lambda s, b, h, q, k: s + 2.0 * q - k)
    count = fine_masks.cheapest_count(spec)
    inner, tokens = retiling.retiled(spec, count), count.order.tokens("cpu")
    planes = inputs.tiles.planes.clone()
    planes[0, 0, 3], planes[0, 0, 5] = 0, -1  # a row of blocks is skipped, and one is full
    places = torch.arange(inner.extents[2])
    mods = inner.mods(inputs._replace(trace=inputs.trace.reading((tokens, planes))))
    evaluate = mods.evaluator("cpu", {"q": places[:, None], "kv": places, "score": torch.zeros(())})
    q, k = tokens[places][:, None], tokens[places]
    exist = (q >= 0) & (k >= 0)
    expected = exist & (q // 128 != 3) & ((q // 128 == 5) | image(150, 7, text=77)(0, 0, q, k))
    assert torch.equal(evaluate(inner.program.visible), expected)
    assert torch.equal(evaluate(inner.program.score)[exist], (2.0 * q - k)[exist])


@pytest.fixture
def forced(monkeypatch):
    """Makes a small call take a tile, and an order or none. Returns the counts that plans have taken."""
    monkeypatch.setattr(plans, "_MANY_SCORES", 0)
    monkeypatch.setattr(tile_counts, "_LEAST_GAIN", math.inf)
    monkeypatch.setattr(tile_counts, "_counts", tile_counts._counts.__wrapped__)
    taken = []

    def force(tile, is_ordered):
        def choose(spec):
            taken.append(next(x for x in spec.tile_counts if x.tile == tile and (x.order is not None) == is_ordered))
            return taken[-1]

        monkeypatch.setattr(hopper, "cheapest_count", choose)
        return taken

    return force


def chosen_blocks(heads, q_len, kv_len):
    chosen = torch.rand(heads, math.ceil(q_len / 64), math.ceil(kv_len / 64), device="cuda") < 0.2
    return lambda b, h, q, k: chosen[h % heads, q // 64, k // 64]


@on_hopper
@pytest.mark.parametrize("is_repeatable", [False, True])
@pytest.mark.parametrize("widths", [(64, 64), (40, 24), (128, 128), (96, 64), (256, 256)], ids=str)
def test_blocks_of_64(widths, is_repeatable):
    q, k, _ = HOPPER.inputs(2, 20, 1100, 1300, widths[0], kv_heads=10)
    with deterministic(is_repeatable):
        check(HOPPER, q, k, HOPPER.randn(2, 10, 1300, widths[1]), mask_mod=chosen_blocks(20, 1100, 1300), block_size=64)


@pytest.mark.parametrize("backend", [pytest.param(HOPPER, marks=NEEDS_HOPPER), pytest.param(TRITON, marks=NEEDS_GPU)])
def test_usual_blocks_are_cut_by_their_mod(backend, monkeypatch):
    monkeypatch.setattr(plans, "_MANY_SCORES", 0)
    inputs, chosen = backend.inputs(2, 4, 1100, 1300, 128), torch.rand(4, 18, 21, device="cuda") < 0.2
    by_table = lambda b, h, q, k: chosen[h, q // 64, k // 64]
    for mask_mod in window(60), by_table:
        mask = pliant.create_block_mask(mask_mod, None, 4, 1100, 1300)
        report = pliant.explain(*inputs, block_mask=mask, kernel_options=backend.options)
        assert report.visible["forward"] > 1.5 * (1 - report.wasted)
        check(backend, *inputs, mask_mod=mask_mod, block_mask=mask)
    chosen[:, ::2, ::2] = chosen.flip(0)[:, ::2, ::2]  # a partial block follows its table, and the others stay
    live, full = (x.bool() for x in unpack_planes(blocks_of(mask, (1100, 1300)).tiles.planes[0], 11))
    visible = lambda b, h, q, k: live[h, q // 128, k // 128] & (full[h, q // 128, k // 128] | by_table(b, h, q, k))
    check(backend, *inputs, block_mask=mask, visible=visible)


@on_hopper
def test_four_heads_share_a_tile(forced):
    forced((64, 64), False)
    inputs, sinks = HOPPER.inputs(2, 8, 1100, kv_heads=2), torch.randn(8, device="cuda")
    mask = pliant.create_block_mask(window(100), None, None, 1100, 1100)
    assert "in 4 heads" in pliant.explain(*inputs, None, mask, enable_gqa=True).kernels["forward"]
    check(HOPPER, *inputs, lambda s, b, h, q, k: s * (h + 1) / 4, window(100), block_mask=mask, sinks=sinks)


@on_hopper
@pytest.mark.parametrize("width", [64, 128])
def test_heads_that_share_a_tile_keep_their_own_scores_sinks_and_dropout(forced, width):
    forced((64, 64), False)
    trained, sinks = [torch.randn(8, 300, device="cuda")], torch.randn(8, device="cuda")
    score_mod = lambda s, b, h, q, k, table: s + table[h, (q - k).clamp(0, 299)]
    inputs = HOPPER.inputs(2, 8, 1100, width=width, kv_heads=2)
    check(HOPPER, *inputs, score_mod, window(100), trained=trained, sinks=sinks, dropout_p=0.5, use_lse=True)


ORDERS = {
    "an image": (image(64), 64 * 24),
    "a ragged image between texts": (image(45, text=77), 77 + 45 * 29 + 9),
    "a video": (pliant.masks.neighborhood((5, 16, 24), (3, 5, 5)), 5 * 16 * 24),
    "a dilation": (dilated(3, 700), 1777),
}


@on_hopper
@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize(("width", "tile"), [(64, (64, 64)), (128, (128, 128))], ids=str)
def test_an_order_changes_no_result(forced, name, width, tile):
    taken, (mask_mod, length) = forced(tile, True), ORDERS[name]
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in HOPPER.inputs(2, 12, length, width=width)]
    check(HOPPER, *inputs, mask_mod=mask_mod, sinks=torch.randn(12, device="cuda"), use_lse=True)
    assert taken


@on_hopper
@pytest.mark.parametrize(("width", "is_repeatable"), [(64, True), (128, True), (256, False)])
def test_an_order_with_grouped_heads_and_trained_captures(forced, width, is_repeatable):
    forced((64, 64), True)
    mask_mod, length = ORDERS["a ragged image between texts"]
    score_mod = lambda s, b, h, q, k, by_key, by_query: s * by_query[h, q].sigmoid() + by_key[k] + (q - k) / 1024
    trained = [torch.randn(length, device="cuda"), torch.randn(8, length, device="cuda")]
    with deterministic(is_repeatable):
        check(HOPPER, *HOPPER.inputs(2, 8, length, width=width, kv_heads=2), score_mod, mask_mod, trained=trained)


@on_hopper
@pytest.mark.parametrize("is_ordered", [False, True])
def test_lists_that_are_at_odds_with_their_mod_keep_their_meaning(forced, is_ordered):
    forced((64, 64), is_ordered)
    (mask_mod, length), kinds = ORDERS["a ragged image between texts"], torch.randint(3, (2, 1, 11, 11), device="cuda")
    lists = [x for n in (1, 2) for x in ((kinds == n).sum(-1), (kinds == n).int().argsort(descending=True))]
    mask = pliant.BlockMask.from_kv_blocks(*lists, 128, mask_mod, (length, length))

    def visible(b, h, q, k):
        kind = kinds[b, 0, q // 128, k // 128]
        return (kind == 2) | ((kind == 1) & mask_mod(b, h, q, k))

    inputs = HOPPER.inputs(2, 6, length)
    check(HOPPER, *inputs, block_mask=mask, visible=visible)
    lists[0][0, 0, 4], lists[1][0, 0, 4, 0] = 1, 99
    is_broken = pliant.flex_attention(*inputs, block_mask=mask, kernel_options=HOPPER.options).isnan().all(-1)
    assert is_broken[0, :, 512:640].all() and not is_broken[1].any()


@on_hopper
@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_mask_follows_its_tensors_and_its_numbers(forced, is_ordered):
    forced((64, 64), is_ordered)
    inputs, is_shown, reach = HOPPER.inputs(2, 12, 64 * 24), torch.ones(64 * 24, dtype=torch.bool, device="cuda"), [3]
    mask_mod = lambda b, h, q, k: image(64, reach[0])(b, h, q, k) & is_shown[k]
    mask = pliant.create_block_mask(mask_mod, None, None, 64 * 24, 64 * 24)
    for _ in range(3):
        check(HOPPER, *inputs, mask_mod=mask_mod, block_mask=mask)
        is_shown.bernoulli_(0.9)
        reach[0] = max(reach[0] - 1, 2)


@on_hopper
def test_an_order_needs_no_synchronisation_and_replays_in_a_graph(forced):
    forced((64, 64), True)
    (mask_mod, length), graph = ORDERS["a ragged image between texts"], torch.cuda.CUDAGraph()
    inputs = HOPPER.inputs(2, 12, length)
    new_mask = lambda: pliant.create_block_mask(mask_mod, None, None, length, length)
    attend = lambda: pliant.flex_attention(*inputs, block_mask=new_mask(), kernel_options=HOPPER.options)
    attend()
    with torch.cuda.graph(graph):  # which would fail at a synchronisation
        out = attend()
    inputs[0].normal_()
    graph.replay()
    assert torch.equal(out, attend())


@on_hopper
def test_random_grids(forced):
    taken = forced((64, 64), True)

    @settings(seeded("PLIANT_CASES", 12), phases=[Phase.generate])
    @given(st.integers(60, 130), st.integers(18, 24), st.integers(0, 140), st.integers(0, 59), st.integers(1, 3))
    def holds(columns, rows, text, after, reach):
        inputs = HOPPER.inputs(1, 4, text + columns * rows + after)
        check(HOPPER, *inputs, mask_mod=image(columns, reach, text))

    holds()
    assert len({x.order for x in taken}) > 1
