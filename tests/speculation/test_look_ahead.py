"""Each position of a verify step gets the sampling row that it would get in a step of its own."""

import random
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from llguidance import grammar_from

from hpu_mm import LLM, RequestError, SamplingParams, StructuredOutputsParams
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.chat.thinking import ThinkingPhase
from hpu_mm.chat.tool_formats import TAGGED_JSON, ToolCall
from hpu_mm.config import EngineConfig
from hpu_mm.constraints import matchers
from hpu_mm.constraints.call_grammars import CallGrammars
from hpu_mm.constraints.compiler import ConstraintCompiler
from hpu_mm.constraints.definitions import structured_output_definition
from hpu_mm.constraints.grammars import GrammarConstraint, GrammarSpec
from hpu_mm.constraints.strict_calls import StrictCallsSpec
from hpu_mm.constraints.thinking_budget import ThinkingSpec
from hpu_mm.constraints.token_lists import TokenListsSpec
from hpu_mm.layers.sampler import Settings, apply_penalties
from hpu_mm.models.whisper.tokens import TranscriptRules
from hpu_mm.request import ForcedTokens, Request, SelfContainedSpec, TokenMask
from hpu_mm.scheduler.look_ahead import Drafts
from hpu_mm.scheduler.sampling_state import SamplingState
from hpu_mm.step import NO_TOKEN, SamplingRow
from tests.support import chats
from tests.support.checkpoints import reasoning_templates as templates
from tests.support.inputs.call_formats import chatters
from tests.support.marks import cases

FIELDS = {
    "name": {"type": "string", "maxLength": 6},
    "kind": {"enum": ["cat", "cattle", "dog"]},
    "sizes": {"type": "array", "items": {"type": "integer", "maximum": 99}, "maxItems": 3},
    "is_tame": {"type": "boolean"},
}
FORM = {"type": "object", "properties": FIELDS, "required": ["name", "sizes"], "additionalProperties": False}
# Both branches reach the same Earley row in the same lexer state, which llguidance's mask cache confuses.
TWIN_BRANCHES = (
    'start: ("x" WORD "," | "y" WORD ";" | "zzz" ("x" WORD "." | "y" WORD "!"))+\nWORD: /a[ab]{0,2}/'
)
NO_ROLLBACK = 'start: (word "end")+\nword[max_tokens=3]: /[a-c]+/'
# Published tokenizers merge JSON's punctuation like this, which leaves those tokens unforced.
PUNCTUATION = [
    ('"', ":"),
    ('"', ","),
    ('"', "}"),
    ("Ġ", '"'),
    ("{", '"'),
    ('":', '"'),
    ('",', '"'),
    ('Ġ"', "$"),
]
PARAMS = SamplingParams(temperature=0.7, frequency_penalty=0.5, min_tokens=5, max_tokens=100)
MAX_TOKENS = 60
SPECULATION = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
DRAFTING = {"device": "cpu", "dtype": "float32", "speculative_config": SPECULATION}


class Rules:
    """This class writes and starts constraints for one family's tokenizer."""

    def __init__(self, model):
        self.model, self.tokenizer = model, model.tokenizer
        self.size = len(self.tokenizer.reference)
        self.end = self.tokenizer.reference.eos_token_id
        self.compiler = ConstraintCompiler(self.tokenizer, self.size)

    def grammar(self, *definitions):
        return GrammarSpec(definitions, frozenset([self.end]))

    def lark(self, text):
        return self.grammar(grammar_from("lark", text))

    def json(self, schema):
        wanted = StructuredOutputsParams(json=schema)
        return self.grammar(structured_output_definition(wanted, EngineConfig(model="none")))

    def calls(self, form=None, schema=FORM):
        return CallGrammars(form or self.model.form, self.tokenizer, ["f"], {"f": schema}, 2**17)

    def thinking(self, answer):
        stops = frozenset([self.end])
        return ThinkingSpec(self.model.thinking, ThinkingPhase.MAY_THINK, 4, stops, "", answer)

    def lists(self, inner, words=("ab", "cat", "a b c"), allowed=()):
        return TokenListsSpec(np.array(allowed, np.int32).tobytes(), words, None, inner)

    def whisper(self, header=(), has_timestamps=True):
        end = self.size - 60
        return TranscriptRules(self.size, end, end + 9, (5, 6), (7,), 10, header, has_timestamps, False)

    def state(self, spec, params=PARAMS, stops=True):
        request = Request((1, 2), params, stop_ids=frozenset([self.end] * stops), constraint=spec)
        state = SamplingState(request, "seed", self.compiler.start(spec))
        state.assign_slot(1, self.size)
        state.await_mask(None)
        return state


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    chatter, real = chatters(tmp_path_factory), templates.byte_tokenizer

    def with_punctuation(size, specials, added=(), joins=()):
        return real(size, specials, added, [*joins, *PUNCTUATION])

    with mock.patch.object(templates, "byte_tokenizer", with_punctuation):
        return {name: Rules(chatter(name)) for name in ("qwen3.5", "gemma4")}


