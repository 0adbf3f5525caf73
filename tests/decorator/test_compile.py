"""`torch.compile` gets only a config that was checked."""

import pytest
import torch

import autotune
from tests.decorator.kernels import HALF, configs, double, grid, numbers
from tests.support import DEVICE, python

BACKEND = "aot_eager" if DEVICE.is_interpreter else "inductor"


@pytest.mark.parametrize(("dynamic", "sees_kernels"), [(False, False), (False, True), (True, True)])
def test_a_first_call_under_the_compiler_is_checked_on_its_real_values(dynamic, sees_kernels, monkeypatch):
    if sees_kernels:  # without a GPU, torch takes them for any other object
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    torch._dynamo.reset()
    kernel = autotune.autotune(configs(HALF), ["n"])(double)

    @torch.compile(backend=BACKEND, dynamic=dynamic, fullgraph=not DEVICE.is_interpreter)
    def layer(x):
        x.add_(1)
        out = torch.zeros_like(x)
        kernel[grid](x.relu(), out, x.numel())
        return out + 1

    assert torch.equal(layer(x := numbers()), 2 * (numbers() + 1).relu() + 1) and torch.equal(x, numbers() + 1)
    assert list(autotune.load_trials().query("status != 'ok'")["config_FAULT"]) == [HALF]


TRACING = """
import sys, torch, torch.utils._triton, triton, autotune
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from tests.decorator.kernels import HALF, configs, double, grid, launch

kernel = autotune.autotune(configs(HALF), ["n"])(double)
if sys.argv[1] == "tune":
    launch(kernel)
    sys.exit(print([kernel.best_config.kwargs]))

torch.utils._triton.has_triton = lambda: True

def backend(graph, inputs):
    (call,) = (node for node in graph.graph.nodes if "kernel_idx" in node.kwargs)
    print([each.kwargs for each in kernel_side_table.get_kernel(call.kwargs["kernel_idx"]).configs])
    return lambda *args: ()

above = triton.heuristics({})(kernel)
for entry in (kernel, above):
    torch.compile(lambda x, out: entry[grid](x, out, len(x)), backend=backend, fullgraph=True)(*torch.zeros(2, 200))
"""


@pytest.mark.interpreter
def test_the_graph_holds_only_the_stored_winner():
    winner = python("-c", TRACING, "tune", TRITON_INTERPRET="1").stdout
    traced = python("-c", TRACING, "trace")
    assert "'FAULT': 0" in winner and traced.stdout == 2 * winner, traced.stderr[-3000:]
