"""Carries mods through Dynamo, which never reads pliant's tracer. Only code that Dynamo is tracing imports this.

Dynamo records each mod as an FX subgraph, on 0-d tensors, with all that it closes over as operands. So Dynamo guards
the closure, and makes a changing number symbolic, by its own rules. Whoever runs Dynamo's graph later, such as
AOTAutograd, gets each subgraph back as a Python function, and hands it to the very code that an eager call runs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends.spec import Outputs, Settings, score_type
from ..compiler.trace.symbols import Traced
from ..compiler.trace.tracer import Mod
from ..compiler.untraced import subscript_on_device
from ..errors import warn_once
from ..sparsity.lists import Blocks
from ..torch_internals import at_dual_level, dual_level
from . import masks, tracing
from .dispatch import is_dtensor
from .recorded_mod import Placeholder, RecordedMod

try:
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as with_side_effects
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper, wrap

    IS_SUPPORTED = True
except ImportError as error:
    IS_SUPPORTED = False
    warn_once(f"pliant breaks the graph of torch.compile on torch {torch.__version__}: {error}")

_Kind = tuple[torch.dtype, bool]  # of a mod's argument: its dtype, and whether it requires a gradient


def attend(call: tracing.Call) -> Outputs:
    query, key, value, scale, score_mod, mask_mod, blocks, settings, *others = call
    arguments = dual_level(), query, key, value, scale, None if blocks is None else blocks[:3], settings[:], *others
    # Dynamo drops the backward of an `autograd.Function` whose arguments need no gradient.
    score = score_type(query.dtype), query.requires_grad or key.requires_grad
    out, lse, *rest = _with_mods(_attend, [(score_mod, score), (mask_mod, None)], query, arguments)
    return Outputs(out, lse, rest[0] if settings.wants_max else None)


def build(mask_mod: Mod, like: Tensor, *arguments: Any) -> Tensor:
    return _with_mods(_build, [(mask_mod, None)], like, (like, *arguments))


def build_dense(mod: Mod, like: Tensor, extents: Any, is_score_mod: bool) -> Tensor:
    score = (torch.float32, False) if is_score_mod else None
    return _with_mods(_build_dense, [(mod, score)], like, (like, extents, is_score_mod))


# ---- The nodes that Dynamo's graph calls


def _as_mod(mod: Any) -> Any:
    """Returns a mod as a function.

    While Dynamo finds a node's shapes, a mod is just its 0-d result, which may require a gradient.
    """
    return (lambda *_: mod) if isinstance(mod, Tensor) else mod


@torch.compiler.allow_in_graph
def _attend(score_mod: Any, mask_mod: Any, *arguments: Any) -> tuple[Tensor, ...]:
    level, query, key, value, scale, blocks, fields, *rest = arguments
    mods, settings = (_as_mod(score_mod), _as_mod(mask_mod)), Settings(*fields)._replace(wants_lse=True)
    call = tracing.Call(query, key, value, scale, *mods, blocks and Blocks(*blocks), settings, *rest)
    with at_dual_level(level):
        outputs = tracing.attend(call)
    if settings.weights:  # a subgraph may not return its own input
        return outputs.out, outputs.lse.clone()
    return tuple(x for x in outputs if x is not None)[: 2 + settings.wants_max]


@torch.compiler.allow_in_graph
def _build(mask_mod: Any, *arguments: Any) -> Tensor:
    return masks.build(_as_mod(mask_mod), *arguments)


@torch.compiler.allow_in_graph
def _build_dense(mod: Any, *arguments: Any) -> Tensor:
    return masks.build_dense(_as_mod(mod), *arguments)


@torch.compiler.allow_in_graph
def _subscript(table: Any, key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(x, Traced) for x in (table, *parts)):
        return table[key]
    return subscript_on_device(table.full_tensor() if is_dtensor(table) else table, key)


@torch.compiler.allow_in_graph
def _example(dtype: torch.dtype, requires_grad: bool, device: torch.device) -> Tensor:
    return torch.empty((), dtype=dtype, device=device, requires_grad=requires_grad)


# ---- Recording


def _with_mods(node: Callable[..., Any], mods: Sequence[tuple[Any, Any]], like: Tensor, arguments: Any) -> Any:
    """`node(*mods, *arguments)`. Each mod comes with its score's `_Kind`, or None if it is a mask mod."""

    def region() -> Any:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo could not follow a mod, and has broken the graph
            return node(*[mod for mod, _ in mods], *arguments)
        return node(*[None if mod is None else _record(mod, score, like.device) for mod, score in mods], *arguments)

    if not IS_SUPPORTED:
        return torch.compiler.disable(region)()
    # Dynamo counts a graph's first mode as a side effect, which it refuses in a subgraph: ours, or a checkpoint's.
    with_side_effects(_enter_a_mode)
    return wrap(region)  # one opaque node, so that no pass over the outer graph meets a function in place of a tensor


def _record(mod: Mod, score: _Kind | None, device: torch.device) -> Tensor:
    """Records a mod as a subgraph.

    `dynamo_bypassing_wrapper(f, g)` traces `g`, and leaves `f(subgraph)(*operands)` in the graph.
    """
    kinds = ([] if score is None else [score]) + [(torch.int64, False)] * 4

    def make_arguments() -> tuple[Tensor, ...]:
        return tuple([_example(*kind, device) for kind in kinds])

    def run_mod() -> Tensor:
        with _Indexing():
            result = mod(*[argument.clone() for argument in arguments])
        if isinstance(result, Tensor):
            return result.clone()
        return arguments[0].new_full((), result, dtype=torch.bool if isinstance(result, bool) else kinds[0][0])

    arguments = dynamo_bypassing_wrapper(_placeholders, make_arguments)
    return dynamo_bypassing_wrapper(_as_function, run_mod)


class _Indexing(TorchFunctionMode):
    """PyTorch would read a 0-d index with `.item()`, which Dynamo cannot trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or func is operator.getitem:  # the second is strict export's spelling
            return _subscript(*args)
        return func(*args, **(kwargs or {}))


def _enter_a_mode() -> None:
    with _Indexing():
        pass


# ---- Running what was recorded


def _placeholders(_: Any) -> Callable[..., Any]:
    return lambda *_: [Placeholder(position) for position in range(5)]


def _as_function(subgraph: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: (RecordedMod(subgraph, operands),)
