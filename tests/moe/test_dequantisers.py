"""The reference's 4-bit weights, against those of the libraries that write the checkpoints."""

import pytest
import torch

from autotune import MoEProblem
from autotune.moe.formats.checkpoints import zeros_by_row
from autotune.moe.inputs import make_inputs
from autotune.target import Case
from tests.moe.layouts import packed
from tests.support import site


def second_matrices(problem):
    args = make_inputs(problem, Case(1, "uniform"), site())
    exact = problem.format.dequantise(args.w2, args.w2_scale, torch.arange(problem.experts), None)
    return args.w2.cpu(), [None if each is None else each.cpu() for each in args.w2_scale], exact.cpu()


@pytest.mark.extra
def test_mxfp4_is_that_of_transformers():
    theirs = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    w, (scale, _, _), exact = second_matrices(MoEProblem(2, 64, 96, 1, "mxfp4"))
    assert torch.equal(theirs(w.unflatten(2, (-1, 16)), scale, dtype=torch.float32).mT, exact)


@pytest.mark.extra
@pytest.mark.parametrize(("dtype", "has_zeros"), [("mxfp4", False), ("nvfp4", False), ("int4", False), ("int4", True)])
def test_each_format_is_that_of_compressed_tensors(dtype, has_zeros):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    group = 16 if dtype == "nvfp4" else 32
    w, (scale, overall, zero), exact = second_matrices(
        MoEProblem(2, 64, 96, 1, dtype, group_size=group, zero_points=has_zeros)
    )
    stored = {"weight_packed": w[1], "weight_scale": scale[1]}
    if dtype == "nvfp4":
        stored["weight_global_scale"] = 1 / overall[1]
    if dtype == "int4":
        stored |= {"weight_packed": w[1].view(torch.int32), "weight_shape": torch.tensor([64, 96])}
    if has_zeros:
        stored["weight_zero_point"] = packed(zero[1].T).T
        assert torch.equal(zeros_by_row(stored["weight_zero_point"][None])[0], zero[1])
    kind, strategy = "int" if dtype == "int4" else "float", "tensor_group" if dtype == "nvfp4" else "group"
    weights = QuantizationArgs(num_bits=4, type=kind, strategy=strategy, group_size=group, symmetric=not has_zeros)
    name = "pack-quantized" if dtype == "int4" else f"{dtype}-pack-quantized"
    theirs = compressors.BaseCompressor.get_value_from_registry(name)
    result = theirs.decompress(stored, QuantizationScheme(targets=["Linear"], weights=weights))["weight"]
    torch.testing.assert_close(result.float(), exact[1], rtol=2**-7, atol=0)  # theirs is in bf16
