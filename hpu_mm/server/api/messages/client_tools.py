"""Describes the tools that Anthropic defines and that the client runs, such as bash and the computer.

A request names such a tool only by its type, because Anthropic's models know its schema. Other models need
the schema in the prompt. The names of the arguments are Anthropic's, which the client's code reads.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpu_mm.chat.tool_formats import object_of, one_of
from hpu_mm.server.http.replies import Json


class Definition(NamedTuple):
    """A definition tells the model what one tool or action does, and which arguments it takes."""

    description: str
    required: Mapping[str, Json] = {}  # the schema of each argument that the model must give
    optional: Mapping[str, Json] = {}
    is_default: bool = True  # False for a toolset's member that the request must enable

    @property
    def schema(self) -> Json:
        return object_of(self.required, **self.optional)


def _of(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _integers(count: int, description: str) -> Json:
    return _of("array", description) | {"items": {"type": "integer"}, "minItems": count, "maxItems": count}


def _with_actions(opening: str, key: str, actions: dict[str, Definition]) -> Definition:
    """Joins several actions into one tool, whose argument `key` names the action."""

    def line(name: str, action: Definition) -> str:
        takes = [*action.required, *(f"optionally {argument}" for argument in action.optional)]
        return f"- {name}: {action.description}" + f" Takes {', '.join(takes)}." * bool(takes)

    description = "\n".join([opening, *(line(name, action) for name, action in actions.items())])
    arguments = {name: x for action in actions.values() for name, x in action.schema["properties"].items()}
    return Definition(description, {key: one_of(*actions)}, arguments)


_BASH = Definition(
    "Runs a command in a bash shell, which keeps its directory and variables from call to call.",
    optional={
        "command": _of("string", "The command to run. Give it unless you restart the shell."),
        "restart": _of("boolean", "True starts a new shell."),
    },
)

_PATH = {"path": _of("string", "The absolute path of the file or directory.")}
_LINE = {"insert_line": _of("integer", "The line after which to insert, or 0 for the top of the file.")}
_NEW = {"new_str": _of("string", "The new text.")}
_FILE_COMMANDS = {
    "view": Definition(
        "Shows a file with line numbers, or lists a directory.",
        _PATH,
        {"view_range": _integers(2, "The first and the last line, counted from 1. A last of -1 is the end.")},
    ),
    "create": Definition("Writes a new file.", _PATH | {"file_text": _of("string", "The file's content.")}),
    "str_replace": Definition(
        "Replaces old_str with new_str.",
        _PATH | {"old_str": _of("string", "Text that stands exactly once in the file.")} | _NEW,
    ),
    "insert": Definition("Inserts lines.", _PATH | _LINE | {"insert_text": _of("string", "The new lines.")}),
}
_OLDER_FILE_COMMANDS = _FILE_COMMANDS | {"insert": Definition("Inserts lines.", _PATH | _LINE | _NEW)}
_EDITS = "Views, creates and edits text files. The commands are:"
_EDITOR_WITH_UNDO = _with_actions(
    _EDITS, "command", _OLDER_FILE_COMMANDS | {"undo_edit": Definition("Undoes a file's last edit.", _PATH)}
)
_MEMORY = _with_actions(
    "Keeps notes that outlast this conversation, as files under /memories. View that directory before you "
    "begin a task, and record your progress there. The commands are:",
    "command",
    _FILE_COMMANDS
    | {
        "delete": Definition("Deletes a file or a directory.", _PATH),
        "rename": Definition(
            "Moves a file or a directory.",
            {"old_path": _of("string", "The present path."), "new_path": _of("string", "The new path.")},
        ),
    },
)
FIXED_TOOLS = {  # These tools have no settings. The key is a tool's type.
    **dict.fromkeys(("bash_20241022", "bash_20250124"), _BASH),
    **dict.fromkeys(("text_editor_20241022", "text_editor_20250124"), _EDITOR_WITH_UNDO),
    "text_editor_20250429": _with_actions(_EDITS, "command", _OLDER_FILE_COMMANDS),
    "text_editor_20250728": _with_actions(_EDITS, "command", _FILE_COMMANDS),
    "memory_20250818": _MEMORY,
}

_POINT = {"coordinate": _integers(2, "The point [x, y], in pixels from the screen's top left corner.")}
_TEXT = {"text": _of("string", 'Text to type, or keys to press or hold, such as "Return" or "ctrl+s".')}
_SECONDS = {"duration": _of("integer", "The time in seconds.")}
_REPEAT = {"repeat": _of("integer", "How often to press the keys.")}
_DIRECTION = {"scroll_direction": one_of("up", "down", "left", "right")}
_AMOUNT = {"scroll_amount": _of("integer", "The distance in steps of the mouse wheel.")}
_REGION = {"region": _integers(4, "The rectangle [left, top, right, bottom], in pixels.")}
_CLICKS = {
    "left_click": "Clicks the left mouse button.",
    "right_click": "Clicks the right mouse button.",
    "middle_click": "Clicks the middle mouse button.",
    "double_click": "Clicks the left mouse button twice.",
    "triple_click": "Clicks the left mouse button three times.",
}
# In the first version, a click or a drag begins wherever the pointer is.
_ACTIONS_2024 = {
    "screenshot": Definition("Takes a picture of the screen."),
    "key": Definition("Presses a key or a combination of keys.", _TEXT),
    "type": Definition("Types a text.", _TEXT),
    "cursor_position": Definition("Tells where the pointer is."),
    "mouse_move": Definition("Moves the pointer.", _POINT),
    "left_click_drag": Definition("Drags from the pointer to a point.", _POINT),
    **{name: Definition(does) for name, does in _CLICKS.items() if name != "triple_click"},
}
_ACTIONS_2025 = _ACTIONS_2024 | {
    **{name: Definition(does, optional=_POINT | _TEXT) for name, does in _CLICKS.items()},
    "left_click_drag": Definition(
        "Drags from one point to another.",
        {"start_coordinate": _integers(2, "The point [x, y] at which a drag begins.")} | _POINT,
    ),
    "left_mouse_down": Definition("Presses the left mouse button, and holds it."),
    "left_mouse_up": Definition("Releases the left mouse button."),
    "scroll": Definition("Turns the mouse wheel.", _DIRECTION | _AMOUNT, _POINT | _TEXT),
    "hold_key": Definition("Holds keys down for a time.", _TEXT | _SECONDS),
    "wait": Definition("Waits for a time.", _SECONDS),
}
_ZOOM = {"zoom": Definition("Takes an enlarged picture of a part of the screen.", _REGION)}
COMPUTERS = {
    "computer_20241022": _ACTIONS_2024,
    "computer_20250124": _ACTIONS_2025,
    "computer_20251124": _ACTIONS_2025,
}


def computer(kind: str, size: Sequence[int | None], can_zoom: bool) -> Definition:
    """Returns the computer tool of this type, for a screen of this width and height."""
    opening = (
        f"Works a computer with mouse and keyboard. Its screen is {size[0]} pixels wide and {size[1]} high. "
        "Take a screenshot to find a point before you click it. The actions are:"
    )
    return _with_actions(opening, "action", COMPUTERS[kind] | (_ZOOM if can_zoom else {}))


_XY = {"x": {"type": "integer"}, "y": {"type": "integer"}}
_AT_POINT = Definition("", {"type": one_of("coordinate")} | _XY).schema
_AT_ELEMENT = Definition("", {"type": one_of("ref"), "ref": {"type": "string"}}).schema
_ELEMENT = {"target": _AT_ELEMENT}
# Gemma 4's chat template does not print anyOf, so the description repeats the choices.
_EITHER = 'An object with the type "coordinate", x and y, or with the type "ref" and a ref.'
_PLACE = {"target": {"description": _EITHER, "anyOf": [_AT_POINT, _AT_ELEMENT]}}
_TAB = {"tab_id": _of("string", "The tab's id.")}
_STRINGS = {"type": "array", "items": {"type": "string"}}
_PAGE_ACTIONS = {  # Each of these also takes the id of a tab other than the active one.
    "navigate": Definition("Opens a page.", {"url": _of("string", 'A URL, "back", "forward" or "reload".')}),
    "screenshot": Definition("Takes a picture of the page's visible part."),
    "zoom": Definition("Takes an enlarged picture of a part of the page.", _REGION),
    "read_page": Definition(
        "Lists the page's elements, each with the ref that other tools take as a target.",
        optional={"filter": one_of("all", "interactive"), "depth": {"type": "integer"}}
        | {"ref": _of("string", "The element whose content to list.")},
    ),
    "find": Definition("Finds the refs of elements.", {"query": _of("string", "The elements, in words.")}),
    "get_page_text": Definition("Returns the page's text."),
    **{
        name: Definition(does, _PLACE, {"modifiers": _of("string", 'Keys to hold, such as "shift".')})
        for name, does in _CLICKS.items()
    },
    "hover": Definition("Rests the pointer on a point or an element.", _PLACE),
    "mouse_move": Definition("Moves the pointer.", {"target": _AT_POINT}),
    "left_mouse_down": Definition("Presses the left mouse button, and holds it.", {"target": _AT_POINT}),
    "left_mouse_up": Definition("Releases the left mouse button.", {"target": _AT_POINT}),
    "left_click_drag": Definition("Drags between two points.", {"from": _AT_POINT, "target": _AT_POINT}),
    "scroll": Definition("Turns the mouse wheel.", {"target": _AT_POINT} | _DIRECTION, _AMOUNT),
    "scroll_to": Definition("Scrolls until an element is visible.", _ELEMENT),
    "key": _ACTIONS_2025["key"]._replace(optional=_REPEAT),
    **{name: _ACTIONS_2025[name] for name in ("type", "hold_key", "wait")},
    "form_input": Definition(
        "Fills in a field of a form.",
        _ELEMENT | {"value": {"type": ["string", "boolean"]}},
    ),
    "file_upload": Definition(
        "Chooses files for a field.", _ELEMENT, {"paths": _STRINGS, "document_ids": _STRINGS}, False
    ),
    "read_console": Definition("Returns the console's new messages.", is_default=False),
    "read_network": Definition("Returns the page's new network requests.", is_default=False),
    "javascript_exec": Definition(
        "Runs JavaScript in the page.", {"text": _of("string", "The code.")}, is_default=False
    ),
}
TOOLSETS = {  # A toolset offers each of its members as a tool of its own.
    "computer_toolset_20260801": _ACTIONS_2025 | _ZOOM | {"key": _PAGE_ACTIONS["key"]},
    "browser_toolset_20260801": {
        **{name: x._replace(optional={**x.optional, **_TAB}) for name, x in _PAGE_ACTIONS.items()},
        "list_tabs": Definition("Lists the open tabs."),
        "new_tab": Definition("Opens an empty tab."),
        "switch_tab": Definition("Makes a tab the active one.", _TAB),
        "close_tab": Definition("Closes a tab.", _TAB),
    },
}
