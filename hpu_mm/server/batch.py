"""OpenAI's batch files. Rows are written in input order, and a run goes on where an earlier one stopped."""

import asyncio
import codecs
import fcntl
import hashlib
import json
import logging
import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tqdm import tqdm

from hpu_mm import files
from hpu_mm.checks import brief
from hpu_mm.errors import ConfigError, EngineError, RequestError
from hpu_mm.server.bodies import ChatBody, CompletionBody, Json
from hpu_mm.server.errors import ApiError
from hpu_mm.server.service import Service

logger = logging.getLogger(__name__)

FORMAT = 1
_ROW_START = b'{"id": "batch_req_'
_BODIES: dict[str, type[ChatBody | CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}


class Line(NamedTuple):
    id: str  # follows from its content, so that it survives edits to other lines
    number: int
    content: bytes


class Batch:
    def __init__(self, source: str, target: str, cleanup: ExitStack) -> None:
        self._source, self._target = Path(source).expanduser(), Path(target).expanduser()
        files.require_distinct([source, target])
        try:
            ids = [line.id for line in self._lines()]
            if not ids:
                raise ConfigError(f"{source} has no requests; put one JSON object on each line")
            self._target.parent.mkdir(parents=True, exist_ok=True)
            self._output: BinaryIO = cleanup.enter_context(self._target.open("a+b"))
            fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {target}; wait for it") from None
        except OSError as error:
            raise ConfigError(f"{error.filename} cannot be opened: {error.strerror}") from error
        self._done = self._finished_rows()
        self.total, self.left, self.failed = len(ids), sum(key not in self._done for key in ids), 0
        if others := len(self._done.difference(ids)):
            logger.warning("%s keeps %d rows whose lines are no longer in the input", target, others)

    async def run(self, service: Service, window: int) -> None:
        running: deque[asyncio.Task[Json]] = deque()
        seen: set[str] = set()
        with tqdm(
            total=self.total, initial=self.total - self.left, desc="Answering", unit="request"
        ) as progress:
            for line in self._lines():
                entry = _entry(line, seen)
                if line.id not in self._done:
                    running.append(asyncio.create_task(_answer(service, line, entry)))
                if len(running) == window:
                    self._write(await running.popleft(), progress)
            while running:
                self._write(await running.popleft(), progress)
        os.fsync(self._output.fileno())

    def _write(self, row: Json, progress: tqdm) -> None:
        try:
            self._output.write(json.dumps(row).encode() + b"\n")
            self._output.flush()
        except OSError as error:
            raise ConfigError(
                f"{self._target} cannot be written: {error.strerror}; mend that and run again"
            ) from error
        self.failed += row["error"] is not None
        progress.update()

    def _lines(self) -> Iterator[Line]:
        repeats: Counter[bytes] = Counter()
        with self._source.open("rb") as file:
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            chunks = [files.read_text(self._source, "--input").encode()] if wide else file
            for number, raw in enumerate((raw for chunk in chunks for raw in chunk.splitlines()), 1):
                if content := raw.removeprefix(codecs.BOM_UTF8).strip(b" \t\x1a"):
                    repeats[digest := hashlib.sha256(content).digest()[:12]] += 1
                    yield Line(f"batch_req_{digest.hex()}_{repeats[digest]}", number, content)

    def _finished_rows(self) -> set[str]:
        """Cuts off a last row that a kill left incomplete."""
        done, end = set(), 0
        self._output.seek(0)
        for number, raw in enumerate(self._output, 1):
            content = raw.removeprefix(codecs.BOM_UTF8).strip()
            try:
                row = json.loads(content) if content else None
                if row is not None and row["format"] > FORMAT:
                    raise ConfigError(f"{self._target} has format {row['format']}; upgrade hpu-mm")
                done.update([] if row is None else [row["id"]])
            except ConfigError:
                raise
            except (ValueError, TypeError, KeyError):
                if raw.endswith(b"\n") or not content.startswith(_ROW_START[: len(content)]):
                    raise ConfigError(
                        f"{self._target}, line {number}: it is not a row of ours; give --output a new file"
                    ) from None
                self._output.truncate(end)
                break
            end += len(raw)
            if not raw.endswith(b"\n"):
                self._output.write(b"\n")
        return done


def _entry(line: Line, seen: set[str]) -> Json:
    """With the cause under "fault", if it cannot run."""
    try:
        entry = json.loads(line.content.decode())
    except (ValueError, RecursionError) as error:
        return {"fault": f"it is not JSON in UTF-8 ({error}); correct it"}
    if not isinstance(entry, dict) or not isinstance(custom_id := entry.get("custom_id"), str | int):
        return {"fault": 'it must be an object with "custom_id", "url" and "body"'}
    fault, url = None, entry.setdefault("url", "/v1/chat/completions")
    if str(custom_id) in seen:
        fault = f"the custom_id {brief(custom_id)} is on an earlier line too; give each its own"
    elif (
        not isinstance(url, str) or url not in _BODIES or entry.get("method", "POST") not in ("POST", "post")
    ):
        fault = f"it must be a POST to {' or '.join(_BODIES)}"
    seen.add(str(custom_id))
    return entry | {"fault": fault}


async def _answer(service: Service, line: Line, entry: Json) -> Json:
    error = None
    try:
        if entry["fault"]:
            raise RequestError(entry["fault"])
        body = _BODIES[entry["url"]].model_validate(entry.get("body"))
        if body.stream:
            raise RequestError("stream is not supported in a batch; leave it out")
        with ExitStack() as cleanup:
            reply = (
                service.chat(body, cleanup) if isinstance(body, ChatBody) else service.complete(body, cleanup)
            )
            status, content = 200, await reply
    except Exception as cause:
        if service.engine.failure:  # no row, so that the next run tries again
            raise EngineError(str(service.engine.failure)) from None
        failure = ApiError.of(cause)
        status, content = failure.status, failure.body
        error = {"code": failure.body["error"]["type"], "message": f"line {line.number}: {failure}"}
    response = {"status_code": status, "request_id": line.id, "body": content}
    return {
        "id": line.id,
        "format": FORMAT,
        "custom_id": entry.get("custom_id"),
        "response": response,
        "error": error,
    }
