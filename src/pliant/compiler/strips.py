"""Finds the parts of a score that vary along one direction of a tile alone, so that a kernel can compute each once."""

from collections.abc import Collection, Sequence

import torch

from .graph import Axis, Node, named_input, walk

_WORTH_SHARING = 8  # operations, if none is a load


def extract_strips(
    roots: Sequence[Node], directions: Collection[Axis], most: int
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """Returns `roots` reading the inputs `strip[0]`, `strip[1]` and so on, and the float32 value of each."""
    strips: list[Node] = []
    replaced: dict[Node, Node] = {}

    def operand(node: Node, user: Node) -> Node:
        if _direction(node) in directions and _direction(node) != _direction(user) and _is_worth_sharing(node):
            if node not in strips and len(strips) < most:
                strips.append(node)
            if node in strips:
                return named_input(f"strip[{strips.index(node)}]", node.dtype)
        return replaced[node]

    for node in walk(*roots):
        replaced[node] = node.with_args(operand(arg, node) for arg in node.args)
    return tuple(replaced[root] for root in roots), tuple(strips)


def _direction(node: Node) -> Axis:
    return node.reads & ~(Axis.BATCH | Axis.HEAD)


def _is_worth_sharing(node: Node) -> bool:
    varying = [part for part in walk(node) if part.args and part.reads & Axis.POSITION]
    return node.dtype == torch.float32 and (
        len(varying) >= _WORTH_SHARING or any(part.op == "load" for part in varying)
    )
