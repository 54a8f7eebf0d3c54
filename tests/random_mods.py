"""Hypothesis strategies for mods. A program is a tree of tuples: a name in OPERATIONS or an input's, and operands."""

import functools
import operator
import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

INPUTS = "b", "h", "q", "kv"
SIZE = 31  # of every dimension of a table, so a position may be up to 30


def seeded(variable, default):
    """Settings that draw the same examples at every run, as many as an environment variable says."""
    count = int(os.environ.get(variable, default))
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )


def batches(strategy, count, size):
    """Up to `count` different examples, for checks that cost a compile."""
    found = {}

    @settings(seeded("PLIANT_EXAMPLES", count), max_examples=count)
    @given(strategy)
    def collect(example):
        found[repr(example)] = example

    collect()
    examples = list(found.values())
    return [examples[start : start + size] for start in range(0, len(examples), size)]


@functools.cache
def tables(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    whole = lambda low, high, *shape: torch.randint(low, high, shape or (SIZE,), generator=generator)
    on_the_host = {
        "sorted": (torch.arange(SIZE) // 6).int(),
        "small": whole(-128, 128).to(torch.int8),
        "bytes": whole(0, 256).to(torch.uint8),
        "short": whole(-(2**15), 2**15).short(),
        "large": whole(-(2**31), 2**31).int(),
        "huge": whole(-(2**62), 2**62) * 2,
        "edges": torch.tensor([0, -1, 1, 2**31 - 1, -(2**31), 2**31, 2**63 - 1, -(2**63)] * 4)[:SIZE],
        "flags": whole(0, 2).bool(),
        "matrix": whole(-40, 40, SIZE, SIZE).T,
        "times": torch.rand(SIZE, generator=generator).cumsum(0),
        "coarse": torch.randn(SIZE, generator=generator).bfloat16(),
        "halves": (torch.randn(SIZE, generator=generator) * 100).half(),
        "fine": torch.randn(SIZE, generator=generator, dtype=torch.float64),
        "wild": torch.tensor([0.0, -0.0, 1e38, -1e38, torch.inf, -torch.inf, torch.nan, 1.5] * 4)[:SIZE],
    }
    return {name: table.to(device) for name, table in on_the_host.items()}


FROM_PYTHON = "add sub mul neg abs and_ or_ xor invert lt le gt ge eq ne floordiv mod truediv rshift lshift pow"
FROM_TORCH = "minimum maximum where fmod floor ceil round trunc sign relu sqrt rsqrt log log2 log1p"
FROM_TORCH += " exp exp2 expm1 sin cos tan tanh sigmoid erf"
OPERATIONS = {
    **{name: getattr(operator, name) for name in FROM_PYTHON.split()},
    **{name: getattr(torch, name) for name in FROM_TORCH.split()},
    **{name: getattr(torch.nn.functional, name) for name in ("softplus", "silu", "gelu")},
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "divisor": lambda a: torch.where((a == 0) | (a == -1), 3, a),  # PyTorch traps on the least integer over -1
    "clamp": lambda a, low, span: a.clamp(low, low + span),
    "load": lambda table, *indices: table[tuple(index.long() % SIZE for index in indices)],
    "direct": lambda table, *indices: table[indices],
    "to": lambda a, dtype: a.to(dtype),
    "whole": lambda a: torch.where(a.abs() < 1000, a, 0).long(),  # other conversions are undefined
    "positive": lambda a: a * a + 1,
}


def run(tree, inputs):
    if not isinstance(tree, tuple):
        return tree
    name, *operands = tree
    return inputs[name] if name in inputs else OPERATIONS[name](*(run(operand, inputs) for operand in operands))


def as_mod(tree, device="cpu"):
    return lambda *position: run(tree, tables(device) | dict(zip(INPUTS, position, strict=True)))


def as_score_mod(tree, device="cpu"):
    """It takes the table `trained` after its five arguments."""
    names = "score", *INPUTS, "trained"
    return lambda *arguments: run(tree, tables(device) | dict(zip(names, arguments, strict=True)))


def node(names, *operands):
    return st.tuples(st.sampled_from(names.split()), *operands)


def one_of(*values):
    return st.sampled_from(values)


def nested(leaves, extend):
    return st.recursive(leaves, extend, max_leaves=5)


indices = node("q kv q kv b h")
literals = st.integers(-9, 40) | one_of(127, 2**16, 2**30, -(2**30))
integer_tables = node("sorted small bytes short large huge edges")
integers = nested(
    indices | node("sub", indices, indices) | node("direct", integer_tables, indices | node("sub", indices, indices)),
    lambda x: (
        node("add sub mul and_ or_ xor minimum maximum", x, x)
        | node("add sub mul and_", x, st.integers(0, 100))
        | node("add mul", node("to", x, one_of(torch.int32, torch.int64)), literals)
        | node("floordiv mod truncdiv fmod", x, st.integers(1, 12) | node("divisor", x))
        | node("floordiv mod truncdiv fmod", node("to", x, st.just(torch.int64)), st.integers(-5, -2))
        | node("rshift lshift", x, st.integers(0, 7) | x)
        | node("pow", x, st.integers(0, 5))
        | node("neg abs invert sign", x)
        | node("clamp", x, st.integers(0, 9), st.integers(0, 9))
        | node("load", integer_tables, x)
        | node("load", node("matrix"), x, x)
        | node("to", x, one_of(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64))
        | node("add mul", x, node("lt eq", x, x) | node("direct", node("flags"), indices))
        | node("where", node("lt eq", x, x), x, x)
    ),
)
floats = nested(  # of operations that every processor rounds alike
    node("direct", node("times coarse halves fine wild"), indices) | node("truediv", integers, one_of(2, 3.0, -7)),
    lambda x: (
        node("add sub mul truediv minimum maximum", x, x)
        | node("add mul", x, one_of(0.5, -2.0, 0.0, 0.1) | indices)
        | node("neg abs floor ceil round trunc relu", x)
        | node("fmod mod", node("clamp", x, st.just(-99), st.just(198)), one_of(0.75, -2.0))
        | node("clamp", x, one_of(-0.5, 0.1), st.just(1.25))
        | node("to", x, one_of(torch.float16, torch.bfloat16, torch.float32, torch.float64))
        | node("where", node("lt", x, x), x, x)
    ),
)
comparisons = "lt le gt ge eq ne"
masks = nested(
    node(comparisons, integers | node("whole", floats), integers | st.integers(0, 30))
    | node(comparisons, floats | node("sqrt", node("floor", floats)), floats | one_of(0.0, 2.5)),
    lambda x: node("and_ or_ xor", x, x) | node("invert", x) | node("where", x, x, x),
)
scores = nested(
    node("score") | node("load", node("trained"), integers),
    lambda x: (
        node("add sub mul minimum maximum", x, x)
        | node("truediv", x, node("positive", x) | one_of(3, -0.25))
        | node("mul add", x, one_of(2.0, -0.5) | node("direct", node("fine"), indices))
        | node("tanh sin cos sigmoid erf relu softplus silu gelu neg abs", x)
        | node("exp exp2 expm1 tan", node("tanh", x))
        | node("log log2 log1p sqrt rsqrt", node("positive", x))
        | node("pow", node("positive", node("tanh", x)), one_of(2, -1.5) | node("tanh", x))
        | node("clamp", x, st.just(-0.4375), st.just(1.25))
        | node("where", node("lt", indices, indices) | node("gt", x, st.just(0.1)), x, x)
    ),
)
