"""This module downloads media within limits on time and size.

To prevent server-side request forgery, it can be restricted to public addresses or to listed hosts.
"""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import cache
from typing import Any

import httpx

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.sources import Sources, check_file_size, is_remote, leaves, map_leaves, naming

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_MAX_REDIRECTS = 10
_DOWNLOADS_AT_ONCE = 8  # This limits the concurrent downloads of one request.
# Asking for an uncompressed body avoids decompression bombs.
_HEADERS = {"User-Agent": "hpu-mm", "Accept-Encoding": "identity"}


def is_public(text: str) -> bool:
    """Returns whether an IP address is a unicast address on the public internet."""
    address = ipaddress.ip_address(text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):  # Mapped, 6to4 and NAT64 addresses embed an IPv4 one.
        inner = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or inner or address
    return address.is_global and not address.is_multicast


class _PublicOnlyTransport(httpx.AsyncHTTPTransport):
    """This transport refuses hosts that have a private address.

    It connects to the address that it checked and does not resolve the name again, which defeats DNS
    rebinding.
    """

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        host = request.url.raw_host.decode()
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        *others, last = addresses = [str(entry[4][0]) for entry in found]
        if not all(map(is_public, addresses)):
            raise RequestError(
                "the URL's host has a private address; to allow that, "
                "set allowed_media_domains or allow_private_media_hosts"
            )

        def pinned_to(address: str) -> httpx.Request:
            url = request.url.copy_with(host=address)
            return httpx.Request("GET", url, headers=request.headers, extensions={"sni_hostname": host})

        for address in others:
            with suppress(httpx.ConnectError):
                return await super().handle_async_request(pinned_to(address))
        return await super().handle_async_request(pinned_to(last))


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


async def download_all(
    sources: Sources, config: EngineConfig, reserve_bytes: Callable[[int], None]
) -> Sources:
    """Returns a request's media with each http: or https: URL replaced by its content.

    Each distinct URL is downloaded once, on the event loop, so a slow host occupies no worker thread.
    `reserve_bytes` is called with the size of each chunk, and may raise. One failure cancels all downloads.
    """
    first_users = {  # This maps each URL to the first item that uses it, which an error will name.
        leaf: (kind, index)
        for kind, listed in sources.items()
        for index, source in reversed(list(enumerate(listed)))
        for leaf in leaves(source)
        if is_remote(leaf)
    }
    if not first_users:
        return sources
    slots = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

    async def fetch(url: str) -> bytes:
        async with slots:
            with naming(*first_users[url]):
                return await download(url, config, reserve_bytes)

    tasks = [asyncio.create_task(fetch(url)) for url in first_users]
    try:
        contents = dict(zip(first_users, await asyncio.gather(*tasks), strict=True))
    finally:
        for task in tasks:
            task.cancel()

    def content_of(leaf: Any) -> Any:
        return contents[leaf] if is_remote(leaf) else leaf

    return {kind: [map_leaves(content_of, source) for source in listed] for kind, listed in sources.items()}


async def download(url: str, config: EngineConfig, reserve_bytes: Callable[[int], None]) -> bytes:
    """Downloads one URL within `media_timeout` and `max_media_bytes`, or raises `RequestError`.

    `reserve_bytes` is called with the size of each chunk before the chunk is kept, and may raise to stop
    the download.
    """
    try:
        return await asyncio.wait_for(_get_with_redirects(url, config, reserve_bytes), config.media_timeout)
    except RequestError:
        raise
    except asyncio.TimeoutError as error:
        raise _failure(f"not complete after {config.media_timeout:g} s") from error
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
        raise _failure(str(error)[:200] or type(error).__name__) from error


async def _get_with_redirects(url: str, config: EngineConfig, reserve_bytes: Callable[[int], None]) -> bytes:
    """Returns a URL's content, and checks the URL and each redirect against the allowed hosts.

    Redirects are followed here, because httpx would read a redirect's body with no size limit.
    """
    hosts = {host.lower().rstrip(".") for host in config.allowed_media_domains or ()}
    public_only = config.allow_private_media_hosts is False and not hosts
    # A custom transport also makes httpx ignore proxies, behind which no address could be checked.
    transport = _PublicOnlyTransport(_tls_context()) if public_only else None
    async with httpx.AsyncClient(
        headers=_HEADERS, verify=_tls_context(), transport=transport, timeout=None
    ) as client:
        request = client.build_request("GET", url)
        for _ in range(1 + _MAX_REDIRECTS):
            if request.url.scheme not in ("http", "https") or not 0 <= (request.url.port or 0) < 2**16:
                raise _failure("the URL leads to no valid http: or https: address")
            if hosts and request.url.host.rstrip(".") not in hosts:
                raise RequestError(
                    "the URL's host is not among allowed_media_domains; send the file's content"
                )
            async with aclosing(await client.send(request, stream=True)) as reply:
                if reply.next_request is None:
                    return await _read(reply, config, reserve_bytes)
                request = reply.next_request
    raise _failure(f"over {_MAX_REDIRECTS} redirects")


async def _read(reply: httpx.Response, config: EngineConfig, reserve_bytes: Callable[[int], None]) -> bytes:
    if not reply.is_success:
        raise _failure(f"HTTP status {reply.status_code}")
    chunks = []
    async for chunk in reply.aiter_raw():
        check_file_size(reply.num_bytes_downloaded, config)
        reserve_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _failure(cause: str) -> RequestError:
    return RequestError(f"the file could not be downloaded ({cause}); check the URL")
