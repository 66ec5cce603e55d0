"""The planner's runners-up, and plans that are forced."""

import json
from functools import partial
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner

import ipusim
from ipusim import Error, Target, bench
from ipusim.cli.app import app
from ipusim.dtypes import FLOAT, HALF
from ipusim.kernels.window import Window
from ipusim.tilelib.conv_notation import read_plan
from ipusim.tilelib.conv_plan import Problem, ranked_plans
from tests.support.onnx_models import parse

CHIP = Target.load(tiles=24)
MATMUL = partial(bench.matmul, 33, 70, 45, groups=2, target=CHIP)
CONV = partial(bench.conv, 9, 8, 8, batch=2, groups=4, target=CHIP)
FLAGS = ("--m", "96", "--k", "200", "--n", "80", "--set", "tiles=24")


def invoked(*flags):
    return CliRunner().invoke(app, ["bench", "matmul", *FLAGS, *flags], catch_exceptions=False).stdout


@pytest.mark.parametrize("seed", range(9))
def test_a_printed_plan_reads_back_as_itself(seed):
    random, axes = np.random.default_rng(seed), seed % 3
    field, kernel = (tuple(random.integers(1, most, axes).tolist()) for most in (3 if seed > 5 else 14, 8))
    window = Window(kernel, (1,) * axes, (1,) * axes, (0,) * axes, (1,) * axes)
    seen = tuple(outputs + taps - 1 for outputs, taps in zip(field, kernel, strict=True))
    sizes = random.integers(1, (20, 4, 90, 90)).tolist()
    problem = Problem(*sizes, seen, field, window, HALF, FLOAT, HALF)
    plans = list(islice(ranked_plans(problem, CHIP, 96, 0.004), 40))
    assert [read_plan(str(plan), problem, CHIP, 96) for plan in plans] == plans
    assert len(set(plans)) == len(plans) > 1 and plans == sorted(plans, key=lambda plan: plan.cycles)


def test_the_table_marks_the_choice_and_each_row_can_be_forced():
    lines = [line.split("  ") for line in invoked("--plans", "3").splitlines() if " AMP" in line]
    rows = [[cell.strip() for cell in line if cell.strip()] for line in lines]
    assert [row[0] for row in rows] == ["chosen", "2", "3"]
    forced = json.loads(invoked("--json", *(f"--plan={row[-1]}" for row in rows)))["rows"]
    assert [f"{x['cycles']['total']:,}" for x in forced] == [row[2] for row in rows]
    assert forced[0] == json.loads(invoked("--json"))["rows"][0]


def test_each_memory_proportion_has_its_own_best_plans():
    rows = json.loads(invoked("--memory-proportion", "0.008,0.6", "--plans", "2", "--json"))["rows"]
    assert [(x["memory_proportion"], x["chosen"]) for x in rows] == [
        (share, chosen) for share in (0.008, 0.6) for chosen in (True, False)
    ]
    tight, _, roomy, _ = rows
    assert tight["cycles"]["total"] > roomy["cycles"]["total"] and tight["peak_bytes"] < roomy["peak_bytes"]
    again = bench.matmul(96, 200, 80, plan=tight["plan"], target=CHIP)
    assert (again.cycles.to_dict(), again.peak_bytes) == (tight["cycles"], tight["peak_bytes"])


def test_a_plan_can_be_taken_from_the_profile_of_a_model():
    text = "(float16[2, 40, 9, 9] x, float16[48, 40, 3, 3] w) => (y) { [c] y = Conv(x, w) }"
    op = ipusim.compile(parse(text), target=CHIP, memory_proportion=0).profile().op("c")
    conv = partial(bench.conv, 9, 40, 48, batch=2, padding="valid", target=CHIP)
    assert conv(plan=op.plan).cycles == op.cycles != conv().cycles


@pytest.mark.parametrize(
    ("kernel", "plan"),
    [
        (MATMUL, "MAC"),
        (MATMUL, "AMP swapped groups/2 positions/5 in/2 serial in/3 serial out/2"),
        (CONV, "SLIC positions/7 kernel/3"),
        (CONV, "vertical MAC positions/12 kernel/2"),
        (partial(CONV, partials="half"), "unfolded AMP positions/10"),
    ],
)
def test_a_forced_plan_is_the_one_that_runs_and_is_right(kernel, plan):
    result = kernel(plan=plan, check=True)
    assert result.agrees and f"[{plan}]" in result.plan


@pytest.mark.parametrize(
    ("kernel", "plan", "cause"),
    [
        (MATMUL, "", "starts with its method"),
        (MATMUL, "AMP position/2", "did you mean 'positions'"),
        (MATMUL, "AMP out/0", "from 1 upwards"),
        (MATMUL, "AMP out/2 out/3", "twice"),
        (MATMUL, "AMP; MAC", "several plans"),
        (MATMUL, "AMP positions/25", "needs 25 tiles, and there are 24"),
        (MATMUL, "AMP in/6", "70 long and is cut only at multiples of 16"),
        (MATMUL, "AMP serial out/7", "the most is 6"),
        (MATMUL, "AMP serial in/65", "65 serial slices"),
        (MATMUL, "AMP kernel/2", "no kernel"),
        (MATMUL, "SLIC", "no SLIC .* only MAC, AMP"),
        (CONV, "AMP swapped", "only a matmul"),
        (CONV, "AMP positions/11", "at most 2 x 9 x 9"),
        (partial(MATMUL, plans=2), "AMP", "one or the other"),
        (partial(MATMUL, plans=0), None, "plans must be"),
    ],
)
def test_an_impossible_plan_is_refused_with_the_cause(kernel, plan, cause):
    with pytest.raises(Error, match=cause):
        kernel(plan=plan)
