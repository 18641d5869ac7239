"""A bad request gets an error that names it, before anything runs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import LLM, RequestError, SamplingParams
from tests.support.chats import picture, user

IMAGE = picture(0)
SHORT = SamplingParams(max_tokens=1)


def with_images(prompt, images):
    return {"prompt": prompt, "multi_modal_data": {"image": images}}


def assert_refused(llm, call, good, bad, message, params=SHORT):
    steps = llm.stats()["steps"]
    with pytest.raises(ValueError, match=f"request 1: .*{message}"):
        call([good, bad], [SHORT, params])
    assert llm.stats()["steps"] == steps
    assert call([good], SHORT)[0].finished


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [1] * 256}, "256 tokens, and max_model_len is 256"),
        ({"prompt_token_ids": [1, 520]}, "token id 520"),
        ({"prompt_token_ids": [-1]}, "token id -1"),
        ({"prompt_token_ids": [1.5]}, "integers"),
        ("a\ud800", "not valid Unicode"),
        (7, "must be a string or a dict"),
        ({"promt": "a"}, "no key 'promt'"),
        ("<|image|>", r"1 image placeholders .* for 0 images"),
        (with_images("a", IMAGE), "0 image placeholders .* for 1 images"),
        (with_images("<|image|>" * 5, [IMAGE] * 5), "5 images, and the limit is 4"),
        (
            with_images("<|image|><|image|>", [IMAGE, b"junk"]),
            "image 1: the image is not in a supported format",
        ),
        (with_images("<|image|>", 3), "image 0: the image has the type int"),
        ({"prompt": "a", "multi_modal_data": {"smell": 1}}, "multi_modal_data must be"),
        (with_images("<|image|>", IMAGE) | {"mm_processor_kwargs": {"x": 1}}, "takes max_image_tiles"),
    ],
)
def test_a_bad_prompt(llm, prompt, message):
    assert_refused(llm, llm.generate, "fine", prompt, message)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([], "at least one message"),
        (["hi"], "message 0 must be a dict"),
        ([{"role": "user"}], '"content" of message 0'),
        ([{"role": "user", "content": [{"type": "smell"}]}], "message 0: .*not 'smell'"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "needs"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "cat.png"}]}], "must start with"),
        ([user({"type": "image_pil", "image_pil": IMAGE, "max_pixles": 9})], "did you mean max_pixels"),
        ([user({"type": "image_pil", "image_pil": IMAGE, "fps": 2})], "'fps'|has fps"),
        ([user({"type": "image_url", "image_url": {"url": "data:", "zoom": 2}})], "unknown key 'zoom'"),
        ([user({"type": "image_pil", "image_pil": IMAGE, "detail": "best"})], '"detail" must be one of'),
        ([user({"type": "text", "text": "a", "image_url": "data:"})], "unknown key 'image_url'"),
        ([{"role": "user", "content": "a", "images": ["AAAA"]}], "has the key 'images'"),
        ([user(*[IMAGE] * 5)], "raise limit_mm_per_prompt"),
    ],
)
def test_a_bad_conversation(llm, chat, message):
    assert_refused(llm, llm.chat, [user("fine")], chat, message)


@pytest.mark.parametrize("settings", [{"logit_bias": {512: 1.0}}, {"stop_token_ids": [9999]}])
def test_an_id_without_a_logit(llm, settings):
    assert_refused(llm, llm.generate, "fine", "fine", "ids from 0 to 511", SamplingParams(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        *({name: value} for name in ("temperature", "top_p", "min_p") for value in (-1, float("nan"), "1")),
        {"top_p": 0},
        {"top_k": -2},
        {"n": 0},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"logprobs": 21},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"logit_bias": {"cat": 1}},
        {"seed": "x"},
    ],
)
def test_a_bad_parameter_is_named(settings):
    with pytest.raises(RequestError, match=f"^{next(iter(settings))} must be"):
        SamplingParams(**settings)


def test_spliced_images_count_against_the_context(checkpoint):
    """The largest image is longer than this context. Start-up succeeds, and only such images are refused."""
    with LLM(checkpoint("idefics3-tiny"), device="cpu", max_model_len=24) as llm:
        assert_refused(llm, llm.generate, "fine", with_images("<image>", IMAGE), r"\(20 of them for media\)")
        one_tile = with_images("<image>", IMAGE) | {"mm_processor_kwargs": {"do_image_splitting": False}}
        assert len(llm.generate(one_tile)[0].prompt_token_ids) == 7
    with LLM(checkpoint("idefics3-tiny"), device="cpu") as llm:
        more_tiles = one_tile | {"mm_processor_kwargs": {"size": {"longest_edge": 96}}}
        assert_refused(llm, llm.generate, "fine", more_tiles, "10 tiles, but the engine was sized for 5")


def test_a_text_model_refuses_images(checkpoint):
    with LLM(checkpoint("llama-tiny"), device="cpu") as llm:
        assert_refused(llm, llm.chat, [user("fine")], [user(IMAGE)], "takes no images")


KEYS = st.sampled_from(
    ["role", "content", "type", "text", "image_url", "url", "image", "prompt", "prompt_token_ids"]
)
JUNK = st.recursive(
    st.none() | st.integers(-1, 600) | KEYS | st.just("user"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(junk=JUNK)
def test_junk_is_served_or_refused(llm, junk):
    def is_served(call, given_input):
        try:
            results = call(given_input, SHORT)
        except RequestError:
            return False
        assert {result.outputs[0].finish_reason for result in results} <= {"stop", "length"}
        return True

    as_prompt, as_chat = is_served(llm.generate, junk), is_served(llm.chat, junk)
    as_content, as_part = (is_served(llm.chat, [{"role": "user", "content": x}]) for x in (junk, [junk]))
    if not isinstance(junk, list | dict):
        is_text = isinstance(junk, str)
        assert (as_prompt, as_chat, as_content, as_part) == (is_text, False, is_text, is_text)
