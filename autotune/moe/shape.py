"""The sizes and number formats of an MoE layer. Problems, and the layers of a plan, are both made of these."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class MoEShape:
    """Nothing is checked here: a whole layer may be larger than one GPU's problem is allowed to be."""

    experts: int = 512
    hidden: int = 2048
    intermediate: int = 512
    topk: int = 10
    dtype: str = "bf16"  # of the weights
    block_shape: tuple[int, int] | None = None  # the weights under one scale: outputs, inputs
    scales: str | None = None  # fp8 without blocks: "channel" or "tensor"
    static_scales: bool = False  # activations come with their scales
    global_experts: int | None = None  # over all GPUs, when this one holds only some
    ungated: bool = False  # w1 has one set of rows, and the activation is relu2
    activation: str | None = field(default=None, kw_only=True)  # None for silu, and for relu2 when ungated
    swiglu_limit: float | None = field(default=None, kw_only=True)  # these two as `Activation` has them
    activation_constants: tuple[float, ...] | None = field(default=None, kw_only=True)
    bias: bool = field(default=False, kw_only=True)  # both GEMMs have one
    input_dtype: str | None = field(default=None, kw_only=True)  # "fp16" beside quantised weights; None for bf16
    group_size: int | None = field(default=None, kw_only=True)  # integer weights under one scale
    zero_points: bool = field(default=False, kw_only=True)  # each such group has one
    activation_dtype: str | None = field(default=None, kw_only=True)  # "fp8" lets 4-bit weights multiply such rows

    @property
    def routed_experts(self) -> int:
        return self.global_experts or self.experts

    @property
    def parts(self) -> int:
        """The sets of rows that w1 has: gate and up, or only one."""
        return 1 if self.ungated else 2

    @property
    def expert_elements(self) -> int:
        return (self.parts + 1) * self.intermediate * self.hidden

    @property
    def down_block_shape(self) -> tuple[int, int] | None:
        return self.block_shape

    def rows_per_expert(self, tokens: int) -> float:
        return tokens * self.topk / self.routed_experts


@dataclass(frozen=True)
class MoELayer(MoEShape):
    """One kind of MoE layer in a model: either whole, or one GPU's share of it."""

    # The shared experts that an engine fuses into the layer. In a whole layer, None leaves that to the engine's rule.
    # In a share, they are counted in `experts` and `topk`.
    shared_experts: int | None = None
