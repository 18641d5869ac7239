"""This Ray Serve application puts several engines behind the same routes. Start it with:

serve run hpu_mm.server.replicas:application model=MODEL replicas=8 max_model_len=4096
"""

import asyncio
import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from hpu_mm import env
from hpu_mm.config import EngineConfig, serving_config
from hpu_mm.engine.client import EngineClient
from hpu_mm.errors import ConfigError
from hpu_mm.executors.on_ray import join_or_start_cluster, rank_resources
from hpu_mm.server.settings import ServerSettings
from hpu_mm.utils.logs import LogSettings, log_to_stderr
from hpu_mm.utils.validation import options_of

_SPARE_REQUESTS = 256  # Ray lets this many more requests through, for probes and for 429 replies.
_POST_SECONDS = 2
_STALE_SECONDS = 15


class _Board:
    """This actor holds every replica's latest metrics, because Ray's proxy sends a scrape to any replica."""

    def __init__(self) -> None:
        self._posts: dict[int, tuple[float, Any]] = {}

    def post(self, replica: int, families: Any) -> None:
        self._posts[replica] = (time.monotonic(), families)

    def exchange(self, replica: int, families: Any) -> list[Any]:
        self.post(replica, families)
        return [post for posted, post in self._posts.values() if time.monotonic() - posted < _STALE_SECONDS]


class _Replica:
    """A replica is one engine with the server's routes, as a Ray Serve deployment."""

    def __init__(self, config: EngineConfig, settings: ServerSettings, logs: LogSettings) -> None:
        context = serve.get_replica_context()
        self._rank = getattr(context.rank, "rank", context.rank)
        self._board_name = f"hpu-mm metrics of {context.app_name}"
        log_to_stderr(logs)
        if config.seed is not None:  # With the same seed, all replicas would sample alike.
            config = replace(config, seed=config.seed + (self._rank << 32))
        self._engine = EngineClient(config)
        from hpu_mm.server.app import create_app  # These import torch, which must follow the device's set-up.
        from hpu_mm.server.telemetry.startup_log import log_startup_report

        self._routes = create_app(self._engine, settings, self._rank)
        self._engine.wait_until_ready()
        log_startup_report(self._engine)
        self._board: Any = None
        self._routes.state.metrics.peers = self._metrics_of_all
        threading.Thread(target=self._keep_posting, name="hpu-mm metrics", daemon=True).start()

    def _keep_posting(self) -> None:
        """Posts our metrics to the board, and creates the board again if it died with its first replica."""
        board = ray.remote(_Board).options(name=self._board_name, num_cpus=0, get_if_exists=True)
        while True:
            with suppress(ray.exceptions.RayError, ValueError):
                self._board = board.remote()
                ray.get(self._board.post.remote(self._rank, self._routes.state.metrics.families()))
            time.sleep(_POST_SECONDS)

    async def _metrics_of_all(self, families: Any) -> Any:
        with suppress(ray.exceptions.RayError, asyncio.TimeoutError):
            if self._board:
                return await asyncio.wait_for(
                    self._board.exchange.remote(self._rank, families), _POST_SECONDS
                )
        return [families]

    def check_health(self) -> None:
        """Raises if the engine has died, which makes Ray Serve replace this replica."""
        self._engine.wait_until_ready()

    def __serve_build_asgi_app__(self) -> Any:
        return self._routes


def application(arguments: Mapping[str, Any]) -> Any:
    """Builds the application from `arguments`: `replicas`, and the settings of the engine and the server."""
    given = {name: _parsed(name, value) for name, value in arguments.items()}
    replicas = given.pop("replicas", 1)
    logs = LogSettings(**{name: given.pop(name) for name in options_of(LogSettings) if name in given})
    settings = ServerSettings.from_arguments(given)
    config = serving_config(**given)
    if config.data_parallel_size > 1:
        raise ConfigError("Ray Serve runs one engine in each replica; give replicas, not data_parallel_size")
    join_or_start_cluster()
    # With the Ray executor, a replica's ranks reserve their own devices.
    ranks = 0 if config.distributed_executor_backend == "ray" else config.tensor_parallel_size
    each = rank_resources(config)
    actor = {
        "num_cpus": ranks * each.get("CPU", 0),
        "resources": {"HPU": ranks} if ranks and "HPU" in each else {},
    }
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="hpu-mm",
        num_replicas=replicas,
        # A replica enforces its own limits, so Ray's proxy need hold no queue beyond them.
        max_ongoing_requests=config.max_num_seqs + settings.max_queue + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,
        ray_actor_options=actor | {"runtime_env": {"env_vars": env.engine_variables()}},
    )
    return deployment.bind(config, settings, logs)


def _parsed(name: str, value: Any) -> Any:
    """Reads an argument as JSON where it can, because `serve run` passes every value as a string."""
    if isinstance(value, str) and name not in ("model", "revision", "api_key", "served_model_name"):
        with suppress(ValueError):
            return json.loads(value)
    return value
