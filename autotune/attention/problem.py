"""The shapes of the attention operations, and the configs that they run with untuned."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeVar

from autotune.attention.config import RaggedConfig, SplitConfig
from autotune.compat.constants import Constants
from autotune.device import Device
from autotune.errors import InputError, printable
from autotune.problem import Config, Problem, ceil_power_of_two

MOST_QUERIES = 8
WIDEST = 1024
LONGEST = 1 << 29  # keys of one request
_LARGEST = {"heads": 4096, "kv_heads": 4096, "queries": MOST_QUERIES, "page_size": LONGEST, "window": LONGEST - 1}
_Tiles = TypeVar("_Tiles", SplitConfig, RaggedConfig)


class Piece(NamedTuple):
    """Columns `first` to `first + width` of a head, held in a tile of `block` columns."""

    first: int
    width: int
    block: int


def pieces(width: int, first: int = 0) -> tuple[Piece, ...]:
    """Tiles are powers of two. A head of 72 is cheaper as 64 + 16 than as 128, and one of 192 is 128 + 64."""
    whole = ceil_power_of_two(width, 16)
    rest = ceil_power_of_two(width - whole // 2, 16)
    if rest >= whole // 2:
        return (Piece(first, width, whole),) if width else ()
    return Piece(first, whole // 2, whole // 2), Piece(first + whole // 2, width - whole // 2, rest)


@dataclass(frozen=True)
class Heads(Constants):
    """What the kernels are compiled for, whichever the operation."""

    kv_heads: int
    group: int  # query heads for each KV head
    key_dim: int
    value_dim: int
    key_pieces: tuple[Piece, ...]
    value_pieces: tuple[Piece, ...]
    values_in_keys: bool  # MLA: the values are the keys' first columns, and are loaded once
    page_size: int  # 0 when keys are packed
    window: int  # 0 for none
    causal: bool
    queries: int  # of a request, in decode

    @property
    def loaded_width(self) -> int:
        """Of one key and its value, in shared memory."""
        return sum(piece.block for piece in self.key_pieces + (() if self.values_in_keys else self.value_pieces))


def _grouped_heads(problem: DecodeProblem | VarlenProblem, causal: bool, queries: int) -> Heads:
    value_dim = problem.value_dim or problem.head_dim
    return Heads(
        kv_heads=problem.kv_heads,
        group=problem.heads // problem.kv_heads,
        key_dim=problem.head_dim,
        value_dim=value_dim,
        key_pieces=pieces(problem.head_dim),
        value_pieces=pieces(value_dim),
        values_in_keys=False,
        page_size=problem.page_size or 0,
        window=problem.window or 0,
        causal=causal,
        queries=queries,
    )


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """Subclasses have the fields `heads`, `dtype` (of the queries) and `kv_dtype` (None for the same)."""

    def geometry(self) -> Heads:
        raise NotImplementedError

    @property
    def cache_bytes(self) -> int:
        return 1 if vars(self)["kv_dtype"] else 2

    def _settle(self, **implied: object) -> None:
        """Checks what all three share. A field that says what is implied anyway becomes None, so has one file name."""
        given = vars(self)
        for name in given:
            if name not in ("dtype", "kv_dtype", "causal", "rope"):
                self.require_positive(name, most=_LARGEST.get(name, WIDEST))
        self.require_one_of("dtype", ("bf16", "fp16"))
        if given["kv_dtype"] is not None:
            self.require_one_of("kv_dtype", (given["dtype"], "fp8"))
        for name, value in {"kv_dtype": given["dtype"], **implied}.items():
            if given[name] == value:
                object.__setattr__(self, name, None)
        if given["heads"] % given.get("kv_heads", 1):
            raise InputError(f"--heads {given['heads']} must be a multiple of --kv-heads {given['kv_heads']}.")

    def shared_bytes(self, config: SplitConfig | RaggedConfig, device: Device) -> int:
        """About what the pipeline and the queries hold. The compiler has the last word."""
        heads = self.geometry()
        is_wide = device.arch.has_wide_mma and (config.block_m >= 64 or getattr(config, "swap", False))
        buffers = config.stages if is_wide and self.cache_bytes == 2 else max(1, config.stages - 1)
        tile = config.block_n * heads.loaded_width
        widened = 2 * tile if self.cache_bytes == 1 else 0
        return buffers * tile * self.cache_bytes + widened + 2 * config.block_m * sum(p.block for p in heads.key_pieces)

    def _shrunk(self, config: _Tiles, device: Device, room: float) -> _Tiles:
        """Until it takes no more than this share of the shared memory."""
        for name, least in (
            ("stages", 3),
            ("block_n", 64),
            ("stages", 2),
            ("block_n", 16),
            ("block_m", 16),
            ("stages", 1),
        ):
            while self.shared_bytes(config, device) > room * device.arch.shared_bytes and getattr(config, name) > least:
                value = getattr(config, name)
                config = replace(config, **{name: value - 1 if name == "stages" else value // 2})
        return config


@dataclass(frozen=True)
class SplitProblem(AttentionProblem):
    structures: ClassVar[tuple[type[Config], ...]] = (SplitConfig,)
    buckets: ClassVar[tuple[int, ...]] = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    bucket_unit: ClassVar[str] = "requests"

    def obstacle(self, config: Config, device: Device) -> str | None:
        assert isinstance(config, SplitConfig)
        if config.overlap and not device.arch.has_dependent_launch:
            return f"overlap needs dependent launch, which {device.name} lacks"
        if config.in_page and (page_size := self.geometry().page_size) % config.block_n:
            return f"in_page needs a block_n that divides the page size, {page_size}"
        if config.prefetch and not (config.in_page and device.arch.has_tma):
            return "prefetch needs in_page, and a GPU with TMA"
        if config.swap and config.stages == 1:  # Triton 3.6 compiles it to wrong addresses in shared memory
            return "swap needs at least 2 stages"
        return None

    def default_config(self, size: int, device: Device) -> Config:
        heads, arch = self.geometry(), device.arch
        is_hopper = arch.has_warpgroup_mma
        config = SplitConfig(
            block_m=ceil_power_of_two(
                heads.group * heads.queries, 16, max(16, min(64, 16384 // heads.value_pieces[0].block))
            ),
            block_n=64,
            stages=3,
            # With tensor memory, Triton 3.6 gives swapped tiles about twice the shared memory, and MLA's would not fit.
            swap=is_hopper and heads.value_dim >= 64,
            overlap=arch.has_dependent_launch,
        )
        config = self._shrunk(config, device, 0.9 if is_hopper else 0.75)
        in_page = heads.page_size % config.block_n == 0
        return replace(
            config,
            swap=config.swap and config.stages > 1,
            programs=2 if 2 * self.shared_bytes(config, device) <= arch.shared_bytes else 1,  # one wave
            in_page=in_page,
            prefetch=in_page and is_hopper and heads.values_in_keys and config.stages <= 2,
        )


@dataclass(frozen=True)
class DecodeProblem(SplitProblem):
    """One GPU's share of a decode attention layer over a paged cache."""

    op: ClassVar[str] = "decode"

    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None  # where it differs from head_dim
    page_size: int = 16
    window: int | None = None
    queries: int | None = None  # of a request, where there are several
    dtype: str = "bf16"
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        self._settle(value_dim=self.head_dim, queries=1)

    def geometry(self) -> Heads:
        return _grouped_heads(self, causal=True, queries=self.queries or 1)


