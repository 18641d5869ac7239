"""These tests send recordings to Gemma 4 in chats, from Python, the command line and the server."""

import base64
import json

import numpy as np
import openai
import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from hpu_mm import LoRARequest, RequestError, SamplingParams, StructuredOutputsParams
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.media import Audio
from hpu_mm.models import open_family
from hpu_mm.models.gemma4.sound import Gemma4Sound
from tests.models.test_media_sizes import request_of
from tests.models.test_true_sizes import CONFIGS
from tests.support import chats, reference
from tests.support.inputs.recordings import audio_file, samples_of
from tests.support.marks import cases
from tests.support.padded import exact_llm, padded_llm
from tests.support.parity import assert_idle, assert_same_answers
from tests.support.serving import data_url
from tests.support.weights import adapters

pytest.importorskip("transformers.models.gemma4")

LISTENERS = ["gemma4-tiny", "gemma4-unified-tiny"]
SHORT = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
WAV = audio_file([chats.sound(0, 1.3)], 16000)
PICTURE = chats.picture(0)


def wanted_text(folder, *parts):
    tokens = reference.greedy(folder, [chats.user(*parts)], 6).token_ids
    return transformers.AutoTokenizer.from_pretrained(folder).decode(tokens, skip_special_tokens=True)


def stored_clip():
    return {"type": "audio", "audio": (samples_of(WAV), 16000)}


def test_the_features_and_their_tokens_are_those_of_transformers():
    sound = open_family(Checkpoint(str(CONFIGS / "gemma-4-e2b")), {}).inputs["audio"]
    extractor = transformers.Gemma4AudioFeatureExtractor()

    @given(st.integers(161, 2000) | st.integers(161, 50_000))
    @example(480_000)
    def check(length):
        samples = chats.sound(0, 31)[:length] if length > 50_000 else chats.sound(0, 4)[:length]
        media, theirs = sound.prepare(Audio(samples), {}, 9999), extractor([samples])
        mask = theirs["input_features_mask"][0]
        frames = media.pieces[0].tiles.reshape(-1, 128)
        assert (media.pieces[0].info, len(media.slots)) == ((mask.sum(),), mask[::4].sum())
        assert np.allclose(frames[: mask.sum()], theirs["input_features"][0][mask], atol=1e-5)
        assert not frames[mask.sum() :].any()

    check()


@pytest.mark.lengthy
@pytest.mark.parametrize("name", LISTENERS)
def test_several_recordings_up_to_the_limit(checkpoint, name):
    chat = [
        chats.user(chats.clip(0, 8.4), "first"),
        chats.assistant("yes"),
        chats.user(chats.clip(1, 0.51), chats.clip(2, 2.8), PICTURE, "and these?"),
    ]
    options = {"limit_mm_per_prompt": {"audio": 3}, "max_model_len": 480, "max_num_batched_tokens": 80}
    with padded_llm(checkpoint(name), block_size=16, **options) as llm:
        assert_same_answers(llm.chat(chat, SHORT), [reference.greedy(checkpoint(name), chat, 6)])
        stats = llm.stats()
    hits = {
        phase: sum(x["hits"] for x in stats["buckets"] if x["phase"] == phase) for phase in stats["padding"]
    }
    assert (hits["encoder"], hits["audio_encoder"] > 0, stats["late_compilations"]) == (1, True, 0)


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("gemma4-tiny", chats.clip(0, 8.6), "audio 0: the audio is longer than 8 s; .* cut it into clips"),
        # An MP3's header states no length, so only decoding finds it.
        (
            "gemma4-tiny",
            {"type": "audio", "audio": audio_file([np.zeros(160_000)], 16000, "mp3")},
            "than 8 s",
        ),
        ("gemma4-unified-tiny", {"type": "audio", "audio": Audio(chats.sound(0, 9))}, "longer than 8 s"),
        ("gemma4-tiny", chats.clip(0, 0.005), "too short"),
        ("gemma4-dense-tiny", chats.clip(0, 1), "this model takes no audio clips"),
    ],
    ids=range(5),
)
def test_a_recording_that_the_model_cannot_take_is_refused(checkpoint, name, part, message):
    with pytest.raises(RequestError, match=message):
        request_of(checkpoint(name), [part])


@pytest.mark.parametrize("name", cases(LISTENERS, quick=lambda name: False))
def test_a_recording_that_gives_nan_costs_only_its_own_request(checkpoint, monkeypatch, name):
    real = Gemma4Sound.prepare

    def prepare(sound, content, *rest):
        media = real(sound, content, *rest)
        media.pieces[0].tiles[0, 3] = np.nan if content.seconds == 1 else media.pieces[0].tiles[0, 3]
        return media

    monkeypatch.setattr(Gemma4Sound, "prepare", prepare)
    asked = [[chats.user(chats.clip(0, seconds), "so?")] for seconds in (1, 0.5, 1.5)]
    with padded_llm(checkpoint(name), max_model_len=160) as llm:
        failed, *others = llm.chat(asked, SHORT)
        assert_idle(llm.stats())
    assert failed.outputs[0].finish_reason == "error"
    assert_same_answers(others, [reference.greedy(checkpoint(name), chat, 6) for chat in asked[1:]])


