"""Seeded pictures and conversations."""

import random

import numpy as np
from PIL import Image

from hpu_mm import SamplingParams

ANSWER_TOKENS = 24
GREEDY = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True, logprobs=1)

# On mllama-tiny these are 1, 2, 2, 3, 4, 4 and 4 tiles.
SIZES = [(40, 40), (110, 50), (50, 110), (160, 50), (100, 100), (220, 50), (50, 220)]
WORDS = ["bako", "the", "picture", "what", "is", "in", "of", "two", "cats", "mide", "sulo", "é", "猫"]


def picture(seed, size=(100, 100)):
    """Coarse colour patches, so that resizing keeps pictures apart."""
    patches = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


def user(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_pil", "image_pil": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def assistant(text):
    return {"role": "assistant", "content": text}


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def mixed_chats():
    """0 to 4 images of 1 to 4 tiles: first, last, adjacent, repeated, after text, and over several turns."""
    a, b, c, d, e, f, g = (picture(seed, size) for seed, size in enumerate(SIZES))
    rng = random.Random(0)
    return [
        [user(a, "what is this?")],
        [{"role": "user", "content": "no picture here"}],
        [user(words(rng, 12), b, "and now?")],
        [user(c, d, "compare them")],
        [user("first", e, "then", f, g, "which?")],
        [user(a, "one"), assistant("a cat"), user(words(rng, 9), e, "two"), assistant("no"), user("again")],
        [user(e, g, f, b, words(rng, 5))],
        [user(d, "same", d)],
        [{"role": "system", "content": "Be brief."}, user(words(rng, 20), c)],
    ]


def text_chats():
    rng = random.Random(1)
    return [[{"role": "user", "content": words(rng, count)}] for count in (1, 7, 30, 16, 2, 3, 4, 5)]


def standard(checkpoint_name):
    return text_chats() if checkpoint_name.startswith("llama") else mixed_chats()


def random_chat(rng, max_images, max_words):
    """Pictures come from a small set, so that some repeat."""
    parts = [words(rng, rng.randint(1, max_words))]
    for _ in range(rng.randint(0, max_images)):
        seed = rng.randrange(40)
        size = (10 + seed * 37 % 230, 10 + seed * 101 % 230)
        parts.insert(rng.randint(0, len(parts)), picture(seed, size))
    return [user(*parts)]
