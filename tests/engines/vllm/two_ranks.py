"""One of two ranks that build 4-bit layers together over gloo: python two_ranks.py FOLDER RANK.

It prints, for each situation, whether ours took the layer.
"""

from tests.engines.vllm.on_cpu import stand_in_for_cuda

stand_in_for_cuda()

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor import custom_op
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

from autotune import MoEProblem
from autotune.engines.choosing import Choice
from autotune.engines.plugin import Switch
from autotune.engines.vllm import agreement, lone_layer
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.moe import baseline
from tests.engines.layers import install
from tests.support import store_choice


def main(folder, rank):
    def join():
        init_distributed_environment(2, rank, (folder / "rendezvous").as_uri(), rank, "gloo")
        initialize_model_parallel(tensor_model_parallel_size=2)

    os.environ["AUTOTUNE_HOME"] = str(home := folder / str(rank))
    lone_layer._join_groups = join
    Choice.sizes_to_warm = lambda self, largest: []
    config = lone_layer.start("bfloat16", {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]})
    install(VLLM, Switch(is_measured=True))
    taken = {}
    for experts, situation in enumerate(("both win", "one has no comparison", "one has no plugin"), 2):
        share = MoEProblem(experts, 64, 32, 2, "nvfp4")
        if rank == 0 or situation != "one has no comparison":
            store_choice(home, share, "MARLIN", dict.fromkeys(share.buckets_up_to(8192), 5))
        if situation == "one has no plugin":
            agreement.PATIENCE = timedelta(seconds=1)
            if rank == 1:
                custom_op.op_registry_oot.clear()
        with lone_layer.building(config):
            sizes = {"num_experts": experts, "top_k": 2, "hidden_size": 64, "intermediate_size": 64}
            layer = FusedMoEFactory(
                **sizes, quant_config=baseline._checkpoint(share, "auto"), prefix=f"{experts}.experts"
            )
        taken[situation] = hasattr(layer.routed_experts.quant_method.experts_cls, "autotune_part")
    print(json.dumps(taken))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
