"""The builder turns a config into a warmed-up engine, and checks what it can before it loads the weights.

Intel's stack reads its settings when torch is imported, so this module imports torch only inside functions.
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
    from hpu_mm.engine.core import EngineCore
    from hpu_mm.engine.local import Engine
    from hpu_mm.worker.worker import StartupReport

logger = logging.getLogger(__name__)


class EngineBuilder:
    """A builder reads the model's config and creates its `processor`, but loads weights only on demand."""

    @gc_control.paused()
    def __init__(
        self, config: EngineConfig, backend: "Backend | None" = None, opens_device: bool = True
    ) -> None:
        """Opens the device unless a `backend` is given, and reads the model's config files.

        The device is left to other processes if `opens_device` is False, or if the ranks run there.
        """
        if opens_device and config.data_parallel_size > 1:
            raise ConfigError(
                "data_parallel_size needs hpu-mm serve, a run over a folder or a batch file, or AsyncLLM; "
                "LLM and the other commands run one engine, so leave it out"
            )
        logger.info("Opening %s", config.model)  # Importing torch takes seconds, so this line comes first.
        if unread := env.unread_vllm_variables():
            logger.warning("These variables have no effect in hpu-mm: %s", ", ".join(unread))
        if not opens_device:
            set_up_stack(config)
        self._backend = backend or (open_device(config) if opens_device else None)
        self._config = config

        from hpu_mm.inputs.processor import Processor
        from hpu_mm.worker.resolved_config import ResolvedConfig

        self.resolved = ResolvedConfig.read(config)
        self.processor = Processor(self.resolved)

    def build(self) -> "Engine":
        """Returns a warm engine that runs in the caller's thread."""
        from hpu_mm.engine.local import Engine

        return Engine(self.processor, self.build_core())

    def build_core(self) -> "EngineCore":
        """Loads the weights and warms up. After a failure, the device's memory is free for another try."""
        from hpu_mm.engine.core import EngineCore

        recorder = TraceRecorder(self._config.record_trace) if self._config.record_trace else None
        executor = self.executor()
        try:
            return EngineCore(self._config, executor, self.processor.constraints, recorder)
        except BaseException as error:  # The traceback's frames would keep the weights and graphs alive.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, DoesNotFitError) and error.__cause__:
                error.__cause__.__traceback__ = None
            executor.close()
            raise

    def profile(self) -> "StartupReport":
        """Loads the weights, runs the profile run and returns the memory plan, without warming up."""
        from hpu_mm.worker.worker import Worker

        with closing(self.executor()) as executor:
            return executor.call(Worker.profile)

    def executor(self) -> Executor:
        """Returns a new executor, whose ranks have not loaded the model yet."""
        if self._backend:
            from hpu_mm.worker.worker import Worker

            return LocalExecutor(Worker(self.resolved, self._backend))
        return remote_executor(self._config)


@gc_control.paused()
def open_device(config: EngineConfig) -> "Backend | None":
    """Opens the device in this process, or returns None if each rank opens its own in another process."""
    if config.runs_in_process:
        return open_backend(config)
    set_up_stack(config)
    return None


def remote_executor(config: EngineConfig) -> RemoteExecutor:
    """Starts the ranks as processes on this host, or as Ray actors if the config asks for Ray."""
    if config.distributed_executor_backend != "ray":
        return ProcessExecutor(config)
    if util.find_spec("ray") is None:
        raise ConfigError("distributed_executor_backend is ray; install hpu-mm with its extra: '.[ray]'")
    from hpu_mm.executors.on_ray import RayExecutor

    return RayExecutor(config)
