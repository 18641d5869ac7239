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
from hpu_mm.engine.subtitles import subtitles
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.multimodal.sources import Origin
from hpu_mm.sampling_params import SamplingParams, StructuredOutputsParams
from hpu_mm.utils import files
from hpu_mm.utils.background_loop import BackgroundLoop
from hpu_mm.utils.settings_files import parse_json
from hpu_mm.utils.stored_files import Kind

if TYPE_CHECKING:
    from hpu_mm.engine.frontend import Frontend

logger = logging.getLogger(__name__)

_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_SAMPLING = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "stop": None, "ignore_eos": False}  # with defaults
# Each job refuses the groups of flags that it would not read.
_MEDIA_FLAGS = ("image", "video", "audio")
_SPEECH_FLAGS = ("language", "task", "timestamps", "format")
_TEXT_FLAGS = ("json_schema", "raw", "stop", "ignore_eos")
_BATCH_FLAGS = ("strict", "lora_modules")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="the user's message, after the media; for audio, the text before it")
    add(
        "--image",
        "--file",
        action="append",
        default=[],
        metavar="FILE",
        help="an image, a PDF or a URL; repeat it for more",
    )
    add("--video", action="append", default=[], metavar="FILE", help="a file or a URL")
    add("--audio", metavar="FILE", help="a recording to transcribe")
    add("--language", metavar="CODE", help="of the recording (default: detect it)")
    add("--task", choices=("transcribe", "translate"), help="translate gives English")
    add("--timestamps", action="store_true", help="print each segment with its times")
    add("--format", choices=("text", "srt", "vtt"), help="of a transcript (default: by --output's suffix)")
    add("--json-schema", metavar="FILE", help="a JSON schema, or its file, that answers follow")
    add("--input", metavar="IN", help="a file in OpenAI's batch format; or a folder or a glob of media")
    add("--output", metavar="OUT", help="for the answers; the same command runs the rows that have none")
    add("--strict", action="store_true", help="exit with 1 if any line of a batch has no answer")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add_lora_modules(parser, "adapters that a batch file's lines may name as their model")
    add("--max-tokens", type=int, metavar="N", help="longest answer (default: as long as the context allows)")
    add("--temperature", type=float, metavar="X", help="0 is greedy (default: 0)")
    add("--top-p", type=float, metavar="X", help="probability to sample from (default: 1)")
    add("--top-k", type=int, metavar="N", help="tokens to sample from (default: all)")
    add("--stop", action="append", metavar="TEXT", help="end the answer before this; repeat it for more")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")


def run(arguments: argparse.Namespace) -> int:
    media = [*arguments.image, *arguments.video, arguments.audio]
    if arguments.input or (arguments.output and not (arguments.prompt or any(media))):
        return _run_several(arguments)
    refuse_unread(arguments, _BATCH_FLAGS, "a single answer")
    params = _params(arguments)
    protect_files(arguments, [engine_config(arguments)], [(arguments.output, Kind.TEXT)], media)
    if arguments.audio:
        refuse_unread(arguments, ("image", "video", *_TEXT_FLAGS), "--audio, which is transcribed alone")
        result = _transcribe(arguments, params)
    elif arguments.prompt is None:
        raise RequestError("one of these is required: --prompt, --audio, --input")
    else:
        _refuse_speech_flags(arguments)
        result = _answer(arguments, params)
    if arguments.output:
        files.write_text(arguments.output, result + "\n")
    else:
        print(result, flush=True)
    return 0


def _run_several(arguments: argparse.Namespace) -> int:
    if not (arguments.input and arguments.output):
        raise RequestError("--input and --output go together; give both")
    if names_several(arguments.input):
        refuse_unread(arguments, (*_MEDIA_FLAGS, "raw", "lora_modules"), "a folder")
        return run_batch(arguments, partial(_folder_input, arguments, _params(arguments)))
    if arguments.prompt and not Path(arguments.input).expanduser().exists():
        raise RequestError(f"--input {arguments.input} does not exist; check its name")
    unread = ("prompt", "max_tokens", *_SAMPLING, *_MEDIA_FLAGS, *_SPEECH_FLAGS, *_TEXT_FLAGS)
    refuse_unread(arguments, unread, "a batch file, whose lines hold their own prompts, media and options")
    return run_batch(arguments)


def _refuse_speech_flags(arguments: argparse.Namespace) -> None:
    """--format text asks for nothing, as an answer is text anyway."""
    names = [name for name in _SPEECH_FLAGS if name != "format" or arguments.format != "text"]
    refuse_unread(arguments, names, "a prompt, as it is for transcripts")


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in _SAMPLING}
    overrides = getattr(arguments, "override_generation_config", None) or {}
    chosen = [*overrides.items(), *given.items()]
    return _SAMPLING | {name: value for name, value in chosen if name in _SAMPLING and value is not None}


