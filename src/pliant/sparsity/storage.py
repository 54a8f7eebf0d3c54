"""Takes a `BlockMask` apart and puts it together again, for pickle, `torch.save` and pytrees.

A closure can be neither pickled nor flattened, so `mask_mod` goes as its trace and its captures wherever it can.
Every later release must read the state that this one writes, which is a dict of plain data:

    version       1
    tensors       "planes", flat as in `tile_map`; or an index mask's "entries"; or else the `kv_*` lists by name
    settings      seq_lengths, BLOCK_SIZE, the axes given as None, separate_full_blocks, compute_q_blocks
    mask_mod      (program, captures), as in `trace.serial`; or a callable; or None, for a slice without a new mod
    attributes    whatever else was set on the mask
"""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..compiler.stored_mod import StoredMod
from ..compiler.trace import serial
from ..compiler.trace.tape import Trace
from ..compiler.trace.tracer import trace
from ..errors import UntraceableError
from ..runtime.cuda import is_capturing
from ..torch_internals import pytree
from .combinators import sliced_mask_mod
from .lists import KV_LISTS, Q_LISTS
from .tile_map import tile_map_of, trimmed

VERSION = 1

_SETTINGS = ("seq_lengths", "BLOCK_SIZE", "_unbuilt", "_separate_full_blocks", "_has_q_lists")
_KNOWN = frozenset({*KV_LISTS, *Q_LISTS, *_SETTINGS, "mask_mod", "_planes", "_entries", "_tiles", "_keeps_tiles"})


def to_state(mask: Any) -> dict[str, Any]:
    mod = None if mask.mask_mod is sliced_mask_mod else _stored_mod(mask)
    return {
        "version": VERSION,
        "tensors": _tensors(mask),
        "settings": _settings(mask),
        "mask_mod": (_program(mod.entries, mod.numbers), mod.captures) if isinstance(mod, StoredMod) else mod,
        "attributes": {name: x for name, x in vars(mask).items() if name not in _KNOWN},
    }


def from_state(cls: type, state: dict[str, Any]) -> Any:
    _check_version(state)
    mod = state["mask_mod"]
    mod = StoredMod(*serial.load(serial.Serial(*mod))[:3]) if isinstance(mod, tuple) else mod
    mask = _assemble(cls, state["tensors"], state["settings"], sliced_mask_mod if mod is None else mod)
    vars(mask).update(state["attributes"])
    if (planes := mask._planes) is not None:
        with torch.inference_mode(False):
            tiles = tile_map_of(planes, mask.shape, mask.BLOCK_SIZE, planes.device)
            mask._adopt(trimmed(tiles.planes, tiles.grid[1]).flatten(2).expand(planes.shape))
    return mask


def flatten_with_keys(mask: Any) -> tuple[list[Any], Any]:
    """Returns the planes or the lists, and then the mod's captures, with the context that `unflatten` needs."""
    leaves, mod = _tensors(mask), mask.mask_mod
    if not torch.compiler.is_dynamo_compiling():  # which cannot run the tracer, and follows a closure by itself
        mod = _stored_mod(mask)
        if mask._tiles is not None:
            mask._tiles.forget_schedules()  # whoever has the leaves may write to them in ways that are not counted
    keyed = [(pytree.GetAttrKey(name if name in KV_LISTS else f"_{name}"), x) for name, x in leaves.items()]
    if isinstance(mod, StoredMod):
        keyed += [(pytree.GetAttrKey(f"_capture_{slot}"), x) for slot, x in enumerate(mod.captures)]
        mod = mod.entries, mod.numbers
    return keyed, (tuple(leaves), _settings(mask), mod)


def unflatten(cls: type, leaves: Iterable[Any], context: Any) -> Any:
    (names, settings, mod), leaves = context, list(leaves)
    mod = StoredMod(mod[0], mod[1], leaves[len(names) :]) if isinstance(mod, tuple) else mod
    return _assemble(cls, dict(zip(names, leaves, strict=False)), settings, mod)


def context_as_text(context: Any) -> str:
    """Returns a mask's pytree context as text, for an exported program that takes one."""
    names, settings, mod = context
    if not isinstance(mod, tuple):
        raise TypeError(f"cannot save a program that takes a mask whose mod is outside the mod language: {mod}")
    return json.dumps({"version": VERSION, "tensors": names, "settings": settings, "mask_mod": _program(*mod)})


def context_from_text(text: str) -> Any:
    state = json.loads(text)
    _check_version(state)
    settings = tuple(tuple(x) if isinstance(x, list) else x for x in state["settings"])
    return tuple(state["tensors"]), settings, serial.parse(state["mask_mod"])[:2]


def _check_version(state: dict[str, Any]) -> None:
    if state["version"] != VERSION:
        raise ValueError(f"a stored mask has version {state['version']}, and this release of pliant reads {VERSION}")


def _program(entries: Any, numbers: Any) -> str:
    return serial.dump(Trace(entries, numbers, (), {})).program


def _tensors(mask: Any) -> dict[str, Tensor]:
    if mask._planes is not None:
        return {"planes": mask._planes}
    if mask._entries is not None:
        return {"entries": mask._entries}
    return {name: getattr(mask, name) for name in KV_LISTS if getattr(mask, name) is not None}


def _settings(mask: Any) -> tuple[Any, ...]:
    return tuple([getattr(mask, name) for name in _SETTINGS])


def _stored_mod(mask: Any) -> Any:
    """Returns the mod as data, or as it is if it cannot be traced."""
    if isinstance(mask.mask_mod, StoredMod):
        return mask.mask_mod
    device = next(iter(_tensors(mask).values())).device
    try:
        return StoredMod(*trace(None, mask.mask_mod, torch.float32, device)[:3])
    except (UntraceableError, RuntimeError):
        return mask.mask_mod


def _assemble(cls: type, tensors: dict[str, Any], settings: Any, mask_mod: Any) -> Any:
    mask: Any = object.__new__(cls)
    mask.mask_mod = mask_mod
    for name, x in zip(_SETTINGS, settings, strict=True):
        setattr(mask, name, x)
    if "planes" in tensors:
        planes = mask._planes = tensors["planes"]
        is_real = not torch.compiler.is_compiling() and type(planes) is Tensor
        mask._keeps_tiles = is_real and not is_capturing(planes.device)
    elif "entries" in tensors:
        mask._entries = tensors["entries"]
    else:
        for name in KV_LISTS:
            setattr(mask, name, tensors.get(name))
    return mask
