"""From a config to a warm engine. Whatever can be refused without the weights is refused first.

Intel's stack reads its settings when torch is imported. So all that needs torch is imported late, here.
"""

import logging
import traceback
from contextlib import closing
from importlib import util
from typing import TYPE_CHECKING

from hpu_mm import env
from hpu_mm.backends.select import open_backend, set_up_stack
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, DoesNotFitError
from hpu_mm.executors.base import Executor, LocalExecutor
from hpu_mm.executors.processes import ProcessExecutor
from hpu_mm.executors.remote import RemoteExecutor
from hpu_mm.traces.recorder import TraceRecorder
from hpu_mm.utils import gc_control

if TYPE_CHECKING:
    from hpu_mm.backends.base import Backend
    from hpu_mm.engine.core import Engine
    from hpu_mm.worker.worker import StartupReport

logger = logging.getLogger(__name__)


class EngineBuilder:
    @gc_control.paused()
    def __init__(self, config: EngineConfig, backend: "Backend | None" = None) -> None:
        if unread := env.unread_vllm_variables():
            logger.warning("These variables have no effect in hpu-mm: %s", ", ".join(unread))
        if config.runs_in_process:
            backend = backend or open_backend(config)
        else:  # the ranks open their own
            set_up_stack(config)

        from hpu_mm.engine.frontend import Frontend
        from hpu_mm.worker.resolved_config import ResolvedConfig

        self._config = config
        self._backend = backend
        self.resolved = ResolvedConfig.read(config)
        self.frontend = Frontend(self.resolved)

    def build(self) -> "Engine":
        from hpu_mm.engine.core import Engine

        recorder = TraceRecorder(self._config.record_trace) if self._config.record_trace else None
        executor = self.executor()
        try:
            return Engine(self.frontend, executor, recorder)
        except BaseException as error:  # the caller may try again with lower limits, while it holds the error
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, DoesNotFitError) and error.__cause__:
                error.__cause__.__traceback__ = None  # its frames' closures hold the graphs
            executor.close()
            raise

    def profile(self) -> "StartupReport":
        from hpu_mm.worker.worker import Worker

        with closing(self.executor()) as executor:
            return executor.call(Worker.profile)

    def executor(self) -> Executor:
        if self._backend:
            from hpu_mm.worker.worker import Worker

            return LocalExecutor(Worker(self.resolved, self._backend))
        return remote_executor(self._config)


def remote_executor(config: EngineConfig) -> RemoteExecutor:
    if config.distributed_executor_backend != "ray":
        return ProcessExecutor(config)
    if util.find_spec("ray") is None:
        raise ConfigError("distributed_executor_backend is ray; install hpu-mm with its extra: '.[ray]'")
    from hpu_mm.executors.on_ray import RayExecutor

    return RayExecutor(config)
