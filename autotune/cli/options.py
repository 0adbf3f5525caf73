"""The flags that all tuning commands share, and how a dataclass of flags becomes a command."""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, get_origin

from typer import Option

from autotune import device as devices
from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.errors import InputError, printable
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.parsing import parse_seconds, require_settings
from autotune.planning.host import Host
from autotune.registry import ENGINES, HOSTS

Typed = Mapping[str, Any]  # the values of a command's own flags that were typed, before they become records
SamplerName = Annotated[str, Option(help="What proposes configs: bucket (ours), tpe, random or grid.")]


def host_named(name: str | None) -> Host | None:
    if name not in (None, "native", *HOSTS):
        raise InputError(f"--engine {printable(name)} is not supported. Use native, {', '.join(HOSTS)}.")
    return HOSTS.get(name or "")


def engine_named(name: str | None) -> Engine | None:
    if (host := host_named(name)) is None or isinstance(host, Engine):
        return host
    raise InputError(f"--engine {name} goes only with `autotune model`. Use native, {' or '.join(ENGINES)}.")


@dataclass(frozen=True)
class Shared:
    model: Annotated[str | None, Option(metavar="PATH_OR_HUB_ID", help="Take the sizes from its config.")] = None
    tp: Annotated[
        int,
        Option(
            "--tp",
            "--tp-size",
            "--tensor-parallel-size",
            "-tp",
            help="GPUs that share a layer. Sizes are divided for one.",
        ),
    ] = 1
    dp: Annotated[
        int,
        Option(
            "--dp", "--dp-size", "--data-parallel-size", "-dp", help="Replicas of those GPUs, which share the experts."
        ),
    ] = 1
    ep: Annotated[
        int, Option("--ep", "--ep-size", "--expert-parallel-size", help="Groups of GPUs that each hold some experts.")
    ] = 1
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", "-enable-ep", "-ep", help="Each GPU holds whole experts.")
    ] = False
    redundant_experts: Annotated[
        int,
        Option(
            "--redundant-experts",
            "--num-redundant-experts",
            "--ep-num-redundant-experts",
            help="Copies of experts that balance the load.",
        ),
    ] = 0
    engine: Annotated[
        str | None, Option(help=f"native, {' or '.join(ENGINES)}; for `model` also transformers.  [default: native]")
    ] = None
    batch_sizes: Annotated[
        str | None, Option("--batch-sizes", "--batch-size", metavar="1,8,64", help="Tune only these; others stay.")
    ] = None
    trials: Annotated[int | None, Option(help="How many configs to try.")] = None
    budget: Annotated[str | None, Option(metavar="5m", help="End within this time.")] = None
    sampler: SamplerName = "bucket"
    space: Annotated[str | None, Option(metavar="FILE", help="Search this TOML space instead of ours.")] = None
    out: Annotated[str | None, Option("--out", "--save-dir", metavar="DIR", help="Instead of the user's folder.")] = (
        None
    )
    device: Annotated[str, Option(help="auto, cuda, cuda:N, a list of those, all, or cpu for the interpreter.")] = (
        "auto"
    )
    ray: Annotated[str | None, Option(metavar="ADDRESS|local", help="Use every GPU of this Ray cluster.")] = None
    seed: Annotated[int, Option(help="Seeds the inputs and the search.")] = 0
    jobs: Annotated[int | None, Option(help="Compiling processes for each GPU.  [default: the spare cores]")] = None
    timeout: Annotated[str | None, Option(metavar="90s", help="When a candidate counts as hung.")] = None
    all_backends: Annotated[
        bool, Option("--all-backends", help="Also compare with the back ends that take long to build.")
    ] = False
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan. Needs no GPU, writes nothing.")] = False
    device_name: Annotated[
        str | None, Option(metavar="NAME", help="Where nothing is measured: the GPU to plan for.")
    ] = None
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
    # The engines' tuning scripts take these. We always tune, run no model's code, and find a nested config ourselves.
    tune: Annotated[bool, Option("--tune", hidden=True)] = False
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", hidden=True)] = False
    model_prefix: Annotated[str | None, Option(hidden=True)] = None
    use_deep_gemm: Annotated[bool, Option("--use-deep-gemm", hidden=True)] = False
    # No flag. A budget counts from here: importing torch, or starting Ray, can take a good part of a short one.
    started: float = field(default_factory=time.monotonic, init=False, compare=False)

    def __post_init__(self) -> None:
        host_named(self.engine)
        require_settings(trials=self.trials, jobs=self.jobs)
        parse_seconds("--budget", self.budget)
        parse_seconds("--timeout", self.timeout)
        if self.use_deep_gemm:
            raise InputError("DeepGEMM reads no tuned file. Drop --use-deep-gemm, to tune the Triton kernel.")

    def planned_devices(self) -> list[Device]:
        """Returns one GPU of each kind that a run would use, or the one that --device-name names."""
        if self.device_name is not None:
            return [devices.asked_for(self.device_name)]
        return [gpus[0] for gpus in devices.select_kinds(self.device)]

    @property
    def split(self) -> Split:
        gpus = Split(self.tp, self.ep, self.dp).gpus
        return Split(self.tp, gpus if self.enable_expert_parallel else self.ep, self.dp, self.redundant_experts)


def given(**flags: object) -> Typed:
    """Returns those of these flags that were typed."""
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def parameters_of(flags: Callable[..., Any], names: Iterable[str] | None = None) -> list[inspect.Parameter]:
    """Returns the fields of a dataclass of flags, or those of them that are named, as Typer wants them."""
    found = inspect.signature(flags).parameters
    named = (found[name] for name in (found if names is None else names) if name in found)
    return [each for each in named if get_origin(each.annotation) is Annotated]


def flags_for(model: Model | None, flags_class: Callable[..., Any], typed: Typed) -> Any:
    """Returns the record of these flags. One that needs the model to read a flag has a method `for_model`."""
    flags = flags_class(**typed)
    return flags.for_model(model) if model and hasattr(flags, "for_model") else flags


def command_with(
    own: Sequence[inspect.Parameter], run: Callable[[Shared, Typed], None], shared_names: Iterable[str] | None = None
) -> Callable[..., None]:
    """Returns a command with these flags and the shared ones. `run` gets the latter, and its own typed ones."""
    names = {parameter.name for parameter in own}
    shared = [parameter for parameter in parameters_of(Shared, shared_names) if parameter.name not in names]

    def command(**flags: Any) -> None:
        common = Shared(**{parameter.name: flags.pop(parameter.name) for parameter in shared})
        run(common, given(**flags))

    parameters = [*own, *shared]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def tuning_command(
    own: Sequence[inspect.Parameter], run: Callable[[Shared, Typed], None], compares: bool = False
) -> Callable[..., None]:
    """Returns a command that tunes. Its fork server imports torch while it does."""

    def run_with_workers(common: Shared, typed: Typed) -> None:
        from autotune.workers.spawning import forking_for_tuning

        uses_a_local_gpu = not (common.dry_run or common.ray or common.device == "cpu" or devices.interpreting())
        with forking_for_tuning() if uses_a_local_gpu else nullcontext():
            run(common, typed)

    unused = () if compares else ("all_backends",)
    return command_with(own, run_with_workers, [each.name for each in fields(Shared) if each.name not in unused])