@pytest.fixture
def rules(families):
    return families["qwen3.5"]


SPECS = {
    "none": lambda x: None,
    "form": lambda x: x.json(FORM),
    "any JSON": lambda x: x.json({"type": "object"}),
    "twin branches": lambda x: x.lark(TWIN_BRANCHES),
    "end token in a rule": lambda x: x.lark(f'start: ("a" | "b" <[{x.end}]> "c")+ "d"'),
    "no rollback": lambda x: x.lark(NO_ROLLBACK),
    "required call": lambda x: x.grammar(x.calls().whole_answer(is_parallel=True)),
    "form or call": lambda x: x.grammar(*x.json(FORM).definitions, x.calls(TAGGED_JSON).whole_answer(True)),
    "strict call": lambda x: StrictCallsSpec.of(x.calls()),
    "budget": lambda x: x.thinking(None),
    "lists, budget and form": lambda x: x.lists(x.thinking(x.json(FORM))),
    "lists": lambda x: x.lists(None, allowed=x.tokenizer.encode("a b c ab cat")),
    "timestamps": lambda x: x.lists(x.whisper()),
    "header": lambda x: x.whisper(((8, 9), (10,), (11,)), has_timestamps=False),
    "forced": lambda x: ForcedTokens(tuple(range(100, 100 + MAX_TOKENS)), x.size),
}


def allowed_by(mask, size):
    bits = np.unpackbits(np.frombuffer(mask.bits, np.uint8), bitorder="little") if mask else np.ones(size)
    return np.flatnonzero(bits[:size]).tolist()


def ready(drafts):
    return drafts.result(60) if isinstance(drafts, Future) else drafts


def random_answer(rules, spec, stops, rng):
    """Returns an answer that was made token by token, with each token's row. It favours telling tokens."""
    model, state = rules.model, rules.state(spec, stops=stops)
    telling = {*model.spelled('"]}:,>\nab'), model.thinking.opening_id, rules.size - 1, rules.size - 30}
    phrases = ['{"name": "f", "arguments": {', "<function=f>\n", model.form.opening, "\n</parameter>\n"]
    token_ids, rows, phrase = [], [], []
    while len(token_ids) < MAX_TOKENS:
        rows.append(state.next_row())
        allowed = allowed_by(rows[-1].mask, rules.size)
        if not (phrase and phrase[0] in allowed):
            phrase = rules.tokenizer.encode(rng.choice(phrases)) if rng.random() < 0.2 else []
        if not (phrase and phrase[0] in allowed):
            phrase = [rng.choice(rng.choice([sorted(telling.intersection(allowed)) or allowed, allowed]))]
        token_ids.append(phrase.pop(0))
        if (stops and token_ids[-1] == rules.end) or len(token_ids) == MAX_TOKENS:
            break
        state.accept_tokens(token_ids[-1:])
        try:
            state.await_mask(None)
        except RequestError:
            break
    return token_ids, rows


def rows_after(rules, spec, stops, token_ids):
    """Returns the row before each token and after the last, from a state that gets no drafts."""
    state = rules.state(spec, stops=stops)
    rows = [state.next_row()]
    for token_id in token_ids:
        state.accept_tokens([token_id])
        state.await_mask(None)
        rows.append(state.next_row())
    return rows


def settings_of(row):
    return row._replace(history=None, new_token_id=NO_TOKEN, accepted_ids=(), draft_ids=())


