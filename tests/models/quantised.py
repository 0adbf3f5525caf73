"""Quantisation configs in the forms that checkpoints have, with the format that each gives a model's four layers."""

MODEL = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "torch_dtype": "bfloat16"}
MODEL |= {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4}
MODEL |= {"head_dim": 128, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
MODEL |= {"vocab_size": 1024, "hidden_act": "silu"}

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True, "data_type": "int"}
AUTOROUND |= {"packing_format": "auto_round:auto_gptq"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def compressed(targets=("Linear",), ignore=()):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}
    groups = {"group_0": {"targets": list(targets), "weights": weights, "input_activations": None}}
    given = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return {**given, "config_groups": groups, "ignore": ["lm_head", *ignore]}


INT4, INT8 = "int4/128", "int8_w8a16/128"
# The config, then the formats of the layers in their order, without repeats.
QUANTISED = {
    "fp8": (FP8, ["fp8"]),
    "fp8 but the first": ({**FP8, "ignored_layers": ["model.layers.0.mlp.experts"]}, ["bf16", "fp8"]),
    "fp8 but the routers": ({**FP8, "modules_to_not_convert": ["model.layers.0.mlp.gate"]}, ["fp8"]),
    "fp8 stored as MXFP4": ({**FP8, "store_dtype": "mxfp4"}, ["mxfp4"]),
    "AWQ": (AWQ, [INT4]),
    "AWQ but the first": ({**AWQ, "modules_to_not_convert": ["self_attn", "model.layers.0."]}, ["bf16", INT4]),
    "GPTQ with a rule": ({**GPTQ, "dynamic": {r"+:model\.layers\.[01]\..*": {"bits": 8}}}, [INT8, INT4]),
    "GPTQ but the last": ({**GPTQ, "dynamic": {r"-:model\.layers\.3\..*": {}}}, [INT4, "bf16"]),
    "AutoRound with a rule": (
        {**AUTOROUND, "bits": 8, "extra_config": {r".*\.mlp\.experts.*": {"bits": 4, "group_size": 64}}},
        ["int4/64"],
    ),
    "AutoRound in MXFP4": (
        {**AUTOROUND, "data_type": "mx_fp", "group_size": 32, "packing_format": "auto_round:llm_compressor"},
        ["mxfp4"],
    ),
    "compressed": (compressed(), [INT4]),
    "compressed and stacked": (compressed([r"re:.*\.experts\.(gate_up|down)_proj$"]), [INT4]),
    "compressed but a container": (compressed(ignore=["model.layers.0.mlp.experts"]), [INT4]),
    "compressed but the first": (compressed(ignore=[r"re:model\.layers\.0\..*"]), ["bf16", INT4]),
    "ModelOpt": (MODELOPT, ["nvfp4"]),
    "ModelOpt but the last": ({**MODELOPT, "ignore": ["model.layers.3*"]}, ["nvfp4", "bf16"]),
}
