"""Random mods against PyTorch running the same code. PLIANT_EXAMPLES sets their number."""

import functools
import importlib
import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, grid
from random_mods import SIZE, as_mod, as_score_mod, batches, floats, integers, masks, node, scores, seeded

from pliant.compiler.binding import bind
from pliant.compiler.dense import DenseMod
from pliant.compiler.ir.graph import INDEX_NAMES, walk
from pliant.compiler.passes.bounds import index_ranges, ranges
from pliant.compiler.passes.derivative import differentiate
from pliant.compiler.passes.exponent import exponent_of
from pliant.compiler.trace.tracer import trace
from pliant.sparsity import torch_builder
from pliant.sparsity.build import build_planes
from pliant.sparsity.summaries import Geometry
from pliant.sparsity.tile_map import unpack_planes

CPU = torch.device("cpu")
EXTENTS = 2, 2, 23, 29
POSITIONS = [x.expand(EXTENTS) for x in grid(*EXTENTS, CPU)]
INPUTS = dict(zip(INDEX_NAMES, POSITIONS, strict=True))
SETTINGS = seeded("PLIANT_EXAMPLES", 150)


def agreeing(trees, device):
    """A mask that is true where the programs have exactly the values that PyTorch gives them."""
    expected = [as_mod(tree)(*POSITIONS).contiguous().to(device) for tree in trees]

    def mask_mod(*position):
        pairs = [
            (as_mod(tree, device)(*position), table[position]) for tree, table in zip(trees, expected, strict=True)
        ]
        return functools.reduce(operator.and_, [(a == b) | ((a != a) & (b != b)) for a, b in pairs])

    return mask_mod


def assert_builds(build, mask_mod, dense, block_size, device, note=None):
    geometry = Geometry(EXTENTS[:2], EXTENTS[2:], block_size, torch.empty(0, device=device).device)
    planes = build(DenseMod(mask_mod, EXTENTS, geometry.device), geometry)
    padding = 0, -EXTENTS[3] % block_size[1], 0, -EXTENTS[2] % block_size[0]
    blocks = torch.nn.functional.pad(dense, padding).unflatten(3, (-1, block_size[1])).unflatten(2, (-1, block_size[0]))
    live, full = unpack_planes(planes.cpu(), geometry.grid[1])
    assert torch.equal(live, blocks.any((3, 5))) and torch.equal(full, blocks.all((3, 5))), note


@pytest.fixture
def build(backend):
    """The builder whose renderer is the back end's."""
    if backend.name == "TRITON":
        return importlib.import_module("pliant.sparsity.triton_builder").build_planes
    return torch_builder.build_planes if backend.name == "REFERENCE" else build_planes


