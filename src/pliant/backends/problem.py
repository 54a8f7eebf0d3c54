"""What a back end is given, and what it returns."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiler.program import Mods
from ..compiler.tape import Trace
from ..sparsity.tile_map import TileMap

SHORT_QUERY = 64  # on a GPU, a forward pass of at most this many queries is a decoding step


class Dropout(NamedTuple):
    """Which weights a call keeps, after the softmax: `lse` and the maxima ignore it.

    The pattern is the same on every back end. It is Philox2x32 with 7 rounds, all in uint32:

        left, right = (q & ~8) + salt, kv & ~8
        for round in range(7):
            high, low = the halves of the 64-bit product left * 0xD256D193
            left, right = high ^ right ^ (key + round * 0x9E3779B9), low
        word = right if q & 8 else left
        if kv & 8: word = word rotated by 16 bits
        kept = word < keep_below

    One evaluation serves the four scores {q, q + 8} x {kv, kv + 8}, which one GPU thread holds both in the forward pass
    and, transposed, in the backward pass.
    """

    seeds: Tensor  # int32 [B, Hq, 2], contiguous: each head's (key, salt)
    keep_below: int
    gain: float  # of the weights that are kept

    @classmethod
    def at_rate(cls, rate: float, seeds: Tensor) -> "Dropout":
        return cls(seeds, min(round((1 - rate) * 2**32), 2**32 - 1), 1 / (1 - rate) if rate < 1 else 1.0)


class Problem(NamedTuple):
    """One validated call. The tensors have any strides, and share one dtype and device.

    Attributes:
        query: `[B, Hq, Lq, D]`.
        key: `[B or 1, Hkv, Lkv, D]`, where `Hkv` divides `Hq`.
        value: `[B or 1, Hkv, Lkv, Dv]`.
        mods: safe to evaluate at the positions of this call, and not in lanes past its ends.
        trace: what `mods` was compiled from, to explain a failure.
        tiles: None if every block is full.
        options: the caller's `kernel_options`.
        dropout: None at a rate of 0.
        sinks: `[Hq]`, contiguous, of `score_type`. Each is a natural-log logit that is not scaled, modified or masked.
            It joins the softmax's denominator and `lse`, but not the maxima. `-inf` is no sink.
        wants_lse: if not, a back end may give None for it.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mods: Mods
    trace: Trace
    tiles: TileMap | None
    wants_max: bool
    options: Mapping[str, Any]
    dropout: Dropout | None = None
    sinks: Tensor | None = None
    wants_lse: bool = True


class Outputs(NamedTuple):
    """A row that sees nothing has output 0, maximum `-inf`, and its sink or `-inf` as lse. A poisoned row has NaN."""

    out: Tensor  # [B, Hq, Lq, Dv], in the query's dimension order
    lse: Tensor  # [B, Hq, Lq], contiguous, natural log, of `score_type`
    max_scores: Tensor | None  # like `lse`, if wanted


class Upstream(NamedTuple):
    """What the backward pass starts from."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None
    trained: tuple[int, ...]  # the slots of the captures that need a gradient
    trains_sinks: bool = False


class Gradients(NamedTuple):
    """Each has the shape and dtype of its input, and the first three have its dimension order."""

    query: Tensor
    key: Tensor
    value: Tensor
    captures: tuple[Tensor, ...]  # one for each trained slot
    sinks: Tensor | None = None  # if they are trained


Forward = Callable[[Problem], Outputs]


class Listing(NamedTuple):
    """Generated code, for people to read."""

    text: str
    suffix: str


class Backend(Protocol):
    """A module with these names. Only `reference` is given a problem with an empty dimension.

    In place of `forward` it may have `plan_forward(problem) -> Forward`, whose result is kept, and runs every problem
    of the same `dispatch.form_of`.
    """

    NAME: str

    def unsupported(self, problem: Problem) -> str | None:
        """Why it cannot run the problem, as a clause."""

    def forward(self, problem: Problem) -> Outputs: ...

    def backward(self, problem: Problem, upstream: Upstream) -> Gradients: ...

    def listing(self, problem: Problem) -> Listing | None:
        """What it generates from the mods for the forward pass, if anything."""


def score_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_in_order_of(like: Tensor, width: int) -> Tensor:
    """A dense tensor with the dimension order of `like`, and its shape but for the last dimension."""
    if width == like.shape[-1]:
        return torch.empty_like(like)
    strides = torch.empty_like(like, device="meta").stride()
    order = sorted(range(like.dim()), key=lambda dimension: -strides[dimension])
    return torch.empty_permuted((*like.shape[:-1], width), order, dtype=like.dtype, device=like.device)
