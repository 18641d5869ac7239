"""Transcribes one recording, for `generate --audio` with a speech model."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from hpu_mm.cli.options import refuse_unread
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.sources import Origin
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.speech.subtitles import subtitles
from hpu_mm.utils.concurrency import BackgroundLoop


def transcribe(arguments: argparse.Namespace, params: SamplingParams, builder: EngineBuilder) -> str:
    """Transcribes `--audio`, and returns the transcript as text, subtitles or JSON."""
    if len(arguments.audio) > 1:
        raise RequestError("a speech model transcribes one --audio; give several recordings with --input")
    output_format = arguments.format or Path(arguments.output or "").suffix.lower()[1:]
    has_cues = output_format in ("srt", "vtt")
    if has_cues:
        refuse_unread(arguments, ["word_timestamps"], "subtitles, which show whole lines")
    # These modules import torch, which must be imported after the builder has set up the device.
    from hpu_mm.engine.offline import run_transcription
    from hpu_mm.speech.transcription import Transcription

    job = Transcription(
        builder.processor,
        params,
        arguments.language,
        arguments.task or "transcribe",
        arguments.timestamps,
        arguments.prompt or "",
        # A long segment is cut into cues at its words' times.
        word_timestamps=arguments.word_timestamps or has_cues,
    )
    with BackgroundLoop() as background:
        background.start(job.open(Origin.CALLER.typed(arguments.audio[0]))).result()
        transcript = run_transcription(builder.build(), job, background)
    if arguments.json:
        return json.dumps(asdict(transcript))
    if has_cues:
        return subtitles(transcript, vtt=output_format == "vtt")
    if arguments.word_timestamps:
        words = (word for segment in transcript.segments for word in segment.words)
        return "\n".join(f"[{word.start:.2f} - {word.end:.2f}] {word.word}" for word in words)
    if arguments.timestamps:
        return "\n".join(f"[{s.start:.2f} - {s.end:.2f}] {s.text.strip()}" for s in transcript.segments)
    return transcript.text
