"""Transcribes one recording, for `generate --audio` with a speech model."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.sources import Origin
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.speech.subtitles import subtitles
from hpu_mm.utils.background_loop import BackgroundLoop


def transcribe(arguments: argparse.Namespace, params: SamplingParams, builder: EngineBuilder) -> str:
    """Transcribes `--audio`, and returns the transcript as text, subtitles or JSON."""
    if len(arguments.audio) > 1:
        raise RequestError("a speech model transcribes one --audio; give several recordings with --input")
    output_format = arguments.format or Path(arguments.output or "").suffix.lower()[1:]
    has_cues = output_format in ("srt", "vtt")
    # These modules import torch, which must be imported after the builder has set up the device.
    from hpu_mm.engine.offline import run_transcription
    from hpu_mm.speech.transcription import Transcription

    options = (
        arguments.language,
        arguments.task or "transcribe",
        arguments.timestamps or has_cues,
        arguments.prompt or "",
    )
    job = Transcription(builder.processor, params, *options)
    with BackgroundLoop() as background:
        background.start(job.open(Origin.CALLER.typed(arguments.audio[0]))).result()
        transcript = run_transcription(builder.build(), job, background)
    if arguments.json:
        return json.dumps(asdict(transcript))
    if has_cues:
        return subtitles(transcript, vtt=output_format == "vtt")
    if arguments.timestamps:
        return "\n".join(f"[{s.start:.2f} - {s.end:.2f}] {s.text.strip()}" for s in transcript.segments)
    return transcript.text
