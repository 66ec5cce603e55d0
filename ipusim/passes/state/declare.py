"""Make a stored tensor or an input into state."""

from ipusim import ops
from ipusim.ir import Builder, Graph, Role, Settings, Value


def keep_as_state(graph: Graph, x: Value, new: Value) -> None:
    """The work is charged to the node that makes the new value, or else to a reader of the old one."""
    x.role, x.is_state = Role.VARIABLE, True
    b = Builder(graph, x.name)
    if beside := new.producer or next(iter(x.consumers), None) or next(iter(graph), None):
        b = b.like(beside).but(settings=Settings(beside.settings.ipu, beside.settings.stage))
    b(ops.Assign(), x, new, output=f"{x.name}/next")
