"""A child process that runs the jobs it is sent, one after another."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection

from bench._src.process import interim, python
from bench._src.process.finding import Finding, Result

OUTPUT_TAIL = 2000  # Bytes kept of what a child printed before it crashed or hung.


class Child:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.jobs = 0  # Started so far.
        self._pipe, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it.)
        self.interim: object = None  # The last that the running job sent.
        with theirs:
            self._process = subprocess.Popen(
                python.command(__name__, str(theirs.fileno())),
                env=python.environment(env),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def start(self, job: Callable[[], Finding]) -> None:
        self.jobs, self.interim = self.jobs + 1, None
        with contextlib.suppress(ConnectionError):  # `finding` reports the death.
            self._pipe.send(job)

    def finding(self, wait_s: float) -> Finding | None:
        """What the job found, or None if it is still running."""
        try:
            while self._pipe.poll(wait_s):
                if not isinstance(message := self._pipe.recv(), interim.Interim):
                    return message
                self.interim = message.value
            return None
        except (EOFError, ConnectionError):
            return Finding(Result.CRASHED, f"the process died with status {self._end()}\n{self.output()}")

    def output(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), OUTPUT_TAIL, max(0, size - OUTPUT_TAIL))
        return tail.decode(errors="replace")

    def close(self) -> None:
        self._end()
        self._pipe.close()
        self._output.close()

    def _end(self) -> int | None:
        if self._process.returncode is None:
            # The whole group, which includes a sanitizer and its target. macOS refuses if all are dead.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # The driver can hold on to a process.
                self._process.wait(5)
        return self._process.returncode


def serve(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)  # The parent must see it close when this process dies.
    interim.to_parent = pipe
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    while True:
        run = pipe.recv()
        try:
            pipe.send(run())
        except Exception as error:
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:OUTPUT_TAIL]
            pipe.send(Finding(Result.CRASHED, f"{summary}\n{traceback.format_exc()[-OUTPUT_TAIL:]}"))


def _end_with_parent(parent: int) -> None:
    """A parent that is killed outright cannot end this process, which may be holding the GPU."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
