import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import ConfigError
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.plan_file import given_buckets
from tests.bucketing.test_defaults import bounds_of

BOUNDS = bounds_of(max_model_len=512, max_num_seqs=4, max_num_prefill_seqs=1)
PLAN = {"format": 1, "prefill": [[1, 64, 0], [1, 512, 3]], "decode": [[2, 4], [4, 16]]}
JSON = st.recursive(st.none() | st.booleans() | st.integers(-1, 600) | st.text(max_size=3), st.lists)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "plan.json"

    def from_content(content):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return given_buckets(str(path))

    return from_content


def test_phases_that_are_left_out_get_the_defaults(read):
    plan = read(PLAN).buckets(BOUNDS)
    assert plan.shapes[Phase.DECODE] == [(2, 4), (4, 16)]
    assert BOUNDS.uncovered_step(plan) is None


def test_an_uncovered_step_is_named(read):
    with pytest.raises(ConfigError, match=r"decode\(batch=4, blocks=16\); add \[4, 16\]"):
        read(PLAN | {"decode": [[4, 15]]}).require_coverage(BOUNDS)


def test_a_plan_that_was_made_for_a_smaller_cache_is_extended_to_the_whole_cache(read):
    plan = read(PLAN | {"decode": [[4, 9]]}).buckets(replace(BOUNDS, kv_blocks=12))
    assert plan.shapes[Phase.DECODE] == [(4, 9), (4, 12)]


TEXT = json.dumps(PLAN, indent="\t")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.upper().replace('"', "'").encode(),
        TEXT.replace("]\n", "], // mine\n").replace("512", '"512"').replace("64", "64.0").encode(),
        ("/* mine */ {note: 'see http://a/b', by: http://c, " + TEXT[1:]).encode(),
        json.dumps(PLAN | {"note": {"by": None}}, separators=(",", ":")).encode(),
    ],
)
def test_as_people_edit_it(read, content):
    assert read(content).shapes == read(PLAN).shapes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAN | {"format": 2}, "has format 2; upgrade"),
        (PLAN | {"cross_decod": []}, "did you mean cross_decode"),
        (b'{"format": 1,\n"prefill": [[1 64 0]]}', "line 2: a prefill bucket must be"),
        (b'{"format": 1,\n"decode": [],\n"Decode": []}', "line 3: decode appears twice"),
        (b'{"format": 1, "prefill": [\n[1, 64, 0]\n[1, 2, 3]]}', "line 3: expected ','"),
        (PLAN | {"decode": [[1, 0.5]]}, "blocks of a decode bucket must be"),
        (b'// mine\n{"format": 1, /* a\nb */\n"decode": [[1, 4.000]]}', "line 4: .* in plain digits"),
        (b"\xef\xbb\xbf", "is empty"),
        (bytes(range(1, 256)), "special characters are not allowed"),
        (b"", "is empty"),
    ],
)
def test_a_broken_one_gets_its_line_and_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


@given(st.sampled_from(["format", "prefill", "decode", "encoder"]), JSON)
def test_any_value_gives_a_plan_or_a_clear_error(read, key, value):
    try:
        file = read(PLAN | {key: value})
        file.require_coverage(BOUNDS)
    except ConfigError as error:
        assert "plan.json" in str(error)  # noqa: PT017 - either outcome is right
    else:
        assert BOUNDS.uncovered_step(file.buckets(BOUNDS)) is None


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 16)), max_size=5))
def test_any_buckets_before_the_largest_are_kept(read, shapes):
    assert read(PLAN | {"decode": [*shapes, (4, 16)]}).shapes[Phase.DECODE] == [*shapes, (4, 16)]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("mark", [b"/", b"#"])
def test_a_ruled_line_is_a_comment(read, mark):
    ruled = mark * 60 + b" (mine)\n" + mark * 60 + b"\n"
    assert read(ruled + json.dumps(PLAN).encode()).buckets(BOUNDS).shapes[Phase.DECODE] == [(2, 4), (4, 16)]
    with pytest.raises(ConfigError):
        read(ruled + b"format: 1")
