"""Run a graph through its ops' NumPy references, as an oracle for passes and for the lowering."""

import numpy as np

from ipusim.passes.regions.close import close_regions


def interpret(graph, inputs):
    """For graphs that update nothing. Returns the outputs by name."""
    close_regions(graph)
    arrays = {value: value.data.load() for value in graph.values.values() if value.data}
    arrays.update({value: np.asarray(inputs[value.name], value.dtype) for value in graph.inputs})
    for node in graph.sorted():
        with np.errstate(all="ignore"):
            results = node.op.reference(*(arrays[x] for x in node.inputs))
        results = results if isinstance(results, tuple | list) else [results]
        for value, array in zip(node.outputs, results, strict=True):
            arrays[value] = np.asarray(array)
            assert (arrays[value].dtype, arrays[value].shape) == (value.dtype, value.shape), node
    return {name: arrays[value] for name, value in graph.outputs.items()}
