"""Downloads within a time and a size, and only from public addresses unless others are allowed."""

import ipaddress
import socket
import threading
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib import request

from hpu_mm.errors import RequestError

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):  # these forms carry an IPv4 address
        inner = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or inner or address
    return address.is_global and not address.is_multicast


class _Connector:
    """Connects to the very address that it checked, for the first URL and for every redirect."""

    def __init__(self, private: bool) -> None:
        self._private = private
        self.sockets: list[socket.socket] = []
        self.timed_out = False

    def __call__(self, target: tuple[str, int], timeout: float, source: Any = None) -> socket.socket:
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(*target, type=socket.SOCK_STREAM)]
        if not self._private and not all(map(is_public, found)):
            raise RequestError("its host has a private address; to allow that, set allow_private_media_hosts")
        failure: OSError = TimeoutError()
        for address in found:
            if self.timed_out:
                break
            try:
                connection = socket.create_connection((address, target[1]), timeout)
            except OSError as error:
                failure = error
            else:
                self.sockets.append(connection.dup())  # TLS takes the original over
                return connection
        raise failure

    def time_out(self) -> None:
        """A socket's own timeout starts anew with every byte."""
        self.timed_out = True
        for connection in self.sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(request.HTTPHandler, request.HTTPSHandler):
    def __init__(self, connector: _Connector) -> None:
        super().__init__()
        self._connector = connector

    def do_open(self, http_class: Any, req: request.Request, **arguments: Any) -> Any:
        def connection(*args: Any, **kwargs: Any) -> Any:
            made = http_class(*args, **kwargs)
            made._create_connection = self._connector
            return made

        return super().do_open(connection, req, **arguments)


def download(url: str, most_bytes: int, seconds: float, private: bool) -> bytes:
    connector, opener = _Connector(private), request.OpenerDirector()
    proxies = request.ProxyHandler(None if private else {})  # behind a proxy, we could check no address
    failures = request.HTTPErrorProcessor(), request.HTTPDefaultErrorHandler(), request.UnknownHandler()
    for handler in (_Handler(connector), proxies, request.HTTPRedirectHandler(), *failures):
        opener.add_handler(handler)
    timer = threading.Timer(seconds, connector.time_out)
    timer.start()
    try:
        with opener.open(request.Request(url, headers={"User-Agent": "hpu-mm"}), None, seconds) as reply:
            content = reply.read(most_bytes)
        if connector.timed_out:
            raise TimeoutError
        return content
    except RequestError:
        raise
    except (OSError, HTTPException, ValueError, OverflowError) as error:
        slow = connector.timed_out or isinstance(error, TimeoutError)
        cause = f"not complete after {seconds:g} s" if slow else error
        raise RequestError(f"it could not be downloaded ({cause}); check the URL") from error
    finally:
        timer.cancel()
        for connection in connector.sockets:
            connection.close()
