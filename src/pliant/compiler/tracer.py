"""Runs the user's mods on symbols. It happens at every call, so a changed closure or a fresh lambda is never stale."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import ModError, UntraceableError
from ..torch_internals import autograd_nodes_created, is_transforming, values_are_unknown
from .graph import INDEX_NAMES
from .symbols import Symbol, Traced, choose, lift, only_element
from .tape import Branches, Site, Tape, Trace, untraceable
from .vocabulary import FUNCTIONS

Mod = Callable[..., Any]

_INDEX_INPUTS = [("input", torch.int64, name) for name in INDEX_NAMES]


def trace(score_mod: Mod | None, mask_mod: Mod | None, score_dtype: torch.dtype, device: torch.device) -> Trace:
    """Raises `UntraceableError` for a mod that is valid tensor code, but outside the mod language."""
    tape = Tape(device)
    tape.entries += [("input", score_dtype, "score"), *_INDEX_INPUTS]
    score = 0 if score_mod is None else _run(score_mod, tape, range(5)).place
    mask = lift(tape, True) if mask_mod is None else _run(mask_mod, tape, range(1, 5))
    if mask.dtype is not torch.bool and mask.dtype is not bool:
        raise ModError(f"mask_mod must return a bool, and the one at {definition_site(mask_mod)} gives {mask.dtype}")
    tape.record("cast", score_dtype, score)
    tape.record("cast", torch.bool, mask.place)
    return tape.finish()


def definition_site(mod: Any) -> Site | str:
    code = getattr(getattr(mod, "func", mod), "__code__", None) or getattr(mod.__call__, "__code__", None)
    return Site(code.co_filename, code.co_firstlineno) if code else type(mod).__name__


def _run(mod: Mod, tape: Tape, inputs: Sequence[int]) -> Symbol:
    tape.branches = Branches()
    mode = _Tracing(tape)
    try:
        with mode:
            result = _every_path(mod, tape, inputs, ())
    except (ModError, UntraceableError):
        raise
    except (TypeError, AttributeError, AssertionError, RuntimeError) as error:
        if not _runs_on_tensors(mod, tape, inputs):
            raise
        raise UntraceableError(
            f"code that needs real tensors ({error}) in the mod at {definition_site(mod)}"
        ) from error
    # Nothing tells a mode of `autograd.Function.apply`. The node that it makes gives it away.
    if autograd_nodes_created() != mode.autograd_nodes:
        raise UntraceableError(f"an autograd.Function in the mod at {definition_site(mod)}")
    return result


def _every_path(mod: Mod, tape: Tape, inputs: Sequence[int], script: tuple[bool, ...]) -> Symbol:
    """The mod's value over all the paths that begin as `script` says, joined by `where`."""
    branches = tape.branches
    branches.script, branches.conditions = script, []
    returned = mod(*[Symbol(tape, place, tape.entries[place][1]) for place in inputs])
    if returned is None or isinstance(returned, tuple | list):
        raise ModError(f"the mod at {definition_site(mod)} returns {type(returned).__name__}, not one value")
    result = only_element(lift(tape, returned))
    unscripted = branches.conditions[len(script) :]
    while unscripted:
        condition = Symbol(tape, unscripted.pop(), torch.bool)
        otherwise = _every_path(mod, tape, inputs, (*script, *[True] * len(unscripted), False))
        result = choose(condition, result, otherwise)
    return result


def _runs_on_tensors(mod: Mod, tape: Tape, inputs: Sequence[int]) -> bool:
    try:
        mod(*[torch.zeros((), dtype=tape.entries[place][1], device=tape.device) for place in inputs])
    except Exception:
        return False
    return True


def _holds(values: Any, test: Callable[[Any], bool]) -> bool:
    return any(_holds(value, test) if isinstance(value, tuple | list) else test(value) for value in values)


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
        name, kwargs = func.__name__, kwargs or {}
        if _holds((args, *kwargs.values()), _is_traced) or (
            name == "__getitem__" and _holds(args[1:], _is_scalar_index)
        ):
            return self._record(func, name, args, kwargs)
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

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.where:
            args = args[1], args[0], *args[2:]
        name = name.removeprefix("special_")
        is_builtin = not (getattr(func, "__module__", None) or "").startswith("torch._ops")
        if name not in FUNCTIONS or not is_builtin:
            raise untraceable(f"`{name if is_builtin else func}`")
        return FUNCTIONS[name](self.tape, *args, **kwargs)
