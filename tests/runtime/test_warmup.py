import pytest
import torch
from triton import knobs

import autotune
from autotune.attention import op as attention
from autotune.moe import op as moe
from autotune.moe.config import TiledConfig
from tests.attention.test_op import CALLS
from tests.moe.test_kernels import SMALL, call, inputs
from tests.support import store


def test_every_config_that_a_size_can_be_served_is_launched(home, monkeypatch):
    store(home, SMALL, {5: TiledConfig(up_stages=5), 3000: TiledConfig(up_stages=4)})
    launched, args = set(), inputs(SMALL, 2)
    monkeypatch.setattr(
        moe, "launch", lambda problem, given, config, out, device, turn: launched.add(config) or out.zero_()
    )
    out = torch.ones_like(args.x)
    autotune.warmup(autotune.fused_moe, **args._asdict(), block_shape=(128, 128), out=out, up_to=9000)
    assert launched == {autotune.lookup(SMALL, size) for size in range(1, 9001)} and out.eq(1).all()


@pytest.mark.parametrize(
    ("name", "sizes"), [("decode_attention", 9), ("mla_decode", 9), ("sparse_mla", 8), ("varlen_attention", 5)]
)
def test_attention_is_warmed_at_each_bucket(name, sizes, monkeypatch):
    seen = set()
    monkeypatch.setattr(attention.serving, "run", lambda problem, size, *rest: seen.add(size))
    autotune.warmup(getattr(autotune, name), **CALLS[name]())
    assert len(seen - {3, 20}) == sizes


def test_each_kind_of_ragged_batch_is_warmed(monkeypatch):
    seen = set()
    monkeypatch.setattr(attention.serving, "run", lambda problem, size, *rest: seen.add((size, rest[-1])))
    autotune.warmup(autotune.varlen_attention, **CALLS["varlen_attention"](), up_to=256)
    assert seen >= {(size, kind) for size in (64, 256) for kind in (None, "cached", "mixed")}


@pytest.mark.gpu
def test_no_token_count_compiles_after_a_warmup(monkeypatch):
    autotune.warmup(autotune.fused_moe, **inputs(SMALL, 1)._asdict(), block_shape=(128, 128), up_to=700)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    for tokens in (*range(1, 70), 333, 512, 699):
        call(SMALL, inputs(SMALL, tokens), None)
    assert compiled == []
    call(SMALL, inputs(SMALL, 3), TiledConfig(up_stages=3, up_block_k=32))
    assert compiled


def test_another_function_is_refused():
    with pytest.raises(autotune.InputError, match=r"autotune\.fused_moe"):
        autotune.warmup(print)
