"""Tests reading traces as people save them, and recording traces that survive a crash or a full disk."""

import re
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import ConfigError
from hpu_mm.traces.recorder import TraceRecorder
from hpu_mm.traces.trace_file import Arrival, read_trace
from tests.support.inputs.traces import HEADER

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
        CLEAN.replace(",", ";").replace("arrival_s", "Arrival, s"),
        CLEAN.replace("output_tokens", "output_tokens,notes; other"),
        "Columns: arrival_s, text_tokens, output_tokens\n" + CLEAN.replace(",", ";"),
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
        (CLEAN.replace("990 1260", "990,1260"), "line 2: the row has 5 cells under 4 columns"),
        (HEADER + '"1,250",1,,1\n', "line 2: arrival_s 1,250 is ambiguous"),
        (CLEAN.replace("1.25", "nan"), "line 3: arrival_s must be a number"),
        (CLEAN.replace("1.25", "#N/A"), "line 3: arrival_s must be a number"),
        (CLEAN + "2,5", "line 4: output_tokens must be"),
        (HEADER.strip() + ",format\n0,1,,1,2\n", "line 2: the row has format 2; upgrade"),
        (b"PK\x03\x04\x00", "line 1: the header has no column arrival_s"),
    ],
)
def test_a_broken_one_gets_its_line_and_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


@given(st.text('0123456789.,; "-e\n', max_size=30))
def test_junk_is_refused_by_its_line_or_spares_the_rows_before_it(read, junk):
    try:
        rows = read(CLEAN + junk)
    except ConfigError as error:
        assert int(re.search(r"line (\d+)", str(error))[1]) > 3  # noqa: PT017 - either outcome is right
    else:
        assert set(ROWS) <= set(rows)
        assert all(row.text_tokens >= 0 for row in rows)


COUNTS = st.integers(0, 10**6)


@given(st.lists(st.tuples(COUNTS, st.lists(COUNTS, max_size=3).map(tuple), COUNTS), min_size=1))
def test_any_counts_are_read(read, counts):
    rows = [Arrival(index / 4, *sizes) for index, sizes in enumerate(counts)]
    lines = (f"{row[0]},{row[1]},{' '.join(map(str, row[2]))},{row[3]}\n" for row in rows)
    assert read(HEADER + "".join(lines)) == rows


def test_recording_continues_a_trace_and_spares_other_files(tmp_path):
    rows = [Arrival(1.5, 3, (1, 1), 4, (2, 4), 4, 0), Arrival(2.0, 200, (), 1, (), 0, 128)]
    for row in rows:
        TraceRecorder(str(tmp_path / "trace.csv")).add(row)
    assert read_trace(str(tmp_path / "trace.csv")) == rows
    TraceRecorder("/dev/null").add(rows[0])
    (tmp_path / "other.csv").write_text("mine")
    with pytest.raises(ConfigError, match="give record_trace a new file"):
        TraceRecorder(str(tmp_path / "other.csv"))
    assert (tmp_path / "other.csv").read_text() == "mine"


RECORDED = [Arrival(1_766_000_000.25 + index, 350, (1, 1), 350, (2, 4), 4, 128) for index in range(3)]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Returns the lines of a recorded trace: the header and the three rows of `RECORDED`."""
    path = tmp_path_factory.mktemp("recorded") / "trace.csv"
    for row in RECORDED:
        TraceRecorder(str(path)).add(row)
    return path.read_bytes().splitlines(keepends=True)


@pytest.mark.parametrize("ending", [b",1.0\n", b",\n", b"\n"])
def test_a_recorded_trace_that_was_saved_again_has_no_torn_rows(recorded, read, ending):
    assert read(b"".join(recorded).replace(b",1\n", ending)) == RECORDED


@pytest.mark.parametrize("zeros", [0, 9000])
def test_a_torn_row_is_dropped_and_recording_goes_on(recorded, tmp_path, zeros):
    header, first, torn, _ = recorded
    path = tmp_path / "trace.csv"
    for length in range(len(torn) - 1):
        path.write_bytes(header + first + torn[:length] + bytes(zeros))
        assert read_trace(str(path)) == RECORDED[:1]
        TraceRecorder(str(path)).add(RECORDED[2])
        assert path.read_bytes() == header + first + recorded[3]
    for length in range(len(header)):
        path.write_bytes(header[:length] + bytes(zeros))
        TraceRecorder(str(path)).add(RECORDED[0])
        assert path.read_bytes() == header + first


@pytest.mark.parametrize("gap", [b"\n", b""], ids=["after a restart", "once the disk had room"])
def test_a_torn_row_in_the_middle_is_dropped(recorded, read, gap):
    """An earlier recorder of format 1 appended after a partly written row, and such files must open."""
    header, first, torn, last = recorded
    for length in range(1, len(torn) - 1):
        assert (
            read(header + first + torn[:length] + gap + first + last)
            == [RECORDED[0]] * (1 + len(gap)) + RECORDED[2:]
        )


def test_a_full_disk_leaves_no_part_of_a_row(recorded, tmp_path, caplog):
    recorder, limits = TraceRecorder(str(tmp_path / "trace.csv")), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Python ignores SIGXFSZ, so the write fails with an OSError.
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(recorded[0]) + 20, limits[1]))
    try:
        recorder.add(RECORDED[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    recorder.add(RECORDED[1])
    assert (tmp_path / "trace.csv").read_bytes() == recorded[0] + recorded[2]
    assert "is losing rows" in caplog.text
