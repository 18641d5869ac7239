"""This module holds a conversation as turns, and the rewrites that fit it to a chat template's rules.

`rewriting.py` decides which rewrites a template needs. Each rewrite returns a new list of turns.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hpu_mm.chat.tool_formats import ToolCall, ToolFormat, as_object

_REASONING_KEYS = ("reasoning", "reasoning_content")


class MediaPart(NamedTuple):
    """A media part is an image, a video or an audio clip in a message, before it is loaded."""

    kind: str
    source: Any  # the URL, path, bytes or object that the item will be loaded from


class Turn(NamedTuple):
    """A turn is one message of a conversation: its role, its text and media parts, and its tool calls."""

    role: str
    parts: Sequence[str | MediaPart] = ()
    calls: Sequence[Mapping[str, Any]] = ()  # tool calls in OpenAI's form, with their arguments parsed
    extras: Mapping[str, Any] = {}  # the message's other keys, such as `tool_call_id`
    is_listed: bool = False  # True if the message's content was a list of parts, and not a string

    @property
    def media(self) -> list[MediaPart]:
        return [part for part in self.parts if isinstance(part, MediaPart)]

    @property
    def is_result(self) -> bool:
        """Returns whether this turn is a tool's result. Llama names that role "ipython"."""
        return self.role in ("tool", "ipython")


