import copy
import io
import pickle

import pytest
import torch
from torch import nn

import ipusim
from ipusim import poptorch
from ipusim.poptorch import optim
from tests.poptorch import small

X = small.numbers(8, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 3), nn.Linear(3, 2)

    def forward(self, x):
        return poptorch.identity_loss(self.second(self.first(x).tanh()).square(), "mean")


def step_on_cpu(model, optimizer, factor=1, clip=None):
    optimizer.zero_grad()
    (factor * model(X)).backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()


def assert_same(model, expected, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=tolerance)


def grouped(model):
    """The second layer's bias is left out."""
    return [{"params": model.first.parameters()}, {"params": [model.second.weight], "weight_decay": 0.3}]


@pytest.mark.parametrize(
    ("ours", "added", "theirs", "settings"),
    [
        (torch.optim.SGD, {}, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
        (optim.SGD, {"loss_scaling": 8}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.SGD, {"use_combined_accum": True, "velocity_scaling": 4}, torch.optim.SGD, {"momentum": 0.5}),
        (optim.Adam, {"loss_scaling": 8}, torch.optim.Adam, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
        (torch.optim.AdamW, {}, torch.optim.AdamW, {}),
        (optim.AdamW, {}, torch.optim.AdamW, {"eps": 0.01}),
        (optim.RMSprop, {}, torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (optim.AdamW, {}, optim.AdamW, {"bias_correction": False}),
        (optim.LAMB, {}, optim.LAMB, {"max_weight_norm": 0.5}),
    ],
)
def test_groups_and_a_schedule_train_as_on_the_cpu(ours, added, theirs, settings):
    model, expected = Net(), Net()
    optimizer = ours(grouped(model), lr=0.05, **settings, **added)
    reference = theirs(grouped(expected), lr=0.05, **settings)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, reference)]
    trainer = poptorch.trainingModel(model, small.options(), optimizer)
    for _ in range(3):
        trainer(X)
        step_on_cpu(expected, reference)
        for schedule in schedules:
            schedule.step()
        trainer.setOptimizer(optimizer)
    assert_same(model, expected)


def test_adamw_steps_on_the_cpu_as_torch_does():
    model, expected = Net(), Net()
    optimizer, reference = optim.AdamW(model.parameters(), 0.1), torch.optim.AdamW(expected.parameters(), 0.1)
    for _ in range(3):
        step_on_cpu(model, optimizer)
        step_on_cpu(expected, reference)
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("reduction", "factor", "accum_type"),
    [("Mean", 1, torch.float), ("Sum", 4, torch.float), ("Mean", 1, torch.half)],
)
def test_accumulation_replicas_and_clipping(reduction, factor, accum_type):
    options = small.options(accumulation=2, replicas=2)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType[reduction])
    elsewhere = poptorch.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding(True)
    options.TensorLocations.setOptimizerLocation(elsewhere)
    model, expected = Net(), Net()
    optimizer = optim.SGD(
        model.parameters(), 0.1, 0.9, max_grad_norm=1, loss_scaling=4, accum_type=accum_type
    )
    reference = torch.optim.SGD(expected.parameters(), 0.1, 0.9)
    trainer = poptorch.trainingModel(model, options, optimizer)
    for _ in range(3):
        trainer(X)
        step_on_cpu(expected, reference, factor, clip=1)
    assert_same(model, expected, 1e-3 if accum_type is torch.half else 1e-5)
    velocity = optimizer.state_dict()["ipu_state"]["Accl1___first.weight"]
    wanted = reference.state[expected.first.weight]["momentum_buffer"]
    torch.testing.assert_close(velocity, wanted, atol=2e-3, rtol=0)


def test_state_survives_destroy_a_file_and_a_rewind():
    model, expected = Net(), Net()
    optimizer, reference = optim.Adam(model.parameters(), 0.1), torch.optim.Adam(expected.parameters(), 0.1)
    for _ in range(3):
        step_on_cpu(expected, reference)
    trainer = poptorch.trainingModel(model, small.options(), optimizer)
    assert optimizer.state_dict()["ipu_state"] is None
    trainer(X)
    trainer.destroy()
    trainer(X)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    trainer(X)
    assert_same(model, expected)

    trainer.load_state_dict(weights)
    optimizer.load_state_dict(state)
    trainer(X)
    assert_same(model, expected)

    resumed = Net()
    resumed.load_state_dict(weights)
    optimizer = optim.Adam(resumed.parameters(), lr=5)
    optimizer.load_state_dict(state)
    poptorch.trainingModel(resumed, small.options(), copy.copy(optimizer))(X)
    assert_same(resumed, expected)
    with pytest.raises(RuntimeError, match="no ipu_state"):
        optimizer.load_state_dict(reference.state_dict())


