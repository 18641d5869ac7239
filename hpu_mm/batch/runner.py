"""Runs OpenAI's batch files. A second run answers the lines that have no answer yet."""

import asyncio
import logging
import sys
from collections import Counter, deque
from contextlib import ExitStack
from itertools import chain
from typing import Any

from hpu_mm.batch.files import FORMAT, BatchInput, BatchOutput, Line, StoredRow
from hpu_mm.batch.folders import FolderInput
from hpu_mm.batch.provenance import Maker, difference, difference_by_name
from hpu_mm.engine.frontend import Frontend
from hpu_mm.errors import ConfigError, EngineError, RequestError
from hpu_mm.server import speech
from hpu_mm.server.admission import Admission, Ticket
from hpu_mm.server.bodies import ChatBody, CompletionBody, Json
from hpu_mm.server.errors import ApiError
from hpu_mm.server.exchange import EXCHANGE, Exchange
from hpu_mm.server.parsing import JsonText
from hpu_mm.server.replies import Reply, json_fragments, slices
from hpu_mm.server.served_models import ServedModels
from hpu_mm.server.service import Call, Service
from hpu_mm.server.settings import ServerSettings
from hpu_mm.utils.logs import Progress
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)

_BODIES: dict[str, Any] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    **dict.fromkeys(speech.TASKS, speech.AudioRow),
}
_LISTED_CAUSES = 10
_RETRY_SECONDS = 1.0


class Batch:
    def __init__(
        self,
        source: BatchInput | FolderInput,
        target: str,
        frontend: Frontend,
        models: ServedModels,
        cleanup: ExitStack,
    ) -> None:
        """Refuses an output in which another model, adapter or setting has answered any of the lines."""
        self._input = source
        self._models = models
        self._maker = Maker(frontend)
        self._max_model_len = frontend.limits.max_model_len
        self.output = BatchOutput(target, cleanup)
        self._ids: list[str] = []  # of each line's row
        self._done: set[str] = set()  # by the line's own id
        self._names: set[str] = set()
        self._moved: dict[str, Json] = {}  # by a stored row's id, the source that it has now
        self._unchecked = 0
        if isinstance(source, FolderInput):
            source.match(self.output.rows)
        for line in source:
            self._plan(line, _entry(line, self._names))
        if self._unchecked:
            logger.warning(
                "%d rows are from an earlier release, which recorded no adapter or settings; "
                "if those have changed, give --output a new file",
                self._unchecked,
            )
        current = set(self._ids)
        for key, row in self.output.rows.items():
            if (
                row.is_answered
                and key not in current
                and source.fate_of(row, self._names, current) == "replaced"
            ):
                self._require_ours(row, {})
        self.total = len(self._ids)
        self.left = self.total - len(self._done)
        self._causes: Counter[str] = Counter()

    @property
    def failed(self) -> int:
        return self._causes.total()

    async def run(self, service: Service, max_num_seqs: int) -> None:
        self._service = service
        self._admission = Admission(ServerSettings(max_queue=sys.maxsize), max_num_seqs)
        running: deque[asyncio.Task[Json]] = deque()
        seen: set[str] = set()
        with Progress("Answering", self.total, "request", self.total - self.left) as progress:
            try:
                for line in self._input:
                    entry = _entry(line, seen)
                    if line.id not in self._done:
                        running.append(asyncio.create_task(self._row(line, entry)))
                    if len(running) == 4 * max_num_seqs:
                        self._write(await running.popleft(), progress)
                while running:
                    self._write(await running.popleft(), progress)
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    def finish(self) -> None:
        answered = {key for key, row in self.output.rows.items() if row.is_answered}
        self.output.tidy(self._ids, lambda row: self._input.fate_of(row, self._names, answered), self._moved)
        rows = filter(None, map(self.output.rows.get, self._ids))
        if cut := [row.name for row in rows if row.is_answered and row.is_cut]:
            limit = "--max-tokens" if isinstance(self._input, FolderInput) else "their max_tokens"
            logger.warning(
                "%d answers were cut short, such as that of %s; raise %s, or --max-model-len",
                len(cut),
                cut[0],
                limit,
            )
        if unlisted := self.failed - min(len(self._causes), _LISTED_CAUSES):
            logger.warning("%d more lines failed; each row has its cause under error", unlisted)

    def _plan(self, line: Line, entry: Json) -> None:
        """Notes the id of the line's row, and whether that row is stored and still right."""
        key = line.id
        row = self.output.rows.get(key)
        former = self.output.rows.get(line.former_id or "")
        if row is None and former and former.is_answered and former.made_by is None:
            key, row = str(line.former_id), former
        if row and row.is_answered:
            self._require_ours(row, entry)
            source = self._input.source_of(line, entry)
            if self._is_current(row, source):
                self._done.add(line.id)
                self._unchecked += row.made_by is None
                if row.made_by and row.source.get("path") != source.get("path"):
                    self._moved[key] = source
            else:
                self.output.forget(key)
        self._ids.append(key if line.id in self._done else line.id)

    def _is_current(self, row: StoredRow, source: Json) -> bool:
        if row.made_by is None:  # the first releases took a number that was cut off for an answer
            return not (row.is_cut and row.is_number)
        if row.made_by.get("max_model_len", self._max_model_len) < self._max_model_len:
            return False
        return row.source.get("files") == source.get("files")

    def _require_ours(self, row: StoredRow, entry: Json) -> None:
        ours = self._made_by(entry)
        if row.made_by:
            other = difference(row.made_by, ours)
        else:  # a transcript names no model
            other = (
                difference_by_name(row.model, self._models.name_of(_model_of(entry))) if row.model else None
            )
        if other:
            raise ConfigError(
                f"{self.output.name} has an answer for {brief(row.name)} that was made with {other}; "
                "give --output a new file, or run as before"
            )

    def _made_by(self, entry: Json) -> Json:
        name = self._models.name_of(_model_of(entry))
        return self._maker.made_by(name, self._models.adapter(name))

    def _write(self, row: Json, progress: Progress) -> None:
        self.output.append(row, slices(chain(json_fragments(row), "\n")))
        if row["error"]:
            cause = row["response"]["body"]["error"]["message"]
            self._causes[cause] += 1
            if self._causes[cause] == 1 and len(self._causes) <= _LISTED_CAUSES:
                progress.clear()
                logger.warning("%s", row["error"]["message"])
        progress.advance()

    async def _row(self, line: Line, entry: Json) -> Json:
        error = None
        digest: Json = {}
        EXCHANGE.set(exchange := Exchange())  # each row is a task, with a context of its own
        source = await asyncio.to_thread(self._input.source_of, line, entry)
        try:
            status = 200
            reply = await self._reply(line, entry)
            content = {"text": reply} if isinstance(reply, str) else reply
            digest = self._input.digest(content)
        except Exception as cause:
            if self._service.engine.failure:  # the fault is not the line's
                raise EngineError(str(self._service.engine.failure)) from None
            failure = ApiError.of(cause)
            status = failure.status
            content = failure.body
            error = {
                "code": failure.body["error"]["type"],
                "message": f"{self._input.place_of(line)}: {failure}",
            }
        made_by = self._made_by(entry)
        if exchange.is_shrunk_to_fit or _fills(content, self._max_model_len):
            made_by = made_by | {"max_model_len": self._max_model_len}  # a longer context would answer better
        return {
            "id": line.id,
            "format": FORMAT,
            "custom_id": entry.get("custom_id"),
            **digest,
            "response": {"status_code": status, "request_id": line.id, "body": content},
            "error": error,
            "source": source,
            "made_by": made_by,
        }

    async def _reply(self, line: Line, entry: Json) -> Reply:
        """Where a client would get a 429, a line waits."""
        if entry["fault"]:
            raise RequestError(entry["fault"])
        body = _BODIES[entry["url"]].model_validate(entry.get("body"))
        if body.stream:
            raise RequestError("stream is not supported in a batch; leave it out")
        while True:
            with Ticket(self._admission) as ticket:
                call = Call(ticket, len(line.content))
                try:
                    if isinstance(body, ChatBody):
                        return await self._service.chat(body, call)
                    if isinstance(body, CompletionBody):
                        return await self._service.complete(body, call)
                    return await speech.run(self._service, speech.TASKS[entry["url"]], body, call)
                except ApiError as error:
                    if error.status != 429:
                        raise
            await asyncio.sleep(_RETRY_SECONDS)


