"""Reference outputs in float32 on the CPU, from transformers' model classes."""

import inspect
from functools import cache
from typing import NamedTuple

import torch
import transformers

DTYPE = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


class Generation(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]


def _split(messages):
    """Messages in the form that chat templates take, and their images in order."""
    turns, images = [], []
    for message in messages:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        images += [part["image_pil"] for part in parts if part["type"] == "image_pil"]
        bare = [part if part["type"] == "text" else {"type": "image"} for part in parts]
        turns.append({"role": message["role"], "content": bare})
    return turns, images


def _follow_meta(model):
    """transformers' Mllama differs from Meta's code in two places.

    Meta's projector gets the input of each tapped vision layer, where transformers gives it an output.
    And before the first image Meta's cross-attention layers are the identity.
    """
    vision, taps = model.model.vision_model, {}

    def tap_input(layer, args, kwargs):
        taps[layer] = args[0] if args else kwargs.get("hidden_states", kwargs.get("hidden_state"))

    def replace_taps(_, __, output):
        features = output.last_hidden_state  # [batch, image, tile, token, final + taps]
        stacked = torch.stack(list(taps.values()), dim=-1).flatten(-2)
        padded = stacked.reshape(*features.shape[:3], -1, stacked.shape[-1])
        features[..., vision.hidden_size :] = padded[..., : vision.num_patches, :]

    def skip_blind_rows(_, args, kwargs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden.copy_(torch.where(kwargs["full_text_row_masked_out_mask"][:, 0].bool(), hidden, args[0]))

    for index in vision.intermediate_layers_indices:
        vision.transformer.layers[index].register_forward_pre_hook(tap_input, with_kwargs=True)
    vision.register_forward_hook(replace_taps)
    for index in model.config.text_config.cross_attention_layers:
        model.model.language_model.layers[index].register_forward_hook(skip_blind_rows, with_kwargs=True)


class _Model:
    """A model whose own processor prepares the inputs."""

    def __init__(self, source):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            source, **{DTYPE: torch.float32}
        )
        self.processor = transformers.AutoProcessor.from_pretrained(source)

    def prompt(self, messages, settings):
        turns, images = _split(messages)
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        batch = [images] if images else None
        return dict(
            self.processor(text=text, images=batch, add_special_tokens=False, return_tensors="pt", **settings)
        )

    def continuation(self, prompt, start, count):
        """Further inputs for `count` generated tokens, the first of them at index `start`."""
        return {}


class _Mllama(_Model):
    def __init__(self, source):
        super().__init__(source)
        _follow_meta(self.model)

    def continuation(self, prompt, start, count):
        if "cross_attention_mask" not in prompt:
            return {}
        mask = prompt["cross_attention_mask"]
        extra = start + count - mask.shape[1]
        return {"cross_attention_mask": torch.cat([mask, mask[:, -1:].expand(-1, extra, -1, -1)], dim=1)}


class _Llama(_Model):
    def __init__(self, source):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, **{DTYPE: torch.float32})
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def prompt(self, messages, settings):
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return {"input_ids": torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)])}


@cache
def _load(source):
    model_type = transformers.PretrainedConfig.get_config_dict(source)[0]["model_type"]
    return {"mllama": _Mllama, "llama": _Llama}.get(model_type, _Model)(source)


def _prefill(source, messages, settings, logits_to_keep=1):
    """The prompt's ids, its last logits, and a function that feeds further tokens."""
    loaded = _load(str(source))
    prompt = loaded.prompt(messages, settings)
    inputs = {name: value for name, value in prompt.items() if name != "attention_mask"}
    output = loaded.model(**inputs, use_cache=True, logits_to_keep=logits_to_keep)
    key = "cache" if "cache" in output else "past_key_values"  # renamed during transformers 5
    state = {key: output[key], "use_cache": True}
    length = prompt["input_ids"].shape[1]

    def feed(token_ids):
        nonlocal length
        inputs = loaded.continuation(prompt, length, len(token_ids))
        if "cache_position" in inspect.signature(loaded.model.forward).parameters:  # transformers 4
            inputs["cache_position"] = torch.arange(length, length + len(token_ids))
        length += len(token_ids)
        return loaded.model(input_ids=torch.tensor([token_ids]), **inputs, **state).logits[0]

    return prompt["input_ids"][0].tolist(), output.logits[0], feed


@torch.no_grad()
def greedy(source, messages, max_tokens, **processor_settings):
    """Exactly `max_tokens` tokens, whatever the end token, with the log-probability of each."""
    prompt_ids, logits, feed = _prefill(source, messages, processor_settings)
    result = Generation(prompt_ids, [], [])
    for step in range(max_tokens):
        if step:
            logits = feed(result.token_ids[-1:])
        logprob, token_id = logits[0].log_softmax(-1).max(-1)
        result.token_ids.append(int(token_id))
        result.logprobs.append(float(logprob))
    return result


@torch.no_grad()
def score(source, messages, token_ids, **processor_settings):
    """Logits [len(token_ids), vocab]. Row i predicts token_ids[i] from the prompt and token_ids[:i]."""
    _, logits, feed = _prefill(source, messages, processor_settings)
    return torch.cat([logits, feed(token_ids[:-1])]) if len(token_ids) > 1 else logits[: len(token_ids)]


@torch.no_grad()
def prompt_logits(source, messages):
    """Logits [prompt length, vocab]."""
    return _prefill(source, messages, {}, logits_to_keep=0)[1]
