"""`fit`: a contest of mixes for each batch size, precision and number of IPUs that is allowed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from ipusim.compiler.advice.effort import check_budget
from ipusim.compiler.batch import Batch, batch_of, dim_as_batch
from ipusim.compiler.families import Family
from ipusim.compiler.kinds import Whole
from ipusim.compiler.model import Model
from ipusim.compiler.options import SCHEMA, Options
from ipusim.compiler.plan import Plan, overridden, with_plan
from ipusim.compiler.remedies import offloading
from ipusim.compiler.sources import Given, load
from ipusim.decoder.either import Subject, has_lengths, open_subject
from ipusim.decoder.source import DecoderSource
from ipusim.errors import Error, unknown
from ipusim.explore.fit.contest import Contest, Outcome
from ipusim.explore.fit.mixes import jobs_of
from ipusim.explore.fit.notes import idle_ipus, limiting_factors, other_mixes, within_total
from ipusim.explore.fit.search import CAUTION, Clock, Progress
from ipusim.explore.fit.shortfall import shortfall
from ipusim.profile.words import counted
from ipusim.target import Target
from ipusim.tile.graph import MOST_IPUS

_FREEDOMS = ("batch", "ipus", "precision")
_OF_THE_GRAPH = ("dims", "shapes", "fixed", "state", "optimizer", "loss")  # the options that `load` reads
_LARGEST_BATCH = 2**16
_LEAST_GAIN = 0.01  # for which the batch grows further


def fit(
    model: Given | DecoderSource,
    *,
    inputs: object = None,
    total_ipus: int | None = None,
    allow: Collection[str] = (),
    batch_dim: str = "batch",
    budget: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Plan:
    """The fastest plan that fits, or else the one that comes closest. Options that are given stay.

    `inputs` is for a module, as in `compile`. With `total_ipus`, it chooses `ipus`, `replicas` and
    `tensor_parallel` within that many, and an update keeps its samples. `allow` may name "batch", "ipus" and
    "precision", and `budget` is in seconds. `progress` is told the number of profiles so far, and the best.
    With `max_length` or `prompt_length`, the model is a decoder. docs/guides/fit.md has more.
    """
    allow = [allow] if isinstance(allow, str) else allow
    if strange := [each for each in allow if each not in _FREEDOMS]:
        raise unknown("thing to allow", strange[0], _FREEDOMS)
    check_budget(budget)
    if total_ipus is not None:
        total_ipus = _checked_total(total_ipus, allow)
    given = _checked(with_plan(options))
    if "ipus" in allow and given.keys() & {"split", "stage_ipus"}:
        raise Error("split and stage_ipus fix the number of IPUs; leave them out, or do not allow ipus")
    if "batch" not in allow and batch_dim != "batch":
        raise Error("batch_dim names the dimension to change; allow batch too")
    subject = open_subject(model, has_lengths(given), inputs)
    kind = _DecoderFit if isinstance(subject, DecoderSource) else _Fit
    return kind(subject, allow, batch_dim, total_ipus, Clock(budget, progress)).plan(given)


def _checked_total(total_ipus: int, allow: Collection[str]) -> int:
    if not Whole(1, MOST_IPUS).accepts(total_ipus):
        raise Error(f"total_ipus must be a whole number from 1 to {MOST_IPUS:,}, not {total_ipus!r}")
    if "ipus" in allow:
        raise Error("total_ipus already lets fit choose the number of IPUs; do not allow ipus as well")
    return int(total_ipus)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Each on its own. Whether they go together can depend on the mix."""
    if strange := [name for name in options if name not in SCHEMA]:
        raise unknown("option", strange[0], SCHEMA)
    given = {name: SCHEMA[name].kind.normal(x) for name, x in options.items() if x is not None}
    for name, x in given.items():
        SCHEMA[name].check(x)
    given = {name: x for name, x in given.items() if not _is_empty(x)}
    return given | {"target": Target.load(given.get("target", Options.target))}


