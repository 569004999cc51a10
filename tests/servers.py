"""Servers on loopback: MLflow's, and a file server that can misbehave and also answers as S3 does."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import urlsplit

import requests
from cluster.cluster_jobs import Job
from helpers import BIN, free_port


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        server.requests.append((self.command, self.path, dict(self.headers)))
        fault = server.fault(next(server.numbers), path)
        if fault == "stall":
            server.stopping.wait()
        if fault in ("hang up", "stall"):
            self.close_connection = True
        elif isinstance(fault, int):
            self._answer(fault)
        elif "list-type=2" in self.path:
            self._answer(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        elif (server.root / path[1:]).is_file():
            self._send_file((server.root / path[1:]).read_bytes(), cut=fault == "cut")
        else:
            self._answer(404)

    do_HEAD = do_GET

    def _send_file(self, content, cut):
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (span and self.server.ranges):
            return self._answer(200, content, cut=cut)
        first = int(span[1])
        part = content[first : int(span[2] or len(content)) + 1]
        headers = {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"}
        return self._answer(206, part, headers, cut) if part else self._answer(416)

    def _answer(self, status, body=b"", headers=None, cut=False):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
            self.close_connection |= cut

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def serve(root, fault=lambda number, path: None, ranges=True):
    """`fault` decides each request's fate: None, a status, "hang up", "stall", or "cut" in mid-body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.fault, server.ranges = root, fault, ranges
        server.requests, server.numbers, server.stopping = [], count(), threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()


@contextmanager
def mlflow_server(*words, folder, env):
    """Start one of MLflow's servers in a new folder, and give its URL once it answers."""
    folder.mkdir()
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def answers():
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=60).ok

    flags = ("--host", "127.0.0.1", "--port", port, "--workers", 1)
    with Job(BIN / "mlflow", *words, *flags, log=folder / "log", env=env, cwd=folder) as job:
        job.wait_until(answers, pause=0.2)
        yield url
