"""Random mods against PyTorch running the same code. For a long run, set PLIANT_EXAMPLES=10000."""

import operator
import os

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import grid

import pliant
from pliant.compiler.bounds import index_ranges, ranges
from pliant.compiler.dense import DenseMod
from pliant.compiler.derivative import differentiate
from pliant.compiler.exponent import exponent_of
from pliant.compiler.graph import INDEX_NAMES, walk
from pliant.compiler.program import bind
from pliant.compiler.tracer import trace
from pliant.sparsity import torch_builder
from pliant.sparsity.summaries import Geometry
from pliant.sparsity.tile_map import unpack_planes

CPU = torch.device("cpu")
EXTENTS = 2, 2, 23, 29
POSITIONS = [x.expand(EXTENTS) for x in grid(*EXTENTS, CPU)]
INPUTS = dict(zip(INDEX_NAMES, POSITIONS, strict=True))
seeded = settings(
    max_examples=int(os.environ.get("PLIANT_EXAMPLES", 150)), derandomize=True, deadline=None, database=None
)

generator = torch.Generator().manual_seed(0)
SIZE = 31
TABLES = {
    "sorted": (torch.arange(SIZE) // 6).int(),
    "small": torch.randint(-128, 128, (SIZE,), generator=generator).to(torch.int8),
    "bytes": torch.randint(0, 256, (SIZE,), generator=generator).to(torch.uint8),
    "large": torch.randint(-(2**31), 2**31, (SIZE,), generator=generator).int(),
    "huge": torch.randint(-(2**62), 2**62, (SIZE,), generator=generator) * 2,
    "times": torch.rand(SIZE, generator=generator).cumsum(0),
    "coarse": torch.randn(SIZE, generator=generator).bfloat16(),
    "wild": torch.tensor([0.0, -0.0, 1e38, -1e38, torch.inf, -torch.inf, torch.nan, 1.5] * 4)[:SIZE],
    "trained": torch.randn(SIZE, generator=generator, dtype=torch.float64).requires_grad_(),
}

# A program is a tree of tuples: a name in OPERATIONS, and its operands.
FROM_PYTHON = "add sub mul neg abs and_ or_ xor invert lt le gt ge eq ne floordiv mod truediv rshift lshift"
FROM_TORCH = "minimum maximum where floor sqrt log tanh sin sigmoid erf relu"
OPERATIONS = {
    **{name: getattr(operator, name) for name in FROM_PYTHON.split()},
    **{name: getattr(torch, name) for name in FROM_TORCH.split()},
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "nonzero": lambda a: a | 1,
    "clamp": lambda a, low, span: a.clamp(low, low + span),
    "load": lambda name, index: TABLES[name][index.long() % SIZE],
    "direct": lambda name, index: TABLES[name][index],
    "to": lambda a, dtype: a.to(dtype),
    "positive": lambda a: a * a + 1,
    "softplus": torch.nn.functional.softplus,
}


def run(tree, inputs):
    if not isinstance(tree, tuple):
        return tree
    name, *operands = tree
    return inputs[name] if name in inputs else OPERATIONS[name](*(run(operand, inputs) for operand in operands))


def node(names, *operands):
    return st.tuples(st.sampled_from(names.split()), *operands)


def one_of(*values):
    return st.sampled_from(values)


def nested(leaves, extend):
    return st.recursive(leaves, extend, max_leaves=5)


indices = node("q kv q kv b h")
literals = st.integers(-9, 40) | one_of(127, 2**16, 2**30, -(2**30))
integer_tables = one_of("sorted", "small", "bytes", "large", "huge")
integers = nested(
    indices | node("sub", indices, indices) | node("direct", integer_tables, indices | node("sub", indices, indices)),
    lambda x: (
        node("add sub mul and_ or_ xor minimum maximum", x, x)
        | node("add sub mul and_", x, st.integers(0, 100))
        | node("add mul", node("to", x, one_of(torch.int32, torch.int64)), literals)
        | node("floordiv mod trunc", x, st.integers(1, 12) | node("nonzero", x))
        | node("floordiv mod trunc", node("to", x, st.just(torch.int64)), st.integers(-5, -1))
        | node("rshift lshift", x, st.integers(0, 7))
        | node("neg abs invert", x)
        | node("clamp", x, st.integers(0, 9), st.integers(0, 9))
        | node("load", integer_tables, x)
        | node("to", x, one_of(torch.int8, torch.uint8, torch.int32, torch.int64))
        | node("where", node("lt eq", x, x), x, x)
    ),
)
floats = nested(
    node("direct", one_of("times", "coarse", "wild"), indices) | node("truediv", integers, one_of(2, 3.0, -7)),
    lambda x: (
        node("add sub mul truediv minimum maximum", x, x)
        | node("add mul", x, one_of(0.5, -2.0, 0.0))
        | node("neg abs floor sqrt", x)
        | node("where", node("lt", x, x), x, x)
    ),
)
comparisons = "lt le gt ge eq ne"
masks = nested(
    node(comparisons, integers, integers | st.integers(0, 30)) | node(comparisons, floats, floats | one_of(0.0, 2.5)),
    lambda x: node("and_ or_ xor", x, x) | node("invert", x) | node("where", x, x, x),
)
scores = nested(
    node("score") | node("load", st.just("trained"), integers),
    lambda x: (
        node("add sub mul minimum maximum", x, x)
        | node("truediv", x, node("positive", x) | one_of(3, -0.25))
        | node("mul add", x, one_of(2.0, -0.5))
        | node("tanh sin sigmoid erf relu softplus neg abs", x)
        | node("log sqrt", node("positive", x))
        | node("clamp", x, st.just(-0.5), st.just(1.25))
        | node("where", node("lt", indices, indices) | node("gt", x, st.just(0.1)), x, x)
    ),
)


def mask_mod(tree):
    return lambda *position: run(tree, dict(zip(INDEX_NAMES, position, strict=True)))


@seeded
@given(masks)
def test_a_graph_keeps_the_values_of_its_mod_and_bounds_contain_them(tree):
    mods = bind(trace(None, mask_mod(tree), torch.float32, CPU), EXTENTS)
    evaluate = mods.evaluator(CPU, INPUTS)
    assert torch.equal(evaluate(mods.program.visible).expand(EXTENTS), run(tree, INPUTS))
    assert not evaluate(mods.program.poisoned).any()
    for part, (low, high) in ranges(walk(mods.program.visible), index_ranges(*EXTENTS)).items():
        if not part.dtype.is_floating_point:
            assert low <= evaluate(part).min().item() and evaluate(part).max().item() <= high, part


@seeded
@given(masks, st.tuples(st.integers(1, 12), st.integers(1, 12)))
def test_built_blocks_equal_those_of_the_dense_mask(tree, block_size):
    geometry = Geometry(EXTENTS[:2], EXTENTS[2:], block_size, CPU)
    planes = torch_builder.build_planes(DenseMod(mask_mod(tree), EXTENTS, CPU), geometry)
    padding = 0, -EXTENTS[3] % block_size[1], 0, -EXTENTS[2] % block_size[0]
    blocks = torch.nn.functional.pad(run(tree, INPUTS), padding).unflatten(3, (-1, block_size[1]))
    blocks = blocks.unflatten(2, (-1, block_size[0]))
    live, full = unpack_planes(planes, geometry.grid[1])
    assert torch.equal(live, blocks.any((3, 5))) and torch.equal(full, blocks.all((3, 5)))


@settings(seeded, max_examples=seeded.max_examples // 10)  # each costs a C++ compile
@given(masks)
def test_rendered_c_agrees_at_every_position(tree):
    mask = pliant.create_block_mask(mask_mod(tree), *EXTENTS, CPU, BLOCK_SIZE=1)
    assert torch.equal(mask.to_dense().bool(), run(tree, INPUTS))


@seeded
@given(scores)
def test_derivatives_agree_with_autograd_and_the_folded_exponent_with_the_score(tree):
    score, grad = torch.randn(2, *EXTENTS, generator=generator, dtype=torch.float64)
    expected = run(tree, INPUTS | {"score": score.requires_grad_()})
    by_score, by_table = torch.autograd.grad(expected, [score, TABLES["trained"]], grad, materialize_grads=True)

    score_mod = lambda s, *position: run(tree, dict(zip(INDEX_NAMES, position, strict=True), score=s))
    mods = bind(trace(score_mod, None, torch.float64, CPU), EXTENTS)
    evaluate = mods.evaluator(CPU, INPUTS | {"score": score, "grad": grad})
    derivative = differentiate(mods.program.score, [i for i, x in enumerate(mods.captures) if x.requires_grad])
    total = torch.zeros(SIZE, dtype=torch.float64)
    for load, amount in derivative.scatters:
        total.index_add_(0, *(evaluate(x).expand(EXTENTS).flatten() for x in (load.args[0], amount)))
    torch.testing.assert_close(evaluate(mods.program.score).expand(EXTENTS), expected)
    torch.testing.assert_close((evaluate(derivative.score).expand(EXTENTS), total), (by_score, by_table))

    on_raw = mods.evaluator(CPU, INPUTS | {"score": score * 4, "scale": torch.tensor(0.25, dtype=torch.float64)})
    logit, factor = map(on_raw, exponent_of(mods.program.score, scale_is_positive=True))
    assert factor > 0
    torch.testing.assert_close((logit * factor / 1.4426950408889634).expand(EXTENTS), expected)
