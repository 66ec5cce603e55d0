"""The alias analysis against NumPy's own idea of shared memory, and the verifier against planted faults."""

import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.ir import Builder, Context, Data, Graph, Op, Type, aliases, op, registry, verify
from ipusim.ir.verify import InvalidGraph
from ipusim.passes.inplace.in_place import in_place
from ipusim.passes.training.ordering import order_updates

SQUARE = Type(FLOAT, (4, 4))


def start():
    b = Builder()
    return b, b.input("x", SQUARE), b.variable("w", SQUARE, Data.of(np.ones((4, 4), FLOAT)))


def overwriting(b, x):
    y = b.named("writer")(ops.Neg(), x)
    y.producer.overwrites = 0
    return y


@pytest.mark.parametrize("seed", range(20))
def test_values_have_one_owner_just_if_their_arrays_share_memory(seed):
    random = np.random.default_rng(seed)
    b, x, w = start()
    arrays = {x: np.ones((4, 4)), w: np.ones((4, 4))}
    contents = {x: x, w: w}  # the value that last wrote what each holds
    for _ in range(15):
        source = list(arrays)[random.integers(len(arrays))]
        match random.integers(3):
            case 0:
                y = b(ops.Transpose((1, 0)), source)
                arrays[y], contents[y] = arrays[source].T, contents[source]
            case 1:
                y = b(ops.Neg(), source)
                arrays[y], contents[y] = -arrays[source], y
            case _:
                y = overwriting(b, source)
                arrays[y], contents[y] = np.negative(arrays[source], out=arrays[source]), y
    for one in arrays:
        sharing = {other for other in arrays if np.shares_memory(arrays[one], arrays[other])}
        assert {other for other in arrays if aliases.owner(other) is aliases.owner(one)} == sharing
        assert set(aliases.overlapping(one)) == {y for y in arrays if contents[y] is contents[one]}
        overwrites = {y.producer for y in sharing if y.producer and y.producer.overwrites is not None}
        assert set(aliases.writers(aliases.owner(one))) == overwrites


def test_a_concatenation_overlaps_its_parts_but_they_do_not_overlap_each_other():
    b, x, w = start()
    joined = b(ops.Concat(0), x, w)
    assert aliases.owners(joined) == [x, w] and aliases.owner(joined) is joined
    assert set(aliases.overlapping(joined)) == {x, w, joined}
    assert set(aliases.overlapping(x)) == {x, joined}


@pytest.mark.parametrize("view", [ops.Identity(), ops.Transpose((1, 0)), ops.Concat(0)])
def test_the_verifier_wants_each_reader_before_an_overwrite(view):
    b, x, _ = start()
    read, negated = b.named("reader")(ops.Exp(), b(view, x)), overwriting(b, x)
    graph = b.finish(read, negated)
    with pytest.raises(InvalidGraph, match=r"'writer' overwrites %x.*'reader' may not have read"):
        verify(graph)
    graph.constrain(read.producer, negated.producer)
    verify(graph)


def test_the_verifier_refuses_to_lose_an_output_or_a_weight():
    b, x, _ = start()
    with pytest.raises(InvalidGraph, match="must outlast"):
        verify(b.finish(overwriting(b, x), b(ops.Identity(), x)))
    b, _, w = start()
    with pytest.raises(InvalidGraph, match=r"%w.*must outlast"):
        verify(b.finish(overwriting(b, b(ops.Identity(), w))))


def test_the_verifier_sees_a_lost_constraint_on_an_update():
    b, x, w = start()
    product = b.named("reader")(ops.MatMul(), x, b(ops.Transpose((1, 0)), w))
    later = b.with_settings(context=Context.ACCUMULATE_OUTER)(ops.Exp(), w)  # is meant to see the new value
    update = b.node(ops.AccumulatorZero(), w)
    graph = b.finish(product, later)
    order_updates(graph)
    verify(graph)
    del update.after[product.producer], product.producer.before[update]
    with pytest.raises(InvalidGraph, match="'reader' may not have read"):
        verify(graph)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_region_overwrites_only_the_parameters_that_its_op_copies(is_copied, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", [])

    @op
    class Apply(Op):
        body: Graph

        def infer(self, x):
            return x

        def may_overwrite_parameter(self, index):
            return is_copied

    inner = Builder(Graph("body"))
    negated = inner(ops.Neg(), inner.input("a", SQUARE))
    b, x, _ = start()
    graph = b.finish(b(Apply(inner.finish(negated)), x))
    in_place(graph)
    assert negated.producer.overwrites == (0 if is_copied else None)
    verify(graph)
    if not is_copied:
        negated.producer.overwrites = 0
        with pytest.raises(InvalidGraph, match=r"lends %a.*overwrites it"):
            verify(graph)
