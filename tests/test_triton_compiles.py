"""Compiles the Triton kernels for chips that need not be here, with the tilings that each would get."""

# ruff: noqa: E402

import hashlib
import itertools

import pytest
import torch
from test_masks import hard_mods

import pliant
from pliant.backends import plans
from pliant.compiler.ir.graph import PROVEN, QUERY, Node, apply, cast, named_input, where
from pliant.compiler.ir.ops import OPS, Typing
from pliant.compiler.render.triton import render_function, render_module
from pliant.sparsity import build

triton = pytest.importorskip("triton")
import triton.language as tl
import triton_stand_ins
from triton.backends.compiler import GPUTarget
from triton_stand_ins import KIB, Compiler

from pliant.backends.triton import tilings
from pliant.runtime.triton_launcher import Chip, Functions, Options
from pliant.sparsity import triton_builder

CHIPS = triton_stand_ins.CHIPS | {
    "sm_75": Chip("T4", GPUTarget("cuda", 75, 32), 64 * KIB, 40),
    "sm_89": Chip("RTX 4090", GPUTarget("cuda", 89, 32), 99 * KIB, 128),
}
TENSOR_MEMORY_COLUMNS = 512

causal = lambda b, h, q, k: q >= k


@pytest.fixture
def gpu(request, monkeypatch):
    monkeypatch.setattr(plans, "raises_on", lambda device: False)  # no result is written, so any may look poisoned
    with Compiler(CHIPS[request.param]).installed() as gpu:
        yield gpu


def attend(
    widths, dtype=torch.bfloat16, score_mod=None, mask_mod=None, q_len=256, block_size=128, backward=True, **extras
):
    shapes = (1, 8, q_len, widths[0]), (1, 2, 256, widths[0]), (1, 2, 256, widths[1])
    inputs = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    mask = mask_mod and pliant.create_block_mask(mask_mod, None, None, q_len, 256, "cpu", block_size)
    options = {"BACKEND": "TRITON" if q_len > 1 else "TRITON_DECODE"}
    out = pliant.flex_attention(*inputs, score_mod, mask, enable_gqa=True, kernel_options=options, **extras)
    if backward:
        out.backward(torch.zeros_like(out))


def assert_launched(gpu, *names):
    """They fit the chip, and the first guess at each was right, so that a user waits for no second compile."""
    assert {kernel.name for kernel in gpu.launched} == set(names)
    assert all(kernel.metadata.shared <= gpu.chip.shared_bytes for kernel in gpu.launched)
    assert all((getattr(kernel.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS for kernel in gpu.launched)
    assert len(gpu.loaded) == len(names)


TRAINING = "attend", "query_gradients", "key_gradients"


@pytest.mark.parametrize("gpu", ["sm_80", "sm_86", "sm_100", "sm_120", "gfx942"], indirect=True)
def test_training_and_decoding(gpu):
    attend((128, 128), mask_mod=causal)
    attend((128, 128), q_len=1, backward=False)
    assert_launched(gpu, *TRAINING, "list_tiles", "attend_to_split", "merge")


@pytest.mark.parametrize(
    ("gpu", "width", "dtype"),
    [("sm_86", 128, torch.bfloat16), ("sm_86", 32, torch.float32), ("gfx942", 128, torch.float16)],
    indirect=["gpu"],
    ids=str,
)
def test_the_widest_heads_that_stream(gpu, width, dtype):
    x = torch.zeros(64, 4, 49, width, dtype=dtype, requires_grad=True)
    pliant.flex_attention(x, x, x, kernel_options={"BACKEND": "TRITON"}).backward(x)
    assert_launched(gpu, "attend_streaming", "streaming_gradients")


@pytest.mark.parametrize("gpu", ["sm_75"], indirect=True)
def test_without_tensor_cores_the_kernels_are_small(gpu):
    """Tiles meant for tensor cores would unroll into tens of thousands of instructions, and spill."""
    attend((128, 128), torch.float16)
    attend((128, 128), q_len=1, backward=False)
    assert_launched(gpu, *TRAINING, "attend_to_split", "merge")
    for ptx in (kernel.asm["ptx"] for kernel in gpu.launched if kernel.name != "merge"):
        assert "mma." not in ptx and 0 < ptx.count("fma.rn.f32") < 3000


@pytest.mark.parametrize("gpu", ["sm_100"], indirect=True)
def test_wide_heads_on_blackwell_keep_its_tensor_cores(gpu):
    attend((256, 256))
    assert_launched(gpu, *TRAINING)
    assert all("tcgen05.mma" in kernel.asm["ptx"] for kernel in gpu.launched)


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("sm_100", torch.bfloat16), ("sm_89", torch.float32)], indirect=["gpu"], ids=str
)
def test_there_is_room_for_a_bias_matrix(gpu, dtype):
    bias = torch.zeros(8, 256, 256)
    attend((128, 128), dtype, lambda s, b, h, q, k: s + bias[h, q, k], backward=False)
    assert_launched(gpu, "attend")


