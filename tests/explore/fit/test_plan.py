"""A plan's file gives back the options that were saved."""

import pytest

import ipusim
from ipusim import optim
from ipusim.compiler.options import Options
from ipusim.compiler.plan import with_plan
from ipusim.optim import Tunable

FORMAT_1 = """\
format = 1
ipus = 2
accumulation = 4
pipeline = true
split = ["größe/second"]
memory_proportion = [0.2, 0.6]

[target]
base = "bow"
tiles = 8

[dims]
batch = 3
sequence = 5

[optimizer]
name = "adamw"
lr = { tunable = 0.01 }

[loss]
name = "mse"

[serialize]
"first/*" = 4
"""
OPTIONS = {
    "ipus": 2,
    "accumulation": 4,
    "pipeline": True,
    "split": ["größe/second"],
    "memory_proportion": [0.2, 0.6],
    "target": ipusim.Target.load("bow", tiles=8),
    "dims": {"batch": 3, "sequence": 5},
    "optimizer": optim.AdamW(lr=Tunable(0.01)),
    "loss": ipusim.MeanSquaredError(),
    "serialize": {"first/*": 4},
}


@pytest.fixture(scope="module")
def profile():
    return ipusim.compile("example:mlp", target=OPTIONS["target"]).profile()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_format_1_opens_however_it_was_saved(path, encoding, newline):
    path.write_text(FORMAT_1, encoding, newline=newline)
    as_then = optim.AdamW(lr=Tunable(0.01), float_accumulators=False)
    assert Options.of(with_plan({"plan": path})) == Options.of(OPTIONS | {"optimizer": as_then})


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optimizer": optim.SGD(0.1, 0.9)},
        {"optimizer": optim.RMSprop(float_accumulators=True)},
        {"optimizer": optim.SGD(0.1, 0.9, separate_accumulator=False, float_accumulators=False)},
        {"optimizer": optim.Adam(betas=(0.8, Tunable(0.9)), overrides={"*bias": {"lr": 0.5}})},
        {"optimizer": optim.Lamb(weight_decay=0.1), "loss_scaling": Tunable(8)},
        {"optimizer": optim.RMSprop(centered=True, momentum=0.5), "loss_scaling": "auto"},
        {"optimizer": optim.Adagrad(initial_accumulator_value=0.1), "clip_norm": 1.5},
        {"optimizer": optim.Adadelta(rho=0.5), "recompute": "norms"},
        {"loss": ipusim.CrossEntropy("logits"), "anchors": {"a": "sum"}, "shapes": {"x": [2, 3]}},
        {"loss": "total", "split": ['a "quoted"\n\x1b\\name']},
        {"target": ipusim.Target.load("c600", clock_hz=2.5e9)},
    ],
)
def test_options_survive_the_file(profile, path, changes):
    ipusim.Plan(OPTIONS | changes, profile).save(path)
    assert Options.of(with_plan({"plan": path})) == Options.of(OPTIONS | changes)


def test_an_option_that_only_python_can_express_must_be_given_again(profile, path):
    class Mine(optim.SGD):
        pass

    ipusim.Plan(OPTIONS | {"optimizer": Mine()}, profile).save(path)
    with pytest.raises(ipusim.Error, match="a Python object for optimizer"):
        Options.of(with_plan({"plan": path}))
    assert Options.of(with_plan({"plan": path, "optimizer": Mine()})).ipus == 2


def test_other_options_override_a_plan(path):
    path.write_text(FORMAT_1, "utf-8")
    options = Options.of(with_plan({"plan": path, "dims": {"batch": 7}, "pipeline": False}))
    assert (options.dims, options.pipeline) == ({"batch": 7, "sequence": 5}, False)
    options = Options.of(with_plan({"plan": path, "ipus": 4}))
    assert (options.split, options.memory_proportion) == ((), 0.2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 3", "plan format 3"),
        ("format = 1", "", "does not start with `format = 2`"),
        ("ipus = 2", "ipsu = 2", "did you mean 'ipus'"),
        ("ipus = 2", "ipus = 2,", "line 2"),
        ("pipeline = true", 'pipeline = "no"', "true or false"),
        ('"bow"', '"bwo"', "unknown base"),
        ("tiles = 8", "tils = 8", "did you mean 'tiles'"),
        ("lr =", "rate =", "unknown AdamW keyword"),
        ('name = "mse"', "", "must be a table with a name"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(path, old, new, message):
    path.write_text(FORMAT_1.replace(old, new), "utf-8")
    with pytest.raises(ipusim.Error, match=f"plan.toml: .*{message}"):
        ipusim.compile("example:mlp", plan=path)


def test_another_encoding_is_named(path):
    path.write_text(FORMAT_1, "utf-16")
    with pytest.raises(ipusim.Error, match="saved as UTF-8"):
        ipusim.compile("example:mlp", plan=path)
