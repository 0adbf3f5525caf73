"""`autotune model`."""

from typing import Annotated

from typer import Argument

from autotune.cli import attention, moe
from autotune.cli.options import Shared, given, with_shared_flags
from autotune.errors import InputError


@with_shared_flags
def model(
    shared: Shared,
    model: Annotated[str, Argument(metavar="PATH_OR_HUB_ID", help="Only its config files are read.")],
    experts: moe.Experts = None,
    hidden: moe.Hidden = None,
    intermediate: moe.Intermediate = None,
    topk: moe.Topk = None,
    dtype: moe.Dtype = None,
    activation: moe.Activation = None,
    shared_experts: moe.SharedExperts = None,
    routing: moe.Routing = None,
    heads: attention.Heads = None,
    kv_heads: attention.KvHeads = None,
    head_dim: attention.HeadDim = None,
    rope: attention.Rope = None,
    page_size: attention.PageSize = None,
    kv_dtype: attention.KvDtype = None,
) -> None:
    """Tune every kernel that a model needs, each distinct problem once. A size flag overrides the model's field."""
    from autotune.cli import layers
    from autotune.cli.tuning import run
    from autotune.kernels.attention.problem import DecodeProblem, MLAProblem, VarlenProblem
    from autotune.models import attention as attention_layers
    from autotune.models import experts as expert_layers
    from autotune.models.files import read_model
    from autotune.models.formats import UnsupportedFormatError
    from autotune.models.split import Split, divided
    from autotune.targets.base import Target

    if shared.space is not None:
        raise InputError("A space is for one operation. Give --space to `autotune moe --model`, or the like.")
    found, split, engine = read_model(model), shared.split, shared.engine or "native"
    sizes = moe.layer_flags(
        dtype, activation, experts=experts, hidden=hidden, intermediate=intermediate, topk=topk,
        shared_experts=shared_experts, routing=routing,
    )  # fmt: skip
    own = given(heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rope, page_size=page_size, kv_dtype=kv_dtype)
    if sizes.get("dtype") in ("bf16", "fp16"):
        own["dtype"] = sizes["dtype"]
    kinds = attention_layers.text_layers(found, own)
    targets: list[Target] = []
    skipped, whole = [], None
    if experts or expert_layers.has_experts(found) or engine != "native":
        try:
            whole = expert_layers.whole_layer(found, sizes)
            layers.require_runnable(whole, engine)
        except UnsupportedFormatError as error:
            if engine != "native":
                raise
            skipped, whole = [str(error)], None

    def divide(each: Split) -> None:
        for kind in kinds:
            attention_layers.on_one_gpu(kind, each)
        if whole:
            expert_layers.on_one_gpu(whole, each, engine)

    divided(split, divide)  # so that the splits that an error offers work for the whole model
    if whole:
        targets.append(layers.moe_layer(found, sizes, split, engine))
    if engine != "native":
        return run(targets, shared, skipped=[f"attention, for which {engine} reads no tuned file."])
    for kind in kinds:
        targets.append(layers.attention_target(MLAProblem if "latent" in kind else DecodeProblem, kind, split))
        prompt = {**kind, "causal": True, "kv_dtype": None, "page_size": None}
        targets.append(layers.attention_target(VarlenProblem, prompt, split))
    if tower := attention_layers.vision_layer(found, split):
        targets.append(layers.attention_target(VarlenProblem, tower, Split()))
    elif found.vision:
        skipped.append("the vision tower, whose config gives no heads. Tune it with `autotune varlen --heads N`.")
    run(targets, shared, skipped=skipped)
