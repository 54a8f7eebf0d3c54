"""What is particular to the Triton back end. Runs on a GPU, or, through `test_triton_interpreted.py`, on the CPU."""

import math
import os
from unittest import mock

import pytest
import test_attention
import test_mods
import torch
from conftest import HAS_GPU, Backend
from oracle import assert_accurate, check, dense_attention, grid
from test_masks import blocks_of, hard_mods

import pliant
from pliant.backends import plans
from pliant.errors import BackendError
from pliant.sparsity import build, lists

pytest.importorskip("triton")
from triton_stand_ins import Interpreter, complete_the_interpreter

from pliant.backends.triton import tilings
from pliant.runtime import triton_launcher, tuner
from pliant.sparsity import triton_builder

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [] if IS_INTERPRETED else [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
on_a_card = pytest.mark.skipif(IS_INTERPRETED, reason="needs a GPU")
if IS_INTERPRETED:
    complete_the_interpreter()

causal = lambda b, h, q, k: q >= k


@pytest.fixture
def backend():
    if IS_INTERPRETED:
        with Interpreter().installed():
            yield Backend("TRITON", "cpu", (torch.float16, torch.float32))  # it cannot multiply bfloat16
    else:
        yield Backend("TRITON", "cuda", (torch.bfloat16, torch.float32))


@pytest.fixture
def decoding(backend):
    return backend._replace(name="TRITON_DECODE")


@pytest.fixture
def gpu(backend):
    return triton_launcher.gpu_of(backend.randn(0).device)


@pytest.fixture
def launched(gpu, monkeypatch):
    """The kernels launched since it was last cleared."""
    kernels, launch = [], gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda kernel, *rest: kernels.append(kernel) or launch(kernel, *rest))
    return kernels


def check_forward(backend, q, k, v, score_mod=None, mask_mod=None, block_size=128, block_mask=None):
    build = lambda: pliant.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], q.device, block_size)
    mask = mask_mod and build() if block_mask is None else block_mask
    request = pliant.AuxRequest(lse=True, max_scores=True)
    out, aux = pliant.flex_attention(
        q, k, v, score_mod, mask, enable_gqa=True, kernel_options=backend.options, return_aux=request
    )
    exact = dense_attention(q.double(), k.double(), v.double(), score_mod, mask_mod)
    plain = dense_attention(q, k.to(q.dtype), v.to(q.dtype), score_mod, mask_mod)
    for row in zip(("out", "lse", "max"), (out, *aux), exact, plain, strict=True):
        assert_accurate(*row, q.dtype)


SHARED = [
    (test_attention.test_lengths, 129, 63, 64),
    (test_attention.test_a_row_that_sees_nothing_is_exactly_zero,),
    (test_attention.test_a_nan_stays_in_its_row,),
    (test_attention.test_statistics_without_autograd,),
]
only_interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="on a GPU, the whole of the shared suite runs")


@only_interpreted
@pytest.mark.parametrize("name", test_mods.MODS)
def test_the_mod_language(backend, name):
    test_mods.check_mods(backend, [test_mods.MODS[name]], torch.float32)


@only_interpreted
@pytest.mark.parametrize("case", SHARED, ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]))
def test_a_quick_part_of_the_shared_suite(backend, case):
    case[0](backend, *case[1:])


def test_a_broken_list_and_a_poisoned_mask_leave_nan(backend, decoding):
    q, k, v = backend.inputs(1, 1, 80)
    counts, indices = (torch.tensor([[x]], device=q.device) for x in ([1, 1], [[0, 1], [2, 1]]))
    ids = torch.zeros(15, device=q.device)
    mask = pliant.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=40, mask_mod=lambda b, h, i, j: ids[i] <= j)
    with (
        mock.patch.object(lists, "raises_on", lambda _: False),
        mock.patch.object(plans, "raises_on", lambda _: False),
    ):
        for forced in backend, decoding:
            out = pliant.flex_attention(q, k, v, block_mask=mask, kernel_options=forced.options)
            assert out.isnan().all(-1).flatten().tolist() == [False] * 15 + [True] * 65


@pytest.mark.parametrize("widths", [(1, 3), (20, 40), (96, 80), (192, 128), (256, 256), (576, 512)], ids=str)
def test_head_sizes(backend, widths):
    q, k, _ = backend.inputs(1, 1, 70, 90, widths[0])
    check(backend, q, k, backend.randn(1, 1, 90, widths[1]), mask_mod=causal)


