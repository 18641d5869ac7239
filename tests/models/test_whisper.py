import itertools
import json
import re
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from hpu_mm import LLM, RequestError, SamplingParams
from hpu_mm.errors import ComputeError
from hpu_mm.multimodal.audio import split_at_pauses
from hpu_mm.speech.transcription import Transcription
from tests.support import chats, padded, reference
from tests.support.inputs.recordings import needs_speech, samples_of, spoken
from tests.support.parity import chosen_logprobs

WHISPER = "openai/whisper-tiny"
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Please call me tomorrow morning at nine.",
    "I would like a cup of coffee and a glass of water.",
    "The weather is very nice today.",
    "Thank you very much for your help.",
]


def with_real_weights(test):
    return pytest.mark.real_weights(needs_speech(test))


@pytest.fixture(scope="module")
def whisper():
    with LLM(WHISPER, device="cpu", dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="module")
def theirs():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)

    @torch.no_grad()
    def generate(samples, **options):
        features = processor(samples, sampling_rate=16000, return_tensors="pt")["input_features"]
        token_ids = model.generate(features, max_new_tokens=60, **options)[0].tolist()
        return processor.decode(token_ids, skip_special_tokens=True).strip(), token_ids

    return generate


@with_real_weights
def test_transcripts_are_those_of_transformers(whisper, theirs):
    clips = [samples_of(spoken(sentence)) for sentence in SENTENCES]
    wanted = [theirs(samples)[0] for samples in clips]
    results = whisper.generate([{"multi_modal_data": {"audio": (samples, 16000)}} for samples in clips])
    assert [result.outputs[0].text.strip() for result in results] == wanted
    assert "coffee" in wanted[2]
    assert whisper.transcribe(spoken(SENTENCES[2])).text == wanted[2]


@with_real_weights
def test_language_detection_and_translation(whisper, theirs):
    german = spoken("Guten Morgen, ich habe heute leider keine Zeit und gehe jetzt nach Hause.", "de")
    heard = whisper.transcribe(german, SamplingParams(temperature=0, max_tokens=60))
    assert (heard.language, heard.text) == ("de", theirs(samples_of(german))[0])
    translated = whisper.transcribe(
        german,
        SamplingParams(temperature=0, max_tokens=60),
        language="German",
        task="translate",
        logprob_threshold=None,
    )
    assert translated.text == theirs(samples_of(german), language="de", task="translate")[0] != heard.text


@with_real_weights
def test_timestamps(whisper, theirs):
    pause = np.zeros(3 * 16000, np.float32)
    samples = np.concatenate([samples_of(spoken(SENTENCES[3])), pause, samples_of(spoken(SENTENCES[4]))])
    text, token_ids = theirs(samples, language="en", return_timestamps=True)
    heard = whisper.transcribe((samples, 16000), language="en", timestamps=True)
    times = [time for segment in heard.segments for time in (segment.start, segment.end)]
    assert heard.text == text
    assert times == pytest.approx(
        [min(heard.duration, (t - 50364) / 50) for t in token_ids if t >= 50364], abs=0.01
    )


@with_real_weights
def test_all_of_a_long_recording_is_transcribed(whisper):
    pause = np.zeros(11 * 16000, np.float32)
    samples = np.concatenate(
        [part for sentence in SENTENCES for part in (pause, samples_of(spoken(sentence)))]
    )
    heard = whisper.transcribe((samples, 16000))
    (result,) = whisper.generate(
        {"prompt": "<|startoftranscript|><|en|>", "multi_modal_data": {"audio": (samples, 16000)}}
    )
    assert (heard.duration > 65, len(heard.segments)) == (True, 3)
    for text in (heard.text, result.outputs[0].text):
        assert re.search("dog.*tomorrow.*water.*today.*help", text), text


@pytest.fixture(scope="module")
def tiny(checkpoint):
    with LLM(checkpoint("whisper-tiny"), device="cpu", dtype="float32") as llm:
        yield llm


@pytest.mark.parametrize("seed", range(4))
def test_the_timestamp_rules_are_the_references(tiny, checkpoint, seed):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint("whisper-tiny")).float()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint("whisper-tiny"))
    samples, settings = chats.sound(seed, 2), model.generation_config
    prompt = {
        "prompt": "<|startoftranscript|><|de|><|transcribe|>",
        "multi_modal_data": {"audio": (samples, 16000)},
    }
    (result,) = tiny.generate(prompt, SamplingParams(temperature=0, max_tokens=16))
    ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])
    logits = model(
        extractor(samples, sampling_rate=16000, return_tensors="pt").input_features, decoder_input_ids=ids
    ).logits
    rules = transformers.WhisperTimeStampLogitsProcessor(settings, begin_index=3)
    for length in range(3, ids.shape[1]):
        scores = (
            logits[:, length - 1].detach().index_fill(1, torch.tensor(settings.suppress_tokens), -torch.inf)
        )
        assert rules(ids[:, :length], scores).argmax() == ids[0, length]


