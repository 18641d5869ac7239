"""This module holds the default references, which run transformers' own model classes.

A reference gives the answers that the engine must match. To be an independent check, the code here shares
nothing with the engine but the checkpoint.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

Messages = Sequence[Mapping[str, Any]]  # A message's parts have the types text, image_pil, video and audio.
Inputs = dict[str, Any]

# Some chat templates print today's date unless they are given one.
TEMPLATE_VARIABLES = {"date_string": "26 Jul 2024"}
_PADDED = {"add_special_tokens": False, "padding": True, "padding_side": "left", "return_tensors": "pt"}
FLOAT32 = {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": torch.float32}


class Generation(NamedTuple):
    """A generation is a prompt's token ids, the tokens generated after it, and their logprobs."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]


class SplitChat(NamedTuple):
    """A split chat is a conversation with its media taken out of the messages."""

    turns: list[dict[str, Any]]  # These are in the form that chat templates take.
    media: dict[str, list[Any]]  # This maps each kind of media to its content parts, in order.

    @classmethod
    def of(cls, messages: Messages) -> "SplitChat":
        """Splits messages into turns, in which a media part keeps only its type, and the media parts."""
        chat = cls([], {"image": [], "video": [], "audio": []})
        for message in messages:
            content = message["content"]
            parts = []
            for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                kind = part["type"].removesuffix("_pil")
                parts.append(part if kind == "text" else {"type": kind})
                chat.media.get(kind, []).append(part)
            chat.turns.append({"role": message["role"], "content": parts})
        return chat

    @property
    def images(self) -> list[Any]:
        return [part["image_pil"] for part in self.media["image"]]


