"""Where several work items share keys, each writes its own part of dK and dV, and the parts are summed afterwards."""

import torch
from torch import Tensor

from .tensor_spec import TensorSpec, contiguous


class KeyParts:
    """The gradient of the keys or of the values, in `count` parts for each of `batch` entries.

    Attributes:
        layout: of the parts. If nothing is shared, they are the gradient itself.
    """

    def __init__(self, x: TensorSpec, batch: int, count: int) -> None:
        kv_batch, kv_heads, *rows = x.shape
        self._total, self._is_whole = x.dense(), (kv_batch, kv_heads) == (batch, count)
        self.layout = self._total if self._is_whole else contiguous(batch, count, *rows)
        self._grouped = batch // kv_batch, kv_batch, kv_heads, count // kv_heads, *rows

    def summed(self, parts: Tensor) -> Tensor:
        return parts if self._is_whole else torch.sum(parts.view(self._grouped), (0, 3), out=self._total.empty(parts))
