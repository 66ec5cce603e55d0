"""Plans: the options of a compilation, and how other options override them."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ipusim.compiler.kinds import ByName
from ipusim.compiler.options import SCHEMA
from ipusim.compiler.plan_file import Stored, options_as_toml, read_options
from ipusim.errors import Error, listed
from ipusim.files import replacing
from ipusim.profile import DecoderProfile, Profile
from ipusim.profile.limits import COMPUTE, limits

_BY_NAME = [name for name, option in SCHEMA.items() if isinstance(option.kind, ByName)]


@dataclass(frozen=True)
class Mix:
    """One way to share the IPUs that `fit` weighed."""

    ipus: int
    """In one replica. Its stages are `ipus / tensor_parallel`."""
    replicas: int
    tensor_parallel: int
    verdict: str
    """That of its best profile, or why it has none."""
    fits: bool | None = None
    throughput: float | None = None
    """Of its best profile. A search stops early once its mix cannot win, so more may be possible."""
    accumulation: int = 1
    """The micro-batches that each replica takes in an update. Its batch is sized to match."""


@dataclass(frozen=True)
class Plan:
    """What `ipusim.fit` returns, and what `plan=` takes besides a file."""

    options: Mapping[str, Any]
    """The keywords of `compile`: those that were given, and those that were chosen."""
    profile: Profile | DecoderProfile
    notes: tuple[str, ...] = ()
    """What limits the plan and the search, and if nothing fits, what would."""
    trials: int = 0
    """How many set-ups were profiled."""
    mixes: tuple[Mix, ...] = ()
    """The mixes of stages, tensor parallelism and replicas that were weighed. The plan's own is first."""
    memory_cost: float = 0
    """The share of its time that would be saved by the fastest set-up that did not fit."""

    @property
    def fits(self) -> bool:
        return self.profile.fits

    @property
    def marginal(self) -> bool:
        return self.profile.marginal

    @property
    def limits(self) -> dict[str, float]:
        """Shares of the time, the largest first, under names such as "compute" and "pipeline ramp"."""
        return limits(self._main)

    @property
    def limit(self) -> str:
        """The first of `limits`, or "memory" if the plan does not fit, or fitting costs more than that."""
        name, share = next(iter(self.limits.items()), (COMPUTE, 1))
        return name if self.fits and self.memory_cost <= share * (1 - self.memory_cost) else "memory"

    @property
    def _main(self) -> Profile:
        return self.profile.decode if isinstance(self.profile, DecoderProfile) else self.profile

    def to_dict(self) -> dict[str, Any]:
        """For JSON. The options are spelt as in the plan's file."""
        options = tomllib.loads(options_as_toml(self.options))
        del options["format"]
        return {
            "fits": self.fits,
            "marginal": self.marginal,
            "options": options,
            "cycles": self._main.cycles.total,
            "seconds": self._main.seconds,
            "throughput": self._main.throughput,
            "limit": self.limit,
            "limits": self.limits,
            "memory_cost": self.memory_cost,
            "notes": list(self.notes),
            "trials": self.trials,
            "mixes": list(map(asdict, self.mixes)),
        }

    def to_toml(self) -> str:
        profile = self._main
        if isinstance(self.profile, DecoderProfile):
            speed = f"It makes {self.profile.tokens_per_second:,.1f} tokens a second"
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
    """A change to a table such as `dims` replaces only the entries that it names.

    A split is for one number of stages, so other IPUs drop it, unless `tensor_parallel` keeps pace.
    """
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
