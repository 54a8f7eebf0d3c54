"""Runs a graph as PyTorch operations on tensors that broadcast against one another."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...torch_internals import check_has_memory
from .graph import Node, Number, const, walk
from .ops import OPS


class Evaluator:
    """Evaluates nodes at one set of inputs, and caches common subexpressions.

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
        self.numbers: dict[Node, Number] = {}

    def __call__(self, root: Node) -> Tensor:
        for node in walk(root):
            if node in self.values or node in self.numbers:
                continue
            if (number := self._on_host(node)) is None:
                self.values[node] = self._evaluate(node, [self._tensor(arg) for arg in node.args])
            else:
                self.numbers[node] = number
        return self._tensor(root)

    def _on_host(self, node: Node) -> Number | None:
        """Returns the value of a node that is a host scalar, or None. Floats fold here, as MPS has no float64."""
        if node.op in ("const", "parameter"):
            return node.value if node.op == "const" else self.parameters[node.value]
        is_from_floats = node.args and all(x.dtype is torch.float64 and x in self.numbers for x in node.args)
        if is_from_floats and self.device.type != "cpu":
            return fold(node.with_args(const(self.numbers[x], x.dtype) for x in node.args)).value
        return None

    def _tensor(self, node: Node) -> Tensor:
        if node not in self.values:
            self.values[node] = self._scalar(self.numbers[node], node.dtype)
        return self.values[node]

    def _evaluate(self, node: Node, args: list[Tensor]) -> Tensor:
        match node.op:
            case "input" if node.value == "diagonal":
                return self.inputs["q"] - self.inputs["kv"]
            case "input":
                return self.inputs[node.value]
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


def moved(capture: Tensor, device: torch.device | str) -> Tensor:
    """Copies a capture to a device. Unlike `Tensor.to`, it leaves expanded dimensions expanded."""
    check_has_memory(capture)
    if capture.requires_grad or 0 not in capture.stride():
        return capture.to(device)
    compact = capture[tuple(slice(None) if stride else slice(1) for stride in capture.stride())]
    return compact.to(device).expand(capture.shape)


def fold(node: Node) -> Node:
    """Evaluates a node whose operands are all constants, and returns the result as a constant."""
    return const(Evaluator({}, (), (), torch.device("cpu"))(node).item(), node.dtype)
