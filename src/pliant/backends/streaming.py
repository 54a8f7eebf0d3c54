"""What a GPU does with many short rows, whose batch entries or heads may share part of a score.

If a row fits in one tile, Triton's streaming kernels run both passes. In longer rows, a shared bias is evaluated once
into a matrix, and a streaming kernel finds the gradients of the captures. The usual kernels do the rest.
"""

import functools
import math

import torch
from torch import Tensor

from ..compiler.ir.graph import INDEX_NAMES, Axis, Node, walk
from ..compiler.ir.program import Program
from ..compiler.passes.bias_matrix import bias_matrix_of
from ..compiler.passes.invariant import is_invariant, is_matrix, with_bias_captured
from .spec import Gradients, Inputs, Outputs, Plan, Spec, Trained, Upstream
from .tensor_spec import ALIGNMENT

ONE_TILE = 64  # tokens
_FEW_QUERIES = 8  # up to which the decoding kernel wastes less
_MANY_SLICES = 256  # enough to fill a card with one program each
_MAX_LENGTH = 1024  # beyond which a mask is likely to skip much, and the streaming kernels skip nothing
_MIN_SHARERS = 8
_MIN_SCORES = 2**24  # of a call that is worth further launches
_MAX_WIDTHS = {2: 128, 4: 32}  # by element size: what fits in the least shared memory of any card


def fits_one_tile(spec: Spec) -> bool:
    batch, heads, q_len, kv_len = spec.extents
    is_short = _FEW_QUERIES < q_len <= ONE_TILE and kv_len <= ONE_TILE
    return is_short and not spec.variations and batch * heads >= _MANY_SLICES and _is_narrow(spec)


def _is_narrow(spec: Spec) -> bool:
    return max(spec.query.shape[3], spec.value.shape[3]) <= _MAX_WIDTHS.get(spec.dtype.itemsize, 0)


def streamed_axis(spec: Spec) -> Axis:
    """Returns the axis along which most matrices stay the same, or else the longer one."""
    sizes = dict(zip((Axis.BATCH, Axis.HEAD), spec.extents, strict=False))
    return max(sizes, key=lambda x: (len(_shared_loads(spec.program, x)) * min(sizes[x], _MIN_SHARERS), sizes[x]))


@functools.lru_cache(maxsize=1024)
def _shared_loads(program: Program, axis: Axis) -> list[Node]:
    return [x for x in walk(program.score) if x.op == "load" and is_matrix(x) and is_invariant(x, axis)]


def _shares_matrices(spec: Spec) -> bool:
    if math.prod(spec.extents) < _MIN_SCORES or max(spec.extents[2:]) > _MAX_LENGTH or fits_one_tile(spec):
        return False
    if spec.variations:
        return False
    return spec.extents[streamed_axis(spec) is Axis.HEAD] >= _MIN_SHARERS


def trains_shared_matrix(spec: Spec) -> bool:
    """Whether the usual kernels would queue up at the elements of a gathered table's gradient.

    Their additions to a plain matrix are spread so thinly that a kernel of its own would cost more than it saves.
    """
    if spec.upstream is None or spec.trained is None or not _shares_matrices(spec):
        return False
    loads = [x for x in _shared_loads(spec.program, streamed_axis(spec)) if not _is_ready(x, spec)]
    is_trained = any(load.value[0] in spec.trained.slots for load in loads)
    return is_trained and _is_narrow(spec)


def _is_ready(bias: Node, spec: Spec) -> bool:
    """Whether it is a matrix already, whose rows are likely to be aligned."""
    return bias is bias_matrix_of(spec.program) and spec.extents[3] * bias.value[1].itemsize % ALIGNMENT == 0


def with_captures_apart(spec: Spec) -> tuple[Spec, Spec]:
    """Returns the spec of the captures' gradients, and that of all the others."""
    slots, sinks = spec.trained or Trained()
    return spec._replace(trained=Trained(slots)), spec._replace(trained=Trained(sinks=sinks))


def with_capture_gradients(usual: Plan, for_captures: Plan) -> Plan:
    def run(inputs: Inputs, upstream: Upstream) -> Gradients:
        return usual(inputs, upstream)._replace(captures=for_captures(inputs, upstream).captures)

    return run


class SharedBias:
    """A bias that is evaluated once a pass, into a matrix with aligned rows.

    Attributes:
        spec: of the rest of the pass, which reads the matrix as its last capture.
    """

    def __init__(self, spec: Spec, program: Program, bias: Node) -> None:
        self.given, self.spec = spec, spec._replace(program=program)
        self.bias, self.dtype = bias, program.layouts[-1].dtype
        (batch, heads, q_len, kv_len), reads = spec.extents, bias.reads
        pitch = kv_len + -kv_len % (ALIGNMENT // self.dtype.itemsize)
        self.shape = batch if Axis.BATCH in reads else 1, heads if Axis.HEAD in reads else 1, q_len, pitch

    @classmethod
    def of(cls, spec: Spec) -> "SharedBias | None":
        """Returns None unless that is quicker, and fits in a quarter of the inputs' size."""
        if (spec.upstream and spec.trained and spec.trained.slots) or not _shares_matrices(spec):
            return None
        found = with_bias_captured(spec.program, streamed_axis(spec))
        if found is None or _is_ready(found[1], spec):
            return None
        shared = cls(spec, *found)
        room = sum(math.prod(x.shape) for x in (spec.query, spec.key, spec.value)) * spec.dtype.itemsize // 4
        return shared if math.prod(shared.shape) * shared.dtype.itemsize <= min(room, 2**31) else None

    def before(self, plan: Plan) -> Plan:
        """Returns a plan that fills the matrix, and then runs `plan`."""

        def run(inputs: Inputs, *upstream: Upstream) -> Outputs | Gradients:
            trace = inputs.trace.reading((*inputs.trace.captures, self._evaluate(inputs)))
            return plan(inputs._replace(trace=trace), *upstream)

        return run

    @torch.no_grad()
    def _evaluate(self, inputs: Inputs) -> Tensor:
        extents, device = self.spec.extents, self.spec.device
        counts = torch.arange(max(extents), device=device)
        positions = {
            name: counts[:size].view(-1, *[1] * (3 - i))
            for i, (name, size) in enumerate(zip(INDEX_NAMES, extents, strict=True))
        }
        matrix = torch.empty(self.shape, dtype=self.dtype, device=device)[..., : extents[3]]
        return matrix.copy_(self.given.mods(inputs).evaluator(device, positions)(self.bias))
