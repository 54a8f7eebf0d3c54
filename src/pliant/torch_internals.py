"""The private names of PyTorch that eager calls use, kept together so that a new release is checked in one place.

Those that only Dynamo needs are in `torch_ops/dynamo.py`, which an eager call never imports.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

Function = TypeVar("Function", bound=Callable[..., Any])

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
PYTREE_MODULES = "torch.utils._pytree", "torch.utils._cxx_pytree", "optree"
# These flatten a call's arguments to find the inputs of a graph or a transform.
TRACER_MODULES = (
    *("torch.export", "torch._export", "torch.fx", "torch.onnx", "torch.cuda.graphs", "torch.xpu.graphs"),
    *("torch._dynamo", "torch._functorch", "torch._higher_order_ops", "torch._inductor"),
)
_FAKE = torch._C._TorchDispatchModeKey.FAKE

autograd_nodes_created = torch._C._autograd._get_sequence_nr  # by this thread
push_mode, pop_mode = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack  # `with mode:`, sooner
as_plain_tensors = torch._C.DisableTorchFunctionSubclass  # a context in which `__torch_function__` is not called


def current_cuda_stream(device_index: int) -> int:
    """Returns the stream's handle. The public call builds a `Stream` around it, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may have wrapped the arguments."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def dual_level() -> int:
    """Returns the level of forward mode, which is -1 outside it."""
    return forward_ad._current_level


@contextlib.contextmanager
def at_dual_level(level: int) -> Iterator[None]:
    """Tells Python of a level that a compiled graph has entered, which the graph tells only C++."""
    before, forward_ad._current_level = forward_ad._current_level, level
    try:
        yield
    finally:
        forward_ad._current_level = before


def records_tangents() -> bool:
    """Whether tensors may carry tangents, and no `autograd.Function` has taken charge of them."""
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def outer_forward_mode(saved: Sequence[Any]) -> Iterator[list[Any]]:
    """Lets an outer `torch.func.jvp` see into a `jvp` rule, where it would otherwise take every derivative as zero.

    It gives the saved tensors without the tangents that the rule itself is for.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(x).primal if x is not None and x.is_floating_point() else x for x in saved]


def has_legacy_batch(x: torch.Tensor | None) -> bool:
    """Whether it is mapped by the older vmap that `is_grads_batched=True` and `vectorize=True` use."""
    return x is not None and torch._C._functorch.is_legacy_batchedtensor(x)


def over_legacy_batch(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Calls a function under `torch.vmap` in place of the older vmap, which knows no rules but PyTorch's own."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    dims = tuple(0 if has_legacy_batch(x) else None for x in tensors)
    whole = [torch._remove_batch_dim(x, level, 1, 0) if has_legacy_batch(x) else x for x in tensors]
    return tuple(torch._add_batch_dim(x, 0, level) for x in torch.vmap(function, dims)(*whole))


def is_observed() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` expects to see every operation."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._is_tracing()


def values_are_unknown() -> bool:
    """Whether tensors are fake, as they are while `torch.compile` or `torch.export` traces."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def is_zero(size: Any) -> bool:
    """Whether a size, which may be symbolic, is 0. An unbacked one is assumed not to be."""
    return size == 0 if type(size) is int else torch.fx.experimental.symbolic_shapes.guard_or_false(size == 0)


def inductor_makes_cuda_graphs() -> bool:
    """Whether what is being traced will run under `mode="reduce-overhead"`."""
    config = sys.modules.get("torch._inductor.config")
    return config is not None and config.triton.cudagraphs


def hidden_from_dynamo(function: Function) -> Function:
    """Keeps Dynamo from compiling a function, and all that it calls, after a graph break.

    It leaves this one, and all that it calls.

    `torch.compiler.disable` does the same, but imports Dynamo and adds microseconds to every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` for use outside `torch.func`, whose sake makes each call inspect a signature."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def writes_to(tensor: torch.Tensor) -> int:
    """Returns how often it has been changed in place, or -1 for an inference tensor, which keeps no count."""
    return -1 if tensor.is_inference() else tensor._version


def check_has_memory(tensor: torch.Tensor) -> None:
    """Raises if a tensor's storage has been freed.

    FSDP frees a parameter's storage and keeps its shape. A kernel that read it would crash the process.
    """
    if type(tensor) not in PLAIN_TYPES or tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return
    if not tensor.untyped_storage().nbytes() and tensor.numel() and not tensor._is_zerotensor():
        raise RuntimeError(
            f"attention reads a tensor of shape {tuple(tensor.shape)} whose storage has been freed. Under FSDP, a "
            "parameter that a mod reads must belong to a module that is gathered during the call."
        )


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether a kernel may read these tensors, of which any but the first may be None, with nobody looking on.

    Autograd makes tensors whose memory does not hold their values: a negation still to be done, or zeros with no memory
    at all. The dispatcher fills those in on the way to an operator.
    """
    for x in tensors:
        if x is not None and (type(x) not in PLAIN_TYPES or x.is_neg() or x._is_zerotensor()):
            return False
    return not (tensors[0].is_meta or is_observed())


def may_write(func: Any) -> bool:
    """Whether `func` is an operator of `torch.ops` whose schema lets it change an argument."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for name, schema in func._schemas.items() if "out" not in name)
    return isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable


def custom_kernel(func: Any, device: torch.device) -> Callable[..., Any] | None:
    """Returns the device's kernel for a custom operator that changes no argument, or None for any other function."""
    if isinstance(func, torch._ops.OpOverloadPacket) and func.overloads() == ["default"]:
        func = func.default
    if not isinstance(func, torch._ops.OpOverload) or func.namespace == "aten" or may_write(func):
        return None
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return functools.partial(func.redispatch, torch._C.DispatchKeySet(key))


def remove_kernels(library: torch.library.Library) -> None:
    """Undoes a library's registrations now, and not when it is collected."""
    library._destroy()


def forget_dispatch(overload: Any) -> None:
    """Makes `torch.compile` look again at which kernels an operator has."""
    overload._dispatch_cache.clear()


def outside_operator() -> Any:
    """Returns a context that restores autograd and `torch.vmap`, which are switched off in an operator's body."""
    keys = [key for name, key in torch._C.DispatchKey.__members__.items() if name.startswith("Autocast")]
    excluded = functools.reduce(operator.or_, map(torch._C.DispatchKeySet, keys))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


@contextlib.contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """Makes `torch.vmap` raise for an operator with no batching rule, where it would loop over the samples."""
    functorch: Any = torch._C._functorch  # its stub lacks these
    was_enabled = functorch._is_vmap_fallback_enabled()
    functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(was_enabled)


def flop_registries() -> list[dict[Any, Any]]:
    """Returns the table of FLOP formulas, if its module is loaded, and the copy that each active counter holds."""
    module = sys.modules.get("torch.utils.flop_counter")
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    owners = module, *(getattr(mode, "counter", None) for mode in modes)
    return [owner.flop_registry for owner in owners if owner is not None and hasattr(owner, "flop_registry")]
