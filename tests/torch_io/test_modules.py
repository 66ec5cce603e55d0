"""A module's inputs, outputs, weights and buffers, by their names."""

import copy
import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ipusim
from ipusim import extend, ops
from ipusim.torch_io import decomposes, translates
from ipusim.torch_io.capture import settings
from tests.torch_io.eager import SMALL_CHIP, Function, assert_close, assert_runs_alike, assert_trains_alike

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
TRAINING = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.Adam(lr=0.1), "target": SMALL_CHIP}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4))


class Signature(nn.Module):
    def forward(self, x, pair, scale=1, *rest, unused=None, **named):
        return (x - pair[0] * pair[1]["b"]) * scale + sum(rest) + sum(named.values())


def test_inputs_have_the_names_of_forwards_parameters():
    inputs = {"more": X.numpy(), "pair": [X, {"b": X}], "x": X, "scale": 3, "unused": None}
    compiled = ipusim.compile(Signature(), inputs=inputs)
    assert list(compiled.inputs) == ["x", "pair.0", "pair.1.b", "more"]
    other = inputs | {
        "x": X.cos().requires_grad_(),
        "pair": [X.sin(), {"b": X + 1}],
        "more": X.T.contiguous().T,
    }
    assert_close(compiled.run(other)["output"], Signature()(**other))
    flat = {"x": X.tolist(), "pair.0": X, "pair.1.b": X, "more": X}
    assert_close(compiled.run(flat)["output"], (X - X * X) * 3 + X)
    with pytest.raises(ipusim.Error, match="'scale' is compiled in as the constant 3"):
        compiled.run(inputs | {"scale": 4})
    by_position = ipusim.compile(Signature(), (X, (X, {"b": 2}), 1, X, X))
    assert list(by_position.inputs) == ["x", "pair.0", "rest.0", "rest.1"]


@dataclasses.dataclass
class Record:
    first: torch.Tensor
    note: str = ""


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda m, x: x, ["output"]),
        (lambda m, x: (x + 1,), ["output0"]),
        (lambda m, x: [x + 1, None, (x, torch.ones(2)), 3], ["output0", "output2", "output3"]),
        (lambda m, x: {"a": x * 2, "b": [x, x], "c": object()}, ["a", "b.0", "b.1"]),
        (lambda m, x: Record(x.sum()), ["first"]),
    ],
)
def test_outputs_are_named(function, names):
    assert list(ipusim.compile(Function(function), (X,)).run({"xs.0": X})) == names


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_go_in_and_come_back(dtype):
    module = nn.Linear(4, 3).to(dtype)
    assert_runs_alike(module, (X.to(dtype),), tolerance=0.02).update_module()


def test_compiling_and_training_leave_the_module_until_it_is_updated():
    module = network()
    module[3].weight = module[0].weight
    before, parameters, random = copy.deepcopy(module), list(module.parameters()), torch.get_rng_state()
    trainer = ipusim.compile(module, (X,), **TRAINING)
    trainer.run({"input": X, "targets": X})
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert module.training and torch.equal(random, torch.get_rng_state())

    trainer.update_module()
    np.testing.assert_equal({k: x.numpy() for k, x in module.state_dict().items()}, trainer.weights())
    assert list(map(id, module.parameters())) == list(map(id, parameters))
    assert module[1].num_batches_tracked == 1 and not torch.equal(module[3].weight, before[3].weight)


def test_the_module_is_updated_even_if_it_has_other_tensors_by_then():
    trainer = ipusim.compile(module := network(), (X,), **TRAINING)
    trainer.run({"input": X, "targets": X})
    module.load_state_dict(network().state_dict(), assign=True)
    trainer.update_module()
    np.testing.assert_equal({k: x.numpy() for k, x in module.state_dict().items()}, trainer.weights())


def test_later_changes_to_the_module_do_not_reach_the_model():
    module = nn.Linear(4, 2000)  # large enough to be read only by the run
    expected, compiled = module(X), ipusim.compile(module, X)
    module.weight.data.zero_()
    assert_close(compiled.run({"input": X})["output"], expected)


def test_training_resumes_from_a_checkpoint(tmp_path):
    batch, trainer = {"input": X, "targets": X}, ipusim.compile(network(), (X,), **TRAINING)
    trainer.run(batch)
    trainer.save(tmp_path / "saved.onnx")
    resumed = ipusim.compile(
        extend.from_module(network(), (X,)).restored(tmp_path / "saved.onnx"), **TRAINING
    )
    np.testing.assert_equal(resumed.run(batch), trainer.run(batch))
    np.testing.assert_equal(resumed.weights(), trainer.weights())


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("rows", torch.zeros(4, 4), persistent=False)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        y = self.layer(x)
        self.rows.index_copy_(0, self.count[None], y[:1].detach())
        self.count += 1
        self.average = 0.5 * self.average + y.detach().mean(0)
        return (y * self.rows.sum(0) - self.average).sin().mean()


