"""A compiled model."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ipusim.compiler import checkpoints
from ipusim.compiler.advice import advised
from ipusim.compiler.distribution import Partition
from ipusim.compiler.model import Model
from ipusim.compiler.notes import ModelNotes
from ipusim.compiler.optimizing import Hyperparameters
from ipusim.compiler.options import Options
from ipusim.compiler.signature import Signature
from ipusim.compiler.sources import as_onnx
from ipusim.compiler.training import current_weights
from ipusim.dtypes import Array
from ipusim.engine import Engine, Mode
from ipusim.engine.arrays import as_dtype
from ipusim.errors import Error, SimulationWarning, unknown, within_memory
from ipusim.ir import Data, Role, Type, Value
from ipusim.opx import Lowering
from ipusim.opx.program import OPTIMIZER_FROM_HOST
from ipusim.passes.training.random_setup import RANDOM_COUNT
from ipusim.profile import Profile
from ipusim.profile.collector import collector_paused
from ipusim.tile import Sequence
from ipusim.tile.memory import MemoryMap

_CHEAP_BYTES = 2**24  # reading this much takes less time than the passes do


class Executable:
    """What `ipusim.compile` returns. Large weights are read by the first run, and never by `profile`."""

    def __init__(self, model: Model, options: Options, lowered: Lowering) -> None:
        self.graph = model.graph
        """The IR after all passes."""
        self.placement = self.graph.facts(Partition).placement
        """The `split` and `stage_ipus` given or chosen. None for one IPU or the file's own placement."""
        self._model, self._options, self._lowered = model, options, lowered
        self._signature = Signature(model, options)
        self._hyperparameters = Hyperparameters(self.graph, options)
        self._engine = Engine(
            lowered, overflow=options.overflow, stochastic_rounding=options.stochastic_rounding
        )
        self._engine.seed, self._engine.runs = checkpoints.rounding_start(self.graph, options)
        self._hyperparameters_sent = False
        self._notes = ModelNotes(model, options, lowered)
        self._profiles: dict[str, Profile] = {}
        self._hold_source(_CHEAP_BYTES)

    @property
    def program(self) -> Sequence:
        """The tile program of one run."""
        return self._lowered.program

    @property
    def programs(self) -> dict[str, Sequence]:
        """The same by name, for a model that has several."""
        return {name: self._lowered.programs[name] for name in self.graph.programs}

    @property
    def inputs(self) -> dict[str, Type]:
        """The dtype and shape of each array that `run` takes."""
        return dict(self._signature.inputs)

    @within_memory()
    def sample_inputs(self, seed: int = 0) -> dict[str, Array]:
        return self._signature.sample(_checked_seed(seed))

    @within_memory()
    def run(
        self, inputs: Mapping[str, ArrayLike], *, mode: Mode = "buffers", program: str | None = None
    ) -> dict[str, Array]:
        """The outputs and anchors by name. Mode `tiles` simulates every tile's memory, far more slowly."""
        feeds = self._signature.feeds(inputs, program := self._program_named(program))
        if not (profile := self.profile()).fits:
            message = f"the model would not fit a real IPU: {profile.verdict_reason}"
            warnings.warn(message, SimulationWarning, stacklevel=3)  # past within_memory
        self._hold_source()
        if not self._hyperparameters_sent:
            self._engine.run(mode=mode, program=OPTIMIZER_FROM_HOST)
            self._hyperparameters_sent = True
        results = self._engine.run(feeds, mode=mode, program=program)
        return {
            name: self._signature.result(name, y, results[f"{name}:out"])
            for name, y in self.graph.outputs.items()
            if self.graph.program_of(y) == program
        }

    def profile(self, program: str | None = None) -> Profile:
        if (program := self._program_named(program)) not in self._profiles:
            steps = self._lowered.programs[program]
            adviser = partial(advised, self._model, self._options, program)
            self._profiles[program] = Profile.of_program(steps, self._memory, self._notes, adviser)
        return self._profiles[program]

    def weights(self) -> dict[str, Array]:
        """By initialiser name, or as in a module's `state_dict()`."""
        weights, module = self._initializers(), self._model.module
        return {key: weights[name] for key, name in module.keys.items()} if module else weights

    def update_module(self) -> None:
        """Write the parameters and buffers into the PyTorch module that was compiled."""
        if not self._model.module:
            raise Error(f"{self._model.title} is no PyTorch module; use weights() or save()")
        self._model.module.update(self._initializers())

    def set_hyperparameters(self, **changes: Any) -> None:
        """Change those that were given as `Tunable`."""
        for name, contents in self._hyperparameters.set(**changes).items():
            self.write(name, contents)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model with its weights and optimiser state. Compiling that file resumes the training.

        A file that is there already is replaced only once the new one is whole.
        """
        from ipusim.onnx_io.checkpoint import save_checkpoint

        if not self._options.optimizer:
            raise Error("this model was compiled without an optimizer, so it has no training to save")
        if not isinstance(path, str | os.PathLike):
            raise Error(f"save takes the path of a file, not {path!r}")
        tensors, engine = self._initializers(), self._engine
        tensors |= checkpoints.state_tensors(self.graph, self._options, self.read, engine.seed, engine.runs)
        save_checkpoint(as_onnx(self._model), path, tensors, stale=checkpoints.stale(self.graph))

    def read(self, name: str, replica: int = 0) -> Array:
        """A copy of a variable, in the device's dtype: a weight, the model's state or the optimiser's."""
        value = self.graph.value(name)
        if not value.data:
            raise Error(f"{name!r} is not kept between runs; compile with anchors=[{name!r}] to see it")
        if value not in self._lowered.tensors:
            return np.array(value.data.load())
        return self._engine.read(self._lowered.tensors[value], replica)

    def write(self, name: str, contents: ArrayLike, replica: int | None = None) -> None:
        """Set a variable on every replica. State may differ between them, so it can be set on just one.

        Values that are out of the range of its dtype are refused.
        """
        if (value := self.graph.value(name)).role is not Role.VARIABLE:
            raise Error(
                f"cannot write {name!r}: only trained weights, state and the optimiser's state are variables"
            )
        if replica is not None and not value.is_state:
            raise Error(f"{name!r} is the same on every replica, so write it without one")
        self._hold_source()
        if (tensor := self._lowered.tensors.get(value)) is not None:
            self._engine.write(tensor, contents, replica)
        else:  # nothing reads it, so it is kept on the host
            value.data = Data.of(_like(value, contents))
        if value.kind.is_optimizer_scalar:  # other IPUs may hold copies
            self._hyperparameters_sent = False

    def reset_state(self) -> None:
        """Return the inputs of the option `state` to zero, and buffers to what they were when compiled."""
        for x in self.graph.values.values():
            if x.is_state and x.data:
                self.write(x.name, x.data.load())

    def reseed(self, seed: int) -> None:
        """Start the random numbers and stochastic rounding again, from another seed."""
        seed = _checked_seed(seed)
        self._engine.seed, self._engine.runs = seed, 0
        if count := self.graph.tagged(RANDOM_COUNT):  # the program hashes its count, so start that elsewhere
            self.write(count.name, np.random.SeedSequence(seed).generate_state(1)[0])

    def _initializers(self) -> dict[str, Array]:
        if not (self._options.optimizer or self._model.module or self._model.state):
            raise Error("this model was compiled without an optimizer, so its weights are those of its file")
        self._hold_source()
        return current_weights(self.graph, self.read)

    def _hold_source(self, most_bytes: float = math.inf) -> None:
        """Make `save` independent of the model's files, before there is any training to lose."""
        if self._options.optimizer and self._model.file:
            storage = self._model.file.storage
            if sum(file.size for file in storage.files) <= most_bytes:
                storage.hold()

    def _program_named(self, name: str | None) -> str:
        """None stands for the first."""
        if name is not None and name not in self.graph.programs:
            raise unknown("program", name, self.graph.programs)
        return name or self.graph.programs[0]

    @cached_property
    @collector_paused()
    def _memory(self) -> MemoryMap:
        return MemoryMap(self._lowered)


def _like(x: Value, contents: ArrayLike) -> Array:
    array = np.array(as_dtype(f"the tensor {x.name!r}", contents, x.dtype))
    if array.shape != x.host_shape:
        raise Error(f"cannot write {list(array.shape)} values to {x.name!r}, which is {list(x.host_shape)}")
    return array


def _checked_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise Error(f"a seed is a whole number of at least 0, not {seed!r}")
    return int(seed)
