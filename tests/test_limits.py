"""Large mods and calls work up to the stated limits, and are refused at once past them."""

import re
import time
from pathlib import Path

import pytest
import torch
from conftest import ALL_DTYPES, Backend
from oracle import check

import pliant
from pliant.compiler import limits
from pliant.compiler.derivative import differentiate
from pliant.compiler.graph import walk
from pliant.compiler.program import bind
from pliant.compiler.tracer import trace

CPU, REFERENCE = Backend("CPU", "cpu", ALL_DTYPES), Backend("REFERENCE", "cpu", ALL_DTYPES)


def traced(score_mod):
    return trace(score_mod, None, torch.float32, torch.device("cpu"))


def repeated(step, times):
    def score_mod(s, b, h, q, k):
        for turn in range(times):
            s = step(s, q + k, turn)
        return s

    return score_mod


def long_mod(operations):
    return repeated(lambda s, *_: s.sin(), operations // 2)  # and a sum in each turn


def many_captures(count):
    tables = torch.randn(count).unbind()
    return lambda s, b, h, q, k: s * sum(tables, s * 0).sin()


def deep_capture(rank):
    table = torch.randn(*[1] * (rank - 1), 9)
    return lambda s, b, h, q, k: s + table[(*[b] * (rank - 1), k)]


def nested_sums(side):
    table = torch.zeros(()).expand(9, side, side, side)
    return lambda s, b, h, q, k: s + table[k].sum(-1).sum(-1).sum(-1)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (long_mod(limits.MAX_OPERATIONS), "more than 65536 operations"),
        (nested_sums(256), "more than 65536 operations"),
        (many_captures(limits.MAX_CAPTURES + 1), r"more than 1024 tensors at .*sum\(tables"),
        (deep_capture(limits.MAX_RANK + 1), r"more than 32 dimensions at .*table\["),
    ],
    ids=["operations", "reductions", "captures", "rank"],
)
def test_a_mod_past_a_limit(score_mod, message):
    started = time.process_time()
    with pytest.raises(TypeError, match=message):
        pliant.flex_attention(*CPU.inputs(1, 1, 9), score_mod)
    assert time.process_time() - started < 5


def test_mods_at_the_limits():
    check(CPU, *CPU.inputs(1, 1, 9), many_captures(limits.MAX_CAPTURES))
    check(CPU, *CPU.inputs(1, 1, 9), deep_capture(limits.MAX_RANK))
    assert len(traced(long_mod(limits.MAX_OPERATIONS - 10)).entries) > limits.MAX_OPERATIONS - 10


@pytest.mark.parametrize("shape", [(1, 1, 2**30 + 1, 1), (1, 1, 1, 2**30 + 1), (2**11, 2**10, 2**10, 1)], ids=str)
def test_a_call_past_a_limit(shape):
    q, k = (torch.zeros(()).expand(*shape[:2], length, 8) for length in shape[2:])
    with pytest.raises(ValueError, match="may not exceed"):
        pliant.flex_attention(q, k, k)
    with pytest.raises(ValueError, match="may not exceed"):
        pliant.create_block_mask(lambda b, h, q, k: q >= k, *shape, "cpu")


def test_choices_nest_deeper_than_pythons_stack():
    score_mod = repeated(lambda s, place, turn: torch.where(place == 5 + 3 * turn, 0.5, s), 1100)
    score = bind(traced(score_mod), (1, 1, 9, 9)).program.score
    assert len(walk(differentiate(score, ()).score)) < 2 * len(walk(score))
    check(REFERENCE, *REFERENCE.inputs(1, 1, 9), score_mod)


def test_a_loop_over_a_vector_grows_with_its_turns():
    table = torch.rand(9, 4)

    def score_mod(s, b, h, q, k):
        vector = table[k]
        for _ in range(8):
            vector = vector - vector * vector / 8
        return s + vector[..., 1] * vector.sum(-1)

    assert len(traced(score_mod).entries) < 200
    check(REFERENCE, *REFERENCE.inputs(1, 1, 9), score_mod)


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", page)}
    assert {value for name, value in vars(limits).items() if name.startswith("MAX_")} <= stated
