import copy
import subprocess
import sys

import pytest
import torch

from ipusim import popart, poptorch
from ipusim.compiler.options import Options as CompilerOptions
from ipusim.poptorch.keywords import compile_keywords


def compiled(options, ipus=1):
    return CompilerOptions.of(compile_keywords(options, ipus, training=False))


def test_the_defaults_are_poptorchs():
    assert compiled(poptorch.Options()) == CompilerOptions(
        stochastic_rounding=False, memory_proportion=[0.6], disable_passes=[]
    )


def test_setters_reach_the_compiler():
    options = (
        poptorch.Options().deviceIterations(3).replicationFactor(2).randomSeed(7).useOfflineIpuTarget(21)
    )
    options.setAvailableMemoryProportion({"IPU1": 0.2}).TensorLocations.numIOTiles(32)
    options.Precision.setPartialsType(torch.half).enableStochasticRounding(True)
    options._Popart.set("enableOutlining", False).set("matmulOptions", {"availableMemoryProportion": "0.4"})
    assert torch.initial_seed() == 7
    assert compiled(options, ipus=2) == CompilerOptions(
        target="c600",
        iterations=3,
        replicas=2,
        seed=7,
        memory_proportion=[0.4, 0.2],
        io_tiles=32,
        partials="half",
        stochastic_rounding=True,
        disable_passes=["Outline"],
    )


@pytest.mark.parametrize(
    "mode", [3, popart.RecomputationType.Pipeline, int(popart.RecomputationType.Pipeline)]
)
def test_a_popart_enumeration_may_be_a_number(mode):
    options = poptorch.Options()
    options._Popart.set("autoRecomputation", mode).set("accumulateOuterFragmentSettings.schedule", 3)
    assert compile_keywords(options, 1, training=True)["recompute"] == "pipeline"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("_Popart.set('enableOutlinin', True)", "did you mean 'enableOutlining'"),
        ("_Popart.set('enableOutlining', 'no')", "takes a value such as True"),
        ("_Popart.set('autoRecomputation', 9)", "autoRecomputation"),
        ("_Popart.set('customCodelets', ['a.cpp'])", "not supported.*customCodelets"),
        ("_Popart.set('accumulationFactor', 2)", "accumulationFactor.*not supported"),
        ("_Popart.set('convolutionOptions', {'enableFastReduce': 'true'})", "enableFastReduce"),
        (
            "TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))",
            "setWeightLocation",
        ),
        ("Distributed.configureProcessId(0, 2)", "Distributed training"),
        ("Jit.traceModel(True)", "line 3.*traceModel"),
        ("deviceIterations(0)", "line 3.*at least 1"),
        ("autoRoundNumIPUs(False)", "3 IPUs.*autoRoundNumIPUs"),
    ],
)
def test_refusals_name_the_option(tmp_path, line, message):
    (file := tmp_path / "options").write_text(f"# a comment\n  autoRoundNumIPUs()  # another\n{line}\n")
    with pytest.raises(poptorch.Error, match=message):
        compile_keywords(poptorch.Options().loadFromFile(file), 3, training=True)


def test_frozen_options_have_copies_that_are_not():
    options = poptorch.Options().deviceIterations(2)
    options.freeze()
    for change in (
        lambda x: x.useIpuModel(True),
        lambda x: x.anchorTensor("w", "fc.weight"),
        lambda x: x.Training.gradientAccumulation(2),
        lambda x: x._Popart.set("enableOutlining", False),
    ):
        with pytest.raises(AttributeError, match="Can't modify frozen Options"):
            change(options)
        change(options.clone())
        change(copy.deepcopy(options))
    assert options.toDict() == poptorch.Options().deviceIterations(2).toDict()


def test_defaults_from_the_environment(monkeypatch):
    text = '{"Training.gradientAccumulation": 4, "outputMode": ["OutputMode.EveryN", 2]}'
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", text)
    options = poptorch.Options()
    assert (options.micro_batches, options.output_mode.name, options.output_return_period) == (4, "EveryN", 2)
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", '{"nothing": 1}')
    with pytest.raises(poptorch.Error, match=r"POPTORCH_DEFAULT_OPTIONS.*nothing"):
        poptorch.Options()


def test_a_program_imports_poptorch_and_popart(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import popart, poptorch\nfrom poptorch.optim import SGD\n"
        "print(poptorch.__name__, popart.__name__, SGD is poptorch.optim.SGD)"
    )
    result = subprocess.run([sys.executable, "-m", "ipusim.poptorch", script], capture_output=True, text=True)
    assert result.stdout == "ipusim.poptorch ipusim.popart True\n", result.stderr
