"""Chooses what suits short rows: tiles that fit the lengths, and a backward pass whose blocks own whole heads."""

import math

from ...compiler.ir.graph import Axis
from ...compiler.passes.bias_matrix import bias_matrix_of
from ...runtime import cuda
from ...sparsity.tile_map import WORD, ceil_div
from ..spec import Spec
from .config import (
    MAX_SHARED_BYTES,
    Config,
    ForwardConfig,
    HeadsConfig,
    Operands,
    ResidentBiasConfig,
    backward_configs,
    forward_configs,
)
from .mask_bits import is_costly
from .schedule import Schedule

_SHORT = 1024  # tokens. Beyond, a ragged tile is a small share of the work
_WORTH_A_KERNEL = 2**24  # scores. A smaller call takes the card less time than the host, whatever its tiles
_MIN_SHARERS = 8  # of a resident bias
_TALL_GAIN = 1.12  # of tiles of 192 queries over those of 128, in scores a second

# For estimates of a backward pass, in microseconds on an H200.
_TILE = 2.9
_LAUNCH = 8
_BYTE = 1 / 3e6
_MAX_SUMS_SHARE = 0.5  # of L2, for all the blocks' own sums


def forward_config(spec: Spec, operands: Operands) -> Config | None:
    """Returns a configuration that wastes less of its tiles than the usual one, if there is any."""
    if math.prod(spec.extents) < _WORTH_A_KERNEL or min(spec.extents[2:]) > _SHORT or operands.v_width > 128:
        return None
    usual, (q_len, kv_len) = forward_configs(operands, spec.program)[0], spec.extents[2:]
    if operands.bias_itemsize:
        return _with_resident_bias(spec, operands, usual.max_hoisted)
    straddles = operands.masked and 192 < q_len <= _SHORT  # the usual blocks, whose edges are much of a short mask
    is_too_tall = straddles or ceil_div(q_len, 192) * 192 > _TALL_GAIN * ceil_div(q_len, 128) * 128
    config = ForwardConfig(128, 128, True, usual.max_hoisted) if is_too_tall else usual
    config = config._replace(tile_keys=_fitted(spec, operands, kv_len, least=64))
    return None if config == usual else config


def _with_resident_bias(spec: Spec, operands: Operands, hoisted: int) -> ResidentBiasConfig | None:
    """Returns None unless many batch entries share the bias, and a whole row of its tiles fits."""
    bias = bias_matrix_of(spec.program)
    if bias is None or Axis.BATCH in bias.reads or spec.extents[0] < _MIN_SHARERS:
        return None
    configs = [ResidentBiasConfig(128, 128, True, hoisted, 2, n, ceil_div(spec.extents[3], 128)) for n in (2, 1)]
    return next((x for x in configs if x.shared_bytes(operands) <= MAX_SHARED_BYTES), None)


def backward_config(spec: Spec, operands: Operands) -> HeadsConfig | None:
    """Returns a configuration whose blocks own whole heads, if that should be the faster way."""
    assert spec.trained is not None
    (q_len, kv_len), width = spec.extents[2:], max(operands.qk_width, operands.v_width)
    if kv_len > _SHORT or width > 128 or is_costly(spec.program):
        return None
    may_fit = math.prod(spec.extents) >= _WORTH_A_KERNEL and not spec.trained.slots
    height = 64 if width > 64 else _fitted(spec, operands, q_len, least=80) if may_fit else 128
    config = HeadsConfig(height, backward_configs(operands, spec.program)[0].max_hoisted)
    if operands.bias_itemsize == 4:  # for which a taller tile leaves no room
        config = config._replace(tile_queries=64)
    return config if min(_schedules(spec, config))[0] < _usual_time(spec, config.tile_queries) else None


def _usual_time(spec: Spec, tile_queries: int) -> float:
    """Returns an estimate for blocks that own one tile of keys, and add to dQ in global memory."""
    batch, heads, q_len, kv_len = spec.extents
    tiles = _waves(spec, batch * heads * ceil_div(kv_len, 128)) * ceil_div(q_len, tile_queries)
    return tiles * _TILE + 4 * 4 * math.prod(spec.query.shape) * _BYTE + (1 if spec.group == 1 else 3) * _LAUNCH


def head_schedule(spec: Spec, config: HeadsConfig) -> Schedule:
    return min(_schedules(spec, config))[1]


def own_sums_bytes(spec: Spec, schedule: Schedule) -> int:
    """Returns the size of all the blocks' sums of dQ. A tile that is visited once needs none."""
    blocks = min(schedule.items, cuda.card(spec.device.index).multiprocessors)
    return blocks * schedule.heads_per_group * schedule.split_tiles * 128 * 64 * 4 if spec.extents[3] > 128 else 0


def _schedules(spec: Spec, config: HeadsConfig) -> list[tuple[float, Schedule]]:
    """Returns each way to group the heads and split their queries, with an estimate of its time."""
    (batch, heads, q_len, kv_len), found = spec.extents, []
    q_tiles, room = ceil_div(q_len, config.tile_queries), _MAX_SUMS_SHARE * cuda.card(spec.device.index).l2_bytes
    for together in [n for n in range(1, spec.sharers + 1) if spec.sharers % n == 0]:
        for split_tiles in [1 << n for n in range(WORD.bit_length()) if 1 << n < 2 * q_tiles]:
            groups, splits = batch * heads // together, ceil_div(q_tiles, split_tiles)
            schedule = Schedule(groups * splits, groups, heads // together, 0, 0, together, splits, split_tiles)
            time = _waves(spec, schedule.items) * together * min(split_tiles, q_tiles) * ceil_div(kv_len, 128) * _TILE
            if schedule.items > math.prod(spec.key.shape[:2]):  # then the parts of dK and dV are summed
                time += 2 * _LAUNCH + 4 * schedule.items * kv_len * (spec.key.shape[3] + spec.value.shape[3]) * _BYTE
            found.append((time if own_sums_bytes(spec, schedule) <= room else math.inf, schedule))
    return found


def _waves(spec: Spec, items: int) -> int:
    return ceil_div(items, cuda.card(spec.device.index).multiprocessors)


def _fitted(spec: Spec, operands: Operands, length: int, least: int) -> int:
    """Returns the shortest side with which a length needs no more tiles than with 128.

    Several such tiles would straddle a mask's blocks, and a bias tile is copied in larger pieces.
    """
    tiles = ceil_div(length, 128)
    if length > _SHORT or operands.bias_itemsize or (operands.masked and tiles > 1):
        return 128
    return max(ceil_div(length, 16 * tiles) * 16, least)
