"""What a tile program costs, and why."""

from ipusim.profile.comparison import Change, Diff, diff
from ipusim.profile.decoding import DecoderProfile
from ipusim.profile.findings import Finding
from ipusim.profile.ops import OpCost
from ipusim.profile.profile import Profile
from ipusim.profile.records import Move, Step, Variable
from ipusim.profile.tile_memory import TileMemory

__all__ = [
    "Change",
    "DecoderProfile",
    "Diff",
    "Finding",
    "Move",
    "OpCost",
    "Profile",
    "Step",
    "TileMemory",
    "Variable",
    "diff",
]
