"""What the inputs and outputs of a decoder's file are for. Exporters agree on their names."""

import re
from collections.abc import Collection
from typing import NamedTuple

import onnx

from ipusim.dtypes import Shape
from ipusim.errors import Error, listed, unknown
from ipusim.onnx_io.nodes import at_any_depth

IDS, MASK, LOGITS = "input_ids", "attention_mask", "logits"
POSITIONS = ("position_ids", "cache_position")
LAST_PLACE = ("seqlens_k", "past_seq_len")
TOTAL = ("total_sequence_length", "total_seq_len")
HAS_PAST = "use_cache_branch"
KEPT_LOGITS = ("num_logits_to_keep", "logits_to_keep")
_FED = (IDS, MASK, HAS_PAST, *POSITIONS, *LAST_PLACE, *TOTAL, *KEPT_LOGITS)


class Signature(NamedTuple):
    inputs: dict[str, onnx.ValueInfoProto]
    presents: dict[str, str]
    """For each input that is a past, the output that continues it."""
    empty: dict[str, Shape]
    """Each past before the prompt. Every extent that the file leaves open is 0, but for the batch."""

    def is_fed(self, name: str) -> bool:
        return name in _FED or name in self.presents

    def check_fixed(self, fixed: Collection[str]) -> None:
        for name in fixed:
            if self.is_fed(name):
                raise Error(f"the decoder sets the input {name!r} itself, so it cannot be fixed")
            if name not in self.inputs:
                raise unknown("input to fix", name, [each for each in self.inputs if not self.is_fed(each)])


def dimensions(x: onnx.ValueInfoProto) -> list[int | str]:
    """A number, or a name, which may be empty."""
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in x.type.tensor_type.shape.dim]


def signature_of(graph: onnx.GraphProto) -> Signature:
    inputs, outputs = {x.name: x for x in graph.input}, [y.name for y in graph.output]
    if encoder := [name for name in inputs if re.search("encoder|cross|^decoder_input_ids", name)]:
        raise Error(
            f"it takes {encoder[0]!r}, so it belongs to an encoder-decoder, which is not supported; "
            "ipusim.compile runs each of its files"
        )
    if IDS not in inputs and "inputs_embeds" in inputs:
        raise Error(
            f"it takes embeddings, not tokens; export it with its embedding, so that it takes {IDS!r}"
        )
    if IDS not in inputs or LOGITS not in outputs:
        raise Error(
            f"it is no decoder: one takes {IDS!r} and returns {LOGITS!r}, but this takes {listed(inputs, 4)} "
            f"and returns {listed(outputs, 4)}; ipusim.compile runs any model"
        )
    if not (pasts := [name for name in inputs if "past" in name and name not in _FED]):
        raise Error(
            "it has no cache, since no input is named like 'past_key_values.0.key'; export it with its past "
            "(in optimum, the task text-generation-with-past)"
        )
    presents = {_label(name): name for name in outputs if name != LOGITS}
    if unpaired := [name for name in pasts if _label(name) not in presents]:
        wanted = re.sub("past(_key_values)?", "present", unpaired[0])
        raise Error(f"no output continues the input {unpaired[0]!r}; name one {wanted!r}")
    _check_tokens(inputs)
    return Signature(
        inputs, {name: presents[_label(name)] for name in pasts}, _empty_shapes(graph, inputs, pasts)
    )


def _label(name: str) -> tuple[str, ...]:
    """What a past and its present have in common."""
    words = re.findall(r"[a-z]+|\d+", name.lower().replace("key_values", ""))
    return tuple(word for word in words if word not in ("past", "present", "new", "in", "out"))


def _check_tokens(inputs: dict[str, onnx.ValueInfoProto]) -> None:
    for name in (name for name in (IDS, MASK) if name in inputs):
        if len(dimensions(inputs[name])) not in (0, 2):
            raise Error(f"the input {name!r} must be [batch, sequence], not {dimensions(inputs[name])}")
    batch, sequence = dimensions(inputs[IDS]) or (1, "")
    if isinstance(sequence, int):
        raise Error(
            f"{IDS!r} always has {sequence} token(s), so it cannot take both a prompt and a single token; "
            "give the merged file, or export the model with dynamic axes"
        )
    if isinstance(batch, int) and batch > 1:
        raise Error(f"{IDS!r} always has {batch} rows; export the model with a batch of 1, or a dynamic one")


def _empty_shapes(
    graph: onnx.GraphProto, inputs: dict[str, onnx.ValueInfoProto], pasts: list[str]
) -> dict[str, Shape]:
    others = (node for node in at_any_depth(graph.node) if node.op_type != "GroupQueryAttention")
    read_by_others = {name for node in others for name in node.input}
    batch, shapes = next(iter(dimensions(inputs[IDS])), ""), {}
    for name in pasts:
        if not (declared := dimensions(inputs[name])):
            raise Error(f"the input {name!r} has no declared shape; export the model with one")
        rows = declared.index(batch) if isinstance(batch, str) and batch and batch in declared else 0
        shape = [n if isinstance(n, int) else int(axis == rows) for axis, n in enumerate(declared)]
        if name not in read_by_others and len(shape) == 4:  # it may be declared as a buffer of full length
            shape[2] = 0
        if all(shape):  # an exporter makes constants of what follows from a length that it knows
            raise Error(
                f"the past {name!r} has a fixed length; export the model with a dynamic one, or keep this "
                "one on the device with ipusim.compile and the option state"
            )
        shapes[name] = tuple(shape)
    return shapes
