"""This module runs the prompter and the parsers of Qwen3.5 and Gemma 4 on a tokenizer, without a model."""

import json
from itertools import accumulate

from hpu_mm import CompletionOutput, SamplingParams
from hpu_mm.chat.thinking import Thinking
from hpu_mm.engine.detokenizer import Detokenizer
from hpu_mm.inputs.messages import parse_chat
from hpu_mm.loading.checkpoint import Repository
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.prompts import Prompter
from hpu_mm.multimodal.sources import Origin
from hpu_mm.request import Request
from hpu_mm.server.api.bodies import ChatBody
from hpu_mm.server.api.events import AnswerParser, join_events
from tests.support.checkpoints import reasoning_templates as templates

TEMPLATES = {
    "qwen3.5": templates.QWEN3_5,
    "qwen3.5-small": templates.QWEN3_5_SMALL,
    "gemma4": templates.GEMMA4,
    "gemma4-e": templates.GEMMA4_E,
}
QUESTION = [{"role": "user", "content": "go"}]


def write_tokenizer(name, folder, template=None):
    write = templates.write_gemma4_tokenizer if "gemma" in name else templates.write_qwen3_5_tokenizer
    write(folder, template or TEMPLATES[name])


class Chatter:
    """A chatter has one family's tokenizer, and the prompter that detects its formats."""

    def __init__(self, name, folder, template=None):
        write_tokenizer(name, folder, template)
        self.is_gemma = "gemma" in name
        self.tokenizer = tokenizer = Tokenizer(Repository(str(folder)))
        self.kinds = ("image", "video", "audio") if self.is_gemma else ("image", "video")
        placeholder = "<|{}|>" if self.is_gemma else "<|{}_pad|>"
        self.prompter = Prompter(
            tokenizer, {x: tokenizer.token_id(placeholder.format(x)) for x in self.kinds}
        )
        self.form = self.prompter.tool_format
        self.thinking = self.prompter.thinking or Thinking.of(tokenizer)

    def reference(self, messages, **options):
        """Returns transformers' prompt."""
        options = {"add_generation_prompt": True, "tokenize": False} | options
        return self.tokenizer.reference.apply_chat_template(messages, **options)

    def prompt(self, messages, **options):
        """Returns the engine's prompt, as tokens."""
        turns = parse_chat(messages, Origin.CALLER, lambda chars: None, list)
        text, _ = self.prompter.render(turns, {"add_generation_prompt": True} | options)
        return self.prompter.encode(text, add_start=False)

    def written(self, message):
        """Returns what the model writes for this message, after a prompt that switches thinking on."""
        prompt = self.reference(QUESTION, enable_thinking=True)
        whole = self.reference([*QUESTION, message], enable_thinking=True, add_generation_prompt=False)
        text = whole.removeprefix(prompt)
        assert text != whole
        for end in ("<|im_end|>\n", "<turn|>\n", "<|tool_response>"):
            text = text.removesuffix(end)
        return text

    def spelled(self, text):
        """Returns ordinary tokens for a text, even where it spells a special token."""
        return [token for character in text for token in self.tokenizer.encode(character)]

    def request(self, **options):
        markers = [*self.form.markers, self.thinking.tags.opening, self.thinking.tags.closing]
        prompt = tuple(self.prompt(QUESTION, **options))
        return Request(prompt, SamplingParams(), marker_ids=self.tokenizer.ids_of_special(markers))

    def readings(self, token_ids, tools, reason="stop", enable_thinking=True):
        """Yields an answer's thinking, content and calls for each way of streaming it.

        The answer comes whole, token by token, character by character, and in two deltas at every token and
        every character. The text of the last kind lags behind its tokens, as it does before a stop string.
        """
        request, body = self.request(enable_thinking=enable_thinking), ChatBody(messages=[], tools=tools)
        detokenizer = Detokenizer(self.tokenizer, request.token_ids, True, request.marker_ids)
        pieces = list(map(detokenizer.push, token_ids))
        text, count = "".join(pieces), len(token_ids)
        by_token = list(enumerate(accumulate(map(len, pieces)), 1))
        by_character = [(count, end) for end in range(len(text))]
        for cuts in ([], by_token, by_character, *([cut] for cut in by_token + by_character)):
            parser = AnswerParser(body, request, self.tokenizer, self.form, self.thinking)
            deltas = [
                CompletionOutput(0, text[start:end], token_ids[first:last], None, None, None)
                for (first, start), (last, end) in zip([(0, 0), *cuts], [*cuts, (None, None)], strict=True)
            ]
            deltas[-1].finish_reason = reason
            event = join_events(list(map(parser.parse, deltas)))
            yield event.reasoning, event.text, [(x.name, json.loads(x.arguments)) for x in event.calls]


def chatters(tmp_path_factory):
    """Returns a function that gives each family's chatter, which is built once."""
    built = {}

    def chatter(name):
        if name not in built:
            built[name] = Chatter(name, tmp_path_factory.mktemp("tokenizer"))
        return built[name]

    return chatter
