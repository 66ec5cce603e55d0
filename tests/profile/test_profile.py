import copy
import csv
import json
import random

import numpy as np
import pytest

import ipusim
from ipusim import tile, tilelib
from ipusim.profile import Profile, diff
from ipusim.tile.memory import MemoryMap
from tests.support import faults

SMALL = ipusim.Target.load("gc200", tiles=16)


@pytest.fixture(scope="module")
def trainer():
    return faults.pipelined(
        faults.mlp([32] * 5, 8), target=SMALL, accumulation=6, replicas=2, split=["layer2/fc"]
    )


@pytest.fixture(scope="module")
def profile(trainer):
    return trainer.profile()


def test_the_parts_add_up(profile):
    data = profile.to_dict()
    total = data["cycles"].pop("total")
    assert sum(data["cycles"].values()) == sum(op["cycles"] for op in data["ops"]) == total
    assert all(sum(op["phases"].values()) == op["cycles"] for op in data["ops"])
    assert profile.blocks[-1].duration == total
    assert list(profile.pipeline_cycles) == ["fill", "steady state", "drain", "update"]
    assert profile.throughput == pytest.approx(8 * 6 * 2 / profile.seconds)
    for field in ("compute_cycles", "sent_bytes", "received_bytes"):
        by_step = sum(step.executions * getattr(profile.step_tiles(step), field) for step in profile.steps)
        assert by_step.tolist() == data["tiles"][field]
    assert all(0 <= op.peak_share <= 1 and 0 <= (op.tile_balance or 0) <= 1 for op in profile.ops)


def test_every_tile_is_accounted_for(trainer, profile):
    allocated = MemoryMap(trainer._lowered).addresses(range(32))
    for (ipu, number), expected in zip(np.ndindex(2, 16), allocated, strict=True):
        held, addresses = profile.tile(ipu, number), profile.addresses(ipu, number)
        assert sum(held.categories.values()) == held.peak_bytes == profile.peak_bytes[ipu, number]
        assert (
            held.live_bytes[held.peak_moment] == held.peak_bytes - held.categories["gaps"] <= held.peak_bytes
        )
        assert profile.reserved_tiles("exchange code")[ipu, number] == held.categories["exchange code"]
        np.testing.assert_array_equal(addresses, np.where(held.variable_bytes > 0, expected, -1))
        assert (addresses + held.variable_bytes).max() == held.peak_bytes
    with pytest.raises(ipusim.Error, match="no tile 16 of IPU 0"):
        profile.tile(0, 16)


def test_all_leads_back_to_a_node_or_a_pass(profile):
    for each in (*profile.steps, *profile.variables):
        assert each.origin.sources or each.origin.added_by or each.origin.type in ("HostLoad", "HostStore")
    for step in profile.steps:
        if profile.step_tiles(step).received_bytes.any() and not step.reduced_bytes:
            assert step.moves and all(move.reason for move in step.moves)
        if step.kind == "compute":
            explained = sum(move.cycles for move in step.moves)
            assert explained == pytest.approx(step.cycles.exchange + step.cycles.link, abs=len(step.moves))
    crossing = [(step, move) for step in profile.steps for move in step.moves if move.cause == "link"]
    assert any("layer1/tanh is made on IPU 0" in move.reason for _, move in crossing)
    assert sum(step.executions * move.bytes for step, move in crossing) == profile.link_bytes.sum() > 0
    assert {step.stage for step in profile.steps} == {None, 0, 1, 2}
    assert profile.stash_bytes[0] > 0 == profile.stash_bytes[1]


def test_variables_with_one_cause_are_one_line():
    worst = ipusim.compile(faults.mlp([64] * 21, 8), target=SMALL).profile().worst_tile
    assert worst.largest_variables["weights of MatMul (20 variables)"] == 20 * 64 * 64 * 4 // 16


def test_an_ops_figures():
    profile = ipusim.compile(faults.mlp([256, 512], 128)).profile()
    op, target = profile.op("layer0/fc"), profile.target
    assert (op.layer, op.type, op.sources) == ("layer0", "MatMul", ("layer0/fc",))
    assert op.flops == pytest.approx(2 * 128 * 256 * 512, rel=0.05)  # and the sums of the partials
    assert op.peak_share == pytest.approx(op.flops / (op.cycles.total / target.clock_hz) / 62.4e12, rel=0.01)
    assert op.plan.startswith("AMP") and op.memory_bytes > op.always_live_bytes >= 4 * 256 * 512
    with pytest.raises(ipusim.Error, match="did you mean 'layer0/fc'"):
        profile.op("layer0/f")