def exchanges(turns: Sequence[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Yields each turn together with the tool results that follow its calls, which are not yielded again."""
    index = 0
    while index < len(turns):
        end = index + 1
        while turns[index].calls and end < len(turns) and turns[end].is_result:
            end += 1
        yield turns[index], list(turns[index + 1 : end])
        index = end


def with_results_in_order(turns: Sequence[Turn]) -> list[Turn]:
    """Sorts each turn's tool results into the order of its calls.

    Templates print no call ids, so only a result's position tells the model which call it answers.
    """
    ordered = []
    for turn, results in exchanges(turns):
        by_call, unmatched = _match(turn, results)
        ordered += [turn, *(result for group in by_call for result in group), *unmatched]
    return ordered


def with_one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Splits a turn with parallel tool calls into one turn per call, each followed by its results."""
    rewritten = []
    for turn, results in exchanges(turns):
        by_call, unmatched = _match(turn, results)
        for index, (call, call_results) in enumerate(zip(turn.calls, by_call, strict=True)):
            rewritten += [turn._replace(parts=() if index else turn.parts, calls=[call]), *call_results]
        rewritten += unmatched if turn.calls else [turn]
    return rewritten


def _match(turn: Turn, results: list[Turn]) -> tuple[list[list[Turn]], list[Turn]]:
    """Returns the tool results grouped by the turn's calls, and the results that belong to no call.

    Results are matched by `tool_call_id`, or by their order if the ids are missing or not distinct.
    """
    places = {str(call.get("id")): index for index, call in enumerate(turn.calls)}
    by_call: list[list[Turn]] = [[] for _ in turn.calls]
    unmatched: list[Turn] = []
    for index, result in enumerate(results):
        place = places.get(str(result.extras.get("tool_call_id")), len(by_call))
        if len(places) < len(turn.calls) or "tool_call_id" not in result.extras:
            place = index
        (by_call[place] if place < len(by_call) else unmatched).append(result)
    return by_call, unmatched


def with_text_before_calls(turns: Sequence[Turn], only_media: bool = False) -> list[Turn]:
    """Splits a turn that has both text and tool calls into a turn of text and a turn of calls.

    Any reasoning stays with the text, which it came before. `only_media` splits only the turns with media.
    """
    rewritten = []
    for turn in turns:
        if turn.calls and any(turn.media if only_media else turn.parts):
            extras = {key: value for key, value in turn.extras.items() if key not in _REASONING_KEYS}
            rewritten += [turn._replace(calls=()), turn._replace(parts=(), extras=extras)]
        else:
            rewritten.append(turn)
    return rewritten


def with_object_arguments(turns: Sequence[Turn]) -> list[Turn]:
    """Puts each call's malformed arguments into an object, for a template that prints arguments by key."""

    def mended(call: Mapping[str, Any]) -> Mapping[str, Any]:
        return {
            **call,
            "function": {**call["function"], "arguments": as_object(call["function"]["arguments"])},
        }

    return [turn._replace(calls=list(map(mended, turn.calls))) for turn in turns]


def with_calls_as_text(turns: Sequence[Turn], form: ToolFormat) -> list[Turn]:
    """Writes tool calls as assistant text and tool results as user text, for a template without tools."""
    rewritten = []
    for turn in turns:
        if turn.calls:
            written = "\n".join(form.write(ToolCall(**call["function"])) for call in turn.calls)
            turn = Turn(turn.role, _joined(turn.parts, [written], gap="\n"))
        rewritten.append(_as_user_text(turn, form) if turn.is_result else turn)
    return rewritten


def with_lone_results_as_text(turns: Sequence[Turn], form: ToolFormat) -> list[Turn]:
    """Writes each tool result that follows no call as user text."""
    rewritten = []
    for turn, results in exchanges(turns):
        rewritten += [_as_user_text(turn, form) if turn.is_result else turn, *results]
    return rewritten


def _as_user_text(result: Turn, form: ToolFormat) -> Turn:
    before, after = form.around_result
    return Turn("user", _joined([before], result.parts, [after], gap=""))


def with_instructions(turns: Sequence[Turn], text: str) -> list[Turn]:
    """Puts `text` at the start of the first system or user turn, or into a new user turn if there is none."""
    index = next((i for i, turn in enumerate(turns) if turn.role in ("system", "user")), None)
    if index is None:
        return [Turn("user", [text]), *turns]
    return [
        *turns[:index],
        turns[index]._replace(parts=_joined([text], turns[index].parts, gap="")),
        *turns[index + 1 :],
    ]


def with_alternating_roles(turns: Sequence[Turn]) -> list[Turn]:
    """Merges consecutive turns of the same role into one, with a blank line between their texts.

    Tool results are never merged. A turn with tool calls absorbs the turns before it, but none after it.
    """
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and runs[-1][-1].role == turn.role and not (turn.is_result or runs[-1][-1].calls):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [
        run[-1]._replace(parts=_joined(*(turn.parts for turn in run), gap="\n\n")) if run[1:] else run[0]
        for run in runs
    ]


def with_blank_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Adds an empty turn of the other role between two user turns, or between two assistant turns.

    Tool calls and results between the two do not help, because Mistral's templates skip those when they check
    that the user and the assistant alternate.
    """
    padded = []
    last_role = None
    for turn in turns:
        if turn.role in ("user", "assistant") and not turn.calls:
            if turn.role == last_role:
                padded.append(Turn("assistant" if turn.role == "user" else "user"))
            last_role = turn.role
        padded.append(turn)
    return padded


def with_the_user_first(turns: Sequence[Turn]) -> list[Turn]:
    """Inserts an empty user turn unless the conversation, after any system turn, starts with the user."""
    index = int(turns[0].role == "system")
    if index < len(turns) and turns[index].role == "user":
        return list(turns)
    return [*turns[:index], Turn("user"), *turns[index:]]


def _joined(*contents: Sequence[str | MediaPart], gap: str) -> list[str | MediaPart]:
    """Concatenates lists of parts, and joins the texts that meet at their boundaries with `gap`.

    Such texts become one part, so that the template cannot put a separator of its choice between them.
    """
    groups: list[Any] = []  # Each group is a media part, or a list of texts that become one part.
    for content in contents:
        for index, part in enumerate(filter(None, content)):
            if isinstance(part, str) and not index and groups and isinstance(groups[-1], list):
                groups[-1].append(part)
            else:
                groups.append([part] if isinstance(part, str) else part)
    return [gap.join(group) if isinstance(group, list) else group for group in groups]
