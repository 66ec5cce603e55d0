"""Who owns the cores, and which instructions they use.

Our pool runs every kernel, and matmuls as blocks on a single-threaded BLAS. A threaded BLAS beside it
would keep the cores spinning between matmuls, when the other kernels need them.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from ipusim.kernels import _native

_lock = threading.Lock()
_holders = 0
_blas_limit = ExitStack()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def configure() -> None:
    """Applies IPUSIM_THREADS and IPUSIM_ISA. The defaults are every core we may use and the best set."""
    _native.configure(_available_cores())


@contextmanager
def cores() -> Iterator[None]:
    """Held around a run. BLAS gets its threads back when the last holder, on any thread, leaves."""
    global _holders
    with _lock:
        if _holders == 0:
            configure()
            _blas_limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _blas_limit.close()


@cache
def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()  # finding the loaded libraries takes a millisecond
