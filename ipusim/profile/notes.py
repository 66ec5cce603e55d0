"""What a compiler knows of its tile program, and the program itself does not say."""

from ipusim.origin import Origin, Place
from ipusim.profile.places import scopes_of
from ipusim.profile.records import Setup
from ipusim.tile.tensor import Variable


class Notes:
    """Those of a hand-built program. The profiler asks only when detail is wanted."""

    def setup(self) -> Setup:
        return Setup()

    def place(self, source: str) -> Place | None:
        """Where the node of this name was written, if the model records that."""
        return None

    def module(self, variable: Variable | None, origin: Origin) -> str:
        """That of a variable with this origin. None stands for a step's exchange buffer."""
        return scopes_of(variable.name if variable and not origin.name else origin.name).module

    def category(self, variable: Variable) -> str | None:
        """Where its liveness and initial contents do not tell."""
        return None

    def operand(self, variable: Variable) -> str | None:
        """The graph's name for what a collective finds in this variable, such as a weight's gradient."""
        return None

    def view(self, reader: Origin, variable: Variable) -> Origin | None:
        """The op, such as a transpose, that decides how this reader sees the variable. It has no step."""
        return None
