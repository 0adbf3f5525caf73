"""From a model and the way that it is served, to the problems that will be asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from autotune.backend import OperationTarget
from autotune.cli import engine_kernels, layers, server_flags
from autotune.cli.options import Shared, host_named
from autotune.cli.tuning import buckets_of
from autotune.engines.engine import Engine
from autotune.engines.host import Host, Server
from autotune.engines.kernel_target import EngineKernelTarget
from autotune.engines.planning import engine_target
from autotune.errors import UnsupportedError
from autotune.models.files import read_model
from autotune.models.split import Sizes, Split, divided
from autotune.models.untuned import untuned_layers
from autotune.operation import Operation
from autotune.registry import ENGINE_KERNELS, OPERATIONS
from autotune.target import Target

Jobs = dict[Target, Sequence[int] | None]  # each with its buckets, if not the standard ones
Layers = list[tuple[Operation, Sizes | UnsupportedError]]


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


def _asked(host: Host, found: Layers, server: Server) -> tuple[list[Target], list[UnsupportedError]]:
    targets, left_out = list[Target](), []
    for operation, layer in found:
        try:
            if isinstance(layer, UnsupportedError):
                raise layer
            if isinstance(host, Engine) and operation.name in host.operations:
                shares = host.on_each_gpu(layer, server.model, server.split, server.device)
                with suppress(UnsupportedError):  # it has no kernel that reads a file for this format
                    targets += [engine_target(host, sizes) for sizes in shares]
            for name, sizes in host.asks_for(operation, layer, server):
                if refusal := (target := OPERATIONS[name].target(sizes)).refusal(server.device):
                    raise UnsupportedError(f"our kernel for {operation.layer_name}", refusal)
                targets.append(target)
        except UnsupportedError as error:
            left_out.append(error)
    return [*targets, *_further_kernels(host, server)], left_out


def _further_kernels(host: Host, server: Server) -> Iterator[Target]:
    """Those that read a tuned file, where the engine would run them."""
    for kernel in ENGINE_KERNELS.values():
        if isinstance(host, Engine) and host in kernel.engines:
            for sizes in kernel.layers(server.model, {}, server.split, host, server.device):
                target = kernel.target(host, sizes)
                if not (target.refusal(server.device) or target.passed_over(server.device)):
                    yield target


def _buckets(target: Target, host: Host | None, server: Server, flags: Shared) -> Sequence[int] | None:
    problem = target.problem
    if isinstance(target, EngineKernelTarget):
        kernel = ENGINE_KERNELS[problem.op]
        return engine_kernels.buckets_of(kernel, target, flags, server.given.get(f"max_{kernel.unit}"))
    largest = server.given.get(f"max_{problem.bucket_unit}")
    if largest is None and (host is None or target.is_foreign or flags.batch_sizes is not None):
        return buckets_of(problem, flags, None)
    if largest is None and host is not None:
        largest = max(host.largest.get(problem.bucket_unit, 1), *problem.buckets)
    # Under data parallelism, an MoE layer sees the tokens of all replicas.
    replicas = server.split.gpus // server.split.tp if host and host.gathers_replicas and problem.op == "moe" else 1
    return buckets_of(problem, flags, largest and largest * replicas)


def plan_model(flags: Shared, given: Sizes) -> ModelPlan:
    given, host = server_flags.settled(given), host_named(flags.engine)
    model, device = read_model(given["model"]), layers.planned_devices(flags)[0]
    found: Layers = []
    for operation in OPERATIONS.values():
        sizes = operation.read_flags({name: given[name] for name in operation.model_flags if name in given})
        found += [(operation, layer) for layer in operation.layers_in(model, sizes)]

    def divide(split: Split) -> tuple[list[Target], list[UnsupportedError]]:
        assert host is not None
        return _asked(host, found, Server(model, split, device, given))

    targets, left_out = divided(flags.split, divide) if host else layers.targets_of(found, model, flags)
    server = Server(model, flags.split, device, given)
    jobs = {target: _buckets(target, host, server, flags) for target in targets}
    theirs = {target: buckets for target, buckets in jobs.items() if target.is_foreign}
    ours = {target: buckets for target, buckets in jobs.items() if not target.is_foreign}
    tuned = {ENGINE_KERNELS[each.problem.op].layer_name for each in theirs if isinstance(each, EngineKernelTarget)}
    left_out += [each for each in untuned_layers(model) if each.what not in tuned]
    return ModelPlan(host, server, theirs, ours, list(dict.fromkeys(left_out)))
