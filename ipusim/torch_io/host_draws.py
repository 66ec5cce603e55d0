"""Refuse a `forward` that draws from `random` or NumPy, since what it drew would be compiled in."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias, TypeVar

import numpy as np

from ipusim.errors import Error

Watch: TypeAlias = Callable[[], AbstractContextManager[None]]
T = TypeVar("T")

_REFUSAL = "forward draws from `random` or NumPy, so every run would get the same; use torch.rand"


class _SomeThreadDrew(Error):
    """Some thread drew from `random`. It may have been another, such as an event loop's."""


def without_draws(attempt: Callable[[Watch], T]) -> T:
    """`attempt` calls `forward` within the watch that it is given."""
    try:
        return attempt(_by_states)
    except _SomeThreadDrew:
        return attempt(_by_calls)


@contextmanager
def _by_states() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    yield
    if pickle.dumps(np.random.get_state()) != pickle.dumps(numpys):
        np.random.set_state(numpys)
        raise Error(_REFUSAL)
    if random.getstate() != pythons:
        raise _SomeThreadDrew


@contextmanager
def _by_calls() -> Iterator[None]:
    """It sees this thread alone, but slows every call."""

    drew, previous = False, sys.getprofile()

    def called(frame: object, event: str, function: object) -> None:
        nonlocal drew
        drew = drew or (event == "c_call" and getattr(function, "__self__", None) is random._inst)

    sys.setprofile(called)
    try:
        yield
    finally:
        sys.setprofile(previous)
    if drew:
        raise Error(_REFUSAL)