def as_text(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a text-only turn with its content as one string, in place of a list of parts."""
    return {**turn, "content": "".join(part["text"] for part in turn["content"])}


def load_processor(folder: Path) -> Any:
    """Returns the model's processor, set to resize with Pillow as the published code and the engine do.

    Where torchvision is installed, transformers would otherwise resize with it, to slightly different pixels.
    """
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if with_pillow := getattr(transformers, f"{type(processor.image_processor).__name__}Pil", None):
        processor.image_processor = with_pillow.from_pretrained(folder)
    return processor


def fp8_rounded(x: Tensor) -> Tensor:
    """Returns `x` quantized to FP8 with a scale for each row, and converted back to its dtype."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
    return ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def round_stacked_experts(experts: Any) -> None:
    """Rounds the weights and the input of transformers' stacked experts to FP8.

    The input of their down projection is not rounded, because no hook can reach it.
    """
    is_transposed = experts.gate_up_proj.shape[2] != experts.down_proj.shape[1]  # as in transformers 4
    for stack in (experts.gate_up_proj, experts.down_proj):
        stack.data = fp8_rounded(stack.data.mT).mT if is_transposed else fp8_rounded(stack.data)
    experts.register_forward_pre_hook(lambda _, args: (fp8_rounded(args[0]), *args[1:]))


class Reference:
    """A reference runs a model in transformers in float32, to generate or score tokens.

    This class suits an image-text model whose inputs `AutoProcessor` can prepare. For any other model,
    override `load`, `prompt` or `continuation`, and add the subclass to `REFERENCES`.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.folder = folder
        self.settings = settings
        self.model, self.processor = self.load()
        self.generation_options: dict[str, Any] = {}

    def load(self) -> tuple[Any, Any]:
        """Returns the transformers model and its processor or tokenizer."""
        model = transformers.AutoModelForImageTextToText.from_pretrained(self.folder, **FLOAT32)
        return model, load_processor(self.folder)

    def render(self, turns: Messages) -> str:
        """Returns the prompt's text, by applying the chat template."""
        # A processor warns at every call about a variable that its template does not read.
        template = str(self.processor.chat_template)
        read = {name: value for name, value in TEMPLATE_VARIABLES.items() if name in template}
        return self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, **read)

    def prompt(self, chat: SplitChat) -> Inputs:
        """Returns the model's keyword inputs for one chat's prompt, including `input_ids`."""
        text = self.render(chat.turns)
        images = [chat.images] if chat.images else None
        return dict(
            self.processor(
                text=text, images=images, add_special_tokens=False, return_tensors="pt", **self.settings
            )
        )

    def continuation(self, prompt: Inputs, start: int, count: int) -> Inputs:
        """Returns any extra model inputs for `count` generated tokens that begin at index `start`."""
        return {}

    def forward(self, inputs: Inputs, logits_to_keep: int) -> Any:
        """Calls the model with its KV cache on. A `logits_to_keep` of 0 keeps the logits of all tokens."""
        placed = {name: x.to(self.model.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        output = self.model(**placed, use_cache=True, logits_to_keep=logits_to_keep)
        output.logits = output.logits.cpu()
        return output

    def batch(self, chats: Sequence[SplitChat]) -> Any:
        """Returns the inputs for one padded batch, or None if only a subclass's `prompt` can prepare them."""
        if type(self).prompt is not Reference.prompt:
            return None
        texts = [self.render(chat.turns) for chat in chats]
        images = [chat.images for chat in chats]
        return self.processor(text=texts, images=images if any(images) else None, **_PADDED, **self.settings)

    def generate(self, conversations: Sequence[Messages], lengths: Sequence[int]) -> None:
        """Generates text as a user of transformers would and discards it, so that a benchmark can time it.

        `lengths` gives each conversation's output tokens, and a batch runs to the longest of them. A model
        that cannot be batched answers one conversation at a time.
        """
        if (inputs := self.batch(list(map(SplitChat.of, conversations)))) is None:
            with self._autocast(self.model.dtype):
                list(map(self.greedy, conversations, lengths))
            return
        sizes = {"min_new_tokens": max(lengths), "max_new_tokens": max(lengths)}
        self.model.generate(
            **inputs.to(self.model.device), do_sample=False, **sizes, **self.generation_options
        )

    @contextmanager
    def in_bfloat16(self) -> Iterator[None]:
        """Runs the model in bfloat16 inside the `with` statement. The weights stay rounded afterwards."""
        # The buffers are left alone, so that the RoPE frequencies stay exact.
        for parameter in self.model.parameters():
            parameter.data = parameter.data.bfloat16()
        with self._autocast(torch.bfloat16):
            yield

    def _autocast(self, dtype: torch.dtype) -> torch.autocast:
        return torch.autocast(self.model.device.type, dtype, enabled=dtype != torch.float32)

    def round_to_fp8(
        self, has_fp8_weight: Callable[[str], bool], has_fp8_cache: Callable[[str], bool]
    ) -> None:
        """Makes the model round as FP8 inference does: weights by channel, and activations by token.

        The two predicates select weights and layers by name. The KV cache is imitated by rounding the outputs
        of the key and value projections, which is before RoPE. The change is permanent.
        """
        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.Linear) and has_fp8_weight(f"{name}.weight"):
                module.weight.data = fp8_rounded(module.weight.data)
                module.register_forward_pre_hook(lambda _, args: fp8_rounded(args[0]))
            # A checkpoint may store the experts one by one, although transformers stacks them.
            stored_names = (f"{name}.down_proj", f"{name}.0.down_proj.weight")
            if (
                name.endswith(".experts")
                and hasattr(module, "down_proj")
                and any(map(has_fp8_weight, stored_names))
            ):
                round_stacked_experts(module)
            if name.endswith(("k_proj", "v_proj")) and has_fp8_cache(name):
                module.register_forward_hook(lambda _, args, output: fp8_rounded(output))

    def banned(self, step: int) -> list[int]:
        """Returns the token ids that greedy decoding may not choose at this step of the answer."""
        return []

    @torch.no_grad()
    def greedy(self, messages: Messages, max_tokens: int) -> Generation:
        """Decodes exactly `max_tokens` tokens greedily, ignoring EOS, and returns them with logprobs."""
        prompt_ids, logits, feed = self._prefill(messages, 1)
        result = Generation(prompt_ids, [], [])
        for step in range(max_tokens):
            scores = (feed(result.token_ids[-1:]) if step else logits)[-1].log_softmax(-1)
            token = int(
                scores.index_fill(0, torch.tensor(self.banned(step), dtype=torch.long), -torch.inf).argmax()
            )
            result.token_ids.append(token)
            result.logprobs.append(float(scores[token]))
        return result

    @torch.no_grad()
    def score(self, messages: Messages, token_ids: Sequence[int], with_prompt: bool = False) -> Tensor:
        """Returns the logits that predict each of `token_ids` as the answer to `messages` (teacher forcing).

        With `with_prompt`, they are preceded by the logits that predict the prompt's tokens from the second
        one on.
        """
        _, logits, feed = self._prefill(messages, 0 if with_prompt else 1)
        logits = logits if with_prompt else logits[-1:]
        return torch.cat([logits, feed(token_ids[:-1])]) if len(token_ids) > 1 else logits

    def _prefill(
        self, messages: Messages, logits_to_keep: int
    ) -> tuple[list[int], Tensor, Callable[[Sequence[int]], Tensor]]:
        """Runs the prompt, and returns its token ids, its kept logits and a function to continue it.

        That function feeds further tokens through the KV cache, and returns their logits.
        """
        prompt = self.prompt(SplitChat.of(messages))
        unused = {"attention_mask", *(["input_ids"] if "inputs_embeds" in prompt else [])}
        output = self.forward(
            {name: value for name, value in prompt.items() if name not in unused}, logits_to_keep
        )
        # A release of transformers 5 renamed this field.
        cache = "cache" if "cache" in output else "past_key_values"
        length = prompt["input_ids"].shape[1]

        def feed(token_ids: Sequence[int]) -> Tensor:
            nonlocal length
            inputs = self.continuation(prompt, length, len(token_ids))
            # transformers 4 needs `cache_position`.
            if "cache_position" in inspect.signature(self.model.forward).parameters:
                inputs["cache_position"] = torch.arange(length, length + len(token_ids))
            length += len(token_ids)
            return self.forward(
                {"input_ids": torch.tensor([token_ids]), cache: output[cache], **inputs}, 0
            ).logits[0]

        return prompt["input_ids"][0].tolist(), output.logits[0], feed


class TextReference(Reference):
    """This is the default reference for a text-only model, which needs a tokenizer and no processor."""

    def load(self) -> tuple[Any, Any]:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, **FLOAT32)
        return model, transformers.AutoTokenizer.from_pretrained(self.folder, mistral_format=False)

    def render(self, turns: Messages) -> str:
        return super().render(list(map(as_text, turns)))

    def prompt(self, chat: SplitChat) -> Inputs:
        return {"input_ids": self.batch([chat])["input_ids"]}

    def batch(self, chats: Sequence[SplitChat]) -> Any:
        self.processor.pad_token = self.processor.pad_token or self.processor.eos_token
        return self.processor(
            [self.render(chat.turns) for chat in chats], return_token_type_ids=False, **_PADDED
        )
