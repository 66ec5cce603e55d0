import collections
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipusim
from ipusim import poptorch
from ipusim.poptorch import OutputMode
from tests.poptorch.small import CHIP, Net, assert_close, assert_trains_alike, numbers, options

X = numbers(12, 3)
Pair = collections.namedtuple("Pair", "left right")


def regression(m, x):
    return F.mse_loss(m.fc(x), x[:, :2])


def regressor():
    torch.manual_seed(0)
    return Net(regression, fc=nn.Linear(3, 2))


def test_arguments_and_results_keep_their_structure():
    class Box:
        def __init__(self, content):
            self.content = content

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.content

        def reconstruct(self, structure, tensor_iterator):
            return Box(next(tensor_iterator))

    def function(pair, *rest, scale=2, bias=X, **named):
        return {
            "sum": Pair(pair.left + rest[0] * scale, [bias - named["box"].content, None]),
            "box": Box(pair.right),
        }

    poptorch.registerCustomArgParser(Box, Parser())
    model = poptorch.inferenceModel(function, options(iterations=2))
    for x in (X, X.cos()):
        ours, theirs = (each(Pair(x, 2 * x), 3 * x, box=Box(4 * x)) for each in (model, function))
        assert isinstance(ours["sum"], Pair)
        assert_close([ours["sum"], ours["box"].content], [theirs["sum"], theirs["box"].content])


def test_an_object_without_a_parser_stays_behind():
    with pytest.warns(ipusim.SimulationWarning, match="output.1 comes back as None"):
        ours = poptorch.inferenceModel(lambda x: (-x, collections.deque([x]), 3), options())(X)
    assert_close(ours, (-X, None, 3))


def test_nothing_but_the_contents_of_tensors_may_change():
    model = poptorch.inferenceModel(lambda x, rest=(), named=None, n=1: x * n, options())
    model(X, (X,), {"a": X, "b": 1})
    assert_close(model(2 * X, named={"b": 1, "a": X}, rest=(X,), n=1), 2 * X)
    for change, message in [
        ({"x": X[:2]}, "Shape mismatch for x"),
        ({"rest": (X.half(),)}, "Data type mismatch for rest.0"),
        ({"rest": (X, X)}, "Length mismatch for rest"),
        ({"rest": None}, "Type mismatch for rest"),
        ({"named": {"a": X}}, "Keys mismatch for named"),
        ({"n": 2}, "Value mismatch for n"),
        ({"other": 2}, "do not fit forward"),
    ]:
        with pytest.raises(poptorch.Error, match=message):
            model(**{"x": X, "rest": (X,), "named": {"a": X, "b": 1}} | change)
    model.destroy()
    assert_close(model(X[:2], n=3), 3 * X[:2])


@pytest.mark.parametrize(
    ("mode", "select"),
    [
        (OutputMode.Default, lambda y: y),
        (OutputMode.Final, lambda y: y[-1:]),
        (OutputMode.Sum, lambda y: y.sum(0, keepdim=True)),
        (OutputMode.EveryN, lambda y: y[1::2]),
    ],
)
def test_output_modes(mode, select):
    x = numbers(4, 2, 5, 3)  # iterations, replicas, and a micro-batch
    model = poptorch.inferenceModel(lambda x: (x.exp(), x.sum()), options(4, replicas=2).outputMode(mode, 2))
    assert_close(model(x.flatten(0, 2)), (select(x.exp()).flatten(0, 2), select(x.sum((2, 3))).flatten()))
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        poptorch.inferenceModel(nn.ReLU(), options(5))(X)


def test_wide_types_come_back_narrow_and_inputs_may_be_written():
    def function(x, wide):
        x[:, 0] += 1
        return x.argmax(1), (wide - X) * 1e9

    x, expected = X.clone(), X.clone()
    indices, lost = poptorch.inferenceModel(function, options())(x, X.double() * (1 + 1e-9))
    assert_close((indices, lost), (function(expected, X)[0].int(), 0 * X))
    assert_close(x, expected)


