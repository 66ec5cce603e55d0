"""Let ops write their result over an operand that nothing needs any more."""

from ipusim.passes.inplace.in_place import in_place
from ipusim.passes.inplace.update_priorities import update_inplace_priorities_for_ipu
from ipusim.passes.manager import Pass


def inplace_passes() -> list[Pass]:
    """For the scheduled graph."""
    return [
        Pass("UpdateInplacePrioritiesForIpu", update_inplace_priorities_for_ipu, optional=True),
        Pass("InPlace", in_place, optional=True),
    ]
