"""What vLLM runs for a shared expert beside its two projections."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.activation import ReLUSquaredActivation, SiluAndMul

from autotune.activation import op
from autotune.activation.kernel import ActivateCall
from autotune.activation.problem import ActivateProblem
from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.activation.hook import DEFAULT
from autotune.runtime.checks import DTYPES
from autotune.target import Site


def candidates(p: ActivateProblem) -> Candidates:
    return lone_layer.only(DEFAULT, DTYPES[p.dtype])


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: ActivateProblem

    def load(self, args: ActivateCall, site: Site) -> LoadedStep:
        if self.is_ours:
            return LoadedStep(args, lambda: op.run(args, None, None))
        if self not in site.kept:
            lone_layer.start(args.x.dtype, compilation_config={"custom_ops": ["all" if args.x.is_cuda else "none"]})
            site.kept[self] = ReLUSquaredActivation() if self.problem.ungated else SiluAndMul()

        def theirs() -> Any:
            """A server's gate weights the second projection's result, which is wider. So this favours vLLM."""
            rows = site.kept[self](args.x)
            if args.gate_input is None or args.gate_weight is None:
                return rows
            return torch.nn.functional.linear(args.gate_input, args.gate_weight[None]).sigmoid() * rows

        return LoadedStep(args, theirs)
