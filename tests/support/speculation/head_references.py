"""These are plain references of the draft heads, which share no layer and no cache with the engine.

transformers runs the target, and hooks record what a head reads. A head with attention of its own then runs
on the whole sequence again for every draft.
"""

import copy
import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hpu_mm.qa.references.base import FLOAT32
from tests.support import reference


def greedy(depth, logits):
    return int(logits.argmax())


class Drafts(NamedTuple):
    token_ids: list[int]
    logits: Tensor  # These are [drafts, the target's vocabulary].


class Trace(NamedTuple):
    """A trace holds what the target computed for each token of a prompt and its answer."""

    head: "HeadReference"
    token_ids: list[int]
    prompt_length: int
    hidden: list[Tensor]  # These enter each layer, and last of all the final norm.
    final: Tensor  # These leave the final norm.
    positions: Tensor  # These are [axes, tokens].
    shared: dict[str, Tensor]  # Gemma 4's last keys and values of each kind are [2, heads, tokens, head dim].

    @torch.no_grad()
    def drafts(self, num_generated, count, pick=greedy):
        """Returns the drafts that follow the answer's first `num_generated` tokens.

        At least one token must have been generated. `pick(depth, logits)` chooses each draft.
        """
        steps = self.head.steps(self, self.prompt_length + num_generated - 1)
        token_ids, logits = [], []
        for depth in range(count):
            logits.append(steps.send(token_ids[-1] if token_ids else None))
            token_ids.append(pick(depth, logits[-1]))
        return Drafts(token_ids, torch.stack(logits))


class HeadReference:
    def __init__(self, target):
        self.target = reference.fresh(target)
        trunk = self.target.model.model
        self.trunk = getattr(trunk, "language_model", trunk)

    def steps(self, trace, last):
        """Yields the logits of each draft after the token at index `last`, and is sent the chosen token."""
        raise NotImplementedError

    @torch.no_grad()
    def read(self, messages, answer):
        """Runs the target on a chat and its answer, and returns the `Trace`."""
        seen = defaultdict(list)

        def note_input(module, args):
            seen[module].append(args[0][0].clone())

        def note_last_layer(module, args, kwargs, output):
            new = args[0].shape[1]
            for kind, pair in (kwargs.get("shared_kv_states") or {}).items():
                seen[kind].append(torch.cat(pair)[:, :, -new:])

        def note_positions(module, args, kwargs):
            positions = kwargs.get("position_ids", args[-1])
            seen["positions"].append(positions.reshape(-1, positions.shape[-1]))

        trunk = self.trunk
        tapped = [*trunk.layers, trunk.norm]
        is_gemma = "gemma" in trunk.config.model_type
        with ExitStack() as hooks:
            for module in tapped:
                hooks.enter_context(module.register_forward_pre_hook(note_input))
            hooks.enter_context(trunk.layers[-1].register_forward_hook(note_last_layer, with_kwargs=True))
            if not is_gemma:
                hooks.enter_context(
                    trunk.rotary_emb.register_forward_pre_hook(note_positions, with_kwargs=True)
                )
            prompt_ids, _, feed = self.target._prefill(messages, 0)
            feed(answer)
        hidden = [torch.cat(seen[module]) for module in tapped]
        positions = torch.arange(len(hidden[0]))[None] if is_gemma else torch.cat(seen["positions"], 1)
        shared = {kind: torch.cat(seen[kind], 2) for kind in trunk.config.layer_types} if is_gemma else {}
        final = trunk.norm(hidden[-1])
        return Trace(self, [*prompt_ids, *answer], len(prompt_ids), hidden, final, positions, shared)


def _float_tensors(folder):
    tensors = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    tensors = tensors or torch.load(folder / "pytorch_model.bin", weights_only=True)
    return {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}


def _extended(positions):
    return torch.cat([positions, positions[:, -1:] + 1], 1)


