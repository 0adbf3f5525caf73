"""Runs trials on a Ray cluster. Only targets, configs and outcomes travel, so no file system need be shared."""

import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from autotune import device as devices
from autotune import machine
from autotune.device import Device
from autotune.errors import AutotuneError, InputError, summary
from autotune.log import log
from autotune.measure.results import Failure, HeadToHead, Outcome
from autotune.problem import Config
from autotune.target import Case
from autotune.workers.group import Job, Versions
from autotune.workers.pool import LostError, PoolRunner
from autotune.workers.runner import Runner

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise InputError("--ray needs Ray. Install it here and on every node: pip install 'ray>=2.40'") from None

_START_S = 180
_INTERPRETER_WORKERS = 2


class Agent:
    """Lives on a node, beside one GPU, and holds the same supervised runner that a local run has."""

    def __init__(self, choice: str, neighbours: int) -> None:
        self._device, self._neighbours = devices.select(choice), neighbours

    def describe(self) -> tuple[Device, Versions, str | None]:
        return self._device, Versions.here(self._device), machine.why_busy(self._device)

    def start(self, job: bytes) -> int:
        self._runner = pickle.loads(job).runner(self._device, self._neighbours)
        return self._runner.capacity

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._runner, method)(*args)


def _result(future: Any) -> Any:
    try:
        return ray.get(future)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError):  # such as a shape that does not fit: so it is on every node
            raise error.cause from None
        raise LostError(summary(error.cause)) from None
    except ray.exceptions.RayError as error:
        raise LostError(summary(error)) from None


class _Remote:
    """An agent as a runner. An actor takes its calls in order, so only their results are ever waited for."""

    width = 1

    def __init__(self, agent: Any, capacity: int) -> None:
        self._call, self.capacity = agent.call.remote, capacity
        self._collecting: Any = None

    def now(self) -> float:
        raise NotImplementedError("the pool keeps the time")

    def submit(self, config: Config, cutoffs_us: Mapping[int, float]) -> None:
        self._call("submit", config, cutoffs_us)

    def collect(self, timeout_s: float) -> list[Outcome]:
        self._collecting = self._collecting or self._call("collect", 0.05)
        if not ray.wait([self._collecting], timeout=timeout_s)[0]:
            return []
        done, self._collecting = self._collecting, self._call("collect", 0.05)
        return _result(done)

    def abandon(self) -> None:
        self._call("abandon")

    def verify(self, config: Config, cases: Sequence[Case]) -> Failure | None:
        return _result(self._call("verify", config, cases))

    def head_to_head(self, bucket: int, configs: Sequence[Config]) -> HeadToHead | Failure:
        return _result(self._call("head_to_head", bucket, configs))


@dataclass(frozen=True)
class _ClusterGroup:
    device: Device
    versions: Versions
    agents: list[Any]
    busy: list[str]

    def cautions(self) -> list[str]:
        return self.busy

    @contextmanager
    def start(self, job: Job) -> Iterator[Runner]:
        if job.target.is_foreign:
            raise InputError("An engine's file is confirmed by its loader on this machine's GPU. Drop --ray.")
        if b"__main__" in (pickled := pickle.dumps(job)):
            raise InputError(
                "The nodes cannot import a target from a script or a notebook. Move it to a package that they all have."
            )
        starts, members, cause = [(agent, agent.start.remote(pickled)) for agent in self.agents], [], None
        try:
            for agent, started in starts:
                try:
                    members.append(_Remote(agent, _result(started)))
                except LostError as error:
                    log.warning("autotune: a worker could not start (%s).", cause := error)
            if not members:
                raise AutotuneError(f"No worker could start ({cause}). Install the same packages on every node.")
            yield PoolRunner(members)
        finally:
            with suppress(ray.exceptions.RayError):
                ray.wait([agent.call.remote("__exit__") for agent in self.agents], num_returns=len(starts), timeout=30)


def _start_agents(choice: str) -> list[Any]:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    counts = {node["NodeID"]: 0 if choice == "cpu" else int(node["Resources"].get("GPU", 0)) for node in nodes}
    has_gpus = any(counts.values())
    if not has_gpus:
        if choice not in ("auto", "cpu"):
            raise InputError(
                f"--device {choice}: the Ray cluster has no GPU. Drop --device to run the interpreter on its CPUs."
            )
        counts = dict.fromkeys(counts, max(1, _INTERPRETER_WORKERS // len(nodes)))
    actor = ray.remote(num_cpus=0, num_gpus=int(has_gpus))(Agent)
    return [
        actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
            "cuda" if has_gpus else "cpu", count
        )
        for node, count in counts.items()
        for _ in range(count)
    ]


def _group_by_device(agents: Sequence[Any]) -> list[_ClusterGroup]:
    asked = [agent.describe.remote() for agent in agents]
    ready = set(ray.wait(asked, num_returns=len(asked), timeout=_START_S)[0])
    found: dict[str, _ClusterGroup] = {}
    for agent, answer in zip(agents, asked, strict=True):
        try:
            if answer not in ready:
                raise LostError(f"its GPU was not free within {_START_S} s")
            device, versions, busy = _result(answer)
            group = found.setdefault(device.name, _ClusterGroup(device, versions, [], []))
            if versions.triton != group.versions.triton:
                raise LostError(f"it has Triton {versions.triton}, and others have {group.versions.triton}")
            group.agents.append(agent)
            group.busy.extend([busy] if busy else [])
        except LostError as error:
            log.warning("autotune: a worker is left out (%s).", error)
    if not found:
        raise AutotuneError("No worker could start. Check that each node has kernel-autotune, and a GPU that is free.")
    return list(found.values())


@contextmanager
def cluster_groups(address: str, choice: str) -> Iterator[list[_ClusterGroup]]:
    if choice not in ("auto", "all", "cuda", "cpu"):
        raise InputError(f"--device {choice} does not go with --ray, which takes every GPU of the cluster. Drop one.")
    was_connected, agents = ray.is_initialized(), []
    if not was_connected:
        local = {"include_dashboard": False, "object_store_memory": 100 << 20} if address == "local" else {}
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"--ray {address}: no cluster answered ({summary(error)}). Give its HOST:PORT, or use --ray local."
            ) from None
    try:
        agents = _start_agents(choice)
        yield _group_by_device(agents)
    finally:
        for agent in agents:
            ray.kill(agent)
        if not was_connected:
            ray.shutdown()