def share(backend, here, on_a_gpu):
    """A GPU's compilers are slow, so it gets a smaller share of the examples."""
    return max(SETTINGS.max_examples // (here if backend.device == "cpu" else on_a_gpu), 2)


@SETTINGS
@given(masks, st.tuples(st.integers(1, 12), st.integers(1, 12)))
def test_a_masks_graph_keeps_its_values_and_its_bounds_contain_them(tree, block_size):
    mods, dense = bind(trace(None, as_mod(tree), torch.float32, CPU), EXTENTS), as_mod(tree)(*POSITIONS)
    evaluate = mods.evaluator(CPU, INPUTS)
    assert torch.equal(evaluate(mods.program.visible).expand(EXTENTS), dense)
    assert not evaluate(mods.program.poisoned).any()
    for part, (low, high) in ranges(walk(mods.program.visible), index_ranges(*EXTENTS)).items():
        if not part.dtype.is_floating_point:
            assert low <= evaluate(part).min().item() and evaluate(part).max().item() <= high, part
    assert_builds(torch_builder.build_planes, as_mod(tree), dense, block_size, "cpu")


def wrapping(tree):
    """The program with every index wrapped into its table."""
    if not isinstance(tree, tuple):
        return tree
    return "load" if tree[0] == "direct" else tree[0], *map(wrapping, tree[1:])


@SETTINGS
@given(
    node("mul", integers.map(wrapping), node("q kv") | st.just(3)),
    st.lists(st.sampled_from([2**15, 2**16, 2**30]), min_size=2, max_size=2),
)
def test_narrowed_arithmetic_keeps_its_values_at_the_ends_of_long_sequences(tree, lengths):
    b, h, q, kv = grid(1, 1, 6, 6, CPU)
    q, kv = (torch.where(x < 3, x, length + x - 6) for x, length in zip((q, kv), lengths, strict=True))
    residue = lambda *position: as_mod(tree)(*position).long() % 1000003
    mods = bind(trace(lambda s, *position: residue(*position), None, torch.float64, CPU), (1, 1, *lengths))
    got = mods.evaluator(CPU, dict(zip(INDEX_NAMES, (b, h, q, kv), strict=True)))(mods.program.score)
    assert (got == residue(b, h, q, kv)).all()


@pytest.mark.parametrize("values", [integers, floats], ids=["integers", "floats"])
def test_each_renderer_gives_pytorchs_very_values(backend, build, values):
    everywhere = torch.ones(EXTENTS, dtype=torch.bool)
    for trees in batches(values, share(backend, 2, 6), 25):
        try:
            assert_builds(build, agreeing(trees, backend.device), everywhere, EXTENTS[2:], backend.device)
        except AssertionError:
            for tree in trees:
                assert_builds(build, agreeing([tree], backend.device), everywhere, EXTENTS[2:], backend.device, tree)
            raise


def test_each_builder_finds_the_blocks_of_the_dense_mask(backend, build):
    for number, (tree,) in enumerate(batches(masks, share(backend, 30, 50), 1)):
        block_size = 4 + number % 9, 12 - number % 7
        assert_builds(build, as_mod(tree, backend.device), as_mod(tree)(*POSITIONS), block_size, backend.device, tree)


@SETTINGS
@given(scores)
def test_derivatives_agree_with_autograd_and_the_folded_exponent_with_the_score(tree):
    generator = torch.Generator().manual_seed(0)
    score, grad = torch.randn(2, *EXTENTS, generator=generator, dtype=torch.float64)
    trained = torch.randn(SIZE, generator=generator, dtype=torch.float64, requires_grad=True)
    expected = as_score_mod(tree)(score.requires_grad_(), *POSITIONS, trained)
    by_score, by_table = torch.autograd.grad(expected, [score, trained], grad, materialize_grads=True)

    mods = bind(trace(lambda *at: as_score_mod(tree)(*at, trained), None, torch.float64, CPU), EXTENTS)
    evaluate = mods.evaluator(CPU, INPUTS | {"score": score, "grad": grad})
    derivative = differentiate(mods.program.score, [i for i, x in enumerate(mods.captures) if x.requires_grad])
    total = torch.zeros(SIZE, dtype=torch.float64)
    for load, amount in derivative.scatters:
        total.index_add_(0, *(evaluate(x).expand(EXTENTS).flatten() for x in (load.args[0], amount)))
    torch.testing.assert_close(evaluate(mods.program.score).expand(EXTENTS), expected)
    torch.testing.assert_close((evaluate(derivative.score).expand(EXTENTS), total), (by_score, by_table))

    on_raw = mods.evaluator(CPU, INPUTS | {"score": score * 4, "scale": torch.tensor(0.25, dtype=torch.float64)})
    logit, factor = map(on_raw, exponent_of(mods.program, scale_is_positive=True))
    assert factor > 0
    torch.testing.assert_close((logit * factor / 1.4426950408889634).expand(EXTENTS), expected)


def test_each_back_end_trains_through_random_scores(backend):
    """The raw scores are multiples of 1/8, so that every dtype finds the same ties."""
    dtype = torch.float32 if torch.float32 in backend.dtypes else backend.dtypes[0]
    for trees in batches(scores, share(backend, 20, 50), 3):
        mods = [as_score_mod(tree, backend.device) for tree in trees]
        q, k, v = backend.inputs(*EXTENTS, dtype=dtype)
        q, k = ((x * 2).round().clamp(-4, 4) * (torch.arange(64, device=x.device) == 0) for x in (q, k))
        score_mod = lambda s, *rest, mods=mods: s + sum(mod(s, *rest).tanh() for mod in mods)
        try:
            check(backend, q, k, v, score_mod, trained=[backend.randn(SIZE, dtype=torch.float32)], use_lse=True)
        except AssertionError as error:
            error.add_note(repr(trees))
            raise
