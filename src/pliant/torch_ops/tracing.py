"""Takes a valid call, whose mods are still Python functions, to its outputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import plans
from ..backends.dropout import draw_seeds
from ..backends.reference import softmax, uncompiled
from ..backends.spec import Inputs, Outputs, PageTable, Settings, default_scale, key_length, score_type
from ..backends.stored_keys import as_plain
from ..compiler.binding import on_device
from ..compiler.dense import DenseMod, warn_untraceable
from ..compiler.trace.tracer import Mod, trace
from ..errors import BackendError, UntraceableError
from ..sparsity.lists import Blocks
from ..torch_internals import hidden_from_dynamo, values_are_unknown
from . import autograd, dispatch
from .dispatch import is_dtensor
from .masks import as_planes


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    score_mod: Mod | None
    mask_mod: Mod | None
    blocks: Blocks | None
    settings: Settings
    dropout_p: float = 0.0
    sinks: Tensor | None = None
    lse: Tensor | None = None  # in a call for the weights, which then take the place of the output
    table: PageTable | None = None


@hidden_from_dynamo
def attend(call: Call, seeds: Tensor | None = None) -> Outputs:
    """Draws the seeds of dropout itself, unless it is given some."""
    if call.dropout_p and seeds is None:
        seeds = draw_seeds(call.query)
    if type(call.query) is not Tensor and is_dtensor(call.query):
        return _attend_sharded(as_plain(call), seeds)
    try:
        inputs = traced(call, seeds)
    except UntraceableError as error:
        forced = call.settings.backend
        if forced not in ("AUTO", "REFERENCE"):
            raise BackendError(f"BACKEND={forced!r} cannot run this call: pliant cannot compile {error}") from error
        warn_untraceable(error)
    else:
        if call.lse is not None:
            return Outputs(dispatch.weights(call.settings, inputs, call.lse), call.lse, None)
        return autograd.attend(call.settings, inputs)
    return _attend_uncompiled(as_plain(call), seeds)


def traced(call: Call, seeds: Tensor | None = None) -> Inputs:
    """Raises `UntraceableError` for a mod that is outside the mod language."""
    query, key, value, scale, score_mod, mask_mod, blocks, _, dropout_p, sinks, _, table = call
    if scale is None and type(width := query.shape[3]) is int:
        scale = default_scale(width)
    elif type(scale) is torch.SymFloat:
        scale, score_mod = 1.0, _scaled(score_mod, scale)
    mods = trace(score_mod, mask_mod, score_type(query.dtype), query.device)
    if mods.captures:
        mods = on_device(mods, query.device)
    if blocks is not None and len(blocks.tensors) > 1:
        blocks = as_planes(blocks, (query.shape[2], key_length(key, table)))
    mask, tiles = (None, None) if blocks is None else (blocks.tensors[0], blocks.tiles)
    return Inputs(query, key, value, sinks, seeds, mask, scale, float(dropout_p), table, tiles, mods)


def _attend_sharded(call: Call, seeds: Tensor | None) -> Outputs:
    from .sharding import Sharding

    sharding = Sharding(call.query)
    call = call._replace(score_mod=sharding.shifted(call.score_mod), mask_mod=sharding.shifted(call.mask_mod))
    try:
        inputs = sharding.local_inputs(traced(call, seeds))
    except UntraceableError as error:  # its captures are unknown, so their gradients could not be reduced
        raise NotImplementedError(
            f"DTensors need mods that pliant can compile, and it cannot compile {error}. Wrap the call in "
            "torch.distributed.tensor.experimental.local_map."
        ) from error
    return sharding.distributed(autograd.attend(sharding.local_settings(call.settings), inputs))


def _attend_uncompiled(call: Call, seeds: Tensor | None) -> Outputs:
    inputs = traced(call._replace(score_mod=None, mask_mod=None, scale=1.0), seeds)._replace(scale=call.scale)
    (batch, heads, q_len, _), unbuilt = call.query.shape, call.settings.unbuilt
    if unbuilt and call.mask_mod and not values_are_unknown():
        mask = DenseMod(call.mask_mod, (batch, heads, q_len, call.key.shape[2]), call.query.device)
        plans.check_unbuilt(unbuilt, mask.reads(), batch, heads)
    inputs = plans.completed(call.settings, inputs)
    modify = uncompiled.modifier(call.score_mod, call.mask_mod, inputs)
    if call.lse is not None:
        return Outputs(softmax.weigh(call.settings, inputs, modify, call.lse).detach(), call.lse, None)
    return softmax.attend(call.settings, inputs, modify)


def _scaled(score_mod: Mod | None, scale: Any) -> Mod:
    """Moves a scale that changes between calls into the score mod, as a number.

    As a float argument, it would be compiled in.
    """
    return lambda score, *position: score * scale if score_mod is None else score_mod(score * scale, *position)
