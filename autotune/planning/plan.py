"""Plans all that a server will ask for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from autotune.backend import OperationTarget
from autotune.errors import UnsupportedError
from autotune.models.split import Split, divided
from autotune.models.untuned import untuned_layers
from autotune.operation import Operation
from autotune.planning.buckets import buckets_of
from autotune.planning.host import Host, HostKernel
from autotune.planning.server import Server
from autotune.target import Target

Layer = TypeVar("Layer")
Jobs = dict[Target, Sequence[int] | None]  # each target with its buckets, or with None for the standard ones
Planned = Target | UnsupportedError


@dataclass(frozen=True)
class ModelPlan:
    host: Host | None
    server: Server
    theirs: Jobs  # the engine's own kernels, for which it reads a file
    ours: Jobs
    left_out: list[UnsupportedError]

    @property
    def compared(self) -> dict[OperationTarget, Sequence[int]]:
        return {
            target: buckets or target.problem.buckets
            for target, buckets in self.ours.items()
            if isinstance(target, OperationTarget)
        }


def plan_layers(
    layers: Iterable[Layer | UnsupportedError], targets_of: Callable[[Layer], Iterable[Target]]
) -> list[Planned]:
    """Returns each layer's targets, or in their place why the layer is left out."""
    planned: list[Planned] = []
    for layer in layers:
        try:
            planned += [layer] if isinstance(layer, UnsupportedError) else list(targets_of(layer))
        except UnsupportedError as error:
            planned.append(error)
    return planned


def _buckets(target: Target, host: Host | None, server: Server, batch_sizes: str | None) -> Sequence[int] | None:
    problem = target.problem
    largest = server.limit(problem.batch_unit)
    if host is not None and largest is None and batch_sizes is None and not target.is_foreign:
        largest = max(host.usual_limits.get(problem.batch_unit, 1), *problem.buckets)
    if host is not None and largest is not None and host.gathers_replicas(problem.op):
        largest *= server.split.replicas
    return buckets_of(problem, batch_sizes, largest and min(largest, problem.most_useful))


def plan_model(
    server: Server,
    host: Host | None,
    operations: Mapping[str, Operation[Any, Any]],
    host_kernels: Iterable[HostKernel] = (),
    batch_sizes: str | None = None,
) -> ModelPlan:
    """Without a host, the plan is for model code that calls our operations itself."""
    layers = {each: list(each.layers_in(server.model, server.flags(each.flags))) for each in operations.values()}
    covered = set[str]()  # the kinds of layer that something is planned for

    def our_targets(operation: Operation[Any, Any], server: Server, layer: Any) -> Iterable[Target]:
        problems = host.asks_for(operation, layer, server) if host else operation.problems(layer, server.split)
        for problem in problems:
            runs_it = operations[problem.op]
            target = runs_it.target(problem, server.flags(runs_it.flags))
            if host and (refusal := target.refusal(server.device)):
                raise UnsupportedError(f"our kernel for {operation.layer_name}", refusal)
            covered.add(operation.layer_name)
            yield target

    def plan_for(split: Split) -> list[Planned]:
        """A split that an error offers must work for all layers, so they are planned together."""
        with_split = replace(server, split=split)
        planned: list[Planned] = []
        for operation, own in layers.items():
            planned += plan_layers(own, partial(our_targets, operation, with_split))
        for kernel in host_kernels:
            if host and (targets := kernel.asked_for(host, with_split)):
                planned += targets
                covered.add(kernel.layer_name)
        return planned

    planned = divided(server.split, plan_for)
    planned = [each.in_a_server() if host and isinstance(each, Target) else each for each in planned]
    jobs = {each: _buckets(each, host, server, batch_sizes) for each in planned if isinstance(each, Target)}
    left_out = [each for each in planned if isinstance(each, UnsupportedError)]
    left_out += [each for each in untuned_layers(server.model) if each.what not in covered]
    return ModelPlan(
        host=host,
        server=server,
        theirs={target: buckets for target, buckets in jobs.items() if target.is_foreign},
        ours={target: buckets for target, buckets in jobs.items() if not target.is_foreign},
        left_out=list(dict.fromkeys(left_out)),
    )
