from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm.engine.detokenizer import Detokenizer
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.tokenizer import Tokenizer

TEXT = st.text(st.characters(codec="utf-8"))


@pytest.fixture(scope="module")
def byte_level(mllama):
    return Tokenizer(Checkpoint(str(mllama)))


@pytest.fixture(scope="module")
def sentencepiece(checkpoint):
    return Tokenizer(Checkpoint(str(checkpoint("phi3v-tiny"))))


def pushed(tokenizer, prompt_ids, ids, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, prompt_ids, skip_special_tokens)
    return "".join(map(detokenizer.push, ids)), detokenizer.flush()


@given(prompt=st.text(max_size=4), text=TEXT)
def test_no_piece_splits_a_character(byte_level, prompt, text):
    assert pushed(byte_level, byte_level.encode(prompt), byte_level.encode(text)) == (text, "")


@given(ids=st.lists(st.integers(0, 512), max_size=30), skips=st.booleans())
def test_any_tokens_give_the_text_of_decoding_them_at_once(byte_level, ids, skips):
    assert "".join(pushed(byte_level, byte_level.encode("hello"), ids, skips)) == byte_level.decode(
        ids, skips
    )


@given(text=TEXT | st.sampled_from(["ba da", " ba", "é 猫"]), prompt=st.sampled_from(["", "bako"]))
def test_sentencepiece_drops_only_the_space_that_starts_a_text(sentencepiece, text, prompt):
    prompt_ids, ids = sentencepiece.encode(prompt, add_start=True), sentencepiece.encode(text)
    assert prompt + pushed(sentencepiece, prompt_ids, ids)[0] == sentencepiece.decode(prompt_ids + ids, True)


def test_a_run_of_half_characters_takes_linear_work(byte_level):
    lead_byte = byte_level.encode("猫")[0]
    with mock.patch.object(byte_level, "decode", wraps=byte_level.decode) as decode:
        text, held = pushed(byte_level, byte_level.encode("a"), [lead_byte] * 2000)
    assert (text, held) == ("\ufffd" * 1999, "\ufffd")
    assert sum(len(call.args[0]) for call in decode.call_args_list) < 4 * 2000