def test_the_device_is_called_ipu_and_mixes_floats():
    def function(m, x):
        assert poptorch.isRunningOnIpu()
        return m.fc(x), x @ torch.ones(3, 1, device="ipu") + torch.ones(1).to(torch.device("ipu:0"))

    model = Net(function, fc=nn.Linear(3, 2))
    layer, product = poptorch.inferenceModel(model, options())(X.half())
    assert not poptorch.isRunningOnIpu()
    assert_close(layer, model.fc(X).half(), 5e-3)
    assert_close(product, X.half().float().sum(1, keepdim=True) + 1)


def test_training_over_iterations_accumulation_and_replicas():
    trainer = assert_trains_alike(regressor(), [X], options(3, 2, 2))
    assert trainer(X).shape == (2,)


def test_the_loss_is_the_last_mark_wherever_it_is_returned():
    def forward(m, x, labels):
        first = F.cross_entropy(m.fc(x), labels if poptorch.isRunningOnIpu() else labels.long())
        first *= 3
        F.l1_loss(m.fc.bias, x[0, :2])  # nothing depends on it
        loss = poptorch.identity_loss(first + m.fc(x) ** 2, "none")
        return x, 100 * loss

    labels = (X[:, 0] > 0).int()
    assert_trains_alike(Net(forward, fc=nn.Linear(3, 2)), [X, labels], loss=lambda y: y[1].sum() / 100)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.fc(x).sum(), "Couldn't find a loss"),
        (lambda m, x: regression(m, x) + regression(m, 2 * x), "Multiple independent losses"),
        (lambda m, x: setattr(m, "seen", x), "replaces the buffer 'seen'"),
        (lambda m, x: poptorch.custom_op([x], "Cube", "com.acme", 1, [x]), "custom_op is not supported"),
    ],
)
def test_refusals(function, message):
    model = Net(function, fc=nn.Linear(3, 2), seen=X)
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(model, options())(X)
    assert model.seen is X


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_every_way_to_read_the_module_sees_its_training():
    model, eager = regressor(), regressor()
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.01)
    trainer, inference = (
        poptorch.trainingModel(model, options()),
        poptorch.inferenceModel(model.fc, options()),
    )
    weight = model.fc.weight
    inference(X)
    for read in (
        lambda m: m(X),
        lambda m: m.state_dict(),
        lambda m: copy.deepcopy(m).fc.weight,
        lambda m: pickle.loads(pickle.dumps(m)).fc.weight,
        lambda m: torch.tensor(m.fc.bias),
        lambda m: (inference if m is model else m.fc)(X),
        lambda m: (m.destroy() if m is model else None, m.fc.bias),
    ):
        optimizer.zero_grad()
        (loss := eager(X)).backward()
        optimizer.step()
        assert_close(trainer(X), loss)
        assert_close(read(model), read(eager))
        assert model.fc.weight is weight
    assert not trainer.isCompiled()


def test_the_hosts_changes_wait_for_a_copy():
    model = Net(
        lambda m, x: m.fc(x) + m.shift, fc=nn.Linear(3, 3).requires_grad_(False), shift=torch.zeros(3)
    )
    inference = poptorch.inferenceModel(model, options().updatableNamedBuffers(["shift"]))
    with pytest.raises(poptorch.Error, match="has not been compiled"):
        inference.copyWeightsToDevice()
    before = inference(X)
    model.fc.bias += 1
    model.shift = torch.full((3,), 2.0)
    assert_close(inference(X), before)
    inference.copyNamedBuffersToDevice()
    assert_close(inference(X), before + 2)
    inference.copyWeightsToDevice()
    assert_close(inference(X), before + 3)
    inference.load_state_dict({"shift": torch.zeros(3)}, strict=False)
    assert_close(inference(X), before + 1)


def test_buffers_last_on_the_device():
    model = Net(lambda m, x: m.total.add_(x.sum(0)) * 1, total=torch.zeros(3))
    inference = poptorch.inferenceModel(model, options(3).outputMode(OutputMode.Final))
    inference(X)
    assert_close(inference(X), 2 * X.sum(0))
    assert not model.total.any()
    inference.detachFromDevice()
    assert_close(model.total, 2 * X.sum(0))
    with pytest.raises(poptorch.Error, match="not attached"):
        inference.detachFromDevice()
    assert_close(inference(X), 3 * X.sum(0))
    with pytest.raises(poptorch.Error, match=r"broadcastBuffers\(False\)"):
        poptorch.inferenceModel(model, options(replicas=2))(X)


