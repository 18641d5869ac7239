"""A conversation as chat templates take it, and the rewrites that get all of it past a template's rules."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hpu_mm.chat.tool_formats import ToolCall, ToolFormat


class MediaPart(NamedTuple):
    kind: str
    source: Any  # not loaded yet


class Turn(NamedTuple):
    role: str
    parts: Sequence[str | MediaPart] = ()
    calls: Sequence[Mapping[str, Any]] = ()  # in OpenAI's form, with the arguments parsed
    extras: Mapping[str, Any] = {}  # the message's other keys, such as `tool_call_id`

    @property
    def media(self) -> list[MediaPart]:
        return [part for part in self.parts if isinstance(part, MediaPart)]

    @property
    def is_result(self) -> bool:
        return self.role in ("tool", "ipython")


def exchanges(turns: Sequence[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each turn, with the results that follow its calls."""
    index = 0
    while index < len(turns):
        end = index + 1
        while turns[index].calls and end < len(turns) and turns[end].is_result:
            end += 1
        yield turns[index], list(turns[index + 1 : end])
        index = end


def with_results_in_order(turns: Sequence[Turn]) -> list[Turn]:
    """Templates print no ids, so only its place tells a model which call a result answers."""
    ordered = []
    for turn, results in exchanges(turns):
        by_call, unmatched = _match(turn, results)
        ordered += [turn, *(result for own in by_call for result in own), *unmatched]
    return ordered


def with_one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    rewritten = []
    for turn, results in exchanges(turns):
        by_call, unmatched = _match(turn, results)
        for index, (call, own) in enumerate(zip(turn.calls, by_call, strict=True)):
            rewritten += [turn._replace(parts=() if index else turn.parts, calls=[call]), *own]
        rewritten += unmatched if turn.calls else [turn]
    return rewritten


def _match(turn: Turn, results: list[Turn]) -> tuple[list[list[Turn]], list[Turn]]:
    """The results of each call, and those of none. Without distinct ids, they are matched by order."""
    places = {str(call.get("id")): index for index, call in enumerate(turn.calls)}
    by_call: list[list[Turn]] = [[] for _ in turn.calls]
    unmatched: list[Turn] = []
    for index, result in enumerate(results):
        place = places.get(str(result.extras.get("tool_call_id")), len(by_call))
        if len(places) < len(turn.calls) or "tool_call_id" not in result.extras:
            place = index
        (by_call[place] if place < len(by_call) else unmatched).append(result)
    return by_call, unmatched


def with_text_before_calls(turns: Sequence[Turn]) -> list[Turn]:
    """In a turn of its own."""
    rewritten = []
    for turn in turns:
        if turn.calls and any(turn.parts):
            rewritten += [turn._replace(calls=()), turn._replace(parts=())]
        else:
            rewritten.append(turn)
    return rewritten


def with_calls_as_text(turns: Sequence[Turn], form: ToolFormat) -> list[Turn]:
    rewritten = []
    for turn in turns:
        if turn.calls:
            written = "\n".join(form.write(ToolCall(**call["function"])) for call in turn.calls)
            turn = Turn(turn.role, _joined(turn.parts, [written], gap="\n"))
        elif turn.is_result:
            before, after = form.around_result
            turn = Turn("user", _joined([before], turn.parts, [after], gap=""))
        rewritten.append(turn)
    return rewritten


def with_instructions(turns: Sequence[Turn], text: str) -> list[Turn]:
    """At the start of the first turn that is not the model's."""
    index = next((i for i, turn in enumerate(turns) if turn.role in ("system", "user")), None)
    if index is None:
        return [Turn("user", [text]), *turns]
    return [
        *turns[:index],
        turns[index]._replace(parts=_joined([text], turns[index].parts, gap="")),
        *turns[index + 1 :],
    ]


def with_alternating_roles(turns: Sequence[Turn]) -> list[Turn]:
    """Neighbours of one role become one turn."""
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
    """Adds an empty turn where two of one role have only calls and results between them.

    Mistral's templates count neither when they check that the user and the assistant take turns.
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
    """After any system turn."""
    index = int(turns[0].role == "system")
    if index < len(turns) and turns[index].role == "user":
        return list(turns)
    return [*turns[:index], Turn("user"), *turns[index:]]


def _joined(*contents: Sequence[str | MediaPart], gap: str) -> list[str | MediaPart]:
    """Texts that meet become one part, so that no template puts its own gap between them."""
    groups: list[Any] = []  # each is a media part, or the texts that become one
    for content in contents:
        for index, part in enumerate(filter(None, content)):
            if isinstance(part, str) and not index and groups and isinstance(groups[-1], list):
                groups[-1].append(part)
            else:
                groups.append([part] if isinstance(part, str) else part)
    return [gap.join(group) if isinstance(group, list) else group for group in groups]
