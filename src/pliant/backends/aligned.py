"""GPU kernels read and write rows that are dense and start on 16 bytes. Other layouts go through copies."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .spec import Choose, Plan, Spec
from .tensor_spec import ALIGNMENT, TensorSpec, contiguous


def on_aligned_rows(plan: Callable[[Spec, Choose], Plan]) -> Callable[[Spec, Choose], Plan]:
    """Decorates a back end's `plan`, so that it is only given specs whose rows it can address."""

    def plan_any(spec: Spec, choose: Choose) -> Plan:
        inner = aligned(spec)
        return plan(spec, choose) if inner == spec else _Copying(spec, inner, plan(inner, choose))

    return plan_any


def aligned(spec: Spec) -> Spec:
    fit = functools.partial(_addressable, itemsize=spec.dtype.itemsize)
    further: Any = {name: fit(x) for name, x in _further(spec).items()}
    upstream = spec.upstream and tuple(further.values())
    tangents = spec.tangents and spec.tangents._replace(**further)
    query, key, value = map(fit, (spec.query, spec.key, spec.value))
    spec = spec._replace(value_starts_at_key=spec.value_starts_at_key and (key, value) == (spec.key, spec.value))
    return spec._replace(query=query, key=key, value=value, upstream=upstream, tangents=tangents)


def _further(spec: Spec) -> dict[str, Any]:
    """Returns the layouts of the rows in a plan's second argument, by their names there."""
    if spec.tangents:
        return {name: x for name, x in spec.tangents._asdict().items() if isinstance(x, TensorSpec)}
    return dict(zip(("out", "grad_out"), spec.upstream or (), strict=False))


def is_addressable(x: TensorSpec, itemsize: int) -> bool:
    sizes = *x.steps[:3], x.shape[3]
    return x.is_aligned and x.strides[3] == 1 and not any(size * itemsize % ALIGNMENT for size in sizes)


def _addressable(x: TensorSpec, itemsize: int) -> TensorSpec:
    """Returns `x` if it will do, expanded or not, and otherwise a copy's layout, whose rows are padded with zeros."""
    *outer, width = x.shape
    return x if is_addressable(x, itemsize) else contiguous(*outer, width + -width % (ALIGNMENT // itemsize))


class _Copying:
    def __init__(self, spec: Spec, inner: Spec, plan: Plan) -> None:
        self.plan = plan
        given, wanted = ({"query": x.query, "key": x.key, "value": x.value} for x in (spec, inner))
        self.copies = _changed(given, wanted), _changed(_further(spec), _further(inner))
        self.results = [x.dense() for x in given.values()] if spec.upstream else [spec.out]

    def __call__(self, *arguments: Any) -> Any:
        results = self.plan(*map(_with_copies, arguments, self.copies))
        if isinstance(results, Tensor):  # of weights, which have no rows
            return results
        delivered = *map(_delivered, results, self.results), *results[len(self.results) :]
        return tuple.__new__(type(results), delivered)


def _changed(given: dict[str, TensorSpec], wanted: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {name: layout for name, layout in wanted.items() if layout != given[name]}


def _with_copies(fields: Any, layouts: dict[str, TensorSpec]) -> Any:
    copies = {name: _copied(getattr(fields, name), layout) for name, layout in layouts.items()}
    return fields._replace(**copies) if copies else fields


def _copied(x: Tensor, layout: TensorSpec) -> Tensor:
    if layout.shape == x.shape:
        return layout.empty(x).copy_(x)
    padded = x.new_zeros(layout.shape)
    padded[..., : x.shape[3]] = x
    return padded


def _delivered(result: Tensor, layout: TensorSpec) -> Tensor:
    if (result.shape, result.stride()) == layout[:2]:
        return result
    return layout.empty(result).copy_(result[..., : layout.shape[3]])
