"""A call of a subgraph."""

from ipusim.dtypes import Array
from ipusim.ir import Graph, Op, ShapeError, Type, op


@op
class Call(Op):
    """The outputs of `callee` on these inputs, both in order. It is inlined before it is differentiated."""

    callee: Graph

    def infer(self, *arguments: Type) -> list[Type]:
        if list(arguments) != (wanted := [x.type for x in self.callee.inputs]):
            raise ShapeError(f"the subgraph {self.callee.name!r} takes {wanted}, not {list(arguments)}")
        return [y.type for y in self.callee.outputs.values()]

    def reference(self, *arguments: Array) -> tuple[Array, ...]:
        arrays = {x: x.data.load() for x in self.callee.values.values() if x.data}
        arrays.update(zip(self.callee.inputs, arguments, strict=True))
        for node in self.callee.sorted():
            results = node.op.output_arrays([arrays[x] for x in node.inputs])
            arrays.update(zip(node.outputs, results, strict=True))
        return tuple(arrays[y] for y in self.callee.outputs.values())

    def may_overwrite_parameter(self, index: int) -> bool:
        return True  # each call copies its arguments in

    def input_ipu(self, index: int) -> int | None:
        return self.callee.inputs[index].ipu

    def output_ipu(self, index: int) -> int | None:
        return list(self.callee.outputs.values())[index].ipu
