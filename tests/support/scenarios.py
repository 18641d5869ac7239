"""Tests run these scenarios on the simulated card. Each runs in a new process, and returns what it saw."""

import asyncio
import contextlib
import gc
import io
import json
import os
import random

from hpu_mm import LLM, AsyncLLM, DoesNotFitError, SamplingParams, StructuredOutputsParams
from hpu_mm.backends.select import open_backend
from hpu_mm.cli import main
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.qa.doctor import examine
from tests.support import chats
from tests.support.inputs import histories


def _card():
    import habana_frameworks.torch  # noqa: F401 - with several ranks, the engine has not
    from habana_frameworks.sim import card, stats

    return card, stats


def random_params(rng):
    choices = {
        "temperature": [0, 0.7, 1.3],
        "top_p": [0.5, 0.95],
        "top_k": [1, 40],
        "min_p": [0.05],
        "seed": [rng.randrange(1000)],
        "n": [3],
        "presence_penalty": [0.5],
        "frequency_penalty": [-0.3],
        "repetition_penalty": [1.2],
        "logit_bias": [{5: 3.0}, dict.fromkeys(range(300), 0.5)],
        "logprobs": [0, 3, 20],
        "prompt_logprobs": [0, 2],
        "min_tokens": [1],
        "stop": ["ba"],
    }
    chosen = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.2}
    return SamplingParams(max_tokens=rng.randint(1, 12), **chosen)


def report(command, folder, options):
    """Runs a command with --json, and returns the parsed output."""
    flags = [text for name, value in options.items() for text in (f"--{name}", json.dumps(value).strip('"'))]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([command, str(folder), "--json", *flags]) == 0
    gc.collect()
    return json.loads(printed.getvalue())


def profiles(cases):
    return [report("profile", folder, options) for folder, options in cases]


def answers(folder, conversations, params=chats.GREEDY, **options):
    with LLM(folder, **options) as llm:
        card, stats = _card()
        before = stats.snapshot()
        seen = {"results": llm.chat(conversations, params), "stats": llm.stats(), "card": stats.since(before)}
        seen["weights_bytes"] = llm._engine.core.report.weights_bytes
    return seen | {"memory_after_close": card.in_use}


def with_adapters(folder, conversations, lora_requests, **options):
    llm = LLM(folder, **options)
    card, stats = _card()
    before, card.peak = stats.snapshot(), card.in_use
    results = llm.chat(conversations, chats.GREEDY, lora_request=lora_requests)
    return {
        "results": results,
        "card": stats.since(before),
        "peak": card.peak,
        "memory": llm._engine.core.report.memory,
    }


def traffic(folder, name, requests, **options):
    """Sends the standard conversations, and then random requests in bursts of any size."""
    llm, rng = LLM(folder, **options), random.Random(0)
    card, stats = _card()
    before, card.peak = stats.snapshot(), card.in_use
    results = llm.chat(chats.standard(name), chats.GREEDY)
    while requests:
        burst = min(requests, rng.choice([1, 2, 5, 20, 40]))
        asked = [chats.random_for(name, rng) for _ in range(burst)]
        answered = llm.chat(asked, [random_params(rng) for _ in asked])
        assert {output.finish_reason for result in answered for output in result.outputs} <= {
            "stop",
            "length",
        }
        requests -= burst
    seen = {"results": results, "stats": llm.stats(), "card": stats.since(before), "peak": card.peak}
    seen["decode"] = decode_cost(llm, chats.standard(name)[0], top_p=0.9, top_k=20, repetition_penalty=1.1)
    seen["layers"] = layers_of(folder)
    llm.close()
    return seen | {"capacity": card.capacity, "profile": report("profile", folder, options)}


def layers_of(folder):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    return text.get("decoder_layers") or text["num_hidden_layers"]


def decode_costs(folder, cases, **options):
    llm = LLM(folder, enable_prefix_caching=False, **options)
    return [decode_cost(llm, chat, **settings) for chat, settings in cases]


def decode_cost(llm, chat, **settings):
    """Returns the card's counters for one decode step."""
    _, stats = _card()

    def total(tokens):
        before = stats.snapshot()
        llm.chat(chat, SamplingParams(max_tokens=tokens, ignore_eos=True, **settings))
        return stats.since(before)

    total(6)  # This first run encodes the media, and fills the prefix cache.
    short, long = total(2), total(6)
    return {name: (long[name] - short[name]) / 4 for name in long}


def start_up(folder, **options):
    """Returns the start-up report, the card's counters, and the memory that dropping every graph frees."""
    from hpu_mm.bucketing.buckets import Phase

    engine = EngineBuilder(EngineConfig(model=folder, **options)).build()
    card, stats = _card()
    seen = {"report": engine.core.report, "card": stats.snapshot()}
    with_graphs = card.in_use
    engine.core.executor.call(lambda worker: worker.runner.graphs.drop(*Phase))
    gc.collect()
    return seen | {"graph_bytes": with_graphs - card.in_use}


