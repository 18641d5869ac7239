"""Answer one prompt about images, documents or a video, transcribe a recording, or run a batch."""

import argparse
import asyncio
import json
import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_mm.batch.folders import CUT_OFF, FolderInput, is_whole_json, names_several
from hpu_mm.cli.batch import run_batch
from hpu_mm.cli.options import add_lora_modules, engine_config, refuse_unread
from hpu_mm.cli.outputs import protect_files
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.multimodal.sources import Origin
from hpu_mm.sampling_params import SamplingParams, StructuredOutputsParams
from hpu_mm.speech.subtitles import subtitles
from hpu_mm.utils import files
from hpu_mm.utils.background_loop import BackgroundLoop
from hpu_mm.utils.settings_files import parse_json
from hpu_mm.utils.stored_files import Kind

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor

logger = logging.getLogger(__name__)

# A JSON object counts as a schema if it has any of these keys.
_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
# These are the sampling flags, with their defaults.
_SAMPLING = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "stop": None, "ignore_eos": False}
# Each mode of the command refuses the groups of flags that it would ignore.
_MEDIA_FLAGS = ("image", "video", "audio")
_SPEECH_FLAGS = ("language", "task", "timestamps", "format")
_TEXT_FLAGS = ("json_schema", "raw", "stop", "ignore_eos")
_BATCH_FLAGS = ("strict", "lora_modules")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt",
        metavar="TEXT",
        help="the user's message, which follows the media; in a transcription, text before the recording",
    )
    add(
        "--image",
        "--file",
        action="append",
        default=[],
        metavar="FILE",
        help="an image or a PDF, as a file or a URL; repeat the flag for more",
    )
    add("--video", action="append", default=[], metavar="FILE", help="a video, as a file or a URL")
    add(
        "--audio",
        action="append",
        default=[],
        metavar="FILE",
        help="a recording, which a speech model transcribes; a chat model may be asked about several",
    )
    add("--language", metavar="CODE", help="the recording's language (default: detect the language)")
    add(
        "--task",
        choices=("transcribe", "translate"),
        help="transcribe in the recording's language, or translate to English",
    )
    add(
        "--timestamps",
        action="store_true",
        help="print each segment of the transcript with its start and end time",
    )
    add(
        "--format",
        choices=("text", "srt", "vtt"),
        help="the transcript's format (default: by the suffix of --output)",
    )
    add(
        "--json-schema",
        metavar="FILE",
        help="make answers follow this JSON schema, given inline or as a file",
    )
    add("--input", metavar="IN", help="a file in OpenAI's batch format, or a folder or a glob of media files")
    add(
        "--output",
        metavar="OUT",
        help="write the answers to this file; repeating a batch command runs only the rows without an answer",
    )
    add("--strict", action="store_true", help="exit with 1 if any line of a batch has no answer")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add_lora_modules(parser, "LoRA adapters that a batch file's lines may name as their model")
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="the most tokens in an answer (default: as many as the context allows)",
    )
    add("--temperature", type=float, metavar="X", help="the sampling temperature; 0 is greedy (default: 0)")
    add(
        "--top-p",
        type=float,
        metavar="X",
        help="sample from the likeliest tokens whose probabilities add up to X (default: 1)",
    )
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens (default: all)")
    add(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end the answer before this text; repeat the flag for more",
    )
    add("--ignore-eos", action="store_true", help="keep generating past the model's end-of-sequence token")


