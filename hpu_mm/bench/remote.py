"""This module benchmarks a running server over OpenAI's chat API, whether it is hpu-mm or another engine."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from hpu_mm.bench.drafts import speculation_figures, totals
from hpu_mm.bench.load import Job
from hpu_mm.errors import ConfigError
from hpu_mm.multimodal.pixels import encode_image_url
from hpu_mm.planning.simulation.metrics import serving_metrics
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)

# The timeout is long, because a request may wait behind all the others.
_TIMEOUT = httpx.Timeout(3600, connect=10)

# An error message suggests these fixes, by HTTP status.
_FIXES = {
    401: "give --api-key",
    404: "check --url and MODEL",
    429: "lower --rate, or raise the server's queue limit",
}


class _Answer(NamedTuple):
    """An answer holds one streamed request's times, in `perf_counter` seconds, and its token counts."""

    arrival: float
    first_token: float
    end: float
    output_tokens: int
    prompt_tokens: int


class RemoteServer:
    """`RemoteServer` is the client that sends a benchmark's jobs to an OpenAI-compatible server."""

    def __init__(self, url: str, api_key: str | None) -> None:
        """Takes the server's address as `url`, with or without /v1 or /v1/chat/completions at its end."""
        self.url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def models(self) -> list[str]:
        """Returns the ids of the models that the server lists."""
        with self._explained():
            reply = httpx.get(f"{self.url}/models", headers=self._headers, timeout=30)
            self._require_success(reply)
            return [card["id"] for card in reply.json()["data"]]

    def benchmark(self, model: str, warm_up: Job, jobs: Sequence[Job]) -> dict[str, Any]:
        """Sends the warm-up job and then all the jobs, and returns the jobs' throughput and latencies."""
        with self._explained():
            asyncio.run(self._load(model, [warm_up]))
            before = self._counted()
            answers = asyncio.run(self._load(model, jobs))
        arrivals, firsts, ends, lengths, prompts = zip(*answers, strict=True)
        if short := sum(length < job.output_tokens for length, job in zip(lengths, jobs, strict=True)):
            logger.warning(
                "%d answers were shorter than asked for; the server may not take ignore_eos", short
            )
        found = serving_metrics(arrivals, firsts, ends, lengths)
        drafts = speculation_figures(before, self._counted())
        return {"url": self.url, "model": model, **found, "prompt_tokens": sum(prompts), **drafts}

    def _counted(self) -> dict[str, float]:
        """Returns the totals of the server's Prometheus counters, or nothing if it exports none."""
        try:
            reply = httpx.get(f"{self.url.removesuffix('/v1')}/metrics", headers=self._headers, timeout=10)
            families = text_string_to_metric_families(reply.raise_for_status().text)
            return totals(sample for family in families for sample in family.samples)
        except (httpx.HTTPError, ValueError, LookupError):  # /metrics is no part of OpenAI's API.
            return {}

    async def _load(self, model: str, jobs: Sequence[Job]) -> list[_Answer]:
        """Sends every job at its arrival time, and cancels the remaining requests if one fails."""
        bodies = [_body(model, job) for job in jobs]  # The images are encoded before the clock starts.
        limits = httpx.Limits(max_connections=None)
        headers = self._headers | {"Content-Type": "application/json"}
        async with httpx.AsyncClient(headers=headers, timeout=_TIMEOUT, limits=limits) as client:
            started = time.perf_counter()
            tasks = [
                asyncio.create_task(self._ask(client, body, started + job.arrival))
                for body, job in zip(bodies, jobs, strict=True)
            ]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, client: httpx.AsyncClient, body: bytes, arrival: float) -> _Answer:
        """Waits until `arrival`, streams one chat completion, and returns its times and token counts."""
        await asyncio.sleep(arrival - time.perf_counter())
        times = []
        usage = None
        has_ended = False
        async with client.stream("POST", f"{self.url}/chat/completions", content=body) as reply:
            if not reply.is_success:
                await reply.aread()
                self._require_success(reply)
            async for chunk in _chunks(reply):
                if "error" in chunk:
                    raise ConfigError(
                        f"{self.url} broke an answer off: {brief(chunk['error'])}; see the server's log"
                    )
                usage = chunk.get("usage") or usage
                choices = chunk.get("choices") or ()
                has_ended |= any(choice.get("finish_reason") for choice in choices)
                if any(map(_has_token, choices)):
                    times.append(time.perf_counter())
        if not (times and usage):
            raise ConfigError(
                f"{self.url} streamed no answer, or no usage; the server must support stream_options"
            )
        if not has_ended:
            raise ConfigError(f"{self.url} broke an answer off, with no finish_reason; see the server's log")
        counts = int(usage["completion_tokens"]), int(usage["prompt_tokens"])
        return _Answer(arrival, times[0], times[-1], *counts)

    def _require_success(self, reply: httpx.Response) -> None:
        if not reply.is_success:
            fix = _FIXES.get(
                reply.status_code, "see the server's log" if reply.is_server_error else "change the load"
            )
            cause = " ".join(reply.text[:400].split())
            raise ConfigError(f"{self.url} answered {reply.status_code}: {cause!r}; {fix}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns a connection error or a malformed reply into a `ConfigError` that names the server."""
        try:
            yield
        except ConfigError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause = str(error) or type(error).__name__
            raise ConfigError(f"{self.url} cannot be reached ({cause}); check --url") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"{self.url} does not answer in OpenAI's form; check --url") from error


def _body(model: str, job: Job) -> bytes:
    """Returns the JSON body of a job's streamed chat completion, with its images as data URLs."""
    (message,) = job.chat
    content = [
        {"type": "image_url", "image_url": {"url": encode_image_url(part["image_pil"])}}
        if "image_pil" in part
        else part
        for part in message["content"]
    ]
    lengths = {"max_tokens": job.output_tokens, "ignore_eos": True}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(
        {"model": model, "messages": [message | {"content": content}], "temperature": 0, **lengths, **stream}
    ).encode()


def _has_token(choice: dict[str, Any]) -> bool:
    """Returns whether a streamed choice carries output or a finish reason.

    Some servers open with a chunk that has only the role, or nothing, which must not count as the first
    token.
    """
    delta = choice.get("delta") or {}
    return bool(choice.get("finish_reason")) or any(value for key, value in delta.items() if key != "role")


async def _chunks(reply: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Yields the JSON payload of each server-sent event, except for the closing [DONE]."""
    async for line in reply.aiter_lines():
        if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
            yield json.loads(data)
