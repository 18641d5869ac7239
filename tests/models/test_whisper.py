import json
import re

import numpy as np
import pytest
import torch
import transformers

from hpu_mm import LLM, RequestError, SamplingParams
from tests.support import chats
from tests.support.recordings import needs_speech, samples_of, spoken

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
        german, SamplingParams(temperature=0, max_tokens=60), language="German", task="translate"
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
