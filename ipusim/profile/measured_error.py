"""How far predictions were from measurements, for each kind of job. docs/accuracy.md has the method."""

from dataclasses import dataclass

from ipusim.target import Target

MEMORY_ERROR = 0.1
"""Of the fullest tile, relative to the prediction."""
_MK2 = ("gc200", "bow", "c600")


@dataclass(frozen=True)
class MeasuredError:
    kind: str
    rows: int = 0
    median: float | None = None
    worst: float | None = None
    """Absolute errors in time, relative to the measurement. None if there are no rows."""

    @property
    def sentence(self) -> str:
        if not self.rows:
            return f"There is no measurement to check {self.kind} against"
        return (
            f"For {self.kind}, the predicted time was off by a median of {self.median:.0%}, and by at most "
            f"{self.worst:.0%}, in {self.rows} measured jobs"
        )


_INFERENCE = MeasuredError("inference on one Mk2 IPU", 8, 0.1, 0.2)
_TRAINING = MeasuredError("training on several Mk2 IPUs", 7, 0.1, 0.35)


def measured_error(target: Target, *, is_model: bool, trains: bool, ipus: int) -> MeasuredError:
    """`ipus` counts those of all replicas."""
    if not is_model:
        return MeasuredError("a hand-built tile program")
    job = f"{'training' if trains else 'inference'} on {'several' if ipus > 1 else 'one'}"
    if target == Target.load("gc2"):
        return MeasuredError(f"{job} Mk1 IPU{'s' * (ipus > 1)}")
    if all(target != Target.load(name) for name in _MK2):
        return MeasuredError("a chip with other constants than a built-in one's")
    kind = f"{job} Mk2 IPU{'s' * (ipus > 1)}"
    return next((each for each in (_INFERENCE, _TRAINING) if each.kind == kind), MeasuredError(kind))