def decode_attention_error(float32_scores):
    """Returns decode attention's error against float64, with scores near 380 as in Qwen2.

    The four blocks are taken in two parts, as those of a large batch are.
    """
    backend = open_backend(EngineConfig(model="none"))
    import torch

    from hpu_mm.backends import static_attention
    from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
    from hpu_mm.spec import AttentionSpec

    static_attention.MAX_PART_BYTES = 2 * 4 * 128 * (4 if float32_scores else 2)
    torch.manual_seed(0)
    bias = (380 / 128**0.5) ** 0.5
    query, keys = ((torch.randn(count, heads, 128) + bias).bfloat16() for count, heads in ((1, 4), (64, 1)))
    values = torch.randn(64, 1, 128).bfloat16()
    wanted = (query[0].double() @ keys[:, 0].double().T / 128**0.5).softmax(-1) @ values[:, 0].double()
    attention = backend.attention(AttentionSpec("media", 1, 128, float32_scores=float32_scores))

    def attend(query, keys, values, table):
        metadata = attention.prepare(AttentionInputs(True, 1, 16, BlockTable(*table)))
        return attention(query, None, None, metadata, KVCache(Slots(keys), Slots(values)))

    table = torch.tensor([(block, 16, 0, 1) for block in range(4)]).T.contiguous()
    with torch.inference_mode():
        found = backend.graph(backend.region(attend))(*(x.to("hpu") for x in (query, keys, values, table)))
        return float((found.cpu()[0] - wanted).norm() / wanted.norm())


def after_a_failed_capture():
    backend = open_backend(EngineConfig(model="none"))
    x = backend.zeros(2)
    with contextlib.suppress(ZeroDivisionError):
        backend.graph(lambda x: x + 1 / 0)(x)
    backend.graph(lambda x: x + 1)(x)


def decode_launches(worker):
    from hpu_mm.bucketing.buckets import Phase
    from hpu_mm.worker.dummy_steps import DummySteps, dummy_run

    runner, (_, stats) = worker.runner, _card()
    (bucket,), before = runner.graphs.buckets.largest(Phase.DECODE), stats.snapshot()
    dummy_run(runner, bucket, DummySteps(runner.spec, runner.bounds).filling(bucket))
    return stats.since(before)["launches"]


def answers_on_ranks(folder, conversations, **options):
    with LLM(folder, **options) as llm:
        seen = {"results": llm.chat(conversations, chats.GREEDY), "stats": llm.stats()}
        return seen | {"launches": llm._engine.core.executor.call(decode_launches)}


def attention_in_slices(limit):
    """Returns FusedSDPA's result and number of calls, without and with `limit` on a mask's size."""
    import torch

    from hpu_mm.backends import hpu

    _, stats = _card()
    torch.manual_seed(0)
    shapes = [(1, 4, 10, 8), (1, 2, 16, 8), (1, 2, 16, 8), (1, 1, 10, 16)]
    tensors, seen = [torch.randn(shape).to("hpu") for shape in shapes], []
    for hpu._MASK_BYTES_LIMIT in (2**31, limit):
        before = stats.snapshot()
        seen.append((hpu.FusedKernels().attention(*tensors).cpu(), stats.since(before)["fused_kernels"]))
    return seen


def recipe_setting(**options):
    open_backend(EngineConfig(**options))
    return os.environ["PT_HPU_RECIPE_CACHE_CONFIG"]


def doctor_with_a_wrong_kernel():
    """Returns the doctor's failures before a kernel is broken, after, and with fused kernels off."""

    def failures(**settings):
        _, checks = examine(EngineConfig(model="none", **settings))
        return {check.name: check.detail for check in checks if check.status != "passed"}

    sound = failures()
    import torch

    from hpu_mm.backends import hpu

    torch.compiler.reset()  # Otherwise the compiled code of the correct kernel would run again.
    hpu.FusedKernels.apply_rope = lambda kernels, x, cos, sin: x * cos
    return sound, failures(), failures(disabled_kernels="attention,rms_norm,rotate")


