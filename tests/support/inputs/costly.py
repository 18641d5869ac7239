"""Builds requests that are cheap to send but could cost a server much, for its tests and its benchmark."""

import base64
import io
import json
import struct
import zlib

import av
import numpy as np
from PIL import Image

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hi"}]
JSON = {"Content-Type": "application/json"}


def png(width, height, colour_type=3):
    """Returns a PNG of one colour. The default type has a palette and transparency, and the fewest bytes."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    depth, row_bytes = {3: (1, -(-width // 8)), 2: (8, 3 * width), 6: (8, 4 * width)}[colour_type]
    packer = zlib.compressobj(1)
    pixels = b"".join(packer.compress(bytes(1 + row_bytes)) for _ in range(height)) + packer.flush()
    parts = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    parts += [(b"PLTE", bytes(6)), (b"tRNS", b"\x80")] * (colour_type == 3)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        chunk(*part) for part in [*parts, (b"IDAT", pixels), (b"IEND", b"")]
    )


def jpeg_of_many_scans():
    """Returns a progressive JPEG with 20,000 extra scans, each of which passes over all 9 megapixels."""
    Image.new("RGB", (3000, 3000)).save(buffer := io.BytesIO(), "JPEG", progressive=True)
    content = buffer.getvalue()[:-2]
    return content + content[content.rindex(b"\xff\xda") :] * 20_000 + b"\xff\xd9"


def silent_flac(seconds):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "flac") as container:
        stream = container.add_stream("flac", 8000, layout="mono", options={"frame_size": "16000"})
        for _ in range(seconds // 10):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 80_000), np.int16), "s16", "mono")
            frame.sample_rate = 8000
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def with_images(*sources):
    urls = [s if isinstance(s, str) else f"data:;base64,{base64.b64encode(s).decode()}" for s in sources]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}]}


def wide_schema(keys=3000):
    return {"type": "object", "properties": {f"k{index}": {"type": "string"} for index in range(keys)}}


def _repeated(field, item, count, rest=None, brackets="[]"):
    def content():
        head = json.dumps({"messages": HELLO} if rest is None else rest)[:-1].replace(f'"{field}"', '"user"')
        items = (item % index for index in range(count)) if "%" in item else [item] * count
        return f'{head}{", " * (head != "{")}"{field}": {brackets[0]}{",".join(items)}{brackets[1]}}}'

    return content


def _nested(depth, values):
    schema = "[" * depth + ",".join(["1"] * values) + "]" * depth
    tool = f'{{"function": {{"name": "f", "parameters": {{"a": {schema}}}}}}}'
    return f'{{"messages": {json.dumps(HELLO)}, "tools": [{tool}]}}'


def _turn(content):
    return json.dumps({"messages": [{"role": "user", "content": content}]})


_MESSAGE = json.dumps(HELLO[0])
# Each case's name maps to its route, a function that makes the body, and words of the expected error.
BAD_LISTS = {
    "1 million numbers as messages": (CHAT, _repeated("messages", "1", 10**6, {}), "messages.0"),
    "6 million numbers as messages": (CHAT, _repeated("messages", "1", 6 * 10**6, {}), "up to messages"),
    "20 million empty lists": (CHAT, _repeated("messages", "[]", 2 * 10**7, {}), "up to messages"),
    "200,000 messages": (CHAT, _repeated("messages", _MESSAGE, 200_000, {}), "up to messages"),
    "80,000 messages": (CHAT, _repeated("messages", _MESSAGE, 80_000, {}), "at most 8192"),
    "200,000 messages to tokenize": ("/tokenize", _repeated("messages", _MESSAGE, 200_000, {}), "messages"),
    "900,000 parts": (CHAT, lambda: _turn(["a"] * 900_000), "16,384 parts"),
    "900,000 frames": (CHAT, lambda: _turn([{"type": "video", "video": ["a"] * 900_000}]), "4,096 items"),
    "3 million stop ids": (CHAT, _repeated("stop_token_ids", "1", 3 * 10**6), "stop_token_ids"),
    "1 million stop ids": (CHAT, _repeated("stop_token_ids", "1", 10**6), "stop_token_ids"),
    "1 million wrong stops": (CHAT, _repeated("stop", "1", 10**6), "stop"),
    "1 million choices": (CHAT, _repeated("guided_choice", '"a"', 10**6), "guided_choice"),
    "1 million modalities": (CHAT, _repeated("modalities", "1", 10**6), "modalities"),
    "100,000 tools": (CHAT, _repeated("tools", '{"function": {"name": "f%d"}}', 10**5), "up to tools"),
    "60,000 tools": (CHAT, _repeated("tools", '{"function": {"name": "f%d"}}', 60_000), "at most 1024"),
    "a deep and wide tool": (CHAT, lambda: _nested(50, 10**6), "131,072 values"),
    "a tool of 900 levels": (CHAT, lambda: _nested(900, 1), "levels"),
    "250,000 wrong biases": (CHAT, _repeated("logit_bias", '"%d": "a"', 250_000, None, "{}"), "4,096 keys"),
    "250,000 unknown keys": (CHAT, _repeated("stream_options", '"%d": 1', 250_000, None, "{}"), "4,096 keys"),
    "10,000 numbers of 4,000 digits": (CHAT, _repeated("stop_token_ids", "9" * 4000, 10**4), "100 digits"),
    "3 million ids as a prompt": (TEXT, _repeated("prompt", "1", 3 * 10**6, {}), "up to prompt"),
    "1 million ids as a prompt": (TEXT, _repeated("prompt", "1", 10**6, {}), "1000000 tokens"),
    "1 million nulls as a prompt": (TEXT, _repeated("prompt", "null", 10**6, {}), "prompt.0"),
    "1 million prompts": (TEXT, _repeated("prompt", '"a"', 10**6, {}), "at most 2048"),
    "3 million ids to detokenize": ("/detokenize", _repeated("tokens", "1", 3 * 10**6, {}), "up to tokens"),
    "1 million ids to detokenize": ("/detokenize", _repeated("tokens", "1", 10**6, {}), "at most 262144"),
    "40 MB of text": (CHAT, lambda: _turn("a " * 2 * 10**7), "characters"),
    "40 MB of escapes": (
        CHAT,
        lambda: json.dumps(with_images("data:;base64," + "%41" * 13 * 10**6)),
        "base64",
    ),
}
