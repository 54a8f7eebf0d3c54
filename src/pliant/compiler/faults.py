"""Finds the out-of-range index or zero divisor behind a poisoned value, and reports the user's line."""

import bisect
from collections.abc import Mapping

import torch
from torch import Tensor

from .ir.evaluator import Evaluator
from .ir.graph import INDEX_NAMES, const
from .passes.lower import Check, Lowered, lower
from .trace.tape import NUMBER_TYPES, Trace


def raise_if_poisoned(trace: Trace, inputs: Mapping[str, Tensor], masked: Tensor, scored: Tensor) -> None:
    """Raises `IndexError` if the mask fails at a position in `masked`, or the score at one in `scored`."""
    device = masked.device
    evaluate = Evaluator(inputs, [capture.to(device) for capture in trace.captures], (), device)
    numbers = [const(value, NUMBER_TYPES[type(value)]) for value in trace.numbers]

    def failures(lowered: Lowered) -> Tensor:
        return (evaluate(lowered.mask_poisoned) & masked) | (evaluate(lowered.score_poisoned) & scored)

    def failures_up_to(last: int) -> Tensor:
        return failures(lower(trace.entries, numbers, last_blamed=last))

    lowered = lower(trace.entries, numbers)
    if failures(lowered).any():
        # Bisects over prefixes: in `a[i] & b[j]`, either clamped load could be False and hide the other's failure.
        culprit = bisect.bisect_left(range(len(lowered.checks)), True, key=lambda x: bool(failures_up_to(x).any()))
        check = lowered.checks[culprit]
        indices = map(inputs.get, INDEX_NAMES)
        failed, *fields = torch.broadcast_tensors(failures_up_to(culprit), evaluate(check.operand), *indices)
        first = tuple(failed.nonzero()[0].tolist())
        operand, *position = (int(field[first]) for field in fields)
        raise IndexError(_describe(trace, check, operand, position))


def _describe(trace: Trace, check: Check, operand: int, position: list[int]) -> str:
    if check.size is None:
        what = "an integer is divided by zero"
    else:
        slot, dimension = check.size.value
        shape = tuple(trace.captures[slot].shape)
        what = f"index {operand} is out of range for dimension {dimension} of a captured tensor of shape {shape}"
    where = ", ".join(f"{axis}={index}" for axis, index in zip(INDEX_NAMES, position, strict=True))
    return f"{what}, at the visible position {where}, in {trace.sites.get(check.place, 'a mod')}"
