"""An engine whose back ends are plain PyTorch, and some of them broken."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.vllm import moe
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
class Layer(BaselineLayer):
    def load(self, args, site):
        assert self.flag == candidates(self.problem).flags.get(self.name, "")
        right = reference(self.problem, args).value.to(args.x.dtype)

        def run():
            if self.name == "CRASHES":
                os.abort()
            if self.name == "QUICK" and is_first_try():  # as if the others had left it too little
                raise torch.OutOfMemoryError("CUDA out of memory")
            time.sleep(1000 if self.name == "HANGS" else DELAYS_S.get(self.name, 0))
            return -right if self.name == "WRONG" else right

        return LoadedStep(args, run)

    def launch(self, loaded, config, device):
        return loaded.run()

    def numerics(self, config):
        return None


def candidates(problem):
    names = os.environ["FAKE_BACK_ENDS"].split()
    flags = {name: f"--moe-backend {name.lower()}" for name in names}
    return Candidates(names[0], flags, {"ABSENT": "no GPU"}, names, largest_graphed=4)


class Fake(Vllm):
    integrations = (replace(moe.INTEGRATION, hooks=(), baseline=__name__),)
    common_hooks = ()  # They would import an installed vLLM, within the time that a back end has to answer.

    def version(self):
        return "1.0"

    def plugin_obstacle(self):
        return None

    def cannot_run(self, device):
        return None
