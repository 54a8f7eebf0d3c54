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

from ..backends.problem import Outputs, score_type
from ..compiler.symbols import Traced
from ..compiler.tracer import Mod
from ..compiler.untraced import subscript_on_device
from ..errors import warn_once
from ..sparsity.lists import Blocks
from . import masks
from .call import Call

try:
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as with_side_effects
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper, wrap

    IS_SUPPORTED = True
except ImportError as error:
    IS_SUPPORTED = False
    warn_once(f"pliant breaks the graph of torch.compile on torch {torch.__version__}: {error}")

_Kind = tuple[torch.dtype, bool]  # of a mod's argument: its dtype, and whether it requires a gradient


def attend(call: Call, wants_max: bool) -> Outputs:
    query, key, value, scale, score_mod, mask_mod, blocks, options, dropout_p, sinks = call
    arguments = query, key, value, scale, None if blocks is None else blocks[:3], options, dropout_p, sinks, wants_max
    # Dynamo drops the backward of an `autograd.Function` whose arguments need no gradient.
    score = score_type(query.dtype), query.requires_grad or key.requires_grad
    out, lse, *rest = _with_mods(_attend, [(score_mod, score), (mask_mod, None)], query, arguments)
    return Outputs(out, lse, rest[0] if wants_max else None)


def build(mask_mod: Mod, like: Tensor, *arguments: Any) -> Tensor:
    return _with_mods(_build, [(mask_mod, None)], like, (like, *arguments))


def build_dense(mod: Mod, like: Tensor, extents: Any, is_score_mod: bool) -> Tensor:
    score = (torch.float32, False) if is_score_mod else None
    return _with_mods(_build_dense, [(mod, score)], like, (like, extents, is_score_mod))


# ---- The nodes that Dynamo's graph calls


def _as_mod(mod: Any) -> Any:
    """While Dynamo finds a node's shapes, a mod is just its 0-d result, which may require a gradient."""
    return (lambda *_: mod) if isinstance(mod, Tensor) else mod


@torch.compiler.allow_in_graph
def _attend(score_mod: Any, mask_mod: Any, *arguments: Any) -> tuple[Tensor, ...]:
    query, key, value, scale, blocks, *rest, wants_max = arguments
    call = Call(query, key, value, scale, _as_mod(score_mod), _as_mod(mask_mod), blocks and Blocks(*blocks), *rest)
    return tuple(x for x in call.run(wants_max) if x is not None)[: 2 + wants_max]


@torch.compiler.allow_in_graph
def _build(mask_mod: Any, *arguments: Any) -> Tensor:
    return masks.build(_as_mod(mask_mod), *arguments)


@torch.compiler.allow_in_graph
def _build_dense(mod: Any, *arguments: Any) -> Tensor:
    return masks.build_dense(_as_mod(mod), *arguments)


@torch.compiler.allow_in_graph
def _subscript(table: Any, key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    return table[key] if any(isinstance(x, Traced) for x in (table, *parts)) else subscript_on_device(table, key)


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
    """`dynamo_bypassing_wrapper(f, g)` traces `g`, and leaves `f(subgraph)(*operands)` in the graph."""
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


class _Placeholder:
    def __init__(self, position: int) -> None:
        self.position = position


def _placeholders(_: Any) -> Callable[..., Any]:
    return lambda *_: [_Placeholder(position) for position in range(5)]


def _as_function(subgraph: Callable[..., Any]) -> Callable[..., Any]:
    def close_over(*operands: Any) -> tuple[Mod]:
        return (lambda *args: subgraph(*[args[x.position] if type(x) is _Placeholder else x for x in operands])[0],)

    return close_over
