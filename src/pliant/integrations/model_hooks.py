"""Refuses a transformers model that would never call pliant, and prepares the others.

transformers takes any registered name for any model, and offers no hook. So three of its methods are wrapped.
"""

from __future__ import annotations

import copy
import functools
import inspect
import re
import sys
from typing import Any

import torch

from .lazy_mask import checkpoint_without_masks

NAME = "pliant"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def install_hooks(base: Any) -> None:
    """Wraps the methods of `PreTrainedModel`, once. They leave a model that does not ask for pliant as it is."""
    choose, finish = base.get_correct_attn_implementation, base.post_init
    set_checkpointing = base._set_gradient_checkpointing
    if getattr(finish, "is_wrapped_by_pliant", False):
        return

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if chosen == NAME:
            _complete_layer_tables(model, base)
        _configure_indexers(model, chosen)
        return chosen

    @functools.wraps(finish)
    def post_init(model: Any) -> None:
        if model.config._attn_implementation == NAME:
            if _outermost_model(base) is model:
                _check_calls_interface(model, base)
            _configure_indexers(model, NAME)
        finish(model)

    @functools.wraps(set_checkpointing)
    def set_gradient_checkpointing(model: Any, *arguments: Any, **options: Any) -> None:
        checkpoint = options.get("gradient_checkpointing_func")
        if checkpoint is not None and model.config._attn_implementation == NAME:
            options["gradient_checkpointing_func"] = functools.partial(checkpoint_without_masks, checkpoint)
        set_checkpointing(model, *arguments, **options)

    post_init.is_wrapped_by_pliant = True  # type: ignore[attr-defined]
    base.get_correct_attn_implementation, base.post_init = get_correct_attn_implementation, post_init
    base._set_gradient_checkpointing = set_gradient_checkpointing


def is_recording_weights() -> bool:
    """Returns whether the running model collects attention weights. Some, such as GPT-2, do not tell their layers."""
    if torch.compiler.is_compiling():  # Dynamo cannot read a context variable
        return False
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return collector is not None and any(name.endswith("attentions") for name in collector.get() or ())


def _refusal(model: Any) -> ValueError:
    return ValueError(
        f'{type(model).__name__} cannot use attn_implementation="{NAME}": it has attention of its own, which does not '
        "go through transformers' attention interface. Load it with another implementation."
    )


def _outermost_model(base: type) -> Any:
    """Returns the outermost model under construction. Only the stack shows it, since a part has no parent yet."""
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), base):
            outermost = frame.f_locals["self"]
        frame = frame.f_back
    return outermost


def _check_calls_interface(model: Any, base: type) -> None:
    """Raises if a model has attention, and none of it reaches the interface. A part may keep its own."""
    kinds = {kind for module in model.modules() if not isinstance(module, base) for kind in type(module).__mro__}
    layers = [kind for kind in kinds if issubclass(kind, torch.nn.Module)]
    if any(re.search("Attention|Attn", kind.__name__) for kind in layers) and not any(map(_calls_interface, layers)):
        raise _refusal(model)


def _calls_interface(layer: type) -> bool:
    """Looks for the interface's name in a layer's methods, and for code from elsewhere also in its module."""
    methods = [inspect.unwrap(method) for method in vars(layer).values() if inspect.isfunction(method)]
    if any(inspect.isfunction(method) and _INTERFACE in method.__code__.co_names for method in methods):
        return True
    return not layer.__module__.startswith("transformers.") and _INTERFACE in _globals_of(layer)


def _globals_of(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _complete_layer_tables(model: Any, base: type) -> None:
    """Adds pliant to the tables in which some models look up an attention layer's class by the implementation."""
    for kind in type(model).__mro__:
        for table in _globals_of(kind).values():
            if type(table) is dict and isinstance(table.get("eager"), type):
                table.setdefault(NAME, functools.partial(_own_layer, table["eager"], base))


def _own_layer(eager: type, base: type, *arguments: Any, **options: Any) -> Any:
    """Builds an eager layer for a tower beside a language model, and refuses any other model that asks for one."""
    model = _outermost_model(base)
    if model is not None and model.config.get_text_config() is model.config:
        raise _refusal(model)
    return eager(*arguments, **options)


def _configure_indexers(model: Any, implementation: str) -> None:
    """Tells a block indexer that pliant is eager attention, since for other kernels it leaves the padding out."""
    for module in model.modules():
        indexer: Any = getattr(module, "indexer", None)
        if hasattr(indexer, "_config_before_pliant"):
            indexer.config = vars(indexer).pop("_config_before_pliant")
        if implementation == NAME and hasattr(indexer, "block_size") and hasattr(indexer, "config"):
            indexer._config_before_pliant, indexer.config = indexer.config, copy.copy(indexer.config)
            indexer.config._attn_implementation_internal = "eager"