def test_buffers_are_state_in_inference_and_in_training():
    assert_trains_alike(Remembering(), (X,))
    module = Remembering()
    compiled = assert_runs_alike(module, (X,), runs=3)
    rows = module.rows.clone()
    module.rows.zero_()
    compiled.update_module()
    torch.testing.assert_close(module.rows, rows)
    assert_runs_alike(network(), (X,), runs=2)


def test_a_buffer_that_is_assigned_to_leaves_the_old_tensor_as_it_was():
    def forward(m, x):
        m.a, m.b = m.b, (old := m.a) + x
        return old

    assert_runs_alike(Function(forward, a=nn.Buffer(X.sin()), b=nn.Buffer(X.cos())), (X,), runs=3)


def test_a_module_on_the_meta_device_profiles_and_does_not_run():
    with torch.device("meta"):
        module = Function(
            lambda m, x: m.network(x) + torch.arange(4) * m.plain, network=network(), plain=X.to("meta")
        )
    real = Function(module.function, network=network(), plain=X)
    compiled, expected = (ipusim.compile(m, (x,), **TRAINING) for m, x in ((module, X.to("meta")), (real, X)))
    assert compiled.profile().cycles == expected.profile().cycles
    assert all(x.is_meta for x in (*module.parameters(), *module.buffers(), module.plain))
    for action in (lambda: compiled.run(compiled.sample_inputs()), compiled.weights, compiled.update_module):
        with pytest.raises(ipusim.Error, match="meta device"):
            action()


