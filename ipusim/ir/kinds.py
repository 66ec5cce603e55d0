"""Where a value comes from, and what it is for. Passes read these, and never a value's name."""

from enum import Enum


class Role(Enum):
    INPUT = "input"  # streamed from the host, or a subgraph's argument
    VARIABLE = "variable"  # persists between runs, and ops may update it
    CONSTANT = "constant"
    RESULT = "result"  # a node's output


class Stored(Enum):
    """What an initialiser is to its model."""

    PARAMETER = "parameter"
    BUFFER = "buffer"  # part of the model's state, but not trained
    LITERAL = "literal"


class Kind(Enum):
    """What a value is to training."""

    PLAIN = "plain"  # the model's own, or a nameless intermediate
    GRADIENT = "gradient"  # of one micro-batch
    WHOLE_GRADIENT = "whole gradient"  # of one update, over micro-batches and replicas
    ACCUMULATOR = "accumulator"  # sums gradients over micro-batches, and is empty between runs
    COUNTER = "counter"  # counts within an update, and is zero between runs
    STATE = "state"  # outlives a run, so a checkpoint holds it: a velocity, a moment, a count of steps
    HYPERPARAMETER = "hyper-parameter"  # a scalar that the host writes, or that follows the loss scale
    LOSS_SCALE = "loss scale"
    UPDATE_TERM = "update term"  # on the way from a gradient to the new weight
    UPDATED = "updated"  # a variable after its last update
    STASHED = "stashed"  # a pipeline's ring of micro-batches
    RESTORED = "restored"
    RECOMPUTED = "recomputed"

    @property
    def is_optimizer_scalar(self) -> bool:
        """It is the same for every micro-batch of an update."""
        return self in (Kind.HYPERPARAMETER, Kind.LOSS_SCALE)


PREFIXES = {
    Kind.GRADIENT: "Gradient___",
    Kind.WHOLE_GRADIENT: "FinalReducedGradient___",
    Kind.ACCUMULATOR: "Accum___",
    Kind.COUNTER: "Counter___",
    Kind.LOSS_SCALE: "lossScaling_",
    Kind.UPDATED: "UpdatedVar___",
    Kind.STASHED: "Stashed___",
    Kind.RESTORED: "Restored___",
}
"""How the name of a value of each kind starts. They are PopART's, and users anchor them."""
