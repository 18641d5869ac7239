import base64
import json
import re
from itertools import pairwise

import pytest
from openai.types.audio import TranscriptionSegment
from PIL import Image, ImageDraw, ImageFont

from tests.models.test_real_weights import SMOLVLM, disc
from tests.models.test_whisper import SENTENCES, WHISPER
from tests.support import chats, reference
from tests.support.inputs.documents import saved
from tests.support.inputs.recordings import needs_speech, spoken, video_file
from tests.support.serving import as_json, data_url, serving

pytestmark = pytest.mark.real_weights


def test_smolvlm():
    messages = as_json([chats.user(disc("blue", (200, 200)), "What colour is the circle?")])
    with serving(SMOLVLM, "--mm-processor-kwargs=do_image_splitting=false") as server:
        ask = {"model": "m", "temperature": 0, "max_tokens": 12}
        chat, complete = server.client.chat.completions.create, server.client.completions.create
        text = chat(messages=messages, **ask).choices[0].message.content
        assert "blue" in text.lower()
        assert (
            "".join(c.choices[0].delta.content for c in chat(messages=messages, stream=True, **ask)) == text
        )
        colours = {"guided_choice": [" Red.", " Blue.", " Green."]}
        assert chat(messages=messages, extra_body=colours, **ask).choices[0].message.content == " Blue."
        ask["prompt"] = "1, 2, 3,"
        assert (
            "".join(c.choices[0].text for c in complete(stream=True, **ask))
            == complete(**ask).choices[0].text
        )


@needs_speech
def test_whisper():
    with serving(WHISPER) as server:
        audio, ask = server.client.audio, {"model": "m", "file": ("a.wav", spoken(SENTENCES[2]))}
        text = audio.transcriptions.create(**ask).text
        assert "coffee" in text
        assert audio.transcriptions.create(response_format="text", language="en", **ask).strip() == text
        *deltas, done = audio.transcriptions.create(stream=True, **ask)
        assert "".join(event.delta for event in deltas) == done.text == text
        assert done.choices[0]["finish_reason"] == "stop"
        timed = audio.transcriptions.create(
            response_format="verbose_json", timestamp_granularities=["segment"], **ask
        )
        assert (timed.language, timed.segments[0].start) == ("en", 0)
        for reply in (timed, audio.translations.create(response_format="verbose_json", **ask)):
            assert TranscriptionSegment.model_validate(reply.segments[0].model_dump()).avg_logprob < 0
        assert 2 < timed.segments[-1].end <= timed.duration + 0.01
        assert audio.transcriptions.create(response_format="srt", **ask).startswith(
            "1\n00:00:00,000 --> 00:00:0"
        )
        assert "coffee" in audio.translations.create(**ask).text
        words = audio.transcriptions.create(
            response_format="verbose_json", timestamp_granularities=["word"], **ask
        ).words
        assert [word.word for word in words] == timed.text.split()
        assert all(a.start <= a.end == b.start for a, b in pairwise(words))
        assert (
            len(audio.transcriptions.create(extra_body={"max_completion_tokens": 2}, **ask).text.split()) <= 2
        )
        for files, data in [
            ({"file": ask["file"]}, {"to_language": "de"}),
            ({"file": b"junk"}, {}),
            ({"file": ask["file"]}, {"timestamp_granularities[]": "word"}),
        ]:
            assert server.http.post("/v1/audio/transcriptions", files=files, data=data).status_code == 400


def test_smolvlm2_reads_a_word_in_a_video():
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    frame = Image.new("RGB", (448, 256), "white")
    ImageDraw.Draw(frame).text((224, 128), "WATER", "black", ImageFont.load_default(110), "mm")
    question = "What word is written in the video?"
    wanted = reference.greedy(model, [chats.user({"type": "video", "video": [frame] * 2}, question)], 10)
    file = base64.b64encode(video_file([frame] * 20, 10, "mp4", "mpeg4")).decode()
    parts = [
        {"type": "video", "video": [data_url(frame)] * 2},
        {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{file}"}},
    ]
    with serving(model, "--dtype=float32") as server:
        ask = {
            "model": "m",
            "temperature": 0,
            "max_tokens": 10,
            "logprobs": True,
            "extra_body": {"ignore_eos": True},
        }
        replies = [
            server.client.chat.completions.create(messages=[chats.user(x, question)], **ask) for x in parts
        ]
    for reply in replies:
        assert "water" in reply.choices[0].message.content.lower()
        assert reply.usage.prompt_tokens == len(wanted.prompt_ids)
    assert [x.logprob for x in replies[0].choices[0].logprobs.content] == pytest.approx(
        wanted.logprobs, abs=1e-3
    )


def receipt(*lines):
    image = Image.new("RGB", (512, 512), "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((256, 110 + 130 * index), line, "black", ImageFont.load_default(64), "mm")
    return image


def test_a_folder_of_receipts_becomes_json_rows(run, tmp_path):
    (folder := tmp_path / "receipts").mkdir()
    receipt("BAKERY", "TOTAL 12").save(folder / "a.jpg")
    (folder / "b.pdf").write_bytes(saved([receipt("GARAGE", "Oil, tyres"), receipt("TOTAL 85")], "PDF"))
    total = {"type": "integer", "minimum": 0, "maximum": 999}
    schema = {
        "type": "object",
        "properties": {"total": total},
        "required": ["total"],
        "additionalProperties": False,
    }
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    status, _, _ = run(
        *("generate", SMOLVLM, "--input", folder, "--output", tmp_path / "rows.jsonl", "--strict"),
        *("--prompt=What is the total? Answer in JSON.", "--json-schema", tmp_path / "schema.json"),
        "--mm-processor-kwargs=do_image_splitting=false",
    )
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert (status, {row["custom_id"]: row["answer"] for row in rows}) == (
        0,
        {"a.jpg": {"total": 12}, "b.pdf": {"total": 85}},
    )


@needs_speech
def test_subtitles_and_recordings_in_a_batch(run, tmp_path):
    (tmp_path / "a.wav").write_bytes(spoken(SENTENCES[2]))
    assert run("generate", WHISPER, "--audio", tmp_path / "a.wav", "--output", tmp_path / "a.vtt")[0] == 0
    assert re.match(
        r"WEBVTT\n\n1\n00:00:00.000 --> 00:00:0\d.\d{3}\n.*coffee", (tmp_path / "a.vtt").read_text()
    )
    body = {"file_url": str(tmp_path / "a.wav"), "response_format": "text", "to_language": "en"}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": "a", "url": "/v1/audio/translations", "body": body})
    )
    files = "-i", tmp_path / "in", "-o", tmp_path / "out", "--allowed-local-media-path", tmp_path
    assert run("run-batch", "--model", WHISPER, *files)[0] == 0
    assert "coffee" in json.loads((tmp_path / "out").read_text())["response"]["body"]["text"]