def run(arguments: argparse.Namespace) -> int:
    """Runs a batch, a transcription or a single prompt, whichever the flags ask for."""
    media = [*arguments.image, *arguments.video, *arguments.audio]
    if arguments.input or (arguments.output and not (arguments.prompt or any(media))):
        return _run_several(arguments)
    refuse_unread(arguments, _BATCH_FLAGS, "a single answer")
    params = _params(arguments)
    config = engine_config(arguments)
    protect_files(arguments, [config], [(arguments.output, Kind.TEXT)], media)
    if not arguments.audio:
        _check_prompt(arguments)
    # The builder loads no weights yet, so a bad request fails early.
    builder = EngineBuilder(config)
    if arguments.audio and builder.processor.is_speech_model:
        refuse_unread(arguments, ("image", "video", *_TEXT_FLAGS), "--audio, which is transcribed alone")
        result = _transcribe(arguments, params, builder)
    else:
        _refuse_speech_flags(arguments)
        result = _answer(arguments, params, builder)
    if arguments.output:
        files.write_text(arguments.output, result + "\n")
    else:
        print(result, flush=True)
    return 0


def _run_several(arguments: argparse.Namespace) -> int:
    """Runs the requests of `--input`, which is a batch file, or a folder or a glob of media files."""
    if not (arguments.input and arguments.output):
        raise RequestError("--input and --output go together; give both")
    if names_several(arguments.input):
        refuse_unread(arguments, (*_MEDIA_FLAGS, "raw", "lora_modules"), "a folder")
        return run_batch(arguments, partial(_folder_input, arguments, _params(arguments)))
    if arguments.prompt and not Path(arguments.input).expanduser().exists():
        raise RequestError(f"--input {arguments.input} does not exist; check its name")
    unread = ("prompt", "max_tokens", *_SAMPLING, *_MEDIA_FLAGS, *_SPEECH_FLAGS, *_TEXT_FLAGS)
    refuse_unread(arguments, unread, "a batch file, whose lines already hold prompts, media and options")
    return run_batch(arguments)


def _check_prompt(arguments: argparse.Namespace) -> None:
    """Raises unless the flags of a request without a recording make a prompt."""
    if arguments.prompt is None:
        raise RequestError("one of these is required: --prompt, --audio, --input")
    _refuse_speech_flags(arguments)
    if not (arguments.prompt.strip() or arguments.image or arguments.video):
        raise RequestError("the prompt is empty; give --prompt some text")


def _refuse_speech_flags(arguments: argparse.Namespace) -> None:
    """Raises if a transcription flag was given. `--format text` is allowed, since every answer is text."""
    names = [name for name in _SPEECH_FLAGS if name != "format" or arguments.format != "text"]
    refuse_unread(arguments, names, "a prompt, as the flag is for transcripts")


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns each sampling option from its flag, or else `--override-generation-config`, or its default."""
    given = {name: getattr(arguments, name) for name in _SAMPLING}
    overrides = getattr(arguments, "override_generation_config", None) or {}
    chosen = [*overrides.items(), *given.items()]
    return _SAMPLING | {name: value for name, value in chosen if name in _SAMPLING and value is not None}


def _params(arguments: argparse.Namespace) -> SamplingParams:
    structure = _structured_outputs(arguments.json_schema)
    return SamplingParams(
        max_tokens=arguments.max_tokens, structured_outputs=structure, **_sampling(arguments)
    )


def _structured_outputs(given: str | None) -> StructuredOutputsParams | None:
    """Reads `--json-schema`, which is inline JSON or a file's path, and raises if it holds no schema."""
    if given is None:
        return None
    if given.lstrip().startswith("{"):
        schema = parse_json(given, "--json-schema")
    else:
        schema = parse_json(files.read_text(given, "--json-schema"), f"--json-schema {given}")
    for wrapper in ("json_schema", "schema"):  # OpenAI's `response_format` wraps the schema in these keys.
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict) or not schema.keys() & _SCHEMA_KEYWORDS:
        raise ConfigError(
            "--json-schema has no JSON schema keyword, so answers would not be constrained; write a schema "
            'such as {"type": "object", "properties": {"total": {"type": "number"}}}'
        )
    return StructuredOutputsParams(json=schema)