@dataclass(frozen=True)
class MLAProblem(SplitProblem):
    """Decode with multi-head latent attention: all heads share one key, whose latent part is also the value."""

    op: ClassVar[str] = "mla"

    heads: int = 16
    latent: int = 512
    rope: int = 64
    page_size: int = 64
    queries: int | None = None
    dtype: str = "bf16"
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        if type(self.rope) is not int or not 0 <= self.rope <= WIDEST:
            raise InputError(f"--rope {printable(self.rope)} is not a size. Use a whole number from 0 to {WIDEST}.")
        self._settle(queries=1)

    def geometry(self) -> Heads:
        latent = pieces(self.latent)
        return Heads(
            kv_heads=1,
            group=self.heads,
            key_dim=self.latent + self.rope,
            value_dim=self.latent,
            key_pieces=latent + pieces(self.rope, self.latent),
            value_pieces=latent,
            values_in_keys=True,
            page_size=self.page_size,
            window=0,
            causal=True,
            queries=self.queries or 1,
        )


@dataclass(frozen=True)
class VarlenProblem(AttentionProblem):
    """Attention over a ragged batch. Its buckets are of the longest sequence's queries."""

    op: ClassVar[str] = "varlen"
    structures: ClassVar[tuple[type[Config], ...]] = (RaggedConfig,)
    buckets: ClassVar[tuple[int, ...]] = (64, 256, 1024, 4096, 16384)

    heads: int = 16
    kv_heads: int = 16
    head_dim: int = 128
    value_dim: int | None = None
    causal: bool = False
    window: int | None = None
    page_size: int | None = None  # None when keys and values are packed
    dtype: str = "bf16"
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        self.require_switches("causal")
        self._settle(value_dim=self.head_dim)

    def geometry(self) -> Heads:
        return _grouped_heads(self, causal=self.causal, queries=0)

    def default_config(self, size: int, device: Device) -> Config:
        heads = self.geometry()
        width = sum(piece.block for piece in heads.value_pieces)
        block_m = ceil_power_of_two(size * heads.group // 4, 64, 128) if width <= 256 else 32
        config = RaggedConfig(block_m, block_n=64, warps=8 if block_m * width > 8192 else 4, stages=3, head_group=4)
        return self._shrunk(config, device, 0.75)