def with_unprofiled_memory(folder, size, **options):
    """Runs traffic after a warm-up that takes `size` bytes which no profile saw, as recipes do."""
    from hpu_mm.worker import worker

    real, recipes = worker.warm_up, []

    def warm_up(runner):
        recipes[:] = recipes or [runner.backend.zeros(size // 4)]
        return real(runner)

    worker.warm_up = warm_up
    try:
        llm = LLM(folder, **options)
    except DoesNotFitError as error:
        return str(error)
    card, stats = _card()
    before, card.peak = stats.snapshot(), card.in_use
    results = llm.chat(chats.mixed_chats(), chats.GREEDY)
    return {"results": results, "card": stats.since(before), "peak": card.peak / card.capacity}


def real_world_requests(whisper, qwen):
    """Returns the card's counters over transcriptions that fall back, shrunk media and odd histories."""
    small, counts = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 2, "block_size": 32}, []
    with LLM(whisper, **small) as llm:
        before = _card()[1].snapshot()
        heard = llm.transcribe(
            (chats.sound(0, 5), 16000),
            SamplingParams(temperature=0, max_tokens=6),
            timestamps=True,
            logprob_threshold=0,
        )
        counts.append(_card()[1].since(before))
    with LLM(qwen, **small | {"max_model_len": 512}) as llm:
        before, photo = _card()[1].snapshot(), chats.picture(0, (4032, 3024))
        calling = {"role": "assistant", "tool_calls": [histories.call("a", "{")]}
        history = [
            chats.user(photo),
            calling,
            histories.result("a", [chats.video(0, 5, (640, 480)), "<|image_pad|>"]),
        ]
        schema = StructuredOutputsParams(json={"type": "string", "format": "uuid4"})
        params = SamplingParams(logprobs=2, structured_outputs=schema, max_tokens=16)
        (result,) = llm.chat(history, params, tools=histories.TOOLS)
        assert len(result.prompt_token_ids) > 480  # The video was shrunk to fill the context.
        counts.append(_card()[1].since(before))
    return heard, counts


def experts_errors(count, first, total, fp8=False):
    """Returns how far the card's experts are from torch's, loose and in a region, for one rank's share."""
    backend = open_backend(EngineConfig(model="none", dtype="float32"))
    import torch

    from hpu_mm.backends.kernels import FP8, Experts, Kernels

    torch.manual_seed(0)
    x, gate_up, down = torch.randn(9, 8), list(torch.randn(count, 12, 8)), list(torch.randn(count, 8, 6))
    shares, routes = torch.rand(9, total).topk(3)
    scales = [], []
    if fp8:
        scales = list(torch.rand(count, 12)), list(torch.rand(count, 8))
        gate_up, down = ([matrix.to(FP8) for matrix in listed] for listed in (gate_up, down))
    wanted = Kernels().mixture_of_experts(x, routes, shares, Experts(gate_up, down, first, total, *scales))
    moved = [[tensor.to("hpu") for tensor in listed] for listed in (gate_up, down, *scales)]
    experts = Experts(*moved[:2], first, total, *moved[2:])
    loose = backend.kernels.mixture_of_experts
    with torch.inference_mode():
        inputs = [tensor.to("hpu") for tensor in (x, routes, shares)]
        return [
            float((run(*inputs, experts).cpu() - wanted).abs().max())
            for run in (loose, backend.region(loose))
        ]


def answers_with(folder, conversations, params, lora_requests, **options):
    with LLM(folder, **options) as llm:
        return llm.chat(conversations, params, lora_request=lora_requests)


def compiler_switches(**options):
    open_backend(EngineConfig(model="none", **options))
    from habana_frameworks.torch import hpu

    return hpu.compiler_switches


def two_async_engines(folder, **options):
    """Returns the card's counts during a request to each of two engines in turn, and what closing left."""
    seen = []

    async def ask(llm):
        return [result async for result in llm.chat(chats.text_chats()[0], chats.GREEDY)][-1]

    gc.disable()  # or else a chance collection would free the card
    engines = []  # a program may keep a closed engine
    for _ in range(2):
        engines.append(llm := AsyncLLM(folder, **options))
        card, stats = _card()
        before = stats.snapshot()
        result = asyncio.run(ask(llm))
        counts = stats.since(before)
        llm.close()
        seen.append({"result": result, "card": counts, "memory_after_close": card.in_use})
    return seen


def after_a_failed_start(folder, **options):
    """Returns the bytes that the card still holds while a start-up's error is being handled."""
    gc.disable()
    try:
        LLM(folder, **options)
    except DoesNotFitError:
        return _card()[0].in_use


def profiled_activities(folder, **options):
    """Returns the activities that the engine asks torch's profiler to record.

    Intel's bridge adds its activity in Python, so torch's list of supported ones may lack the card.
    """
    from unittest import mock

    from torch.profiler import ProfilerActivity

    with (
        LLM(folder, **options) as llm,
        mock.patch("torch.profiler.supported_activities", return_value={ProfilerActivity.CPU}),
        mock.patch("torch.profiler.profile") as profile,
    ):
        llm.start_profile()
    return sorted(activity.name for activity in profile.call_args.kwargs["activities"])


def word_times(folder, audio, params, **options):
    with LLM(folder, **options) as llm:
        card, stats = _card()
        before, card.peak = stats.snapshot(), card.in_use
        heard = llm.transcribe(
            audio,
            params,
            word_timestamps=True,
            logprob_threshold=None,
            compression_ratio_threshold=None,
            language="en",
        )
        return {
            "heard": heard,
            "card": stats.since(before),
            "spare": llm._engine.core.report.memory.peak - card.peak,
        }
