"""Lets our experts' last launch scale their sum and add the shared expert's rows, in a model that is not compiled.

vLLM would make a pass over the rows for each. In a compiled model both go into the next norm instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from autotune.engines.plugin import Plugin
from autotune.engines.vllm.graphs import rewriting
from autotune.engines.vllm.loaded import after_loading

_WITHOUT_DISPATCH = "MoEPrepareAndFinalizeNoDPEPModular"
_running: ContextVar["_Summing | None"] = ContextVar("running", default=None)


def is_local(runner: Any) -> bool:
    """Tells whether the layer's rows stay on this GPU."""
    kernel = runner._quant_method.moe_kernel
    return kernel is not None and type(kernel.prepare_finalize).__name__ == _WITHOUT_DISPATCH


class _Summing:
    def __init__(self, runner: Any) -> None:
        self.runner, self._their_entry = runner, runner._forward_entry
        self._their_scaled, self.has_summed = runner._maybe_apply_routed_scale_to_output, False

    def terms(self, rows: Tensor) -> dict[str, Any]:
        """In a small step the shared expert runs on another stream, and has not ended yet."""
        runner, shared = self.runner, self.runner._shared_experts
        if shared is None or not is_local(runner) or shared._determine_shared_experts_order(rows).name != "NO_OVERLAP":
            return {}
        addend = shared._output[0]
        is_like = (addend.shape, addend.dtype) == (rows.shape, rows.dtype)
        return {"addend": addend, "scale": runner.routed_scaling_factor} if is_like else {}

    def forward_entry(self, *args: Any) -> Any:
        self.has_summed = False
        token = _running.set(self)
        try:
            return self._their_entry(*args)
        finally:
            _running.reset(token)

    def scaled(self, shared: Tensor | None, routed: Tensor) -> tuple[Tensor | None, Tensor]:
        return (None, routed) if self.has_summed else self._their_scaled(shared, routed)


def terms(rows: Tensor) -> dict[str, Any]:
    """Returns the arguments with which our experts would finish the running layer's sum, if they may."""
    return layer.terms(rows) if (layer := _running.get()) else {}


@contextmanager
def finishing(rows: Tensor) -> Iterator[dict[str, Any]]:
    """Yields `terms`. If the block ends well, vLLM neither scales nor adds."""
    yield (found := terms(rows))
    if found and (layer := _running.get()):
        layer.has_summed = True


@contextmanager
def finishing_whole() -> Iterator[float | None]:
    """For a launch that runs the shared expert too. Yields the scale with which it is to finish the sum, or None."""
    layer = _running.get()
    yield layer.runner.routed_scaling_factor if layer else None
    if layer:
        layer.has_summed = True


def sums_plainly(runner: Any) -> bool:
    """Tells whether this module is an MoE layer that only adds a shared expert's rows to its own."""
    if type(runner).__name__ != "MoERunner":
        return False
    config = runner.moe_config
    return (
        runner._shared_experts is not None
        and not runner._shared_experts.enable_dbo
        and runner.routed_input_transform is None
        and runner.routed_output_transform is None
        and not (config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel)
    )


def _enter(config: Any, model: Any) -> None:
    for runner in () if rewriting.is_compiled(config, model) else model.modules():
        # In fp16, some families scale the shared rows down in place of the routed ones up.
        if sums_plainly(runner) and (runner.routed_scaling_factor == 1 or runner.moe_config.in_dtype != torch.float16):
            layer = _Summing(runner)
            runner._forward_entry, runner._maybe_apply_routed_scale_to_output = layer.forward_entry, layer.scaled


def install(plugin: Plugin) -> None:
    after_loading("The sum with each shared expert", _enter)