@pytest.mark.parametrize(
    ("name", "is_merged"),
    cases(LISTENERS, [False, True], usual=lambda name, _: name == "gemma4-tiny", quick=lambda *_: False),
)
def test_an_adapter_on_both_towers(checkpoint, tmp_path, name, is_merged):
    base, chat = checkpoint(name), chats.audio_chats()[2]
    wanted = adapters.write(base, tmp_path, target_modules="all-linear").greedy(chat, 6)
    options = {"merge_lora": str(tmp_path)} if is_merged else {"enable_lora": True}
    with exact_llm(base, max_model_len=256, **options) as llm:
        request = None if is_merged else LoRARequest("a", 1, tmp_path)
        assert_same_answers(llm.chat(chat, SHORT, lora_request=request), [wanted])


def test_the_python_api_takes_files_raw_prompts_and_schemas(checkpoint, tmp_path):
    folder = checkpoint("gemma4-tiny")
    (tmp_path / "a.wav").write_bytes(WAV)
    wanted = reference.greedy(folder, [chats.user(stored_clip(), "so?")], 6)
    chat = [chats.user({"type": "audio", "audio": str(tmp_path / "a.wav")}, "so?")]
    with exact_llm(folder, max_model_len=128) as llm:
        (result,) = llm.chat(chat, SHORT)
        again = [
            {"prompt": result.prompt, "multi_modal_data": {"audio": tmp_path / "a.wav"}},
            {"prompt_token_ids": result.prompt_token_ids, "multi_modal_data": {"audio": WAV}},
        ]
        assert_same_answers([result, *llm.generate(again, SHORT)], [wanted] * 3)
        structure = StructuredOutputsParams(json={"enum": ["speech", "music"]})
        (chosen,) = llm.chat(chat, SamplingParams(max_tokens=40, structured_outputs=structure))
        assert json.loads(chosen.outputs[0].text) in ("speech", "music")
        with pytest.raises(RequestError, match="takes audio only in a chat"):
            llm.transcribe(WAV)


@pytest.mark.lengthy
def test_the_command_line_asks_about_a_recording_and_about_a_folder(checkpoint, run, tmp_path):
    folder, files = checkpoint("gemma4-tiny"), tmp_path / "files"
    files.mkdir()
    (files / "a.wav").write_bytes(WAV)
    PICTURE.save(files / "b.png")
    command = (
        "generate",
        folder,
        "--device=cpu",
        "--dtype=float32",
        "--prompt=so?",
        "--max-tokens=6",
        "--ignore-eos",
    )
    status, printed, _ = run(*command, "--image", files / "b.png", "--audio", files / "a.wav")
    assert (status, printed.strip()) == (0, wanted_text(folder, PICTURE, stored_clip(), "so?").strip())
    twice = ("--audio", files / "a.wav") * 2
    status, printed, _ = run(*command, *twice)
    assert (status, printed.strip()) == (0, wanted_text(folder, stored_clip(), stored_clip(), "so?").strip())
    status, _, error = run(*command, *twice, "--limit-mm-per-prompt=audio=1")
    assert (status, "2 audio clips, and the limit is 1" in error) == (2, True)
    status, _, error = run("generate", checkpoint("whisper-tiny"), *twice)
    assert (status, "transcribes one --audio" in error) == (2, True)
    status, _, error = run(*command, "--audio", files / "a.wav", "--timestamps")
    assert (status != 0, "--timestamps" in error) == (True, True)

    assert run(*command, "--input", files, "--output", tmp_path / "out.jsonl")[0] == 0
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert {row["custom_id"]: row["answer"].strip() for row in rows} == {
        "a.wav": wanted_text(folder, stored_clip(), "so?").strip(),
        "b.png": wanted_text(folder, PICTURE, "so?").strip(),
    }


@pytest.mark.lengthy
def test_the_server_takes_both_forms_of_audio_beside_an_image(checkpoint, shared_server):
    client, encoded = shared_server("gemma4-tiny").client, base64.b64encode(WAV).decode()
    image = {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
    wanted = wanted_text(checkpoint("gemma4-tiny"), PICTURE, stored_clip(), "so?")

    def ask(part):
        options = {"temperature": 0, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
        reply = client.chat.completions.create(
            model="m", messages=[chats.user(image, part, "so?")], **options
        )
        return reply.choices[0].message.content.strip()

    assert ask({"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}) == wanted.strip()
    assert (
        ask({"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{encoded}"}}) == wanted.strip()
    )
    long = base64.b64encode(audio_file([chats.sound(0, 9)], 16000)).decode()
    with pytest.raises(openai.BadRequestError, match="longer than 8 s"):
        ask({"type": "input_audio", "input_audio": {"data": long, "format": "wav"}})
    with pytest.raises(openai.BadRequestError, match="takes audio only in a chat"):
        client.audio.transcriptions.create(model="m", file=("a.wav", WAV))
