"""A mask mod made from its trace. Unlike a closure it can be pickled, moved and flattened."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import INDEX_NAMES, Number
from .tape import Entry

# PyTorch does not round a number to the dtype of these, so neither does the tape.
_KEEP_NUMBERS = {"mul": operator.mul, "div": operator.truediv, "pow": operator.pow}
_SPELLINGS: dict[str, Callable[..., Any]] = {  # of the ops that are not `torch`'s function of that name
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
    """Runs its tape as ordinary tensor code, and so works wherever a mod does: on symbols, on tensors, under Dynamo."""

    def __init__(self, entries: tuple[Entry, ...], numbers: tuple[Number, ...], captures: Sequence[Tensor]) -> None:
        self.entries, self.numbers, self.captures = entries, numbers, tuple(captures)

    def to(self, device: torch.device | str) -> "StoredMod":
        return StoredMod(self.entries, self.numbers, [capture.to(device) for capture in self.captures])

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
    return (_SPELLINGS[op] if op in _SPELLINGS else getattr(torch, op))(*typed)


def _as(x: Any, dtype: torch.dtype, like: Any) -> Any:
    if isinstance(x, (int, float)):
        x = like.new_full((), x, dtype=torch.float64 if isinstance(x, float) else torch.int64)
    return x.to(dtype)
