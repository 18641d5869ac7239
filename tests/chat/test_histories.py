"""Any history that OpenAI's API allows reaches the model whole, whatever its template would make of it."""

import copy
import functools
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm import LLM, SamplingParams
from hpu_mm.chat.conversation import MediaPart, Turn, with_alternating_roles
from tests.support import chats, reference
from tests.support.chats import picture, user
from tests.support.checkpoints import templates
from tests.support.inputs.histories import HISTORIES, TOOLS, call, image, result, written
from tests.support.work import lines_run

SCORED = SamplingParams(temperature=0, max_tokens=1, logprobs=20, prompt_logprobs=0)
CHATTERS = [
    ("mllama-tiny", None),
    ("mllama-tiny", templates.FIRST_LLAMA_VISION),
    ("qwen2.5-vl-tiny", None),
    ("qwen2.5-vl-tiny", templates.QWEN_VISION),
    ("phi3v-tiny", None),
    ("idefics3-tiny", None),
    ("llama-tiny", None),
    ("llama-tiny", templates.ALTERNATING),
    *(
        (name, None)
        for name in ("gemma3-tiny", "mistral-tiny", "qwen3-tiny", "qwen3-vl-tiny", "smolvlm2-tiny")
    ),
    ("qwen3.5-tiny", None),
    ("gemma4-tiny", None),
]


@pytest.fixture(scope="module")
def engine(checkpoint):
    @functools.cache
    def start(name):
        fewer_crops = {"mm_processor_kwargs": {"num_crops": 1}} if name.startswith("phi") else {}
        return LLM(checkpoint(name), device="cpu", dtype="float32", **fewer_crops)

    return start


def answer(llm, messages, **options):
    return llm.chat(messages, SCORED, **options)[0]


def scores(found):
    """The prompt is scored too, since in Llama 3.2 Vision only the text after an earlier image sees it."""
    entries = [*filter(None, found.prompt_logprobs), *found.outputs[0].logprobs]
    return [next(iter(entry.values())).logprob for entry in entries]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        pytest.param(*pair, id=f"{pair[0]}-{index}", marks=[pytest.mark.lengthy] * (index >= 2))
        for index, pair in enumerate(CHATTERS)
    ],
)
@settings(max_examples=40)
@given(history=HISTORIES, with_tools=st.booleans())
def test_any_history_is_served_whole(engine, name, template, history, with_tools):
    llm, options = engine(name), {"chat_template": template, "tools": TOOLS if with_tools else None}
    kinds = () if chats.is_text_only(name) else ("image", "video") if chats.takes_video(name) else ("image",)
    messages, texts, media = written(history, kinds)
    found = answer(llm, messages, **options)
    prompt = llm.get_tokenizer().decode(found.prompt_token_ids)
    assert [text for text in [*texts, *["weather"] * with_tools] if prompt.count(text) != 1] == []
    assert "'type'" not in prompt
    assert '"type": "text"' not in prompt
    for index in range(media):
        changed = answer(llm, written(history, kinds, changed=index)[0], **options)
        assert scores(changed) != pytest.approx(scores(found), abs=1e-4)


@pytest.mark.parametrize("name", ["mllama-tiny", "qwen2.5-vl-tiny", "phi3v-tiny", "idefics3-tiny"])
def test_adjacent_texts_have_the_references_ids(engine, checkpoint, name):
    for chat in (
        [user("bako", "mide")],
        [user("a ", " b", picture(0, (336, 336)), "c", "d"), chats.assistant("e"), user("f", "g")],
    ):
        wanted = reference.greedy(checkpoint(name), chat, 1).prompt_ids
        llm = LLM(checkpoint(name), device="cpu", dtype="float32") if name.startswith("phi") else engine(name)
        assert answer(llm, chat).prompt_token_ids == wanted


def test_a_history_that_the_template_can_print_gets_its_own_text(engine):
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    history += [
        {"role": "assistant", "content": "", "tool_calls": [call("a", {"at": 1})]},
        result("a", "sun"),
    ]
    for name in ("mllama-tiny", "qwen2.5-vl-tiny"):
        own = (
            engine(name)
            .get_tokenizer()
            .apply_chat_template(history, TOOLS, add_generation_prompt=True, tokenize=False)
        )
        assert answer(engine(name), history, tools=TOOLS).prompt == own


def test_qwen_keeps_its_wording_for_tools_beside_a_picture(engine):
    chat = [user(picture(0), "what?")]
    prompt = answer(
        engine("qwen2.5-vl-tiny"), chat, tools=TOOLS, chat_template_kwargs={"add_vision_id": True}
    ).prompt
    assert f"At hand:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in prompt
    assert "user\nPicture 1: <|vision_start|><|image_pad|><|vision_end|>what?<|im_end|>" in prompt


@pytest.mark.parametrize("name", ["mllama-tiny", "qwen2.5-vl-tiny", "phi3v-tiny"])
def test_results_in_any_order_give_one_prompt(engine, name):
    calling = {"role": "assistant", "tool_calls": [call(key, {"at": key}) for key in "abc"]}
    results = [result(key, [f"{key} gave", image(ord(key))]) for key in "abc"]
    first, *others = (
        answer(engine(name), [user("go"), calling, *order], tools=TOOLS)
        for order in itertools.permutations(results)
    )
    assert all(scores(other) == pytest.approx(scores(first), abs=1e-4) for other in others)
    if name == "mllama-tiny":  # Each call gets a turn, which its result follows.
        places = [first.prompt.index(text) for key in "abc" for text in (f'"at": "{key}"', f"{key} gave")]
        assert places == sorted(places)


