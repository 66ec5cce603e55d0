"""How far predictions were from measurements, by kind of job. docs/reference/accuracy.md has the method."""

from dataclasses import dataclass

from ipusim.profile.records import Setup
from ipusim.target import Target

MEMORY_ERROR = 0.2
"""Of the fullest tile, as on the one model whose memory is published."""
_MK2 = ("gc200", "bow", "c600")


@dataclass(frozen=True)
class MeasuredError:
    kind: str
    """The kind of job, such as "inference on one Mk2 IPU"."""
    rows: int = 0
    """The number of measured jobs of this kind."""
    median: float | None = None
    """The median error in time, as a share of the measurement. None if there are no rows."""
    worst: float | None = None
    """The largest error in time, as a share of the measurement. None if there are no rows."""

    @property
    def sentence(self) -> str:
        """These figures in words."""
        if not self.rows:
            return f"There is no measurement against which to check {self.kind}"
        return (
            f"For {self.kind}, the predicted time was off by a median of {self.median:.0%}, and by at most "
            f"{self.worst:.0%}, in {self.rows} measured jobs"
        )


MEASURED = (
    MeasuredError("inference on one Mk2 IPU", 16, 0.08, 0.67),
    MeasuredError("FP8 inference on one Mk2 IPU", 8, 0.32, 0.59),
    MeasuredError("training on several Mk2 IPUs", 8, 0.12, 0.23),
)
"""Over every published whole job that can be built, with its family left out of the fit."""


def measured_error(target: Target, setup: Setup, ipus: int) -> MeasuredError:
    """`ipus` counts those of all replicas."""
    if setup.samples is None:
        return MeasuredError("a hand-built tile program")
    if setup.decoder:
        return MeasuredError("a decoder's speed")
    inference = "FP8 inference" if setup.options.get("precision") == "fp8" else "inference"
    job = f"{'training' if setup.trained else inference} on {'several' if ipus > 1 else 'one'}"
    if target == Target.load("gc2"):
        return MeasuredError(f"{job} Mk1 IPU{'s' * (ipus > 1)}")
    if all(target != Target.load(name) for name in _MK2):
        return MeasuredError("a chip whose constants were changed")
    kind = f"{job} Mk2 IPU{'s' * (ipus > 1)}"
    return next((each for each in MEASURED if each.kind == kind), MeasuredError(kind))
