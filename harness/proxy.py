"""An HTTP proxy on loopback that stands in front of an S3 server, and breaks or delays what passes.

    with Proxy(server.port) as proxy:
        proxy.inject(error(503, "SlowDown"), times=2, method="PUT")
        options = {**server.options, "endpoint_url": proxy.endpoint}

A fault is a function of an `Exchange`. It answers the client, or else the connection is reset.

An outage and a throttle apply to all connections, and to transfers that have already begun:

    proxy.throttle(writes=1e6)  # Bytes per second. `throttle()` lifts it.
    with proxy.outage("black hole"):  # Or `begin_outage` and `end_outage`.
        ...
"""

import contextlib
import http.client
import socket
import struct
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_BLOCK = 1 << 20
_SMALLEST_BLOCK = 4 << 10
_ETHERNET_SEGMENT = 1460

OUTAGES = ("refused", "black hole", "reset", "503")
"""The ways of being away. A connection that has fallen into the black hole stays silent even after the outage."""


class Throttle:
    """One direction of a link. All connections share its `rate`, in bytes per second, or `None` for no limit."""

    def __init__(self, rate=None):
        self.rate = rate
        self.block = _BLOCK if rate is None else int(min(max(rate / 100, _SMALLEST_BLOCK), _BLOCK))
        """How many bytes to pass at a time."""
        self._free_at = 0.0
        self._lock = threading.Lock()

    def wait_for(self, count):
        """Sleep until the link has carried this many more bytes."""
        if self.rate is None:
            return
        with self._lock:
            now = time.monotonic()
            # The link may lag by one block, or each sleep that ends late would lower the rate.
            self._free_at = max(self._free_at, now - self.block / self.rate) + count / self.rate
            seconds = self._free_at - now
        time.sleep(max(seconds, 0))


class Exchange(BaseHTTPRequestHandler):
    """A request: `command`, `path` and `headers`, with its body still unread."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=120)
        self._upstream_used = 0.0
        self._fitted_to = self.server.writes  # The throttle that the socket's buffer is right for.
        with contextlib.closing(self._upstream), contextlib.suppress(OSError, http.client.HTTPException):
            try:
                super().handle()
            finally:
                self.server.idle.discard(self.connection)

    def _serve(self):
        self.server.idle.discard(self.connection)
        self._answered = False
        self._unread = int(self.headers.get("Content-Length", 0))
        if self.path.startswith("http://"):  # A client that knows it talks to a proxy names the server too.
            self.path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        fault = self.server.record(self)
        self._fit_buffer()
        time.sleep(self.server.latency)
        try:
            fault(self)
        finally:
            if not self._answered:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection |= not self._answered or self._unread > 0
            self.server.idle.add(self.connection)

    def handle_expect_100(self):
        return self.server.away == "black hole" or super().handle_expect_100()

    def _fit_buffer(self):
        """Keep the kernel from acknowledging many bytes that a throttled link would not have carried yet."""
        writes = self.server.writes
        if self._fitted_to.rate != writes.rate:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * writes.block)
            self._fitted_to = writes

    def _break_if_away(self):
        """End a transfer that an outage has overtaken."""
        if self.server.away == "black hole":
            self.hang()
        if self.server.away:
            raise ConnectionResetError

    def _send(self, data):
        """Give the client a part of the server's response, as fast as the link allows."""
        rest = memoryview(data)
        while rest:
            reads = self.server.reads
            block, rest = rest[: reads.block], rest[reads.block :]
            reads.wait_for(len(block))
            self._break_if_away()
            self.wfile.write(block)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = _serve

    def log_message(self, *args):
        pass

    def body(self, most=None):
        """The blocks of the request's body, or of its first `most` bytes."""
        left = self._unread if most is None else min(most, self._unread)
        while left:
            writes = self.server.writes
            block = self.rfile.read(min(left, writes.block))
            if not block:
                raise ConnectionResetError
            writes.wait_for(len(block))
            left -= len(block)
            self._unread -= len(block)
            yield block

    def fetch(self):
        """Pass the request on, and give the server's response."""
        if time.monotonic() - self._upstream_used > 1:
            self._upstream.close()  # The server may have dropped it.
        self._upstream_used = time.monotonic()
        self._upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() not in ("expect", "proxy-authorization"):
                self._upstream.putheader(name, value)
        self._upstream.endheaders()
        with contextlib.suppress(BrokenPipeError):
            for block in self.body():
                self._break_if_away()
                self._upstream.send(block)
        return self._upstream.getresponse()

    def relay(self, response, share=1.0):
        """Give the client a response, or only that share of its body."""
        skipped = ("content-length", "transfer-encoding", "connection")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in skipped}
        if response.length is None or response.length < _BLOCK:
            body = response.read()
            self._break_if_away()
            self._start(response.status, len(body), headers)
            self._send(body[: int(len(body) * share)])
            self._answered = share == 1
            return
        left = int(response.length * share)
        self._start(response.status, response.length, headers)
        while left and (block := response.read(min(left, _BLOCK))):
            self._send(block)
            left -= len(block)
        self._answered = response.length == 0

    def answer(self, status, body=b"", headers=None):
        """Give the client a reply of our own."""
        self._start(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)
        self._answered = True

    def _start(self, status, length, headers):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()

    def hang(self):
        """Do nothing until the proxy closes."""
        self.server.closing.wait()


