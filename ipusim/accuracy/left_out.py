"""Predict each published row with constants that were fitted without its family."""

import tomllib
from collections.abc import Sequence
from pathlib import Path

from ipusim.accuracy.compare import Comparison, validate
from ipusim.accuracy.measurements import Measurement

LEFT_OUT = Path(__file__).with_name("left_out.toml")


def validate_left_out(rows: Sequence[Measurement]) -> list[Comparison]:
    """A row of no family was in no fit, and has its target's own constants."""
    constants = tomllib.loads(LEFT_OUT.read_text("utf-8"))
    families: dict[str, list[Measurement]] = {}
    for row in rows:
        families.setdefault(next((name for name in constants if row.is_of(name)), ""), []).append(row)
    found = {
        x.row.id: x for name, members in families.items() for x in validate(members, constants.get(name))
    }
    return [found[row.id] for row in rows]
