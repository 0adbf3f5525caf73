from tests.support import DEVICE, ROOT, python

EXAMPLE = ROOT / "examples/rms_norm.py"


def test_a_users_kernel_is_tuned_from_a_script_and_served_to_the_next_process(home):
    ran = python(EXAMPLE)
    assert ran.returncode == 0, ran.stderr
    program = (
        "import autotune, torch; from examples.rms_norm import *; print(autotune.lookup(RmsNorm(7168), 1)); "
        f"print(rms_norm(torch.full((1, 7168), 5.0, device='{DEVICE.torch_name}')).mean().round().item())"
    )
    served = python("-c", program, TRITON_INTERPRET=str(int(DEVICE.is_interpreter)))
    config, mean = served.stdout.splitlines()
    assert config in ran.stdout and mean == "1.0" and "no tuned config" not in served.stderr


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(EXAMPLE.read_text().replace('__name__ == "__main__"', "True"))
    assert 'Put that under `if __name__ == "__main__":`' in python(script).stderr


def test_the_attention_example_matches_pytorch():
    ran = python(ROOT / "examples/paged_attention.py", TRITON_INTERPRET=str(int(DEVICE.is_interpreter)))
    assert ran.stdout.splitlines() == ["prefill: [60, 8, 64]", "decode: [2, 8, 64]", "It matches PyTorch."], ran.stderr
