"""Large mods and calls work up to the stated limits, and are refused at once past them."""

import re
import time
from pathlib import Path

import pytest
import torch
from conftest import ALL_DTYPES, Backend
from oracle import check
from torch.overrides import TorchFunctionMode

import pliant
from pliant.compiler import limits
from pliant.compiler.binding import bind
from pliant.compiler.ir.graph import walk
from pliant.compiler.passes.derivative import differentiate
from pliant.compiler.trace import tape, tracer
from pliant.compiler.trace.tracer import trace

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


def endless(step, start):
    def score_mod(s, b, h, q, k):
        x = start(s)
        while True:
            x = step(x)

    return score_mod


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (long_mod(limits.MAX_OPERATIONS), "more than 65536 operations"),
        (endless(lambda x: x + 1, lambda s: s), r"more than 65536 operations at .*x \+ 1"),
        (endless(torch.ones(()).add, lambda s: s), "more than 65536 operations"),
        (nested_sums(256), "more than 65536 operations"),
        (many_captures(limits.MAX_CAPTURES + 1), r"more than 1024 tensors at .*sum\(tables"),
        (deep_capture(limits.MAX_RANK + 1), r"more than 32 dimensions at .*table\["),
    ],
    ids=["operations", "loop", "loop with a tensor", "reductions", "captures", "rank"],
)
def test_a_mod_past_a_limit(score_mod, message):
    started = time.process_time()
    with pytest.raises(TypeError, match=message):
        pliant.flex_attention(*CPU.inputs(1, 1, 9), score_mod)
    assert time.process_time() - started < 5


UNRECORDED = {
    "captures": (lambda x: x + 1, lambda s: torch.zeros(())),
    "vectors": (lambda x: x + x, lambda s: s * torch.ones(3)),
    "conversions": (lambda x: x.float(), lambda s: s),
    "outside the language": (lambda x: x + 1, lambda s: s.cumsum(0)),
    "real tensors alone": (lambda x: x + 1, lambda s: torch.Tensor.__add__(s, 1)),
}


@pytest.mark.filterwarnings("ignore::pliant.errors.FallbackWarning")
@pytest.mark.parametrize("name", UNRECORDED)
def test_an_endless_loop_that_records_nothing(name, monkeypatch):
    for module in tape, tracer:
        monkeypatch.setattr(module, "MAX_STEPS", 1000)
    with pytest.raises(TypeError, match="more than 1000 operations"):
        pliant.flex_attention(*CPU.inputs(1, 1, 9), endless(*UNRECORDED[name]))


def test_mods_at_the_limits():
    check(CPU, *CPU.inputs(1, 1, 9), many_captures(limits.MAX_CAPTURES))
    check(CPU, *CPU.inputs(1, 1, 9), deep_capture(limits.MAX_RANK))
    assert len(traced(long_mod(limits.MAX_OPERATIONS - 10)).entries) > limits.MAX_OPERATIONS - 10


TOO_LARGE = (1, 1, 2**30 + 1, 1), (1, 1, 1, 2**30 + 1), (2**11, 2**10, 2**10, 1)


@pytest.mark.parametrize("shape", TOO_LARGE, ids=str)
def test_a_call_past_a_limit(shape):
    q, k = (torch.zeros(()).expand(*shape[:2], length, 8) for length in shape[2:])
    with pytest.raises(ValueError, match="may not exceed"):
        pliant.flex_attention(q, k, k)


class NoLargeTensors(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is not torch.arange or args[0] < 2**10, "positions were allocated"
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore::pliant.errors.FallbackWarning")
@pytest.mark.parametrize("create", [pliant.create_mask, pliant.create_block_mask])
@pytest.mark.parametrize("mod", [lambda b, h, q, k: q >= k, lambda b, h, q, k: q.gcd(k) > 1], ids=["traced", "not"])
@pytest.mark.parametrize("shape", TOO_LARGE, ids=str)
def test_a_mask_past_a_limit(create, mod, shape):
    with NoLargeTensors(), pytest.raises(ValueError, match="may not exceed"):
        create(mod, *shape, "cpu")


def test_a_dense_mask_fails_before_it_allocates():
    with NoLargeTensors(), pytest.raises(RuntimeError, match="allocate"):
        pliant.create_mask(lambda b, h, q, k: q >= k, 1, 1, 2**30, 2**30, "cpu")
    with NoLargeTensors(), pytest.raises(TypeError, match="more than 65536 operations"):
        pliant.create_mask(long_mod(limits.MAX_OPERATIONS), 1, 1, 2**30, 1, "cpu")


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