@pytest.mark.parametrize("gpu", ["sm_86"], indirect=True)
def test_the_widest_heads_in_the_least_shared_memory(gpu):
    attend((576, 512))
    attend((576, 512), q_len=1, backward=False)
    assert_launched(gpu, *TRAINING, "attend_to_split", "merge")


@pytest.mark.parametrize("gpu", ["sm_86"], indirect=True)
def test_a_trained_bucketed_bias_in_float32(gpu):
    table, buckets = torch.zeros(8, 32, requires_grad=True), torch.zeros(511, dtype=torch.int64)
    attend((64, 64), torch.float32, lambda s, b, h, q, k: s + table[h, buckets[q - k + 255]])
    assert_launched(gpu, *TRAINING)


@pytest.mark.parametrize("gpu", ["gfx942"], indirect=True)
def test_dropout_repeatable_gradients_and_a_bias_by_key(gpu, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    bias = torch.zeros(256, requires_grad=True)
    attend((128, 128), score_mod=lambda s, b, h, q, k: s + bias[k], dropout_p=0.1)
    attend((128, 128), mask_mod=causal, q_len=1, block_size=16, backward=False, dropout_p=0.1)
    assert_launched(gpu, *TRAINING, "list_tiles", "attend_to_split", "merge")


@pytest.mark.parametrize("gpu", ["sm_90"], indirect=True)
def test_four_scores_share_a_draw(gpu):
    attend((128, 128), backward=False, dropout_p=0.1)
    loops, scores_of_a_thread, rounds = 2, 32, 7
    assert 0 < gpu.launched[0].asm["ptx"].count(str(0xD256D193 - 2**32)) <= loops * scores_of_a_thread // 4 * rounds


@pytest.mark.parametrize("gpu", ["sm_86"], indirect=True)
def test_small_blocks_need_no_more_shared_memory(gpu):
    attend((96, 80), mask_mod=causal, block_size=(7, 50), backward=False)
    assert_launched(gpu, "list_tiles", "attend")


@pytest.mark.parametrize("gpu", ["sm_86"], indirect=True)
def test_a_tiling_that_does_not_fit_gives_way(gpu, monkeypatch):
    monkeypatch.setattr(tilings, "fits", lambda *_: True)
    monkeypatch.setattr(tilings, "ranked", lambda *_: [tilings.Tiling(32, 32, 4, 9), tilings.Tiling(32, 32, 4, 1)])
    attend((128, 128), backward=False)
    assert [kernel.metadata.shared > gpu.chip.shared_bytes for kernel in gpu.loaded] == [True, False]
    assert gpu.launched == gpu.loaded[1:]


@triton.jit
def evaluate(scores, mods: tl.constexpr):
    q = tl.arange(0, 32)
    tl.store(scores + q, mods.mod(None, q, tl.load(scores + q)))


@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"], indirect=True)
def test_the_mod_language(gpu):
    """Every spelling in the table of operations, in every type that it takes."""
    score = named_input("score", torch.float32)
    floats = [score, cast(QUERY, torch.float32), cast(QUERY, torch.float64)]
    integers = [QUERY, cast(QUERY, torch.int32)]
    total = score
    for name, op in OPS.items():
        takes_integers = op.typing is not Typing.FLOAT and name not in ("floor", "ceil", "round", "trunc")
        for x in (floats if op.typing is not Typing.BITS else []) + (integers if takes_integers else []):
            operands = [x > 3, x, x + 1] if name == "where" else [x, x + 1][: 1 + ("{1}" in op.triton)]
            node = where(*operands) if name == "where" else apply(name, *operands)
            total += cast(node, torch.float32)
            if op.triton_proven and x in integers:
                total += cast(Node(name, x.dtype, node.args, PROVEN), torch.float32)
    source = render_function("mod", ("q", "score"), total, ())
    functions = Functions(render_module([source], coarse_tanh=gpu.has_ptx))
    assert gpu.kernel(evaluate, (torch.zeros(64), functions), Options(num_warps=1)).kernel


@pytest.mark.parametrize("gpu", ["gfx942"], indirect=True)
@pytest.mark.parametrize("backend", ["TRITON", "TRITON_DECODE"])
def test_explain_saves_the_rendered_mods(gpu, backend):
    report = pliant.explain(
        *torch.zeros(3, 1, 1, 8, 64), pliant.scores.soft_cap(9), kernel_options={"BACKEND": backend}
    )
    assert "tanh" in report.source.read_text()


@pytest.mark.parametrize("gpu", ["gfx942"], indirect=True)
def test_building_masks(gpu, monkeypatch):
    monkeypatch.setattr(build, "build_planes", triton_builder.build_planes)
    for name in "documents", "floats":
        pliant.create_block_mask(hard_mods("cpu")[name], 2, 2, 290, 300, "cpu")
    assert [kernel.name for kernel in gpu.launched] == ["build"] * 2


def candidates(work, chip, heft=0):
    if work.role.streams:
        return tilings.for_streaming(work, chip)
    return [x for x in tilings.ranked(work, chip, heft) if tilings.fits(x, work, chip)]


@pytest.mark.parametrize("chip", CHIPS)
def test_every_head_size_has_a_tiling(chip):
    for role in (x for x in tilings.Role if not x.streams):
        for widths in (8, 8), (96, 96), (192, 128), (256, 256), (576, 512):
            work = tilings.Work(role, *widths, itemsize=2, tallest=128, grain=(128, 128))
            assert bool(candidates(work, CHIPS[chip])) == ((chip, widths) != ("sm_75", (576, 512)))


def test_the_gradient_of_a_capture_gets_room_on_a_geforce_alone():
    """Summing a table's diagonals takes 16 KiB beside the 96 of three stages."""
    work = tilings.Work(tilings.Role.QUERY_GRADIENTS, 128, 128, 2, 128, (128, 128))
    stages = lambda chip, trains: tilings.ranked(work, CHIPS[chip], tilings.LIGHT_MODS + 1, trains)[0].stages
    assert [stages("sm_86", False), stages("sm_86", True), stages("sm_80", True)] == [3, 2, 3]


@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_a_document_mask_gets_the_tilings_that_were_measured_for_ampere(gpu):
    ids = torch.arange(256) // 50
    attend((128, 128), mask_mod=lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]))
    assert "ld.global.nc.u64" in next(x for x in gpu.launched if x.name == "attend").asm["ptx"]
    assert [kernel.metadata.num_warps for kernel in gpu.launched if kernel.name in TRAINING] == [4, 4, 4]


@pytest.mark.parametrize("gpu", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("widths", "is_split"), [((64, 64), True), ((32, 16), False)], ids=str)
def test_float32_is_split_into_bfloat16_at_the_measured_sizes_alone(gpu, widths, is_split):
    attend(widths, torch.float32, backward=False)
    assert ("f32.bf16.bf16" in gpu.launched[0].asm["ptx"]) == is_split


def test_hopper_keeps_the_ranking_that_was_tuned_on_a_card():
    """A new digest needs new timings."""
    widths = (32, 32), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256), (576, 512)
    works = [
        tilings.Work(role, *pair, itemsize, 128, (grain, grain))
        for role, pair, itemsize, grain in itertools.product(tilings.Role, widths, (2, 4), (32, 128))
    ]
    lists = [[tuple(x) for x in candidates(work, CHIPS["sm_90"], heft)] for work in works for heft in (0, 80)]
    assert hashlib.sha256(repr(lists).encode()).hexdigest()[:16] == "7297f88e1cfa0b06"
