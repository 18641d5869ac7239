"""Builds the chat that asks one question about some files, as the commands send it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpu_mm.errors import USE_TRUNCATION
from hpu_mm.multimodal.documents import FEWER_PAGES
from hpu_mm.utils.nesting import referenced

_FIELDS_HEADING = "Answer in JSON, with these fields:"
_MAX_DEPTH = 64  # The fields of a deeper schema are not described.


def media_part(file: Any, kind: str, pages: Any = None) -> dict[str, Any]:
    """Returns the chat part for a local file. Pictures, documents and text files all go as `file` parts."""
    if kind in ("video", "audio"):
        return {"type": kind, kind: file}
    return {"type": "file", "file": {"file_data": file} | ({} if pages is None else {"pages": str(pages)})}


def chat_about(
    parts: Sequence[Any], prompt: str, system: str | None = None, schema: Any = None
) -> list[dict[str, Any]]:
    """Returns the messages that ask `prompt` about `parts`, with the descriptions in the answer's schema."""
    question = {"role": "user", "content": [*parts, with_descriptions(prompt, schema)]}
    return [{"role": "system", "content": system}, question] if system else [question]


def cause_of(error: Exception, fewer_pages: str) -> str:
    """Returns why a chat from `chat_about` was refused, for a user who never saw its messages or parts.

    `fewer_pages` tells that user how to ask about fewer pages. Truncation is not advised, because it
    would answer from only a part of the files.
    """
    cause = re.sub(r"\Amessage \d+: ", "", str(error))
    return cause.replace(FEWER_PAGES, fewer_pages).replace(f", {USE_TRUNCATION}", "")


def with_descriptions(prompt: str, schema: Any) -> str:
    """Appends a JSON schema's fields and their descriptions to a prompt, if the schema has any descriptions.

    A grammar only masks tokens, so the model learns what a field means from the prompt alone.
    """
    fields: dict[str, list[str]] = {}
    for path, description in _described(schema, schema, "", set(), 0):
        texts = fields.setdefault(path, [])
        if description and description not in texts:
            texts.append(description)
    if not any(fields.values()):
        return prompt
    about_whole = fields.pop("", [])
    listed = [f"- {path}: {' '.join(texts)}" if texts else f"- {path}" for path, texts in fields.items()]
    notes = "\n".join([*about_whole, *([_FIELDS_HEADING, *listed] if listed else [])])
    return f"{prompt}\n\n{notes}" if prompt else notes


def _described(node: Any, root: Any, path: str, followed: set[str], depth: int) -> Iterator[tuple[str, str]]:
    """Yields the path and the description of a schema and of all that is under it, as in "items[].price".

    Each `$ref` is followed only once, so a recursive schema ends, and the text grows as the schema does.
    """
    if not isinstance(node, Mapping) or depth > _MAX_DEPTH:
        return
    description = node.get("description")
    description = " ".join(description.split()) if isinstance(description, str) else ""
    if description or not path.endswith("]"):  # An array's items are listed only if they are described.
        yield path, description
    children = [(path, child) for key in ("allOf", "anyOf", "oneOf") for child in _listed(node.get(key))]
    if isinstance(reference := node.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        children.append((path, referenced(reference, root)))
    children += ((f"{path}[{index}]", child) for index, child in enumerate(_listed(node.get("prefixItems"))))
    children.append((f"{path}[]", node.get("items")))
    properties = node.get("properties")
    named = [*properties.items()] if isinstance(properties, Mapping) else []
    if isinstance(others := node.get("additionalProperties"), Mapping):
        named.append(("*", others))
    children += ((f"{path}.{name}" if path else str(name), child) for name, child in named)
    for child_path, child in children:
        yield from _described(child, root, child_path, followed, depth + 1)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) else ()