def _fills(reply: Any, max_model_len: int) -> bool:
    """Tells whether an answer may have ended only because the context was full."""
    is_cut = any(choice["finish_reason"] == "length" for choice in reply.get("choices", ()))
    return is_cut and reply["usage"]["total_tokens"] >= max_model_len


def _model_of(entry: Json) -> str | None:
    body = entry.get("body")
    return body["model"] if isinstance(body, dict) and isinstance(body.get("model"), str) else None


def _entry(line: Line, seen: set[str]) -> Json:
    """With the cause under "fault", if it cannot run."""
    text = JsonText()
    text.add(line.content)
    try:
        entry = text.parse()
    except ApiError as error:
        return {"fault": str(error)}
    except (ValueError, RecursionError) as error:
        return {"fault": f"it is not JSON in UTF-8 ({error}); correct it"}
    if not isinstance(entry, dict) or not isinstance(custom_id := entry.get("custom_id"), str | int):
        return {"fault": 'it must be an object with "custom_id", "url" and "body"'}
    fault = None
    url = entry.setdefault("url", "/v1/chat/completions")
    if str(custom_id) in seen:
        fault = f"the custom_id {brief(custom_id)} is on an earlier line too; give each its own"
    elif (
        not isinstance(url, str) or url not in _BODIES or entry.get("method", "POST") not in ("POST", "post")
    ):
        fault = f"it must be a POST to one of {', '.join(_BODIES)}"
    seen.add(str(custom_id))
    return entry | {"fault": fault}
