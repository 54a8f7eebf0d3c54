"""Evaluates any mod at given positions with PyTorch: by its graph where it has one, and otherwise as it is."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import UntraceableError, debugging, warn_once
from .faults import raise_if_poisoned
from .graph import INDEX_NAMES, Axis
from .program import Extents, bind
from .render_torch import Evaluator, gather
from .tape import Trace
from .tracer import Mod, trace


def raises_on(device: torch.device) -> bool:
    """Whether poison is an `IndexError` on this device. Elsewhere, finding it would cost a synchronisation."""
    return device.type == "cpu" or debugging()


def warn_untraceable(error: UntraceableError) -> None:
    warn_once(f"pliant cannot compile {error}. That mod runs on the slow reference back end.")


class DenseMod:
    """A score mod, if `score_dtype` is given, and otherwise a mask mod."""

    def __init__(
        self, mod: Mod, extents: Extents, device: torch.device, score_dtype: torch.dtype | None = None
    ) -> None:
        self.mod, self.device = mod, device
        self.trace: Trace | None = None
        try:
            score_mod, mask_mod = (None, mod) if score_dtype is None else (mod, None)
            self.trace = trace(score_mod, mask_mod, score_dtype or torch.float32, device)
            self.mods = bind(self.trace, extents, device)
        except UntraceableError as error:
            warn_untraceable(error)

    def visibility(self, positions: Sequence[Tensor], wanted: Tensor) -> tuple[Tensor, Tensor]:
        """A mask's value and where it is poisoned. They count only where `wanted`. All the arguments broadcast."""
        if self.trace is None:
            return _scattered(self.mod, positions, wanted), wanted.new_zeros(())
        evaluate = self._checked(self.trace, positions, wanted, wanted.new_zeros((), dtype=torch.float32))
        return evaluate(self.mods.program.visible), evaluate(self.mods.program.poisoned)

    def score(self, score: Tensor, positions: Sequence[Tensor], wanted: Tensor) -> Tensor:
        if self.trace is None:
            return _scattered(self.mod, [score, *positions], wanted)
        return self._checked(self.trace, positions, wanted, score)(self.mods.program.score)

    def _checked(self, trace: Trace, positions: Sequence[Tensor], wanted: Tensor, score: Tensor) -> Evaluator:
        inputs = dict(zip(INDEX_NAMES, positions, strict=True), score=score)
        if self.mods.program.can_fail and raises_on(self.device):
            raise_if_poisoned(trace, inputs, wanted, wanted)
        return self.mods.evaluator(self.device, inputs)

    def reads(self) -> Axis:
        """Which of the batch and the head a mask mod depends on."""
        if self.trace is not None:
            return self.mods.program.visible.reads | self.mods.program.poisoned.reads
        position = [torch.zeros((), dtype=torch.int64, device=self.device) for _ in INDEX_NAMES]
        with _Watching() as watch:
            self.mod(*position)
        reads = Axis.BATCH if watch.saw(position[0]) else Axis.NONE
        return reads | (Axis.HEAD if watch.saw(position[1]) else Axis.NONE)


def _scattered(mod: Mod, arguments: Sequence[Tensor], wanted: Tensor) -> Tensor:
    """Runs the mod on the wanted positions alone: it may well fail on the others."""
    wanted, *arguments = torch.broadcast_tensors(wanted, *arguments)
    dtype = torch.bool if len(arguments) == len(INDEX_NAMES) else arguments[0].dtype
    result = torch.zeros_like(wanted, dtype=dtype, memory_format=torch.contiguous_format)
    flat = [argument[wanted] for argument in arguments]
    return result.masked_scatter(wanted, _map(mod, flat).to(dtype)) if len(flat[0]) else result


def _map(mod: Mod, flat: Sequence[Tensor]) -> Tensor:
    def at_one_position(*position: Tensor) -> Tensor:
        return torch.as_tensor(mod(*position), device=flat[0].device).reshape(())

    try:
        with _BatchedIndexing(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # the user has had our own warning
            return torch.vmap(at_one_position, randomness="different")(*flat)
    except RuntimeError:  # vmap refuses Python branches, and an autograd.Function without a rule
        return torch.stack([at_one_position(*position) for position in zip(*flat, strict=True)])


class _BatchedIndexing(TorchFunctionMode):
    """Under vmap, `table[i]` would call `.item()` on the index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, key = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if all(type(i) is int or (isinstance(i, Tensor) and i.dtype != torch.bool) for i in key):
                return gather(table, [torch.as_tensor(i, device=table.device).long() for i in key])
        return func(*args, **(kwargs or {}))


class _Watching(TorchFunctionMode):
    """Notes the tensors whose values are used."""

    def __init__(self) -> None:
        self.used: list[Any] = []

    def saw(self, tensor: Tensor) -> bool:
        return any(tensor is other for other in self.used)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if not (name == "__get__" or name.startswith("new_") or name.endswith("_like")):
            for argument in (*args, *(kwargs or {}).values()):
                self.used += argument if isinstance(argument, tuple | list) else [argument]
        return func(*args, **(kwargs or {}))
