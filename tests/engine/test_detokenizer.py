import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from hpu_mm.engine.detokenizer import Detokenizer


@pytest.fixture(scope="module")
def tokenizer(mllama):
    return Tokenizer.from_file(str(mllama / "tokenizer.json"))


@given(prompt=st.text(max_size=4), text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_no_piece_splits_a_character(tokenizer, prompt, text):
    prompt_ids, ids = (tokenizer.encode(part, add_special_tokens=False).ids for part in (prompt, text))
    detokenizer = Detokenizer(tokenizer.decode, prompt_ids)
    assert "".join(map(detokenizer.push, ids)) == text
    assert detokenizer.flush() == ""


@given(ids=st.lists(st.integers(0, 512), max_size=30), looks_up=st.booleans())
def test_any_tokens_give_the_text_of_decoding_them_at_once(tokenizer, ids, looks_up):
    alone = (lambda token: tokenizer.decode([token])) if looks_up else None
    detokenizer = Detokenizer(tokenizer.decode, tokenizer.encode("hello").ids, alone)
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == tokenizer.decode(ids)


def test_a_first_word_keeps_the_space_that_sentencepiece_drops():
    tokenizer = Tokenizer(models.WordLevel({"▁good": 0, "▁day": 1}))
    tokenizer.decoder = decoders.Metaspace()
    assert Detokenizer(tokenizer.decode, [0]).push(1) == " day"
