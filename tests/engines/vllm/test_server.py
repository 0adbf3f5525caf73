"""`vllm serve` with the plugin, and requests to it on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.engines.small_models import checkpoint, largest_error, transformers
from tests.engines.vllm import one_gpu
from tests.support import DEVICE, ROOT, package_folder, python, user_environment

pytestmark = [pytest.mark.slow, pytest.mark.extra, pytest.mark.release]
FLAGS = "--skip-tokenizer-init --max-model-len 64 --max-num-seqs 3 --max-num-batched-tokens 16 --block-size 16 "
FLAGS += "--kv-cache-memory-bytes 4M --gpu-memory-utilization 0.02 --kernel-config.enable_jit_warmup false "
FLAGS += "--enforce-eager -cc.custom_ops+ none --host 127.0.0.1"


@contextmanager
def serving(folder, *flags, **variables):
    """Yields the server's process, and a function that asks it."""
    package_folder("vllm")
    pytest.importorskip("uvicorn")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path, body=None):
        data, kind = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = Request(f"http://127.0.0.1:{port}{path}", data, kind)
        return build_opener(ProxyHandler({})).open(request, timeout=120).read().decode()

    command = [
        sys.executable,
        ROOT / "tests/engines/vllm/serve_http.py",
        "serve",
        folder,
        *FLAGS.split(),
        *flags,
        "--port",
        str(port),
    ]
    environment = user_environment(TRITON_INTERPRET=str(int(DEVICE.is_interpreter)), **variables)
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        yield server, ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def log_once_ready(server, folder):
    deadline = time.monotonic() + 300
    while "Application startup complete" not in (log := (folder / "log").read_text()):
        assert server.poll() is None and time.monotonic() < deadline, log[-3000:]
        time.sleep(0.5)
    return log


def test_it_answers_and_its_metrics_and_log_tell_what_serves_each_layer(tmp_path):
    checkpoint("mixtral", tmp_path)
    with serving(tmp_path, AUTOTUNE_VLLM="moe", AUTOTUNE_STRICT="1") as (server, ask):
        log = log_once_ready(server, tmp_path)
        reply = json.loads(ask("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}))
        assert reply["usage"]["completion_tokens"] == 2
        metrics = ask("/metrics")
    assert "autotune_plugin_on 1.0" in metrics and 'autotune_layers{op="moe",state="ours"} 1.0' in metrics
    (line,) = (line for line in log.splitlines() if "runs on our kernel" in line)
    assert "WARNING" in line and "choosing.py" in line


def test_a_strict_one_refuses_to_start_without_its_choices(tmp_path):
    checkpoint("mixtral", tmp_path)
    with serving(tmp_path, AUTOTUNE_VLLM="1", AUTOTUNE_STRICT="1") as (server, _):
        assert server.wait(300) != 0
    assert "AUTOTUNE_STRICT is set, and the server lacks" in (tmp_path / "log").read_text()


def test_a_pipeline_of_two_ranks_answers_as_one_model(tmp_path):
    model, prompt = checkpoint("mixtral", tmp_path).float(), list(range(5, 24))
    flags = "-pp", "2", "--distributed-executor-backend", "mp", "--return-tokens-as-token-ids"
    with serving(tmp_path, *flags, AUTOTUNE_VLLM="moe,decode,varlen", **{one_gpu.VARIABLE: "1"}) as (server, ask):
        log = log_once_ready(server, tmp_path)
        asked = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 3, "ignore_eos": True}
        reply = json.loads(ask("/v1/completions", asked))["choices"][0]["logprobs"]
    steps = [[(int(name.split(":")[1]), value) for name, value in step.items()] for step in reply["top_logprobs"]]
    tokens = [int(name.split(":")[1]) for name in reply["tokens"]]
    assert largest_error(model, prompt, {"tokens": tokens, "logprobs": steps}) <= 0.01
    assert sum("moe (" in line and "runs on our kernel" in line for line in log.splitlines()) == 2


@pytest.mark.parametrize("reads_images", [False, True])
def test_benchs_engine_takes_a_servers_line(reads_images, tmp_path):
    package_folder("vllm")
    text = checkpoint("mixtral", tmp_path).config
    if reads_images:
        text.architectures = ["MixtralForCausalLM"]
        eyes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        both = transformers.Blip2Config(
            vision_config=eyes, text_config=text, architectures=["Blip2ForConditionalGeneration"]
        )
        both.save_pretrained(tmp_path)
    line = ["absent/model", *FLAGS.split(), "--api-key", "key", "--reasoning-parser", "qwen3"]
    script = ROOT / "tests/engines/vllm/bench_worker.py"
    ran = python(script, tmp_path, *line, TRITON_INTERPRET=str(int(DEVICE.is_interpreter)), AUTOTUNE_VLLM="moe")
    assert ran.returncode == 0, ran.stderr[-3000:]
    said, (firsts, lasts) = json.loads((tmp_path / "seen.json").read_text())
    assert any("runs on our kernel" in line for line in said)
    assert len(firsts) == 2 and all(first < last for first, last in zip(firsts, lasts, strict=True))
