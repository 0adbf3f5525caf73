"""A repeated call must launch what the checked call would. On a CPU, a stand-in runs the addresses it is given."""

import ctypes
import gc
import weakref
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs

import autotune
from autotune.attention import op as attention
from autotune.compat import launcher
from autotune.moe import op as moe
from autotune.moe.kernels.launch import most_scratch_bytes
from autotune.runtime import launch_cache
from autotune.runtime.launching import Lending, cacheable, start
from tests.attention.test_op import CALLS
from tests.moe.test_kernels import DIRECT, FANCY, SMALL, call, inputs
from tests.support import DEVICE, HERE, store


class Interpreted:
    function = packed_metadata = None

    def __init__(self, kernel, args):
        self.kernel, self.dtypes = kernel, [getattr(arg, "dtype", None) for arg in args]

    def run(self, x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *args):
        def at(address, dtype):
            return torch.frombuffer((ctypes.c_char * 16).from_address(address), dtype=dtype)

        pairs = zip(args, self.dtypes, strict=True)
        self.kernel[x, y, z](*(at(arg, dtype) if dtype else arg for arg, dtype in pairs))


@pytest.fixture
def checked(monkeypatch):
    """The calls that took the long way."""
    if DEVICE.is_interpreter:
        from triton.runtime.interpreter import InterpretedFunction

        def run(self, *args, plain=InterpretedFunction.run, **named):
            if isinstance(hook := knobs.runtime.launch_enter_hook, launcher.LaunchCounter):
                hook(None)
            plain(self, *args, **named)
            return Interpreted(self, args)

        monkeypatch.setattr(InterpretedFunction, "run", run)
        monkeypatch.setattr(launch_cache, "_current_gpu", lambda tensor: 0)
        monkeypatch.setattr(launcher, "stream_getter", lambda: int)
    calls = []
    for op in (moe, attention):
        monkeypatch.setattr(
            op, "launch", lambda *given, launch=op.launch, **named: (calls.append(1), launch(*given, **named))
        )
    return calls


@pytest.mark.parametrize("config", [DIRECT, FANCY], ids=["direct", "tiled"])
def test_another_layer_of_the_same_form_gets_its_own_result(config, checked):
    first, second = inputs(SMALL, 3), inputs(SMALL, 3, seed=1)
    expected = call(SMALL, second, config.to_dict())
    kept = call(SMALL, first, config)
    before = kept.clone()
    assert torch.equal(call(SMALL, second, config), expected) and torch.equal(kept, before)
    assert len(checked) == 2
    weights = weakref.ref(first.w1)
    del first
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("config", [DIRECT, FANCY], ids=["direct", "tiled"])
@pytest.mark.parametrize("fits", [True, False])
def test_a_repeated_call_keeps_its_scratch_in_a_lent_block_that_is_large_enough(config, fits, checked):
    args = inputs(SMALL, 3)
    expected = call(SMALL, args, config)
    block = torch.full((most_scratch_bytes(SMALL, 3) if fits else 512,), 255, dtype=torch.uint8, device=HERE)
    with Lending(block):
        assert torch.equal(call(SMALL, args, config), expected)
    assert bool((block != 255).any()) == fits
    block.fill_(255)
    call(SMALL, args, config)
    assert (block == 255).all() and len(checked) == 1


def test_a_call_in_place_is_not_taken_for_one_that_is_not(checked):
    args = inputs(SMALL, 2)
    expected = call(SMALL, args, DIRECT)
    for in_place in (True, False, True, False):
        x = args.x.clone()
        out = x if in_place else torch.zeros_like(x)
        given = args._replace(x=x)._asdict()
        assert autotune.fused_moe(**given, block_shape=[128, 128], config=DIRECT, out=out) is out
        assert torch.equal(out, expected) and (in_place or torch.equal(x, args.x))
    assert len(checked) == 3


def test_a_call_that_copies_an_argument_is_checked_each_time(checked):
    for seed in (0, 1):
        args = inputs(SMALL, 2, seed=seed)
        strided = args._replace(topk_weights=args.topk_weights.T.contiguous().T)
        assert torch.equal(call(SMALL, strided, DIRECT), call(SMALL, args, DIRECT))
    assert len(checked) == 3


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profilers_hook_is_not_bypassed(name, checked):
    args, seen, hooks = inputs(SMALL, 2), [], getattr(knobs.runtime, name)
    expected = call(SMALL, args, DIRECT)
    hooks.add(seen.append)
    try:
        assert torch.equal(call(SMALL, args, DIRECT), expected)
    finally:
        hooks.remove(seen.append)
    call(SMALL, args, DIRECT)
    assert len(checked) == 2 and len(seen) == (0 if DEVICE.is_interpreter else 2)


def test_a_reload_reaches_repeated_calls(checked, home):
    args = inputs(SMALL, 2)
    untuned = call(SMALL, args, None)
    store(home, SMALL, {2: DIRECT})
    autotune.reload()
    tuned = call(SMALL, args, None)
    assert torch.equal(tuned, call(SMALL, args, DIRECT)) and not torch.equal(tuned, untuned)


@pytest.mark.parametrize("name", CALLS)
def test_attention_repeats_too(name, checked):
    function, first, second = getattr(autotune, name), CALLS[name](), CALLS[name]()
    second["q"].neg_()
    expected = function(**second, return_lse=True)
    function(**first, return_lse=True)
    assert all(map(torch.equal, function(**second, return_lse=True), expected)) and len(checked) == 1


@triton.jit
def add_one(x, out, extra):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + 1)


def plain(x, out):
    start(add_one, 1, warps=1, x=x, out=out, extra=0)


class Unknown(int):
    """Triton takes it, but the cache cannot know what else it holds."""


WAYS = {
    "explained": cacheable(plain),
    "not opted in": plain,
    "an unknown argument": cacheable(lambda x, out: start(add_one, 1, warps=1, x=x, out=out, extra=Unknown(2))),
    "torch after the launch": cacheable(lambda x, out: (plain(x, out), out.clamp_(min=-9))),
    "torch alone": cacheable(lambda x, out: out.copy_(x + 1)),
    "a launch of its own": cacheable(lambda x, out: (plain(x, out), add_one[(1,)](x, out, 0))),
    "a tensor from nowhere": cacheable(
        lambda x, out: start(add_one, 1, warps=1, x=x, out=out, extra=torch.empty_like(x))
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_only_a_call_that_the_recording_explains_is_replayed(way, checked):
    def operation(x):
        checked.append(1)
        WAYS[way](x, out := torch.empty_like(x))
        return (out,)

    for value in (1.0, 2.0, 3.0):
        x = torch.full((4,), value, device=HERE)
        assert torch.equal(launch_cache.run(x, (way, x), partial(operation, x))[0], x + 1)
    assert len(checked) == (1 if way == "explained" else 3)
