"""This module runs embedders and rerankers in sentence-transformers, for the results that ours must match.

Without torchvision, transformers cannot build Qwen3-VL's video processor. sentence-transformers is therefore
given the model's own processor without that part, and a video's reference comes from transformers alone.
"""

from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from hpu_mm.qa.references.base import FLOAT32, SplitChat
from hpu_mm.qa.references.qwen3_vl import Qwen3VlReference

TOLERANCE = 1e-4
EMBEDDERS = ("qwen3-embedding-tiny", "qwen3-vl-embedding-tiny")
RERANKERS = ("qwen3-reranker-tiny", "qwen3-vl-reranker-tiny")


def _processor(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    if transformers.AutoConfig.from_pretrained(folder).model_type != "qwen3_vl":
        return tokenizer

    class WithoutVideoProcessor(transformers.Qwen3VLProcessor):
        def check_argument_for_proper_class(self, name, argument):
            pass

    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    templates = transformers.Qwen3VLProcessor.get_processor_dict(folder)[0]["chat_template"]
    return WithoutVideoProcessor(pixels, tokenizer, None, chat_template=templates)


@cache
def model(folder):
    """Returns the checkpoint as a `CrossEncoder` or a `SentenceTransformer`, in float32."""
    library = pytest.importorskip("sentence_transformers")
    kind = library.CrossEncoder if (folder / "1_LogitScore").exists() else library.SentenceTransformer
    with mock.patch.object(transformers.AutoProcessor, "from_pretrained", _processor):
        return kind(str(folder), device="cpu", model_kwargs=dict(FLOAT32))


def _as_input(given):
    """Converts a text, or a list of texts and pictures with the pictures first, to the library's form."""
    if isinstance(given, str):
        return given
    parts = {"image": [x for x in given if not isinstance(x, str)]}
    parts["text"] = "".join(x for x in given if isinstance(x, str))
    return {kind: value for kind, value in parts.items() if value}


def token_ids(folder, given, prompt=None, **processing):
    """Returns the tokens that the library makes of an input, or of a reranker's pair, which is a tuple."""
    library = model(folder)
    given = tuple(map(_as_input, given)) if isinstance(given, tuple) else _as_input(given)
    prompt = library.prompts.get(library.default_prompt_name) if prompt is None else prompt
    return library.preprocess([given], prompt, processing_kwargs=processing)["input_ids"][0].tolist()


def vectors(folder, inputs, **options):
    return np.stack([model(folder).encode(_as_input(given), **options) for given in inputs])


def scores(folder, query, documents, **options):
    pairs = ([(_as_input(query), _as_input(document))] for document in documents)
    return np.concatenate([model(folder).predict(pair, **options) for pair in pairs])


@torch.no_grad()
def video_vector(folder, chat):
    """Returns the vector of a chat with a video, from transformers' network and the appended end token."""
    reference = Qwen3VlReference(folder, {})
    render = reference.render
    reference.render = lambda turns: render(turns) + "<|endoftext|>"
    states = reference.model.model(**reference.prompt(SplitChat.of(chat))).last_hidden_state
    return torch.nn.functional.normalize(states[0, -1], dim=0).numpy()
