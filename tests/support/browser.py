"""Headless Chromium, driven over a pipe. It opens only files, and can resolve no host."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

import pytest

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-extensions --disable-dev-shm-usage --no-proxy-server
--remote-debugging-pipe""".split()  # noqa: SIM905
_ON_3_AND_4 = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]


class Browser:
    def __init__(self, process):
        self._process, self._numbers, self._unread, self._session = process, itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **parameters):
        request = {"id": next(self._numbers), "method": method, "params": parameters} | self._session
        os.write(self._process.stdin.fileno(), json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path, width=1060):
        size = {"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while self.evaluate("document.readyState + location.protocol") != "completefile:":
            pass

    def evaluate(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def _receive(self):
        while b"\0" not in self._unread:
            more = os.read(self._process.stdout.fileno(), 1 << 16)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        if "method" in (message := json.loads(text)):
            self.events.append(message)
        return message


@contextlib.contextmanager
def chromium(folder):
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    flags = [*_FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # It won't start as root otherwise.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*_ON_3_AND_4, program, *flags], start_new_session=True, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