@pytest.mark.parametrize("open_llm", padded.BOTH)
def test_an_answer_runs_through_the_windows_of_a_long_recording(checkpoint, open_llm):
    folder, samples = checkpoint("whisper-tiny"), chats.sound(0, 5)
    header = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    windows = [{"type": "audio", "audio": (w.samples, 16000)} for w in split_at_pauses([samples], 32000)]
    wanted = [reference.greedy(folder, [chats.user(window, header)], 5) for window in windows]
    prompt = {"prompt": header, "multi_modal_data": {"audio": (samples, 16000)}}
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0, n=2)
    with open_llm(folder, max_model_len=32, max_num_seqs=2) as llm:
        (result,) = llm.generate(prompt, params)
        (stopped,) = llm.generate(prompt, replace(params, n=1, stop_token_ids=wanted[1].token_ids[:1]))
    token_ids = [token for answer in wanted for token in answer.token_ids]
    logprobs = [logprob for answer in wanted for logprob in answer.logprobs]
    assert (len(windows), len(result.outputs)) == (4, 2)
    for output in result.outputs:
        assert (output.token_ids, output.finish_reason) == (token_ids, "length")
        assert chosen_logprobs(output) == pytest.approx(logprobs, abs=1e-3)
        assert output.cumulative_logprob == pytest.approx(sum(logprobs), abs=1e-2)
    assert stopped.outputs[0].token_ids == token_ids[: token_ids.index(wanted[1].token_ids[0]) + 1]


