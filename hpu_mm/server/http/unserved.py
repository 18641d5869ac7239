"""Explains a request that no route takes: the route is off, the method is wrong, or the path is unknown."""

import difflib
import re
from collections.abc import Collection

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import error_response
from hpu_mm.utils.validation import brief

# These routes exist only with a setting. Their status stays 404, which is how vLLM's clients detect that.
_SETTINGS = {
    "/v1/(un)?load_lora_adapter": "--enable-lora and the variable VLLM_ALLOW_RUNTIME_LORA_UPDATING=True",
    "/(start|stop)_profile": "--profile-dir FOLDER",
}
# Other servers have these routes, and each pattern maps to what does their job here.
_REPLACEMENTS = {
    "/v1/(messages/)?batches(/.*)?": "answer a batch file with the command hpu-mm run-batch",
    "/v1/(files|uploads)(/.*)?": "send a file as a data URL, or a batch to the command hpu-mm run-batch",
    "/v1/(responses/resp.*|conversations(/.*)?)": "it stores nothing, so send the whole history each time",
    "/v1/responses/compact": "ask the model for a summary, and send that in place of the history",
    "/v1/responses/input_tokens": "count a chat's tokens with /tokenize or /v1/messages/count_tokens",
    "/v1/complete": "use /v1/messages",
    "/(sleep|wake_up|is_sleeping)": "stop the server and start it again, which --recipe-cache makes faster",
    "/reset_(prefix|mm|encoder)_cache": "give a request a new cache_salt to bypass the caches",
}
_MAX_PATH_CHARS = 200  # Only this much of a path's end is compared, which keeps the search cheap.


async def refuse_unserved(request: Request, error: HTTPException) -> Response:
    """Answers an error of the framework, and gives its bare 404 or 405 a message that says what to do."""
    call = request.scope["call"]
    message = error.detail
    if error.status_code == 405:
        message = f"{brief(call.path)} does not take this method; use {(error.headers or {})['Allow']}"
    elif error.status_code == 404:
        message = _why_missing(
            call.path, [route.path for route in request.app.routes if "{" not in route.path]
        )
    return error_response(ApiError(error.status_code, message), call, error.headers)


def _why_missing(path: str, paths: Collection[str]) -> str:
    for pattern, settings in _SETTINGS.items():
        if re.fullmatch(pattern, path.rstrip("/")):
            return f"the route {brief(path)} is off; start the server with {settings}"
    return f"this server has no route {brief(path)}; {_advice(path[-_MAX_PATH_CHARS:].rstrip('/'), paths)}"


def _advice(path: str, paths: Collection[str]) -> str:
    for pattern, replacement in _REPLACEMENTS.items():
        if re.fullmatch(pattern, path):
            return replacement
    # Clients append their own path to a base URL, which ends in /v1 for OpenAI's and not for Anthropic's.
    if f"/v1{path}" in paths:
        return f"did you mean /v1{path}? Add /v1 to the client's base URL"
    if known := max((known for known in paths if path.endswith(known)), key=len, default=None):
        extra = path.removesuffix(known)
        proxy = "" if extra == "/v1" else ", or give a proxy's prefix as --root-path"
        return f"did you mean {known}? Take {brief(extra)} out of the client's base URL{proxy}"
    if close := difflib.get_close_matches(path, paths, n=1, cutoff=0.85):
        return f"did you mean {close[0]}?"
    return "GET /openapi.json lists its routes"
