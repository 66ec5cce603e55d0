"""Whatever is done to a valid model, compiling and running it gives a result or an ipusim.Error."""

import random
import warnings

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

import ipusim
from ipusim.onnx_io import converters  # noqa: F401
from ipusim.onnx_io.nodes import at_any_depth
from ipusim.onnx_io.registry import CONVERTERS
from tests.support import graph_cases
from tests.support.onnx_models import SMALL, one_node
from tests.support.operator_cases import CASES

INTEGERS = (-(2**63), -7, -2, -1, 0, 0, 1, 1, 2, 3, 4, 9, 2**31, 2**40, 2**63 - 1)
FLOATS = (-np.inf, -1.0, 0.0, 1e-30, 0.5, 3.0, 1e30, np.inf, np.nan)
MOST_RUN = 2**20  # elements of a tensor; a larger model is only profiled

MODELS = [one_node(*each.values[:2], **each.values[2])[0] for each in CASES]
MODELS += [model for model, _ in graph_cases.ALL.values()] * 4


def change_list(r, items, choices):
    match r.randrange(4):
        case 0 if items:
            del items[r.randrange(len(items))]
        case 1:
            items.append(r.choice(choices))
        case _ if items:
            items[r.randrange(len(items))] = r.choice(choices)


def change_attribute(r, model, node):
    known = [x.name for x in node.attribute]
    if onnx.defs.has(node.op_type):
        for name, declared in onnx.defs.get_schema(node.op_type).attributes.items():
            if name not in known and r.random() < 0.3:
                node.attribute.add(name=name, type=declared.type.value)
    if node.attribute:
        x = r.choice(node.attribute)
        x.i, x.f, x.s = r.choice(INTEGERS), r.choice(FLOATS), r.choice([b"", x.s[1:], x.s * 2])
        change_list(r, x.ints, INTEGERS)
        change_list(r, x.floats, FLOATS)
        x.type = r.choice(AttributeProto.AttributeType.values()) if r.random() < 0.1 else x.type


def drop_attribute(r, model, node):
    if node.attribute:
        del node.attribute[r.randrange(len(node.attribute))]


def rewire(r, model, node):
    names = ["", *(name for each in model.graph.node for name in (*each.input, *each.output))]
    change_list(r, r.choice([node.input, node.input, node.output]), names)


def change_operator(r, model, node):
    node.domain, node.op_type = r.choice(sorted(CONVERTERS))
    model.opset_import.add(domain="ai.graphcore", version=1)


def change_opset(r, model, node):
    model.opset_import[0].version = r.randrange(5, 32)


def change_shape(r, model, node):
    if model.graph.input:
        shape = r.choice(model.graph.input).type.tensor_type.shape
        extents = [each.dim_value for each in shape.dim]
        change_list(r, extents, INTEGERS)
        shape.CopyFrom(onnx.TensorShapeProto(dim=[{"dim_value": n} for n in extents]))


def change_dtype(r, model, node):
    code = r.randrange(30)
    for x in model.graph.input:
        if r.random() < 0.7:
            x.type.tensor_type.elem_type = code


def change_initializer(r, model, node):
    if model.graph.initializer:
        tensor = r.choice(model.graph.initializer)
        array = numpy_helper.to_array(tensor)
        numbers = array.ravel().tolist()
        change_list(r, numbers, FLOATS if array.dtype.kind == "f" else INTEGERS)
        dtype = r.choice([array.dtype] * 4 + ["f4", "i8", "u1", "?"])
        changed = np.array(numbers).astype(dtype).reshape(array.shape if len(numbers) == array.size else -1)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))


CHANGES = [change_attribute, change_shape] * 3 + [change_initializer, change_dtype] * 2
CHANGES += [drop_attribute, rewire, change_operator, change_opset]


def mutant(seed):
    r, model = random.Random(seed), onnx.ModelProto()
    model.CopyFrom(r.choice(MODELS))
    if r.random() < 0.15:
        contents = bytearray(model.SerializeToString())
        for _ in range(r.randint(1, 3)):
            contents[r.randrange(len(contents))] = r.choice([r.randrange(256), r.randrange(8)])
        return bytes(contents)
    nodes = list(at_any_depth([*model.graph.node, *(node for f in model.functions for node in f.node)]))
    for _ in range(r.choice([1, 1, 2, 3])):
        r.choice(CHANGES)(r, model, r.choice(nodes))
    return model.SerializeToString()


def survives(seed, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path.write_bytes(mutant(seed))
        try:
            model = ipusim.compile(path, target=SMALL, precision=[None, None, "half"][seed % 3])
            model.profile()
            if all(np.prod([n or 1 for n in x.shape]) < MOST_RUN for x in model.graph.values.values()):
                model.run(model.sample_inputs(), mode=["buffers", "tiles"][seed % 2])
        except ipusim.Error:
            return False
    return True


def test_a_mutant_runs_or_is_refused(tmp_path):
    outcomes = [survives(seed, tmp_path / "mutant.onnx") for seed in range(300)]
    assert 0.1 < np.mean(outcomes) < 0.9
