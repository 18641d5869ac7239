"""A wrong setting raises an error that names the setting, the valid values and the value that was given."""

import re
from dataclasses import fields

import numpy as np
import pytest

from hpu_mm import ConfigError, RequestError, SamplingParams
from hpu_mm.config import EngineConfig
from hpu_mm.server.settings import ListenSettings
from hpu_mm.utils.nesting import nesting_depth, referenced


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_p": 7}, "top_p must be a number above 0 and at most 1, not 7"),
        ({"presence_penalty": float("nan")}, "presence_penalty must be a number from -2 to 2, not nan"),
        ({"max_tokens": True}, "max_tokens must be an integer of at least 1, not True"),
        ({"seed": "1"}, "seed must be an integer, not '1'"),
        ({"truncation_side": "top"}, "truncation_side must be one of 'left', 'right', not 'top'"),
        ({"allowed_token_ids": []}, "allowed_token_ids must be a list of at least one token id, not []"),
    ],
)
def test_the_words_of_an_error(settings, message):
    with pytest.raises(RequestError, match=f"^{re.escape(message)}$"):
        SamplingParams(**settings)


@pytest.mark.parametrize(
    ("kind", "required"), [(EngineConfig, {"model": "m"}), (SamplingParams, {}), (ListenSettings, {})]
)
def test_every_field_is_validated_and_described_in_words(kind, required):
    for field in fields(kind):
        with pytest.raises((ConfigError, RequestError), match=f"^{field.name} must be (?!of the type)"):
            kind(**required | {field.name: object()})


def test_numpy_values_become_plain_ones():
    params = SamplingParams(top_k=np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.array([1, 2]))
    assert repr((params.top_k, params.top_p, params.stop_token_ids)) == "(3, 0.5, [1, 2])"


def test_nesting_depth_needs_no_recursion():
    assert [nesting_depth(value) for value in ("a", [], {"a": [1, {}], "b": 2})] == [0, 1, 3]
    deep = []
    for _ in range(4999):
        deep = [deep]
    assert nesting_depth(deep) == 5000


@pytest.mark.parametrize(
    ("reference", "target"),
    [
        ("#/$defs/a~1b~0/anyOf/1", False),
        ("#/$defs/Box%5Bint%5D", {"type": "integer"}),
        ("#/$defs/a~1b~0/anyOf/2", None),
        ("#/$defs/a~1b~0/anyOf/" + "9" * 5000, None),
        ("#/$defs/Box[int]/type/0", None),
        ("#/missing/a", None),
    ],
    ids=range(6),
)
def test_a_reference_is_a_json_pointer(reference, target):
    schema = {"$defs": {"a/b~": {"anyOf": [{}, False]}, "Box[int]": {"type": "integer"}}}
    assert referenced(reference, schema) == target
    assert referenced("#", schema) is schema
