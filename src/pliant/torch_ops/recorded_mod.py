"""A mod that Dynamo has recorded as an FX graph, and the operator that runs one which `torch.vmap` cannot batch.

An operator without a batching rule would add graph nodes for every score. So such a mod stays out of the outer graph:
one node runs it on real tensors, and the backward pass runs it again. That node is valid only in this process.
"""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import untraced
from ..torch_internals import outside_operator
from .batching import BatchingInterpreter


class Placeholder:
    """Marks the operand that is the mod's argument at `position`."""

    def __init__(self, position: int) -> None:
        self.position = position


class RecordedMod:
    """A graph with its operands: placeholders, and all that the mod closes over."""

    def __init__(self, graph: Any, operands: Sequence[Any]) -> None:
        self.graph, self.operands = graph, operands

    def __call__(self, *arguments: Any) -> Any:
        return self.graph(*[arguments[x.position] if type(x) is Placeholder else x for x in self.operands])[0]

    def evaluate_later(self, arguments: Sequence[Tensor], wanted: Tensor) -> Tensor:
        """Records `untraced.evaluate` as one node."""
        inputs = {place: _as_input(x) for place, x in enumerate(self.operands) if isinstance(x, _VARIABLE)}
        numbers = {place for place in inputs if not isinstance(self.operands[place], Tensor)}
        constants = [None if place in inputs else x for place, x in enumerate(self.operands)]
        key = uuid.uuid4().hex
        _deferred[key] = _Deferred(RecordedMod(self.graph, constants), list(inputs), numbers)
        seed = torch.randint(2**31, (), device=wanted.device)
        return _evaluate(key, seed, wanted, [*inputs.values(), *arguments])


class _Deferred(NamedTuple):
    """A recorded mod without its variable operands, which are the first tensors of the operator."""

    mod: RecordedMod
    places: list[int]  # of the variable operands
    numbers: set[int]  # the places that hold a Python number

    def evaluate(self, seed: Tensor, wanted: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        operands = list(self.mod.operands)
        for place, x in zip(self.places, tensors, strict=False):
            operands[place] = x.item() if place in self.numbers else x
        mod = RecordedMod(lambda *xs: BatchingInterpreter(self.mod.graph).run(*xs), operands)
        with _seeded(seed):
            return untraced.evaluate(mod, tensors[len(self.places) :], wanted)


_VARIABLE = Tensor, torch.SymInt, torch.SymFloat
_deferred: dict[str, _Deferred] = {}


def _as_input(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return torch.ones((), dtype=torch.int64 if isinstance(x, torch.SymInt) else torch.float64, device="cpu") * x


@contextlib.contextmanager
def _seeded(seed: Tensor) -> Iterator[None]:
    """Makes a mod draw the same random numbers in both passes."""
    on_device = getattr(torch.get_device_module(seed.device), "default_generators", None)
    generators = [torch.default_generator, *([on_device[seed.device.index]] if on_device else [])]
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(int(seed))
        yield


_TAGS = [torch.Tag.cudagraph_unsafe]  # the bodies wait for the device


@torch.library.custom_op("pliant::evaluate_mod", mutates_args=(), tags=_TAGS)
def _evaluate(key: str, seed: Tensor, wanted: Tensor, tensors: list[Tensor]) -> Tensor:
    with outside_operator(), torch.no_grad():
        return _deferred[key].evaluate(seed, wanted, tensors)


@torch.library.custom_op("pliant::evaluate_mod_backward", mutates_args=(), tags=_TAGS)
def _gradients(
    key: str, seed: Tensor, wanted: Tensor, tensors: list[Tensor], grad: Tensor, trained: list[int]
) -> list[Tensor]:
    with outside_operator(), torch.enable_grad():
        leaves = [x.detach().requires_grad_(place in trained) for place, x in enumerate(tensors)]
        result = _deferred[key].evaluate(seed, wanted, leaves)
        if result.requires_grad:
            result.backward(grad, inputs=[leaves[place] for place in trained])
    found = [leaves[place] for place in trained]
    return [x.new_zeros(x.shape) if x.grad is None else x.grad.contiguous() for x in found]


@_evaluate.register_fake
def _(key: str, seed: Tensor, wanted: Tensor, tensors: list[Tensor]) -> Tensor:
    return untraced.empty_result(tensors[len(_deferred[key].places) :], wanted)


@_gradients.register_fake
def _(key: str, seed: Tensor, wanted: Tensor, tensors: list[Tensor], grad: Tensor, trained: list[int]) -> list[Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in trained]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, seed, wanted, tensors = inputs
    ctx.save_for_backward(seed, wanted, *tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    seed, wanted, *tensors = ctx.saved_tensors
    trained = [place for place, needs in enumerate(ctx.needs_input_grad[3]) if needs]
    found = dict(zip(trained, _gradients(ctx.key, seed, wanted, tensors, grad, trained), strict=True))
    return None, None, None, [found.get(place) for place in range(len(tensors))]


_evaluate.register_autograd(_differentiate, setup_context=_save)
