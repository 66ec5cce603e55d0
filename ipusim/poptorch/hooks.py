"""Functions that a script has called round every compilation."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from torch.utils.hooks import RemovableHandle

Hook: TypeAlias = Callable[[], object]

_BEFORE, _AFTER = OrderedDict[int, Hook](), OrderedDict[int, Hook]()


def registerPreCompileHook(hook: Hook) -> RemovableHandle:
    return _register(_BEFORE, hook)


def registerPostCompileHook(hook: Hook) -> RemovableHandle:
    return _register(_AFTER, hook)


@contextmanager
def compiling() -> Iterator[None]:
    for hook in list(_BEFORE.values()):
        hook()
    yield
    for hook in list(_AFTER.values()):
        hook()


def _register(hooks: OrderedDict[int, Hook], hook: Hook) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"a hook must be callable, unlike {hook!r}")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
