"""These tests of downloads contact only their own loopback server, and use a fake DNS resolver."""

import asyncio
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from hpu_mm import RequestError
from hpu_mm.config import EngineConfig
from hpu_mm.multimodal import download as downloading
from hpu_mm.multimodal.download import is_public

PUBLIC = "93.184.216.34"


def download(url, max_bytes, seconds, private):
    settings = {"max_media_bytes": max_bytes, "media_timeout": seconds, "allow_private_media_hosts": private}
    return asyncio.run(downloading.download(url, EngineConfig(model="m", **settings), lambda size: None))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        self.server.names.add(self.headers["Host"])
        if self.path == "/drip":
            with suppress(OSError):
                for byte in b"HTTP/1.0 200 OK\r\nX: " + b"x" * 200:
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.05)
            return
        self.send_response(302 if "?" in self.path else 200)
        self.send_header("Location", self.path.partition("?")[2])
        self.end_headers()
        self.wfile.write(b"content")


@pytest.fixture
def host(monkeypatch):
    """Yields a loopback server that receives every connection, whatever address it was meant for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.connected, server.names = [], [], set()
        addresses = {"open.test": [PUBLIC], "inner.test": ["10.0.0.1"], "both.test": [PUBLIC, "::1"]}

        async def connect(host, port, **_):
            assert addresses.get(host, [host])[0] in (PUBLIC, "10.0.0.1")
            server.connected.append(host)
            return await connect_tcp(*server.server_address)

        async def resolve(loop, host, port, **_):
            return [(0, 0, 0, "", (address, port)) for address in addresses[host]]

        connect_tcp = anyio.connect_tcp
        monkeypatch.setattr(asyncio.BaseEventLoop, "getaddrinfo", resolve)
        monkeypatch.setattr(
            anyio, "connect_tcp", lambda remote_host, remote_port, **_: connect(remote_host, remote_port)
        )
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_private_hosts_are_refused_also_after_a_redirect(host):
    assert download("http://open.test/a?http://open.test/b", 99, 5, private=False) == b"content"
    for url in ("http://inner.test/c", "http://both.test/c", "http://open.test/a?http://inner.test/c"):
        with pytest.raises(RequestError, match="private address"):
            download(url, 99, 5, private=False)
    assert "/c" not in host.seen
    assert set(host.connected) == {PUBLIC}  # The client connects to the checked address, not the name.
    assert host.names == {"open.test"}
    assert download("http://inner.test/c", 7, 5, private=True) == b"content"
    with pytest.raises(RequestError, match="larger than 6 B"):
        download("http://inner.test/c", 6, 5, private=True)


def test_a_redirect_stays_on_http(host):
    for target in ("file:///picture.png", "ftp://open.test/a", "http://open.test:99999/a"):
        with pytest.raises(RequestError, match="could not be downloaded"):
            download(f"http://open.test/a?{target}", 99, 5, private=False)


def test_a_slow_server_has_one_deadline(host):
    with pytest.raises(RequestError, match=r"not complete after 0\.3 s"):
        download("http://open.test/drip", 99, 0.3, private=False)


def test_which_addresses_are_public():
    closed = [
        "127.0.0.2",
        "0.0.0.0",
        "192.168.1.1",
        "169.254.0.1",
        "100.64.0.1",
        "224.0.0.1",
        "fe80::1%eth0",
        "fd00::1",
    ]
    assert not any(map(is_public, [*closed, "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]))
    assert all(map(is_public, [PUBLIC, f"::ffff:{PUBLIC}", "2606:2800::1"]))
