"""Turns a small random checkpoint into a quantised one, and gives the model that its weights stand for."""

import torch

from tests.moe.layouts import as_awq, as_gptq, codes_of

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _random(rows, columns, group):
    """Packed codes, a factor of 1 or 2 for each group, and what spreads that over its columns."""
    w = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8)
    return w, torch.randint(1, 3, (*rows, columns // group)), lambda values: values.repeat_interleave(group, -1)


def gpt_oss(name, shape):
    w, factor, spread = _random((shape[0], shape[2]), shape[1], 32)
    stored = {f"{name}_blocks": w.unflatten(2, (-1, 16)), f"{name}_scales": (120 + factor).byte()}
    return stored, (E2M1[codes_of(w).long()] * spread(factor / 64)).mT


def modelopt(name, shape):
    w, factor, spread = _random(shape[:1], shape[1], 16)
    overall = torch.empty(()).uniform_(0.001, 0.002)  # gate's is not up's
    stored = {name: w, f"{name}_scale": (12.0 * factor).to(torch.float8_e4m3fn), f"{name}_scale_2": overall}
    stored[name.replace("weight", "input_scale")] = torch.ones(())
    return stored, E2M1[codes_of(w).long()] * spread(12 * factor * overall)


def compressed_nvfp4(name, shape):
    stored, plain = modelopt(name, shape)
    w, scale, overall, one = stored.values()
    stored = {f"{name}_packed": w, f"{name}_scale": scale, f"{name}_global_scale": 1 / overall}
    return {**stored, name.replace("weight", "input_global_scale"): one}, plain


def mxfp4(name, shape):
    w, factor, spread = _random(shape[:1], shape[1], 32)
    return {name: w, f"{name}_scale": (120 + factor).byte()}, E2M1[codes_of(w).long()] * spread(factor / 64)


def compressed_mxfp4(name, shape):
    stored, plain = mxfp4(name, shape)
    return {f"{name}_packed": stored.pop(name), **stored}, plain


def compressed_int4(name, shape):
    w, factor, spread = _random(shape[:1], shape[1], 32)
    stored = {f"{name}_packed": w.view(torch.int32), f"{name}_scale": (factor / 64).half()}
    return {**stored, f"{name}_shape": torch.tensor(shape)}, (codes_of(w).float() - 8) * spread(factor / 64)


def unquantised(name, shape):
    w = (0.1 * torch.randn(shape)).half()
    return {name: w}, w.float()


def _fp8(shape, scales):
    return (30 * torch.randn(shape)).to(torch.float8_e4m3fn), torch.empty(scales).uniform_(0.001, 0.004)


def block_fp8(name, shape):
    w, scale = _fp8(shape, [size // 128 for size in shape])
    return {name: w, f"{name}_scale_inv": scale}, w.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)


def channel_fp8(name, shape):
    w, scale = _fp8(shape, (shape[0], 1))
    return {name: w, f"{name}_scale": scale}, w.float() * scale


def static_fp8(name, shape):
    w, scale = _fp8(shape, ())[0], torch.tensor(0.002)  # With unlike scales, vLLM would round gate or up again.
    return {
        name: w,
        f"{name}_scale": scale,
        name.replace("weight", "input_scale"): torch.tensor(0.1),
    }, w.float() * scale


def _int4(convert, has_zeros, name, shape):
    w, factor, spread = _random(shape[:1], shape[1], 32)
    zero = torch.randint(6, 10, factor.shape, dtype=torch.uint8) if has_zeros else torch.full_like(factor, 8).byte()
    parts = zip(("qweight", "scales", "qzeros"), convert(w, (factor / 64).half(), zero), strict=True)
    stored = {name.removesuffix("weight") + part: values for part, values in parts}
    return stored, (codes_of(w).float() - spread(zero)) * spread(factor / 64)


def awq(name, shape):
    return _int4(as_awq, True, name, shape)


def gptq(name, shape, has_zeros=False):
    return _int4(as_gptq, has_zeros, name, shape)


def quantise_experts(model, folder, quantiser, describe, also=()):
    """`describe` makes the config's description from the names of the modules that stay as they are.

    Modules whose names contain a word of `also` are quantised too.
    """
    from safetensors.torch import load_file, save_file  # It comes with transformers, which made the model.

    weights = load_file(path := folder / "model.safetensors")
    stored, plain = {}, {}
    chosen = [name for name in weights if any(word in name for word in (".experts.", *also))]
    for name in [name for name in chosen if not name.endswith("bias")]:
        parts, plain[name] = quantiser(name, weights.pop(name).shape)
        stored |= parts
    save_file({name: values.contiguous() for name, values in {**weights, **plain}.items()}, path)
    exact = type(model).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    save_file({name: values.contiguous() for name, values in {**weights, **stored}.items()}, folder / "quantised")
    (folder / "quantised").replace(path)
    others = [name.removesuffix(".weight") for name in weights if name not in chosen]
    model.config.quantization_config = describe(others)
    model.config.save_pretrained(folder)
    return exact
