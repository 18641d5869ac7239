"""Runs the lines of a batch. A second run answers only the lines that have no current answer yet."""

import asyncio
import hashlib
import logging
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from hpu_mm.batch.files import FORMAT, BatchInput, BatchOutput, Fate, Line, StoredRow
from hpu_mm.batch.folders import FolderInput, naming_flags
from hpu_mm.batch.provenance import Provenance, difference, difference_by_name
from hpu_mm.batch.window import run_in_order
from hpu_mm.engine.jobs import slow_start
from hpu_mm.errors import ConfigError, EngineError, RequestError
from hpu_mm.multimodal.pools import MAX_PARALLEL_JOBS
from hpu_mm.server.api.audio import AudioRow
from hpu_mm.server.api.routes import ROUTES
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.budget import HostBudget, Reservation
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.parsing import JsonText
from hpu_mm.server.http.replies import Json, Reply, json_slices
from hpu_mm.server.settings import ServerSettings
from hpu_mm.utils.progress import Progress
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)

# A line may call these routes. An audio line names its recording by URL, where HTTP uploads a file.
_BODIES: dict[str, Any] = {
    **{path: ROUTES[path].body for path in ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")},
    **{path: route.body for path, route in ROUTES.items() if route.name in ("score", "rerank")},
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), AudioRow),
}
_LISTED_CAUSES = 10
_OPEN_LINES_PER_SEQUENCE = 4  # Rows wait for earlier ones, so one long answer must not empty the batch.
# Encoding takes most of a CPU's time, so a larger batch would gain little, and hold more tiles and KV blocks.
_MAX_CPU_PICTURES = 8
_RETRY_SECONDS = 1.0


