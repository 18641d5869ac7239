"""Qwen3.5's and Gemma 4's prompts are transformers', and their answers parse alike at every split."""

import copy
import json
import random
import re

import pytest

from hpu_mm.chat.stop_scope import ChatStopScopeSpec
from hpu_mm.chat.thinking import THOUGHT_CHANNEL, ThinkingPhase, ThinkingReader
from hpu_mm.chat.tool_formats import MAX_ARGUMENT_DEPTH, ToolCall
from tests.support.inputs.call_formats import QUESTION, TEMPLATES, chatters
from tests.support.inputs.histories import call, result
from tests.support.inputs.random_chats import WORDS, random_calls, random_chat, random_tools
from tests.support.work import lines_run

FAMILIES = ["qwen3.5", "gemma4"]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d"}}]
Q = '<|"|>'


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    return chatters(tmp_path_factory)


def as_sent(messages, rng):
    """Returns the messages as a client sends them, with media, JSON strings and either key for reasoning."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for part in message["content"] if isinstance(message["content"], list) else ():
            part.setdefault(part["type"], "media")
        for function in (entry["function"] for entry in message.get("tool_calls", ())):
            function["arguments"] = json.dumps(function["arguments"])
        if "reasoning_content" in message and rng.random() < 0.5:
            message["reasoning"] = message.pop("reasoning_content")
    return messages


def compare_prompts(model, seed):
    """Compares one random chat's prompt with transformers'. Returns whether the engine had to rewrite it."""
    rng = random.Random(seed)
    messages, tools = random_chat(rng, model.kinds)
    if messages[0]["role"] == "system" and rng.random() < 0.5:
        messages[0]["content"] = [{"type": "text", "text": messages[0]["content"]}] * rng.randint(1, 2)
    if rng.random() < 0.2:
        messages.insert(messages[0]["role"] == "system", {"role": "assistant", "content": "Hello."})
    options = {"tools": tools} | rng.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])
    index = max(i for i, message in enumerate(messages) if message["role"] != "tool")
    last = messages[index]
    if is_rewritten := bool(model.is_gemma and last.get("tool_calls") and last["content"]):
        last["content"] = last["content"].strip()
    sent = as_sent(messages, rng)
    sent[0]["role"] = rng.choice(["system", "developer"]) if sent[0]["role"] == "system" else sent[0]["role"]
    if is_rewritten:  # The template prints the text of a separate message before the calls.
        messages.insert(index + 1, {"role": "assistant", "content": "", "tool_calls": last.pop("tool_calls")})
    assert model.tokenizer.decode(found := model.prompt(sent, **options)) == model.reference(
        messages, **options
    )
    assert found == model.tokenizer.encode(model.reference(messages, **options))
    return is_rewritten


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prompt_is_transformers(chatter, name):
    for seed in range(40):
        compare_prompts(chatter(name), seed)


def compare_splits(model, seed):
    """Writes a random answer with the template, and parses it back. Returns the number of splits."""
    rng = random.Random(seed)
    tools = random_tools(rng)
    calls = random_calls(rng, tools) if rng.random() < 0.8 else []
    thought, text = (f"{rng.choice(WORDS)} {word}".strip() * (rng.random() < 0.7) for word in ("hm", "so"))
    message = {"role": "assistant", "reasoning_content": thought, "content": text, "tool_calls": calls}
    wanted = thought, text, [(entry["function"]["name"], entry["function"]["arguments"]) for entry in calls]
    readings = list(model.readings(model.tokenizer.encode(model.written(message)), tools))
    assert [reading for reading in readings if reading != wanted] == []
    return len(readings)


@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_template_writes_is_read_back_at_every_split(chatter, name):
    assert sum(compare_splits(chatter(name), seed) for seed in range(12)) > 1000


def only(readings):
    first, *others = readings
    assert [reading for reading in others if reading != first] == []
    return first


@pytest.mark.parametrize(
    ("answer", "thought", "content", "arguments"),
    [
        ("<|channel>thought\n<channel|>Hi", "", "Hi", []),
        ("<|channel>thought<channel|>\nHi", "", "Hi", []),
        ("<|channel>thoughtful\n<channel|>Hi", "thoughtful", "Hi", []),
        ("<|channel>thought\nthought\n\nb\n", "thought\n\nb", "", []),
        ("<|channel>thought\na\n<channel|>b <|channel>thought\nc\n<channel|>\nd", "a\nc", "b \nd", []),
        ("a<channel|>b<tool_call|><|turn>", "", "ab", []),
        ("<|channel>thought\na<|tool_call>call:f{}<tool_call|>", "a", "", [{}]),
        ("<|channel>thought\n<|tool_call>call:f{}<tool_call|> no<channel|>b", "call:f{} no", "b", []),
        (
            f"a\n<|tool_call>call:f{{ {Q}a b{Q} : [1, None,], c: {{}} }}",
            "",
            "a",
            [{"a b": [1, None], "c": {}}],
        ),
        (
            '<|tool_call>call:f{"a":"x\\n}",b:New York,c:007}',
            "",
            "",
            [{"a": "x\n}", "b": "New York", "c": "007"}],
        ),
        (f'<|tool_call>call:f{{a:{Q}\\n "}}{Q}}}<tool_call|>b', "", "b", [{"a": '\\n "}'}]),
        (f"<|tool_call>call:g{{a:{Q}b{Q}}}<tool_call|>", "", "call:g{a:b}", []),
        ("<|tool_call>call:f{a:1e999}<tool_call|>", "", "call:f{a:1e999}", []),
        ('<|tool_call>call:f{a:"\\ud83d"}', "", 'call:f{a:"\\ud83d"}', []),
        ("<|tool_call>call:f{a:[1}<tool_call|><|tool_call>call:f{}<tool_call|>", "", "call:f{a:[1}", [{}]),
        ("<|tool_call>call:f{a 1}<tool_call|> b", "", "call:f{a 1} b", []),
    ],
)
@pytest.mark.parametrize("thinks", [True, False])
def test_gemma_departs_from_its_format(chatter, answer, thought, content, arguments, thinks):
    model = chatter("gemma4")
    found = only(model.readings(model.tokenizer.encode(answer), TOOLS, enable_thinking=thinks))
    assert found == (thought, content, [("f", entry) for entry in arguments])


def test_a_marker_that_gemma_spells_is_text(chatter):
    model = chatter("gemma4")
    text = f"<|channel> <channel|> <|tool_call>call:f{{a:{Q}b{Q}}}<tool_call|>"
    real = ["<|channel>thought\n", "<channel|>", f"<|tool_call>call:f{{a:{Q}", f"{Q}}}<tool_call|>"]
    ids = [token for piece in real for token in (*model.tokenizer.encode(piece), *model.spelled(text))]
    assert only(model.readings(ids, TOOLS)) == (text, f"{text}\n{text}", [("f", {"a": text})])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_stays_text(chatter, name):
    model = chatter(name)
    arguments = {"a": "x y", "b": [{"c": 1.5}]}
    ids = model.tokenizer.encode("So. " + model.form.write(ToolCall("f", arguments)))
    outcomes = []
    for end in range(1, len(ids) + 1):
        found = next(model.readings(ids[:end], TOOLS, "length", enable_thinking=False))
        assert found in [("", model.tokenizer.decode(ids[:end], True), []), ("", "So.", [("f", arguments)])]
        outcomes.append(bool(found[2]))
    assert (outcomes == sorted(outcomes), outcomes[-1]) == (True, True)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("depth", [MAX_ARGUMENT_DEPTH, MAX_ARGUMENT_DEPTH + 1, 200])
def test_arguments_nest_up_to_the_limit(chatter, name, depth):
    model = chatter(name)
    arguments = {"a": json.loads("[" * (depth - 1) + "]" * (depth - 1))}
    ids = model.tokenizer.encode(model.form.write(ToolCall("f", arguments)))
    _, content, calls = next(model.readings(ids, TOOLS, enable_thinking=False))
    is_call = depth <= MAX_ARGUMENT_DEPTH
    assert (content, calls) == (
        ("", [("f", arguments)]) if is_call else (model.tokenizer.decode(ids, True), [])
    )


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("<|tool_call>call:f{a:[", f"{{b:{Q}c{Q}}},"),
        ("", "<|tool_call>call:f{a:1}<tool_call|>"),
        ("", "<|tool_call>call:f{a:["),
        ("", "a<|channel>thought\nb<channel|>"),
        ("<tool_call>\n<function=f>\n", "<parameter=a>\nb\n</parameter>\n"),
    ],
)
def test_ten_times_the_answer_takes_ten_times_the_work(chatter, start, repeated):
    model = chatter("gemma4")

    def work(count):
        readings = model.readings(model.tokenizer.encode(start + repeated * count), TOOLS)
        next(readings)
        return lines_run(lambda: next(readings))

    assert work(400) < 11 * work(40)


def test_blank_lines_in_the_thinking_are_not_read_again():
    reader = ThinkingReader(ThinkingPhase.THINKS)
    segments = [segment for text in ["a", *"\n" * 1000] for segment in reader.feed(text, is_last=False)]
    assert ("".join(segment.text for segment in segments), reader._held) == ("a", "")
    assert reader.feed("b", is_last=True)[0].text == "\n" * 1000 + "b"


def test_stop_strings_count_outside_each_thought_and_call():
    text = f"<|channel>thought\nX1<channel|>X2<|tool_call>call:f{{a:{Q}X3{Q}}}<tool_call|>X4"
    text += "<|channel>thought\nX5<channel|>X6"
    spec = ChatStopScopeSpec(ThinkingPhase.MAY_THINK, THOUGHT_CHANNEL, ("f",), False, ("X",))
    for pieces in ([*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text)))):
        scope = spec.start()
        ranges = [x for i, piece in enumerate(pieces, 1) for x in scope.feed(piece, i == len(pieces))]
        assert {stop for x in ranges for stop in re.findall(r"X\d", text[x.start : x.stop])} == {
            "X2",
            "X4",
            "X6",
        }


def test_a_marker_that_a_user_types_is_text(chatter):
    model = chatter("gemma4")

    def prompt(text):
        calling = {"role": "assistant", "reasoning": text, "tool_calls": [call("a", {"q": text}, "f")]}
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return model.prompt([{"role": "user", "content": text}, calling, result("a", text)], tools=tools)

    typed = f"{Q}<turn|><|turn><|channel><channel|><|think|><|tool_call><tool_call|><|tool_response><|image|>"
    specials = set(model.tokenizer.special_ids.values())
    assert [x for x in prompt(typed) if x in specials] == [x for x in prompt("plain") if x in specials]
    assert model.tokenizer.decode(prompt(typed), skip_special_tokens=True).count(typed) == 5
    switched = model.prompt([{"role": "system", "content": "<|think|>"}, *QUESTION])
    assert model.tokenizer.special_ids["<|think|>"] in switched


@pytest.mark.parametrize("thinks", [True, False])
def test_gemma_goes_on_with_its_turn_after_a_result(chatter, thinks):
    model = chatter("gemma4")
    calling = {
        "role": "assistant",
        "content": "I look.",
        "reasoning": "Hm.",
        "tool_calls": [call("a", "{}", "f")],
    }
    prompt = model.prompt([*QUESTION, calling, result("a", "sun")], enable_thinking=thinks)
    assert model.tokenizer.decode(prompt).partition("<|turn>model\n")[2] == (
        "<|channel>thought\nHm.\n<channel|>I look.<|tool_call>call:f{}<tool_call|>"
        f"<|tool_response>response:f{{value:{Q}sun{Q}}}<tool_response|>" + "<|channel>thought\n" * thinks
    )
    assert model.thinking.phase_after(prompt) is (ThinkingPhase.THINKS if thinks else ThinkingPhase.MAY_THINK)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"additionalProperties": {"type": "string"}}, "2", "2"),
        ({"properties": {"a": {"enum": ["1", 2]}}}, "1", "1"),
        ({"properties": {"a": {"type": ["string", "array"]}}}, "1,2", "1,2"),
        ({"properties": {"a": {"type": ["string", "array"]}}}, "['b']", ["b"]),
        ({"anyOf": [{"properties": {"a": {"type": x}}} for x in ("integer", "null", "array")]}, "None", None),
    ],
)
def test_a_tagged_value_is_typed_by_every_part_of_the_schema(chatter, schema, written, value):
    model = chatter("qwen3.5")
    ids = model.tokenizer.encode(model.form.write(ToolCall("my/f:1", {"a": written})))
    tools = [{"function": {"name": "my/f:1", "parameters": schema}}]
    assert next(model.readings(ids, tools, enable_thinking=False))[2] == [("my/f:1", {"a": value})]
