"""Encodes vectors for a reply: as JSON numbers, as packed binary values, or as one bit for each value."""

import base64
import sys
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import numpy as np
import torch

from hpu_mm.errors import RequestError
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.server.api.pooling.job import Vector
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call

T = TypeVar("T")
EmbedDtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "little", "big"]

_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_BYTES_PER_NUMBER = 24  # A float takes up to this many characters of JSON.
_BYTES_PER_PACKED_VALUE = 8  # This covers a float32 in base64, or the two copies of it that joining makes.


async def encode_all(
    server: ServerState,
    call: Call,
    vectors: Sequence[Vector],
    encode: Callable[[Vector], T],
    as_numbers: bool,
) -> list[T]:
    """Reserves memory for the encoded vectors, and encodes them off the event loop."""
    values = sum(map(len, vectors))
    call.reservation.reserve_output_bytes(
        values * (_BYTES_PER_NUMBER if as_numbers else _BYTES_PER_PACKED_VALUE)
    )
    return await server.processor.pools.run(JobCost(values, is_text=True), lambda: list(map(encode, vectors)))


def as_bytes(vector: Vector, dtype: EmbedDtype = "float32", endianness: Endianness = "little") -> bytes:
    """Returns a vector's values, rounded to `dtype`. A value that `dtype` cannot hold is refused."""
    rounded = torch.tensor(vector).to(_DTYPES[dtype])
    if np.abs(vector).max() > torch.finfo(rounded.dtype).max:
        raise RequestError(f"a vector has a value that is too large for {dtype}; choose a wider embed_dtype")
    by_value = rounded.view(torch.uint8).numpy().reshape(len(vector), -1)
    return (by_value if endianness in ("native", sys.byteorder) else by_value[:, ::-1]).tobytes()


def as_base64(vector: Vector, dtype: EmbedDtype = "float32", endianness: Endianness = "little") -> str:
    return base64.b64encode(as_bytes(vector, dtype, endianness)).decode()


def as_bits(vector: Vector, is_signed: bool) -> list[int]:
    """Returns the signs of a vector's values, eight to a byte, as sentence-transformers quantizes them."""
    packed: list[int] = (np.packbits(vector > 0).astype(int) - 128 * is_signed).tolist()
    return packed
