"""The config classes of the engines' MoE kernels."""

from dataclasses import make_dataclass
from typing import Any

from autotune.engines.tuned.entries import EntryConfig
from autotune.problem import Value, one_of, powers_of_two

# For each of our names, the engines' key and its values. 0 stands for a key that is left out.
_KEYS: dict[str, tuple[str, tuple[Value, ...]]] = {
    "block_n": ("BLOCK_SIZE_N", (0, *powers_of_two(16, 1024))),
    "block_k": ("BLOCK_SIZE_K", (0, *powers_of_two(16, 1024))),
    "group": ("GROUP_SIZE_M", (*range(65), 128, 256)),
    "warps": ("num_warps", (0, *powers_of_two(1, 32))),
    "stages": ("num_stages", tuple(range(11))),
}
# These are searched only if a space lists them; they are here so that what an engine serves can be timed and kept.
_RARE_KEYS: dict[str, tuple[str, tuple[Value, ...]]] = {
    "split_k": ("SPLIT_K", (0, 1)),
    "ctas": ("num_ctas", (0, 1, 2, 4)),
    "waves_per_eu": ("waves_per_eu", tuple(range(9))),
    "kpack": ("kpack", (0, 1, 2)),
    "matrix_instr_nonkdim": ("matrix_instr_nonkdim", (0, 4, 16, 32)),
    "grf_mode": ("grf_mode", ("", "128", "256", "auto", "large", "small", "default")),
}
_ALL_KEYS = {**_KEYS, **_RARE_KEYS}


def structure_for(name: str, module: str, engine: str, gemms: tuple[str, ...], tma: bool) -> Any:
    """Returns an engine's config class.

    Args:
        gemms: A prefix for the fields of each file that the engine reads.
        tma: Whether it uses TMA unless it is told not to.
    """
    fields: list[tuple[str, Any, Any]] = [("block_m", int, one_of(*powers_of_two(1, 512), default=16))]
    keys = []
    for gemm in gemms:
        for choice, (_, values) in _ALL_KEYS.items():
            fields.append((gemm + choice, Value, one_of(*values, default=values[0], searched=choice in _KEYS)))
        fields.append((f"{gemm}tma", bool, one_of(False, True, default=tma, searched=False)))
        own = {key: gemm + choice for choice, (key, _) in _ALL_KEYS.items()}
        keys.append({"BLOCK_SIZE_M": "block_m", **own, "USE_TMA": f"{gemm}tma"})
    members = {"structure": engine, "keys": keys, "needed": ("BLOCK_SIZE_M", "GROUP_SIZE_M")}
    kind = make_dataclass(name, fields, bases=(EntryConfig,), frozen=True, namespace=members)
    kind.__module__ = module
    return kind
