"""The times that PopTorch measures, as a profile predicts them."""

from __future__ import annotations

from typing import NamedTuple

from ipusim.profile import Profile


class Timing(NamedTuple):
    """Of one micro-batch, in seconds. They all take equally long."""

    to_device: float
    compute: float
    to_host: float
    period: float
    """From the start of one to the start of the next. In a pipeline it is less than the round trip."""

    @staticmethod
    def of(profile: Profile, micro_batches: int, stages: int) -> Timing:
        """A replica's micro-batches share the time of a run. A pipeline also fills and drains."""

        def streaming(kind: str) -> float:
            cycles = sum(step.cycles.total for step in profile.steps if step.kind == kind and step.executions)
            return cycles / profile.target.clock_hz

        period = profile.seconds / (micro_batches + stages - 1)
        to_device, to_host = streaming("stream in"), streaming("stream out")
        return Timing(to_device, max(stages * period - to_device - to_host, 0.0), to_host, period)

    @property
    def round_trip(self) -> float:
        return self.to_device + self.compute + self.to_host
