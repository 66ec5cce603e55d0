"""Operators that rearrange elements, or pass them on."""

from ipusim import ops
from ipusim.ir import Value
from ipusim.torch_io.registry import TorchBuilder, aten, keep_whole, translates

keep_whole(aten.transpose.int, aten.t, aten.split, aten.unbind.int, aten.stack)


@translates(aten.view.default, aten.reshape, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def reshape(b: TorchBuilder, x: Value, *arguments: object) -> Value:
    return b.reshape(x, b.result.shape)


@translates(aten.expand)
def expand(b: TorchBuilder, x: Value, size: object, *, implicit: bool) -> Value:
    return b.broadcast(x, b.result.shape)


@translates(aten.clone, aten.alias, aten.lift_fresh_copy, aten._to_copy)
def same(b: TorchBuilder, x: Value, **placement: object) -> Value:
    return x


@translates(aten.copy.default)
def copy(b: TorchBuilder, old: Value, new: Value, non_blocking: bool) -> Value:
    return b.broadcast(b.reshape(new, new.shape[max(new.type.rank - old.type.rank, 0) :]), old.shape)


@translates(aten.cat.default)
def cat(b: TorchBuilder, parts: list[Value], dim: int) -> Value:
    if not (filled := [b.cast(x, b.result.dtype) for x in parts if x.type.size]):
        return b.full(b.result.shape, 0, b.result.dtype)
    return b(ops.Concat(b.axis(dim, filled[0])), *filled)
