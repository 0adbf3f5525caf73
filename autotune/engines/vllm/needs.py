"""What the hooks of several operations need of vLLM."""

from autotune.engines.integration import Hook
from autotune.engines.interfaces import Need

REGISTRIES = (
    Need("vllm.model_executor.custom_op:PluggableLayer", members="register_oot"),
    Need("vllm.v1.attention.backends.registry:register_backend"),
    Need("vllm.v1.attention.backends.registry:AttentionBackendEnum", members="get_path get_class"),
)
LOADED = Need(
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model", "vllm_config model_config prefix"
)
GRAPHS = (
    LOADED,
    Need("vllm.compilation.backends:VllmBackend.configure_post_pass", ""),
    Need("vllm.compilation.passes.inductor_pass:get_pass_context", ""),
    Need("vllm.config:CompilationConfig", members="compile_ranges_endpoints get_compile_ranges splitting_ops"),
    Need("vllm.ir.ops:rms_norm.impls"),
    Need("vllm.ir.ops.layernorm:fused_add_rms_norm.impls"),
)
CENSUS = Hook("silent about the layers that we cannot take", f"{__package__}.census", [LOADED])
REPORTING = Hook(
    "our state out of its metrics",
    f"{__package__}.reporting",
    [
        Need("vllm.v1.worker.worker_base:WorkerBase.compile_or_warm_up_model", ""),
        Need("vllm.engine.protocol:EngineClient", members="get_supported_tasks collective_rpc"),
    ],
    is_for_layers=False,
)
