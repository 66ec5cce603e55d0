"""What a tile program costs, and why."""

from ipusim.profile.comparison import Change, Diff, diff
from ipusim.profile.decoding import DecoderProfile
from ipusim.profile.findings import Advice, Finding, Outcome
from ipusim.profile.memory_use import MemoryUse
from ipusim.profile.ops import OpCost
from ipusim.profile.profile import Profile
from ipusim.profile.records import Move, Step, Variable
from ipusim.profile.roofline import OpBound, Roofline
from ipusim.profile.side_by_side import save_diff
from ipusim.profile.tile_memory import TileMemory
from ipusim.profile.traffic import Transfer

__all__ = [
    "Advice",
    "Change",
    "DecoderProfile",
    "Diff",
    "Finding",
    "MemoryUse",
    "Move",
    "OpBound",
    "OpCost",
    "Outcome",
    "Profile",
    "Roofline",
    "Step",
    "TileMemory",
    "Transfer",
    "Variable",
    "diff",
    "save_diff",
]
