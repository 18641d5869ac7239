"""This module runs embedders and rerankers in sentence-transformers, for the results that ours must match.

Without torchvision, transformers cannot build Qwen3-VL's video processor. sentence-transformers is therefore
given the model's own processor without that part, and a video's reference comes from transformers alone.
"""

from functools import cache
from unittest import mock

import pytest
import torch
import transformers

from hpu_mm.qa.references.base import SplitChat
from hpu_mm.qa.references.pooling import PoolingReference, library_input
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


def without_video_processor():
    """Returns a context in which sentence-transformers loads Qwen3-VL without needing torchvision."""
    return mock.patch.object(transformers.AutoProcessor, "from_pretrained", _processor)


def fresh(folder):
    pytest.importorskip("sentence_transformers")
    with without_video_processor():
        return PoolingReference(folder, is_reranker=(folder / "1_LogitScore").exists())


loaded = cache(fresh)


def token_ids(folder, given, prompt=None, **processing):
    """Returns the tokens that the library makes of an input, or of a reranker's pair, which is a tuple.

    An input is a text, or a list of pictures and then texts.
    """
    model = loaded(folder).model
    given = tuple(map(library_input, given)) if isinstance(given, tuple) else library_input(given)
    prompt = model.prompts.get(model.default_prompt_name) if prompt is None else prompt
    return model.preprocess([given], prompt, processing_kwargs=processing)["input_ids"][0].tolist()


def vectors(folder, inputs, **options):
    return loaded(folder).vectors(inputs, **options)


def scores(folder, query, documents, **options):
    return loaded(folder).scores(query, documents, **options)


@torch.no_grad()
def video_vector(folder, chat):
    """Returns the vector of a chat with a video, from transformers' network and the appended end token."""
    reference = Qwen3VlReference(folder, {})
    render = reference.render
    reference.render = lambda turns: render(turns) + "<|endoftext|>"
    states = reference.model.model(**reference.prompt(SplitChat.of(chat))).last_hidden_state
    return torch.nn.functional.normalize(states[0, -1], dim=0).numpy()
