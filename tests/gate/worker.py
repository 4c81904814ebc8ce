"""Calls a function in a lasting child process that has a given JAX and its CUDA plugin."""

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection

from tests.gate import environments

LIMIT = 300  # seconds. Mosaic GPU's search for layouts can run for ever.


class Died(Exception):
    """The child crashed or ran out of time. The next call starts another."""


class Worker:
    def __init__(self, jax, **variables):
        self.connection, theirs = multiprocessing.Pipe()
        self.output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [environments.python(jax), "-m", __spec__.name, str(theirs.fileno())],
            env=os.environ | _variables() | variables,
            cwd=environments.ROOT,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
        )
        theirs.close()

    def call(self, function, /, *args, limit=LIMIT, **kwargs):
        request = pickle.dumps((function, args, kwargs))
        try:
            self.connection.send((limit, request))
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            cause = f"took over {limit} s" if status == -signal.SIGALRM else f"ended with status {status}"
            raise Died(f"{function.__name__} {cause}\n{self._printed()[-4000:]}") from None
        except BaseException:  # An interruption. The answer would go to the next call.
            self.close()
            raise
        sys.stderr.write(self._printed())
        if error:
            raise error
        return result

    def close(self):
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self.output.close()

    def _printed(self):
        self.output.seek(0)
        text = self.output.read()
        self.output.seek(0)
        self.output.truncate()
        return text


_WORKERS = {}


def call(jax, function, /, *args, limit=LIMIT, **kwargs):
    """`function` must be a module's own. What it raises is raised here, and what it prints goes to stderr."""
    if jax not in _WORKERS or _WORKERS[jax].process.poll() is not None:
        _WORKERS[jax] = Worker(jax)
        atexit.register(_WORKERS[jax].close)
    return _WORKERS[jax].call(function, *args, limit=limit, **kwargs)


def dismiss():
    """Frees their memory. The next call starts another."""
    for each in _WORKERS.values():
        each.close()


def _variables():
    return {
        "JAX_PLATFORMS": "cpu",  # The CUDA plugin then loads without a driver.
        "PYTHONPATH": str(environments.ROOT),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "False",
        "PYTHONUNBUFFERED": "1",
        # Mosaic GPU takes the first ptxas on PATH, before any from pip.
        "PATH": f"{environments.ROOT / 'tests/gate/bin'}:{os.environ['PATH']}",
        "GATE_PTXAS": str(environments.ptxas(environments.ASSEMBLERS[-1])),
    }


def _answer(request):
    try:
        function, args, kwargs = pickle.loads(request)
        return pickle.dumps((function(*args, **kwargs), None))
    except BaseException as error:  # pytest's outcomes are not Exceptions.
        story = traceback.format_exc()
        error.add_note(f"In the worker:\n{story}")
        try:
            pickle.loads(answer := pickle.dumps((None, error)))
        except Exception:
            return pickle.dumps((None, RuntimeError(story)))
        return answer


def _serve(connection):
    while True:
        try:
            limit, request = connection.recv()
        except EOFError:
            return
        signal.alarm(limit)  # Unhandled, it ends the process even inside the compiler, or as an orphan.
        answer = _answer(request)
        signal.alarm(0)
        connection.send_bytes(answer)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in ../conftest.py
    _serve(Connection(int(sys.argv[1])))
