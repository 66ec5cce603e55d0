"""A cheap `dataclasses.replace`, for the frozen records that passes copy once for each node."""

from typing import Any, Self


class Record:
    """For a dataclass without slots or `__post_init__`."""

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        if len(copy.__dict__) != len(self.__dict__):
            raise TypeError(f"{type(self).__name__} lacks {changes.keys() - self.__dict__.keys()}")
        return copy
