"""Sets up what a layer of SGLang's expects around it, outside a server."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from sglang.srt.runtime_context import get_context, get_parallel

from autotune import device as devices
from autotune.engines import baseline
from autotune.engines.baseline import Candidates

LARGEST_GRAPHED = 512
_ALONE = {"tp_rank": 0, "moe_tp_rank": 0, "moe_ep_rank": 0, "tp_group": None}
_settings = ExitStack()


def start(**flags: Any) -> None:
    """Makes the settings of a server of one GPU with these flags the current ones."""
    _settings.close()
    _settings.enter_context(get_context().override_server_args(**baseline.settings_of_line(), **flags))
    _settings.enter_context(get_parallel().override(**_ALONE))


def building(dtype: torch.dtype) -> AbstractContextManager[None]:
    return baseline.building(dtype, torch.device(devices.select().torch_name))


def only(name: str) -> Candidates:
    """Returns the candidates of a layer for which we time only SGLang's default."""
    return Candidates(name, {name: ""}, {}, [name], LARGEST_GRAPHED)
