"""The table from a spec to its plan. It alone chooses a back end, tunes, and remembers failures."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.binding import program_for
from ..compiler.ir.graph import Axis
from ..compiler.passes.tangent import with_tangents
from ..compiler.trace.tape import raises_on
from ..errors import BackendError, ToolchainError, warn_once
from ..runtime import cuda, tuner
from ..runtime.cuda import is_capturing
from ..runtime.tuner import Choice, Search
from ..sparsity import entries
from ..sparsity.tile_counts import count_tiles
from ..sparsity.tile_map import tile_map_of
from ..torch_internals import is_transforming, values_are_unknown
from . import reference, stored_keys, streaming
from .differentiation import Differentiation
from .reference import higher_order
from .reference.diagnosis import raise_for_poisoned_rows
from .spec import (
    SHORT_QUERY,
    TENSORS,
    Backend,
    Choose,
    Gradients,
    Inputs,
    Outputs,
    Plan,
    Settings,
    Spec,
    Tangents,
    TangentSpec,
    Trained,
    Upstream,
    default_scale,
    key_length,
    result_type,
)
from .tensor_spec import TensorSpec, layout_of

_MODULES = {  # by the value of `kernel_options["BACKEND"]`
    "FLASH": "hopper",
    "TRITON": "triton",
    "TRITON_DECODE": "triton.decode",
    "CPU": "cpu",
    "REFERENCE": "reference",
}
_PREFERRED = {  # by device type, best first
    "cuda": ("FLASH", "TRITON"),
    "xpu": ("TRITON",),
    "cpu": ("CPU",),
}
_STREAMING = "hopper", "triton"  # the back ends to which `streaming` applies
_SHORT_ROW, _MANY_SCORES = 1024, 2**28  # of a call whose mask is worth a count of its tiles
BACKEND_NAMES = ("AUTO", *_MODULES)

# Many specs share a kernel. Where none could be built, the reason is kept, so that each does not compile in vain.
_choices: dict[Search, Choice | str] = {}


class _Entry(NamedTuple):
    plan: Plan
    spec: Spec
    backend: Backend
    untimed: tuple[Search, ...]


def forward(settings: Settings, inputs: Inputs, trained: Trained | None = None) -> Outputs:
    inputs = completed(settings, inputs)
    entry = _entry_for(_fields(settings, inputs, trained, None))
    outputs = (_tuned(entry, inputs) if _may_tune(entry) else entry.plan)(inputs)
    if entry.spec.program.can_fail and raises_on(entry.spec.device):
        lse = outputs.lse if settings.softmax else outputs.out.sum(-1)
        raise_for_poisoned_rows(settings, stored_keys.as_plain(inputs), lse)
    return outputs


def backward(settings: Settings, inputs: Inputs, trained: Trained, upstream: Upstream) -> Gradients:
    """Runs a backward pass.

    It has a spec of its own, since saved-tensor hooks may hand the inputs back in other layouts.
    """
    inputs, (out, lse, grad_out, grad_lse) = completed(settings, inputs), upstream
    if grad_lse is not None or not lse.is_contiguous():
        upstream = Upstream(out, lse.contiguous(), grad_out, None if grad_lse is None else grad_lse.contiguous())
    entry = _entry_for(_fields(settings, inputs, trained, (layout_of(out), layout_of(grad_out))))
    return (_tuned(entry, inputs, upstream) if _may_tune(entry) else entry.plan)(inputs, upstream)


def derivative(
    settings: Settings, inputs: Inputs, how: Differentiation, out: Tensor, lse: Tensor, seeds: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Runs any derivative but a first gradient, which is `backward`."""
    inputs, (first, *later) = completed(settings, inputs), how.steps
    if later:
        if settings.backend != "REFERENCE":
            warn_once("pliant runs second and higher derivatives on its slow reference back end")
        return higher_order.differentiate(settings, inputs, how, seeds)
    by_place = dict(zip(first.sources, seeds, strict=True))
    tangents = Tangents(out, lse.contiguous(), *(by_place.pop(place, None) for place in range(3)))
    return _forward_mode(settings, inputs, tangents, {place - TENSORS: x for place, x in by_place.items()})