@pytest.mark.parametrize(("dtype", "suffix"), [(torch.half, "FLOAT16"), (torch.float, "FLOAT")])
def test_an_automatic_loss_scale_is_state(dtype, suffix):
    options = small.options()
    options.anchorTensor("scale", "finalLossScale").Training.setAutomaticLossScaling(True)
    options._Popart.set("autoRecomputation", 3)  # of a pipeline, which this is not
    model = Net().to(dtype)
    optimizer = optim.SGD(model.parameters(), 0.01, loss_scaling=2)
    trainer = poptorch.trainingModel(model, options, optimizer)
    for _ in range(3):
        trainer(X.to(dtype))
    state = optimizer.state_dict()
    assert (trainer.getAnchoredTensor("scale"), state["ipu_state"]["lossScaleUpdateFactor"]) == (8, 8)
    trainer(X.to(dtype))
    optimizer.load_state_dict(state)
    optimizer.loss_scaling = 4
    trainer.setOptimizer(optimizer)
    assert optimizer.state_dict()["ipu_param"][f"lossScaling_{suffix}"] == 32


def test_a_pickled_optimiser_goes_on_with_the_random_numbers():
    model = small.Net(lambda m, x: m.net(nn.functional.dropout(x)), net=Net())
    optimizer = optim.Adam(model.parameters(), 0.1)
    trainer = poptorch.trainingModel(model, small.options(), optimizer)
    trainer(X)
    twin = small.Net(model.function, net=Net())
    twin.net, resumed = pickle.loads(pickle.dumps((model.net, optimizer)))
    assert poptorch.trainingModel(twin, small.options(), resumed)(X) == trainer(X)
    assert_same(twin, model)


def test_only_variable_attributes_may_change():
    model = Net()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.0, loss_scaling=2)
    optimizer.variable_attrs.markAsConstant("loss_scaling")
    trainer = poptorch.trainingModel(model, small.options(), optimizer)
    trainer.compile(X)
    trainer.setOptimizer(optim.SGD(model.parameters(), 0.2, momentum=0.5, loss_scaling=2))
    for changed, name in [
        (optim.SGD(model.parameters(), 0.1), "constant loss_scaling"),
        (optim.SGD(model.parameters(), 0.1, weight_decay=0.1, loss_scaling=2), "constant weight_decay"),
        (optim.SGD(model.parameters(), 0.1, max_grad_norm=1), "max_grad_norm"),
        (optim.SGD(model.first.parameters(), 0.1), "set of parameters"),
        (optim.Adam(model.parameters()), "class"),
    ]:
        with pytest.raises(poptorch.Error, match=f"already compiled.*{name}"):
            trainer.setOptimizer(changed)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.Adagrad, "Adagrad is not supported"),
        (lambda weights: optim.Adam(weights, amsgrad=True), "amsgrad"),
        (lambda weights: optim.Adam(weights, los_scaling=2), "did you mean 'loss_scaling'"),
        (lambda weights: optim.Adam(weights, accum_type=torch.int8), "accum_type"),
        (lambda weights: optim.SGD(weights, velocity_scaling=2), "use_combined_accum"),
        (lambda weights: optim.SGD([{"params": weights, "loss_scaling": 2}]), "not in a group"),
        (lambda weights: optim.SGD(Net().parameters()), "none of the model's parameters"),
    ],
)
def test_refusals(make, message):
    model = Net()
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(model, small.options(), make(model.parameters()))(X)


def test_a_step_of_the_users_own_is_not_dropped_in_silence():
    class Own(optim.SGD):
        def step(self):
            pass

    model = Net()
    with pytest.warns(ipusim.SimulationWarning, match="not that of Own"):
        poptorch.trainingModel(model, small.options(), Own(model.parameters()))


def test_state_from_the_cpu_is_not_dropped_in_silence():
    model = Net()
    step_on_cpu(model, optimizer := torch.optim.Adam(model.parameters()))
    with pytest.warns(ipusim.SimulationWarning, match="state that this optimiser has from the CPU"):
        poptorch.trainingModel(model, small.options(), optimizer)
