"""Builds a model that says a chosen text without a grammar, and serves it in-process by the real routes."""

import json
import shutil
from contextlib import closing, contextmanager

import torch
from safetensors.torch import load_file
from starlette.testclient import TestClient
from transformers import AutoTokenizer

from hpu_mm.config import serving_config
from hpu_mm.engine.client import EngineClient
from hpu_mm.server.app import create_app
from hpu_mm.server.settings import ServerSettings
from tests.support.checkpoints.parts import write_json, write_weights
from tests.support.inputs.call_formats import write_tokenizer

SPARE_TOKENS = 64


def write(base, folder, pieces):
    """Writes a checkpoint that generates `pieces` in order, each as one token.

    The layers add nothing, and each token's embedding selects the next piece, and any other token selects the
    first piece. The last piece is followed by the end token. If a piece comes again, a repetition penalty
    selects its next successor, so those successors must differ and must not be in the prompt.
    """
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(
        [piece for piece in pieces if len(tokenizer.encode(piece, add_special_tokens=False)) > 1]
    )
    tokenizer.save_pretrained(folder)
    ids = [tokenizer.encode(piece, add_special_tokens=False)[0] for piece in pieces]
    distinct = list(dict.fromkeys(ids))
    if distinct != ids:
        generation = json.loads((base / "generation_config.json").read_text())
        write_json(folder / "generation_config.json", generation | {"repetition_penalty": 2})
    config = json.loads((base / "config.json").read_text())
    config |= {"tie_word_embeddings": False, "vocab_size": config["vocab_size"] + SPARE_TOKENS}
    write_json(folder / "config.json", config)

    weights = {name: x for path in base.glob("*.safetensors") for name, x in load_file(path).items()}
    for name, tensor in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor.zero_()
    embeddings, head = torch.zeros(2, config["vocab_size"], config["hidden_size"])
    embeddings[:, 0] = 1
    embeddings[distinct] = torch.eye(config["hidden_size"])[1 : 1 + len(distinct)]
    columns = [0, *(1 + distinct.index(token) for token in ids)]
    for index, token in enumerate([*ids, tokenizer.eos_token_id]):
        head[token, columns[index]] = 4 * 0.9 ** columns[:index].count(columns[index])
    weights |= {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    weights["model.norm.weight"].fill_(1)
    write_weights(folder, {name: tensor.clone() for name, tensor in weights.items()})
    return folder


def with_call_format(family, checkpoint, folder, pieces):
    """Writes a scripted model with the tokenizer and the chat template of Qwen3.5 or Gemma 4."""
    layers = checkpoint("llama-tiny" if family == "gemma4" else "qwen3-tiny")
    unused = shutil.ignore_patterns("tokenizer*", "chat_template*", "special_tokens*")
    base = shutil.copytree(layers, folder / "base", ignore=unused)
    write_tokenizer(family, base)
    # Like many quantized copies, this one has lost all end tokens but the tokenizer's.
    (base / "generation_config.json").write_text("{}")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    return write(base, folder / "model", pieces)


def lengthened(model, folder, positions):
    """Copies a small checkpoint with a longer context, which an agent's tools need."""
    config = json.loads((shutil.copytree(model, folder) / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = positions
    write_json(folder / "config.json", config)
    return folder


@contextmanager
def in_process(model, server=None, **options):
    config = serving_config(
        model=model, **{"device": "cpu", "dtype": "float32", "max_model_len": 1024, **options}
    )
    with closing(EngineClient(config)) as engine:
        app = create_app(engine, ServerSettings(**server or {}))
        engine.wait_until_ready()
        with TestClient(app) as client:
            yield client


def events(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def chat(client, **body):
    """Returns a reply's thinking, content, calls and finish reason, which streaming must not change."""
    body = {"messages": [{"role": "user", "content": "go"}], "temperature": 0, "max_tokens": 60, **body}
    whole = client.post("/v1/chat/completions", json=body)
    assert whole.status_code == 200, whole.text
    streamed = events(client.post("/v1/chat/completions", json=body | {"stream": True}))
    outcomes = []
    for choices in (whole.json()["choices"], [chunk["choices"][0] for chunk in streamed]):
        messages = [choice.get("message") or choice["delta"] for choice in choices]
        texts = ["".join(message.get(key) or "" for message in messages) for key in ("reasoning", "content")]
        functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        outcomes.append((*texts, calls, choices[-1]["finish_reason"]))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]
