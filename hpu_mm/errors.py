"""Defines the exceptions that hpu-mm raises. Each message names the cause and the fix."""


class HpuMmError(ValueError):
    """This is the base class of the errors that a wrong setting, model or request causes."""


class ConfigError(HpuMmError):
    """An engine argument, plan file or environment variable is wrong."""


class ModelError(HpuMmError):
    """The checkpoint cannot be found, read or run."""


class DoesNotFitError(HpuMmError):
    """The model and its limits need more memory than the device allows."""


class RequestError(HpuMmError):
    """A request is invalid. Only that request fails, and the engine stays usable."""


class ComputeError(RequestError):
    """A valid request failed, in the encoder, the model or a host resource. The engine stays usable."""


class EngineError(RuntimeError):
    """The engine has failed or is closed, through no fault of the request. Start a new engine."""


def prompt_too_long(
    size: str, max_model_len: int, fix: str = "shorten the prompt", has_answer: bool = True
) -> RequestError:
    """Returns the error for a prompt that does not fit the context length.

    `size` is the message's opening clause, such as "the prompt has 9000 tokens". The message ends with
    OpenAI's sentence, because clients search for those words.
    """
    return RequestError(
        f"{size}, and max_model_len is {max_model_len}{', which includes the answer' * has_answer}; "
        f"{fix}, or raise max_model_len. "
        f"This model's maximum context length is {max_model_len} tokens."
    )
