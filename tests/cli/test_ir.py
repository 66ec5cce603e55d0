"""`ipusim ir`, and the flags that place a model."""

import sys

import onnx
import pytest

import ipusim
from ipusim.cli.app import run as main
from ipusim.compiler.compile import Compilation
from ipusim.compiler.options import Options
from tests.support.networks import chain

TRAIN = "--loss mse --optimizer sgd --set tiles=3"
PIPELINE = f"{TRAIN} --split l1 --split l2 --stage-ipus 0,1,0 --pipeline --recompute --accumulation 5"
PASSES = list(dict.fromkeys(each.name for each in Compilation(chain(), Options()).passes))


@pytest.fixture
def ir(monkeypatch, capsys, tmp_path):
    onnx.save(chain(), tmp_path / "chain.onnx")

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["ipusim", "ir", str(tmp_path / "chain.onnx"), *flags.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        return err if exit.value.code else out

    return run


def test_after_every_pass(ir, monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")  # each command would verify all the earlier passes again
    printed = {name: ir(f"{PIPELINE} --after {name}") for name in PASSES}
    assert all(text.startswith("graph main(") for text in printed.values())
    firsts = {"ipu=1": "Place", "SGD0Combo": "Autodiff", "stage=4": "BackwardStages"}
    firsts |= {"_recomputed": "Recompute", "IpuCopy(": "InterIpuCopy", "Stash(": "Pipeline"}
    assert {mark: next(name for name in PASSES if mark in printed[name]) for mark in firsts} == firsts
    assert printed[PASSES[-1]] == ir(PIPELINE)


def test_the_flags_are_the_keywords(ir):
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.by_name("sgd", None)}
    options |= {"target": ipusim.Target.load("gc200", tiles=3), "ipus": 2, "recompute": "all"}
    program = ipusim.compile(chain(), **options).program
    assert ir(f"{TRAIN} --ipus 2 --recompute-mode all --lowered") == f"{program}\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--after Pipelin", "did you mean 'Pipeline'"),
        ("--after Place --lowered", "give --after or --lowered"),
        ("--stage-ipus 0,one", "--stage-ipus takes numbers"),
        (f"{TRAIN} --ipus 2 --pipeline --accumulation 2", "accumulation is 2; give accumulation=3"),
    ],
)
def test_refusals(ir, flags, message):
    assert message in ir(flags)
