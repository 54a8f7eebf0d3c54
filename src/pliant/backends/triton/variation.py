"""`Variation`: what sets a kernel apart from those of softmax attention over blocks."""

import dataclasses

import triton

from ..spec import Spec
from ..stored_keys import FLOAT8
from .kernels.rows import part_edges
from .tilings import LONGEST_SIDE, Role

_ATOMIC_COST = 4  # of adding to a key's gradients, in gathers of one head's query and its output's gradient
_WIDEST_ATOMIC_ENTRY = 8  # a wider one fills enough of a tile of keys


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variation:
    """The defaults describe the usual kernels."""

    softmax: bool = True
    weights: str = ""
    is_forward_mode: bool = False
    moves_query: bool = False  # whether it has a tangent
    moves_key: bool = False
    moves_value: bool = False
    entry_size: int = 0  # the keys that an entry shows, under an index mask
    sharers: int = 1  # the heads of a token that a program takes together
    adds_to_keys: bool = False  # whether the kernel for dQ only leaves factors, with which atomics add to dK and dV
    value_is_key: bool = False  # whether the values are the keys' first columns, and need no load of their own
    scheduled_queries: int = 0  # in a row of the schedule, if a pass with split keys has more than one such row
    float8: str = ""  # the format of the keys and the values, if they are widened on the chip
    page_size: int = 0  # if they are found through a page table

    @classmethod
    def of(cls, spec: Spec, role: Role) -> "Variation":
        size, sharers, weights = entry_size_of(spec), spec.sharers if spec.entries else 1, spec.settings.weights
        query, key, value = [x is not None for x in spec.tangents[2:]] if spec.tangents else [False] * 3
        is_narrow = 0 < size <= min(sharers // _ATOMIC_COST, _WIDEST_ATOMIC_ENTRY)
        is_long = role is Role.DECODE and spec.mask_slices is not None and spec.extents[2] > LONGEST_SIDE
        return cls(
            softmax=spec.settings.softmax,
            weights=weights,
            is_forward_mode=spec.tangents is not None,
            moves_query=query,
            moves_key=key,
            moves_value=value,
            entry_size=size,
            sharers=1 if weights == "key" else sharers,
            adds_to_keys=role is Role.QUERY_GRADIENTS and is_narrow and not spec.is_deterministic,
            value_is_key=(role is not Role.KEY_GRADIENTS if size else role is Role.DECODE) and _is_first_part(spec),
            scheduled_queries=LONGEST_SIDE if is_long else 0,
            float8=FLOAT8[spec.float8] if spec.float8 else "",
            page_size=spec.page_size,
        )

    def names(self) -> list[str]:
        """Returns its part of a tuning record's name. That of the usual kernels is empty."""
        changed = [x.name for x in dataclasses.fields(self) if getattr(self, x.name) != x.default]
        return [f"{name}={getattr(self, name)}" for name in changed]

    def pitch_in(self, role: Role, inner: int) -> int:
        """Returns the lanes for an entry's keys or a token's heads, padded so that a tile has whole items or one."""
        lanes = self.sharers if role is Role.KEY_GRADIENTS else self.entry_size
        return triton.next_power_of_2(lanes) if lanes < inner else lanes + -lanes % inner


def entry_size_of(spec: Spec) -> int:
    """Returns 0 without an index mask. A block that is longer than all the keys is cut, but seldom to a new size."""
    if not spec.settings.is_indexed or spec.settings.block_size is None:
        return 0
    return min(spec.settings.block_size[1], max(triton.next_power_of_2(spec.extents[3]), LONGEST_SIDE))


def _is_first_part(spec: Spec) -> bool:
    """Whether the values are just the first part of a tile of keys."""
    width, edges = spec.value.shape[3], part_edges(spec.key.shape[3])
    return spec.value_is_key and len(edges) > 2 and width == edges[1]