def test_an_exported_program_takes_its_own_inputs_or_others():
    module = network().eval()
    program = torch.export.export(module, (X,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for compiled, x in ((ipusim.compile(program), X), (ipusim.compile(program, {"input": X[:2]}), X[:2])):
        assert_close(compiled.run({"input": x})["output"], module(x))
        assert compiled.weights().keys() == module.state_dict().keys()


def test_nodes_know_their_module_and_line():
    def forward(m, x):
        with torch.no_grad():
            y = m.network[0](x)
        with settings(memory_proportion=0.25):
            return m.network[3](y)

    module = Function(None, network=network())
    module.forward = forward.__get__(module)
    model, line = extend.from_module(module, (X,)), forward.__code__.co_firstlineno
    products = [node for node in model.graph if isinstance(node.op, ops.MatMul)]
    assert [(x.name, x.settings.memory_proportion, model.graph.places[x.name]) for x in products] == [
        ("network.0/linear", None, ipusim.origin.Place("network.0", f"test_modules.py:{line + 2}")),
        ("network.3/linear", 0.25, ipusim.origin.Place("network.3", f"test_modules.py:{line + 4}")),
    ]


def test_options_know_modules_and_tied_weights_by_their_names():
    module = nn.Sequential(network(), network())
    module[1][3].weight = module[0][0].weight
    trainer = ipusim.compile(module, (X,), **TRAINING, split=["1"], frozen=["1.3.*"])
    assert not {"0.0.weight", "1.3.bias"} & {*trainer.profile().setup.trained}
    products = (x for x in trainer.graph if x.name.endswith("/linear") and isinstance(x.op, ops.MatMul))
    assert [x.settings.ipu for x in products] == [0, 0, 1, 1]


def test_the_automatic_split_suits_the_accumulation():
    module = Function(
        lambda m, x: m.head(m.cell(m.cell(m.first(x)))), first=network(), cell=network(), head=network()
    )
    module.eval().head[3].weight = module.cell[0].weight
    trainer = ipusim.compile(module, (X,), **TRAINING, ipus=2, pipeline=True, accumulation=3)
    assert trainer.placement.stage_ipus == (0, 1)


def test_a_counter_that_every_stage_reads_is_stepped_by_the_first():
    def forward(m, x):
        y = m.b(m.a(x + m.position)) * m.position
        m.position += 1
        return y

    module = Function(forward, a=network(), b=network(), position=nn.Buffer(torch.tensor(1))).eval()
    compiled = ipusim.compile(module, (X,), target=SMALL_CHIP, split=["b"], pipeline=True, iterations=3)
    for _ in range(2):
        expected = torch.stack([module(X) for _ in range(3)])
        assert_close(compiled.run({"xs.0": X.expand(3, 5, 4)})["output"], expected)


def test_samples_repeat_the_integers_that_the_module_was_given():
    ids = torch.tensor([7, 9])
    compiled = ipusim.compile(Function(lambda m, x, ids: x[ids - 7]), (X, ids), iterations=3)
    assert compiled.sample_inputs()["xs.1"].tolist() == [[7, 9]] * 3


def test_a_custom_operator_is_refused_until_it_has_a_rule():
    @torch.library.custom_op("tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(torch.empty_like)
    module = Function(lambda m, x: cube(x))
    with pytest.raises(ipusim.Error, match=r"cube \(eager.py:\d+\): tests.cube.default is not supported"):
        ipusim.compile(module, (X,))
    decomposes(torch.ops.tests.cube)(lambda x: x * x * x)
    assert "Square" not in str(extend.from_module(module, (X,)).graph)
    assert_runs_alike(module, (X,))
    translates(torch.ops.tests.cube)(lambda b, x: b(ops.Mul(), b(ops.Square(), x), x))
    assert "Square" in str(extend.from_module(module, (X,)).graph)
    assert_runs_alike(module, (X,))


def carried(m, x):
    m.last = m.last + x
    return m.last


def carried_in_a_tuple(m, x):
    m.pair = (m.pair[1], x)
    return m.pair[0] + x


def grown(m, x):
    m.kept = torch.cat([m.kept, x])
    return x


def reassigned(m, x):
    m.w.data = x
    return m.w


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (network(), None, "a module needs inputs"),
        (network(), {"x": X}, r"do not suit forward\(input\)"),
        (network(), "x", "give inputs as a dict"),
        (network(), (X.T,), "cannot be captured: a and b must have same reduction dim"),
        (network(), (X.to_sparse(),), "sparse"),
        (torch.relu, (X,), "wrap a function"),
        (nn.LazyLinear(3), (X,), "call the module once"),
        (
            Function(lambda m, x: x if x.sum() > 0 else -x),
            (X,),
            r"test_modules.py:\d+: Python reads a tensor's",
        ),
        (Function(lambda m, x: x[x > 0]), (X,), "depends on data"),
        (Function(lambda m, x: torch.from_numpy(x.numpy())), (X,), "cannot be captured"),
        (Function(lambda m, x: torch.view_as_complex(x[:, :2].contiguous()).abs()), (X,), "complex64"),
        (Function(lambda m, x: None), (X,), "without tensors"),
        (Function(carried, last=X), (X,), "plain attribute 'last'"),
        (Function(carried_in_a_tuple, pair=(X, X + 1)), (X,), "plain attribute 'pair'"),
        (Function(grown, kept=nn.Buffer(X)), (X,), r"the buffer 'kept' from f32\[5,4\] to f32\[10,4\]"),
        (Function(lambda m, x: x * np.random.rand()), (X,), "draws from `random` or NumPy"),
        (Function(reassigned, w=nn.Parameter(X)), (X,), r"assigns to a tensor's \.data"),
        ("example:mlp", (X,), "inputs is for a PyTorch module"),
    ],
)
def test_refusals_name_the_cause(module, inputs, message, capfd):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(module, inputs)
    assert capfd.readouterr() == ("", "")


def hidden_state(m, x):
    m.helper.cache["h"] = h = m.helper.cache.get("h", x) * 0.5
    return h


def first_input(m, x):
    m.seen.append(x)
    return m.seen[0] + x


def made_once_and_written(m, x):
    if not hasattr(m, "new"):
        m.new = torch.zeros(5, 4)
    m.new[0] += x[0]
    return m.new * x


def scaled_by_calls(m, x):
    m.calls += 1
    return x * m.calls


def made_once(m, x):
    if not hasattr(m, "new"):
        m.new = torch.arange(4.0).sin()
    m.total = m.total + x
    m.seen.append(y := m.network(x * m.new + m.total))
    return y


def with_python_state(function):
    helper = SimpleNamespace(cache={})
    return Function(function, calls=0, seen=[], helper=helper, network=network(), total=nn.Buffer(X.clone()))


@pytest.mark.parametrize("function", [hidden_state, first_input, made_once_and_written, scaled_by_calls])
def test_python_state_that_the_next_call_reads_is_refused_and_put_back(function):
    module = with_python_state(function)
    with pytest.raises(ipusim.Error, match="changes what its next call computes"):
        ipusim.compile(module, (X,))
    assert (module.calls, module.seen, module.helper.cache, hasattr(module, "new")) == (0, [], {}, False)


@pytest.mark.filterwarnings("error::ipusim.SimulationWarning")
def test_a_table_made_once_and_a_kept_result_are_harmless():
    assert_runs_alike(with_python_state(made_once), (X,), runs=3)


def test_a_python_counter_is_warned_of():
    def forward(m, x):
        m.calls += 1
        return x if m.calls < 100 else -x

    module = with_python_state(forward)
    with pytest.warns(ipusim.SimulationWarning, match="forward changes 'calls'"):
        ipusim.compile(module, (X,))


def test_without_the_extra_the_error_says_what_to_install():
    script = (
        "import sys, ipusim; ipusim.compile('example:mlp'); assert 'torch' not in sys.modules; import torch;"
        "sys.modules['onnxscript'] = None; ipusim.compile(torch.nn.ReLU(), torch.ones(2))"
    )
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "pip install 'ipusim[torch]'" in stderr.splitlines()[-1]


def test_a_module_may_have_constants_and_no_inputs():
    first, second = torch.tensor([1, 2]), torch.tensor([3, 4])
    assert_runs_alike(Function(lambda m: (first + second, first, second, second)), ())


def test_a_distribution_does_not_check_its_arguments():
    model = Function(lambda m, x: torch.distributions.Normal(x, x.exp()).log_prob(2 * x))
    assert_runs_alike(model, (torch.linspace(-1, 1, 4),))
