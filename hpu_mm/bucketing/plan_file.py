"""This module reads and writes bucket plans as JSON files, and finds the buckets that the user gave."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from hpu_mm import env
from hpu_mm.bucketing.buckets import AXES, ENCODER_PHASES, Bucket, BucketPlan, Phase, Shape
from hpu_mm.bucketing.given import GivenBuckets
from hpu_mm.bucketing.vllm_settings import FILE_VARIABLE, is_bucket_file, parse_bucket_file, parse_variables
from hpu_mm.errors import ConfigError
from hpu_mm.utils import files
from hpu_mm.utils.settings_files import Value
from hpu_mm.utils.stored_files import require_known_format

FORMAT = 1
_STORED = (Phase.PREFILL, Phase.DECODE, *ENCODER_PHASES, Phase.CROSS_PREFILL, Phase.CROSS_DECODE)


def write_plan(path: str, plan: BucketPlan, notes: Mapping[str, Any]) -> None:
    """Writes the plan as JSON with one bucket on each line, so that it is easy to edit by hand.

    The buckets for verifying, sampling, pooling and copying are left out, because the engine derives them.
    `notes` become extra keys for human readers, and are never read back.
    """
    phases = [phase for phase in _STORED if plan.shapes[phase]]
    entries = {"format": json.dumps(FORMAT)} | {key: json.dumps(note) for key, note in notes.items()}
    for phase in phases:
        entries[phase.value] = "[\n" + ",\n".join(f"    {list(s)}" for s in plan.shapes[phase]) + "\n  ]"
    if plan.hits:
        hits = {p.value: [[*s, plan.hits.get(Bucket(p, s), 0)] for s in plan.shapes[p]] for p in phases}
        entries["hits"] = json.dumps(hits)
    files.write_text(
        path, "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in entries.items()) + "\n}\n"
    )


def parse_plan(text: str, origin: str, is_pooling: bool = False) -> GivenBuckets:
    """Parses a JSON bucket plan, and raises `ConfigError` if it is invalid. `origin` names the file."""
    document = Value.parse(text, origin)
    content = document.entries("a plan")
    if "format" not in content:
        raise document.error(f'the plan has no format; add "format": {FORMAT}')
    require_known_format("the plan", content["format"].integer("format", 1), FORMAT, content["format"].error)
    names = [phase.value for phase in _STORED]
    for key in sorted(content.keys() - names):
        if close := difflib.get_close_matches(key, [name for name in names if name not in content], 1, 0.87):
            raise content[key].error(f"a plan has no phase {key}; did you mean {close[0]}?")
    shapes = {phase: _shapes(phase, content[phase.value]) for phase in _STORED if phase.value in content}
    for phase in (Phase.PREFILL,) if is_pooling else (Phase.PREFILL, Phase.DECODE):
        if not shapes.get(phase):
            raise document.error(f'the plan needs "{phase.value}": a list of {_form(phase)}')
    hits = _hits(content["hits"]) if "hits" in content else {}
    return GivenBuckets(origin, {phase: listed for phase, listed in shapes.items() if listed}, hits)


def _form(phase: Phase) -> str:
    """Returns how a bucket of this phase is written, such as "[batch, blocks]", for error messages."""
    return f"[{', '.join(AXES[phase])}]"


def _shapes(phase: Phase, listed: Value) -> list[Shape]:
    entries = listed.items(phase.value)
    return [_shape(phase, entry, entry.items("") if entry.is_list else [entry]) for entry in entries]


def _shape(phase: Phase, entry: Value, sizes: list[Value]) -> Shape:
    if len(sizes) != len(AXES[phase]):
        raise entry.error(f"a {phase.value} bucket must be {_form(phase)}, with commas between")
    return tuple(
        size.integer(f"{axis} of a {phase.value} bucket", 0 if axis == "context_blocks" else 1)
        for axis, size in zip(AXES[phase], sizes, strict=True)
    )


def _hits(listed: Value) -> dict[Bucket, float]:
    """Parses a plan's "hits", in which each entry is a bucket's sizes followed by its expected uses."""
    hits = {}
    by_phase = listed.entries("hits")
    for phase in (phase for phase in _STORED if phase.value in by_phase):
        for entry in by_phase[phase.value].items("hits"):
            sizes = entry.items("an entry of hits")
            bucket = Bucket(phase, _shape(phase, entry, sizes[:-1]))
            hits[bucket] = sizes[-1].number("a count of hits")
    return hits


def given_buckets(bucket_plan: str | None, is_pooling: bool = False) -> GivenBuckets | None:
    """Returns the buckets from the `bucket_plan` file or from vLLM's variables, or None if neither is set.

    Raises `ConfigError` if more than one source sets the buckets.
    """
    variables = env.bucket_variables()
    file = variables.pop(FILE_VARIABLE, None)
    from_variables = parse_variables(variables)
    sources = {"bucket_plan": bucket_plan, FILE_VARIABLE: file, next(iter(variables), ""): from_variables}
    if len(named := [name for name, source in sources.items() if source]) > 1:
        raise ConfigError(f"both {named[0]} and {named[1]} set the buckets; leave out one of the two")
    if not (path := bucket_plan or file):
        return from_variables
    what = "bucket plan" if bucket_plan else FILE_VARIABLE
    text = files.read_text(path, what)
    is_json = text.lstrip().startswith("{") or (bucket_plan and not is_bucket_file(text))
    origin = f"{what} {path}"
    return parse_plan(text, origin, is_pooling) if is_json else parse_bucket_file(text, origin)