def test_what_it_declines(backend, decoding):
    attend = lambda forced, inputs: pliant.flex_attention(*inputs, kernel_options=forced.options)
    with pytest.raises(BackendError, match="end at 576"):
        attend(backend, backend.inputs(width=584))
    with pytest.raises(BackendError, match=r"not torch\.float64"):
        attend(backend, backend.inputs(dtype=torch.float64))
    with pytest.raises(BackendError, match="at most 128 queries"):
        attend(decoding, backend.inputs(q_len=129))


def test_groups_broadcast_keys_and_odd_layouts(backend):
    q, k, v = backend.inputs(2, 3, 66, 70, 16, kv_heads=1, dtype=torch.float32)
    misaligned = torch.nn.functional.pad(k[:1], (1, 2))[..., 1:-2]
    mask_mod = lambda b, h, i, j: i + 10 * h + 5 * b >= j
    check(backend, q.mT.contiguous().mT, misaligned, v[:1], lambda s, b, h, i, j: s * (1 + h), mask_mod, use_lse=True)


@pytest.mark.parametrize("block_size", [(9, 3), 32, (200, 48)], ids=str)
def test_tiles_that_do_not_match_the_blocks(backend, block_size):
    mask_mod = lambda b, h, q, k: (q >= k) & (q - k < 90) & (q != 7)
    check(backend, *backend.inputs(1, 1, 210, width=16), mask_mod=mask_mod, block_size=block_size)


TRAINED = {
    "by diagonal": ((21,), lambda s, b, h, q, k, t: s + t[(q - k).clamp(-10, 10) + 10]),
    "by query and by key": ((200,), lambda s, b, h, q, k, t: torch.tanh(s * t[q]) + t[k]),
    "by both and by neither": ((140, 200), lambda s, b, h, q, k, t: s * t[0, h] + t[q, k]),
    "by the score": ((2,), lambda s, b, h, q, k, t: s + t[(s > 100).long()] * s),
}


@pytest.mark.parametrize("name", TRAINED)
def test_gradients_of_captures(backend, name):
    shape, score_mod = TRAINED[name]
    table = backend.randn(*shape, dtype=torch.float32)
    check(backend, *backend.inputs(1, 1, 140, 200, 16), score_mod, trained=[table], use_lse=True)


def test_dropout_sinks_and_repeatable_gradients_together(backend, decoding):
    score_mod = lambda s, b, h, q, k, t: s * (1 + t[h] / 8) + t[(q - k).clamp(-10, 10) + 10]
    backend, decoding = (x._replace(dtypes=(torch.float32,)) if IS_INTERPRETED else x for x in (backend, decoding))
    table, sinks = backend.randn(21, dtype=torch.float32), backend.randn(2, dtype=torch.float32) + 3
    extras = {"sinks": sinks, "dropout_p": 0.3, "use_lse": True}
    check(decoding, *backend.inputs(1, 2, 11, 150, 16, kv_heads=1), None, causal, block_size=16, **extras)
    torch.use_deterministic_algorithms(True)
    try:
        check(backend, *backend.inputs(1, 2, 70, 90, 16, kv_heads=1), score_mod, causal, trained=[table], **extras)
    finally:
        torch.use_deterministic_algorithms(False)


DECODING = {  # batch, heads, heads of keys, queries, keys
    "one token": (1, 8, 2, 1, 1000),
    "a group of seven": (1, 7, 1, 3, 300),
    "several tiles of rows": (1, 5, 1, 30, 200),
    "fewer keys than splits": (1, 2, 2, 1, 1),
}


@pytest.mark.parametrize("name", DECODING)
def test_decoding(decoding, name):
    batch, heads, kv_heads, q_len, kv_len = DECODING[name]
    inputs = decoding.inputs(batch, heads, q_len, kv_len, kv_heads=kv_heads)
    check_forward(decoding, *inputs)
    window = lambda b, h, q, k: (k <= q + kv_len - q_len) & (k > q + kv_len - q_len - 280)
    check_forward(decoding, *inputs, lambda s, b, h, q, k: s + (k - kv_len) * (h + 1) / 256, window)


