"""This module adapts a conversation to a model's chat template, so that all of it reaches the prompt.

Chat templates drop, misprint or refuse much of what OpenAI's API allows. A conversation is rewritten only
where `TemplateRules` says that the template would fail, so one that the template supports is rendered exactly
as transformers renders it.
"""

import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from hpu_mm.chat import conversation
from hpu_mm.chat.conversation import Turn
from hpu_mm.chat.template_rules import TemplateRules
from hpu_mm.chat.tool_formats import ToolFormat


def rewritten(turns: Sequence[Turn], tools: Any, rules: TemplateRules, form: ToolFormat) -> list[Turn]:
    """Rewrites the turns into a form that the chat template prints completely.

    If the template cannot print `tools`, they are described in a turn's text. A turn with a role that it
    drops becomes a user turn. One case is left to `without_dropped_texts`: text beside a tool call that
    cannot get a separate turn.
    """
    turns = conversation.with_results_in_order(turns)
    if any(turn.calls or turn.is_result for turn in turns):
        has_texts = any(turn.calls and any(turn.parts) for turn in turns)
        drops_texts = has_texts and not rules.prints_text_beside_calls
        can_restore = rules.tags_calls(form) and not any(turn.calls and turn.media for turn in turns)
        if not rules.prints_calls or (
            _breaks_alternation(turns) and not (rules.allows_repeated_roles or can_restore)
        ):
            turns = conversation.with_calls_as_text(turns, form)
        if any(len(turn.calls) > 1 for turn in turns) and not rules.prints_several_calls:
            turns = conversation.with_one_call_a_turn(turns)
        if drops_texts and rules.allows_repeated_roles:
            turns = conversation.with_text_before_calls(turns)
        elif has_texts and rules.prints_text_after_results:
            # Media that is printed after the results would have its placeholders in the wrong order.
            turns = conversation.with_text_before_calls(turns, only_media=True)
        if not rules.prints_malformed_arguments:
            turns = conversation.with_object_arguments(turns)
        if rules.allows_repeated_roles and not rules.prints_lone_results:
            turns = conversation.with_lone_results_as_text(turns, form)
    if tools and not rules.prints_tools:
        turns = conversation.with_instructions(turns, form.instructions(tools))
    turns = [
        turn if _is_printed(turn, index, turns[-1], rules) else turn._replace(role="user")
        for index, turn in enumerate(turns)
    ]
    if not rules.allows_repeated_roles:
        turns = conversation.with_the_user_first(conversation.with_alternating_roles(turns))
        return conversation.with_blank_turns(turns) if rules.tags_calls(form) else turns
    lacks_a_user = all(turn.role != "user" for turn in turns) and rules.needs_a_user
    if lacks_a_user or (tools and rules.prints_tools and rules.tools_need_a_user):
        return conversation.with_the_user_first(turns)
    return turns


def without_dropped_texts(
    turns: list[Turn], rules: TemplateRules, form: ToolFormat
) -> tuple[list[Turn], Callable[[str], str]]:
    """Preserves the text beside a tool call, where the template drops it and allows no extra turn for it.

    A template that prints such text after the results would end the turn that the model has to continue, so
    the text of that last turn is treated likewise.

    Returns the turns without those texts and with a marker in the name of each such call. Also returns a
    function that takes the rendered prompt, removes the markers, and puts each text back before its call's
    tag, where the model wrote it.
    """
    texts = {index: turn.parts for index, turn in enumerate(turns) if turn.calls and any(turn.parts)}
    if texts and rules.prints_text_beside_calls:
        last, results = list(conversation.exchanges(turns))[-1]
        index = len(turns) - len(results) - 1
        is_moved = results and index in texts and not last.media and rules.tags_calls(form)
        texts = {index: texts[index]} if is_moved and rules.prints_text_after_results else {}
    if not texts:
        return turns, str
    marker = uuid.uuid4().hex
    turns = list(turns)
    for index in texts:
        first, *others = turns[index].calls
        function = {**first["function"], "name": f"{marker}{index}x{first['function']['name']}"}
        turns[index] = turns[index]._replace(parts=(), calls=[{**first, "function": function}, *others])

    def restore(prompt: str) -> str:
        *pieces, last = re.split(rf"{marker}(\d+)x", prompt)
        restored = []
        for stretch, index in zip(pieces[::2], pieces[1::2], strict=True):
            before, tag, after = stretch.rpartition(form.opening.split()[0])
            parts = texts.pop(int(index), ())  # A template may print the name again with the result.
            restored += [before, "\n".join(map(str, parts)), tag, after]
        return "".join([*restored, last])

    return turns, restore


def _breaks_alternation(turns: Sequence[Turn]) -> bool:
    """Returns whether tool calls or results stand anywhere but between a question and its answer.

    A template that requires alternating roles does not count calls and results as turns, so it accepts them
    only there, and only without text beside a call.
    """
    befores = [Turn("system"), *turns]
    return any(
        (turn.calls and (any(turn.parts) or before.role == "assistant"))
        or (before.calls and not turn.is_result)
        or (before.is_result and not (turn.is_result or turn.role == "assistant"))
        or (turn.is_result and not (before.calls or before.is_result))
        for before, turn in zip(befores, turns, strict=False)
    )


def _is_printed(turn: Turn, index: int, last: Turn, rules: TemplateRules) -> bool:
    """Returns whether the template prints this turn under its role, at this index of the conversation."""
    if turn.role in ("user", "assistant", "tool"):
        return True
    if turn.role == "system" and index == 0:
        return rules.prints_system and (
            last.role in ("user", "system") or rules.prints_system_before_any_turn
        )
    return rules.prints_role(turn.role if turn.role in ("system", "ipython") else "narrator")
