"""This module runs an embedder or a reranker in sentence-transformers, which reads the checkpoint itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from hpu_mm.qa.references.base import FLOAT32

Parts = Sequence[Any]  # An input is some pictures and then some texts, or one text.


def library_input(parts: Parts) -> Any:
    """Returns an input in the form that sentence-transformers takes."""
    text = "".join(part for part in parts if isinstance(part, str))
    if not (pictures := [part for part in parts if not isinstance(part, str)]):
        return text
    return {"image": pictures, "text": text} if text else {"image": pictures}


class PoolingReference:
    """A pooling reference gives the vectors of a `SentenceTransformer`, or the scores of a `CrossEncoder`."""

    def __init__(self, folder: Path, is_reranker: bool) -> None:
        """Loads the model in float32 on the CPU. It resizes pictures with Pillow, as the engine does."""
        from sentence_transformers import CrossEncoder, SentenceTransformer

        kind = CrossEncoder if is_reranker else SentenceTransformer
        self.model: Any = kind(str(folder), device="cpu", model_kwargs=dict(FLOAT32))
        processor: Any = self.model[0].processor
        pixels = getattr(processor, "image_processor", None)
        if with_pillow := getattr(transformers, f"{type(pixels).__name__}Pil", None):
            processor.image_processor = with_pillow.from_pretrained(folder)

    def vectors(self, inputs: Sequence[Parts], **options: Any) -> NDArray[np.float32]:
        encode = self.model.encode
        return np.stack([encode(library_input(x), show_progress_bar=False, **options) for x in inputs])

    def scores(self, query: Parts, documents: Sequence[Parts], **options: Any) -> NDArray[np.float32]:
        pairs = ([(library_input(query), library_input(document))] for document in documents)
        return np.concatenate([self.model.predict(x, show_progress_bar=False, **options) for x in pairs])

    def round_to_bfloat16(self) -> None:
        """Makes the model run in bfloat16. The buffers are left alone, so the RoPE frequencies stay exact."""
        for parameter in self.model.parameters():
            parameter.data = parameter.data.to(torch.bfloat16)
