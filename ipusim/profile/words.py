"""Numbers and names for people."""

from ipusim.origin import Origin


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:,.0f} B"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:,.3f} {unit}"


def yes_or_no(fits: bool | None, marginal: bool | None) -> str:
    """For a table's column "fits"."""
    return ("yes" if fits else "no") + ", marginal" * bool(marginal)


def percent(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def quoted(name: str) -> str:
    """Not repr, which would change a name that holds quotes or backslashes."""
    return f"'{name}'"


def named(origin: Origin) -> str:
    return f"{origin.type} {quoted(origin.name)}" if origin.name else "the program"
