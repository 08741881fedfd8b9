"""Runs one function over many seeds in worker processes, any of which may crash or hang."""

import contextlib
import fcntl
import multiprocessing
import signal
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

Row = dict[str, Any]
Task = Callable[[int], Row]

PATIENCE_SECONDS = 90


class Turns:
    """Lets one worker at a time use the device. The system releases the lock of one that dies."""

    def __init__(self, path: str) -> None:
        self._path = path

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with open(self._path) as file:
            # Waiting for another worker is not hanging.
            remaining = signal.alarm(0)
            fcntl.flock(file, fcntl.LOCK_EX)
            signal.alarm(remaining)
            yield


def serve(prepare: Callable[[Turns], Task], turns: Turns, parent: Connection) -> None:
    task = prepare(turns)
    with contextlib.suppress(EOFError):
        while True:
            seed = parent.recv()
            # With no handler, the alarm ends the process wherever it is stuck.
            signal.alarm(PATIENCE_SECONDS)
            row = task(seed)
            signal.alarm(0)
            parent.send(row)


def run(prepare: Callable[[Turns], Task], seeds: Iterator[int], jobs: int) -> Iterator[tuple[int, Row]]:
    """Each seed's row, as it arrives. A worker is replaced if it dies, or if its row says `poisoned`."""
    context = multiprocessing.get_context("spawn")
    busy: dict[Any, tuple[Any, int]] = {}
    retired: list[Any] = []

    with tempfile.NamedTemporaryFile() as lock:

        def start(seed: int | None) -> None:
            if seed is not None:
                pipe, theirs = context.Pipe()
                process = context.Process(target=serve, args=(prepare, Turns(lock.name), theirs), daemon=True)
                pipe.send(seed)
                process.start()
                theirs.close()
                busy[pipe] = process, seed

        for _ in range(jobs):
            start(next(seeds, None))
        while busy:
            for pipe in wait(list(busy)):
                process, seed = busy.pop(pipe)
                try:
                    row = pipe.recv()
                except (EOFError, OSError):
                    process.join()
                    hung = process.exitcode == -signal.SIGALRM
                    row = {"failed": "timed out" if hung else f"exit status {process.exitcode}", "poisoned": True}
                following = next(seeds, None)
                if row.pop("poisoned", False) or following is None:
                    pipe.close()
                    retired.append(process)
                    start(following)
                else:
                    # A worker that has just died is noticed when its answer is due.
                    with contextlib.suppress(OSError):
                        pipe.send(following)
                    busy[pipe] = process, following
                yield seed, row
    for process in retired:
        process.join(timeout=2)
        process.kill()