def check_answer(rules, spec, rng):
    """Repeats a random answer with right, wrong and abandoned drafts, and returns how many were accepted."""
    stops = rng.random() < 0.7
    answer, plain_rows = random_answer(rules, spec, stops, rng)
    state, position, counted, num_accepted = rules.state(spec, stops=stops), 0, [], 0
    while position < len(answer):
        state.await_mask(None)
        limit = min(rng.randint(1, 5), MAX_TOKENS - 1 - position)
        proposed = answer[position:][: rng.randint(0, 6)]
        if proposed and rng.random() < 0.6:  # The wrong token is mostly one that the mask lets pass.
            index = rng.randrange(len(proposed))
            wrong = allowed_by(plain_rows[position + index].mask, rules.size)
            proposed[index] = rng.choice(wrong if rng.random() < 0.8 else [NO_TOKEN, rules.size, rules.end])
        drafts = state.look_ahead(proposed, limit) if rng.random() < 0.9 else Drafts()
        drafts = Drafts() if rng.random() < 0.1 else ready(drafts)
        token_ids, rows = list(drafts.token_ids), state.next_rows(drafts)
        assert len(token_ids) <= limit
        assert not (stops and rules.end in token_ids)

        is_right = token_ids == answer[position:][: len(token_ids)] and position + len(rows) <= len(answer)
        wanted = plain_rows if is_right else rows_after(rules, spec, stops, answer[:position] + token_ids)
        assert list(map(settings_of, rows)) == list(map(settings_of, wanted[position:][: len(rows)]))
        assert all(len(allowed_by(row.mask, rules.size)) == 1 for row in rows[: drafts.num_forced])
        new_ids = [*rows[0].accepted_ids, rows[0].new_token_id] if position else []
        counted += new_ids
        for index, row in enumerate(rows):
            assert (row.accepted_ids, row.new_token_id) == (rows[0].accepted_ids, rows[0].new_token_id)
            assert [*counted, *row.draft_ids] == answer[:position] + token_ids[:index]

        kept = answer[position:][:1]
        while position + len(kept) < len(answer) and kept == token_ids[: len(kept)]:
            kept.append(answer[position + len(kept)])
        position, num_accepted = position + len(kept), num_accepted + len(kept) - 1
        if position < len(answer):
            state.accept_tokens(kept)
    return num_accepted


@pytest.mark.parametrize(
    ("family", "kind", "count"),
    cases(
        ["qwen3.5", "gemma4"],
        SPECS,
        [4, 60],
        usual=lambda family, kind, count: count == 4,
        quick=lambda family, kind, count: family == "qwen3.5",
    ),
)
def test_drafts_get_the_rows_of_single_steps(families, family, kind, count):
    rules = families[family]
    spec = SPECS[kind](rules)
    spec = spec and rules.compiler.compile(spec)
    assert sum(check_answer(rules, spec, random.Random(seed)) for seed in range(count)) > 0


def feed(state, token_ids):
    for token_id in token_ids:
        state.accept_tokens([token_id])
        state.await_mask(None)


def test_a_rejected_branch_leaves_no_mask_behind(rules):
    a, x, y, comma, semicolon = rules.model.spelled("axy,;")
    state = rules.state(rules.lark(TWIN_BRANCHES))
    feed(state, [x, a, comma])
    assert ready(state.look_ahead([x, a], 2)).token_ids == [x, a]
    state.accept_tokens([y])
    state.await_mask(None)
    feed(state, [a])
    assert (state.next_row().mask.allows(comma), state.next_row().mask.allows(semicolon)) == (False, True)


def test_a_steps_work_does_not_grow_with_the_answer(rules, monkeypatch):
    calls = []

    class Counted:
        def __init__(self, matcher):
            self.matcher = matcher

        def __getattr__(self, name):
            calls.append(name)
            return getattr(self.matcher, name)

        def deep_copy(self):
            calls.append("deep_copy")
            return Counted(self.matcher.deep_copy())

    real = matchers.SharedMatcher.__init__
    monkeypatch.setattr(
        matchers.SharedMatcher, "__init__", lambda x, start, end: real(x, Counted(start), end)
    )
    state, totals = rules.state(rules.lists(rules.lark(TWIN_BRANCHES), ("b b",))), []
    for _ in range(30):
        for token_id in rules.model.spelled("xa,"):
            ready(state.look_ahead(rules.model.spelled("yb;"), 3))
            feed(state, [token_id])
        totals.append(len(calls))
    assert len({b - a for a, b in pairwise(totals)}) == 1
    assert "rollback" in calls
    assert "deep_copy" not in calls[totals[0] :]


