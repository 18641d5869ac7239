"""Holds the argument schemas of OpenAI's built-in tools, which OpenAI's own models know from training.

No schema has a `$ref`, because some chat templates do not print those.
"""

from hpu_mm.chat.tool_formats import object_of, one_of
from hpu_mm.server.http.replies import Json

_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_POINT = {"x": _INTEGER, "y": _INTEGER}


_POINTER_ACTIONS: dict[str, Json] = {
    "click": {**_POINT, "button": one_of("left", "right", "wheel", "back", "forward")},
    "double_click": _POINT,
    "move": _POINT,
    "scroll": {**_POINT, "scroll_x": _INTEGER, "scroll_y": _INTEGER},
    "drag": {"path": {"type": "array", "items": object_of(_POINT), "minItems": 2}},
}
_OTHER_ACTIONS: dict[str, Json] = {
    "keypress": {"keys": _TEXTS},
    "type": {"text": _TEXT},
    "screenshot": {},
    "wait": {},
}
_ACTIONS = [
    *(object_of({"type": one_of(name), **needs}, keys=_TEXTS) for name, needs in _POINTER_ACTIONS.items()),
    *(object_of({"type": one_of(name), **needs}) for name, needs in _OTHER_ACTIONS.items()),
]
# The description repeats the actions, for a chat template that does not print `anyOf`.
_ACTION_LIST = ", ".join(
    f"{name}({', '.join(needs)})" for name, needs in (_POINTER_ACTIONS | _OTHER_ACTIONS).items()
)

COMPUTER_USE = (
    "Operates a computer's mouse and keyboard, and returns a screenshot. An action is an object with a type "
    f"and that type's keys: {_ACTION_LIST}. Coordinates are pixels from the screenshot's top left corner."
)
ONE_ACTION = object_of({"action": {"type": "object", "anyOf": _ACTIONS}})
ACTIONS = object_of(
    {"actions": {"type": "array", "items": {"type": "object", "anyOf": _ACTIONS}, "minItems": 1}}
)
SHELL = object_of({"commands": _TEXTS}, timeout_ms=_INTEGER, max_output_length=_INTEGER)
LOCAL_SHELL = object_of({"command": _TEXTS}, working_directory=_TEXT, timeout_ms=_INTEGER)
PATCH = object_of(
    {
        "operation": {
            "type": "object",
            "anyOf": [
                object_of({"type": one_of("create_file", "update_file"), "path": _TEXT, "diff": _TEXT}),
                object_of({"type": one_of("delete_file"), "path": _TEXT}),
            ],
        }
    }
)
# Every schema above lists its keys in this order, in which the model therefore writes them.
KEY_ORDER = (
    *("type", "x", "y", "button", "scroll_x", "scroll_y", "path", "keys", "text", "diff"),
    *("commands", "command", "working_directory", "timeout_ms", "max_output_length"),
)
