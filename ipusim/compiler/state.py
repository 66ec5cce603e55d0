"""Which tensors are state: the inputs of the option `state`, a model's buffers, and running statistics.

State changes once for each micro-batch, in order, even under recomputation. In half it is rounded to nearest,
except that running statistics are rounded as weights are. Anchoring an input that is state gives its old
value, whereas anchoring its output or a buffer gives the new one.
"""

from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.training import frozen_names
from ipusim.errors import Error, unknown
from ipusim.ir import Data, Graph, Role, Value
from ipusim.passes.state.declare import keep_as_state
from ipusim.passes.state.statistics import after_averages, take_running_averages


def declare_state(graph: Graph, model: Model, options: Options) -> None:
    averages, frozen = take_running_averages(graph), frozen_names(graph, model, options)
    carried = {x: _next_value(graph, x, options.state[x.name]) for x in _zeroed_inputs(graph, options)}
    buffers = {graph.value(name): graph.outputs[output] for name, output in model.state.items()}
    for name in {*model.state.values(), *options.state.values()}.difference(options.returns):
        del graph.outputs[name]
    buffers = {x: new for x, new in buffers.items() if x.name not in frozen}
    for x, nodes in averages.items():
        if options.optimizer and x.name not in frozen:
            buffers[x] = after_averages(graph, x, nodes)
    for x, new in buffers.items():
        x.file_dtype = x.dtype if x.initializer else None
        if x.name in options.returns:  # like a weight, it shows its update
            graph.outputs.setdefault(x.name, new)
    for x, new in (carried | buffers).items():
        keep_as_state(graph, x, new)


def _zeroed_inputs(graph: Graph, options: Options) -> list[Value]:
    inputs = {x.name: x for x in graph.inputs}
    for name in options.state:
        if name in graph.values and graph.values[name].initializer:
            raise Error(f"{name!r} has an initialiser, so it is compiled in; state is for inputs without one")
        if name not in inputs:
            raise unknown("input for state", name, inputs)
        x = inputs[name]
        x.role, x.data = Role.VARIABLE, Data.zeros(x.type)
    return [inputs[name] for name in options.state]


def _next_value(graph: Graph, x: Value, output: str) -> Value:
    if output not in graph.outputs:
        raise unknown(f"output for the state {x.name!r}", output, graph.outputs)
    if (new := graph.outputs[output]).type != x.type:
        raise Error(
            f"the state {x.name!r} is {x.type}, but the output {output!r} is {new.type}; state keeps its "
            "shape and dtype, so a cache needs its full length from the start, and a position to write at"
        )
    return new
