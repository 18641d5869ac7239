"""Defines what a folder run asks about each of its files or pages, and what a row keeps of the reply."""

import hashlib
import json
from abc import ABC, abstractmethod
from typing import Any

from hpu_mm.errors import RequestError
from hpu_mm.inputs.answer_options import is_whole_json
from hpu_mm.inputs.questions import chat_about, with_descriptions

Json = dict[str, Any]

# These default token limits are part of the ids of the first releases' rows, which have no `made_by`.
_FORMER_TOKENS = 256
_FORMER_JSON_TOKENS = 1024
CUT_OFF = "raise --max-tokens or --max-model-len, leave out --stop, or bound the schema"


class Question(ABC):
    """A question turns one file's chat part into a request. A row's id hashes that request."""

    options: Json  # Each row records these as its `source.options`.
    schema: Any = None  # the JSON schema that the answers follow, if there is one

    @abstractmethod
    def request(self, part: Json) -> Json:
        """Returns the "body" of a batch line about `part`, and its "url" unless it is a chat."""

    @abstractmethod
    def fields(self, reply: Json) -> Json:
        """Returns the fields that a row gains from its reply, or raises if the reply is no answer."""

    def former_request(self, part: Json) -> Json | None:
        """Returns the request that the first releases made in place of this one, if that differs."""
        return None


class ChatQuestion(Question):
    """A chat question asks a prompt about each file, and its row's `answer` is text or a schema's JSON."""

    def __init__(self, prompt: str, system: str | None, fields: Json) -> None:
        """`fields` are those of each chat's body, besides its messages."""
        self._fields = fields
        self._system = system
        self.schema = fields.get("structured_outputs", {}).get("json")
        self._prompt = with_descriptions(prompt, self.schema)
        self.options = _given({"prompt": prompt, "system": system or None} | fields)
        if self.schema is not None:  # A schema may be far longer than the answer.
            digest = hashlib.sha256(json.dumps(fields["structured_outputs"]).encode())
            self.options["structured_outputs"] = digest.hexdigest()
        if self._prompt != prompt:
            self.options["shows_descriptions"] = True

    def request(self, part: Json) -> Json:
        return {"body": self._fields | {"messages": chat_about([part], self._prompt, self._system)}}

    def former_request(self, part: Json) -> Json | None:
        if part["type"] == "audio" or self._fields["max_tokens"] is not None:
            return None
        limit = _FORMER_TOKENS if self.schema is None else _FORMER_JSON_TOKENS
        return {"body": self.request(part)["body"] | {"max_tokens": limit}}

    def fields(self, reply: Json) -> Json:
        """Returns a row's `answer`, parsed if a schema was given. Raises if JSON or reasoning was cut off."""
        (choice,) = reply["choices"]
        text = choice["message"]["content"]
        is_cut = choice["finish_reason"] == "length"
        if self.schema is None:
            if is_cut and not text and choice["message"].get("reasoning"):
                raise RequestError(
                    "the answer was cut off while the model was still thinking; raise --max-tokens"
                )
            return {"answer": text.strip()}
        if not is_whole_json(text, is_cut or isinstance(choice["stop_reason"], str)):
            raise RequestError(f"the answer's JSON was cut off; {CUT_OFF}")
        return {"answer": json.loads(text)}


class TranscriptQuestion(Question):
    """A transcript question has a speech model transcribe each recording."""

    def __init__(self, fields: Json) -> None:
        """`fields` are those of each transcription's body, besides its file."""
        self._fields = fields
        self.options = {"prompt": None} | _given(fields)

    def request(self, part: Json) -> Json:
        return {"url": "/v1/audio/transcriptions", "body": self._fields | {"file_url": part[part["type"]]}}

    def fields(self, reply: Json) -> Json:
        return {"answer": reply["text"]}


def _given(options: Json) -> Json:
    return {name: value for name, value in options.items() if value is not None}
