"""Lists the public interface that users' programs can depend on, as lines, using only that interface.

`python -m tests.support.surface FILE` records it, at a release.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import hpu_mm
import hpu_mm.qa
from hpu_mm.cli import main
from tests.support import chats, checkpoints
from tests.support.inputs.recordings import audio_file
from tests.support.serving import as_json, serving

SMALL = ["--max-model-len=256", "--max-num-seqs=1", "--max-num-batched-tokens=64", "--device=cpu"]


def python_lines():
    for package in (hpu_mm, hpu_mm.qa):
        for name in package.__all__:
            member = getattr(package, name)
            yield f"{package.__name__}.{name}"
            if inspect.isfunction(member):
                yield from _parameters(name, member)
            # A subclass of dict is one of the prompt types.
            elif not inspect.isclass(member) or issubclass(member, dict):
                continue
            elif issubclass(member, Exception):
                yield from (f"{name} is a {base.__name__}" for base in member.__mro__[1:])
            else:
                yield from _class_lines(name, member)


def _class_lines(name, kind):
    yield from _parameters(name, kind)
    if dataclasses.is_dataclass(kind):
        yield f"{name} is a dataclass"
    for attribute, value in inspect.getmembers(kind):
        if not attribute.startswith("_") or attribute in ("__enter__", "__aenter__"):
            yield f"{name}.{attribute}"
            if inspect.isfunction(value):
                yield from _parameters(f"{name}.{attribute}", value)


def _parameters(name, function):
    """Yields lines for a function's parameters. A new last parameter with a default removes none of them."""
    required = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name} takes **"
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at {place}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{name} takes {parameter.name}={parameter.default!r}"
    yield f"{name} needs only ({', '.join(required)})"


def _printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main(list(map(str, arguments)))
    return printed.getvalue()


def flag_lines():
    for command in ("generate", "serve", "plan", "profile", "warmup", "qa", "bench", "doctor"):
        for listed in re.findall(r"^  (-.*?)(?:  |$)", _printed(command, "--help=all"), re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"--[\w-]+", listed))


def _keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)


def json_lines(mllama, whisper, scratch):
    row = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}}
    (scratch / "in.jsonl").write_text(json.dumps(row))
    (scratch / "card.yaml").write_text(f"model: {mllama}\nchecks: [leaks]\nworkload: {{prompts: 1}}")
    (scratch / "a.wav").write_bytes(audio_file(chats.sound(0, 1)[None], 16000))
    (scratch / "trace.csv").write_text("arrival_s,text_tokens,image_tokens,output_tokens\n0,9,1,4\n")
    batch = ["--input", scratch / "in.jsonl", "--output", scratch / "out.jsonl"]
    commands = {
        "generate": ["generate", mllama, "--prompt=a", "--max-tokens=1"],
        "generate --audio": ["generate", whisper, "--audio", scratch / "a.wav", "--max-tokens=4"],
        "generate --input": ["generate", mllama, *batch],
        "plan": ["plan", mllama, "--trace", scratch / "trace.csv"],
        "profile": ["profile", mllama],
        "warmup": ["warmup", mllama],
        "qa": ["qa", scratch / "card.yaml"],
        "bench": ["bench", mllama, "--requests=1", "--output-tokens=2", "--baseline=transformers"],
        "doctor": ["doctor"],
    }
    for name, arguments in commands.items():
        keys = _keys(f"{name} --json ", json.loads(_printed(*arguments, *SMALL, "--json")))
        # The keys under "versions" and "facts" are left out, because they depend on what is installed.
        yield from (key for key in keys if not re.search(r"\.(versions|facts)\.", key))
    yield from _keys("batch row ", json.loads((scratch / "out.jsonl").read_text()))
    with hpu_mm.LLM(mllama, device="cpu") as llm:
        yield from _keys("LLM.stats ", llm.stats())


def server_lines(mllama):
    messages = as_json([chats.user(chats.picture(0), "what?")])
    usual = {"max_tokens": 2, "ignore_eos": True}
    bodies = {
        "/v1/chat/completions": usual | {"messages": messages, "logprobs": True, "top_logprobs": 1},
        "/v1/completions": usual | {"prompt": "a", "logprobs": 0},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
    }
    with serving(mllama, *SMALL) as server:
        described = server.http.get("/openapi.json").json()
        for path, methods in described["paths"].items():
            yield from (f"{method.upper()} {path}" for method in methods)
        for name in ("ChatBody", "CompletionBody", "TokenizeBody", "DetokenizeBody"):
            yield from (f"{name}.{key}" for key in described["components"]["schemas"][name]["properties"])
        for path, body in bodies.items():
            keys = _keys(f"{path} ", server.http.post(path, json=body).json())
            yield from (
                key
                for key in keys
                if not key.startswith("/v1/completions .choices[].logprobs.top_logprobs[]")
            )
        for path in ("/v1/models", "/version", "/none"):
            yield from _keys(f"{path} ", server.http.get(path).json())
        for family in text_string_to_metric_families(server.http.get("/metrics").text):
            yield f"{family.type} {family.name}"
            yield from (f"{family.name} by {label}" for sample in family.samples for label in sample.labels)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = [checkpoints.build(name, folder / name) for name in ("mllama-tiny", "whisper-tiny")]
        parts = {
            "python": python_lines(),
            "flags": flag_lines(),
            "json": json_lines(*models, folder),
            "server": server_lines(models[0]),
        }
        Path(sys.argv[1]).write_text(
            json.dumps({k: sorted(set(v)) for k, v in parts.items()}, indent=0) + "\n"
        )
