"""A sweep over optimisers, as version 0.1.0 wrote it."""

import csv
import shutil
from pathlib import Path

import pytest

import ipusim
from ipusim.optim import SGD, Adadelta, Adagrad, Adam, AdamW, Lamb, RMSprop, Tunable

TABLE = Path(__file__).parent / "sweep_optimizers.csv"
OPTIMIZERS = {
    "sgd": SGD(),
    "momentum": SGD(0.1, 0.9),
    "separate": SGD(0.1, 0.9, 0.0, separate_accumulator=True),
    "adam": Adam(Tunable(1), overrides={"*bias": {"betas": (0, 0.5), "weight_decay": 0.0}}),
    "adamw": AdamW(),
    "lamb": Lamb(),
    "rmsprop": RMSprop(centered=True, tf_variant=True),
    "adagrad": Adagrad(initial_accumulator_value=1),
    "adadelta": Adadelta(rho=0.5),
}


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.setattr("ipusim.explore.sweep.table.compiler", lambda: "ipusim 0.1.0")
    monkeypatch.setattr("ipusim.explore.sweep.run.save_plot", lambda *arguments: None)
    for file in (TABLE, f"{TABLE}.json"):
        shutil.copy(file, tmp_path)
    options = {"loss": ipusim.CrossEntropy(), "target": ipusim.Target.load(tiles=32)}

    def run(**changes):
        """The labels of the rows that were computed again."""
        vary = {"optimizer": OPTIMIZERS | changes}
        rows = ipusim.sweep("example:mlp", vary, output=tmp_path / TABLE.name, **options)
        old = {row["optimizer"]: int(row["cycles"]) for row in csv.DictReader(TABLE.read_text().splitlines())}
        return [row["optimizer"] for row in rows if row["cycles"] != old[row["optimizer"]]]

    return run


def test_only_the_row_whose_default_has_changed_is_computed_again(resume):
    assert resume() == ["momentum"]


def test_the_old_default_keeps_its_row_and_the_new_record_resumes_too(resume):
    for _ in range(2):
        assert resume(momentum=SGD(0.1, 0.9, separate_accumulator=False)) == []


def test_another_value_is_another_sweep(resume):
    with pytest.raises(ipusim.Error, match="differs in: optimizer"):
        resume(lamb=Lamb(weight_decay=1))
