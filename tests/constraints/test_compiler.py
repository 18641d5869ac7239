"""A request is plain data: after pickling, a step loop with a fresh compiler gives the same answer."""

import asyncio
import gc
import pickle
import threading
import weakref
from dataclasses import replace

import pytest

from hpu_mm import LLM, RequestError, SamplingParams
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.constraints import grammars
from hpu_mm.constraints.answer_rules import ChatStyle
from hpu_mm.constraints.compiler import ConstraintCompiler
from hpu_mm.request import ForcedTokens
from hpu_mm.sampling_params import StructuredOutputsParams
from tests.support import chats

HI = [chats.user("hi")]
DIGITS = StructuredOutputsParams(regex="[0-9]{6}")
SCHEMA = {"properties": {"x": {"enum": [12345]}}, "required": ["x"], "additionalProperties": False}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "strict": True, "parameters": SCHEMA}}]}


def open_llm(folder, **options):
    return LLM(folder, device="cpu", dtype="float32", **options)


@pytest.fixture(scope="module")
def thinker(checkpoint):
    with open_llm(checkpoint("qwen3-tiny"), max_model_len=1024) as llm:
        yield llm._engine


def build(engine, messages=HI, options=None, style=None, **sampling):
    processor = engine.processor
    params = SamplingParams(**{"n": 2, "seed": 1, "max_tokens": 12} | sampling)
    draft = processor.draft_chat(messages, params, options or {}, style=style or ChatStyle())
    return asyncio.run(processor.finish(draft))


def fresh_compiler(engine):
    return ConstraintCompiler(engine.processor.tokenizer, engine.processor.spec.vocab_size)


def answers(engine, request):
    result = engine.add(request)
    while engine.has_work:
        engine.step()
    return [(output.token_ids, output.text, output.finish_reason) for output in result.outputs]


def assert_survives_pickling(engine, request, monkeypatch, **without):
    """Compares the answers before and after pickling, and checks that they depend on the tested field."""
    wanted = answers(engine, request)
    assert answers(engine, replace(request, **without)) != wanted
    monkeypatch.setattr(engine.core, "_constraints", fresh_compiler(engine))
    assert answers(engine, pickle.loads(pickle.dumps(request))) == wanted


@pytest.mark.parametrize(
    "kind", ["grammar", "budget", "budget, then grammar", "grammar or call", "lists", "all", "forced"]
)
def test_a_pickled_constraint_gives_the_same_answers(thinker, monkeypatch, kind):
    thinks = {"logit_bias": {thinker.processor.thinking.opening_id: 60}, "frequency_penalty": 2}
    budget = {"style": ChatStyle(thinking_budget=2), **thinks}
    grammar = {"structured_outputs": DIGITS}
    options = {
        "grammar": {"options": {"enable_thinking": False}, **grammar},
        "budget": budget,
        "budget, then grammar": budget | grammar,
        "grammar or call": {"options": TOOLS, "style": ChatStyle(may_call=True), **grammar},
        "lists": {"allowed_token_ids": list(range(40, 90)), "bad_words": ["a", "the cats"]},
        "all": budget | grammar | {"bad_words": ["1", "2"]},
        "forced": {"max_tokens": 3},
    }
    request = build(thinker, **options[kind])
    if kind == "forced":
        request = replace(request, constraint=ForcedTokens((50, 60, 70), thinker.processor.spec.vocab_size))
    assert len(pickle.dumps(request.constraint)) < 4000
    assert_survives_pickling(thinker, request, monkeypatch, constraint=None)


def test_a_pickled_strict_tool_still_binds_its_arguments(thinker):
    spec = pickle.loads(pickle.dumps(build(thinker, options=TOOLS).constraint))
    constraint = fresh_compiler(thinker).start(spec)

    def allowed_count():
        mask = constraint.allowed()
        return int.from_bytes((mask if isinstance(mask, tuple) else mask.result()).bits, "little").bit_count()

    for token in thinker.processor.tokenizer.encode('{"name": "f", "arguments": {"x": 123'):
        allowed_count()
        constraint.accept_token(token)
    assert 0 < allowed_count() <= 2  # Only "4" or "45" may follow.


def test_a_pickled_stop_scope_still_ignores_the_thinking(thinker, monkeypatch):
    bias = {thinker.processor.thinking.opening_id: 60}
    request = build(thinker, stop="think", logit_bias=bias)
    assert_survives_pickling(thinker, request, monkeypatch, stop_scope=None)


@pytest.mark.parametrize(
    ("name", "part", "field"),
    [
        ("whisper-tiny", chats.clip(0, 1), "constraint"),
        ("qwen2.5-vl-tiny", chats.picture(0), "positions"),
    ],
)
def test_a_pickled_request_with_media_gives_the_same_answers(checkpoint, monkeypatch, name, part, field):
    with open_llm(checkpoint(name), enable_prefix_caching=False) as llm:
        request = build(llm._engine, [chats.user(part, "what is this?")], temperature=0)
        assert_survives_pickling(llm._engine, request, monkeypatch, **{field: None})


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_slow_compilation_stalls_only_its_own_sequences(thinker, monkeypatch, overlaps):
    request = build(thinker, options={"enable_thinking": False}, structured_outputs=DIGITS)
    wanted = [token_ids for token_ids, _, _ in answers(thinker, request)]
    released, threads, compile_grammar = threading.Event(), [], grammars.Grammar

    def slow(*arguments):
        threads.append(threading.current_thread())
        assert released.wait(60)
        return compile_grammar(*arguments)

    monkeypatch.setattr(grammars, "Grammar", slow)
    monkeypatch.setattr(thinker.core, "_constraints", fresh_compiler(thinker))
    monkeypatch.setattr(thinker.core, "mask_timeout", 0.001)
    monkeypatch.setattr(CpuBackend, "overlaps_steps", overlaps)
    monkeypatch.setattr(thinker.core, "report", thinker.core.report._replace(overlaps_steps=overlaps))
    held, aborted = (thinker.add(pickle.loads(pickle.dumps(request))) for _ in range(2))
    free = thinker.add(build(thinker))
    thinker.abort(aborted.request_id)
    while not free.finished:
        thinker.step()
    assert [output.token_ids for output in held.outputs] == [[], []]
    released.set()
    while thinker.has_work:
        thinker.step()
    assert [output.token_ids for output in held.outputs] == wanted
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_a_bad_grammar_is_refused_when_built_and_fails_alone_in_the_loop(thinker):
    with pytest.raises(RequestError, match="the structured output"):
        build(thinker, structured_outputs=StructuredOutputsParams(regex="("))
    unchecked = replace(build(thinker), constraint=grammars.GrammarSpec(("start: (",)))
    assert answers(thinker, unchecked) == [([], "", "error")] * 2


def test_a_compiled_grammar_is_freed_with_its_last_request(thinker, monkeypatch):
    live, compile_grammar = weakref.WeakSet(), grammars.Grammar

    def tracked(*arguments):
        live.add(grammar := compile_grammar(*arguments))
        return grammar

    monkeypatch.setattr(grammars, "Grammar", tracked)
    request = build(thinker, structured_outputs=StructuredOutputsParams(regex="[a-c]{3}"), bad_words=["a"])
    gc.collect()
    assert len(live) == 1
    del request
    gc.collect()
    assert not live
