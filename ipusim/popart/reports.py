"""A profile as the text and the exception that PopART's scripts expect."""

from ipusim.errors import Error
from ipusim.profile import Profile


class OutOfMemoryException(Error):
    """The model does not fit the device. `profile` says why."""

    def __init__(self, profile: Profile) -> None:
        super().__init__(
            f"the model does not fit: {profile.verdict_reason}; session.profile() says what takes them"
        )
        self.profile = profile

    def getSummaryReport(self) -> str:
        return summary(self.profile)


def summary(profile: Profile) -> str:
    target = profile.target
    lines = [
        f"Target: {profile.ipus * profile.replicas} x {target.name}, {target.tiles:,} tiles each",
        f"Memory: {profile.verdict_reason}",
        f"Cycles: {profile.cycles.total:,}",
        *(f"  {phase}: {cycles:,}" for phase, cycles in profile.cycles._asdict().items()),
        "Ops:",
        *(f"  {op.name} ({op.type}): {op.cycles.total:,}" for op in profile.ops),
    ]
    return "\n".join(lines)
