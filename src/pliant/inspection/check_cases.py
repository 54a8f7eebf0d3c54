"""The calls that `python -m pliant check` makes. Each costs up to three compiles, so each covers several features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..create import create_block_mask
from ..sparsity.combinators import MaskMod, ScoreMod


class Case(NamedTuple):
    """One call of attention.

    Attributes:
        shape: of the query.
        mask: makes the mask mod for a device.
        score: makes the score mod from the trained tensor, if there is one.
        trained: the shape of that tensor.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, int, int, int]
    kv_heads: int
    kv_len: int
    mask: Callable[[torch.device], MaskMod] | None = None
    score: Callable[..., ScoreMod] | None = None
    trained: tuple[int, ...] | None = None
    has_backward: bool = True

    def tensors(self) -> tuple[list[Tensor], Tensor]:
        """Returns the query, key, value and any trained tensor, and the output's gradient. All are on the CPU."""
        generator = torch.Generator().manual_seed(0)
        kv_shape = self.shape[0], self.kv_heads, self.kv_len, self.shape[3]
        shapes = self.shape, self.shape, kv_shape, kv_shape, *([self.trained] if self.trained else [])
        grad_out, *inputs = (torch.randn(shape, generator=generator).to(self.dtype) for shape in shapes)
        return inputs, grad_out

    def leaves(self, inputs: list[Tensor], to: torch.device | torch.dtype) -> list[Tensor]:
        return [x.to(to, copy=True).requires_grad_(self.has_backward) for x in inputs]

    def mods(self, leaves: list[Tensor]) -> tuple[ScoreMod | None, MaskMod | None]:
        return self.score(*leaves[3:]) if self.score else None, self.mask(leaves[0].device) if self.mask else None

    def keywords(self, leaves: list[Tensor]) -> dict[str, Any]:
        """Returns the arguments of `flex_attention` that follow the value."""
        (score_mod, mask_mod), (batch, _, q_len, _) = self.mods(leaves), self.shape
        mask = create_block_mask(mask_mod, batch, None, q_len, self.kv_len, leaves[0].device) if mask_mod else None
        return {"score_mod": score_mod, "block_mask": mask, "enable_gqa": self.kv_heads != self.shape[1]}


def _causal(device: torch.device) -> MaskMod:
    return lambda b, h, q, kv: q >= kv


def _window(device: torch.device) -> MaskMod:
    return lambda b, h, q, kv: (q - kv).abs() <= 150


def _documents(device: torch.device) -> MaskMod:
    ids = torch.repeat_interleave(torch.tensor([70, 1, 300, 150])).to(device)
    return lambda b, h, q, kv: (q >= kv) & (ids[q] == ids[kv])


def _padding(device: torch.device) -> MaskMod:
    lengths = torch.tensor([290, 77], device=device)
    return lambda b, h, q, kv: kv < lengths[b]


def _soft_cap() -> ScoreMod:
    return lambda score, b, h, q, kv: 2 * torch.tanh(score / 2)


def _alibi() -> ScoreMod:
    return lambda score, b, h, q, kv: score + torch.exp2(-(h + 1.0)) * (kv - q)


def _relative_bias(table: Tensor) -> ScoreMod:
    return lambda score, b, h, q, kv: score + table[h, (q - kv).clamp(-32, 32) + 32]


def _bias_matrix(bias: Tensor) -> ScoreMod:
    return lambda score, b, h, q, kv: score + bias[h, q, kv]


_PLAIN = Case("no mask", torch.float16, (2, 3, 200, 64), 3, 333)
_CAUSAL = Case("causal, grouped heads", torch.float16, (2, 4, 400, 128), 2, 400, _causal)
_DECODING = Case("decoding, grouped heads", torch.float16, (2, 8, 1, 128), 2, 3001, has_backward=False)

COMPARED = (
    _PLAIN,
    _CAUSAL,
    Case("documents, soft cap", torch.bfloat16, (1, 2, 521, 64), 2, 521, _documents, _soft_cap),
    Case("window, trained table", torch.bfloat16, (1, 2, 450, 96), 1, 450, _window, _relative_bias, (2, 65)),
    Case("padding, trained matrix", torch.float32, (2, 2, 150, 32), 2, 300, _padding, _bias_matrix, (2, 150, 300)),
    Case("short rows, trained matrix", torch.float16, (64, 4, 49, 32), 4, 49, None, _bias_matrix, (4, 49, 49)),
    _DECODING,
    Case("decoding, padding, ALiBi", torch.bfloat16, (2, 6, 4, 64), 2, 300, _padding, _alibi, has_backward=False),
)


def timed(device: torch.device) -> list[Case]:
    """Returns larger calls that SDPA can make too. On a GPU, their kernels are among those that were compared."""
    length, dtype = (1024, torch.float32) if device.type == "cpu" else (4096, torch.float16)
    return [
        _PLAIN._replace(dtype=dtype, shape=(1, 16, length, 64), kv_heads=16, kv_len=length),
        _CAUSAL._replace(name="causal", dtype=dtype, shape=(1, 16, length, 128), kv_heads=16, kv_len=length),
        _DECODING._replace(dtype=dtype, shape=(4, 32, 1, 128), kv_heads=8, kv_len=4 * length),
    ]
