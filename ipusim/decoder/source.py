"""What a front end hands over for a decoder: one model for the prompt, and one for each further token.

                 prefill                                    decode
    inputs       tokens [batch, prompt_length]              tokens [batch, 1]
                 prompt_lengths [batch]                     prompt_lengths [batch], generated []
    output       logits [batch, vocabulary], after each row's last token

The inputs are int32, and a model may leave out those that it does not need. Each prompt starts in column 0,
and zeros follow it. `generated` counts the tokens that earlier runs of decode have taken since the prefill.

Initialisers of one name are one tensor. So are the buffers in `Model.state`, which are the cache. Prefill
must set all of the cache, whatever it held. Where a token lies in the cache is the front end's own affair.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ipusim.compiler.model import Model
from ipusim.compiler.options import Options

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel

TOKENS, PROMPT_LENGTHS, GENERATED, LOGITS = "tokens", "prompt_lengths", "generated", "logits"


@dataclass(frozen=True)
class Sizes:
    max_length: int
    """The positions in the cache. The longest prompt and the new tokens together have no more."""
    prompt_length: int
    batch: int = 1


class DecoderSource(ABC):
    """It may be compiled many times. Each model that it returns is the caller's to change."""

    name: str
    definition: str
    """All that decides its graphs, unless it has a `file`."""
    dims: Collection[str] = ()
    """The names of the dimensions that it takes."""
    files: Sequence[Path] = ()
    """The files that it may read."""
    file: "OnnxModel | None" = None
    """The ONNX model, if it is one. A sweep sends its workers this, without the weights."""
    most_positions: int | None = None
    """If the model has a limit of its own, such as a table of positions."""

    @abstractmethod
    def prefill(self, sizes: Sizes, options: Options) -> Model:
        """It applies the options `dims`, `shapes` and `fixed`, or refuses them."""

    @abstractmethod
    def decode(self, sizes: Sizes, options: Options) -> Model:
        """Its nodes have the names that their counterparts have in `prefill`."""
