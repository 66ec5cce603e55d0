"""The options of a compilation. A new one is an entry here, and the code that reads it.

Its check, its flags, its place in a plan file and its name in a sweep follow from the entry, and so does its
row in docs/reference/options.md, which scripts/tables.py writes.
"""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from ipusim.compiler import kinds
from ipusim.compiler.kinds import Anchors, Arrays, ByName, Choice, CountByGlob, Names, Switch, Whole
from ipusim.compiler.option_objects import LossKind, LossScale, OptimizerKind, Positive, TargetKind
from ipusim.compiler.schema import Option, schema_of
from ipusim.dtypes import F143, FLOAT, HALF, Array, DType
from ipusim.errors import Error, unknown
from ipusim.kernels.numerics import OVERFLOWS, Overflow
from ipusim.optim import Optimizer, Tunable
from ipusim.optim.losses import Loss
from ipusim.opx.anchors import Returned
from ipusim.passes.multi.recompute import Mode
from ipusim.target import Target
from ipusim.tile.graph import MOST_IPUS

_MODEL, _ARITHMETIC, _MEMORY = "Chip and shapes", "Arithmetic", "Memory"
_IPUS, _TRAINING, _INSPECTION = "IPUs and loops", "Training", "Looking inside"
LENGTHS = ("max_length", "prompt_length")
DECODER_SIZES = (*LENGTHS, "batch")
_DTYPES: dict[str | None, DType] = {"float": FLOAT, "half": HALF, "fp8": F143}


