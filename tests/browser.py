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
    "--window-size=1100,900",
]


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

    def screenshot(self):
        return base64.b64decode(self._send("GET", "/screenshot"))

    def close(self):
        self._send("DELETE", "")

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
