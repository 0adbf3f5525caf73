"""Lets the ranks that build one layer decide alike whether to replace its back end.

They vote through their group's store and not through a collective, since a rank whose plugin is off would never join
one. A rank that does not vote counts as a no.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError
from vllm.distributed import parallel_state

PATIENCE = timedelta(minutes=3)  # Another rank may still be compiling our kernels.
_silent_groups: set[Any] = set()  # In these a rank once failed to vote, and is not waited for again.


def _group() -> Any:
    """Returns the ranks of this pipeline stage. Only a model with experts has a group that spans its replicas."""
    try:
        return parallel_state.get_ep_group()
    except AssertionError:
        return parallel_state.get_tp_group()


def all_agree(layer_name: str, is_wanted: bool) -> bool:
    """Returns whether every rank wants ours in this layer. All ranks get the same answer, even one that comes late."""
    group = _group()
    if group.world_size == 1:
        return is_wanted
    store = group.cpu_group.get_group_store()
    verdict = f"autotune/{layer_name}"  # The first rank that writes this key decides.
    if is_wanted and group not in _silent_groups:
        if store.add(f"{verdict}/votes", 1) == group.world_size:
            store.compare_set(verdict, "", "yes")
        with suppress(DistStoreError):
            store.wait([verdict], PATIENCE)
        if not store.check([verdict]):
            _silent_groups.add(group)
    return bool(store.compare_set(verdict, "", "no") == b"yes")