@dataclass(frozen=True)
class Options:
    target: Annotated[
        str | os.PathLike[str] | Target,
        Option(
            _MODEL,
            TargetKind(),
            "The chip: `gc2`, `gc200`, `bow`, `c600`, a [TOML file](targets.md) or an `ipusim.Target`",
        ),
    ] = "gc200"
    dims: Annotated[
        Mapping[str, int],
        Option(
            _MODEL,
            ByName("NAME=N", int),
            "The values of symbolic dimensions. Examples and `hf:` models have `batch` (1) and, for text, "
            "`sequence` (128). `example:llama2-7b` adds `layers`, `hidden`, `heads`, `kv_heads`, "
            "`intermediate` and `vocabulary`",
            flag_name="dim",
        ),
    ] = field(default_factory=dict)
    shapes: Annotated[
        Mapping[str, Sequence[int]],
        Option(
            _MODEL,
            ByName("INPUT=N,N,...", kinds.numbers),
            "An input's whole shape, if its dimensions have no names",
            flag_name="shape",
        ),
    ] = field(default_factory=dict)
    fixed: Annotated[
        Mapping[str, Array],
        Option(
            _MODEL,
            Arrays("INPUT=VALUE"),
            "[Inputs that become constants](operators.md#fixed-inputs), with values such as `true`, `3` or "
            "`1,2,3`",
            flag_name="fix",
        ),
    ] = field(default_factory=dict)
    state: Annotated[
        Mapping[str, str],
        Option(
            _MODEL,
            kinds.NameByName("IN=OUT"),
            "[Inputs that stay on the device](../guides/state.md), and take an output's value after each "
            "micro-batch",
        ),
    ] = field(default_factory=dict)
    max_length: Annotated[
        int | None,
        Option(
            _MODEL,
            Whole(2),
            "The most tokens that a [decoder](../guides/decoders.md) holds, prompt included. Giving this or "
            "`prompt_length` compiles the model as a decoder",
            unset="1,024, or twice a longer prompt",
        ),
    ] = None
    prompt_length: Annotated[
        int | None,
        Option(_MODEL, Whole(1), "The most tokens in a decoder's prompt", unset="128, or as many as fit"),
    ] = None
    batch: Annotated[
        int | None, Option(_MODEL, Whole(1), "The prompts that each replica of a decoder takes", unset="1")
    ] = None
    trips: Annotated[
        Mapping[str, int],
        Option(
            _MODEL,
            CountByGlob("trips", Whole(0), one_for_all=True),
            "The trips that the profile charges for a [loop that data ends](operators.md#loops-and-branches)",
            unset="the loop's limit, else 16",
        ),
    ] = field(default_factory=dict)

    precision: Annotated[
        Literal["float", "half", "fp8"] | None,
        Option(
            _ARITHMETIC,
            Choice("float", "half", "fp8"),
            "The type to [compute in](../guides/half.md). Outputs keep the file's types. `fp8` is for "
            "inference on `c600`",
            unset="as in the file",
        ),
    ] = None
    keep_float: Annotated[
        Collection[str], Option(_ARITHMETIC, Names("GLOB"), "Nodes that keep the file's precision")
    ] = ()
    partials: Annotated[
        Literal["float", "half"],
        Option(
            _ARITHMETIC,
            Choice("float", "half"),
            "The type of the partial sums in half matmuls and convolutions",
        ),
    ] = "float"
    overflow: Annotated[
        Overflow,
        Option(
            _ARITHMETIC,
            Choice(*OVERFLOWS),
            "What a value becomes when it is too large for half or FP8",
        ),
    ] = "nan"
    stochastic_rounding: Annotated[
        bool | None,
        Option(
            _ARITHMETIC,
            Switch(),
            "[Round half results up or down at "
            "random](../guides/training.md#half-precision-and-loss-scaling). `True` covers every result, and "
            "`False` none",
            unset="weight updates only",
        ),
    ] = None
    seed: Annotated[
        int,
        Option(
            _ARITHMETIC, Whole(0), "The seed of stochastic rounding, dropout and the commands' random inputs"
        ),
    ] = 0

    memory_proportion: Annotated[
        float | Sequence[float],
        Option(
            _MEMORY,
            kinds.ShareByIpu(),
            "The [share of a tile](../guides/memory.md#memory-proportion) that a matmul or convolution may "
            "use for temporaries. Give one number, or one for each IPU",
        ),
    ] = 0.6
    offload_weights: Annotated[
        bool,
        Option(
            _MEMORY,
            Switch(),
            "Keep the [weights in streaming memory](../guides/memory.md#weights-in-streaming-memory), and "
            "load them layer by layer",
        ),
    ] = False
    weight_bits: Annotated[
        int | None,
        Option(
            _MEMORY,
            kinds.WholeChoice(8, 4),
            "Store the weights of matmuls [quantised in groups](../guides/half.md#quantised-weights)",
            unset="as in the model",
        ),
    ] = None
    offload_state: Annotated[
        bool, Option(_MEMORY, Switch(), "Keep the optimiser's state in streaming memory", for_training=True)
    ] = False
    shard_state: Annotated[
        bool, Option(_MEMORY, Switch(), "Divide the optimiser's state among the replicas", for_training=True)
    ] = False
    state_precision: Annotated[
        Literal["float", "half"] | None,
        Option(
            _MEMORY,
            Choice("float", "half"),
            "The type of the [optimiser's state](../guides/memory.md#optimiser-state)",
            unset="the optimiser's own",
            for_training=True,
        ),
    ] = None
    stash_precision: Annotated[
        Literal["half", "fp8"] | None,
        Option(
            _MEMORY,
            Choice("half", "fp8"),
            "The type of a pipeline's stashes, and of checkpoints",
            unset="each tensor's own",
            for_training=True,
        ),
    ] = None
    checkpoints: Annotated[
        Collection[str],
        Option(
            _MEMORY,
            Names("GLOB"),
            "Nodes whose results [recomputation](../guides/memory.md#recomputation) keeps",
            flag_name="checkpoint",
            for_training=True,
        ),
    ] = ()
    serialize: Annotated[
        Mapping[str, int],
        Option(
            _MEMORY,
            CountByGlob("pieces", Whole(1, 256)),
            "Run these matmuls and gathers [in N pieces](../guides/memory.md#work-in-pieces), at most 256",
        ),
    ] = field(default_factory=dict)
    attention_pieces: Annotated[
        int | None,
        Option(
            _MEMORY,
            Whole(2),
            "Run attention in this many pieces",
            unset="as memory needs",
        ),
    ] = None

    ipus: Annotated[
        int | None,
        Option(
            _IPUS,
            Whole(1, MOST_IPUS),
            "IPUs in one replica",
            unset="as many as the stages need",
        ),
    ] = None
    tensor_parallel: Annotated[
        int,
        Option(
            _IPUS,
            Whole(1, MOST_IPUS),
            "IPUs that [share each layer](../guides/multi-ipu.md#tensor-parallelism). `ipus` must be a "
            "multiple of this",
        ),
    ] = 1
    split: Annotated[
        Sequence[str],
        Option(
            _IPUS,
            kinds.NodesInOrder("NODE"),
            "The node or PyTorch module at which a new [stage](../guides/multi-ipu.md#placement) starts",
            unset="the file's, else automatic",
        ),
    ] = ()
    stage_ipus: Annotated[
        Sequence[int],
        Option(
            _IPUS,
            kinds.IpuNumbers(MOST_IPUS),
            "The IPU of each stage, or its group of IPUs with `tensor_parallel`",
            unset="0, 1, 2, ...",
        ),
    ] = ()
    pipeline: Annotated[
        bool,
        Option(
            _IPUS,
            Switch(),
            "[Run the stages at once](../guides/multi-ipu.md#pipelines), on different micro-batches",
        ),
    ] = False
    stale_weights: Annotated[
        bool,
        Option(
            _IPUS,
            Switch(),
            "Allow pipelined training without accumulation, so that weights change while micro-batches are "
            "in flight",
            for_training=True,
        ),
    ] = False
    recompute: Annotated[
        bool | Mode,
        Option(
            _IPUS,
            kinds.SwitchOrMode("recompute_mode", get_args(Mode), "Turn recomputation on, in this mode"),
            "[Compute activations again](../guides/memory.md#recomputation) in the backward pass. In Python, "
            "`True` or a mode",
            for_training=True,
        ),
    ] = False
    replicas: Annotated[
        int,
        Option(
            _IPUS, Whole(1), "[Copies of the model](../guides/multi-ipu.md#replicas), each with its own data"
        ),
    ] = 1
    norm_replicas: Annotated[
        int, Option(_IPUS, Whole(1), "Neighbouring replicas whose batch norms share their statistics")
    ] = 1
    accumulation: Annotated[int, Option(_IPUS, Whole(1), "Micro-batches in each weight update")] = 1
    iterations: Annotated[int, Option(_IPUS, Whole(1), "Batches, or updates, in one run")] = 1
    io_tiles: Annotated[
        int,
        Option(
            _IPUS,
            Whole(0),
            "Tiles of each IPU that are set aside to [overlap host I/O with "
            "compute](../guides/profiling.md#host-io)",
        ),
    ] = 0
    prefetch: Annotated[
        bool,
        Option(
            _IPUS,
            Switch(),
            "Have the host put inputs in streaming memory while the IPUs compute",
        ),
    ] = False
    uint8_inputs: Annotated[
        Collection[str],
        Option(
            _IPUS,
            Names("NAME"),
            "Floating-point inputs that are fed as `uint8`, and cast on the device",
            flag_name="uint8_input",
        ),
    ] = ()

    loss: Annotated[
        str | Loss | None,
        Option(
            _TRAINING,
            LossKind(),
            "The [loss](../guides/training.md#losses): a scalar tensor's name, `cross-entropy[:OUTPUT]` or "
            "`mse[:OUTPUT]`. In Python, also `CrossEntropy` or `MeanSquaredError`",
            unset="an example's own",
        ),
    ] = None
    optimizer: Annotated[
        Optimizer | None,
        Option(
            _TRAINING,
            OptimizerKind(),
            "Train with this [optimiser](../guides/training.md#optimisers), such as `sgd`, `adam` or `lamb`. "
            "In Python, an instance from `ipusim.optim`",
        ),
    ] = None
    loss_scaling: Annotated[
        float | Tunable | str,
        Option(
            _TRAINING,
            LossScale(),
            "The factor that scales the loss: a number or `auto`. In Python, also a `Tunable`",
            for_training=True,
        ),
    ] = 1
    clip_norm: Annotated[
        float | None,
        Option(_TRAINING, Positive(), "Clip the gradients to this joint norm", for_training=True),
    ] = None
    frozen: Annotated[
        Collection[str],
        Option(
            _TRAINING,
            Names("GLOB"),
            "Parameters not to train, and buffers not to change",
            flag_name="freeze",
            for_training=True,
        ),
    ] = ()

    anchors: Annotated[
        Collection[str] | Mapping[str, Returned | Literal["none"]],
        Option(
            _INSPECTION,
            Anchors("NAME"),
            "Further [tensors to return](#anchors), by the names that `ipusim ir` prints",
            flag_name="anchor",
        ),
    ] = ()
    disable_passes: Annotated[
        Collection[str],
        Option(
            _INSPECTION,
            Names("NAME"),
            "Optional [passes](#passes) to leave out. The cost changes, and the results only by rounding",
            flag_name="disable_pass",
        ),
    ] = ()

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Options":
        """None stands for the default. A `plan` among the keywords is for `with_plan` to open first."""
        if strange := [name for name in keywords if name not in SCHEMA]:
            raise unknown("option", strange[0], SCHEMA)
        return Options(**{name: SCHEMA[name].kind.normal(x) for name, x in keywords.items() if x is not None})

    def __post_init__(self) -> None:
        for name, option in SCHEMA.items():
            option.check(getattr(self, name))
        self._check_combinations()
        for name, returned in self.returns.items():
            is_period = Whole(1).accepts(returned) and self.iterations % int(returned) == 0
            if returned not in ("all", "final", "sum") and not is_period:
                raise Error(
                    f"the anchor {name!r} must be 'all', 'final', 'sum', 'none' or a number that divides the "
                    f"{self.iterations} iterations, not {returned!r}"
                )

    @property
    def returns(self) -> dict[str, Returned]:
        """How each anchor comes back."""
        if not isinstance(self.anchors, Mapping):
            return dict.fromkeys(self.anchors, "all")
        return {name: kind for name, kind in self.anchors.items() if kind != "none"}

    @property
    def dropped_outputs(self) -> list[str]:
        return [name for name in self.anchors if name not in self.returns]

    @property
    def decoder_sizes(self) -> dict[str, int]:
        """Those that are given. A compiled decoder has them all."""
        return {name: size for name in DECODER_SIZES if (size := getattr(self, name))}

    @property
    def state_dtype(self) -> DType | None:
        return _DTYPES.get(self.state_precision)

    @property
    def stash_dtype(self) -> DType | None:
        return _DTYPES.get(self.stash_precision)

    @property
    def ipu_groups(self) -> int | None:
        """Of `tensor_parallel` IPUs, in a replica. Placement, the IR and the tile graph call each an IPU."""
        return self.ipus and int(self.ipus // self.tensor_parallel)

    def memory_proportions(self, groups: int) -> float | tuple[float, ...]:
        """One for all groups of IPUs, or one for each. A group runs one program, so its least value holds."""
        size, ipus = self.tensor_parallel, groups * self.tensor_parallel
        if not isinstance(given := self.memory_proportion, Sequence):
            return float(given)
        if len(given) != ipus:
            raise Error(
                f"memory_proportion has {len(given)} values, but ipus is {ipus}; give one number, or a "
                "value for each IPU"
            )
        return tuple(float(min(given[first : first + size])) for first in range(0, ipus, size))

    def _check_combinations(self) -> None:
        for other in ("fixed", "uint8_inputs"):
            if both := set(self.state).intersection(getattr(self, other)):
                raise Error(f"the input {min(both)!r} is in both state and {other}; leave it out of one")
        if self.ipus and self.ipus % self.tensor_parallel:
            raise Error(
                f"ipus is {self.ipus}, which is no multiple of tensor_parallel={self.tensor_parallel}; each "
                "stage takes that many of a replica's IPUs"
            )
        if self.keep_float and self.precision not in ("half", "fp8"):
            raise Error("keep_float exempts nodes from a narrower precision; give precision half or fp8 too")
        if self.precision == "fp8" and self.optimizer:
            raise Error("precision fp8 is for inference; train in half")
        if self.precision == "fp8" and self.weight_bits:
            raise Error("precision fp8 stores weights in FP8; leave out weight_bits, or compute in half")
        if self.attention_pieces and "AttentionInPieces" in self.disable_passes:
            raise Error("attention_pieces needs the pass AttentionInPieces; take it out of disable_passes")
        if self.recompute == "pipeline" and not self.pipeline:
            raise Error("the recompute mode 'pipeline' works stage by stage; turn pipeline on too")
        if self.optimizer is None:
            if self.accumulation > 1:
                raise Error("accumulation is for training; give an optimizer, or use iterations")
            for name, option in SCHEMA.items():
                if option.for_training and not option.is_default(getattr(self, name)):
                    raise Error(f"{name} is for training; give an optimizer too")
        if self.checkpoints and not self.recompute:
            raise Error("checkpoints are what recomputation keeps; turn recompute on too")
        if self.stash_precision and not (self.pipeline or self.recompute):
            raise Error("stash_precision is for stashes and checkpoints; turn pipeline or recompute on too")
        if self.replicas % self.norm_replicas:
            raise Error(f"norm_replicas must divide the {self.replicas} replicas")
        if self.shard_state and self.replicas == 1:
            raise Error("shard_state divides the optimiser's state among replicas; give replicas=2 or more")


SCHEMA = schema_of(Options)


def as_flags(keywords: Mapping[str, Any]) -> str:
    """For a shell."""
    options = [(SCHEMA[name], value) for name, value in keywords.items()]
    return shlex.join(word for option, value in options for word in option.kind.to_flags(option.flag, value))