def test_an_error_at_a_draft_only_ends_the_drafts(rules):
    a, b, c, d = rules.model.spelled("abcd")
    state = rules.state(rules.lists(rules.lark('start: "a" "a"* ("b" "d" | "c")'), ("d",)))
    assert ready(state.look_ahead([a, a, b, d], 4)).token_ids == [a, a]
    state.accept_tokens([a, a, c])
    state.await_mask(None)
    assert state.next_row().mask.only_token() == rules.end


def test_a_matcher_that_a_draft_has_broken_is_rebuilt(rules, monkeypatch):
    a, b, c = rules.model.spelled("abc")
    spec = rules.lark('start: "a" "a"* ("b" /[0-9]/ | "c" /[x-z]/)')
    state, real = rules.state(spec), matchers.bits_of
    feed(state, [a])

    def breaks_after_b(matcher, problem):
        if matcher.validate_tokens(rules.model.spelled("0")):
            matcher.consume_token(a)
        return real(matcher, problem)

    monkeypatch.setattr(matchers, "bits_of", breaks_after_b)
    assert ready(state.look_ahead([a, b], 2)).token_ids == [a]
    state.accept_tokens([a, c])
    state.await_mask(None)
    assert state.next_row().mask == rows_after(rules, spec, True, [a, a, c])[-1].mask


def test_a_walk_that_is_late_changes_nothing_and_is_tried_ever_more_rarely(rules, monkeypatch):
    a, b = rules.model.spelled("ab")
    spec, released, real = rules.lark('start: "a"+ "b" "c"'), threading.Event(), GrammarConstraint._mask_after
    wanted = rows_after(rules, spec, True, [a] * 20)
    monkeypatch.setattr(GrammarConstraint, "_mask_after", lambda *x: released.wait(60) and real(*x))
    state, tried = rules.state(spec), []
    for position in range(20):
        assert state.next_row().mask == wanted[position].mask
        released.clear()
        if isinstance(drafts := state.look_ahead([a, b], 2), Future):
            tried.append(position)
            assert drafts.cancel()
        state.accept_tokens([a])
        released.set()
        state.await_mask(None)
    assert tried == [0, 2, 6, 14]


@dataclass(frozen=True)
class EvenTokens(SelfContainedSpec):
    """This constraint has only the two methods that every constraint needs, as a plug-in's may."""

    size: int

    def start(self):
        return self

    def allowed(self):
        return TokenMask.of(np.arange(self.size) % 2 == 0)

    def accept_token(self, token_id):
        pass


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_constraint_that_cannot_fork_gets_no_drafts(rules, is_wrapped):
    spec = EvenTokens(rules.size)
    state = rules.state(rules.lists(spec) if is_wrapped else spec)
    assert not ready(state.look_ahead([100, 102], 2)).token_ids
    feed(state, [100])
    assert not state.takes_drafts
    assert (state.next_row().mask.allows(102), state.next_row().mask.allows(103)) == (True, False)


def test_a_drafter_gets_the_targets_numbers_and_changes_nothing(rules):
    state = rules.state(None)
    feed(state, [100])
    rows, wanted = state.draft_rows(3), rows_after(rules, None, True, [100, 101, 102])[1:]
    assert [row[:5] for row in rows] == [row[:5] for row in wanted]
    assert len({row.uniform for row in rows}) == 3
    assert not any(row.slot or row.history or row.bias for row in rows)
    assert state.next_row().history.output_ids == (100,)


def test_the_penalties_count_each_rows_drafts_and_store_only_accepted_tokens():
    row = SamplingRow(frequency_penalty=1.0, slot=1, new_token_id=2)
    rows = [row, row, row, row._replace(slot=2, new_token_id=NO_TOKEN), SamplingRow()]
    settings = Settings(*torch.tensor([x[: len(Settings._fields)] for x in rows]).split(1, 1))
    draft_ids = torch.tensor([[0, 2, -1, -1], [0, 2, 3, -1], [0, 2, 3, 3], [-1, -1, 0, -1], [-1] * 4])
    counts = torch.tensor([[0, 0, 0, 0], [0, 1.5, 0, 0], [1, 0, 0, 0]])
    penalties = -apply_penalties(torch.zeros(5, 4), settings, counts, draft_ids.float())
    assert penalties.tolist() == [[1, 1, 2, 0], [1, 1, 2, 1], [1, 1, 2, 2], [2, 0, 0, 0], [0] * 4]
    assert counts.tolist() == [[0, 0, 0, 0], [1, 1.5, 2, 0], [1, 0, 0, 0]]


