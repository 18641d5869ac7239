"""Whisper's words are aligned by cross-attention, as transformers aligns them."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from hpu_mm import LLM, SamplingParams
from hpu_mm.media import Audio
from hpu_mm.models.whisper.words import Word, without_pause
from tests.support import chats, on_card, scripted
from tests.support.inputs.recordings import audio_file, needs_speech, samples_of, spoken
from tests.support.padded import BOTH, exact_llm

WHISPER = "openai/whisper-tiny"
CLIP = (chats.sound(0, 1.7), 16000)
SHORT = SamplingParams(temperature=0, max_tokens=24, frequency_penalty=2)
TIMED = {
    "word_timestamps": True,
    "logprob_threshold": None,
    "compression_ratio_threshold": None,
    "language": "en",
}
SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "block_size": 32}


@pytest.fixture(scope="module")
def tiny(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("whisper-tiny"), tmp_path_factory.mktemp("aligned") / "model")
    stored = json.loads((folder / "generation_config.json").read_text())
    heads = {"alignment_heads": [[1, 3], [0, 2], [1, 0]]}
    (folder / "generation_config.json").write_text(json.dumps(stored | heads))
    return folder


def words_of(transcript):
    return [word for segment in transcript.segments for word in segment.words]


def times_of(transcript):
    return [time for word in words_of(transcript) for time in (word.start, word.end)]


@given(st.integers(1, 9), st.integers(1, 30), st.integers(0, 1000))
def test_the_warping_takes_the_path_of_transformers(rows, columns, seed):
    from hpu_mm.models.whisper.alignment import _row_starts

    scores = np.random.default_rng(seed).normal(size=(rows, columns))
    tokens, times = _dynamic_time_warping(-scores)
    assert _row_starts(scores) == times[np.diff(tokens, prepend=-1) > 0].tolist()


@pytest.mark.real_weights
@needs_speech
@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its token times are shifted by one")
@pytest.mark.parametrize("quiet_seconds", [0, 8])
def test_real_words_have_the_times_of_transformers(quiet_seconds):
    first, second = (
        samples_of(spoken(text))
        for text in (
            "The quick brown fox jumps over the lazy dog.",
            "Please call me tomorrow morning at nine.",
        )
    )
    samples = np.concatenate([first, np.zeros(16000 * quiet_seconds, np.float32), second])
    with LLM(WHISPER, device="cpu", dtype="float32") as llm:
        heard = llm.transcribe((samples, 16000), **TIMED)

    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    asked = {"return_timestamps": True, "return_token_timestamps": True, "force_unique_generate_call": True}
    with torch.no_grad():
        output = model.generate(**inputs, language="en", **asked)
    decoded = {"tokens": output["sequences"], "token_timestamps": output["token_timestamps"]}
    _, wanted = processor.tokenizer._decode_asr(
        [decoded], return_timestamps="word", return_language=False, time_precision=0.02
    )

    words = words_of(heard)
    assert [word.word for word in words] == [chunk["text"].strip() for chunk in wanted["chunks"]]
    for word, (start, end) in zip(words, (chunk["timestamp"] for chunk in wanted["chunks"]), strict=True):
        if end - start < 2:
            assert (word.start, word.end) == pytest.approx((start, end), abs=0.021)
        else:  # transformers lets this word cover the pause
            assert quiet_seconds
            assert start - 0.021 <= word.start < word.end <= end + 0.021
        assert 0 < word.end - word.start < 1.5
    assert next(word.start for word in words if word.word == "call") > len(first) / 16000 + quiet_seconds


@pytest.mark.parametrize(
    ("loud", "wanted"),
    [([(8, 8.4)], (108, 109)), ([(0.2, 0.7), (8.9, 9)], (100, 100.7)), ([(0.5, 4), (4.5, 9)], (100, 109))],
)
def test_no_word_covers_a_pause(loud, wanted):
    samples = np.random.default_rng(0).normal(0, 0.003, 9 * 16000).astype(np.float32)
    for start, end in loud:
        samples[round(start * 16000) : round(end * 16000)] *= 50
    word = without_pause(Word("so", 100, 109), Audio(samples, 100))
    assert (word.start, word.end) == wanted


@pytest.mark.parametrize("make", BOTH)
def test_word_times_cost_no_step_and_need_no_named_heads(checkpoint, make):
    with make(checkpoint("whisper-tiny"), **SMALL) as llm:
        llm.transcribe(CLIP, SHORT, **TIMED | {"word_timestamps": False}, timestamps=True)
        plain = llm.stats()["generated_tokens"]
        heard = llm.transcribe(CLIP, SHORT, **TIMED)
        assert llm.stats()["generated_tokens"] == 2 * plain
    assert len(set(times_of(heard))) > 2
    assert all(0 <= earlier <= later <= 1.7 for earlier, later in pairwise(times_of(heard)))


def test_the_command_gives_the_word_times_of_the_python_api(tiny, run, tmp_path):
    recording = tmp_path / "talks" / "a.wav"
    recording.parent.mkdir()
    recording.write_bytes(audio_file([CLIP[0]], CLIP[1]))
    with LLM(tiny, **SMALL) as llm:
        params = SamplingParams(temperature=0, max_tokens=12)
        words = words_of(llm.transcribe(recording, params, language="en", word_timestamps=True))
    assert words
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    command = ["generate", tiny, *flags, "--language=en", "--max-tokens=12", "--word-timestamps"]
    printed = run(*command, "--audio", recording)[1]
    assert printed == "".join(f"[{word.start:.2f} - {word.end:.2f}] {word.word}\n" for word in words)
    run(*command, "--input", recording.parent, "--output", tmp_path / "rows.jsonl")
    row = json.loads((tmp_path / "rows.jsonl").read_text())
    assert [Word(**word) for word in row["response"]["body"]["words"]] == words


def test_a_window_counts_as_one_request_in_the_metrics(tiny):
    form = {"response_format": "verbose_json", "timestamp_granularities[]": "word", "temperature": "0.1"}
    form |= {"seed": "0", "frequency_penalty": "2"}  # without the penalty, random weights may repeat one word
    with scripted.in_process(tiny, **SMALL) as client:
        reply = client.post(
            "/v1/audio/transcriptions", data=form, files={"file": audio_file(CLIP[0][None], 16000)}
        )
        assert len(reply.json()["words"]) > 1
        lines = client.get("/metrics").text.splitlines()
    assert (
        sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:request_success_total")) == 1
    )


@pytest.fixture(scope="module")
def on_the_cpu(tiny):
    with exact_llm(tiny, **SMALL) as llm:
        return llm.transcribe(CLIP, SHORT, **TIMED)


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.MODES)
def test_words_are_aligned_in_warmed_shapes(tiny, on_the_cpu, mode):
    seen = on_card.scenario("word_times", on_card.environment(mode), tiny, CLIP, SHORT, **SMALL)
    assert times_of(seen["heard"]) == times_of(on_the_cpu) != []
    counts = [seen["card"][name] for name in ("compilations", "captures", "loose_kernels", "cpu_fallbacks")]
    assert (counts, seen["spare"] >= 0) == ([0] * 4, True)


@pytest.mark.lengthy
def test_two_ranks_align_as_one(tiny, on_the_cpu):
    with exact_llm(tiny, **SMALL, tensor_parallel_size=2) as llm:
        assert times_of(llm.transcribe(CLIP, SHORT, **TIMED)) == times_of(on_the_cpu)
