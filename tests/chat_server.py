"""A stand-in for an OpenAI-compatible chat server, on loopback. It names the colours that it is shown."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def colour_of(picture):
    return ("red", "green", "blue")[np.argmax(picture.getpixel((0, 0)))]


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return 200, {"choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *pictures, text = body["messages"][0]["content"]
        jpegs = [base64.b64decode(each["image_url"]["url"].partition(",")[2]) for each in pictures]
        colours = [colour_of(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs]
        request = body | {"colours": colours, "text": text["text"], "key": self.headers["Authorization"]}
        if "chapter" in request["text"]:
            reply = completion(self.server.title(request))
        else:
            self.server.requests.append(request)
            reply = self.server.reply(request) or completion(f"A {colours[0]} wall.")
        if reply == "drop":
            return
        content = json.dumps(reply[1]).encode()
        self.send_response(reply[0])
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def chat_server(reply=lambda request: None, title=lambda request: request["colours"][0]):
    """`reply` gives a status and a body, or "drop" to close the connection, or None for the usual answer.

    Requests for a chapter's title go to `title` instead, and are not listed in `requests`.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.reply, server.requests, server.url = reply, [], f"http://127.0.0.1:{server.server_port}/v1"
        server.title = title
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