class Eagle3Reference(HeadReference):
    def __init__(self, target, folder):
        super().__init__(target)
        self.options = json.loads((folder / "config.json").read_text())
        self.layer = self.options.get("transformer_layer_config", self.options)
        self.tensors = {
            name.removeprefix("midlayer.").removeprefix("layers.0.").removesuffix(".weight"): x
            for name, x in _float_tensors(folder).items()
        }
        self.tensors.setdefault("embed_tokens", self.trunk.embed_tokens.weight)
        self.tensors.setdefault("lm_head", self.target.model.lm_head.weight)

    def steps(self, trace, last):
        table = self.tensors["embed_tokens"]
        states = self.fuse([trace.hidden[layer][:last] for layer in self.layer_ids()])
        token_ids = trace.token_ids[1 : last + 1]
        positions = trace.positions[:, :last]
        while True:
            output = self.decoder_layer(table[token_ids], states, positions)[-1:]
            normalized = self.norm("norm", output)
            scores = self.linear("lm_head", normalized)[0]
            logits = torch.full((len(table),), -torch.inf)
            logits[torch.arange(len(scores)) + self.tensors.get("d2t", 0)] = scores.float()
            token_ids = [*token_ids, (yield logits)]
            states = torch.cat([states, normalized if self.options.get("norm_output") else output])
            positions = _extended(positions)

    def layer_ids(self):
        key, count = "eagle_aux_hidden_state_layer_ids", len(self.trunk.layers)
        if "eagle_config" in self.options:
            return [layer + 1 for layer in self.options["eagle_config"][key]]
        wanted = self.options.get(key) or [2, count // 2, count - 3]
        return [layer for layer in range(count + 1) if layer in wanted]

    def norm(self, name, x):
        return (
            self.tensors[name] * x / (x.square().mean(-1, keepdim=True) + self.layer["rms_norm_eps"]).sqrt()
        )

    def linear(self, name, x):
        return x @ self.tensors[name].T

    def fuse(self, parts):
        if self.options.get("fc_norm"):
            parts = [self.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)]
        x = torch.cat(parts, -1)
        return self.linear("fc", self.norm("input_norm", x) if self.options.get("norm_before_fc") else x)

    def decoder_layer(self, embeddings, states, positions):
        normalized = self.norm("hidden_norm", states)
        if self.options.get("norm_before_residual", "speculators_config" in self.options):
            states = normalized
        x = torch.cat([self.norm("input_layernorm", embeddings), normalized], -1)
        states = states + self.attention(x, positions)
        x = self.norm("post_attention_layernorm", states)
        inner = silu(self.linear("mlp.gate_proj", x)) * self.linear("mlp.up_proj", x)
        return states + self.linear("mlp.down_proj", inner)

    def attention(self, x, positions):
        heads, kv_heads = self.layer["num_attention_heads"], self.layer["num_key_value_heads"]
        q, k, v = (
            self.linear(f"self_attn.{kind}_proj", x).view(len(x), count, -1).transpose(0, 1)
            for kind, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        if self.layer["model_type"] == "qwen3":
            q, k = self.norm("self_attn.q_norm", q), self.norm("self_attn.k_norm", k)
        turns = torch.polar(torch.tensor(1.0), self.angles(positions, q.shape[-1]))
        q, k = (torch.complex(*part.float().chunk(2, -1)) * turns for part in (q, k))
        q, k = (torch.cat([part.real, part.imag], -1) for part in (q, k))
        distances = torch.arange(len(x))[:, None] - torch.arange(len(x))
        window = self.layer["sliding_window"] if "layer_types" in self.layer else len(x)
        k, v = (part.repeat_interleave(heads // kv_heads, 0) for part in (k, v))
        output = scaled_dot_product_attention(q, k, v, (distances >= 0) & (distances < window))
        return self.linear("self_attn.o_proj", output.transpose(0, 1).flatten(1))

    def angles(self, positions, head_dim):
        """Returns RoPE's angles as [tokens, head dim / 2]."""
        rope = self.layer.get("rope_parameters") or self.layer.get("rope_scaling") or {}
        theta = rope.get("rope_theta", self.layer.get("rope_theta", 10000.0))
        rates = theta ** -(torch.arange(head_dim // 2) / (head_dim // 2))
        if rope.get("rope_type") == "llama3":
            config = transformers.LlamaConfig(head_dim=head_dim, rope_theta=theta, rope_scaling=dict(rope))
            rates = LlamaRotaryEmbedding(config).inv_freq
        sections = rope.get("mrope_section", (0, 0, 0))
        axes = [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(len(rates))]
        return positions[axes].T * rates


class MtpReference(HeadReference):
    """Qwen3.5's head is built from transformers' own decoder layer and norm, with the head's tensors."""

    def __init__(self, target):
        super().__init__(target)
        stored = _float_tensors(target)
        self.fc = stored["mtp.fc.weight"]
        self.norms = {}
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            self.norms[name] = copy.deepcopy(self.trunk.norm)
            self.norms[name].load_state_dict({"weight": stored[f"mtp.{name}.weight"]})
        prefix = "mtp.layers.0."
        tensors = {name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)}
        if "mlp.experts.0.up_proj.weight" in tensors:
            experts = range(self.trunk.config.num_experts)
            gate, up, down = (
                torch.stack([tensors.pop(f"mlp.experts.{index}.{kind}_proj.weight") for index in experts])
                for kind in ("gate", "up", "down")
            )
            tensors |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
        self.layer = copy.deepcopy(self.trunk.layers[self.trunk.config.layer_types.index("full_attention")])
        self.layer.load_state_dict(tensors)

    def steps(self, trace, last):
        states, embeddings = trace.final[:last], trace.hidden[0][1 : last + 1]
        positions = trace.positions[:, :last].expand(3, -1)
        while True:
            parts = self.norms["pre_fc_norm_embedding"](embeddings), self.norms["pre_fc_norm_hidden"](states)
            x = (torch.cat(parts, -1) @ self.fc.T)[None]
            causal = torch.full((len(states),) * 2, -torch.inf).triu(1)[None, None]
            rope = self.trunk.rotary_emb(x, positions[:, None])
            output = self.norms["norm"](self.layer(x, position_embeddings=rope, attention_mask=causal))[
                0, -1:
            ]
            token = yield self.target.model.lm_head(output)[0]
            states = torch.cat([states, output])
            embeddings = torch.cat([embeddings, self.trunk.embed_tokens(torch.tensor([token]))])
            positions = _extended(positions)


class AssistantReference(HeadReference):
    """Gemma 4's assistant is transformers' own, called as its candidate generator calls it."""

    def __init__(self, target, folder):
        super().__init__(target)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, **FLOAT32)

    def steps(self, trace, last):
        # The query stands at the last token, which has no key yet, and sees the rest of that token's window.
        first = {
            "full_attention": 0,
            "sliding_attention": max(last + 1 - self.trunk.config.sliding_window, 0),
        }
        shared = {kind: x[:, :, first[kind] : last].chunk(2) for kind, x in trace.shared.items()}
        token, state = trace.token_ids[last], trace.final[None, last - 1 : last]
        while True:
            pair = torch.cat([self.trunk.embed_tokens(torch.tensor([[token]])), state], -1)
            output = self.model(
                inputs_embeds=pair, position_ids=torch.tensor([[last]]), shared_kv_states=shared
            )
            logits, state = output.logits[0, 0], output.last_hidden_state
            if self.model.config.use_ordered_embeddings:  # transformers gives the other clusters a low score.
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            token = yield logits


def open_reference(drafted):
    """Returns the reference of a `Drafted` pair, whose weights must not be quantized."""
    target, speculation = drafted
    if "model" not in speculation:
        return MtpReference(target)
    kind = Eagle3Reference if speculation["method"] == "eagle3" else AssistantReference
    return kind(target, Path(speculation["model"]))