def figures_from_logits(folder, samples, header, token_ids):
    """Returns OpenAI's no-speech probability, and its average logprob after Whisper's decoding rules."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).float()
    features = transformers.WhisperFeatureExtractor.from_pretrained(folder)(
        samples, sampling_rate=16000, return_tensors="pt"
    )
    settings, ids = model.generation_config, torch.tensor([header + token_ids])
    logits = model(features.input_features, decoder_input_ids=ids).logits[0].detach()
    no_speech = logits[header.index(settings.decoder_start_token_id)].softmax(-1)[
        settings.no_timestamps_token_id - 1
    ]
    rules, total = transformers.WhisperTimeStampLogitsProcessor(settings, begin_index=len(header)), 0.0
    for length in range(len(header), ids.shape[1]):
        banned = settings.suppress_tokens + settings.begin_suppress_tokens * (length == len(header))
        scores = logits[None, length - 1].index_fill(1, torch.tensor(banned), -torch.inf)
        scores = scores if settings.no_timestamps_token_id in header else rules(ids[:, :length], scores)
        total += float(scores.log_softmax(-1)[0, ids[0, length]])
    return float(no_speech), total / len(token_ids)


@with_real_weights
@pytest.mark.parametrize(("timestamps", "prompt"), [(True, ""), (False, ""), (True, "Good morning.")])
def test_segment_figures_are_those_of_transformers_logits(whisper, timestamps, prompt):
    pause, tokenizer = np.zeros(3 * 16000, np.float32), whisper.get_tokenizer()
    samples = np.concatenate([samples_of(spoken(SENTENCES[3])), pause, samples_of(spoken(SENTENCES[4]))])
    heard = whisper.transcribe((samples, 16000), language="en", timestamps=timestamps, prompt=prompt)
    header = f"<|startofprev|> {prompt}" * bool(prompt) + "<|startoftranscript|><|en|><|transcribe|>"
    header = tokenizer.encode(header + "<|notimestamps|>" * (not timestamps), add_special_tokens=False)
    token_ids = [token for segment in heard.segments for token in segment.tokens] + [tokenizer.eos_token_id]
    no_speech, average = figures_from_logits(WHISPER, samples, header, token_ids)
    ratio = len(heard.text.encode()) / len(zlib.compress(heard.text.encode()))
    for index, segment in enumerate(heard.segments):
        assert (segment.id, segment.seek, segment.temperature) == (index, 0, 0)
        found = segment.no_speech_prob, segment.avg_logprob, segment.compression_ratio
        assert found == pytest.approx((no_speech, average, ratio), abs=1e-3)
        assert tokenizer.decode([token for token in segment.tokens if token < 50257]) == segment.text
    assert "help" in heard.text


@with_real_weights
@pytest.mark.parametrize("timestamps", [False, True])
@pytest.mark.parametrize("noise", ["hiss", "rumble"])
def test_noise_has_no_words(whisper, noise, timestamps):
    samples = np.random.default_rng(0).normal(0, 1e-3, 5 * 16000)
    samples = samples if noise == "hiss" else np.convolve(samples, np.ones(40) / 6)
    assert whisper.transcribe((samples, 16000), timestamps=timestamps, no_speech_threshold=None).text
    assert whisper.transcribe((samples, 16000), timestamps=timestamps).segments == []


@with_real_weights
def test_a_loop_falls_back_to_a_higher_temperature(whisper):
    laughter = spoken("ha ha ha ha ha, that is very funny")
    short = SamplingParams(temperature=0, max_tokens=100)
    looping = whisper.transcribe(laughter, short, compression_ratio_threshold=None, logprob_threshold=None)
    heard = whisper.transcribe(laughter, short)
    assert looping.segments[0].compression_ratio > 2.4 >= heard.segments[0].compression_ratio
    assert (heard.segments[0].temperature > 0, len(heard.text) < 200) == (True, True)
    assert whisper.transcribe(laughter, short) == heard


def test_every_temperature_is_tried_unless_the_caller_chose_one(tiny):
    clip, short = (chats.sound(0, 3), 16000), SamplingParams(temperature=0, max_tokens=8)
    never_good = {"logprob_threshold": 0, "no_speech_threshold": None}
    for given, last in ((0, 1.0), (0.3, 0.3)):
        heard = tiny.transcribe(clip, replace(short, temperature=given), **never_good)
        assert {segment.temperature for segment in heard.segments} == {last}
    first, second = tiny.transcribe(clip, short, logprob_threshold=None).segments
    assert (first.temperature, second.id, second.seek) == (0, 1, round(100 * second.start))


@pytest.mark.parametrize("failing", [0, 1, 2], ids=["language", "no speech", "window"])
def test_any_failed_request_fails_the_transcript(tiny, monkeypatch, failing):
    numbers, run = itertools.count(), Transcription.run

    def run_with_one_failure(job, answer, *more):
        async def answer_or_fail(request):
            output = await answer(request)
            failed = replace(output, token_ids=[], finish_reason="error", stop_reason="it computed NaN")
            return failed if next(numbers) == failing else output

        return run(job, answer_or_fail, *more)

    monkeypatch.setattr(Transcription, "run", run_with_one_failure)
    with pytest.raises(ComputeError, match="it computed NaN"):
        tiny.transcribe((chats.sound(0, 1), 16000), SamplingParams(temperature=0, max_tokens=4))


def test_silence_has_no_words(tiny):
    heard = tiny.transcribe((np.zeros(5 * 8000, np.int16), 8000))
    assert (heard.text, heard.segments, heard.duration) == ("", [], pytest.approx(5))


def test_what_whisper_cannot_do_is_refused(tiny, llm):
    clip = (chats.sound(0, 1), 16000)
    for call, message in [
        (lambda: tiny.transcribe(clip, language="xx"), "it has en, de, fr"),
        (lambda: tiny.transcribe(clip, task="sing"), "task must be transcribe or translate"),
        (lambda: tiny.generate("hello"), "takes exactly one"),
        (
            lambda: tiny.generate({"prompt": "hello", "multi_modal_data": {"audio": clip}}),
            "must be empty, or",
        ),
        (lambda: tiny.chat([chats.user(chats.picture(0))]), "takes no images"),
        (lambda: llm.transcribe(clip), "takes no audio"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()


@with_real_weights
def test_the_command_prints_the_transcript(run, tmp_path):
    (tmp_path / "a.wav").write_bytes(spoken(SENTENCES[2]))
    status, printed, _ = run("generate", WHISPER, "--audio", tmp_path / "a.wav", "--json")
    assert (status, "coffee" in json.loads(printed)["text"]) == (0, True)
    assert len(json.loads(printed)["segments"][0].keys() - {"words"}) == 10


@with_real_weights
def test_a_single_word_is_kept_if_its_answer_is_likely(whisper):
    (segment,) = whisper.transcribe(spoken("Left", "en"), language="en").segments
    assert ("left" in segment.text.lower(), segment.no_speech_prob > 0.55) == (True, True)
