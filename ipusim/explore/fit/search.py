"""The search for one model on one mix of stages, shards and replicas.

A recipe is the options that trade time for memory. Each profile leaves ideas: the best untried split for
its own recipe, and one for each recipe a step away. The most promising idea is profiled next, until none
promises to beat the best.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from ipusim.compiler.measured_costs import measured_costs
from ipusim.compiler.options import Options
from ipusim.compiler.remedies import Remedy, less_code, more_room, relaxations, savings
from ipusim.decoder.either import Subject, main_program, profile_of
from ipusim.errors import Error
from ipusim.explore.fit.pieces import Pieces
from ipusim.passes.multi.candidates import Candidates
from ipusim.passes.multi.chain import Split
from ipusim.passes.multi.costs import Costs
from ipusim.profile import DecoderProfile, Profile

Progress: TypeAlias = Callable[[int, Any], object]
"""Is told the number of profiles so far, and the best, which may be a decoder's."""

_LEAST_TRIALS, _MOST_TRIALS = 16, 120
_NODE_TRIALS = 2400  # trials times nodes: a small model's profiles are cheap, so it gets more
_MOST_TRIALS_TO_FIT = 6  # after these, speed no longer counts until something fits
_BRIEF_TRIALS = 24  # to find something that fits, where another search may find it instead
_LAST_TRIALS = 4  # of a budget; nor does it in these
_LEAST_SECONDS, _MOST_PROFILE_TIMES = 40, 18  # without a budget, in case later profiles are far slower
_DOUBT = 0.1  # with trials to spare, ideas that promise this much less than the best are still tried
_LEAST_GAIN = 0.003
CAUTION = 0.03  # a plan may be this much slower than a marginal one, and still be preferred
_LATEST = 4  # profiles of a recipe that its predictions rest on


class Clock:
    """Counts the profiles of all searches, and says whether there is time for one more."""

    def __init__(self, seconds: float | None, progress: Progress | None) -> None:
        self.seconds, self.trials, self.ran_out = seconds, 0, False
        self._progress = progress
        self._best: Trial | None = None
        self._start = self._last = time.monotonic()
        self._longest = 0.0

    def tick(self, trial: Trial) -> None:
        now = time.monotonic()
        self._longest, self._last, self.trials = max(self._longest, now - self._last), now, self.trials + 1
        if self._progress:
            self._best = min(
                self._best or trial,
                trial,
                key=lambda x: (x.overflow, -(x.profile.throughput or 0) / x.caution),
            )
            self._progress(self.trials, self._best.whole)

    @property
    def trials_left(self) -> float:
        if self.seconds is None or not self.trials:
            return math.inf
        return (self._start + self.seconds - time.monotonic()) / self._longest

    def allows_another(self) -> bool:
        self.ran_out |= self.trials_left < 1
        return not self.ran_out


class Trial(NamedTuple):
    keywords: dict[str, Any]
    recipe: dict[str, Any]
    split: Split
    whole: Profile | DecoderProfile
    costs: Costs

    @property
    def profile(self) -> Profile:
        return main_program(self.whole)

    @property
    def overflow(self) -> float:
        return max(self.profile.fullness - 1, 0)

    @property
    def stores_too_much(self) -> bool:
        """For these IPUs, however it is shared among them."""
        return bool(
            self.costs.pieces.stored.sum() > self.profile.one_shard.ipus * self.profile.target.tile_bytes
        )

    @property
    def caution(self) -> float:
        """The factor on its time in any comparison."""
        return 1 + CAUTION * self.profile.marginal

    @property
    def rank(self) -> tuple[float, float]:
        return self.overflow, self.caution * self.profile.cycles.total


class _Idea(NamedTuple):
    recipe: dict[str, Any]
    split: Split
    cycles: float = 0
    overflow: float = 0
    doubt: float = 1  # grows as the same recipe disappoints

    @property
    def promise(self) -> float:
        """Cycles, and more of them the less likely it is to fit."""
        return self.cycles * self.doubt * (1 + 10 * self.overflow + 0.05 * (self.overflow > 0))


