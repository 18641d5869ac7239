"""Measures the host's time per step, counts the vision tower's FLOPs, and times the CPU back end.

    python -m benchmarks.costs

Host times, taken with the device stubbed out, and FLOP counts hold for any device. The CPU back end is
compared with the machine's peak rates.
"""

import gc
import statistics
import tempfile
import time

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import MODEL, machine_limits
from hpu_mm import LLM, SamplingParams, env
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.backends.kernels import Kernels
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.qa import synthetic
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import checkpoints

RNG = np.random.default_rng(0)


class StubbedCard(CpuBackend):
    """This back end pads steps as a card does, but runs each graph once and then returns that result."""

    pads = overlaps_steps = True

    def graph(self, function):
        kept = []

        def replay(*args):
            kept.extend([] if kept else [function(*args)])
            return kept[0]

        return replay


def host_times(folder):
    """Prints the host's time for a decode step, and how it grows with context, sampling and queue length."""
    limits = {
        "max_num_seqs": 128,
        "max_model_len": 5632,
        "max_num_batched_tokens": 512,
        "max_num_prefill_seqs": 1,
    }
    config = EngineConfig(
        model=folder, limit_mm_per_prompt={"image": 1}, enable_prefix_caching=False, **limits
    )
    engine = EngineBuilder(config, StubbedCard("bfloat16")).build()

    def requests(count, prompt_tokens, answer_tokens, **settings):
        params = SamplingParams(max_tokens=answer_tokens, ignore_eos=True, **settings or {"temperature": 0})
        media = {"image": synthetic.picture(RNG, (100, 100))}
        prompt = {"prompt_token_ids": [512] + [7] * prompt_tokens, "multi_modal_data": media}
        return [engine.processor.from_prompt(prompt, params)] * count

    def decode_step(context, **settings):
        # Answers of 400 tokens keep every request running until the timing ends.
        for request in requests(128, context, 400, **settings):
            engine.add(request)
        # All prefills run before any decode, so that every row has the same context length.
        while engine.core.counters()["waiting"]:
            engine.core.scheduler._decode_is_due = False
            engine.step()
        times = []
        for _ in range(200):
            started = time.perf_counter()
            rows = len(engine.step())
            times.append(time.perf_counter() - started)
        assert rows == 128
        engine.abort_all()
        return 1000 * statistics.median(times[30:])

    def per_request(count):
        gc.collect()
        listed, started = requests(count, 20, 16), time.perf_counter()
        for request in listed:
            engine.add(request)
        while engine.has_work:
            engine.step()
        return (time.perf_counter() - started) / count

    sampled = {"repetition_penalty": 1.05, "top_p": 0.9}
    steps = [(decode_step(500), decode_step(5000), decode_step(500, **sampled)) for _ in range(3)]
    short, long, penalized = map(statistics.median, zip(*steps, strict=True))
    print(f"Host time of a decode step, 128 rows: {short:.2f} ms; at 10x the context, {long / short:.2f}x")
    print(f"With a repetition penalty and top-p: {penalized / short:.2f}x")
    queued = statistics.median(per_request(5000) / per_request(500) for _ in range(3))
    print(f"Host time a request, 5,000 queued against 500: {queued:.2f}x")


def tower_flops():
    """Prints the FLOPs of Llama 3.2 11B's vision tower for one tile, and for the reference's four tiles."""
    resolved = ResolvedConfig.read(EngineConfig(model="tests/support/configs/llama-3.2-11b-vision"))
    backend = MetaBackend("bfloat16", 2**40, 1, graphs=False)
    backend.kernels = Kernels()  # The FLOP counter can see the attention of these kernels.
    encoder = load_model(resolved, backend, TensorSource()).model.encoder

    def count(tiles):
        with FlopCounterMode(display=False) as counter:
            pixels = torch.empty(tiles, 3, 560, 560, dtype=torch.uint8, device="meta")
            encoder(pixels, torch.empty(tiles, 3, dtype=torch.int64, device="meta"), None, False)
        return counter.get_total_flops() / 1e12

    one, four = count(1), count(4)
    print(f"11B's tower: {one:.1f} TFLOP for one tile, {four:.1f} for the reference's four: {one / four:.2f}")


def on_the_cpu():
    """Prints what caching saves on a repeated image, and how near prefill gets to the CPU's peak rate."""
    llm = LLM(MODEL, device="cpu", mm_processor_kwargs={"size": {"longest_edge": 1024}}, block_size=16)

    def first_token(prompt):
        started = time.perf_counter()
        (llm.chat if isinstance(prompt, list) else llm.generate)(
            prompt, SamplingParams(temperature=0, max_tokens=1)
        )
        return time.perf_counter() - started

    firsts, seconds, texts, rates = [], [], [], []
    for _ in range(3):
        image = synthetic.image_part(RNG, (800, 800))
        firsts.append(first_token(synthetic.user(image, "What is this?")))
        seconds.append(first_token(synthetic.user(image, "Which colours does it have?")))
        texts.append(first_token({"prompt_token_ids": RNG.integers(1000, size=512).tolist()}))
        rates.append(1e9 * machine_limits()["gflops"])
    print(
        f"A second question about a picture of 5 tiles: first token {min(firsts) / min(seconds):.1f}x sooner"
    )

    def flops(tokens, layers, weights, width, causal):
        return tokens * layers * (2 * weights + (2 if causal else 4) * tokens * width)

    text = {"layers": 30, "weights": 576 * (960 + 576 + 3 * 1536), "width": 576, "causal": True}
    image = 5 * flops(1024, 12, 12 * 768**2, 768, causal=False) + flops(345, **text)
    rate = max(rates)
    print(
        f"Of {rate / 1e9:.0f} GFLOP/s: that picture's first token reaches {image / min(firsts) / rate:.0%}, ",
        end="",
    )
    print(f"and a text prefill of 512 tokens {flops(512, **text) / min(texts) / rate:.0%}")


def after_a_video(folder):
    """Prints the decode speed after a video, relative to the speed after a text of as many tokens."""
    llm = LLM(folder, device="cpu", enable_prefix_caching=False)

    def decode(chat):
        (result,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=100, ignore_eos=True))
        return result.metrics.finished_time - result.metrics.first_token_time, len(result.prompt_token_ids)

    video = synthetic.user(synthetic.video_part(RNG, (224, 224), 16))
    text = synthetic.user("a" * (decode(video)[1] - decode(synthetic.user("a"))[1] + 1))
    ratios = [decode(text)[0] / decode(video)[0] for _ in range(15)]
    print(
        f"Decode after a video of 16 frames: {statistics.median(ratios):.2f} of its speed after as much text"
    )


if __name__ == "__main__":
    # An engine asks for huge pages too, but that must happen before this script makes its first tensor.
    env.prefer_huge_pages()
    with tempfile.TemporaryDirectory() as scratch:
        host_times(checkpoints.build("mllama-tiny", f"{scratch}/mllama"))
        after_a_video(checkpoints.build("qwen2.5-vl-tiny", f"{scratch}/qwen"))
    tower_flops()
    on_the_cpu()
