"""Plans: the options of a compilation, and how other options override them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipusim.compiler.kinds import ByName
from ipusim.compiler.options import SCHEMA
from ipusim.compiler.plan_file import Stored, options_as_toml, read_options
from ipusim.errors import Error, listed
from ipusim.files import replacing
from ipusim.profile import DecoderProfile, Profile

_BY_NAME = [name for name, option in SCHEMA.items() if isinstance(option.kind, ByName)]


@dataclass(frozen=True)
class Plan:
    """What `ipusim.fit` returns, and what `plan=` takes besides a file."""

    options: Mapping[str, Any]
    """The keywords of `compile`: those that were given, and those that were chosen."""
    profile: Profile | DecoderProfile
    notes: tuple[str, ...] = ()
    """What limited the search, and if nothing fits, what would."""
    trials: int = 0
    """How many set-ups were profiled."""

    @property
    def fits(self) -> bool:
        return self.profile.fits

    @property
    def marginal(self) -> bool:
        return self.profile.marginal

    def to_toml(self) -> str:
        if isinstance(profile := self.profile, DecoderProfile):
            speed, profile = f"It makes {profile.tokens_per_second:,.1f} tokens a second", profile.decode
        else:
            speed = f"One run takes {profile.cycles.total:,} cycles"
        return (
            f"# A plan for {profile.setup.model!r}. Use it with --plan or plan=.\n"
            f"# It {profile.verdict.replace('not', 'NOT')}: {profile.verdict_reason}. "
            f"{speed}.\n{options_as_toml(self.options)}"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as scratch:
            scratch.write_text(self.to_toml(), encoding="utf-8", errors="replace")


def with_plan(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords without `plan`. It supplies each option that they leave out or give as None."""
    given = dict(keywords)
    if (plan := given.pop("plan", None)) is None:
        return given
    planned, needs = stored_in(plan)
    if missing := [name for name in needs if given.get(name) is None]:
        raise Error(f"the plan {plan} was made with a Python object for {listed(missing)}; give that too")
    return given | overridden(planned, {name: x for name, x in given.items() if x is not None})


def overridden(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A split is for one number of stages, so other IPUs drop it, unless `tensor_parallel` keeps pace."""
    kept = dict(options)
    if (ipus := kept.get("ipus")) is not None:
        shards, new_ipus = kept.get("tensor_parallel", 1), changes.get("ipus", ipus)
        new_shards = changes.get("tensor_parallel", shards)
        if new_ipus != ipus and isinstance(proportions := kept.get("memory_proportion"), list | tuple):
            kept["memory_proportion"] = min(proportions)
        if new_ipus * shards != ipus * new_shards:
            kept = {name: x for name, x in kept.items() if name not in ("split", "stage_ipus")}
            if new_ipus == new_shards:
                kept.pop("pipeline", None)
    tables = (name for name in _BY_NAME if isinstance(changes.get(name), Mapping))
    return {**kept, **changes, **{name: {**kept.get(name, {}), **changes[name]} for name in tables}}


def stored_in(plan: object) -> Stored:
    if isinstance(plan, Plan):
        return Stored(dict(plan.options), [])
    if not isinstance(plan, str | os.PathLike):
        raise Error(f"plan must be a file, or what ipusim.fit returns, not {plan!r}")
    return read_options(plan)
