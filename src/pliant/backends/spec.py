"""What a back end is given, and what it returns.

A call has `Settings` and `Inputs`. Its `Spec` adds the layouts of the inputs and the compiled mods to the settings. A
back end sees the spec alone and returns a `Plan`, which runs every call that has that spec.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiler.binding import Mods
from ..compiler.ir.graph import Node
from ..compiler.ir.program import Extents, Program
from ..runtime.tuner import Search
from ..sparsity.tile_counts import TileCount
from ..sparsity.tile_map import Pair, TileMap, clipped
from ..sparsity.token_order import TokenOrder
from .tensor_spec import TensorSpec

SHORT_QUERY = 64  # on a GPU, a forward pass of at most this many queries is a decoding step
VARIATIONS = "an index mask", "softmax=False", "attention weights", "a forward-mode derivative"


class Settings(NamedTuple):
    """The arguments of a call that choose its kernels."""

    backend: str = "AUTO"
    autotune: bool | None = None  # None leaves it to the environment
    wants_lse: bool = True
    wants_max: bool = False
    block_size: Pair | None = None  # of the mask, if there is one
    unbuilt: str = ""  # which of "B" and "H" were None when the mask was created; lower case if that axis is sharded
    has_all_keys: bool = True  # false if the backward pass is given the output and lse of longer rows
    is_indexed: bool = False  # whether the mask is an index mask. Its `block_size` is then (1, the keys of an entry)
    softmax: bool = True  # if false, a modified score is its weight, and `-inf` weighs 0. There are then no sinks
    quantize: bool = False  # whether a forward pass may multiply in 8 bits
    weights: str = ""  # "pair", "key" or "index" in a pass that gives the weights. Its value is its key


class PageTable(NamedTuple):
    """Where each batch entry's keys lie, if the key and the value are pools `[pages, Hkv, page size, D or Dv]`.

    A slot past an entry's length, or in a page that is out of range, reads as zeros. It is for the mask to hide it.
    """

    pages: Tensor  # [B, width], contiguous int32
    lengths: Tensor  # [B], likewise

    def shape_of(self, pool: Tensor) -> torch.Size:
        """Returns the shape that the keys or the values would have without pages."""
        return torch.Size([len(self.pages), pool.shape[1], key_length(pool, self), pool.shape[3]])


class Inputs(NamedTuple):
    """The arguments of a call that kernels read. Tensors come first. They have any strides, and share one device.

    Attributes:
        query: `[B, Hq, Lq, D]`. A forward pass that may quantize may be given it in the keys' float8.
        key: `[B or 1, Hkv, Lkv, D]` of the query's dtype, where `Hkv` divides `Hq`. A forward pass may be given it as
            `stored_keys.py` describes.
        value: `[B or 1, Hkv, Lkv, Dv]`, likewise.
        sinks: `[Hq]`, contiguous, of `score_type`. Each is a natural-log logit that is not scaled, modified or masked.
            It joins the softmax's denominator and `lse`, but not the maxima. `-inf` is no sink.
        seeds: of dropout, as `dropout.py` describes them. None at a rate of 0.
        mask: a block mask's flat planes, for tracers and transforms to see. A plan reads them as `tiles`. Or else an
            index mask's entries, as `sparsity/entries.py` describes them, and then there are no `tiles`.
        scale: None, for the default, only while the head size is symbolic.
        table: makes the key and the value pools of pages. It gets no further than a forward pass without an operator.
        trace: of the mods, with their captures and numbers. Between operators it is still text, a `Serial`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None
    seeds: Tensor | None = None
    mask: Tensor | None = None
    scale: Any = None
    dropout_p: float = 0.0
    table: PageTable | None = None
    tiles: TileMap | None = None
    trace: Any = None

    def split(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Returns the tensors, captures last, and all the rest. Whoever keeps the rest keeps no activation alive."""
        trace = self.trace
        if not trace.captures:
            return self[:TENSORS], self[TENSORS:]
        return (*self[:TENSORS], *trace.captures), (*self[TENSORS:-1], trace.reading(()))

    @classmethod
    def joined(cls, tensors: Sequence[Any], rest: tuple[Any, ...]) -> "Inputs":
        """The inverse of `split`."""
        if len(tensors) > TENSORS:
            rest = *rest[:-1], rest[-1].reading(tuple(tensors[TENSORS:]))
        return cls._make((*tensors[:TENSORS], *rest))


TENSORS, SINKS = Inputs._fields.index("scale"), Inputs._fields.index("sinks")


class Outputs(NamedTuple):
    """A row that sees nothing has output 0, maximum `-inf`, and its sink or `-inf` as lse. A poisoned row has NaN."""

    out: Tensor  # [B, Hq, Lq, Dv], in the query's dimension order
    # [B, Hq, Lq], contiguous, natural log, of `score_type`. It may be None unless `Spec.keeps_lse`. Without a softmax
    # nobody reads its values.
    lse: Any
    max_scores: Tensor | None  # like `lse`, if wanted


class Trained(NamedTuple):
    """What needs a gradient, besides the query, the key and the value."""

    slots: tuple[int, ...] = ()  # of captures
    sinks: bool = False


class Upstream(NamedTuple):
    """What the backward pass starts from. A plan is given contiguous `lse` and `grad_lse`."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


class Gradients(NamedTuple):
    """Each has the shape and dtype of its input, and the first three have its dimension order."""

    query: Tensor
    key: Tensor
    value: Tensor
    captures: tuple[Tensor, ...]  # one for each trained slot
    sinks: Tensor | None = None  # if they are trained

    def as_list(self) -> list[Tensor]:
        return [*self[:3], *self.captures, *([] if self.sinks is None else [self.sinks])]

    @classmethod
    def from_list(cls, tensors: Sequence[Tensor], trained: Trained) -> "Gradients":
        end = 3 + len(trained.slots)
        return cls(tensors[0], tensors[1], tensors[2], tuple(tensors[3:end]), *tensors[end:])


class Tangents(NamedTuple):
    """What a forward-mode pass starts from: the results of the forward pass, and the tangents that are not zero.

    The tangents of captures come after the trace's own captures. Sinks have none.
    """

    out: Tensor
    lse: Tensor  # contiguous
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None


class TangentSpec(NamedTuple):
    score: Node  # the modified score's tangent, as a graph over `score` and its tangent `grad`, which are both scaled
    out: TensorSpec
    query: TensorSpec | None
    key: TensorSpec | None
    value: TensorSpec | None


class Spec(NamedTuple):
    """All that the choice of a back end and of its kernels may depend on, for one pass. It holds no tensor."""

    settings: Settings
    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    dtype: torch.dtype
    device: torch.device
    program: Program  # safe to evaluate at the positions of this call, and not in lanes past its ends
    parameter_places: tuple[int, ...]  # of the program's parameters among the trace's numbers
    mask_slices: Pair | None  # the batch size and heads of the tile map
    scale_is_positive: bool  # and so near 1 that an exponential's own factor can absorb it
    has_dropout: bool
    trained: Trained | None  # None if no backward pass can follow
    upstream: tuple[TensorSpec, TensorSpec] | None  # in a backward pass, the output and its gradient
    is_deterministic: bool
    allows_tf32: bool
    threads: int
    entries: tuple[int, ...] | None = None  # the shape of an index mask's entries
    tangents: TangentSpec | None = None  # in a forward-mode pass
    tile_counts: tuple[TileCount, ...] = ()  # in a large call whose mask might gain by `retiling`
    order: TokenOrder | None = None  # of both the queries and the keys, if a back end has chosen one
    float8: torch.dtype | None = None  # of the keys and the values, if they are not of `dtype`
    table_width: int = 0  # the pages of a batch entry, if the key and the value are pools
    has_float8_query: bool = False
    value_starts_at_key: bool = False  # whether the values are narrower than the keys, and have their address

    @property
    def variations(self) -> list[str]:
        """What sets the pass apart from softmax attention over blocks. A back end declines those that it lacks."""
        settings = self.settings
        flags = settings.is_indexed, not settings.softmax, settings.weights, self.tangents
        return [name for name, flag in zip(VARIATIONS, flags, strict=True) if flag]

    @property
    def extents(self) -> Extents:
        """The sizes of the scores. Under an order, the lengths count its gaps too."""
        batch, heads, q_len, _ = self.query.shape
        if self.order is not None:
            return batch, heads, self.order.padded_length, self.order.padded_length
        return batch, heads, q_len, self.key.shape[2] * (self.table_width or 1)

    @property
    def has_stored_keys(self) -> bool:
        return self.float8 is not None or self.table_width > 0

    @property
    def value_is_key(self) -> bool:
        """Whether the values are a view of the keys' first columns, and not of all."""
        return self.value_starts_at_key and self.value.steps == self.key.steps

    @property
    def page_size(self) -> int:
        """It is 0 without a page table."""
        return self.key.shape[2] if self.table_width else 0

    @property
    def sharers(self) -> int:
        """How many query heads in a row have the same keys, and the same blocks or entries."""
        if self.entries:
            return math.gcd(self.group, self.query.shape[1] // self.entries[1])
        return self.group if self.mask_slices is None or self.mask_slices[1] == 1 else 1

    @property
    def group(self) -> int:
        """The query heads for each head of keys."""
        return self.query.shape[1] // self.key.shape[1]

    @property
    def block_size(self) -> Pair:
        """The block size, as the tile map has it. Without a mask, the whole matrix is one block."""
        lengths = self.extents[2:]
        return clipped(self.settings.block_size or lengths, lengths)

    @property
    def out(self) -> TensorSpec:
        return self.query.dense(self.value.shape[3])

    @property
    def keeps_lse(self) -> bool:
        return self.settings.wants_lse or self.trained is not None or self.program.can_fail

    def mods(self, inputs: Inputs) -> Mods:
        return Mods.of(self.program, self.parameter_places, inputs.trace)


# A plan takes `Inputs`, and what its kind of pass starts from:
#
#   forward                          → `Outputs`
#   backward       `Upstream`        → `Gradients`
#   forward mode   `Tangents`        → the tangents of the output and of lse, each laid out as a new result is
#   weights        a contiguous lse  → contiguous float32 `exp(score - lse)`, with 0 where hidden or lse is `-inf`:
#                                      for each pair, summed for each key, or summed for each entry of an index mask
Plan = Callable[..., Any]
Choose = Callable[[Search], Any]  # gives the kernel that the search has settled on


class Listing(NamedTuple):
    """Generated code, for people to read."""

    text: str
    suffix: str


class Backend(Protocol):
    """A module with these names. Only `reference` is given a spec with an empty dimension.

    One that uses `retiling` also has `cheapest_count(spec)`, which returns its choice among the spec's `tile_counts`.
    One with an 8-bit kernel has `why_not_quantized(spec)`. One that takes `stored_keys` has `reads_as_stored(spec)`.
    """

    NAME: str

    def unsupported(self, spec: Spec) -> str | None:
        """Returns why it cannot run the spec, as a clause."""

    def plan(self, spec: Spec, choose: Choose) -> Plan:
        """Loads every kernel that the pass needs, or raises `ToolchainError`."""

    def describe(self, spec: Spec) -> str:
        """Returns which kernels it would choose, untuned, for people to read."""

    def listing(self, spec: Spec) -> Listing | None:
        """Returns what it generates from the mods for the forward pass, if anything."""


def key_length(key: Tensor, table: PageTable | None) -> int:
    return key.shape[2] if table is None else key.shape[2] * table.pages.shape[1]


def score_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def result_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of a plan's output, given the query's."""
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


def coarse_lse(dtype: torch.dtype) -> float:
    """Returns the size beyond which an lse has lost the log of its row's total, and so cannot give the weights back.

    A row below minus this is padding that a huge negative number hides. It passes no gradient, on any back end.
    """
    return 2 / torch.finfo(dtype).eps


def weights_shape(per: str, extents: tuple[int, ...], entries: Any) -> tuple[int, ...]:
    batch, heads, _, kv_len = extents
    return extents if per == "pair" else (batch, heads, kv_len) if per == "key" else (batch, *entries[1:])


def default_scale(width: int) -> float:
    return (width or 1) ** -0.5


def address_of(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
