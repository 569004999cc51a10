"""Headless Chromium, driven through chromedriver's WebDriver protocol on loopback."""

import base64
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest
from helpers import free_port

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1300,900",
]
# WebDriver's characters for the keys that type nothing.
ENTER, TAB, DELETE, SHIFT, CONTROL, ALT = "\ue007", "\ue004", "\ue017", "\ue008", "\ue009", "\ue00a"
UP, RIGHT, DOWN = "\ue013", "\ue014", "\ue015"


class Browser:
    def __init__(self, port, capabilities):
        self._port, self._session = port, ""
        _wait(lambda: self._send("GET", "/status")["ready"], "chromedriver")
        started = self._send("POST", "/session", capabilities={"alwaysMatch": capabilities})
        self._session = f"/session/{started['sessionId']}"

    def open(self, path):
        self._send("POST", "/url", url=path.resolve().as_uri())

    def value(self, expression):
        return self._send("POST", "/execute/sync", script=f"return {expression}", args=[])

    def wait_for(self, expression):
        _wait(lambda: self.value(expression), expression)

    def click(self, selector):
        self._send("POST", f"{self._element(selector)}/click")

    def tap(self, selector, times=1, pointer="mouse", milliseconds=0):
        """Click with the "mouse" or by "touch", in the element's middle, whatever lies on top."""
        node = f"document.querySelector({json.dumps(selector)})"
        box = self.value(f"{node}.scrollIntoView({{block: 'nearest'}}), {node}.getBoundingClientRect()")
        x, y = round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        clicks = [down, {"type": "pause", "duration": milliseconds}, up] * times
        self._point(pointer, [{"type": "pointerMove", "x": x, "y": y, "duration": 0}, *clicks])

    def answer(self, yes):
        """Answer the page's question, and return it."""
        question = self._send("GET", "/alert/text")
        self._send("POST", "/alert/accept" if yes else "/alert/dismiss")
        return question

    def reload(self):
        self._send("POST", "/refresh")

    def press(self, keys, holding=""):
        """Press the keys one after another, on whatever has the focus."""
        strokes = [(kind, key) for key in keys for kind in ("keyDown", "keyUp")]
        self._keys([*(("keyDown", key) for key in holding), *strokes, *(("keyUp", key) for key in holding)])

    def fill(self, selector, text):
        """Type over the text of a field."""
        self.value(f"document.querySelector({json.dumps(selector)}).focus()")
        self.press("a", holding=CONTROL)
        self.press(text)

    def drag(self, selector, pixels, pointer="mouse", holding=""):
        """Drag an element to the right in two moves, with the "mouse" or by "touch"."""
        box = self.value(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect()")
        x, y = round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)
        first, *rest = (
            {"type": "pointerMove", "x": x + round(pixels * part), "y": y} for part in (0, 0.5, 1)
        )
        actions = [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}]
        self._keys(("keyDown", key) for key in holding)
        self._point(pointer, actions)
        self._keys(("keyUp", key) for key in holding)

    def download(self, selector, file):
        """Click an element, and wait for the download of `file`."""
        self.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(file.parent))
        self.click(selector)
        _wait(lambda: file.exists() and file.stat().st_size, file)
        return file

    def upload(self, selector, file):
        self._send("POST", f"{self._element(selector)}/value", text=str(file))

    def devtools(self, command, **parameters):
        return self._send("POST", "/goog/cdp/execute", cmd=command, params=parameters)

    def screenshot(self):
        return base64.b64decode(self._send("GET", "/screenshot"))

    def close(self):
        self._send("DELETE", "")

    def _point(self, pointer, actions):
        source = {"type": "pointer", "id": pointer, "parameters": {"pointerType": pointer}}
        self._send("POST", "/actions", actions=[source | {"actions": actions}])

    def _keys(self, strokes):
        if actions := [{"type": kind, "value": key} for kind, key in strokes]:
            self._send("POST", "/actions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def _element(self, selector):
        [element] = self._send("POST", "/element", using="css selector", value=selector).values()
        return f"/element/{element}"

    def _send(self, method, path, **body):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        connection.request(method, self._session + path, json.dumps(body) if method == "POST" else None)
        with connection.getresponse() as response:
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value


@contextmanager
def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # its sandbox refuses to start as root
    options = {"binary": program, "args": _FLAGS + ["--no-sandbox"] * as_root}
    port = free_port()
    with subprocess.Popen([driver, f"--port={port}", "--silent"]) as process:
        try:
            browser = Browser(port, {"goog:chromeOptions": options})
            try:
                yield browser
            finally:
                browser.close()
        finally:
            process.terminate()


def _wait(condition, what):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError(what)
