"""An engine whose back ends are plain PyTorch, and some of them broken."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from autotune.engines.engine import Lineup
from autotune.engines.layer import EngineLayer, Step
from autotune.engines.vllm.engine import Vllm
from autotune.moe.reference import reference
from autotune.store.comparisons import OURS

DELAYS_S = {"SLOW": 0.2, "QUICK": 0.05, OURS: 0.02}


def is_first_try():
    mark = Path(os.environ["AUTOTUNE_HOME"], "tried")
    is_first = not mark.exists()
    mark.touch()
    return is_first


@dataclass(frozen=True)
class Layer(EngineLayer):
    def load(self, args, site):
        right = reference(self.problem, args).value.to(args.x.dtype)

        def run():
            if self.name == "CRASHES":
                os.abort()
            if self.name == "QUICK" and is_first_try():  # as if the others had left it too little
                raise torch.OutOfMemoryError("CUDA out of memory")
            time.sleep(1000 if self.name == "HANGS" else DELAYS_S.get(self.name, 0))
            return -right if self.name == "WRONG" else right

        return Step(args, run)

    def launch(self, loaded, config, device):
        return loaded.run()

    def numerics(self, config):
        return None


def lineup(problem):
    names = os.environ["FAKE_BACK_ENDS"].split()
    flags = {name: f"--moe-backend {name.lower()}" for name in names}
    return Lineup(names[0], flags, {"ABSENT": "no GPU"}, names, largest_graphed=4, largest_routed=2)


def backend(problem, timed_kinds, name, flag):
    assert flag == lineup(problem).flags.get(name, "")
    return Layer(problem, timed_kinds, name, flag)


class Fake(Vllm):
    plugged = ("moe",)

    def version(self):
        return "1.0"

    def layers(self):
        return sys.modules[__name__]

    def cannot_compare(self, device):
        return None

    def asks_for(self, operation, layer, server):
        return super().asks_for(operation, layer, server) if operation.name == "moe" else []
