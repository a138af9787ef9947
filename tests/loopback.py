"""A folder served on loopback, to HTTP and to unsigned S3 clients, with the faults of a real server on demand."""

import random
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

# "cut" promises more than it sends; "short" sends half and says so; "page" is a proxy's error page with status 200.
FAULTS = (500, 503, 429, 404, 403, "reset", "cut", "short", "page")


def one_in_ten(seed=0):
    rng = random.Random(seed)
    return lambda key: rng.choice(FAULTS) if rng.random() < 0.1 else None


class Archive(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.delay = lambda key: None, 0.0
        self.log = []  # (method, key, outcome)
        self.busy, self.most_busy, self.lock = 0, 0, threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed on purpose."""

    def delivered(self):
        """How often each object of a shot was sent whole."""
        return Counter(key for _, key, outcome in list(self.log) if outcome == 200 and not key.endswith(".csv"))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, key = self.server, unquote(self.path).lstrip("/")
        with server.lock:
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
            fault = server.fault(key)
        time.sleep(1.5 if fault == "hang" else server.delay)
        with server.lock:
            server.busy -= 1
        file = server.folder / key
        outcome = fault or (404 if not file.is_file() else 206 if self.headers["Range"] else 200)
        server.log.append((self.command, key, outcome))
        if outcome in ("reset", "hang"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        if isinstance(outcome, int) and outcome >= 400:
            code = {404: "NoSuchKey", 403: "AccessDenied", 500: "InternalError"}.get(outcome, "SlowDown")
            self.reply(outcome, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())
        elif not file.is_file():
            self.reply(500, b"")
        else:
            data = file.read_bytes()
            half = data[: len(data) // 2]
            body = {206: data[:8], "cut": half, "short": half, "page": b"<html>Back soon</html>"}.get(outcome, data)
            self.close_connection = outcome == "cut"
            self.reply(206 if outcome == 206 else 200, body, len(data) if outcome == "cut" else None)

    do_HEAD = do_GET

    def reply(self, status, body, length=None):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *args):
        pass
