"""The flags that all tuning commands share."""

import inspect
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from autotune.errors import InputError
from autotune.models.split import Sizes, Split


@dataclass(frozen=True)
class Shared:
    model: Annotated[str | None, Option(metavar="PATH_OR_HUB_ID", help="Take the sizes from its config.")] = None
    tp: Annotated[int, Option("--tp", "--tp-size", help="GPUs that share a layer. Sizes are divided for one.")] = 1
    ep: Annotated[int, Option("--ep", "--ep-size", help="Groups of GPUs that each hold some experts.")] = 1
    enable_expert_parallel: Annotated[bool, Option("--enable-expert-parallel", help="--ep equal to --tp.")] = False
    engine: Annotated[str | None, Option(help="Whose MoE kernel: native, vllm or sglang.  [default: native]")] = None
    batch_sizes: Annotated[str | None, Option(metavar="1,8,64", help="Tune only these; others stay.")] = None
    trials: Annotated[int | None, Option(help="How many configs to try.")] = None
    budget: Annotated[str | None, Option(metavar="5m", help="End within this time.")] = None
    space: Annotated[Path | None, Option(metavar="FILE", help="Search this TOML space instead of ours.")] = None
    out: Annotated[Path | None, Option("--out", "--save-dir", metavar="DIR", help="Instead of the user's folder.")] = (
        None
    )
    device: Annotated[str, Option(help="auto, cuda, cuda:N, a list of those, all, or cpu to rehearse.")] = "auto"
    ray: Annotated[str | None, Option(metavar="ADDRESS|local", help="Use every GPU of this Ray cluster.")] = None
    seed: Annotated[int, Option(help="Seeds the inputs and the search.")] = 0
    jobs: Annotated[int | None, Option(help="Compiling processes for each GPU.  [default: the spare cores]")] = None
    timeout: Annotated[str | None, Option(metavar="90s", help="When a candidate counts as hung.")] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan. Needs no GPU, writes nothing.")] = False
    device_name: Annotated[str | None, Option(metavar="NAME", help="With --dry-run: the GPU to plan for.")] = None
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
    # No flag. A budget counts from here: importing torch, or starting Ray, can take a good part of a short one.
    started: float = field(default_factory=time.monotonic, init=False, compare=False)

    def __post_init__(self) -> None:
        if self.engine not in (None, "native", "vllm", "sglang"):
            raise InputError(f"--engine {self.engine} is not supported. Use native, vllm or sglang.")

    @property
    def split(self) -> Split:
        return Split(self.tp, self.tp if self.enable_expert_parallel else self.ep)


def given(**flags: object) -> Sizes:
    """Those that were typed."""
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `Shared` as flags, and hands them to the command's first parameter as one value."""
    own = list(inspect.signature(command).parameters.values())[1:]
    names = {parameter.name for parameter in own}
    shared = {name: each for name, each in inspect.signature(Shared).parameters.items() if name not in names}

    @wraps(command)
    def wrapper(**flags: Any) -> None:
        from autotune.device import interpreting
        from autotune.measure.spawning import spare_cores, started_early

        common = Shared(**{name: flags.pop(name) for name in shared})
        compilers = min(filter(None, (spare_cores(), common.jobs, common.trials)))
        uses_a_local_gpu = not (common.dry_run or common.ray or common.device == "cpu" or interpreting())
        with started_early(1 + compilers if uses_a_local_gpu else 0):
            command(common, **flags)

    parameters = [*own, *shared.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def parse_sizes(flag: str, text: str, example: str) -> tuple[int, ...]:
    parts = re.split(r"[,x\s]+", text.strip("[](), \t"))
    if not all(re.fullmatch(r"[0-9]{1,9}", part) and int(part) > 0 for part in parts):
        raise InputError(f"{flag} {text!r} is not a list of sizes. Use whole numbers from 1, such as {flag} {example}.")
    return tuple(map(int, parts))


def parse_seconds(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    number = r"(\d+(?:\.\d+)?)\s*"
    match = re.fullmatch(rf"(?:{number}h\s*)?(?:{number}m(?:in)?\s*)?(?:{number}s?)?", text.strip())
    seconds = (
        sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True)) if match else 0
    )
    if seconds <= 0:
        raise InputError(f"{flag} {text!r} is not a length of time. Use, for example, 30s, 5m or 1h.")
    return seconds
