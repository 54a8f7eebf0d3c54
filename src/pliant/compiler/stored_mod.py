"""A mask mod rebuilt from its trace. Unlike a closure it can be pickled, moved to a device and flattened."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .ir.evaluator import moved
from .ir.graph import INDEX_NAMES, Number
from .ir.ops import torch_function

# In these ops, PyTorch does not round a Python number to the tensor's dtype first.
_KEEP_NUMBERS = {"mul": operator.mul, "div": operator.truediv, "pow": operator.pow}
_SPELLINGS: dict[str, Callable[..., Any]] = {  # ops that differ from the `torch` function of the same name
    **_KEEP_NUMBERS,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "cast": lambda x: x,
}


class StoredMod:
    """Replays a tape as ordinary tensor code, so it runs on symbols, on tensors and under Dynamo."""

    def __init__(self, entries: tuple[Any, ...], numbers: tuple[Number, ...], captures: Sequence[Tensor]) -> None:
        self.entries, self.numbers, self.captures = entries, numbers, tuple(captures)

    def to(self, device: torch.device | str) -> "StoredMod":
        return StoredMod(self.entries, self.numbers, [moved(capture, device) for capture in self.captures])

    def is_trace_for(self, score_dtype: torch.dtype, device: torch.device) -> bool:
        """Whether a call can use the tape without a replay. A capture may have been cast, reshaped or moved."""
        if self.entries[-2] != ("cast", score_dtype, 0):
            return False
        for entry in self.entries:
            if entry[0] == "load":
                x = self.captures[entry[2]]
                if (x.dtype, x.dim(), x.layout) != (entry[1], len(entry) - 3, torch.strided) or not x.numel():
                    return False
            elif entry[0] == "load_empty":
                return False
        return all(x.device == device for x in self.captures)

    def __repr__(self) -> str:
        return f"<stored mod of {len(self.captures)} captures>"

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        inputs = dict(zip(INDEX_NAMES, (b, h, q_idx, kv_idx), strict=True))
        values: list[Any] = []
        for op, dtype, *operands in self.entries:
            if op == "input":
                values.append(inputs.get(operands[0], 0.0))  # a mask has no score
            elif op == "number":
                values.append(self.numbers[operands[0]])
            elif op in ("load", "load_empty"):
                values.append(self.captures[operands[0]][tuple([values[place] for place in operands[1:]])])
            else:
                values.append(_compute(op, dtype, [values[place] for place in operands], b))
        return values[-1]


def _compute(op: str, dtype: torch.dtype, operands: list[Any], like: Any) -> Any:
    if op == "where":
        return torch.where(operands[0], _as(operands[1], dtype, like), _as(operands[2], dtype, like))
    typed = [x if op in _KEEP_NUMBERS and isinstance(x, float) else _as(x, dtype, like) for x in operands]
    return (_SPELLINGS[op] if op in _SPELLINGS else torch_function(op))(*typed)


def _as(x: Any, dtype: torch.dtype, like: Any) -> Any:
    if isinstance(x, (int, float)):
        held = torch.float32 if dtype is torch.float32 else torch.float64  # Apple's MPS has no float64
        x = like.new_full((), x, dtype=held if isinstance(x, float) else torch.int64)
    return x.to(dtype)