def test_each_executor_keeps_the_mode_that_it_was_made_in():
    model = Net(lambda m, x: x + m.training)
    trains, evaluates = (
        poptorch.inferenceModel(model, options()),
        poptorch.inferenceModel(model.eval(), options()),
    )
    assert_close((trains(X), evaluates(X)), (X + 1, X))


def test_a_module_has_one_trainer_at_a_time():
    model, given = regressor(), options()
    trainer = poptorch.trainingModel(model, given)
    with pytest.raises(AttributeError, match="frozen"):
        given.deviceIterations(2)
    with pytest.raises(RuntimeError, match="destroy"):
        poptorch.trainingModel(model)
    poptorch.trainingModel(copy.deepcopy(model))
    model.destroy()
    assert poptorch.trainingModel(trainer).model is model


def test_anchors_and_printing(capsys):
    def forward(m, x):
        return poptorch.identity_loss(3 * poptorch.ipu_print_tensor(m.fc(x).sum(), "total"), "none")

    model = Net(forward, fc=nn.Linear(3, 2))
    given = options(2).anchorTensor("gradient", "Gradient___fc.weight", OutputMode.All)
    trainer = poptorch.trainingModel(model, given.anchorTensor("new", "UpdatedVar___fc.bias"))
    first = model.fc(X[:6]).sum().item()
    trainer(X)
    assert "Gradient___fc.weight" in trainer.getTensorNames()
    assert_close(trainer.getAnchoredTensor("gradient"), 3 * X.view(2, 6, 3).sum(1).repeat_interleave(2, 0))
    assert_close(trainer.getAnchoredTensor("new"), model.fc.bias)
    titles, values = zip(*(line.split(": ") for line in capsys.readouterr().out.splitlines()), strict=True)
    assert titles == ("total", "total", "total gradient", "total gradient")
    assert (float(values[0]), float(values[2])) == pytest.approx((first, 3), abs=1e-5)


def test_times_are_those_of_the_profile(tmp_path):
    model = nn.Linear(3, 2)
    inference = poptorch.inferenceModel(model, options(4).logCycleCount(True).enableProfiling(tmp_path))
    inference.compile(X)
    profile = ipusim.Profile.load(tmp_path / "inference")
    direct = ipusim.compile(model, inputs=(X[:3],), target=CHIP, iterations=4).profile()
    assert inference.cycleCount() == profile.cycles.total == pytest.approx(direct.cycles.total, rel=0.03)
    assert inference.getLatency() == pytest.approx([profile.seconds / 4] * 3)
    parts = inference.getHostIpuLatency(), inference.getComputeLatency(), inference.getIpuHostLatency()
    assert min(parts)[0] > 0 and sum(each[0] for each in parts) == pytest.approx(profile.seconds / 4)
    assert inference.getPerfCounters()["output_complete"][0][-1] == pytest.approx(profile.seconds)

    synthetic = poptorch.inferenceModel(model, options(4).enableSyntheticData(True))
    assert synthetic(X).shape == (12, 2)
    assert synthetic.getHostIpuLatency() == (0, 0, 0)


def test_an_offline_model_only_compiles():
    inference = poptorch.inferenceModel(nn.ReLU(), options().connectionType(poptorch.ConnectionType.Never))
    inference.compile(X)
    assert inference.profile().fits
    with pytest.raises(poptorch.Error, match="offline"):
        inference(X)


def test_bincount_has_as_many_bins_as_its_minlength():
    x, weights = torch.tensor([0, 2, 2, 5]), numbers(4)
    counts, sums = poptorch.inferenceModel(
        lambda x, w: (x.bincount(minlength=4), x.bincount(w, 6)), options()
    )(x, weights)
    assert counts.tolist() == [1, 0, 2, 0]
    assert_close(sums, x.bincount(weights))


def test_a_model_that_keeps_a_result_for_display_trains():
    def forward(m, x):
        m.seen = m.fc(x)
        return F.mse_loss(m.seen, x[:, :2])

    module = Net(forward, fc=nn.Linear(3, 2))
    trainer = poptorch.trainingModel(module, options())
    assert trainer(X) > trainer(X) and not hasattr(module, "seen")