def _forward_mode(settings: Settings, inputs: Inputs, tangents: Tangents, by_slot: dict[int, Tensor]) -> Any:
    spec, trace = specify(settings, inputs), inputs.trace
    program, score = with_tangents(spec.program, tuple(by_slot))
    layouts: Any = [None if x is None else TensorSpec(*layout_of(x)) for x in (tangents.out, *tangents[2:])]
    entry = _entry_for(spec._replace(program=program, tangents=TangentSpec(score, *layouts)))
    captures = *trace.captures, *[x.to(trace.captures[slot].dtype).contiguous() for slot, x in by_slot.items()]
    inputs = inputs._replace(trace=trace.reading(captures))
    return (_tuned(entry, inputs, tangents) if _may_tune(entry) else entry.plan)(inputs, tangents)


def weights(settings: Settings, inputs: Inputs, lse: Tensor) -> Tensor:
    inputs, lse = completed(settings, inputs), lse.contiguous()
    entry = _entry_for(_fields(settings, inputs, None, None))
    found = (_tuned(entry, inputs, lse) if _may_tune(entry) else entry.plan)(inputs, lse)
    if entry.spec.program.can_fail and raises_on(entry.spec.device) and found.sum().isnan():
        raise_for_poisoned_rows(settings, inputs, torch.full_like(lse, torch.nan))
    return found


def completed(settings: Settings, inputs: Inputs) -> Inputs:
    """Supplies what a plan expects, and what an operator's arguments or a transform's may lack."""
    if inputs.scale is None:
        inputs = inputs._replace(scale=default_scale(inputs.query.shape[3]))
    if settings.is_indexed:
        assert inputs.mask is not None and settings.block_size is not None
        entries.check_fits(inputs.mask, inputs.query, inputs.key)
        if raises_on(inputs.mask.device) and not (values_are_unknown() or is_transforming()):
            entries.check_range(inputs.mask, inputs.key.shape[2], settings.block_size[1])
        inputs = inputs._replace(mask=inputs.mask.contiguous())
    elif inputs.mask is not None and inputs.tiles is None:
        assert settings.block_size is not None
        extents = *inputs.query.shape[:3], key_length(inputs.key, inputs.table)
        inputs = inputs._replace(tiles=tile_map_of(inputs.mask, extents, settings.block_size, inputs.query.device))
    if inputs.sinks is not None and not inputs.sinks.is_contiguous():
        inputs = inputs._replace(sinks=inputs.sinks.contiguous())
    if inputs.seeds is not None and not inputs.seeds.is_contiguous():
        inputs = inputs._replace(seeds=inputs.seeds.contiguous())
    return inputs


def specify(settings: Settings, inputs: Inputs) -> Spec:
    """Returns the spec of a forward pass that no backward pass follows."""
    return _as_spec(_fields(settings, inputs, None, None))


