"""`Differentiation`: a derivative of any order, as the steps that lead to it from a call.

A call is a function from its tensors, as `Inputs.split` orders them, to the output and lse. Each step makes a function
of more tensors: the earlier ones, and then the step's seeds.
"""

import json
from typing import NamedTuple

OUT, LSE = -2, -1  # the models of the two results, which follow the call's tensors


class Step(NamedTuple):
    """In forward mode, the seeds are the tangents of `sources`, and the results are the tangents of the earlier ones.

    In reverse mode, the seeds are the gradients of the `seeded` results, and the results are those of `sources`.
    """

    sources: tuple[int, ...]
    seeded: tuple[int, ...] | None = None  # None in forward mode


class Differentiation(NamedTuple):
    inputs: int  # how many tensors the call has
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Differentiation":
        return Differentiation(self.inputs, (*self.steps, step))

    def models(self) -> tuple[list[int], list[int]]:
        """Returns, for each tensor and for each result, which of the call's tensors or results it is shaped like."""
        tensors, results = list(range(self.inputs)), [OUT, LSE]
        for sources, seeded in self.steps:
            moved = [tensors[place] for place in sources]
            tensors += moved if seeded is None else [results[place] for place in seeded]
            results = results if seeded is None else moved
        return tensors, results

    @classmethod
    def from_json(cls, text: str) -> "Differentiation":
        inputs, steps = json.loads(text)
        return cls(inputs, tuple(Step(tuple(x), None if seeded is None else tuple(seeded)) for x, seeded in steps))