@dataclass(frozen=True)
class _Patience:
    """When a search stops: when its trials or its time are spent, or no idea promises enough."""

    trials: int
    deadline: float  # in CPU seconds
    rival_cycles: float = math.inf
    trials_to_fit: int = _MOST_TRIALS

    @staticmethod
    def of(nodes: int, first_seconds: float, has_budget: bool) -> _Patience:
        """From the time that the first profile took. A budget of the user's is for the clock to keep."""
        if has_budget:
            return _Patience(_MOST_TRIALS, math.inf)
        trials = min(max(_NODE_TRIALS // max(nodes, 1), _LEAST_TRIALS), _MOST_TRIALS)
        seconds = max(_LEAST_SECONDS, _MOST_PROFILE_TIMES * first_seconds) - first_seconds
        return _Patience(trials, time.process_time() + seconds)

    def might_win(self, idea: _Idea) -> bool:
        """Against the rival, if it fitted."""
        return idea.cycles < (1 + _DOUBT) * self.rival_cycles

    def settles_for_fitting(self, tried: int) -> bool:
        """Whether speed has ceased to count, in a search where nothing fits yet."""
        return tried >= max(_MOST_TRIALS_TO_FIT, min(self.trials, self.trials_to_fit) // 3)

    def is_worth_trying(self, idea: _Idea, best_cycles: float, tried: int) -> bool:
        """Once something fits."""
        has_trials_to_spare = self.trials > 2 * _LEAST_TRIALS and tried < 4 * _LEAST_TRIALS
        margin = 1 + _DOUBT if has_trials_to_spare else 1 - _LEAST_GAIN
        return idea.promise < margin * best_cycles and time.process_time() <= self.deadline


@dataclass
class _History:
    tried: list[Split] = field(default_factory=list)
    costs: list[Costs] = field(default_factory=list)


class Search:
    best: Trial
    """The fastest that fits, or else the one that comes closest."""
    quickest: Trial
    """Whether or not it fits."""

    def __init__(
        self, model: Subject, given: Mapping[str, Any], clock: Clock, recipe: Mapping[str, Any] | None = None
    ) -> None:
        """Profiles a first guess, with this recipe. What is given stays as it is."""
        self._model, self._clock = model, clock
        self.pieces = Pieces(model, given)
        self._given = {**given, "ipus": self.pieces.ipus * self.pieces.options.tensor_parallel}
        self._guesses = {on: self.pieces.first_guesses(on) for on in (True, False)}
        self._ideas: dict[str, _Idea] = {}
        self._histories: dict[str, _History] = {}
        self._results: set[object] = set()
        start = time.process_time()
        self._begin(dict(recipe or {}))
        self._first_seconds = time.process_time() - start

    @property
    def promise(self) -> float:
        """The cycles that it may come to, and more of them the less likely those are to fit."""
        so_far = _Idea({}, self.best.split, self.best.profile.cycles.total, self.best.overflow)
        return min(each.promise for each in (so_far, *self._ideas.values()))

    def improve(self, rival_cycles: float, is_last_resort: bool) -> None:
        """Until its patience ends. The rival is the best that fits from other searches, for the same work."""
        has_budget = self._clock.seconds is not None
        patience = _Patience.of(len(self.pieces.chain.graph), self._first_seconds, has_budget)
        if not is_last_resort:
            patience = replace(patience, rival_cycles=rival_cycles, trials_to_fit=_BRIEF_TRIALS)
        for tried in range(1, patience.trials):
            self._ideas = {key: idea for key, idea in self._ideas.items() if patience.might_win(idea)}
            if not (idea := self._next_idea(self.best, patience, tried)) or not self._clock.allows_another():
                break
            self._try(idea)

    def any_that_fits(self) -> Trial:
        for _ in range(_MOST_TRIALS_TO_FIT):
            if not self.best.overflow or not (idea := self._smallest(self.best)):
                break
            if self._clock.allows_another():
                self._try(idea)
        return self.best

    def _begin(self, recipe: dict[str, Any]) -> None:
        if "pipeline" in self._given:
            starts = [(recipe, self._given["pipeline"])]
        else:
            starts = [({**recipe, "pipeline": True}, True)] * bool(self._guesses[True]) + [(recipe, False)]
        for start, pipelined in starts:
            if not (guesses := self._guesses[bool(pipelined)]):
                profile_of(self._model, self._given | start)  # its refusal says why
                raise Error("no split suits these options; give split and stage_ipus")
            if not (refusal := self._try(_Idea(start, guesses[0]))):
                return
        assert refusal
        raise refusal

    def _next_idea(self, best: Trial, patience: _Patience, tried: int) -> _Idea | None:
        if best.overflow and tried >= patience.trials_to_fit:
            return None
        if best.overflow and (patience.settles_for_fitting(tried) or self._clock.trials_left < _LAST_TRIALS):
            return self._smallest(best)
        idea = min(self._ideas.values(), key=lambda each: each.promise, default=None)
        if idea and (best.overflow or patience.is_worth_trying(idea, best.rank[1], tried)):
            return idea
        return None

    def _smallest(self, closest: Trial) -> _Idea | None:
        idea = min(self._ideas.values(), key=lambda each: (each.overflow, each.promise), default=None)
        return idea if idea and idea.overflow < 0.95 * closest.overflow else None

    def _try(self, idea: _Idea) -> Error | None:
        """Returns the compiler's refusal, if there is one."""
        self._ideas.pop(key := _key(idea.recipe), None)
        history = self._histories.setdefault(key, _History())
        history.tried.append(idea.split)
        keywords = {**self._given, **self.pieces.keywords(idea.split), **idea.recipe}
        try:
            profile = main_program(whole := profile_of(self._model, keywords))
        except Error as error:  # not every option suits every model
            return error
        options = Options.of(keywords)
        costs = measured_costs(self.pieces, options, idea.split, profile.one_shard)
        history.costs.append(costs)
        trial = Trial(keywords, idea.recipe, idea.split, whole, costs)
        if not self._results:
            self.best = self.quickest = trial
        self.best = min(self.best, trial, key=lambda each: each.rank)
        self.quickest = min(self.quickest, trial, key=lambda each: each.profile.cycles.total)
        result = idea.split, profile.cycles, profile.peak_bytes.tobytes()
        if result not in self._results:  # or else the recipe is an earlier one in all but name
            self._results.add(result)
            self._learn(trial, options, history)
        self._clock.tick(trial)
        return None

    def _learn(self, trial: Trial, options: Options, history: _History) -> None:
        profile, count = trial.profile, len(history.tried)
        too_much_code = max(profile.code_need.share - 1, 0)  # which saving other memory does not cure
        starts = [*history.tried, *self._guesses[options.pipeline]]
        candidates = Candidates(history.costs[-_LATEST:], starts)
        if found := candidates.best(tried=history.tried):
            doubt = (1.3 if found.overflow else 1.003) ** (count - 1)
            self._ideas[_key(trial.recipe)] = _Idea(trial.recipe, *found, doubt)
        cures = list(savings(profile, options, profile.worst_tile, self.pieces.serializable))
        if trial.stores_too_much:  # no other cure can be enough
            cures = [each for each in cures if each.changes.keys() & {"shard_state", "offload_state"}]
        for remedy in (*cures, *relaxations(options)):
            if found := candidates.best(remedy.saved_bytes):
                split, cycles, overflow = found
                self._propose(trial, remedy, split, cycles, max(overflow, too_much_code))
        for remedy in less_code(profile, options) if profile.code_decides else ():
            overflow = max(profile.memory_need.share - 1, 0)
            self._propose(trial, remedy, trial.split, profile.cycles.total, overflow)
        if trial is self.best and profile.fits:
            for remedy in more_room(profile, options):
                self._propose(trial, remedy, trial.split, profile.cycles.total, 0)

    def _propose(self, parent: Trial, remedy: Remedy, split: Split, cycles: float, overflow: float) -> None:
        recipe = _without_defaults(parent.recipe | dict(remedy.changes))
        if _key(recipe) not in self._histories and self._given.keys().isdisjoint(remedy.changes):
            self._ideas[_key(recipe)] = _Idea(recipe, split, cycles * remedy.slowdown, overflow)


def _without_defaults(recipe: Mapping[str, Any]) -> dict[str, Any]:
    defaults = Options()
    return {name: choice for name, choice in recipe.items() if choice != getattr(defaults, name)}


def _key(recipe: Mapping[str, Any]) -> str:
    return repr(sorted(recipe.items()))