def _fields(settings: Settings, inputs: Inputs, trained: Trained | None, upstream: Any) -> tuple[Any, ...]:
    """Returns the fields of a `Spec`, in plain tuples. Named ones would take longer to make than to look up."""
    query, key, value, _, _, mask, scale, dropout_p, table, tiles, trace = inputs
    q, k, v, dtype = layout_of(query), layout_of(key), layout_of(value), result_type(query.dtype)
    table_width = 0 if table is None else table.pages.shape[1]
    (batch, heads, q_len, _), kv_len = q[0], k[0][2] * (table_width or 1)
    program, parameter_places = program_for(trace, (batch, heads, q_len, kv_len))
    is_large = q_len > _SHORT_ROW < kv_len and batch * heads * q_len * kv_len >= _MANY_SCORES
    counts: tuple[Any, ...] = ()
    if is_large and tiles is not None and cuda.is_nvidia(query.device):
        counts = count_tiles(program, [trace.numbers[place] for place in parameter_places], (q_len, kv_len))
    return (
        settings,
        q,
        k,
        v,
        dtype,
        query.device,
        program,
        parameter_places,
        None if tiles is None else tiles.slices,
        2**-64 < scale < 2**64,
        dropout_p > 0,
        trained,
        upstream,
        trained is not None and torch.are_deterministic_algorithms_enabled(),
        dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        query.is_cpu and torch.get_num_threads(),
        mask.shape if mask is not None and settings.is_indexed else None,
        None,
        counts,
        None,
        None if key.dtype is dtype else key.dtype,
        table_width,
        query.dtype is not dtype,
        v[0][3] < k[0][3] and value.data_ptr() == key.data_ptr(),
    )


def _as_spec(fields: tuple[Any, ...]) -> Spec:
    spec: Any = Spec._make(fields)
    layouts = {name: TensorSpec._make(getattr(spec, name)) for name in ("query", "key", "value")}
    return spec._replace(**layouts, upstream=spec.upstream and tuple(map(TensorSpec._make, spec.upstream)))


@functools.lru_cache(maxsize=4096)
def _entry_for(fields: tuple[Any, ...]) -> _Entry:
    """Returns the cached plan for a spec, building it on a miss."""
    spec = _as_spec(fields)
    declined: dict[str, str] = {}
    failure = None
    for backend in candidates(spec, declined):
        try:
            entry = _planned(spec, backend, {})
            break
        except ToolchainError as error:
            declined[backend.NAME], failure = str(error), f"{backend.NAME} failed: {error}"
    if backend is reference and declined:
        reasons = "; ".join(f"{name} declined: {reason}" for name, reason in declined.items())
        warn_once(f"pliant is using its slow reference back end. {reasons}")
    elif failure:
        warn_once(f"pliant is using its slower {backend.NAME} back end, because {failure}")
    return entry


def candidates(spec: Spec, declined: dict[str, str]) -> Iterator[Backend]:
    """Yields the back ends that accept a spec, best first. Those passed over go into `declined`, with their reasons."""
    check_unbuilt(spec.settings.unbuilt, spec.program.mask_reads, *spec.extents[:2])
    forced = spec.settings.backend
    if 0 not in (*spec.query.shape, *spec.value.shape, *(spec.entries or ())):
        for name in _preferred(spec) if forced == "AUTO" else (forced,):
            backend = _backend_named(name)
            reason = backend.unsupported(spec)
            if reason is None:
                yield backend
            else:
                declined[backend.NAME] = reason
        if forced != "AUTO":
            raise BackendError(f"BACKEND={forced!r} cannot run this call: {'; '.join(declined.values())}")
    yield reference


def _preferred(spec: Spec) -> tuple[str, ...]:
    names = _PREFERRED.get(spec.device.type, ())
    fits_one_tile = streaming.fits_one_tile(spec)
    if "TRITON" not in names or ("FLASH" in names and not fits_one_tile and _backend_named("FLASH").beats_triton(spec)):
        return names
    if fits_one_tile or spec.settings.is_indexed or spec.settings.weights or spec.tangents:
        return tuple(dict.fromkeys(("TRITON", *names)))
    if spec.upstream is None and spec.query.shape[2] <= SHORT_QUERY:
        return "TRITON_DECODE", *names
    return tuple(dict.fromkeys(("TRITON", *names))) if _backend_named("TRITON").beats_hopper(spec) else names


@functools.cache
def _backend_named(name: str) -> Any:
    """Imports a back end when it is first considered. Its compiler waits until it first runs."""
    return importlib.import_module(f"{__package__}.{_MODULES[name]}")


