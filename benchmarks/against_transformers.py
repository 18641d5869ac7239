"""SmolVLM on the CPU: hpu-mm beside `transformers.generate`, in turns, on the same requests."""

import statistics
import time

import numpy as np
import torch
import transformers
from PIL import Image

from hpu_mm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = {"do_image_splitting": False}
TOKENS, ROUNDS = 64, 3


def main() -> None:
    rng = np.random.default_rng(0)
    llm = LLM(
        MODEL, device="cpu", dtype="bfloat16", mm_processor_kwargs=SETTINGS, enable_prefix_caching=False
    )
    processor = transformers.AutoProcessor.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL).to(torch.bfloat16)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe it."}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

    def ours(images: list[Image.Image]) -> None:
        prompts = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True))

    def theirs(images: list[Image.Image]) -> None:
        batch = processor(
            text=[prompt] * len(images), images=[[x] for x in images], return_tensors="pt", **SETTINGS
        )
        model.generate(**batch, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

    for size in (1, 8):
        seconds: dict[object, list[float]] = {ours: [], theirs: []}
        for _ in range(ROUNDS):
            images = [Image.fromarray(rng.integers(0, 256, (384, 384, 3), np.uint8)) for _ in range(size)]
            for run in (ours, theirs):
                started = time.perf_counter()
                run(images)
                seconds[run].append(time.perf_counter() - started)
        a, b = map(statistics.median, seconds.values())
        print(f"{size} requests: hpu-mm {a:.2f} s, transformers {b:.2f} s, {b / a:.2f}x")


if __name__ == "__main__":
    main()
