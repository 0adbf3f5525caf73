import json
from dataclasses import replace

import pytest

from autotune import LinearProblem, MoEProblem, device
from autotune.audit import support
from autotune.machine import hopper_obstacle
from autotune.moe.config import HopperConfig
from autotune.projection.config import StreamedConfig
from autotune.registry import OPERATIONS
from tests.attention.test_hopper import HOPPER
from tests.support import H100, ROOT, python

SHARED_BYTES = {
    "sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_100": 232_448,
    "sm_120": 101_376, "sm_121": 101_376, "gfx942": 65_536,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch == "sm_90" else pytest.mark.release) for arch in support.COMPILED_FOR]
)
def test_default_configs_compile_and_fit_shared_memory(arch, run):
    code, printed, _ = run(f"doctor --arch {arch} --json")
    kernels = json.loads(printed)["kernels"]
    assert [kernel for kernel in kernels if kernel["fault"]] == [] and code == 0
    assert 0 < max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_BYTES[arch]
    assert {kernel["kernel"].split()[0] for kernel in kernels} == set(OPERATIONS)
    assert any("fp8" in kernel["kernel"] for kernel in kernels) == (arch != "sm_80")


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch == "sm_90" else pytest.mark.release) for arch in support.COMPILED_FOR]
)
def test_the_direct_kernels_compile_with_a_shared_expert(arch):
    program = f"""
import torch
from autotune import Case, MoEProblem, MoETarget, Site, device
from autotune.compat.ahead_of_time import compile_instead_of_launching
from autotune.moe.kernels.launch import matrices_of
from autotune.moe.kernels.launch_direct import Shared, launch_direct
gpu, problem = device.named("{arch}"), MoEProblem(256, 2048, 512, 8)
kernels = compile_instead_of_launching(gpu.arch)
args = MoETarget(problem).inputs(Case(1, "uniform"), Site(gpu, torch.device("meta")))
shared = Shared(args, *matrices_of(problem, args), args.x[0], None)
launch_direct(problem, args, shared.w1, shared.w2, problem.default_config(1, gpu), args.x, shared)
print(*(kernel.name for kernel in kernels))
"""
    ran = python("-c", program)
    assert ran.stdout.split() == ["direct_gate_up", "direct_down"], ran.stderr


def test_sm_120_has_the_defaults_and_the_capabilities_of_sm_121():
    one, other = device.named("sm_120"), device.named("sm_121")
    assert replace(one.arch, name="sm_121") == other.arch
    for problem, sizes in support._samples():
        assert all(problem.default_config(size, one) == problem.default_config(size, other) for size in sizes)


def compiled_in_gluon(problem, config, size):
    """Returns the kernels' shared memory, once they have compiled and none has a barrier that it does not use."""
    if obstacle := hopper_obstacle(H100):
        pytest.skip(obstacle)
    program = f"""
from autotune import LinearProblem, MLAProblem, MoEProblem, VarlenProblem, device
from autotune.registry import OPERATIONS
from autotune.workers.compiler import Compiler
from tests.compat.machine_code import unused_barriers
from {type(config).__module__} import {type(config).__name__}
compiler = Compiler(OPERATIONS["{problem.op}"].target({problem}), device.named("sm_90"))
outcome = compiler.compile({config}, [{size}])
codes = [code for kernel in compiler._kernels if "init_barrier" in (code := kernel.asm["ttgir"])]
given_nothing = [code.replace("warp_specialize(", "warp_specialize()") for code in codes]
print(outcome.failure, any(map(unused_barriers, codes)), any(map(unused_barriers, given_nothing)), outcome.shared_bytes)
"""
    *found, shared_bytes = python("-c", program).stdout.split()
    assert found == ["None", "False", "True"]
    return int(shared_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["128", "fp8", "mla"])
def test_the_hopper_kernel_compiles_and_takes_the_shared_memory_that_the_search_expects(name):
    problem, config = HOPPER[name]
    assert 0 <= problem.shared_bytes(config, H100) - compiled_in_gluon(problem, config, 64) < 1024


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_the_gemms_in_gluon_compile(dtype):
    problem = MoEProblem(dtype=dtype, activation="swigluoai", bias=True)
    assert compiled_in_gluon(problem, HopperConfig(), 4096) <= SHARED_BYTES["sm_90"]


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2])
def test_the_streamed_projection_compiles(groups):
    problem, config = LinearProblem(2048, 4096, "fp8"), StreamedConfig(64, groups, stages=4, splits=6)
    assert compiled_in_gluon(problem, config, 64) <= problem.shared_bytes(config)


@pytest.mark.slow
def test_on_hopper_no_instruction_overwrites_what_a_running_product_reads():
    program = """
import subprocess, tempfile, torch, triton
from autotune import Case, MoEProblem, MoETarget, Site, device
from autotune.compat.ahead_of_time import compile_instead_of_launching
from autotune.moe.config import TiledConfig
from tests.compat.machine_code import overwritten_operands
gpu = device.named("sm_90")
target, kernels = MoETarget(MoEProblem(8, 1024, 256, 2, "int4", group_size=32)), compile_instead_of_launching(gpu.arch)
config = TiledConfig(up_stages=4, down_block_n=128, down_warps=8, down_stages=5, unpack="ptx")
target.launch(target.inputs(Case(8, "uniform"), Site(gpu, torch.device("meta"))), config, gpu)
for kernel in kernels[1:3]:
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(kernel.asm["cubin"])
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    without_waits = listing.replace("gsb0, 0x0", "gsb0, 0x1")
    print(len(overwritten_operands(listing)), len(overwritten_operands(without_waits)) > 0)
"""
    assert python("-c", program).stdout.split() == ["0", "True"] * 2


def test_kernels_compile_while_a_hook_is_set_as_in_vllm():
    program = """
import autotune, triton
from autotune.audit.support import Builder
triton.knobs.runtime.jit_post_compile_hook = lambda **what: print("hooked")
builder = Builder(autotune.device.named("sm_90"))
for problem in (autotune.MoEProblem(dtype="fp8"), autotune.DecodeProblem()):
    print(builder.build(problem, 64)[1])
"""
    assert set(python("-c", program).stdout.split()) == {"hooked", "None"}


def test_the_support_table_in_the_docs_is_current():
    assert support.table() in (ROOT / "docs/support.md").read_text(), "renew it with: autotune doctor --support-table"