def test_decoding_under_masks_that_differ_by_head_and_by_query(decoding):
    inputs = decoding.inputs(2, 4, 5, 400, 24, kv_heads=2)
    check_forward(decoding, *inputs, mask_mod=lambda b, h, q, k: (k < 130 * h + b) & (q != 3))
    check_forward(decoding, *inputs, mask_mod=lambda b, h, q, k: k // 50 == q, block_size=(2, 50))
    check_forward(decoding, *inputs, mask_mod=lambda b, h, q, k: (k // 16 + h) % 3 == q, block_size=(2, 16))


@pytest.mark.parametrize("block_size", [16, 96])
def test_decoding_puts_tiles_together_from_scattered_blocks(decoding, block_size):
    q, k, v = decoding.inputs(2, 4, 2, 1003, 16, kv_heads=2)
    owner = torch.randint(3, (63,), device=q.device).index_fill(0, torch.tensor(1002 // block_size, device=q.device), 1)
    mask_mod = lambda b, h, i, j: (owner[j // block_size] == b) & (j % 300 != i)
    check_forward(decoding, q, k, v, lambda s, b, h, i, j: s + j / 512, mask_mod, block_size)

    mask = pliant.create_block_mask(mask_mod, 2, None, 2, 1003, q.device, block_size)
    v[0, :, owner[torch.arange(1003, device=q.device) // block_size] != 0] = math.nan  # which shows if it is read
    out = pliant.flex_attention(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=decoding.options)
    assert out.isfinite().all()


def test_decoding_with_and_without_splits(decoding, gpu, monkeypatch):
    for multiprocessors in 1, 70:
        monkeypatch.setattr(gpu, "chip", gpu.chip._replace(multiprocessors=multiprocessors))
        q, k, _ = decoding.inputs(1, 8, 1, 2500, 16, kv_heads=4 if multiprocessors == 1 else 2)
        check_forward(decoding, q, k, decoding.randn(*k.shape[:3], 136), lambda s, b, h, i, j: s + j / 64)


def test_decoding_plans_tell_layouts_apart(decoding):
    q, k, v = decoding.inputs(1, 4, 2, 70, 16, kv_heads=2, dtype=torch.float32)
    shifted = lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for layout in torch.clone, shifted, *(test_attention.LAYOUTS[x] for x in ("length_first", "width_outside")):
        check_forward(decoding, layout(q), k, v)
        check_forward(decoding, q, layout(k), layout(v))
    check_forward(decoding, q[..., :3], k[..., :3], v[..., :5])


def test_a_nan_survives_the_merge_and_stays_in_its_row(decoding):
    q, k, v = decoding.inputs(1, 4, 1, 500, kv_heads=2)
    k[0, 1, 444, 0] = math.nan
    out, lse = pliant.flex_attention(q, k, v, enable_gqa=True, return_lse=True, kernel_options=decoding.options)
    assert out.isnan().all(-1).flatten().tolist() == lse.isnan().flatten().tolist() == [False, False, True, True]


@on_a_card
def test_short_queries_go_to_decoding_by_themselves(backend, launched):
    pliant.flex_attention(*backend.inputs(q_len=4, kv_len=900))
    assert [kernel.name for kernel in launched] == ["attend_to_split", "merge"]


def test_a_growing_cache_keeps_its_kernels(decoding, gpu, launched):
    q, k, v = decoding.inputs(1, 2, 1, 257, 16, kv_heads=1)
    position = torch.zeros((), dtype=torch.int64, device=q.device)
    for length in 1, 2, 16, 17, 128, 129, 257:
        mask = pliant.create_block_mask(lambda b, h, i, j: j <= position, None, None, 1, length, q.device)
        cache = k[:, :, :length].contiguous(), v[:, :, :length].contiguous()
        pliant.flex_attention(q, *cache, block_mask=mask, enable_gqa=True, kernel_options=decoding.options)
    assert len(launched) == 3 * 7 and len(set(launched)) == 3  # the schedule, the splits and their merge


def test_sizes_and_strides_share_their_kernels(backend, launched):
    for shape in (1, 1, 65, 1), (2, 3, 80, 33), (1, 2, 130, 16):
        inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in backend.inputs(*shape)]
        out = pliant.flex_attention(*(x.requires_grad_() for x in inputs), kernel_options=backend.options)
        out.backward(torch.ones_like(out))
    assert len(launched) == 9 and len(set(launched)) == 3


def test_a_mask_keeps_its_schedule(backend, launched):
    inputs, mask = backend.inputs(1, 1, 70), pliant.create_block_mask(causal, None, None, 70, 70, backend.device)
    for _ in range(3):
        pliant.flex_attention(*inputs, block_mask=mask, kernel_options=backend.options)
    assert len(launched) == 1 + 3


def test_tuning_changes_no_gradient(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PLIANT_AUTOTUNE", "1")
    monkeypatch.setattr(tuner, "_TIMED", 2)
    if IS_INTERPRETED:
        monkeypatch.setattr(tuner, "_milliseconds", lambda trial, device: trial() and 1.0)
    table = backend.randn(70, dtype=torch.float32)
    check(backend, *backend.inputs(1, 1, 70), lambda s, b, h, q, k, t: s + t[k], causal, trained=[table])
    assert len(list(tmp_path.glob("*.tuned"))) == 3


@on_a_card
def test_a_tiling_that_does_not_fit_gives_way(backend, monkeypatch):
    monkeypatch.setattr(tilings, "fits", lambda *_: True)
    monkeypatch.setattr(tilings, "ranked", lambda *_: [tilings.Tiling(64, 64, 4, 20), tilings.Tiling(32, 32, 4, 1)])
    check_forward(backend, *backend.inputs(width=128))


@on_a_card
def test_a_graph_replays_with_new_contents(backend, monkeypatch):
    q, k, v = backend.inputs(1, 4, 1, 700, kv_heads=2)
    reach = torch.tensor(700, device=q.device)
    mask_mod = lambda b, h, i, j: j % 128 < reach % 128
    mask = pliant.create_block_mask(mask_mod, None, None, 1, 700)
    attend = lambda: pliant.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    attend()
    monkeypatch.setenv("PLIANT_AUTOTUNE", "1")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    monkeypatch.delenv("PLIANT_AUTOTUNE")
    q.normal_(), reach.fill_(9)
    graph.replay()
    assert torch.equal(out, attend())


@on_a_card
def test_the_calls_of_one_graph_share_a_schedule_with_nobody_else(backend, launched):
    q, k, v = backend.inputs(1, 4, 1, 700, kv_heads=2)
    mask = pliant.create_block_mask(lambda b, h, i, j: j % 256 < 100, None, None, 1, 700)
    attend = lambda: pliant.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    expected = attend()
    for _ in range(2):  # the first graph is never replayed, and so writes no schedule
        launched.clear()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs = attend(), attend()
        assert [kernel.name for kernel in launched].count("list_tiles") == 1
    graph.replay()
    assert all(torch.equal(out, expected) for out in outs)


@on_a_card
def test_a_batch_beyond_the_short_sides_of_a_grid(backend):
    check(backend, *backend.inputs(66_000, 1, 3, width=16))


@on_a_card
def test_offsets_beyond_32_bits(backend):
    storage = torch.empty(130, 2**24 + 64, dtype=backend.dtypes[0], device=backend.device)
    storage[:, :192].normal_()
    check(backend, *storage[None, None, :, :192].split(64, -1), mask_mod=causal)


@pytest.mark.parametrize("name", hard_mods("cpu"))
def test_built_masks_are_exact(backend, monkeypatch, name):
    monkeypatch.setattr(build, "build_planes", triton_builder.build_planes)
    mask_mod, shape = hard_mods(backend.device)[name], (1, 1, 140, 300) if IS_INTERPRETED else (2, 2, 290, 300)
    dense = mask_mod(*grid(*shape, backend.device)).expand(shape)
    for size in [(24, 140)] if IS_INTERPRETED and name != "offset capture" else [(24, 140), (50, 7)]:
        mask = pliant.create_block_mask(mask_mod, *shape, backend.device, size)
        live, full = blocks_of(dense, size)
        assert torch.equal(mask.to_dense().bool(), live)
        assert torch.equal(mask.full_kv_num_blocks, full.sum(-1).int())


@on_a_card
@pytest.mark.parametrize("width", [56, 64, 128])
@pytest.mark.parametrize("has_extras", [False, True])
def test_float32_keeps_its_accuracy_in_products_of_bfloat16(backend, width, has_extras):
    q, k, v = backend.inputs(2, 4, 333, 450, width, kv_heads=2, dtype=torch.float32)
    by_key = {"score_mod": lambda s, b, h, i, j, t: s + t[j], "trained": [backend.randn(450, dtype=torch.float32)]}
    check(backend, 4 * q, k + 2, v, mask_mod=causal, **(by_key | {"dropout_p": 0.2} if has_extras else {}))
