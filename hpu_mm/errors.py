"""Our errors. Each message names the cause and the fix."""


class HpuMmError(ValueError):
    """Base of the errors that users can cause."""


class ConfigError(HpuMmError):
    """An engine argument, plan file or environment variable is wrong."""


class ModelError(HpuMmError):
    """The checkpoint cannot be found, read or run."""


class DoesNotFitError(HpuMmError):
    """The model and its limits need more memory than the device allows."""


class RequestError(HpuMmError):
    """One request is wrong. The engine stays usable."""


class ComputeError(RequestError):
    """The encoder or the model failed on a valid request. The engine stays usable."""


class EngineError(RuntimeError):
    """The engine has failed or is closed, through no fault of the request. Start a new one."""


def prompt_too_long(size: str, max_model_len: int, fix: str = "shorten it") -> RequestError:
    """Clients look for the last sentence, which is OpenAI's."""
    return RequestError(
        f"{size}, and max_model_len is {max_model_len} with the answer; {fix}, or raise max_model_len. "
        f"This model's maximum context length is {max_model_len} tokens."
    )
