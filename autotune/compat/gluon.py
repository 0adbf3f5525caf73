"""Gluon, Triton's lower-level language, under one set of names for all versions. It does not run on the interpreter."""

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

__all__ = ["async_copy", "async_load", "constexpr_function", "gl", "hopper", "jit", "mbarrier"]

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
