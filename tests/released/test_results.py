"""A target, a profile and two sweeps, as version 0.1.0 wrote them."""

import json
import shutil
from pathlib import Path

import pytest

import ipusim
from ipusim.profile import Profile, diff

HERE = Path(__file__).parent
MODEL = HERE / "sweep_model.onnx"
CHIP = ipusim.Target.load(tiles=4)


def test_a_target_keeps_its_constants():
    target = ipusim.Target.load(HERE / "target_bow.toml")
    assert (target.name, target.tiles, target.tile_bytes, target.clock_hz) == ("bow", 1472, 638_976, 1.85e9)
    assert ipusim.compile(MODEL, dims={"batch": 1}, target=target).profile().fits


def test_a_profile_keeps_its_figures_and_can_be_compared_and_saved(tmp_path):
    old = Profile.load(HERE / "profile_training.json")
    assert (old.cycles.total, old.worst_tile.peak_bytes, old.ipus) == (47_518, 7_728, 2)
    new = ipusim.compile(MODEL, dims={"batch": 2}, target=CHIP).profile()
    assert diff(old, new).cycles.delta == new.cycles.total - 47_518
    old.save(tmp_path)
    written, saved = (
        json.loads(x.read_text()) for x in (HERE / "profile_training.json", tmp_path / "profile.json")
    )
    assert [saved[key] for key in ("cycles", "tiles")] == [written[key] for key in ("cycles", "tiles")]


@pytest.mark.parametrize(
    ("name", "serialize", "kept"),
    [
        ("sweep_table.csv", {"a": 2}, 2),
        ("sweep_globs.csv", {"a": 2, "*": 4}, 0),  # it does not say in which order the globs were
    ],
)
def test_a_sweep_resumes(tmp_path, monkeypatch, name, serialize, kept):
    monkeypatch.setattr("ipusim.explore.sweep.table.compiler", lambda: "ipusim 0.1.0")
    monkeypatch.setattr("ipusim.explore.sweep.run.save_plot", lambda *arguments: None)
    for file in (name, f"{name}.json"):
        shutil.copy(HERE / file, tmp_path)
    counts = []
    options = {"target": CHIP, "serialize": serialize, "progress": lambda done, _: counts.append(done)}
    rows = ipusim.sweep(MODEL, {"batch": [1, 2, 3]}, output=tmp_path / name, **options)
    assert counts[0] == kept and all(row["fits"] for row in rows)
    assert [row["cycles"] for row in rows[:kept]] == [26_056, 26_064][:kept]