def test_hand_built_steps_are_ops():
    ops = faults.copied_before_matmul(True).ops
    assert [(op.name, op.type) for op in ops] == [("copy to turned", "Copy"), ("product", "matmul")]


def test_the_verdict_records_no_detail(monkeypatch):
    calls = []
    for name in ("record_execution", "record_memory", "record_placement"):
        monkeypatch.setattr(f"ipusim.profile.profile.{name}", lambda *_: calls.append(1))
    profile = faults.on_one_tile(False)
    assert profile.fits and profile.seconds and profile.bottleneck == "host" and not calls


def test_a_saved_profile_loads_whole(profile, tmp_path):
    profile.save(tmp_path / "a")
    loaded = Profile.load(tmp_path / "a")
    loaded.save(tmp_path / "b")
    assert sorted(x.name for x in (tmp_path / "b").iterdir()) == ["profile.json", "report.html", "trace.json"]
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()
    assert json.loads((tmp_path / "a/profile.json").read_text()) == profile.to_dict()
    assert (loaded.steps, loaded.ops, loaded.findings) == (profile.steps, profile.ops, profile.findings)
    assert not diff(profile, loaded).cycles_by_op


def test_an_empty_program_and_a_vast_one(tmp_path):
    g = tile.Graph(SMALL)
    Profile.of(g).save(tmp_path)
    assert Profile.load(tmp_path).cycles.total == 0
    x = g.variable(np.float32, [2**33], "x", initial=lambda: None)
    g.set_tile_mapping(x, 1)
    tilelib.map_in_place(g, np.exp, x)
    Profile.of(g).save(tmp_path)
    assert Profile.load(tmp_path).worst_tile.categories["weights"] == 2**35


def test_a_failed_save_replaces_nothing(profile, tmp_path):
    (tmp_path / "profile.json").write_text("old")
    (tmp_path / "trace.json").mkdir()
    with pytest.raises(ipusim.Error, match="cannot write"):
        profile.save(tmp_path)
    assert (tmp_path / "profile.json").read_text() == "old" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: '{"traceEvents": []}', "other JSON"),
        (lambda text: "[" * 100_000, "not a whole"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"values": "e', '"values": "A'), "per-tile counts"),
        (lambda text: text.replace('"detail"', '"other"'), "missing required field `detail`"),
        (lambda text: text.replace('"critical_executions": 1,', '"critical_executions": 2,'), "add up"),
    ],
)
def test_damaged_files_are_refused(profile, tmp_path, spoil, message):
    (tmp_path / "profile.json").write_text(spoil(json.dumps(profile.to_dict())))
    with pytest.raises(ipusim.Error, match=f"profile.json.*{message}"):
        Profile.load(tmp_path)


def test_a_file_edited_on_windows_loads(profile, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(profile.to_dict(), indent=1), "utf-8-sig", newline="\r\n")
    assert Profile.load(tmp_path / "p.json").ops == profile.ops


def test_any_edit_gives_a_usable_profile_or_an_error(tmp_path):
    original = faults.pipelined(faults.mlp([8] * 3, 2), target=SMALL, accumulation=4).profile().to_dict()
    chance, refused = random.Random(0), 0
    for _ in range(60):
        data = copy.deepcopy(original)
        holder, key = data, chance.choice(["detail"] * 8 + ["target", "tiles", "setup", "replicas"])
        while isinstance(inner := holder[key], dict | list) and inner and chance.random() < 0.95:
            holder, key = inner, chance.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        holder[key] = chance.choice([None, -1, 0, 10**6, 10**30, "x", [], {}])
        (tmp_path / "profile.json").write_text(json.dumps(data))
        try:
            loaded = Profile.load(tmp_path)
        except ipusim.Error:
            refused += 1
        else:
            loaded.save(tmp_path / "again")
    assert 20 < refused < 60


def test_names_stay_text_in_csv_and_notebooks(tmp_path):
    profile = ipusim.compile(faults.mlp([64] * 4, 64, faults.HOSTILE), target=SMALL).profile()
    profile.save_csv(tmp_path / "ops.csv")
    rows = list(csv.DictReader((tmp_path / "ops.csv").read_text().splitlines()))
    assert [row["name"] for row in rows if row["type"] == "MatMul"] == [faults.HOSTILE[0], "'=1+1", "[bold]"]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert sum(int(row["cycles"]) for row in rows) == profile.cycles.total
    html = ipusim.compile(faults.mlp([512] * 2, 64, faults.HOSTILE[:1]), target=SMALL).profile()._repr_html_()
    assert "&lt;img src=x" in html and "<img" not in html and "Fits" in html
