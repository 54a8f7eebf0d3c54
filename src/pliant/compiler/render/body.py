"""The walk that every renderer makes over a graph."""

import abc
from collections.abc import Sequence

import torch

from ..ir.graph import Axis, Node, walk
from ..ir.program import Layout


class Body(abc.ABC):
    """The statements of one function. Each node is defined once, after its operands."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.layouts = layouts
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}

    def emit(self, root: Node) -> str:
        for node in walk(root):
            if node not in self.names:
                self.names[node] = self._define(node, [self.names[arg] for arg in node.args])
        return self.names[root]

    @abc.abstractmethod
    def _define(self, node: Node, args: list[str]) -> str:
        """Adds any statement that the node needs, and returns how later ones refer to it."""


def may_approximate(node: Node) -> bool:
    """Whether a fast float function will do. Arithmetic on positions may produce an index, so it stays exact."""
    return node.dtype == torch.float32 and bool(node.reads & (Axis.SCORE | Axis.GRAD))