def _folder_input(
    arguments: argparse.Namespace, params: SamplingParams, processor: "Processor"
) -> FolderInput:
    """Returns the batch input that applies the flags' prompt and options to each file of the folder."""
    kinds = [kind for kind, count in processor.limits.max_items.items() if count]
    options = _sampling(arguments)
    if processor.is_speech_model:
        refuse_unread(arguments, _TEXT_FLAGS, "a folder of recordings")
        del options["stop"], options["ignore_eos"]
        options |= {
            "prompt": arguments.prompt,
            "language": arguments.language,
            "to_language": "en" if arguments.task == "translate" else None,
            "response_format": arguments.format or ("verbose_json" if arguments.timestamps else "json"),
            "max_completion_tokens": arguments.max_tokens,
        }
    elif not (arguments.prompt or "").strip():
        raise RequestError("a folder needs a --prompt, which is asked about each file")
    else:
        _refuse_speech_flags(arguments)
        options["max_tokens"] = params.max_tokens
        if structure := params.structured_outputs:
            # A bad schema is refused once here, and not again for every file.
            processor.rules.check_structured_output(structure)
            options["structured_outputs"] = {"json": structure.json}
    return FolderInput(arguments.input, kinds, options, arguments.prompt, processor.is_speech_model)


def _transcribe(arguments: argparse.Namespace, params: SamplingParams, builder: EngineBuilder) -> str:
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


def _answer(arguments: argparse.Namespace, params: SamplingParams, builder: EngineBuilder) -> str:
    """Answers `--prompt` about the given media, and returns the text or the JSON to print."""
    media = {kind: getattr(arguments, kind) for kind in _MEDIA_FLAGS}
    prompt = arguments.prompt or ""
    processor = builder.processor
    chosen = {name: getattr(params, name) for name in (*_SAMPLING, "max_tokens", "structured_outputs")}
    # The model's default penalties apply, as they do for a folder.
    params = replace(processor.default_params, **chosen)
    if arguments.raw or not processor.tokenizer.chat_templates:
        draft = processor.draft_prompt({"prompt": prompt, "multi_modal_data": media}, params)
    else:
        parts = [
            *map(_image_part, arguments.image),
            *({"type": kind, kind: x} for kind in ("video", "audio") for x in media[kind]),
        ]
        messages = [{"role": "user", "content": [*parts, prompt]}]
        draft = processor.draft_chat(messages, params, {"add_generation_prompt": True})
    request = asyncio.run(processor.finish(draft))
    from hpu_mm.engine.offline import run_requests  # This module imports torch.

    (result,) = run_requests(builder.build(), [request], 1, progress=False)
    (output,) = result.outputs
    if output.finish_reason == "error":
        raise RequestError(str(output.stop_reason))
    is_cut = output.finish_reason == "length" or isinstance(output.stop_reason, str)
    text = output.text
    if params.structured_outputs and processor.thinking and not arguments.raw:
        text = processor.thinking.answer_in(text, request.token_ids)
    if params.structured_outputs and not (arguments.json or is_whole_json(text, is_cut)):
        raise RequestError(f"the JSON was cut off; {CUT_OFF}")
    if output.finish_reason == "length":
        logger.warning("The answer was cut short; raise --max-tokens, or else --max-model-len")
    if request.is_shrunk_to_fit:
        sizes = ", ".join(f"{item.width} x {item.height}" for item in result.media)
        logger.warning("The media was scaled down to fit --max-model-len, and the model saw %s", sizes)
    if arguments.json:
        fields = {name: getattr(output, name) for name in ("text", "token_ids", "finish_reason")}
        media_seen = list(map(asdict, result.media))
        return json.dumps(fields | {"prompt_tokens": len(result.prompt_token_ids), "media": media_seen})
    return text.strip()


def _image_part(given: str) -> dict[str, Any]:
    """Returns the chat content part for an `--image`. A local file is sent as a file, as it may be a PDF."""
    if isinstance(Origin.CALLER.typed(given), Path):
        return {"type": "file", "file": {"file_data": Path(given)}}
    return {"type": "image", "image": given}