def undrafted(rules, spec, text):
    """Returns the tokens of an answer that its constraint does not draft, as texts."""
    state, missed = rules.state(spec), []
    for token_id in rules.tokenizer.encode(text):
        assert state.next_row().mask.allows(token_id)
        drafts = ready(state.look_ahead([], 1)).token_ids
        assert state.has_forced_token == bool(drafts)
        missed += [rules.tokenizer.decode([token_id])] * (drafts != [token_id])
        feed(state, [token_id])
    return missed


PAIR = {
    "properties": dict.fromkeys("xy", FIELDS["name"]),
    "required": ["x", "y"],
    "additionalProperties": False,
}


def test_a_form_drafts_all_but_its_values(rules):
    assert undrafted(rules, rules.json(PAIR | {"type": "object"}), '{"x": "7", "y": "89"}') == list("789")
    assert undrafted(rules, rules.json(FORM), '{"name": "7", "sizes": [8]}')[0] == "7"


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_a_call_in_a_familys_own_format_drafts_all_but_its_values(families, family):
    rules = families[family]
    spec = rules.grammar(rules.calls(schema=PAIR).whole_answer(is_parallel=False))
    assert undrafted(rules, spec, rules.model.form.write(ToolCall("f", {"x": "7", "y": "8"})))[-2:] == [
        "7",
        "8",
    ]


@pytest.mark.parametrize("arguments", ['{"x": "7", "y": "8"}', '{"x":"7","y":"8"}'])
def test_a_strict_call_drafts_the_spacing_that_it_has_used(rules, arguments):
    spec = StrictCallsSpec.of(rules.calls(TAGGED_JSON, PAIR))
    assert undrafted(rules, spec, f'{{"name": "f", "arguments": {arguments}')[-2:] == ["7", "8"]


def test_the_end_of_prose_is_not_guessed(rules):
    state = rules.state(rules.json({"type": "string"}))
    hints = []
    for token_id in rules.model.spelled('"123456'):
        feed(state, [token_id])
        hints.append(state.has_forced_token)
    assert hints[4:] == [False] * 3


def test_overlapping_steps_miss_no_drafts_after_a_short_value(checkpoint, monkeypatch):
    params = SamplingParams(
        seed=0,
        max_tokens=30,
        structured_outputs=StructuredOutputsParams(regex="[0-9]#~!@[0-9]=<>;&[0-9]%_`-[0-9]"),
    )
    accepted = []
    for overlaps in (False, True):
        monkeypatch.setattr(CpuBackend, "overlaps_steps", overlaps)
        with LLM(checkpoint("llama-tiny"), **DRAFTING) as llm:
            llm.generate("a", params)
            accepted.append(llm.stats()["spec_accepted_tokens"])
    assert accepted == [12, 12]


def test_drafts_with_late_masks_delay_no_other_request(checkpoint, monkeypatch):
    structure = StructuredOutputsParams(regex="[0-9]-a fixed text-[0-9]")
    released, real = threading.Event(), GrammarConstraint.fork

    def slow_fork(constraint):
        constraint._grammar.thread.submit(released.wait, 60)
        return real(constraint)

    with LLM(checkpoint("llama-tiny"), **DRAFTING) as llm:
        engine, params = llm._engine, SamplingParams(seed=0, max_tokens=30, structured_outputs=structure)
        wanted = llm.generate("a", params)[0].outputs[0].token_ids
        assert llm.stats()["spec_accepted_tokens"] > 0
        monkeypatch.setattr(GrammarConstraint, "fork", slow_fork)
        held = engine.add(engine.processor.from_prompt("a", params))
        while not held.outputs[0].token_ids:
            engine.step()
        engine.core.mask_timeout = 0.001
        free = engine.add(engine.processor.from_prompt("b", chats.GREEDY))
        while not free.finished:
            engine.step()
        assert not held.finished
        released.set()
        while engine.has_work:
            engine.step()
    assert held.outputs[0].token_ids == wanted
