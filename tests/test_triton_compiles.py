"""Compiles the Triton kernels for chips that need not be here, with the tilings that each would get."""

# ruff: noqa: E402

import pytest
import torch
from test_masks import hard_mods

import pliant
from pliant.backends import dispatch
from pliant.compiler.graph import PROVEN, QUERY, Node, apply, cast, named_input, where
from pliant.compiler.ops import OPS, Typing
from pliant.compiler.render_triton import render_function, render_module
from pliant.torch_ops import masks

triton = pytest.importorskip("triton")
import triton.language as tl
from triton_stand_ins import CHIPS, Compiler

from pliant.backends.triton import tilings
from pliant.runtime.triton_launcher import Functions, Options
from pliant.sparsity import triton_builder

causal = lambda b, h, q, k: q >= k


@pytest.fixture
def gpu(request, monkeypatch):
    monkeypatch.setattr(dispatch, "raises_on", lambda device: False)  # no result is written, so any may look poisoned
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
    assert len(gpu.loaded) == len(names)


TRAINING = "attend", "query_gradients", "key_gradients"


@pytest.mark.parametrize("gpu", ["sm_80", "sm_86", "sm_100", "sm_120", "gfx942"], indirect=True)
def test_training_and_decoding(gpu):
    attend((128, 128), mask_mod=causal)
    attend((128, 128), q_len=1, backward=False)
    assert_launched(gpu, *TRAINING, "list_tiles", "attend_to_split", "merge")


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
def test_dropout_repeatable_gradients_and_strips(gpu, monkeypatch):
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
    monkeypatch.setattr(masks, "build_planes", triton_builder.build_planes)
    for name in "documents", "floats":
        pliant.create_block_mask(hard_mods("cpu")[name], 2, 2, 290, 300, "cpu")
    assert [kernel.name for kernel in gpu.launched] == ["build"] * 2


@pytest.mark.parametrize("chip", CHIPS)
def test_every_head_size_has_a_tiling(chip):
    for role in tilings.Role:
        for widths in (8, 8), (96, 96), (192, 128), (256, 256), (576, 512):
            work = tilings.Work(role, *widths, itemsize=2, tallest=128, grain=(128, 128))
            assert any(tilings.fits(tiling, work, CHIPS[chip]) for tiling in tilings.ranked(work, CHIPS[chip], heft=0))
