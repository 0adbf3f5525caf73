"""Attention for Hopper, in Gluon. One program on each SM takes items from the schedule until none is left.

Its warp groups have one job each. One copies queries, keys and values to shared memory (`loader.py`). The others
multiply, and either share a tile by rows (`by_rows.py`) or, for MLA's wide values, by columns (`by_columns.py`).
Over an fp8 cache, one more widens what the tensor cores cannot take as it is (`widener.py`).
A decode step's few rows need only one group that multiplies, and that widens for itself (`by_keys.py`).
"""
