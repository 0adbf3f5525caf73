"""Routing as the engines record it."""

import base64
import io
import json

import numpy as np
import pytest
import torch

from autotune import InputError, MoEProblem
from autotune.moe.recorded_routing import RecordedRouting

PROBLEM = MoEProblem(8, 128, 64, 2)
IDS = np.random.default_rng(0).random((6, 3, 8)).argsort()[:, :, :2].astype(np.int32)  # tokens, layers, topk


def as_vllm(ids):
    np.save(data := io.BytesIO(), ids.astype(np.uint8))
    return {"choices": [{"text": "\u2028", "routed_experts": base64.b64encode(data.getvalue()).decode()}]}


def as_sglang(ids):
    return {"meta_info": {"routed_experts": base64.b64encode(ids.tobytes()).decode()}}


@pytest.mark.parametrize("reply", [as_vllm, as_sglang])
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_a_servers_replies(reply, suffix, tmp_path):
    replies = [reply(IDS[:3]), reply(IDS[3:])]
    lines = "\r\n".join(json.dumps(each, ensure_ascii=False) for each in replies) + "\r\n"
    (path := tmp_path / f"r.{suffix}").write_text(
        lines if suffix == "jsonl" else json.dumps(replies, indent=1), "utf-8-sig"
    )
    assert (RecordedRouting.open(path, PROBLEM, (3, 3)).values == IDS.swapaxes(0, 1)).all()


def test_sglangs_recorder_by_token_and_by_count(tmp_path):
    padded = torch.full((4, 7, 8), -1, dtype=torch.int32)
    padded[1:, :6, :2] = torch.from_numpy(IDS).transpose(0, 1)
    torch.save({"records": [{"topk_ids_of_layer": each} for each in padded.split(4, 1)]}, path := tmp_path / "r.pt")
    assert (RecordedRouting.open(path, PROBLEM).values == IDS.swapaxes(0, 1)).all()
    torch.save({"logical_count": torch.tensor([[[0] * 8, [90, 5, 5, 0, 0, 0, 0, 0]]] * 2)}, path)
    (drawn,) = RecordedRouting.open(path, PROBLEM).values
    assert set(drawn.flat) == {0, 1, 2} and (drawn == 0).any(1).mean() > 0.95


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("r.json", json.dumps(as_sglang(IDS)), "Add --model"),
        ("r.json", "{}", "replies with routed_experts"),
        ("r.JSONL", "{}\n{", "is not JSON.*line 2"),
        ("r.pt", "text", "SGLang's recorder"),
    ],
)
def test_a_file_without_ids_is_named(name, text, told, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=told):
        RecordedRouting.open(tmp_path / name, PROBLEM)
