"""Runs the user's mods on symbols. It happens at every call, so a changed closure or a fresh lambda is never stale."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, int64
from torch.overrides import TorchFunctionMode

from ..errors import ModError, UntraceableError
from ..torch_internals import autograd_nodes_created, is_transforming, values_are_unknown
from .symbols import Symbol, Traced, choose, is_element, lift, load, only_element
from .tape import Site, Tape, Trace, untraceable
from .vocabulary import FUNCTIONS

Mod = Callable[..., Any]


def trace(score_mod: Mod | None, mask_mod: Mod | None, score_dtype: torch.dtype, device: torch.device) -> Trace:
    """Raises `UntraceableError` for a mod that is valid tensor code, but outside the mod language."""
    tape = Tape(score_dtype, device)
    score = 0 if score_mod is None else _run(score_mod, tape, score_dtype).place
    if mask_mod is None:
        return tape.finish(score, tape.number(True, bool))
    mask = _run(mask_mod, tape, None)
    if mask.dtype is not torch.bool and mask.dtype is not bool:
        raise ModError(f"mask_mod must return a bool, and the one at {definition_site(mask_mod)} gives {mask.dtype}")
    return tape.finish(score, mask.place)


def definition_site(mod: Any) -> Site | str:
    code = getattr(getattr(mod, "func", mod), "__code__", None) or getattr(mod.__call__, "__code__", None)
    return Site(code.co_filename, code.co_firstlineno) if code else type(mod).__name__


def _run(mod: Mod, tape: Tape, score_dtype: torch.dtype | None) -> Symbol:
    """`score_dtype` is None for a mask mod."""
    mode, tape.paths = _Tracing(tape), 1
    try:
        with mode:
            result = _every_path(mod, tape, score_dtype, ())
    except (ModError, UntraceableError):
        raise
    except (TypeError, AttributeError, AssertionError, RuntimeError) as error:
        if not _runs_on_tensors(mod, tape.device, score_dtype):
            raise
        raise UntraceableError(
            f"code that needs real tensors ({error}) in the mod at {definition_site(mod)}"
        ) from error
    # Nothing tells a mode of `autograd.Function.apply`. The node that it makes gives it away.
    if autograd_nodes_created() != mode.autograd_nodes:
        raise UntraceableError(f"an autograd.Function in the mod at {definition_site(mod)}")
    return result


def _every_path(mod: Mod, tape: Tape, score_dtype: torch.dtype | None, script: tuple[bool, ...]) -> Symbol:
    """The mod's value over all the paths that begin as `script` says, joined by `where`."""
    tape.script, tape.conditions = script, []
    position = Symbol(tape, 1, int64), Symbol(tape, 2, int64), Symbol(tape, 3, int64), Symbol(tape, 4, int64)
    result = mod(*position) if score_dtype is None else mod(Symbol(tape, 0, score_dtype), *position)
    if type(result) is not Symbol:
        if result is None or isinstance(result, tuple | list):
            raise ModError(f"the mod at {definition_site(mod)} returns {type(result).__name__}, not one value")
        result = only_element(lift(tape, result))
    unscripted = tape.conditions[len(script) :]
    while unscripted:
        condition = Symbol(tape, unscripted.pop(), torch.bool)
        otherwise = _every_path(mod, tape, score_dtype, (*script, *[True] * len(unscripted), False))
        result = choose(condition, result, otherwise)
    return result


def _runs_on_tensors(mod: Mod, device: torch.device, score_dtype: torch.dtype | None) -> bool:
    try:
        mod(*[torch.zeros((), dtype=dtype, device=device) for dtype in (score_dtype, *[int64] * 4) if dtype])
    except Exception:
        return False
    return True


def _holds(values: Any, test: Callable[[Any], bool]) -> bool:
    return any(_holds(value, test) if isinstance(value, (tuple, list)) else test(value) for value in values)


def _is_traced(value: Any) -> bool:
    return isinstance(value, Traced)


def _is_scalar_index(value: Any) -> bool:
    """PyTorch would read such an index with `.item()`: a synchronisation, and a stale value in a CUDA graph."""
    is_scalar = isinstance(value, Tensor) and not value.shape and value.dtype != torch.bool
    return is_scalar and (not value.is_cpu or is_transforming() or values_are_unknown())


class _Tracing(TorchFunctionMode):
    """Records the torch functions that meet a symbol. The others run, and their results may become captures."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.autograd_nodes = autograd_nodes_created()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            key = args[1] if type(args[1]) is tuple else args[1:]
            if is_element(args[0], key):
                return load(self.tape, args[0], key)
        kwargs = kwargs or {}
        if Symbol in types:
            return _function_for(func)(self.tape, *args, **kwargs)
        name = func.__name__
        if name != "__get__" and _needs_recording(name, args, kwargs):
            return _function_for(func)(self.tape, *args, **kwargs)
        if name == "_set_grad_enabled":
            raise untraceable("a change of grad mode")
        if func is torch.tensor and args and isinstance(args[0], int | float):
            kwargs = {**kwargs, "device": "cpu"}  # it travels as a number, with no copy to the device
            if values_are_unknown() and self.tape.device.type != "cpu":
                return FUNCTIONS["to"](self.tape, args[0], func(*args, **kwargs))
        before = autograd_nodes_created()
        result = func(*args, **kwargs)
        self.autograd_nodes += autograd_nodes_created() - before
        return result


def _needs_recording(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    is_gather = name == "__getitem__" and _holds(args[1:], _is_scalar_index)
    return is_gather or _holds((args, *kwargs.values()), _is_traced)


@functools.cache
def _function_for(func: Any) -> Callable[..., Any]:
    if func is Tensor.where:
        return lambda tape, x, condition, other: FUNCTIONS["where"](tape, condition, x, other)
    name = func.__name__.removeprefix("special_")
    is_builtin = not (getattr(func, "__module__", None) or "").startswith("torch._ops")
    if name not in FUNCTIONS or not is_builtin:
        raise untraceable(f"`{name if is_builtin else func}`")
    return FUNCTIONS[name]
