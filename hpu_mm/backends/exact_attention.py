"""Attention over pages where shapes are free: each row reads just what it sees, in place if it can."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hpu_mm.backends.base import Kernels, KeyValues


class Reading(NamedTuple):
    """The queries `first` to `end` read the first `length` slots of `pages`."""

    first: int
    end: int
    pages: Sequence[int]
    length: int


class _Reader:
    def __init__(self, reading: Reading, page_size: int, causal: bool, dtype: torch.dtype) -> None:
        first, end, pages, length = reading
        self._queries = slice(first, end)
        self._page_size = page_size
        adjacent = tuple(pages) == tuple(range(pages[0], pages[0] + len(pages)))
        self._scattered = None if adjacent else torch.tensor(pages)
        offset = pages[0] * page_size if adjacent else 0
        self._slots = slice(offset, offset + length)
        count = end - first
        self._whole_prompt = causal and count == length
        self._mask = None
        if causal and 1 < count < length:
            self._mask = torch.full((count, length), -torch.inf, dtype=dtype).triu_(length - count + 1)

    def read(self, query: Tensor, cache: KeyValues) -> Tensor:
        if self._scattered is not None:
            cache = cache.gather(self._scattered, self._page_size)
        keys, values = (x[None, self._slots].transpose(1, 2) for x in cache)
        query = query[self._queries]
        if len(query) == 1:  # heads that share keys become rows of one product, which reads the keys once
            grouped = query.reshape(1, keys.shape[1], -1, query.shape[-1])
            return scaled_dot_product_attention(grouped, keys, values).reshape(query.shape)
        return scaled_dot_product_attention(
            query[None].transpose(1, 2),
            keys,
            values,
            self._mask,
            is_causal=self._whole_prompt,
            enable_gqa=True,
        )[0].transpose(0, 1)


class ExactPages:
    """The readings must cover the queries, in order."""

    def __init__(self, readings: Sequence[Reading], page_size: int, causal: bool, dtype: torch.dtype) -> None:
        self._readers = [_Reader(reading, page_size, causal, dtype) for reading in readings]

    def read(self, kernels: Kernels, query: Tensor, cache: KeyValues) -> Tensor:
        parts = [reader.read(query, cache) for reader in self._readers]
        return torch.cat(parts) if len(parts) > 1 else parts[0]


class ExactSelfAttention(NamedTuple):
    slots: Tensor
    pages: ExactPages

    def attend(self, kernels: Kernels, query: Tensor, new: KeyValues, cache: KeyValues) -> Tensor:
        cache.write(self.slots, *new)
        return self.pages.read(kernels, query, cache)
