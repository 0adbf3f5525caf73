"""What `registries.py` needs of vLLM, and so what each hook that uses it does."""

from autotune.engines.interfaces import Need

REGISTRIES = (
    Need("vllm.model_executor.custom_op:PluggableLayer", members="register_oot"),
    Need("vllm.v1.attention.backends.registry:register_backend"),
    Need("vllm.v1.attention.backends.registry:AttentionBackendEnum", members="get_path get_class"),
)