def forward(exchange):
    """No fault: the server gets the request, and the client its reply."""
    exchange.relay(exchange.fetch())


def reply(status, body=b"", headers=None, *, early=False):
    """Answer in the server's place; if `early`, without waiting for the request's body."""

    def fault(exchange):
        for _ in exchange.body(0 if early else None):
            pass
        exchange.answer(status, body, headers)

    return fault


def error(status, code, message="Injected.", headers=None, *, early=False):
    """Answer with an error as S3 writes it."""
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return reply(status, body.encode(), headers, early=early)


def reset(exchange):
    """Reset the connection part-way through the request, which the server never sees."""
    for _ in exchange.body(int(exchange.headers.get("Content-Length", 0)) // 2):
        pass


def stall(exchange):
    """Neither pass the request on nor answer it."""
    exchange.hang()


def lose_reply(exchange):
    """The server does the work, and the client never learns of it."""
    exchange.fetch().read()


def short_body(exchange):
    """Close the connection in good order, half-way through the reply."""
    exchange.relay(exchange.fetch(), share=0.5)
    exchange.connection.shutdown(socket.SHUT_WR)
    exchange.rfile.read(1)


def reset_body(exchange):
    """Reset the connection half-way through the reply."""
    exchange.relay(exchange.fetch(), share=0.5)


def stall_body(exchange):
    """Fall silent half-way through the reply."""
    exchange.relay(exchange.fetch(), share=0.5)
    exchange.hang()


TRANSIENT_ERRORS = {
    "500": error(500, "InternalError"),
    "503": error(503, "SlowDown"),
    "early 503": error(503, "SlowDown", early=True),
    "bare 502": reply(502, b"<html>Bad Gateway</html>"),
    "409": error(409, "ConditionalRequestConflict"),
    "expired": error(400, "ExpiredToken"),
    "reset": reset,
    "lost reply": lose_reply,
    "short body": short_body,
    "reset body": reset_body,
}
"""What a client must ride out. `stall` and `stall_body` belong here too, but each costs a timeout."""

_WHILE_AWAY = {"refused": reset, "black hole": stall, "reset": reset, "503": error(503, "ServiceUnavailable")}


@dataclass
class Rule:
    """A fault, the requests that it applies to, and how many it has hit."""

    fault: object
    times: float
    method: str | None
    where: object
    hits: int = 0


class Proxy(ThreadingHTTPServer):
    """Delays each request by `latency` seconds. With an `ssl.SSLContext` as `tls`, it serves HTTPS."""

    request_queue_size = 128

    def __init__(self, upstream_port, latency=0.0, tls=None):
        # A socket keeps its port while it does not listen only if it has asked for that very port.
        with socket.socket() as finder:
            finder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            finder.bind(("127.0.0.1", 0))
            super().__init__(finder.getsockname(), Exchange)
        self.idle = set()  # The connections that wait for their next request.
        self.away = None  # The outage that is going on.
        self.writes = self.reads = Throttle()
        self.upstream = upstream_port
        self.latency = latency
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []  # (method, path, headers) of everything that arrived
        self.closing = threading.Event()
        self._rules = []
        self._lock = threading.Lock()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        self._accept_connections()
        return self

    def _accept_connections(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def shutdown_request(self, request):
        self.close_request(request)  # With no shutdown first, which would turn a reset into a plain end.

    def inject(self, fault, times=float("inf"), method=None, where=lambda exchange: True):
        """Apply a fault to the next requests that match. The rule that is returned counts its `hits`."""
        rule = Rule(fault, times, method, where)
        self._rules.append(rule)
        return rule

    def heal(self):
        """Apply no more faults."""
        self._rules = []

    def throttle(self, writes=None, reads=None):
        """Limit the bodies of requests and of responses to so many bytes per second, over all connections."""
        had_limit = self.writes.rate
        self.writes, self.reads = Throttle(writes), Throttle(reads)
        if writes or had_limit:  # A new connection's first bytes come before its handler can set this.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * self.writes.block)
        # Loopback's segments have 64 KiB, so a slow upload would be acknowledged only every few seconds.
        is_slow = self.writes.block < 64 << 10
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _ETHERNET_SEGMENT if is_slow else 0)
        if is_slow:  # Only new connections get that size.
            for connection in list(self.idle):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)

    def begin_outage(self, kind):
        """Be away in one of the ways of `OUTAGES`."""
        assert kind in OUTAGES, kind
        self.end_outage()
        self.away = kind
        if kind == "refused":
            self.shutdown()
            self.socket.shutdown(socket.SHUT_RD)

    def end_outage(self):
        kind, self.away = self.away, None
        if kind == "refused":
            self.server_activate()
            self._accept_connections()

    @contextlib.contextmanager
    def outage(self, kind):
        self.begin_outage(kind)
        try:
            yield
        finally:
            self.end_outage()

    def record(self, exchange):
        """Note a request, and choose its fault: that of the first rule that matches, or `forward`."""
        with self._lock:
            self.requests.append((exchange.command, exchange.path, exchange.headers))
            if kind := self.away:
                return _WHILE_AWAY[kind]
            for rule in self._rules:
                if (
                    rule.hits < rule.times
                    and rule.method in (None, exchange.command)
                    and rule.where(exchange)
                ):
                    rule.hits += 1
                    return rule.fault
        return forward
