"""Traces the user's mods by running them on symbols. Every call traces anew, so a changed closure is never stale."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, int64
from torch.overrides import TorchFunctionMode

from ...errors import ModError, UntraceableError
from ...torch_internals import (
    autograd_nodes_created,
    check_has_memory,
    is_transforming,
    pop_mode,
    push_mode,
    values_are_unknown,
)
from ..limits import MAX_STEPS
from ..stored_mod import StoredMod
from .symbols import Symbol, Traced, assigned_value, choose, is_element, lift, load, only_element
from .tape import Site, Tape, Trace, refuse_long_mod, untraceable
from .vocabulary import FUNCTIONS
from .writes import tensors_in, written_by

Mod = Callable[..., Any]

_METADATA = frozenset({Tensor.dim, Tensor.numel, Tensor.size, Tensor.__len__, Tensor.untyped_storage})


def _without_mods(tape: Tape) -> Trace:
    return tape.finish(0, tape.number(True, bool))


_NO_MODS = {dtype: _without_mods(Tape(dtype, torch.device("cpu"))) for dtype in (torch.float32, torch.float64)}


def trace(score_mod: Mod | None, mask_mod: Mod | None, score_dtype: torch.dtype, device: torch.device) -> Trace:
    """Records both mods. Raises `UntraceableError` for valid tensor code that is outside the mod language."""
    if score_mod is None and type(mask_mod) is StoredMod and mask_mod.is_trace_for(score_dtype, device):
        return Trace(mask_mod.entries, mask_mod.numbers, mask_mod.captures, {})
    if score_mod is None and mask_mod is None:
        return _NO_MODS[score_dtype]
    tracer = _Tracer(Tape(score_dtype, device))
    try:
        score = 0 if score_mod is None else tracer.run(score_mod, score_dtype).place
        if mask_mod is None:
            return tracer.tape.finish(score, tracer.tape.number(True, bool))
        if score_mod is not None:
            tracer.tape = tracer.tape.next_run(())
            tracer.tape.paths = 1
        mask = tracer.run(mask_mod, None)
        if mask.dtype is not torch.bool and mask.dtype is not bool:
            site = definition_site(mask_mod)
            raise ModError(f"mask_mod must return a bool, and the one at {site} gives {mask.dtype}")
        return tracer.tape.finish(score, mask.place)
    finally:
        tracer.tape.close()


def definition_site(mod: Any) -> Site | str:
    code = getattr(getattr(mod, "func", mod), "__code__", None) or getattr(mod.__call__, "__code__", None)
    return Site(code.co_filename, code.co_firstlineno) if code else type(mod).__name__


class StepLimit(TorchFunctionMode):
    """Bounds the operations of a mod that runs on real tensors."""

    steps = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise _TooManySteps  # PyTorch's operators would swallow a ModError, which is a TypeError
        _check_memory(func, args, kwargs or {})
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self.steps > MAX_STEPS:
            refuse_long_mod(MAX_STEPS)


class _TooManySteps(Exception):
    pass


def _runs_on_tensors(mod: Mod, device: torch.device, score_dtype: torch.dtype | None) -> bool:
    arguments = [torch.zeros((), dtype=dtype, device=device) for dtype in (score_dtype, *[int64] * 4) if dtype]
    with StepLimit():
        try:
            mod(*arguments)
        except Exception:
            return False
    return True


def _holds(values: Any, test: Callable[[Any], bool]) -> bool:
    return any(_holds(value, test) if isinstance(value, (tuple, list)) else test(value) for value in values)


def _is_traced(value: Any) -> bool:
    return isinstance(value, Traced)


def _is_scalar_index(value: Any) -> bool:
    """Whether `value` is a 0-d index whose `.item()` would synchronise, fail, or go stale in a CUDA graph."""
    is_scalar = isinstance(value, Tensor) and not value.shape and value.dtype != torch.bool
    return is_scalar and (not value.is_cpu or is_transforming() or values_are_unknown())


class _Tracer(TorchFunctionMode):
    """Records torch functions that have a traced argument. The others run, and their results may become captures."""

    refusal: ModError | None = None

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.autograd_nodes = autograd_nodes_created()

    def run(self, mod: Mod, score_dtype: torch.dtype | None) -> Symbol:
        """Traces one mod. `score_dtype` is None for a mask mod."""
        push_mode(self)
        try:
            try:
                result = self._every_path(mod, score_dtype)
            finally:
                pop_mode()
        except (TypeError, AttributeError, AssertionError, RuntimeError) as error:
            if self.refusal:
                raise self.refusal from None
            if isinstance(error, ModError) or not _runs_on_tensors(mod, self.tape.device, score_dtype):
                raise
            site = definition_site(mod)
            raise UntraceableError(f"code that needs real tensors ({error}) in the mod at {site}") from error
        if self.refusal:
            raise self.refusal
        # A mode does not see `autograd.Function.apply`, so it is detected by the autograd node that it creates.
        if autograd_nodes_created() != self.autograd_nodes:
            raise UntraceableError(f"an autograd.Function in the mod at {definition_site(mod)}")
        return result

    def _every_path(self, mod: Mod, score_dtype: torch.dtype | None) -> Symbol:
        """Runs the mod along every path that starts with the tape's `script`, and joins the results with `where`."""
        tape = self.tape
        position = Symbol(tape, 1, int64), Symbol(tape, 2, int64), Symbol(tape, 3, int64), Symbol(tape, 4, int64)
        result = mod(*position) if score_dtype is None else mod(Symbol(tape, 0, score_dtype), *position)
        if type(result) is not Symbol or result.tape is not tape:
            if result is None or isinstance(result, tuple | list):
                raise ModError(f"the mod at {definition_site(mod)} returns {type(result).__name__}, not one value")
            result = only_element(lift(tape, result))
        asked = len(tape.conditions)
        while asked > len(tape.script):
            asked -= 1
            self.tape = self.tape.next_run((*tape.script, *[True] * (asked - len(tape.script)), False))
            otherwise = self._every_path(mod, score_dtype)
            result = choose(Symbol(self.tape, tape.conditions[asked], torch.bool), result, otherwise)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape = self.tape
        try:
            if func is Tensor.__getitem__ and not tape.writes:
                key = args[1] if type(args[1]) is tuple else args[1:]
                if is_element(tape, args[0], key):
                    return load(tape, args[0], key)
            kwargs = kwargs or {}
            if Symbol in types:
                return _function_for(func)(tape, *args, **kwargs)
            if _reads_no_values(func):
                return func(*args, **kwargs)
            if _needs_recording(tape, func.__name__, args, kwargs):
                return _function_for(func)(tape, *args, **kwargs)
            return self._compute(func, args, kwargs)
        except ModError as error:  # PyTorch's operators turn a TypeError into NotImplemented
            self.refusal = self.refusal or error
            raise

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a function whose arguments are all real."""
        tape = self.tape
        tape.count_step()
        if func.__name__ == "_set_grad_enabled":
            raise untraceable("a change of grad mode")
        if func is torch.tensor and args and isinstance(args[0], int | float):
            kwargs = {**kwargs, "device": "cpu"}  # passed as a number, with no copy to the device
            if values_are_unknown() and tape.device.type != "cpu":
                return FUNCTIONS["to"](tape, args[0], func(*args, **kwargs))
        _check_memory(func, args, kwargs)
        before = autograd_nodes_created()
        if tape.captures or tape.operands:
            targets, is_certain = written_by(func, args, kwargs)
            for target in tensors_in(targets):
                tape.watch_writes().preserve(target, is_certain, tape.captures, tape.operands)
        result = func(*args, **kwargs)
        self.autograd_nodes += autograd_nodes_created() - before
        return result


def _reads_no_values(func: Any) -> bool:
    if func.__name__ == "__get__":  # a property, whose name is on its descriptor
        return getattr(func.__self__, "__name__", None) not in ("T", "mT", "H", "mH", "data", "real")
    return func in _METADATA


def _check_memory(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuses freed storage, which makes PyTorch's own kernels crash or return garbage."""
    if not _reads_no_values(func):
        for tensor in tensors_in((args, *kwargs.values())):
            if tensor.layout == torch.strided:
                check_has_memory(tensor)


def _needs_recording(tape: Tape, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if tape.writes and any(assigned_value(tape, x) is not None for x in tensors_in((args, *kwargs.values()))):
        return True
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
