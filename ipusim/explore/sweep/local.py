"""Run points on this machine, each in a process of its own. One that dies is tried once more, alone.

A pool would lose all its points when one process died, and could not say which was at fault. A forked process
also inherits the user's own ops and patterns, and the models captured so far, and starts in milliseconds.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from ipusim.compiler.options import Options
from ipusim.explore.sweep.grid import Point
from ipusim.explore.sweep.parcel import Parcel
from ipusim.explore.sweep.point import Result, evaluate


def run_locally(
    parcel: Parcel, tasks: Mapping[Point, Options], jobs: int | None, is_retry: bool = False
) -> Generator[dict[Point, Result], None, None]:
    """Yield no results before the work starts, and then the results as they come."""
    yield {}
    if not may_fork():
        yield from ({point: evaluate(parcel, options)} for point, options in tasks.items())
        return
    jobs = jobs or _cores()
    waiting, died = deque(tasks), {}
    running: dict[Connection, tuple[Point, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                point = waiting.popleft()
                with suppress(Exception):  # the worker will fail likewise, and say why
                    parcel.prepare(tasks[point])
                with _interrupt_deferred():
                    pipe, process = _start(parcel, tasks[point])
                    running[pipe] = point, process
            ready, results = wait(list(running)), {}
            for pipe in [each for each in running if each in ready]:
                point, process = running[pipe]
                result = _receive(pipe, process)
                del running[pipe]
                if result or is_retry:
                    results[point] = result or _death(process)
                else:
                    died[point] = tasks[point]
            yield results
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()
    if died:  # one at a time, since the usual cause is that memory ran out
        yield from run_locally(parcel, died, 1, is_retry=True)


def may_fork() -> bool:
    """Not in the worker of a pool, which is running side by side with others already."""
    return not multiprocessing.current_process().daemon


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that is raised in the hooks round a fork."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


def _start(parcel: Parcel, options: Options) -> tuple[Connection, BaseProcess]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(parcel, options, sender), daemon=True)
    with sender:
        process.start()
    return receiver, process


def _work(parcel: Parcel, options: Options, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this process
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # remove the scratch files
    pipe.send(evaluate(parcel, options))


def _receive(pipe: Connection, process: BaseProcess) -> Result | None:
    with pipe:
        try:
            result: Result | None = pipe.recv()
        except (EOFError, OSError):
            result = None
    process.join()
    return result


def _death(process: BaseProcess) -> Result:
    status = process.exitcode or 0
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    return Result.failure(f"the worker process died twice ({how}); the point may need more memory")
