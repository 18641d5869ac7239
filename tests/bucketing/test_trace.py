import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import ConfigError
from hpu_mm.bucketing.trace import Arrival, TraceRecorder, read_trace
from tests.support.traces import HEADER

CLEAN = HEADER + "0.5,1695,990 1260,179\n1.25,35,,8\n"
ROWS = [Arrival(0.5, 1695, (990, 1260), 179), Arrival(1.25, 35, (), 8)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace.csv"

    def from_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(str(path))

    return from_content


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.upper().replace("_", " "),
        "Traffic, café\n\n".encode("cp1252") + CLEAN.replace("\n", "\n,,,\n\n").encode(),
        CLEAN.replace("1695", '"1,695"').replace("179", "179.0"),
        HEADER + "1.25,35,,8\n" + HEADER + "0.5,1695,990 1260,179\n",
        'note,output_tokens,image_tokens,text_tokens,arrival_s\n"a,\n", 179,990 1260,1695,0.5\n,8,,35,1.25\n',
    ],
)
def test_as_people_save_it(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the header has no column arrival_s"),
        (HEADER, "has no requests"),
        ("title\n" + CLEAN.replace("output_", "out_"), "line 2: the header has no column output_tokens"),
        (CLEAN.replace("image_tokens", "images"), "line 1: the header has images but no image_tokens"),
        (CLEAN.replace("image_", "text_"), "line 1: the column text_tokens appears twice"),
        (CLEAN.replace("35", "-35"), "line 3: text_tokens must be a whole number, not '-35'"),
        (CLEAN.replace("35", "1.000"), "line 3: text_tokens 1.000 is ambiguous"),
        (CLEAN.replace("990 1260", '"990,260"'), "line 2: image_tokens 990,260 is ambiguous"),
        (CLEAN.replace("990 1260", "990,1260"), "line 2: it has 5 cells under 4 columns"),
        (HEADER + '"1,250",1,,1\n', "line 2: arrival_s 1,250 is ambiguous"),
        (CLEAN.replace("1.25", "nan"), "line 3: arrival_s must be a number"),
        (CLEAN.replace("1.25", "#N/A"), "line 3: arrival_s must be a number"),
        (CLEAN + "2,5", "line 4: output_tokens must be"),
        (HEADER.strip() + ",format\n0,1,,1,2\n", "line 2: it has format 2; upgrade"),
        (b"PK\x03\x04\x00", "is not a text file"),
    ],
)
def test_a_broken_one_gets_its_line_and_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


@given(st.text('0123456789.,; "-e\n', max_size=30))
def test_junk_is_read_or_refused(read, junk):
    with contextlib.suppress(ConfigError):
        assert all(row.text_tokens >= 0 for row in read(HEADER + junk))


def test_recording_continues_a_trace_and_spares_other_files(tmp_path):
    rows = [Arrival(1.5, 3, (1, 1), 4, (2, 4), 4, 0), Arrival(2.0, 200, (), 1, (), 0, 128)]
    for row in rows:
        TraceRecorder(str(tmp_path / "trace.csv")).add(row)
    assert read_trace(str(tmp_path / "trace.csv")) == rows
    (tmp_path / "other.csv").write_text("mine")
    with pytest.raises(ConfigError, match="give record_trace a new file"):
        TraceRecorder(str(tmp_path / "other.csv"))
    assert (tmp_path / "other.csv").read_text() == "mine"