class BatchJob:
    """A batch job sends each line that has no current answer through the server's handlers, without HTTP."""

    def __init__(self, source: BatchInput | FolderInput, output: BatchOutput, server: ServerState) -> None:
        """Finds the lines left to run, and refuses an output that another model, adapter or setting wrote."""
        self._input = source
        self._server = server
        self._models = server.models
        self._provenance = Provenance(server.processor)
        self._max_model_len = server.processor.limits.max_model_len
        self._max_items = dict(server.processor.limits.max_items)
        self.output = output
        self._is_by_page = isinstance(source, FolderInput) and source.per_page
        self._ids: list[str] = []  # the id of each line's row, in the input's order
        self._done: set[str] = set()  # the ids of the lines whose stored answer is still current
        self._names: set[str] = set()
        self._moved: dict[str, Json] = {}  # the new source of each moved file, by its stored row's id
        self._unchecked = 0
        if isinstance(source, FolderInput):
            source.match(self.output.rows)
        for line in source:
            self._plan(line, _parse_line(line, self._names))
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
                and (not output.mixes_models or source.fate_of(row, self._names, current) == "replaced")
            ):
                self._require_same_provenance(row, {})
        self.total = len(self._ids)
        self.left = self.total - len(self._done)
        self._causes: Counter[str] = Counter()
        if self.left:
            output.show(self._order(), self._fates(), self._moved)

    @property
    def failed(self) -> int:
        return self._causes.total()

    async def run(self) -> None:
        """Runs the remaining lines, several at a time, and writes their rows in input order."""
        max_num_seqs = len(self._server.engine.engines) * self._server.processor.config.max_num_seqs
        self._budget = HostBudget(ServerSettings(max_queue=sys.maxsize), max_num_seqs)
        seen: set[str] = set()
        entries = ((line, _parse_line(line, seen)) for line in self._input)
        rows = (self._row(line, entry) for line, entry in entries if line.id not in self._done)
        unit = "page" if self._is_by_page else "request"
        with Progress("Answering", self.total, unit, self.total - self.left) as progress:
            write = partial(self._write, progress=progress)
            await run_in_order(rows, write, _OPEN_LINES_PER_SEQUENCE * max_num_seqs, self._max_unfinished)

    def finish(self) -> None:
        """Tidies the output into the input's order, and warns of cut answers and unlogged failures."""
        self.output.tidy(self._order(), self._fates(), self._moved)
        rows = filter(None, map(self.output.rows.get, self._ids))
        if cut := [row for row in rows if row.is_answered and row.is_cut]:
            limit = "--max-tokens" if isinstance(self._input, FolderInput) else "their max_tokens"
            place = f"{cut[0].name}, page {cut[0].page}" if cut[0].page else cut[0].name
            fact = f"{len(cut)} answers were cut short, such as that of {place}"
            if len(cut) == 1:
                fact = f"The answer of {place} was cut short"
            logger.warning("%s; raise %s, or --max-model-len", fact, limit)
        if unlisted := self.failed - min(len(self._causes), _LISTED_CAUSES):
            logger.warning("%d more lines failed; each row has its cause under error", unlisted)

    def _max_unfinished(self, num_written: int) -> int:
        """Returns how many lines may be under way, each of which may hold decoded media.

        A folder's lines run only as far ahead of the engines as keeps the decoders and two prefill steps
        of each supplied. A batch file's lines may wait for downloads, so only the window limits them.
        """
        if not isinstance(self._input, FolderInput):
            return sys.maxsize
        engine = self._server.engine
        engines = len(engine.engines)
        prefills = 2 * engines * engine.processor.limits.max_num_prefill_seqs
        limit = engine.stats["running"] + MAX_PARALLEL_JOBS + prefills
        pace = engine.report and slow_start(
            engine.report.device, self._input.has_pictures, num_written, engines
        )
        return min(limit, pace, engines * _MAX_CPU_PICTURES) if pace else limit

    def _fates(self) -> Callable[[StoredRow], Fate]:
        """Returns the function that decides, given the answers so far, what becomes of any other row."""
        answered = {key for key, row in self.output.rows.items() if row.is_answered}
        return lambda row: self._input.fate_of(row, self._names, answered)

    def _order(self) -> list[str]:
        """Returns the ids of the rows that end the output, in their order."""
        if isinstance(self._input, FolderInput):
            return self._input.in_page_order(self._ids, self.output.rows)
        return self._ids

    def _plan(self, line: Line, entry: Json) -> None:
        """Marks a line as done if its stored row is current. Raises if another model or setting made it."""
        key = line.id
        row = self.output.rows.get(key)
        former = self.output.rows.get(line.former_id or "")
        if row is None and former and former.is_answered and former.made_by is None:
            key, row = str(line.former_id), former
        if row and row.is_answered:
            self._require_same_provenance(row, entry)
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
        """Tells whether a stored answer still holds, given its files and the limits that shaped it."""
        if row.made_by is None:  # The first releases (no `made_by`) stored a cut-off number as an answer.
            return not (row.is_cut and row.is_number)
        if row.made_by.get("max_model_len", self._max_model_len) < self._max_model_len:
            return False
        if row.made_by.get("limit_mm_per_prompt", self._max_items) != self._max_items:
            return False
        return row.source.get("files") == source.get("files")

    def _require_same_provenance(self, row: StoredRow, entry: Json) -> None:
        """Raises `ConfigError` if another model, adapter or setting made the stored row."""
        ours = self._made_by(entry)
        if row.made_by:
            other = difference(row.made_by, ours)
        else:  # A row without `made_by` records only the model's name, and a transcript not even that.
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
        return self._provenance.made_by(name, self._models.adapter(name))

    def _write(self, row: Json, progress: Progress) -> None:
        self.output.append(row, json_slices(row, after="\n"))
        if row["error"]:
            cause = row["response"]["body"]["error"]["message"]
            self._causes[cause] += 1
            if self._causes[cause] == 1 and len(self._causes) <= _LISTED_CAUSES:
                progress.clear()
                logger.warning("%s", row["error"]["message"])
        progress.advance()

    async def _row(self, line: Line, entry: Json) -> Json:
        """Runs one line, and returns its output row, with any error in it. A failed group raises instead."""
        error = None
        extra_fields: Json = {}
        call = Call(body_bytes=len(line.content), seed=self._seed_of(line, entry))
        source = await asyncio.to_thread(self._input.source_of, line, entry)
        try:
            status = 200
            reply = await self._reply(entry, call)
            content = {"text": reply} if isinstance(reply, str) else reply
            extra_fields = self._input.extra_fields(content)
        except Exception as cause:
            if self._server.engine.failure:  # No engine will serve again, which is not this line's fault.
                raise EngineError(str(self._server.engine.failure)) from None
            failure = ApiError.of(naming_flags(cause) if isinstance(self._input, FolderInput) else cause)
            status = failure.status
            content = failure.body
            error = {
                "code": failure.body["error"]["type"],
                "message": f"{self._input.place_of(line)}: {failure}",
            }
        made_by = self._made_by(entry)
        # The answer was limited by the context length. Recording that length makes a later run with a longer
        # context answer this line again.
        if call.is_shrunk_to_fit or _filled_context(content, self._max_model_len):
            made_by = made_by | {"max_model_len": self._max_model_len}
        if "dropped_media" in content:
            made_by = made_by | {"limit_mm_per_prompt": self._max_items}
        return {
            "id": line.id,
            "format": FORMAT,
            "custom_id": entry.get("custom_id"),
            **({"page": line.page} if self._is_by_page else {}),
            **extra_fields,
            "response": {"status_code": status, "request_id": line.id, "body": content},
            "error": error,
            "source": source,
            "made_by": made_by,
        }

    def _seed_of(self, line: Line, entry: Json) -> int | None:
        """Returns a hash of the run's seed and the line's name, so that its draws depend on nothing else.

        Lines reach the engines in the order in which their media is decoded, which differs between runs.
        """
        if (seed := self._server.processor.config.seed) is None:
            return None
        name = ascii((seed, entry.get("custom_id"), line.page)).encode()
        return int.from_bytes(hashlib.blake2b(name, digest_size=7).digest(), "little")

    async def _reply(self, entry: Json, call: Call) -> Reply:
        """Runs one line's request. Where an HTTP client would get a 429 or a 503, the line tries again.

        A line that was lost with one of several engines thus runs again. If the line itself kills engines,
        their repeated deaths end the run.
        """
        if entry["fault"]:
            raise RequestError(entry["fault"])
        body = _BODIES[entry["url"]].model_validate(entry.get("body"))
        if getattr(body, "stream", False):
            raise RequestError("stream is not supported in a batch; leave it out")
        if getattr(body, "encoding_format", "").startswith("bytes"):
            raise RequestError("a batch's rows cannot hold raw bytes; set encoding_format to float or base64")
        while True:
            with Reservation(self._budget) as call.reservation:
                try:
                    # This reserves memory for any files that the body holds as base64.
                    call.reservation.reserve_bytes(call.body_bytes)
                    return await ROUTES[entry["url"]].handler(self._server, body, call)
                except (ApiError, EngineError) as error:
                    if self._server.engine.failure or ApiError.of(error).status not in (429, 503):
                        raise
            await asyncio.sleep(_RETRY_SECONDS)


