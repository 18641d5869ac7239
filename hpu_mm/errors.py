"""Defines the exceptions that hpu-mm raises. Each message names the cause and the fix."""

import copy

USE_TRUNCATION = "set truncation to auto so that the oldest media makes way"
_LAST_FIX = ", or raise max_model_len"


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

    def at(self, place: str) -> "RequestError":
        """Returns a copy whose message starts with the part of the request at fault, such as "image 0"."""
        error = copy.copy(self)
        error.args = (f"{place}: {self}",)
        return error


class ContextError(RequestError):
    """The prompt does not fit the context. Each API words this so that agents know to compact their chat."""

    tokens: int  # the prompt's length, which is an estimate if the text was too long to tokenize
    max_tokens: int  # the limit that `tokens` exceeds

    def with_fix(self, fix: str) -> "ContextError":
        """Returns a copy whose message offers one more fix, ahead of raising max_model_len."""
        error = copy.copy(self)
        error.args = (str(self).replace(_LAST_FIX, f", {fix}{_LAST_FIX}"),)
        return error


class ComputeError(RequestError):
    """A valid request failed, in the encoder, the model or a host resource. The engine stays usable."""


class EngineError(RuntimeError):
    """The engine has failed or is closed, through no fault of the request. Start a new engine."""


def prompt_too_long(size: str, tokens: int, max_model_len: int, fix: str, room: int) -> ContextError:
    """Returns the error for a prompt of `tokens` tokens that does not leave `room` tokens for its answer.

    `size` is the message's opening clause, such as "the prompt has 9000 tokens". The message ends with
    OpenAI's sentence, because clients search for those words.
    """
    error = ContextError(
        f"{size}, and max_model_len is {max_model_len}{', which includes the answer' * bool(room)}; "
        f"{fix}{_LAST_FIX}. "
        f"This model's maximum context length is {max_model_len} tokens."
    )
    error.tokens = tokens
    error.max_tokens = max_model_len if tokens > max_model_len else max_model_len - max(room, 1)
    return error
