"""Forward-mode differentiation of a score mod."""

import dataclasses
import functools

from ..ir.graph import Node, cast, const, named_input, substitute
from ..ir.program import Program
from .derivative import differentiate
from .simplify import simplify


@functools.lru_cache(maxsize=1024)
def with_tangents(program: Program, slots: tuple[int, ...]) -> tuple[Program, Node]:
    """Returns a program with a further, contiguous capture for the tangent of each slot, and the score's tangent.

    That graph reads the tangent of the raw score as `grad`. A mod has one result, so reverse mode finds every slope.
    """
    dtype, derivative = program.score.dtype, differentiate(program.score, slots)
    total = derivative.score
    for load, amount in derivative.scatters:
        slot, stored = load.value
        tangent = Node("load", load.dtype, load.args, (len(program.layouts) + slots.index(slot), stored))
        (slope,) = substitute([amount], {named_input("grad", dtype): const(1, dtype)})
        total = total + cast(slope * tangent, dtype)
    layouts = *program.layouts, *[program.layouts[slot]._replace(unit_stride=True) for slot in slots]
    return dataclasses.replace(program, layouts=layouts) if slots else program, simplify([total])[0]
