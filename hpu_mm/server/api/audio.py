"""Serves OpenAI's audio API, which transcribes a recording or translates it into English."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from fastapi import UploadFile
from pydantic import AliasChoices, BeforeValidator, Field

from hpu_mm.errors import RequestError
from hpu_mm.outputs import Transcript
from hpu_mm.server.api.bodies import ANY_VALUE, Body, NoopFields, at_most
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EventStream, Json, Reply
from hpu_mm.speech.subtitles import subtitles
from hpu_mm.speech.transcription import Transcription

_FALSE = (False, "false", "False", "0")  # The fields of a multipart form are all strings.
_SAMPLING = ("temperature", "seed", "top_p", "top_k", "min_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class AudioOptions(Body):
    """This class has the options of a transcription, apart from the recording."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **dict.fromkeys(("length_penalty", "user"), ANY_VALUE),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "watermarking"), _FALSE),
        "n": (1, "1", "1.0"),
        "chunking_strategy": ("auto",),
    }

    model: str | None = None
    language: str | None = None
    to_language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0.0
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    max_completion_tokens: int | None = None  # This limit applies to each window of audio.
    stream: bool = False
    stream_include_usage: bool = False
    stream_continuous_usage_stats: bool = False
    granularities: Annotated[
        list[Literal["segment", "word"]],
        at_most(8),
        BeforeValidator(lambda x: [x] if isinstance(x, str) else x),
    ] = Field([], validation_alias=AliasChoices("timestamp_granularities[]", "timestamp_granularities"))


class AudioForm(AudioOptions):
    """This class is the multipart form of an HTTP request, with the recording as its file."""

    file: UploadFile


class AudioRow(AudioOptions):
    """This class validates the body of a batch file's line, which names the recording by URL, as in vLLM."""

    file_url: str


async def transcribe(task: str, server: ServerState, form: AudioForm | AudioRow, call: Call) -> Reply:
    """Runs the task "transcribe" or "translate" on a recording, and replies in its `response_format`."""
    adapter = server.admit(form.model, 1, call)
    timed = form.response_format in ("srt", "vtt", "verbose_json")
    times_words = "word" in form.granularities
    if timed and form.stream:
        raise RequestError(f"{form.response_format} cannot be streamed; ask for json or text")
    if times_words and form.response_format != "verbose_json":
        raise RequestError("the times of words need the response_format verbose_json; ask for that")
    given = {name: getattr(form, name) for name in (*_SAMPLING, *_PENALTIES)}
    given["max_tokens"] = form.max_completion_tokens
    params = replace(server.processor.default_params, **{k: v for k, v in given.items() if v is not None})
    params = call.seeded(params)
    task = _task_for(server, task, form)
    has_cues = form.response_format in ("srt", "vtt")  # A long segment is cut into cues at its words' times.
    job = Transcription(
        server.processor, params, form.language, task, timed, form.prompt, adapter, times_words or has_cues
    )
    if isinstance(form, AudioForm):
        await job.open(await form.file.read(), call.reservation.reserve_bytes)
        await form.file.close()
    else:
        await job.open(server.origin.typed(form.file_url), call.reservation.reserve_bytes)
    transcripts = job.run(partial(server.engine.answer, client=server.engine.new_client()))
    if form.stream:
        return EventStream(_events(transcripts, form))
    async for transcript in transcripts:  # noqa: B007 - The last transcript is the whole one.
        pass
    if has_cues:
        return subtitles(transcript, vtt=form.response_format == "vtt")
    if form.response_format == "text":
        return transcript.text + "\n"
    reply: Json = {"text": transcript.text, "usage": _usage(transcript)}
    if timed:
        segments = list(map(asdict, transcript.segments))
        words = [word for segment in segments for word in segment.pop("words")]
        reply |= {"task": task, "language": transcript.language, "duration": transcript.duration}
        reply |= {"segments": segments, **({"words": words} if times_words else {})}
    return reply


def _task_for(server: ServerState, task: str, form: AudioOptions) -> str:
    """Returns the task that vLLM's `to_language` field implies, or the route's task without that field."""
    if not form.to_language:
        return task
    code = server.processor.speech.language_code
    target = code(form.to_language)
    if form.language and code(form.language) == target:
        return "transcribe"
    if target != "en":
        raise RequestError("this model translates only into English; set to_language to en, or leave it out")
    return "translate"


def _usage(transcript: Transcript) -> Json:
    return {"type": "duration", "seconds": round(transcript.duration)}


async def _events(transcripts: AsyncGenerator[Transcript, None], form: AudioOptions) -> AsyncIterator[Json]:
    """Streams the text of each window of audio, as `delta` for OpenAI's clients and `choices` for vLLM's."""
    told = ""
    usage: Json = {}
    is_continuous = form.stream_include_usage and form.stream_continuous_usage_stats

    def event(kind: str, choices: list[Json], has_usage: bool, **content: Any) -> Json:
        return {"type": f"transcript.text.{kind}", **content, "choices": choices} | (
            usage if has_usage else {}
        )

    async with aclosing(transcripts):
        async for transcript in transcripts:
            delta = transcript.text[len(told) :]
            told = transcript.text
            usage = {"usage": _usage(transcript)}
            yield event("delta", [_choice(delta, None)], is_continuous, delta=delta)
    yield event("done", [_choice("", "stop")], is_continuous, text=told)
    if form.stream_include_usage:
        yield event("usage", [], True)


def _choice(text: str, finish_reason: str | None) -> Json:
    return {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
