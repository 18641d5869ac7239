"""The Ray executor runs each rank as a Ray actor, in one placement group on as few hosts as possible."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hpu_mm import env
from hpu_mm.backends.select import RankInfo
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError
from hpu_mm.executors.remote import Failure, Rank, RemoteExecutor, free_port
from hpu_mm.utils.logs import LogSettings

_PLACEMENT_SECONDS = 60
# Ray would put an argument of this size into its object store by itself, but once for each rank.
_MIN_STORED_BYTES = 100 * 2**10


class _RayRank(Rank):
    """A `_RayRank` is the Ray actor that hosts one rank."""

    def receive(self, calls: Sequence[bytes]) -> list[Any] | Failure | None:
        """Unpickles the calls of one message, and runs them."""
        return self.handle(map(cloudpickle.loads, calls))

    def meeting_point(self) -> tuple[str, int]:
        """Returns this node's address and a free port, for the rendezvous of `torch.distributed`."""
        host = ray.util.get_node_ip_address()
        return host, free_port(host)


def join_or_start_cluster() -> None:
    """Connects to Ray if not yet connected, and starts a local cluster if Ray finds none to join."""
    if not ray.is_initialized():
        with env.private_ray_head():
            ray.init(include_dashboard=False)


def rank_resources(config: EngineConfig) -> dict[str, float]:
    """Returns the Ray resources that each rank reserves: one HPU, or else one CPU."""
    has_cards = config.device == "hpu" or (config.device == "auto" and "HPU" in ray.cluster_resources())
    return {"HPU": 1} if has_cards else {"CPU": 1}


class RayExecutor(RemoteExecutor):
    """The Ray executor places the ranks on a Ray cluster, which may span several hosts."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        join_or_start_cluster()
        each = rank_resources(config)
        self._actors: list[Any] = []
        self._calls: dict[Any, int] = {}
        group = ray.util.placement_group([each] * self._size, "PACK")
        self._ending = weakref.finalize(self, _end, self._actors, group)
        if not group.wait(_PLACEMENT_SECONDS):
            self._ending()
            raise ConfigError(
                f"Ray has no {self._size} free {next(iter(each))}s after {_PLACEMENT_SECONDS} s; "
                "add nodes, or lower tensor_parallel_size"
            )
        logs = LogSettings.of_this_process()
        for rank in range(self._size):
            actor = ray.remote(_RayRank).options(
                num_cpus=each.get("CPU", 0),
                resources={"HPU": each["HPU"]} if "HPU" in each else None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
                runtime_env={"env_vars": env.engine_variables()},
            )
            self._actors.append(actor.remote(config, rank, logs))
        host, port = ray.get(self._actors[0].meeting_point.remote())
        # Ray makes only the assigned card visible to each actor, so every local rank is 0.
        self._open_ranks(RankInfo(rank, 0, host, port) for rank in range(self._size))

    def check_health(self) -> None:
        self._queue("a health check", bool)()

    def _pack(self, call: Callable[[Rank], Any]) -> bytes:
        return cloudpickle.dumps(call)

    def _send(self, calls: Sequence[bytes]) -> None:
        """Sends the message, a large one through the object store, of which each host reads one copy."""
        message = ray.put(calls) if sum(map(len, calls)) >= _MIN_STORED_BYTES else calls
        self._calls = {actor.receive.remote(message): rank for rank, actor in enumerate(self._actors)}

    def _replies(self, seconds: float) -> Iterator[tuple[int, Any]]:
        deadline = time.monotonic() + seconds
        while self._calls and (
            ready := ray.wait(list(self._calls), timeout=max(0, deadline - time.monotonic()))[0]
        ):
            rank = self._calls.pop(ready[0])
            try:
                yield rank, ray.get(ready[0])
            except ray.exceptions.RayError as error:
                yield rank, Failure(f"the worker's Ray actor died ({str(error).splitlines()[0]})")

    def _error(self, rank: int, failure: Failure) -> Exception:
        # A failed collective is often caused by another rank's death, which is the better error to report.
        if not failure.error:
            deaths = ((other, reply) for other, reply in self._replies(2) if "actor died" in str(reply))
            rank, failure = next(deaths, (rank, failure))
        return super()._error(rank, failure)

    def _end_ranks(self) -> None:
        self._ending()


def _end(actors: list[Any], group: Any) -> None:
    """Kills the actors and releases their placement group, unless Ray has already shut down."""
    if ray.is_initialized():
        with suppress(ray.exceptions.RayError):
            for actor in actors:
                ray.kill(actor)
            ray.util.remove_placement_group(group)
