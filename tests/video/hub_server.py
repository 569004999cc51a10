"""A loopback server that answers as the Hugging Face hub does. A model whose name has "gated" in it is."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.cache, self.requests = root / "hub", root / "cache", []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def folder(self, name, commit=COMMIT):
        """Where to save a model's files. The commit that sorts last is the main branch."""
        return self.root / name / commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        asked = re.match(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/(\w+)/?([^?]*)", self.path)
        if not asked or not (commits := sorted((self.server.root / asked[1]).glob("*"))):
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        name, kind, revision, file = asked.groups()
        folder = commits[-1] if revision == "main" else self.server.folder(name, revision)
        if not folder.exists():
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self._answer(200, {}, json.dumps({"id": name, "sha": folder.name}).encode())
        if kind == "tree":
            files = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": _oid(path)}
                for path in folder.iterdir()
            ]
            return self._answer(200, {}, json.dumps(files).encode())
        if "gated" in name:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        headers = {"ETag": _oid(folder / file), "X-Repo-Commit": folder.name}
        return self._answer(200, headers, (folder / file).read_bytes())

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()
