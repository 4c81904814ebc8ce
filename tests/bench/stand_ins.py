"""Tasks that a child process can import quickly, and faulty subjects."""

import json
import os
import subprocess
import time

from bench._src.process import interim
from bench._src.process.finding import Finding, Result


def passes():
    return Finding(Result.PASSED, str(os.getpid()))


def hangs(fifo=None):
    if fifo:
        with fifo.open("w") as output:
            subprocess.Popen(["sh", "-c", "echo alive; exec sleep 3600"], stdout=output)
    time.sleep(3600)


def aborts():
    print("bad TMA descriptor")
    os._exit(134)


def raises():
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")


def sends(value, then):
    interim.send(value)
    return then()


def reads_record(path):
    return Finding(
        Result.PASSED, ",".join(check["result"] for check in json.loads(path.read_text())["checks"])
    )


def window_off_by_one(*args, window_size, **options):
    import jax_attn

    return jax_attn.paged_attention(*args, window_size=(window_size[0] + 1, 0), **options)
