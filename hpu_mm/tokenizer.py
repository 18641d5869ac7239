"""The checkpoint's tokenizer and chat template."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import transformers
from tokenizers import decoders

from hpu_mm.checkpoint import Checkpoint
from hpu_mm.errors import ModelError, RequestError


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            self.reference = transformers.AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=False
            )
        except Exception as error:  # the type depends on the file and on the release
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"the tokenizer of {checkpoint.name} does not load ({reason}); restore it"
            ) from error
        if len(self.reference) <= len(self.reference.all_special_ids):  # transformers 5 makes up an empty one
            raise ModelError(f"{checkpoint.name} has no tokenizer.json; restore it")
        self._backend = self.reference.backend_tokenizer
        self._token_texts = {
            skip: cache(lambda token, skip=skip: self.decode([token], skip)) for skip in (False, True)
        }
        self.reference.model_max_length = 2**62  # we check lengths ourselves, so it need not warn
        # A multimodal model's own template is its processor's.
        self._template = checkpoint.read_json("chat_template.json").get("chat_template")
        self.has_chat_template = bool(self._template or self.reference.chat_template)

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.reference.get_vocab()))

    def template_lists_tools(self, options: Mapping[str, Any]) -> bool:
        return "tools" in str(options.get("chat_template") or self._template or self.reference.chat_template)

    def encode(self, text: str, add_start: bool = False) -> list[int]:
        """With `add_start`, the start token is added unless the text has it already."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"character {error.start} of its text is not valid Unicode; remove it"
            ) from None
        start = self.reference.bos_token
        return self.reference.encode(text, add_special_tokens=add_start and not (start and start in text))

    def token_id(self, token: str) -> int:
        if len(ids := self.encode(token)) != 1:
            raise ModelError(f"the tokenizer has no token {token}; restore the model's tokenizer.json")
        return ids[0]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        # Without transformers' slow wrapper, as the step loop calls this for every token.
        return self._backend.decode(token_ids, skip_special_tokens)

    def token_text(self, skip_special_tokens: bool) -> Callable[[int], str] | None:
        """A cached lookup, or None where a token's text depends on the one before."""
        is_bytes = isinstance(self._backend.decoder, decoders.ByteLevel)
        return self._token_texts[skip_special_tokens] if is_bytes else None

    def render(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        template = options.get("chat_template") or self._template
        if not (template or self.has_chat_template):
            raise RequestError("this model has no chat template; pass chat_template, or use generate")
        try:
            return self.reference.apply_chat_template(
                messages, **{**options, "chat_template": template, "tokenize": False}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template refused the messages: {error}") from error
