"""The plan of a forward pass."""

import torch

from ...runtime import cuda
from ..spec import Choose, Inputs, Outputs, Spec
from .launch import STORED_ROWS, Launch
from .schedule import query_schedule
from .search import forward_search


class Forward:
    def __init__(self, spec: Spec, choose: Choose) -> None:
        self.device, self.out, self.rows = spec.device, spec.out, spec.query.shape[:3]
        self.keeps_lse, self.wants_max = spec.keeps_lse, spec.settings.wants_max
        loaded = choose(forward_search(spec))
        schedule, fixed = query_schedule(spec, loaded.config), {"args.heads": self.rows[1], "args.zero": 0}
        self.launch = Launch(spec, loaded, schedule, {"out": (self.out, STORED_ROWS)}, fixed)

    def __call__(self, inputs: Inputs) -> Outputs:
        query = inputs.query
        out = self.out.empty(query)
        lse = query.new_empty(self.rows, dtype=torch.float32) if self.keeps_lse else None
        max_scores = query.new_empty(self.rows, dtype=torch.float32) if self.wants_max else None
        values = {
            "out.address": out.data_ptr(),
            "args.lse": 0 if lse is None else lse.data_ptr(),
            "args.max_scores": 0 if max_scores is None else max_scores.data_ptr(),
            "args.sinks": 0 if inputs.sinks is None else inputs.sinks.data_ptr(),
            "args.scale": inputs.scale,
        }
        with cuda.Stream(self.device) as stream:
            self.launch(stream, inputs, values)
        return Outputs(out, lse, max_scores)
