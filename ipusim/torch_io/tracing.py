"""The graph of a small function of tensors, such as a decomposition, from its types alone."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ipusim.errors import Error
from ipusim.ir import Type
from ipusim.torch_io.tensors import empty_tensor

# Decompositions end in "prims", which PyTorch runs by calling the ATen operators that they stand for.
_PRIMS_IN_ATEN = {x: x.impl_aten for x in vars(torch._prims).values() if hasattr(x, "impl_aten")}


class _Declined(Exception):
    pass


def traced(function: Callable[..., Any], types: Sequence[Type], what: str) -> fx.GraphModule | None:
    """It has no in-place and no composite operators, and no prims. None if it returns `NotImplemented`."""

    def accepted(*tensors: torch.Tensor) -> Any:
        if (results := function(*tensors)) is NotImplemented:
            raise _Declined
        return list(results) if isinstance(results, tuple) else results  # a named one would be a node

    try:
        with quietly(), FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            fakes = list(map(empty_tensor, types))
            module = make_fx(accepted, _PRIMS_IN_ATEN)(*fakes)
            if any(map(_writes, module.graph.nodes)):
                module = make_fx(dispatch_functionalize(module, FunctionalTensorMode()))(*fakes)
    except _Declined:
        return None
    except Error:
        raise
    except Exception as error:  # whatever the function, or PyTorch under it, raises
        raise Error(f"{what} cannot be captured: {first_line(error)}") from error
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return module


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs what concerns its own developers. Whatever concerns a user is raised."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def first_line(error: BaseException) -> str:
    """PyTorch's messages go on to advise its own developers."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
