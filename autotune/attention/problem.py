"""The shapes of the attention operations, and the configs that they run with untuned."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeVar

from autotune.attention.config import HopperConfig, RaggedConfig, SplitConfig
from autotune.compat.constants import Constants
from autotune.device import ARCHITECTURES, Device
from autotune.errors import InputError, printable
from autotune.machine import hopper_obstacle
from autotune.problem import Config, Problem, ceil_power_of_two

MOST_QUERIES = 8
WIDEST = 1024
LONGEST = 1 << 29  # keys of one request
LONG_HISTORY = 4  # keys for each query, from which a batch counts as cached
SCALED_COLUMNS = 128  # of a packed cache's latent, under one scale
_SHORT_WINDOW = 1024
_LARGEST = {
    **dict.fromkeys(("heads", "kv_heads"), 4096),
    **dict.fromkeys(("page_size", "topk"), LONGEST),
    "queries": MOST_QUERIES,
    "window": LONGEST - 1,
}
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
    sparse: bool = False  # the table names keys, not pages
    is_packed: bool = False  # a key is fp8 with its own scales, and then its rotary part in bf16

    @property
    def loaded_width(self) -> int:
        """Of one key and its value, in shared memory."""
        return sum(piece.block for piece in self.key_pieces + (() if self.values_in_keys else self.value_pieces))


def _cut(piece: Piece, widest: int) -> tuple[Piece, ...]:
    block = min(piece.block, widest)
    return tuple(Piece(piece.first + at, min(block, piece.width - at), block) for at in range(0, piece.width, block))


def _in_one(width: int) -> tuple[Piece, ...]:
    return (Piece(0, width, ceil_power_of_two(width, 32)),) if width <= 128 else pieces(width)


def _latent_heads(problem: MLAProblem | SparseMLAProblem, latent: tuple[Piece, ...], queries: int) -> Heads:
    return Heads(
        kv_heads=1,
        group=problem.heads,
        key_dim=problem.latent + problem.rope,
        value_dim=problem.latent,
        key_pieces=latent + pieces(problem.rope, problem.latent),
        value_pieces=latent,
        values_in_keys=True,
        page_size=problem.page_size,
        window=0,
        causal=True,
        queries=queries,
    )


def _require_rope(rope: object) -> None:
    if type(rope) is not int or not 0 <= rope <= WIDEST:
        raise InputError(f"--rope {printable(rope)} is not a size. Use a whole number from 0 to {WIDEST}.")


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
    """Subclasses have the fields `heads`, `dtype` (of the queries) and `kv_dtype` (None for the same 16 bits)."""

    def geometry(self) -> Heads:
        raise NotImplementedError

    @property
    def cache_bytes(self) -> int:
        return 1 if vars(self)["kv_dtype"] else 2

    @property
    def query_bytes(self) -> int:
        return 1 if vars(self)["dtype"] == "fp8" else 2

    def _settle(self, **implied: object) -> None:
        """Checks what all share. A field that says what is implied anyway becomes None, so has one file name."""
        given = vars(self)
        for name in given:
            if name not in ("dtype", "kv_dtype", "causal", "rope"):
                self.require_positive(name, most=_LARGEST.get(name, WIDEST))
        self.require_one_of("dtype", ("bf16", "fp16", "fp8"))
        if given["dtype"] != "fp8":
            implied["kv_dtype"] = given["dtype"]
            if given["kv_dtype"] is not None:
                self.require_one_of("kv_dtype", (given["dtype"], "fp8"))
        elif given["kv_dtype"] != "fp8":
            raise InputError("--dtype fp8 is for queries over an fp8 cache. Add --kv-dtype fp8.")
        for name, value in implied.items():
            if given[name] == value:
                object.__setattr__(self, name, None)
        if given["heads"] % given.get("kv_heads", 1):
            raise InputError(f"--heads {given['heads']} must be a multiple of --kv-heads {given['kv_heads']}.")

    def hopper_geometry(self) -> Heads:
        """There, each of two warp groups takes half of a latent's pieces.

        Beside a widener, a kernel starts with too few registers for a product that is wider than 128.
        And an fp8 head of up to 128 is one piece, since a narrow piece takes the loader as long as a wide one.
        """
        heads = self.geometry()
        if heads.is_packed:
            return heads
        if self.cache_bytes == 1 and not heads.values_in_keys:
            heads = replace(heads, key_pieces=_in_one(heads.key_dim), value_pieces=_in_one(heads.value_dim))
        widest = min(128 if self.cache_bytes == 1 else WIDEST, heads.value_dim // 2 if heads.values_in_keys else WIDEST)
        values = tuple(part for piece in heads.value_pieces for part in _cut(piece, widest))
        keys = values + heads.key_pieces[len(heads.value_pieces) :] if heads.values_in_keys else heads.key_pieces
        return replace(heads, key_pieces=keys, value_pieces=values)

    def _swapped_obstacle(self, config: HopperConfig) -> str | None:
        heads = self.hopper_geometry()
        if not heads.queries or heads.is_packed or config.block_n < 64 or config.rescale_late:
            return (
                "a block_m under 64 is for decoding, and needs a block_n from 64, no rescale_late, and no packed cache"
            )
        if any(piece.block * self.cache_bytes < 128 for piece in heads.value_pieces) or heads.value_dim > 512:
            return "a block_m under 64 needs values up to 512 wide, in pieces of 128 bytes"
        return None

    def _hopper_obstacle(self, config: HopperConfig, device: Device) -> str | None:
        heads = self.hopper_geometry()
        if lacking := hopper_obstacle(device):
            return lacking
        if heads.key_dim % 8 or heads.value_dim % 8:
            return "the structure hopper needs widths that are multiples of 8"
        if self.cache_bytes == 1 and any(p.width % 16 or p.block < 32 for p in heads.key_pieces + heads.value_pieces):
            return "over an fp8 cache, the structure hopper needs widths in 16s, and above 128 in 32s"
        if config.is_swapped:
            return self._swapped_obstacle(config)
        if not heads.values_in_keys:
            is_held = config.block_m > 64 and heads.value_dim <= 256
            return None if is_held else "the structure hopper needs a block_m of 128 or 192, and values up to 256 wide"
        if (
            config.block_m != 64
            or config.rescale_late
            or heads.value_dim not in ((256, 512) if heads.is_packed else (128, 256, 512))
        ):
            return "for MLA, the structure hopper needs a block_m of 64, no rescale_late, and a latent of 256 or 512"
        return None

    def _allows_twins(self, block_m: int) -> bool:
        heads = self.geometry()
        is_narrow = self.cache_bytes == 1 and {heads.key_dim, heads.value_dim} <= {32, 64}
        return is_narrow and heads.kv_heads % 2 == 0 and 2 * heads.group * heads.queries <= block_m

    def obstacle(self, config: Config, device: Device) -> str | None:
        if isinstance(config, HopperConfig):
            return self._hopper_obstacle(config, device)
        assert isinstance(config, SplitConfig | RaggedConfig)
        if config.overlap and not device.arch.has_dependent_launch:
            return f"overlap needs dependent launch, which {device.name} lacks"
        if config.in_page:
            heads = self.geometry()
            if heads.sparse or not heads.page_size:
                return "in_page needs keys that follow each other in pages"
            if heads.page_size % config.block_n:
                return f"in_page needs a block_n that divides the page size, {heads.page_size}"
        if isinstance(config, RaggedConfig):
            return None
        if config.prefetch and not (config.in_page and device.arch.has_tma):
            return "prefetch needs in_page, and a GPU with TMA"
        if config.twins and not self._allows_twins(config.block_m):
            return (
                "twins needs an fp8 cache, an even number of KV heads of width 32 or 64, and both heads' rows in a tile"
            )
        if config.swap and config.stages == 1:  # Triton 3.6 compiles it to wrong addresses in shared memory
            return "swap needs at least 2 stages"
        return None

    def portable_config(self, size: int, device: Device) -> Config:
        """Returns the default of the kernel that takes any tensors."""
        raise NotImplementedError

    def default_config(self, size: int, device: Device) -> Config:
        config = self._hopper_default(size, device)
        return config if config and not self.obstacle(config, device) else self.portable_config(size, device)

    def _hopper_default(self, size: int, device: Device) -> HopperConfig | None:
        """Returns None where the portable kernel is as fast."""
        return None

    def _key_tiles(self) -> tuple[int, ...]:
        """Returns the sizes that the registers allow where warp groups share a tile by rows, the best first."""
        return (128, 64) if self.geometry().value_dim <= (192 if self.cache_bytes == 2 else 128) else (64,)

    def _deepest(self, configs: Iterable[HopperConfig], device: Device) -> HopperConfig | None:
        """Returns the first of these that fits, with as many stages as do."""
        deep = (replace(config, stages=stages) for config in configs for stages in (4, 3, 2))
        return next((each for each in deep if self.shared_bytes(each, device) <= device.arch.shared_bytes), None)

    def _hopper_bytes(self, config: HopperConfig, wide_stages: int) -> int:
        heads = self.hopper_geometry()
        keys, values = (sum(piece.block for piece in each) for each in (heads.key_pieces, heads.value_pieces))
        loaded = config.stages * heads.loaded_width * (2 if heads.is_packed else self.cache_bytes)
        widened = 2 * wide_stages * (values if self.query_bytes == 1 else heads.loaded_width)
        rows = self.query_bytes * keys + 2 * config.block_n * (heads.values_in_keys or config.is_swapped)
        return config.block_n * (loaded + widened) + config.block_m * rows + 1024

    def wide_stages(self, config: HopperConfig) -> int:
        """Returns how many widened tiles of an fp8 cache the Hopper kernel holds: two where they fit."""
        if self.cache_bytes == 2 or self.geometry().is_packed or config.is_swapped:
            return 0
        return 2 if self._hopper_bytes(config, 2) <= ARCHITECTURES["sm_90"].shared_bytes else 1

    def shared_bytes(self, config: SplitConfig | RaggedConfig | HopperConfig, device: Device) -> int:
        """Estimates what the pipeline and the queries hold. The compiler has the last word."""
        heads = self.geometry()
        if isinstance(config, HopperConfig):
            return self._hopper_bytes(config, self.wide_stages(config))
        is_wide = device.arch.has_wide_mma and (config.block_m >= 64 or getattr(config, "swap", False))
        buffers = config.stages if is_wide and self.cache_bytes == 2 else max(1, config.stages - 1)
        tile = config.block_n * heads.loaded_width * (1 + getattr(config, "twins", False))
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
    structures: ClassVar[tuple[type[Config], ...]] = (SplitConfig, HopperConfig)
    buckets: ClassVar[tuple[int, ...]] = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    bucket_unit: ClassVar[str] = "requests"

    def _swapped_default(self, device: Device) -> HopperConfig | None:
        """Two programs share an SM where both fit. MLA's large tiles do better in one deep pipeline."""
        heads = self.geometry()
        rows = ceil_power_of_two(heads.group * heads.queries, 16)
        if rows > 32 or (self.cache_bytes == 1 and rows * heads.value_dim > 8192):  # as the registers allow
            return None
        if heads.values_in_keys:
            return self._deepest([HopperConfig(rows, 64, least_tiles=1 if heads.sparse else 2)], device)
        return HopperConfig(rows, 64, head_group=ceil_power_of_two(heads.kv_heads, 1, 64), programs=2, least_tiles=2)

    def _narrow_fp8_default(self, block_m: int) -> SplitConfig:
        """Widening lengthens each warp's chain of steps, which many small programs hide best."""
        heads = self.geometry()
        if twins := self._allows_twins(64):
            block_m = ceil_power_of_two(2 * heads.group * heads.queries, 16)
        warps = 4 if block_m == 64 else 1 if heads.loaded_width * (1 + twins) <= 128 else 2
        block_n = min(64, 32 * warps)
        in_page = heads.page_size % block_n == 0
        return SplitConfig(block_m, block_n, warps, 3, overlap=True, programs=8 // warps, in_page=in_page, twins=twins)

    def portable_config(self, size: int, device: Device) -> Config:
        heads, arch = self.geometry(), device.arch
        is_hopper = arch.has_warpgroup_mma
        # A tile's sums stay in registers, and its queries in shared memory.
        is_roomy = arch.shared_bytes >= 160 << 10
        most_rows = max(16, min(64, (32768 if is_roomy else 16384) // heads.value_pieces[0].block))
        block_m = ceil_power_of_two(heads.group * heads.queries, 16, most_rows)
        if is_hopper and self.cache_bytes == 1 and heads.loaded_width <= 256 and block_m <= 32 and not heads.sparse:
            return self._narrow_fp8_default(block_m)
        is_plain = is_hopper and self.cache_bytes == 2 and not heads.values_in_keys
        config = SplitConfig(
            block_m=block_m,
            block_n=128 if is_plain and heads.loaded_width <= 128 and block_m >= 32 else 64,
            # Unpacking takes many registers, and more when swapped.
            warps=8 if heads.is_packed or block_m * heads.value_dim > 16384 else 4,
            stages=3,
            # With tensor memory, Triton 3.6 gives swapped tiles about twice the shared memory, and MLA's would not fit.
            swap=is_hopper and heads.value_dim >= 64 and block_m < 64 and not heads.is_packed,
            overlap=arch.has_dependent_launch,
        )
        if is_plain and 2 * self.shared_bytes(replace(config, stages=2), device) <= arch.shared_bytes:
            config = self._shrunk(config, device, 0.5)  # A second program on an SM is worth more than a third stage.
        config = self._shrunk(config, device, 0.9 if is_hopper else 0.75)
        in_page = heads.page_size % config.block_n == 0 and not heads.sparse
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

    def _hopper_default(self, size: int, device: Device) -> HopperConfig | None:
        """It takes one launch more than `split`, which counts in a small batch."""
        if self.cache_bytes == 2 or self.geometry().loaded_width <= 128 or size * self.kv_heads <= 8:
            return None
        heads = self.geometry()
        if self.query_bytes == 1 and 32 < heads.group * heads.queries <= 64 and heads.loaded_width <= 256:
            return None  # Half of its smallest tile that is not swapped would be empty.
        wide = (HopperConfig(128, keys, rescale_late=True, head_group=8, least_tiles=2) for keys in self._key_tiles())
        return self._swapped_default(device) or self._deepest(wide, device)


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
        _require_rope(self.rope)
        self._settle(queries=1)

    def geometry(self) -> Heads:
        return _latent_heads(self, pieces(self.latent), self.queries or 1)

    def _hopper_default(self, size: int, device: Device) -> HopperConfig | None:
        if self.cache_bytes == 1:
            keys = 64 if self.query_bytes == 1 else 32  # Wider queries leave room for fewer.
            return self._swapped_default(device) or HopperConfig(64, keys, 128 // keys, least_tiles=2)
        has_many_rows = self.heads * (self.queries or 1) > 32
        return self._deepest([HopperConfig(64, 64, least_tiles=2)], device) if has_many_rows else None


@dataclass(frozen=True)
class SparseMLAProblem(SplitProblem):
    """MLA in which each token sees only the keys that an indexer chose for it. An fp8 cache is vLLM's packed one."""

    op: ClassVar[str] = "sparse-mla"
    buckets: ClassVar[tuple[int, ...]] = (1, 4, 16, 32, 64, 128, 512, 2048)
    bucket_unit: ClassVar[str] = "tokens"

    heads: int = 16
    latent: int = 512
    rope: int = 64
    topk: int = 2048
    page_size: int = 64
    dtype: str = "bf16"
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        _require_rope(self.rope)
        self._settle()
        if self.kv_dtype and (self.dtype != "bf16" or self.latent % SCALED_COLUMNS or self.rope % 2):
            raise InputError(
                f"A packed fp8 cache needs bf16 queries, a latent that is a multiple of {SCALED_COLUMNS}, and an even "
                "rope. Change those, or drop --kv-dtype."
            )

    @property
    def key_bytes(self) -> int:
        if not self.kv_dtype:
            return 2 * (self.latent + self.rope)
        return self.latent + 4 * (self.latent // SCALED_COLUMNS) + 2 * self.rope

    def geometry(self) -> Heads:
        latent = _cut(Piece(0, self.latent, self.latent), SCALED_COLUMNS) if self.kv_dtype else pieces(self.latent)
        return replace(_latent_heads(self, latent, 1), sparse=True, is_packed=bool(self.kv_dtype))

    def _hopper_default(self, size: int, device: Device) -> HopperConfig | None:
        if self.heads <= 32 and size < 16:
            return None
        swapped = None if self.kv_dtype else self._swapped_default(device)
        return swapped or self._deepest([HopperConfig(64, 64, least_tiles=1)], device)


@dataclass(frozen=True)
class VarlenProblem(AttentionProblem):
    """Attention over a ragged batch. Its buckets are of the longest sequence's queries."""

    op: ClassVar[str] = "varlen"
    structures: ClassVar[tuple[type[Config], ...]] = (RaggedConfig, HopperConfig)
    kernel_version: ClassVar[int] = 2
    buckets: ClassVar[tuple[int, ...]] = (64, 256, 1024, 4096, 16384)
    told_kinds: ClassVar[tuple[str, ...]] = ("cached", "mixed")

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

    @staticmethod
    def kind_of(sequences: int, tokens: int, longest_q: int, longest_k: int) -> str | None:
        """Tells a prefill among decode steps, or few queries on a long history, as far as the host can tell."""
        if sequences > 1 and tokens - longest_q <= MOST_QUERIES * (sequences - 1):
            return "mixed"
        return "cached" if longest_k >= LONG_HISTORY * longest_q and tokens <= 2 * longest_q else None

    def geometry(self) -> Heads:
        return _grouped_heads(self, causal=self.causal, queries=0)

    def _hopper_default(self, size: int, device: Device) -> HopperConfig | None:
        width = self.geometry().loaded_width
        late = not 128 < width <= 256  # as measured with heads of 64, 80, 128 and 256
        usual = HopperConfig(128, rescale_late=late, head_group=4, least_tiles=2)
        if self.window and self.window <= _SHORT_WINDOW:  # Small tiles waste less at its edges.
            return self._deepest([replace(usual, block_n=64, programs=int(4 * self.window > _SHORT_WINDOW))], device)
        if self.cache_bytes == 2 and width == 256:  # A third stage only delays an item's start.
            return replace(usual, block_n=128)
        return self._deepest((replace(usual, block_n=keys) for keys in self._key_tiles()), device)

    def portable_config(self, size: int, device: Device) -> Config:
        heads = self.geometry()
        width = sum(piece.block for piece in heads.value_pieces)
        block_m = ceil_power_of_two(size * heads.group // 4, 64, 128) if width <= 256 else 32
        config = RaggedConfig(block_m, block_n=64, warps=8 if block_m * width > 8192 else 4, stages=3, head_group=4)
        config = self._shrunk(config, device, 0.9 if device.arch.has_warpgroup_mma else 0.75)
        return replace(
            config,
            programs=2 if 2 * self.shared_bytes(config, device) <= device.arch.shared_bytes else 1,  # one wave
            in_page=heads.page_size > 0 and heads.page_size % config.block_n == 0,
            overlap=device.arch.has_dependent_launch,
        )
