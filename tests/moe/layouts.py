"""Our int4 weights, scales and zero points, as GPTQ and AWQ store them. They take one expert's or a layer's."""

import torch

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def packed(codes, order=range(8)):
    """Eight of the last dimension in each int32."""
    eights = codes.long().unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).int()


def codes_of(w):
    return torch.stack([w % 16, w // 16], -1).flatten(-2)


def as_gptq(w, scale, zero):
    return packed(codes_of(w)).mT, scale.mT, packed(zero.mT - 1)


def as_awq(w, scale, zero):
    return packed(codes_of(w).mT, AWQ_ORDER), scale.mT, packed(zero.mT, AWQ_ORDER)