def _filled_context(reply: Any, max_model_len: int) -> bool:
    """Tells whether an answer may have ended only because the context was full."""
    is_cut = any(choice["finish_reason"] == "length" for choice in reply.get("choices", ()))
    return is_cut and reply["usage"]["total_tokens"] >= max_model_len


def _model_of(entry: Json) -> str | None:
    body = entry.get("body")
    return body["model"] if isinstance(body, dict) and isinstance(body.get("model"), str) else None


def _parse_line(line: Line, seen: set[str]) -> Json:
    """Parses a line, and adds its custom_id to `seen`. If the line cannot run, "fault" holds the cause."""
    text = JsonText()
    text.add(line.content)
    try:
        entry = text.parse()
    except ApiError as error:
        return {"fault": str(error)}
    except (ValueError, RecursionError) as error:
        return {"fault": f"the line is not JSON in UTF-8 ({error}); correct it"}
    if not isinstance(entry, dict) or not isinstance(custom_id := entry.get("custom_id"), str | int):
        return {"fault": 'the line must be an object with "custom_id", "url" and "body"'}
    fault = line.fault
    url = entry.setdefault("url", "/v1/chat/completions")
    if str(custom_id) in seen and not line.page:
        fault = f"the custom_id {brief(custom_id)} is on an earlier line too; give each its own"
    elif (
        not isinstance(url, str) or url not in _BODIES or entry.get("method", "POST") not in ("POST", "post")
    ):
        fault = f"the line must be a POST to one of {', '.join(_BODIES)}"
    seen.add(str(custom_id))
    return entry | {"fault": fault}
