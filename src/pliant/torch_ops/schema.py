"""The arguments of the attention operators. Exported programs name them, so only one with a default may be added."""

from typing import Any, NamedTuple

from torch import Tensor

INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? planes, SymInt[] block_size, "
    "str program, Tensor[] captures, SymInt[] integers, Tensor[] scalars, float? scale, str settings, "
    "Tensor? sinks=None, Tensor? seeds=None, int keep_below=0, float gain=1.0"
)
UPSTREAM = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, int[] trained"
STORED_SETTINGS = "unbuilt", "wants_max", "has_all_keys", "is_indexed", "softmax", "quantize"


class Arguments(NamedTuple):
    """`INPUTS`, and the backward operator's last argument. The dispatcher leaves out those that are at their defaults.

    Attributes:
        planes: of a block mask, or else the entries of an index mask.
        program, captures, integers, scalars: the mods, as a `Serial`.
        settings: JSON, with the key `options` (the call's `kernel_options`) and any of `STORED_SETTINGS`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    planes: Tensor | None
    block_size: Any
    program: str
    captures: Any
    integers: Any
    scalars: Any
    scale: float | None
    settings: str
    sinks: Any = None
    seeds: Tensor | None = None
    keep_below: int = 0
    gain: float = 1.0
    trains_sinks: bool = False

    def models_of_results(self, how: Any, out: Tensor, lse: Tensor) -> list[Any]:
        """Returns, for each result of a `Differentiation`, the tensor that has its shape and dimension order."""
        tensors = *self[:3], self.sinks, self.seeds, self.planes, *self.captures, out, lse
        return [tensors[model] for model in how.models()[1]]
