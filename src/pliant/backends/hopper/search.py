"""Tells the tuner how to list and build the configurations of each kernel."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...compiler.ir.program import Program
from ...compiler.passes.hoist import with_poison_as_terms
from ...runtime import cuda
from ...runtime.nvrtc import Source
from ...runtime.tuner import DoesNotFitError
from ...runtime.tuning_records import as_stored
from ..spec import Spec
from . import config as configs
from . import decoding, fine_masks, short_rows
from . import source as sources
from .config import MAX_SHARED_BYTES, Config, Operands, bias_itemsize, blocks_of, consumers_of, resident_blocks
from .first_tunings import as_first_released

_REGISTER_FILE = 65536
_MOST_REGISTERS = 255  # of a thread. If its share is larger, the roles hand none round


class Template(NamedTuple):
    name: str
    configs: Callable[[Operands, Program], list[Any]]
    source: Callable[[Program, Operands, Any, Any], Source]


FORWARD = Template("forward", configs.forward_configs, sources.forward_source)
QUANTIZED = Template("forward", configs.quantized_configs, sources.quantized_source)
LATENT = Template("forward", lambda *_: [configs.LatentConfig()], sources.forward_source)
BACKWARD = Template("backward", configs.backward_configs, sources.backward_source)
QUERY_GRADIENTS = Template("query_gradients", configs.query_configs, sources.query_source)


class Loaded(NamedTuple):
    kernel: cuda.Kernel
    config: Config
    module: cuda.Module  # which has the kernel's helpers too
    resident_blocks: int  # on a multiprocessor


class Search(NamedTuple):
    template: Template
    program: Program
    operands: Operands
    extra: Any  # forward, whether it tracks the maximum; backward, the trained slots
    device: torch.device
    length_classes: tuple[int, ...] = ()
    preferred: Config | None = None  # for these lengths or head sizes. It goes before the usual candidates

    def usual(self) -> list[Any]:
        return self.template.configs(self.operands, _for_hoisting(self.program))

    def candidates(self) -> list[Config]:
        ranked = self.usual()
        if self.preferred is not None:
            ranked = [self.preferred, *(config for config in ranked if config != self.preferred)]
        return [config for config in ranked if config.shared_bytes(self.operands) <= MAX_SHARED_BYTES]

    def build(self, config: Config) -> Loaded:
        return _load(self._replace(length_classes=(), preferred=None), config)

    def source(self, config: Config) -> Source:
        return self.template.source(_for_hoisting(self.program), self.operands, config, self.extra)

    def likeliest_source(self) -> Source:
        return self.source(self.candidates()[0])

    def identities(self) -> Iterator[Iterable[str]]:
        stored = self._replace(program=dataclasses.replace(self.program, folds_base=True), preferred=None)
        template, program, operands, extra, device, *_ = stored
        card, source, lengths = torch.cuda.get_device_name(device), stored.likeliest_source(), list(self.length_classes)
        usual = card, source.name, as_stored(source.files["mods.h"]), as_stored(repr((operands, extra, lengths)))
        if self.preferred is not None:
            yield *usual, as_stored(repr(self.preferred))
        yield usual
        if operands.sums_queries and not operands.drops and template not in (QUANTIZED, LATENT):
            operands = operands._replace(bias_itemsize=0)
            source = template.source(program, operands, template.configs(operands, program)[0], extra)
            yield card, repr(lengths), repr(as_first_released(source, program))


def forward_search(spec: Spec) -> Search:
    if decoding.is_latent(spec):
        return _in_parts(_search(LATENT, spec, spec.settings.wants_max, sums_queries=True), 2)
    search = _search(FORWARD, spec, spec.settings.wants_max, sums_queries=True)
    if spec.table_width or decoding.tile_heads(spec):
        return search._replace(preferred=decoding.forward_config(spec, search.candidates()))
    fine = fine_masks.forward_config(spec, search.operands, search.usual()[0])
    return search._replace(preferred=fine or short_rows.forward_config(_hoisting(spec), search.operands))


def quantized_search(spec: Spec, is_int8: bool = True) -> Search:
    """`is_int8` says that the kernel is given copies, and not inputs that came as float8."""
    parts = -(-spec.value.shape[3] // configs.QUANTIZED_VALUES)
    return _in_parts(_search(QUANTIZED, spec, (spec.settings.wants_max, is_int8, parts), sums_queries=True), parts)


def _in_parts(search: Search, parts: int) -> Search:
    """Returns the search for a warpgroup that sums one part of the values' columns."""
    return search._replace(operands=search.operands._replace(v_width=search.operands.v_width // parts))


def backward_search(spec: Spec) -> Search:
    assert spec.trained is not None
    search = _search(BACKWARD, spec, spec.trained.slots, sums_queries=not spec.is_deterministic)
    _, qk_width, v_width, *_ = search.operands
    preferred: Config | None = None if spec.order else short_rows.backward_config(_hoisting(spec), search.operands)
    preferred = preferred or fine_masks.backward_config(spec, search.operands, search.usual()[0])
    if v_width <= 128 < qk_width <= 192 and not spec.is_deterministic and not spec.trained.slots:
        preferred = preferred or configs.CROWDED
    return search._replace(preferred=preferred)


def query_search(spec: Spec) -> Search:
    search = _search(QUERY_GRADIENTS, spec, None, sums_queries=False)
    return search._replace(preferred=fine_masks.query_config(spec, search.operands, search.usual()[0]))


def _hoisting(spec: Spec) -> Spec:
    return spec._replace(program=_for_hoisting(spec.program))


def _search(template: Template, spec: Spec, extra: Any, sums_queries: bool) -> Search:
    widths = [(x.shape[3] + 15) // 16 * 16 for x in (spec.query, spec.value)]
    policies = spec.mask_slices is not None, spec.scale_is_positive, spec.has_dropout
    bias = bias_itemsize(_for_hoisting(spec.program), max(widths))
    variations = spec.order is not None, spec.settings.softmax, spec.page_size, decoding.entry_size(spec)
    operands = Operands._make((spec.dtype, *widths, *policies, bias, sums_queries, *variations))
    length_classes = tuple([length.bit_length() // 2 for length in spec.extents[2:]])  # each spans a factor of four
    return Search(template, spec.program, operands, extra, spec.device, length_classes)


@functools.lru_cache(maxsize=1024)
def _for_hoisting(program: Program) -> Program:
    return dataclasses.replace(program, score=with_poison_as_terms(program.score))


@functools.lru_cache(maxsize=1024)
def _load(search: Search, config: Config) -> Loaded:
    module = cuda.Module(search.source(config), search.device)
    kernel = module.kernel(search.template.name, 128 + consumers_of(config), config.shared_bytes(search.operands))
    # The consumers wait for the registers that the producer gives up. Were there too few, they would wait for ever.
    needed = _REGISTER_FILE // (kernel.threads * blocks_of(config)) // 8 * 8
    if kernel.registers < needed <= _MOST_REGISTERS:
        raise DoesNotFitError(
            f"it was compiled with {kernel.registers} registers a thread, and its roles need {needed}"
        )
    return Loaded(kernel, config, module, resident_blocks(config, search.operands))
