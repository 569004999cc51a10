"""Running pycocoevalcap's Java programs so that a failure is an error, never a hang."""

import os
import selectors
import shutil
import subprocess
from collections.abc import Sequence
from importlib.resources import files

from eventcap.core.distributed.stopping import shielding_children
from eventcap.core.errors import EventcapError, counted

INSTALL_JAVA = "Install Java with `apt install default-jre-headless` or `conda install conda-forge::openjdk`."

# The user's locale would otherwise decide how words are lower-cased and numbers written.
_FIXED_LOCALE = ("-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8")
# Java keeps a performance file in /tmp, and would print warnings about it among the program's answers.
_NO_FILES = ("-XX:-UsePerfData",)
_PATIENCE_SECONDS = 300
_PIPE_BYTES = 2**16


def java_available() -> bool:
    return shutil.which("java") is not None


def jar(folder: str, name: str) -> str:
    """The path of a jar that pycocoevalcap ships."""
    return str(files("pycocoevalcap") / folder / name)


class JavaProcess:
    """A Java program that answers each line of its input with one line."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._name = name
        self._error_output = b""
        pipe = subprocess.PIPE
        command = ["java", "-Xrs", *_FIXED_LOCALE, *_NO_FILES, *arguments]  # -Xrs leaves the signals blocked
        try:
            with shielding_children():  # a job that is asked to stop still has to finish its validation
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise EventcapError(f"Cannot start Java for {name}: {error.strerror}. {INSTALL_JAVA}") from None
        java = self._process
        assert java.stdin and java.stdout and java.stderr
        self._stdin, self._stdout, self._stderr = java.stdin, java.stdout, java.stderr
        os.set_blocking(self._stdin.fileno(), False)

    def ask(self, lines: Sequence[str], *, last: bool = False) -> list[str]:
        """Send the lines while reading the answers. `last` ends the input, for a program that buffers."""
        unsent = memoryview("".join(f"{line}\n" for line in lines).encode())
        received, answered, silent_seconds = bytearray(), 0, 0
        with selectors.DefaultSelector() as pipes:
            pipes.register(self._stdin, selectors.EVENT_WRITE)
            pipes.register(self._stdout, selectors.EVENT_READ)
            pipes.register(self._stderr, selectors.EVENT_READ)
            while answered < len(lines):
                if not pipes.get_map():
                    raise self.failure("ended before it had answered")
                # Silence is counted in timeouts, not by the clock, so a suspended job does not look stuck.
                ready = pipes.select(timeout=1)
                silent_seconds = 0 if ready else silent_seconds + 1
                if silent_seconds >= _PATIENCE_SECONDS:
                    raise self.failure(f"gave no answer for {silent_seconds} s")

                for pipe, _ in ready:
                    if pipe.fileobj is self._stdin:
                        unsent = self._send(unsent)
                        if not unsent:
                            pipes.unregister(self._stdin)
                            if last:
                                self._stdin.close()
                    elif not (chunk := os.read(pipe.fd, _PIPE_BYTES)):
                        pipes.unregister(pipe.fileobj)
                    elif pipe.fileobj is self._stdout:
                        received += chunk
                        answered += chunk.count(b"\n")
                    else:
                        self._error_output = (self._error_output + chunk)[-_PIPE_BYTES:]
        if answered > len(lines):
            raise self.failure(f"gave {counted(answered, 'answer')} to {counted(len(lines), 'line')}")
        return received.decode(errors="replace").split("\n")[:-1]

    def failure(self, what: str) -> EventcapError:
        """The error for a program that went wrong, with its last error line that is not a stack frame."""
        lines = self._error_output.decode(errors="replace").splitlines()
        said = [f" It said: {line:.200}" for line in lines if line and not line[0].isspace()]
        return EventcapError(
            f"Java ({self._name}) {what}. Check that `java -version` works, and that 2 GB of memory are "
            f"free.{said[-1] if said else ''}"
        )

    def kill(self) -> None:
        """End the program, which also ends an `ask` that another thread is in."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for pipe in (self._stdin, self._stdout, self._stderr):
            pipe.close()

    def _send(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._stdin.fileno(), unsent[:_PIPE_BYTES]) :]
        except BrokenPipeError:  # Java has exited, which `ask` reports when its output ends
            return unsent[:0]
