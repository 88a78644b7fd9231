"""Runs the product with little memory and CPU time, and makes huge inputs at no cost."""

import os
import resource
import subprocess

from tests.support import CLI

MIB = 1 << 20
FAR = 64 << 30
"""A size far past every limit, and past the memory allowed."""
MEMORY, SECONDS = 1024 * MIB, 10


def cap(pid=0):
    resource.prlimit(pid, resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.prlimit(pid, resource.RLIMIT_CPU, (SECONDS, SECONDS))


def capped(*arguments, program=CLI, stdin=subprocess.DEVNULL):
    """The exit status, and all that it printed."""
    done = subprocess.run(
        [*program, *map(str, arguments)],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=cap,
        env=os.environ | {"MALLOC_ARENA_MAX": "1"},  # each arena reserves 64 MiB
    )
    output = done.stdout.decode(errors="replace")
    assert "Traceback" not in output, output[-2000:]
    return done.returncode, output


def sparse(path, size, start=b""):
    """`start`, and then zeros that take no room on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start)
    os.truncate(path, size)
    return path
