"""A grouped GEMM in Gluon for 4-bit weights and fp8 rows, on Hopper. It stands for either of the two in `tiled.py`.

An item is up to 160 rows of one expert, by four sets of 64 weight rows. One warp group only loads (`loader.py`). Each
of two others turns two of the sets to fp8 in its registers, and multiplies them as the left operand (`products.py`).
Those two sets are gate and up, or else neighbouring outputs.
"""