class _Fit:
    def __init__(
        self, model: Subject, allow: Collection[str], batch_dim: str, total_ipus: int | None, clock: Clock
    ) -> None:
        self._model, self._allow, self._batch_dim, self._clock = model, allow, batch_dim, clock
        self._total_ipus = total_ipus

    def plan(self, given: dict[str, Any]) -> Plan:
        if "batch" in self._allow:
            given = self._with_batch(given, self._first_batch(given))
        best = self._over_fewer_ipus(given)
        notes: list[str] = []
        if best.trial.overflow:
            best, notes = self._when_nothing_fits(best, given)
        if not best.trial.overflow:
            notes = [*self._explanation(best, given), *notes]
        if not self._total_ipus:
            notes += idle_ipus(best)
        if self._clock.ran_out:
            notes.append(f"The budget ran out after {counted(self._clock.trials, 'profile')}.")
        trial, trials = best.trial, self._clock.trials
        return Plan(trial.keywords, trial.whole, tuple(notes), trials, best.mixes, best.memory_cost)

    def _explanation(self, best: Outcome, given: dict[str, Any]) -> Iterator[str]:
        yield from limiting_factors(best)
        if self._total_ipus:
            yield from within_total(best, given, self._total_ipus)
        else:
            yield from other_mixes(best, given)
        if best.trial.profile.marginal:
            yield f"It may not fit a real IPU, but no safer plan was found within {CAUTION:.0%} of its speed."

    def _over_fewer_ipus(self, given: dict[str, Any]) -> Outcome:
        best = self._over_precisions(given)
        if best.trial.overflow or "ipus" not in self._allow or "ipus" not in given:
            return best
        shards = given.get("tensor_parallel", 1)
        counts = (shards << n for n in reversed(range((given["ipus"] // shards - 1).bit_length())))
        fewer = (overridden(given, {"ipus": n}) for n in counts if n > shards or not given.get("pipeline"))
        return self._best_of(best, fewer, self._over_precisions)

    def _when_nothing_fits(self, closest: Outcome, given: dict[str, Any]) -> tuple[Outcome, list[str]]:
        """More IPUs if it may take them, or else notes of what would fit."""
        notes, ipus = shortfall(self._model, closest, self._clock)
        if ipus and self._may_add_ipus(given):
            closest = self._best_of(closest, [overridden(given, {"ipus": ipus})], self._over_precisions)
        return closest, notes if closest.trial.overflow else []

    def _may_add_ipus(self, given: dict[str, Any]) -> bool:
        return "ipus" in self._allow and "ipus" not in given

    def _first_batch(self, given: dict[str, Any]) -> int:
        if isinstance(self._model, Model):
            raise Error(
                f"the shapes of {self._model.title} are fixed by its inputs, so fit cannot change the "
                "batch; call fit for each size"
            )
        defaults = self._model.dims if isinstance(self._model, Family) else {}
        if not (batch := {**defaults, **given.get("dims", {})}.get(self._batch_dim)):
            raise Error(
                f"to change the batch, its dimension needs a value to start from, and "
                f"{self._batch_dim!r} has none; give it one, or name another dimension with batch_dim"
            )
        return int(batch)

    def _batch(self, given: dict[str, Any]) -> int:
        return int(given.get("dims", {}).get(self._batch_dim, 1))

    def _with_batch(self, given: dict[str, Any], size: int) -> dict[str, Any]:
        return overridden(given, {"dims": {self._batch_dim: size}})

    def _over_precisions(self, given: dict[str, Any]) -> Outcome:
        best = self._over_batches(given)
        for changes in self._precisions(given) if "precision" in self._allow else ():
            if given | changes != given:
                best = self._best_of(best, [given | changes], self._over_batches)
        return best

    def _precisions(self, given: dict[str, Any]) -> list[dict[str, Any]]:
        half = {} if given.get("precision") in ("half", "fp8") else {"precision": "half"}
        return [half, half | {"partials": "half"}]

    def _over_batches(self, given: dict[str, Any]) -> Outcome:
        first = self._search(given)
        if "batch" not in self._allow:
            return first
        smaller, larger = map(list, self._other_batches(given))
        if not first.trial.overflow:  # its replicas may have divided the batch already
            smaller = [each for each in smaller if self._batch(each) < self._batch(first.job.keywords)]
        best = first if first.trial.overflow else self._best_of(first, larger, self._search)
        return self._best_of(first, smaller, self._search) if best is first else best

    def _best_of(
        self, best: Outcome, series: Iterable[dict[str, Any]], search: Callable[[dict[str, Any]], Outcome]
    ) -> Outcome:
        """Go on along the series until one fits, and then for as long as it gains."""
        for given in series:
            if not self._clock.allows_another():
                break
            try:
                before, best = best, min(best, search(given), key=self._rank)
            except Error:  # as when too few micro-batches are left for a pipeline
                break
            if not before.trial.overflow and self._cycles(best) > (1 - _LEAST_GAIN) * self._cycles(before):
                break
        return best

    def _search(self, given: dict[str, Any]) -> Outcome:
        decodes = isinstance(self._model, DecoderSource)
        jobs = jobs_of(given, self._total_ipus, decodes, self._batch_to_divide(given))
        return Contest(self._model, jobs, self._clock).winner()

    def _batch_to_divide(self, given: dict[str, Any]) -> Batch | None:
        """The batch, if `fit` chooses the replicas of a training job, and an option can change its size."""
        if not self._total_ipus or "optimizer" not in given or "replicas" in given:
            return None
        if isinstance(self._model, Model | DecoderSource):
            return None
        options = Options.of({name: given.get(name) for name in _OF_THE_GRAPH})
        model = load(self._model, options)
        return dim_as_batch(model, self._batch_dim) if "batch" in self._allow else batch_of(model, options)

    def _cycles(self, outcome: Outcome) -> float:
        """For one sample, if the batch may change, and else for one micro-batch."""
        if "batch" not in self._allow:
            return outcome.cycles
        return outcome.cycles / (self._batch(outcome.job.keywords) * outcome.job.parts)

    def _rank(self, outcome: Outcome) -> tuple[float, float]:
        return outcome.trial.overflow, self._cycles(outcome)

    def _other_batches(self, given: dict[str, Any]) -> Iterator[Iterator[dict[str, Any]]]:
        """The smaller ones and the larger ones, nearest first. In training, an update keeps its samples."""
        batch, training = self._batch(given), "optimizer" in given
        total = batch * given.get("accumulation", 1)
        if training:
            sizes = [size for size in range(1, min(total, _LARGEST_BATCH) + 1) if total % size == 0]
        else:
            sizes = [1 << n for n in range(_LARGEST_BATCH.bit_length())]
        for series in ([x for x in reversed(sizes) if x < batch], [x for x in sizes if x > batch]):
            yield (
                self._with_batch(given, size) | ({"accumulation": total // size} if training else {})
                for size in series
            )


class _DecoderFit(_Fit):
    """For the most tokens a second. No pipeline can fill, so its stages take turns."""

    def plan(self, given: dict[str, Any]) -> Plan:
        if self._batch_dim != "batch":
            raise Error("a decoder's batch is the option batch; leave out batch_dim")
        return super().plan({"pipeline": False} | given)

    def _when_nothing_fits(self, closest: Outcome, given: dict[str, Any]) -> tuple[Outcome, list[str]]:
        """Streaming the weights is tried first, since a budget may not last for the notes."""
        streamed = closest
        if "offload_weights" not in given and not self._may_add_ipus(given):
            remedies = offloading(closest.trial.profile, closest.pieces.options)
            streamed = self._best_of(
                closest, (given | dict(x.changes) for x in remedies), self._over_precisions
            )
        best, notes = super()._when_nothing_fits(closest, given)
        if streamed.trial.overflow:
            return best, notes
        return streamed, [
            "The weights do not fit, so they are streamed. Without streaming:",
            notes[-1],
        ]

    def _first_batch(self, given: dict[str, Any]) -> int:
        return self._batch(given)

    def _batch(self, given: dict[str, Any]) -> int:
        return int(given.get("batch", 1))

    def _with_batch(self, given: dict[str, Any], size: int) -> dict[str, Any]:
        return given | {"batch": size}

    def _precisions(self, given: dict[str, Any]) -> list[dict[str, Any]]:
        half, *others = super()._precisions(given)
        return [
            half,
            *others,
            *(half | {"weight_bits": bits} for bits in (8, 4) if "weight_bits" not in given),
        ]


def _is_empty(option: object) -> bool:
    return isinstance(option, Collection) and not isinstance(option, str) and not len(option)
