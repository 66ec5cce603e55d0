"""The bounds on simulating advice."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real

from ipusim.errors import Error


@dataclass(frozen=True)
class Effort:
    """The most changes to simulate, and the most CPU time for all of them together."""

    trials: int
    seconds: float
    profiles: float = 0  # times the first profile's own seconds, if that is more

    def limited(self, trials: int | None, budget: float | None) -> Effort:
        """With the user's own bounds, where there are any."""
        if trials is not None and not (isinstance(trials, Integral) and trials >= 0):
            raise Error(f"trials must be a whole number of at least 0, not {trials!r}")
        check_budget(budget)
        trials = self.trials if trials is None else trials
        return replace(self, trials=trials) if budget is None else Effort(trials, budget)


BRIEF, THOROUGH = Effort(3, 10, 1.5), Effort(8, 60, 5)
"""For `profile -o`; and for `--suggest` and `ipusim.advise`."""


def check_budget(budget: float | None) -> None:
    if budget is not None and not (isinstance(budget, Real) and 0 < float(budget) < math.inf):
        raise Error(f"budget must be a positive number of seconds, not {budget!r}")
