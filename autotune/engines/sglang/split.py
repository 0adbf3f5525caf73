"""How SGLang counts GPUs."""

from dataclasses import replace

from autotune.models.split import Split


def as_it_counts(split: Split) -> Split:
    """Its --tp counts all the GPUs of an MoE layer. Its --dp makes replicas, or divides only attention."""
    if split.mlp_tp is not None:  # It was read from a launch line, and its `dp` divides attention.
        return Split(split.gpus, split.ep, redundant=split.redundant)
    return replace(split, ep=split.tp) if split.dp > 1 and split.ep == split.tp * split.dp else split