def _params(arguments: argparse.Namespace) -> SamplingParams:
    structure = _structure(arguments.json_schema)
    return SamplingParams(
        max_tokens=arguments.max_tokens, structured_outputs=structure, **_sampling(arguments)
    )


def _structure(given: str | None) -> StructuredOutputsParams | None:
    if given is None:
        return None
    if given.lstrip().startswith("{"):
        schema = parse_json(given, "--json-schema")
    else:
        schema = parse_json(files.read_text(given, "--json-schema"), f"--json-schema {given}")
    for wrapper in ("json_schema", "schema"):  # OpenAI's
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict) or not schema.keys() & _SCHEMA_KEYWORDS:
        raise ConfigError(
            '--json-schema is no schema, so it constrains nothing; write one such as {"type": "object", '
            '"properties": {"total": {"type": "number"}}}'
        )
    return StructuredOutputsParams(json=schema)


def _folder_input(arguments: argparse.Namespace, params: SamplingParams, frontend: "Frontend") -> FolderInput:
    kinds = [kind for kind, count in frontend.limits.max_items.items() if count]
    options = _sampling(arguments)
    if "audio" in kinds:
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
            frontend.requests.rules.check_structured_output(structure)  # to refuse it once, and early
            options["structured_outputs"] = {"json": structure.json}
    return FolderInput(arguments.input, kinds, options, arguments.prompt)


def _transcribe(arguments: argparse.Namespace, params: SamplingParams) -> str:
    form = arguments.format or Path(arguments.output or "").suffix.lower()[1:]
    has_cues = form in ("srt", "vtt")
    builder = EngineBuilder(engine_config(arguments))
    from hpu_mm.engine.offline import run_transcription  # they import torch
    from hpu_mm.engine.transcription import Transcription

    options = (
        arguments.language,
        arguments.task or "transcribe",
        arguments.timestamps or has_cues,
        arguments.prompt or "",
    )
    job = Transcription(builder.frontend.preparer, params, *options)
    with BackgroundLoop() as background:
        background.start(job.open(Origin.CALLER.typed(arguments.audio))).result()
        transcript = run_transcription(builder.build(), job, background)
    if arguments.json:
        return json.dumps(asdict(transcript))
    if has_cues:
        return subtitles(transcript, vtt=form == "vtt")
    if arguments.timestamps:
        return "\n".join(f"[{s.start:.2f} - {s.end:.2f}] {s.text.strip()}" for s in transcript.segments)
    return transcript.text


def _answer(arguments: argparse.Namespace, params: SamplingParams) -> str:
    media = {"image": arguments.image, "video": arguments.video}
    if not (arguments.prompt.strip() or any(media.values())):
        raise RequestError("the prompt is empty; give --prompt some text")
    builder = EngineBuilder(engine_config(arguments))  # the request is checked before any weight is loaded
    frontend = builder.frontend
    chosen = {name: getattr(params, name) for name in (*_SAMPLING, "max_tokens", "structured_outputs")}
    params = replace(frontend.default_params, **chosen)  # the model's penalties apply, as in a folder's run
    if arguments.raw or not frontend.tokenizer.chat_templates:
        draft = frontend.requests.draft_prompt(
            {"prompt": arguments.prompt, "multi_modal_data": media}, params
        )
    else:
        parts = [
            *map(_image_part, arguments.image),
            *({"type": "video", "video": x} for x in arguments.video),
        ]
        messages = [{"role": "user", "content": [*parts, arguments.prompt]}]
        draft = frontend.requests.draft_chat(messages, params, {"add_generation_prompt": True})
    windows = asyncio.run(frontend.preparer.finish(draft))
    from hpu_mm.engine.offline import run_prompts  # it imports torch

    (result,) = run_prompts(builder.build(), [windows], 1, progress=False)
    (output,) = result.outputs
    if output.finish_reason == "error":
        raise RequestError(str(output.stop_reason))
    is_cut = output.finish_reason == "length" or isinstance(output.stop_reason, str)
    if params.structured_outputs and not (arguments.json or is_whole_json(output.text, is_cut)):
        raise RequestError(f"the JSON was cut off; {CUT_OFF}")
    if output.finish_reason == "length":
        logger.warning("The answer was cut short; raise --max-tokens, or --max-model-len if that is not set")
    if windows[0].is_shrunk_to_fit:
        sizes = ", ".join(f"{own.width} x {own.height}" for own in result.media)
        logger.warning("The media was scaled down to fit --max-model-len, and the model saw %s", sizes)
    if arguments.json:
        fields = {name: getattr(output, name) for name in ("text", "token_ids", "finish_reason")}
        media_seen = list(map(asdict, result.media))
        return json.dumps(fields | {"prompt_tokens": len(result.prompt_token_ids), "media": media_seen})
    return output.text.strip()


def _image_part(given: str) -> dict[str, Any]:
    """A local file may be a document."""
    if isinstance(Origin.CALLER.typed(given), Path):
        return {"type": "file", "file": {"file_data": Path(given)}}
    return {"type": "image", "image": given}
