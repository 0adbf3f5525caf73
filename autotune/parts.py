"""The parts into which a profile divides a step."""

PROJECTIONS = "projections"
QUANTISATION = "quantisation"
NORMS = "norms, RoPE and cache"
ATTENTION = "attention"
RECURRENT = "recurrent layers"
ROUTER = "router"
EXPERTS = "experts"
COLLECTIVES = "collectives"
OTHER = "other"
# These two lie outside the layers.
HEAD = "output head"
AROUND = "sampling and set-up"

PARTS = (PROJECTIONS, QUANTISATION, NORMS, ATTENTION, RECURRENT, ROUTER, EXPERTS, COLLECTIVES, OTHER, HEAD, AROUND)
