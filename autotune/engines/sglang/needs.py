"""What the hooks of several operations need of SGLang."""

from autotune.engines.integration import Hook
from autotune.engines.interfaces import Need

HOOKS = (
    Need("sglang.srt.plugins.hook_registry:HookRegistry.register", "target hook hook_type source"),
    Need("sglang.srt.runtime_context:RuntimeContext", members="is_config_namespace_published"),
)
LOADED = (*HOOKS, Need("sglang.srt.model_executor.model_runner:ModelRunner.load_model", ""))
REPORTING = Hook("our state out of its metrics", f"{__package__}.reporting", HOOKS)