def _planned(spec: Spec, backend: Backend, on_trial: Mapping[Search, Choice]) -> _Entry:
    untimed = []

    def choose(search: Search) -> Any:
        kernel, is_timed = on_trial.get(search) or _choice_for(search)
        if not is_timed:
            untimed.append(search)
        return kernel

    return _Entry(_composed(spec, backend, choose), spec, backend, tuple(untimed))


def _composed(spec: Spec, backend: Backend, choose: Choose) -> Plan:
    """Returns a back end's plan, with the steps that `streaming` puts around those of a GPU."""
    if _copies_keys(spec, backend):
        return lambda inputs: forward(spec.settings, stored_keys.as_plain(inputs))
    if _sums_captures_apart(spec, backend):
        with contextlib.suppress(ToolchainError):  # without Triton, the usual kernel does it all
            only_captures, rest = streaming.with_captures_apart(spec)
            for_captures = _backend_named("TRITON").plan_capture_gradients(only_captures, choose)
            return streaming.with_capture_gradients(_composed(rest, backend, choose), for_captures)
    bias = streaming.SharedBias.of(spec) if backend.NAME in _STREAMING else None
    return backend.plan(spec, choose) if bias is None else bias.before(backend.plan(bias.spec, choose))


def _copies_keys(spec: Spec, backend: Any) -> bool:
    return spec.has_stored_keys and not (hasattr(backend, "reads_as_stored") and backend.reads_as_stored(spec))


def _sums_captures_apart(spec: Spec, backend: Backend) -> bool:
    return backend.NAME in _STREAMING and spec.settings.backend != "FLASH" and streaming.trains_shared_matrix(spec)


def described(spec: Spec, backend: Backend) -> str:
    """Says what `_composed` would launch."""
    if _sums_captures_apart(spec, backend):
        return f"{described(streaming.with_captures_apart(spec)[1], backend)}; a streaming kernel for the captures"
    bias = streaming.SharedBias.of(spec) if backend.NAME in _STREAMING else None
    return backend.describe(spec) if bias is None else f"the bias as one matrix; {backend.describe(bias.spec)}"


def _choice_for(search: Search) -> Choice:
    if search not in _choices:
        try:
            _choices[search] = tuner.choose(search)
        except ToolchainError as error:
            _choices[search] = str(error)
    choice = _choices[search]
    if isinstance(choice, str):
        raise ToolchainError(choice)
    return choice


def _may_tune(entry: _Entry) -> bool:
    option = entry.spec.settings.autotune
    is_requested = tuner.is_on_by_default() if option is None else option
    return is_requested and bool(entry.untimed) and not is_capturing(entry.spec.device)


def _tuned(entry: _Entry, *arguments: Any) -> Plan:
    """Returns the plan with the fastest kernels. A trial is the whole pass, which writes only to tensors of its own."""
    _, spec, backend, searches = entry

    def trial_of(search: Search, kernel: Any) -> Any:
        return functools.partial(_planned(spec, backend, {search: Choice(kernel, False)}).plan, *arguments)

    for search in searches:
        _choices[search] = tuner.tune(search, spec.device, functools.partial(trial_of, search))
        _entry_for.cache_clear()  # the plans of other specs hold the earlier choice too
    return _entry_for(spec).plan


def forget() -> None:
    """Makes every later call choose and plan anew. Kernels that are loaded stay loaded."""
    _choices.clear()
    _entry_for.cache_clear()


def check_unbuilt(unbuilt: str, reads: Axis, batch: int, heads: int) -> None:
    for axis, argument, size in (Axis.BATCH, "B", batch), (Axis.HEAD, "H", heads):
        index = argument.lower()
        if axis in reads and (index in unbuilt or (argument in unbuilt and size > 1)):
            wanted = "the global size" if index in unbuilt else size
            raise ValueError(
                f"mask_mod reads `{index}`, but the mask was created with {argument}=None, so its blocks hold for "
                f"{index}=0 alone. Pass {argument}={wanted} to create_block_mask."
            )
