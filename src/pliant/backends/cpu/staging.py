"""Splits graphs into the stages of `stages.hpp`, by what each part depends on, and renders them as its `Mod`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...compiler.ir.graph import Axis, Node, named_input, walk
from ...compiler.ir.program import Program
from ...compiler.render.c import C_TYPES, render_captures, render_constants, render_procedure

_MAX_GATHERED = 8  # each takes a tile of the stack


class _Stage(NamedTuple):
    name: str
    arguments: str
    extent: str
    element: str


_STEADY = _Stage("steady", ", int q", "", "")
_LANE = _Stage("lane", ", int q, int i", "[QUERIES]", "[i]")
_KEY = _Stage("key", ", int q, int kv, int diagonal, int j", "[KEYS]", "[j]")
_DIAGONAL = _Stage("diagonal", ", int diagonal, int d", "[QUERIES + KEYS]", "[d]")
_GATHERED = _Stage("gathered", ", int q, int kv, int diagonal, int place", "[KEYS * PITCH]", "[place]")
_IN_ONE_HEAD = {Axis.NONE: _STEADY, Axis.QUERY: _LANE, Axis.KEY: _KEY, Axis.DIAGONAL: _DIAGONAL}
_IN_ONE_QUERY = {
    Axis.NONE: _STEADY,
    Axis.HEAD: _LANE,
    **dict.fromkeys((Axis.KEY, Axis.DIAGONAL, Axis.KEY | Axis.DIAGONAL), _KEY),
}
_FINISH_ARGUMENTS = "Real score, Real grad, int i, int j, int d, int place, Result* results"


class _Staged(NamedTuple):
    stage: _Stage
    member: str
    value: Node

    def declaration(self) -> str:
        """Bools are held as wide as a float, since a loop takes as many elements at once as its narrowest type has."""
        dtype = torch.int32 if self.value.dtype == torch.bool else self.value.dtype
        return f"{C_TYPES[dtype]} {self.member}{self.stage.extent};\n"


def stage_of(node: Node, is_indexed: bool) -> _Stage | None:
    """Returns the stage that can compute a node, if any. A window is one head's, or under an index mask one query's."""
    if is_indexed:
        return _IN_ONE_QUERY.get(node.reads & ~(Axis.BATCH | Axis.QUERY))
    return _IN_ONE_HEAD.get(node.reads & ~(Axis.BATCH | Axis.HEAD))


def render_mod(roots: Sequence[Node], program: Program, is_indexed: bool) -> str:
    """Renders a mod as C++, in stages. `roots` share one type."""
    results, staged = _split(roots, is_indexed)
    reads = Axis.NONE
    for root in roots:
        reads |= root.reads
    constants = {"RESULTS": len(roots), "READS_SCORE": Axis.SCORE in reads, "READS_GRAD": Axis.GRAD in reads}
    members = [f"typedef {C_TYPES[roots[0].dtype]} Result;\n", *(x.declaration() for x in staged)]
    for stage in _STEADY, _LANE, _KEY, _DIAGONAL, _GATHERED:
        assignments = {x.member + stage.element: x.value for x in staged if x.stage is stage}
        arguments = f"Real scale, int b, int h{stage.arguments}"
        members.append(render_procedure(f"stage_{stage.name}", arguments, assignments, program.layouts))
    assignments = {f"results[{n}]": result for n, result in enumerate(results)}
    members.append(render_procedure("finish", _FINISH_ARGUMENTS, assignments, program.layouts))
    captures = render_captures(program.layouts, program.parameter_types)
    return f"{captures}{render_constants(constants)}struct Mod {{\n{''.join(members)}}};\n"


def _split(roots: Sequence[Node], is_indexed: bool) -> tuple[list[Node], list[_Staged]]:
    """Returns the roots with each largest part that can be staged replaced by an input, and those parts."""
    order = walk(*roots)
    stages = {node: stage_of(node, is_indexed) for node in order if node.op != "const"}
    gathers = [x for x in order if x.op == "load" and not stages[x] and Axis.SCORE not in x.reads]
    stages.update(dict.fromkeys(gathers[:_MAX_GATHERED], _GATHERED))

    rest: dict[Node, Node] = {}
    candidates: dict[Node, _Staged] = {}
    for number, node in enumerate(order):
        if stage := stages.get(node):
            member = f"{stage.name}{number}"
            rest[node] = named_input(member + stage.element, node.dtype)
            candidates[rest[node]] = _Staged(stage, member, node)
        else:
            rest[node] = node.with_args(rest[arg] for arg in node.args)
    results = [rest[root] for root in roots]
    return results, [candidates[node] for node in walk(*results) if node in candidates]
