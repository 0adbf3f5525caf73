"""Facts of the repacked 4-bit layout, which the formats write and the kernels read."""

import math

import triton

STEP = 128  # the columns of one MMA


@triton.constexpr_function
def word_span(bits: int, group: int) -> int:
    """Returns the columns under one uint32 of a table.

    Entries of long groups are repeated, so that no word outlasts a step.
    Else an entry's place in its word would change from step to step, and for that the compiler sends the unpacked
    weights through shared memory.
    """
    return math.gcd(group * 32 // bits, STEP)
