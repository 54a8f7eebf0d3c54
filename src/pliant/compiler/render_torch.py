"""Runs a graph as PyTorch operations on tensors that broadcast against one another."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .graph import Node, Number, const, walk
from .ops import OPS


class Evaluator:
    """Evaluates nodes at one set of inputs, and remembers what they share.

    Args:
        inputs: a tensor for each input that is read, by name. `diagonal` follows from `q` and `kv`.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        captures: Sequence[Tensor],
        parameters: Sequence[Number],
        device: torch.device,
    ) -> None:
        self.inputs, self.captures, self.parameters, self.device = dict(inputs), captures, parameters, device
        self.values: dict[Node, Tensor] = {}

    def __call__(self, root: Node) -> Tensor:
        for node in walk(root):
            if node not in self.values:
                self.values[node] = self._evaluate(node, [self.values[arg] for arg in node.args])
        return self.values[root]

    def _evaluate(self, node: Node, args: list[Tensor]) -> Tensor:
        match node.op:
            case "input" if node.value == "diagonal":
                return self.inputs["q"] - self.inputs["kv"]
            case "input":
                return self.inputs[node.value]
            case "const":
                return self._scalar(node.value, node.dtype)
            case "parameter":
                return self._scalar(self.parameters[node.value], node.dtype)
            case "size":
                slot, dimension = node.value
                return self._scalar(self.captures[slot].shape[dimension], node.dtype)
            case "load":
                return gather(self.captures[node.value[0]], args).to(node.dtype)
            case "cast":
                return args[0].to(node.dtype)
            case "fit":
                return args[0].to(node.value).to(node.dtype)
        return OPS[node.op].torch(*args)

    def _scalar(self, value: Number, dtype: torch.dtype) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)


def gather(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`table[indices]`, without the synchronising `.item()` that Python's indexing calls on a 0-d index."""
    return torch.ops.aten.index.Tensor(table, list(indices)) if indices else table


def fold(node: Node) -> Node:
    """The constant that a node of constants equals."""
    return const(Evaluator({}, (), (), torch.device("cpu"))(node).item(), node.dtype)
