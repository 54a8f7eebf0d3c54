"""Runs transformers' continuous batching on packed calls.

The engine accepts a fixed list of implementations, and any with "flash" in its name. But such a name also makes models
import the `flash_attn` package and take its shortcuts. So the one method that checks the name is wrapped instead. For a
name that is not on its list the engine builds no mask, and describes each batch as it does for FlashAttention.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from .. import masks
from ..serving.varlen import VarlenPlan
from .model_hooks import NAME

_SLIDING = "sliding_attention"


def admit_pliant() -> None:
    """Keeps the engine from refusing pliant, or from switching to FlashAttention. Other models are left as they are."""
    from transformers import ContinuousBatchingManager

    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None or getattr(switch, "is_wrapped_by_pliant", False):
        return

    @functools.wraps(switch)
    def switch_to_cb_friendly_attn(manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *arguments, **options)

    switch_to_cb_friendly_attn.is_wrapped_by_pliant = True  # type: ignore[attr-defined]
    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_to_cb_friendly_attn  # type: ignore[method-assign]


def attend_packed(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: dict[str, Any],
    unsupported: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    """Takes `[1, heads, tokens, D]`, with the keys that the engine has gathered, and returns `[1, tokens, heads, Dv]`.

    Args:
        batch: the arguments that the engine passes to the model.
        unsupported: the model's arguments that are indexed by a rectangle of queries and keys, and so must be None.
    """
    layer = type(module).__name__
    for name, x in unsupported.items():
        if x is not None:
            raise NotImplementedError(f"pliant cannot combine continuous batching with the `{name}` of {layer}")
    kv_edges = batch["cu_seq_lens_k"]
    if "cache" in batch:  # transformers 5.17 leaves the update to the attention function
        rows = batch["cache"].update(key, value, module.layer_idx, batch["read_index"], batch["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in rows)
        kv_edges = kv_edges if isinstance(kv_edges, Tensor) else kv_edges[_layer_type(module)]
    if not isinstance(kv_edges, Tensor):  # the cache's `update` picks the layer's own from a dict
        raise NotImplementedError(f"continuous batching needs each layer to update the cache, and {layer} does not")
    plan = _plan_for(module, batch["cu_seq_lens_q"], kv_edges)
    return plan.attend(*(x[0].transpose(0, 1) for x in (query, key, value)), **options).contiguous()[None]


def _plan_for(module: Any, q_edges: Tensor, kv_edges: Any) -> VarlenPlan:
    """Returns the plan of this pass for the layers of one type, which the engine gives the same `kv_edges`.

    A pass ends when the layer that made the plan comes again. The engine captures a CUDA graph on the tensors that it
    has just warmed up with, and the graph must build a mask of its own.
    """
    maker, plan = getattr(kv_edges, "_pliant_plan", (module, None))
    if plan is None or maker is module:
        plan = _new_plan(module, q_edges, kv_edges.detach())  # an alias, so that the two form no cycle
        kv_edges._pliant_plan = module, plan
    return plan


def _new_plan(module: Any, q_edges: Tensor, kv_edges: Tensor) -> VarlenPlan:
    mask_mod = masks.window(module.config.sliding_window - 1) if _layer_type(module) == _SLIDING else masks.causal
    return VarlenPlan(q_edges, kv_edges, mask_mod=mask_mod)


def _layer_type(module: Any) -> str:
    """It comes from the configuration, as the engine's does. Not every model passes its window to attention."""
    types, window = (getattr(module.config, name, None) for name in ("layer_types", "sliding_window"))
    return _SLIDING if window and (types is None or types[module.layer_idx] == _SLIDING) else "full_attention"
