"""The base of the records that kernels take as one compile-time argument."""

from typing import Any


class Constants(dict[str, Any]):
    """For frozen dataclasses. While a compile hook is set, as in vLLM, Triton writes each constant as JSON.

    A named tuple could be written too, but Triton would take it apart.
    """

    def __post_init__(self) -> None:
        self.update(vars(self))
