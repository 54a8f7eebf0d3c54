"""What the launches of all the attention kernels have in common: the sizes, the mods' values, dropout and the mask."""

from collections.abc import Sequence
from typing import Any

from ...compiler.render.triton import pack_captures
from ...runtime.triton_launcher import gpu_of
from ...sparsity.tile_map import TileMap, ceil_div
from .. import dropout
from ..spec import Choose, Inputs, Spec
from ..tensor_spec import ALIGNMENT, TensorSpec
from .kernels.dropout import Dropout
from .kernels.forward import Operands
from .kernels.pages import PagedView
from .kernels.rows import View
from .kernels.streaming import Streaming
from .kernels.sweep import Call
from .schedules import NO_MASK, index_arguments, mask_arguments, unscheduled
from .search import search_for
from .tilings import LONGEST_SIDE, Role
from .variation import Variation, entry_size_of


def view_steps(x: TensorSpec, itemsize: int) -> tuple[int, ...]:
    """Returns the strides of a `View`."""
    return tuple([step * itemsize // ALIGNMENT for step in x.steps[:3]])


def query_grid(spec: Spec) -> tuple[int, int]:
    """Returns the grid of a kernel that owns queries: runs of one head's or, under an index mask, one token's heads."""
    (batch, heads, q_len, _), sharers = spec.extents, spec.sharers
    return (batch * heads // sharers * q_len, sharers) if spec.settings.is_indexed else (batch * heads, q_len)


def key_grid(spec: Spec, slices: int) -> tuple[int, int]:
    """Returns the grid of a kernel that owns keys. Under an index mask, no tile crosses the end of a block."""
    kv_len, size = spec.extents[3], entry_size_of(spec)
    return (slices * ceil_div(kv_len, size), size) if size else (slices, kv_len)


class Launch:
    """A kernel with all the arguments that a spec fixes.

    Args:
        grid: a number of slices, and the rows in each, which the kernel takes an outer tile at a time.
        others: the layouts of what the pass reads and writes, besides the query, the key and the value.
    """

    def __init__(
        self,
        spec: Spec,
        choose: Choose,
        role: Role,
        grid: tuple[int, int],
        others: Sequence[TensorSpec],
        is_split: bool = False,
    ) -> None:
        (batch, heads, q_len, kv_len), layouts = spec.extents, (spec.query, spec.key, spec.value)
        wide = max(x.steps[2] for x in (*layouts, *others)) * (max(q_len, kv_len) + LONGEST_SIDE) >= 2**31
        self.role, self.variation = role, Variation.of(spec, role)
        self.kernel, self.static = choose(search_for(spec, role, self.variation, *grid, wide, is_split))
        outer, inner, subtile = self.static.outer.value, self.static.inner.value, self.static.subtile.value
        self.spec, self.gpu, self.programs = spec, gpu_of(spec.device), grid[0] * ceil_div(grid[1], outer)
        self.sizes = batch, heads, spec.group, q_len, kv_len
        stored = spec.float8 or spec.dtype
        self.steps = [view_steps(x, y.itemsize) for x, y in zip(layouts, (spec.dtype, stored, stored), strict=True)]
        in_decoding = (min(q_len, LONGEST_SIDE), subtile), spec.group, False
        cuts = {Role.DECODE: in_decoding, Role.KEY_GRADIENTS: ((inner, outer), 1, True)}
        self.cut = cuts.get(role, ((outer, inner), 1, False))

    def mask_arguments(self, tiles: TileMap) -> tuple[Any, Any]:
        return mask_arguments(self.gpu, tiles, *self.cut)

    def _mask(self, inputs: Inputs) -> tuple[Any, Any]:
        if inputs.tiles is not None:
            return self.mask_arguments(inputs.tiles)
        if inputs.mask is None:
            return NO_MASK
        _, heads, _, _, kv_len = self.sizes
        blocks = ceil_div(kv_len, self.variation.entry_size)
        return index_arguments(inputs.mask, heads, blocks, self.role is Role.KEY_GRADIENTS)

    def __call__(self, inputs: Inputs, *own: Any, programs: int = 0) -> None:
        """Launches the whole grid, or its first `programs`."""
        (query, key, value), mods, rate = self.steps, self.spec.mods(inputs), inputs.dropout_p
        keys: Any = View(inputs.key, *key)
        if inputs.table is not None:
            keys = PagedView._make((*keys, *inputs.table, self.spec.table_width, self.spec.key.shape[0]))
        operands = Operands(View(inputs.query, *query), keys, View(inputs.value, *value))
        drops: Any = 0 if inputs.seeds is None else Dropout(inputs.seeds, dropout.keep_below(rate), dropout.gain(rate))
        mask = self._mask(inputs)
        call = Call(*self.sizes, inputs.scale, pack_captures(mods.captures, mods.parameters), drops, *mask)
        self.gpu.launch(self.kernel, programs or self.programs, (operands, *own, call, self.static))


class StreamingLaunch(Launch):
    """Each program takes a run of steps, so long that the programs just fill the card."""

    def __init__(self, spec: Spec, choose: Choose, role: Role, others: Sequence[TensorSpec]) -> None:
        batch, heads, q_len, kv_len = spec.extents
        super().__init__(spec, choose, role, (batch * heads, q_len), others)
        outer, inner = self.static.outer.value, self.static.inner.value
        streamed, fixed = (heads, batch) if self.static.streams_heads else (batch, heads)
        owners = fixed * ceil_div(q_len, outer) * ceil_div(kv_len, inner)
        room = self.gpu.resident_programs(self.kernel)
        self.streaming = Streaming(ceil_div(streamed, max(room // owners, 1)))
        self.programs = owners * ceil_div(streamed, self.streaming.steps)

    def mask_arguments(self, tiles: TileMap) -> tuple[Any, Any]:
        return unscheduled(tiles)

    def __call__(self, inputs: Inputs, *own: Any, programs: int = 0) -> None:
        super().__call__(inputs, *own, self.streaming, programs=programs)
