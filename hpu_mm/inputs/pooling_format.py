"""Writes an embedder's or a reranker's prompt in the format that its checkpoint declares.

The tokens are those that sentence-transformers makes. A chat is never rewritten to suit the template, since
a model that pools was trained on one exact format. A chat that the template cannot print is refused.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from hpu_mm.chat.conversation import Turn
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.loading.pooling import Pooling
from hpu_mm.models.prompts import Prompter
from hpu_mm.utils.validation import brief

# A model that was trained without a chat template gets its instruction and its text joined directly.
_BARE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# Many text embedders write a task into their query prompt in this way.
_TASK_PROMPT = re.compile(r"(Instruct: ).*(\nQuery: ?)", re.DOTALL)
_SIDES = ("query", "document")  # These are a reranker's roles, and the names of an embedder's prompts.


class PoolingFormat:
    """A pooling format adds the instruction to an input's turns, renders them, and tokenizes the text."""

    def __init__(self, pooling: Pooling, prompter: Prompter, default_options: Mapping[str, Any]) -> None:
        """Raises `ConfigError` if the chat template cannot print the model's plainest input."""
        self._declared = declared = pooling.format
        self._prompter = prompter
        self._default_options = default_options
        self._tokenizer = tokenizer = prompter.tokenizer
        self._roles = _SIDES if pooling.task == "score" else ("user",)
        stored = next(iter(tokenizer.chat_templates), _BARE)
        self._template = stored if tokenizer.is_template_given else declared.template or stored
        self.wraps_text = declared.wraps_text or tokenizer.is_template_given
        # The tokenizer may put special tokens around a text. An embedder often pools the one at the end.
        plain, marked = tokenizer.encode("a"), tokenizer.encode("a", add_start=True)
        start = marked.index(plain[0])
        self._before, self._after = marked[:start], marked[start + len(plain) :]
        options = self.options({}, is_chat=False)
        try:
            self._sample = self.render(self.instructed(self.plain_turns(), options), options)
        except RequestError as error:
            raise ConfigError(f"this model cannot {pooling.task} as it is set up: {error}") from None

    def plain_turns(self) -> list[Turn]:
        """Returns the model's plainest input: a text, or a query and a document."""
        return [Turn(role, ["a"]) for role in self._roles]

    def instructed(
        self, turns: list[Turn], options: Mapping[str, Any], prompt_name: Any = None, instruction: Any = None
    ) -> list[Turn]:
        """Returns the turns after a system turn with the instruction, the named prompt or the default one.

        A chat's own system turn takes the place of the default prompt. As in vLLM, a user's own template in
        `options` gets no default prompt either, since such a template has its own.
        """
        prompts = self._declared.prompts
        if not isinstance(instruction, str | None):
            raise RequestError(f"instruction must be a string, not {brief(instruction)}")
        if (prompt_name is not None) + (instruction is not None) + (turns[0].role == "system") > 1:
            raise RequestError("give only one of prompt_name, instruction and a system message")
        if turns[0].role == "system":
            return turns
        if prompt_name is not None and prompt_name not in list(prompts):
            # Search code names these two for every model, and sentence-transformers allows both for any.
            if prompt_name not in _SIDES:
                names = ", ".join(dict.fromkeys((*_SIDES, *prompts)))
                raise RequestError(f"this model has no prompt named {brief(prompt_name)}; use one of {names}")
            # A model with a prompt for only one side has none for the other, whatever its default is.
            if prompts.keys() & _SIDES:
                return turns
            prompt_name = None
        if instruction is None:
            is_declared = options["chat_template"] in (self._template, _BARE)
            is_declared &= not self._tokenizer.is_template_given
            instruction = prompts.get(prompt_name, self._declared.default_prompt if is_declared else "")
        return [Turn("system", [instruction]), *turns] if instruction else turns

    def options(self, given: Mapping[str, Any], is_chat: bool) -> dict[str, Any]:
        """Returns the template and its variables: the request's, else the engine's, else the checkpoint's."""
        uses_template = self.wraps_text or (is_chat and self._declared.takes_chats)
        options = {"chat_template": self._template if uses_template else _BARE}
        options |= {**self._declared.template_options, **self._default_options}
        options |= {name: value for name, value in given.items() if value is not None}
        return options | ({"add_generation_prompt": False} if options.get("continue_final_message") else {})

    def render(self, turns: Sequence[Turn], options: Mapping[str, Any]) -> str:
        if options["chat_template"] is _BARE:
            if [turn.role for turn in turns] not in (["user"], ["system", "user"]):
                raise RequestError(
                    "this model declares no chat template; send a text or one user message, "
                    "or give chat_template"
                )
            turns = list(map(self._as_query_prompt, turns))
        return self._prompter.render_unchanged(turns, options)

    def adds_special_tokens(self, options: Mapping[str, Any]) -> bool:
        """Tells whether the tokenizer's special tokens go around a text that was rendered with `options`.

        In transformers, a multimodal processor adds them to a rendered chat, and a tokenizer does not.
        """
        if self._declared.add_special_tokens is not None:
            return self._declared.add_special_tokens
        return options["chat_template"] is _BARE or bool(self._prompter.placeholders)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        token_ids = self._prompter.encode(text, add_start=False)
        if not add_special_tokens:
            return token_ids
        has_start = token_ids[: len(self._before)] == self._before
        return [*(() if has_start else self._before), *token_ids, *self._after]

    def is_rendered(self, start: str, end: str) -> bool:
        """Tells whether a client has applied the template to the text that has this start and this end."""
        markers = self._turn_markers
        return len(markers) > 1 and start.startswith(markers[0]) and markers[1] in end

    def truncated(
        self, token_ids: list[int], keep: int, side: str | None, turns: list[Turn], options: Mapping[str, Any]
    ) -> list[int]:
        """Returns `keep` of the tokens, cutting only the last turn, not counting an empty assistant turn.

        The tokens around that turn's content are found by rendering `turns` with two different fillers there.
        They hold the instruction, any query, the template's tail and the pooled token.
        """
        counted = (index for index, turn in enumerate(turns) if turn.role != "assistant" or any(turn.parts))
        last = max(counted, default=0)
        filled = ([*turns[:last], turns[last]._replace(parts=[x]), *turns[last + 1 :]] for x in "ab")
        adds = self.adds_special_tokens(options) or self._after == token_ids[-len(self._after) :]
        prompts = [token_ids, *(self.encode(self.render(chat, options), adds) for chat in filled)]
        head = _common_length(prompts)
        tail = _common_length([prompt[::-1] for prompt in prompts])
        if head + tail >= keep:
            raise RequestError(
                f"a prompt of {keep} tokens has no room for its last text, as what surrounds that text takes "
                f"{head + tail}; raise truncate_prompt_tokens, or shorten the instruction or the query"
            )
        front = head if side == "left" else keep - tail
        return token_ids[:front] + token_ids[len(token_ids) - (keep - front) :]

    @cached_property
    def _turn_markers(self) -> list[str]:
        """Returns the special tokens in a rendered input, in order, if the template starts with one."""
        special = self._tokenizer.special_ids
        found = sorted((text for text in special if text in self._sample), key=self._sample.index)
        return found if found and self._sample.startswith(found[0]) else []

    def _as_query_prompt(self, turn: Turn) -> Turn:
        """Words a system turn's bare task as the model's query prompt words its own."""
        form = _TASK_PROMPT.fullmatch(self._declared.prompts.get("query", ""))
        if not form or turn.role != "system" or turn.media:
            return turn
        task = "\n".join(map(str, turn.parts))
        is_whole = not task or task.startswith(form[1]) or task in self._declared.prompts.values()
        return turn if is_whole else turn._replace(parts=[form[1] + task + form[2]])


def _common_length(prompts: Sequence[Sequence[int]]) -> int:
    """Returns the number of tokens with which all the prompts start."""
    columns = enumerate(zip(*prompts, strict=False))
    return next((index for index, column in columns if len(set(column)) > 1), min(map(len, prompts)))
