import pickle

import pytest

from ipusim import Error, Target
from ipusim.target import builtin_names, released
from ipusim.target.target import BASES

CHIP = 'name = "wide"\nbase = "bow"\ntiles = 2048\n\n[basis]\ntiles = "published: a datasheet"\n'


def loaded(tmp_path, contents):
    path = tmp_path / "chip.toml"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return Target.load(path)


@pytest.mark.parametrize("name", builtin_names())
def test_every_constant_has_a_basis_and_survives_toml(name, tmp_path):
    target = Target.load(name)
    for basis in target.basis.values():
        kind, source = basis.split(": ", 1)
        assert kind in BASES and not source.startswith("set in")
    again = loaded(tmp_path, target.to_toml())
    assert (again, again.name, again.basis) == (target, name, target.basis)
    assert pickle.loads(pickle.dumps(target)) == target


def test_nothing_fitted_on_gc2_passes_for_fitted_on_a_later_chip():
    for name in builtin_names()[1:]:
        inherited = Target.load(name).basis.items() & Target.load("gc2").basis.items()
        assert not [key for key, basis in inherited if basis.startswith("fitted")]


def test_a_file_changes_its_base_and_what_it_leaves_unexplained_is_a_guess(tmp_path):
    chip = loaded(tmp_path, "workers = 8\n" + CHIP)
    assert (chip.name, chip.tiles, chip.workers, chip.clock_hz) == ("wide", 2048, 8, 1.85e9)
    assert "workers" in chip.guessed(["compute"]) and "tiles" not in chip.guessed(["memory"])
    assert "tiles" in Target.load(chip, tiles=64).guessed(["memory"])


def test_any_text_survives_toml(tmp_path):
    chip = loaded(tmp_path, CHIP.replace("a datasheet", '\\"\U0001d465\\" in \u00b5s'))
    assert loaded(tmp_path, chip.to_toml()).basis["tiles"] == 'published: "\U0001d465" in \u00b5s'


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    assert loaded(tmp_path, "\ufeff" + CHIP.replace("\n", "\r\n")) == loaded(tmp_path, CHIP)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("tiles = 0", "from 1 to 32768, not 0"),
        ("tiles = 1_000_000_000", "from 1 to 32768"),
        ("tiles = 1e9", "not 1000000000$"),
        ("tiles = 2.5", "whole number"),
        ("tiles = true", "whole number"),
        ('clock_hz = "fast"', "must be a number"),
        ("clock_hz = nan", "must be a number"),
        ("vector_bytes = 6", "multiple of 4"),
        ("tile_byte = 1024", "did you mean 'tile_bytes'"),
        ('bas = "bow"', "did you mean 'base'"),
        ('base = "gc20"', "did you mean 'gc200'"),
        ('[basis]\ntils = "guessed"', "did you mean 'tiles'"),
        ("[basis]\ntiles = 64", "go above"),
        ("", "empty"),
        ("format = 2", "format 2"),
        ("tiles = ", "chip.toml"),
        ("tiles = 64".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, contents, message):
    with pytest.raises(Error, match=message):
        loaded(tmp_path, contents)


def test_a_misspelt_chip_or_override_gets_the_nearest_name():
    with pytest.raises(Error, match="did you mean 'c600'"):
        Target.load("c60")
    with pytest.raises(Error, match="did you mean 'clock_hz'"):
        Target.load("bow", clock=1e9)


def test_the_table_of_vertices_is_overridden_cell_by_cell(tmp_path):
    bow, chip = Target.load("bow"), loaded(tmp_path, 'base = "bow"\n[vertex]\nsin.float = 4\n')
    assert chip.changes_from(bow) == {"vertex.sin.float": 4} and chip.vertex["sin"] == {
        "float": 4,
        "half": 25,
    }
    assert (
        chip == Target.load(bow, vertex={"sin": {"float": 4}}) == Target.load(bow, **{"vertex.sin.float": 4})
    )
    assert hash(chip) != hash(bow) and loaded(tmp_path, chip.to_toml()) == chip
    assert "sin," in chip.guessed(["compute"])["vertex"].split()
    assert "sin," not in bow.guessed(["compute"])["vertex"].split()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("vertex.sine.half = 1", "did you mean 'vertex.sin.half'"),
        ("vertex.sin = 1", "did you mean 'vertex.sin."),
        ("vertex.sin.half = -1", "from 0 to"),
        ("vertex.sin.half = [25, 1]", "must be a number"),
        ("[basis]\nvertex.sine = 'guessed'", "did you mean 'vertex.sin'"),
    ],
)
def test_a_bad_cell_is_refused(tmp_path, contents, message):
    with pytest.raises(Error, match=message):
        loaded(tmp_path, contents)


@pytest.mark.parametrize("name", builtin_names())
@pytest.mark.parametrize("renamed", [False, True])
def test_a_released_dump_takes_later_constants_from_the_chip_that_it_was(tmp_path, name, renamed):
    written = {**released.CHIPS[name], "tiles": 100}
    lines = [f'name = "{"mine" if renamed else name}"', *(f"{key} = {x}" for key, x in written.items())]
    assert loaded(tmp_path, "\n".join(lines)) == Target.load(name, **written)


def test_a_short_file_with_no_base_changes_a_gc200_whatever_its_name(tmp_path):
    assert loaded(tmp_path, 'name = "gc2"\ntiles = 100') == Target.load("gc200", tiles=100)