@pytest.mark.parametrize(
    ("name", "placeholder"),
    [
        ("mllama-tiny", "<|image|>"),
        ("qwen2.5-vl-tiny", "<|video_pad|>"),
        ("idefics3-tiny", "<image>"),
        ("phi3v-tiny", "<|image_1|>"),
        ("phi3v-tiny", "<|image|>"),
    ],
)
def test_a_quoted_placeholder_is_text(engine, name, placeholder):
    llm, tools = engine(name), copy.deepcopy(TOOLS)
    tools[0]["function"]["description"] = f"for {placeholder}"
    calling = {
        "role": "assistant",
        "content": f"so {placeholder}",
        "tool_calls": [call("a", {"q": placeholder})],
    }
    found = answer(llm, [user(picture(0), "go"), calling, result("a", f"see {placeholder}.")], tools=tools)
    as_text = llm.get_tokenizer().decode(found.prompt_token_ids, skip_special_tokens=True)
    assert (as_text.count(placeholder), f"see {placeholder}." in found.prompt) == (4, True)
    for pictures in ([], [picture(0)]):
        asked = answer(llm, [user(*pictures, f"What does {placeholder} mean?")])
        assert f"does {placeholder} mean" in llm.get_tokenizer().decode(
            asked.prompt_token_ids, skip_special_tokens=True
        )


@pytest.mark.parametrize(
    ("name", "text", "images", "starts"),
    [
        ("mllama-tiny", "say <|begin_of_text|> now", 0, [0, 3]),
        ("mllama-tiny", "<|begin_of_text|>hi", 0, [0]),
        ("mllama-tiny", "<|image|><|image|><|begin_of_text|>hi", 2, [2]),
        ("mllama-tiny", "<|image|>hi<|begin_of_text|>", 1, [0, 3]),
        ("phi3v-tiny", "<s>old</s>", 0, [0]),
    ],
)
def test_a_prompt_opens_with_one_start_token(engine, name, text, images, starts):
    llm = engine(name)
    ids = llm.generate({"prompt": text, "multi_modal_data": {"image": [picture(0)] * images}})[
        0
    ].prompt_token_ids
    found = [index for index, token in enumerate(ids) if token == llm.get_tokenizer().bos_token_id]
    assert (found[0], len(found)) == (starts[0], len(starts))


def test_html_keeps_phis_start_token(engine):
    llm, text = engine("phi3v-tiny"), "<p><s>old</s></p>"
    assert llm.generate(text)[0].prompt_token_ids == llm.get_tokenizer().encode(text)


@pytest.mark.parametrize("arguments", ['{"x": "\\ud83d"}', '{"x": ' * 70 + "1" + "}" * 70])
def test_arguments_that_no_template_could_print_stay_text(engine, arguments):
    calling = {"role": "assistant", "tool_calls": [call("a", arguments)]}
    prompt = answer(engine("mllama-tiny"), [user("go"), calling, result("a", "done")], tools=TOOLS).prompt
    assert json.dumps(arguments) in prompt


def test_half_an_emoji_in_a_result_does_not_end_the_chat(engine):
    def tokens(text):
        history = [user("go"), {"role": "assistant", "tool_calls": [call("a", {})]}, result("a", text)]
        return answer(engine("mllama-tiny"), history, tools=TOOLS).prompt_token_ids

    assert tokens("cut \ud83d here") == tokens("cut \ufffd here")


def test_a_placeholder_across_two_parts_of_a_result_is_text(engine):
    calling = {"role": "assistant", "tool_calls": [call("a", {})]}
    history = [user("go"), calling, result("a", ["see <|ima", "ge|>"])]
    assert "see <|image|>" in answer(engine("mllama-tiny"), history, tools=TOOLS).prompt


@pytest.mark.parametrize("ending", [[], [chats.assistant("Done."), user("And?")], [user("And?")]], ids=len)
def test_mistral_keeps_its_own_tokens_for_calls_with_text_beside_them(engine, ending):
    calls = [
        {"role": "assistant", "content": f"Let me look {word}.", "tool_calls": [call(word, {"q": word})]}
        for word in ("here", "there")
    ]
    history = [
        user("[TOOL_CALLS] go"),
        calls[0],
        result("here", "a"),
        calls[1],
        result("there", "b"),
        *ending,
    ]
    prompt = answer(engine("mistral-tiny"), history, tools=TOOLS).prompt
    assert re.findall(r"Let me look (\w+)\.\[TOOL_CALLS\]", prompt) == ["here", "there"]
    assert re.findall(r"\[TOOL_RESULTS\] (.)\[/TOOL_RESULTS\]", prompt) == ["a", "b"]
    assert (prompt.count("[TOOL_CALLS]"), re.search("[0-9a-f]{32}", prompt)) == (3, None)


def test_joining_ten_times_the_messages_copies_ten_times_the_text():
    class Counted(str):
        """Counts the characters that concatenation copies."""

        copied = 0

        def __add__(self, other):
            Counted.copied += len(self) + len(other)
            return Counted(str(self) + other)

    def work(count):
        Counted.copied = 0
        turns = [
            Turn("user", [Counted("a" * 10), MediaPart("image", None)][: 1 + index % 2])
            for index in range(count)
        ]
        alone = [Turn("user", [Counted("a" * 10)])] * count
        return lines_run(lambda: list(map(with_alternating_roles, (turns, alone)))) + Counted.copied

    assert work(2000) < 12 * work(200)
