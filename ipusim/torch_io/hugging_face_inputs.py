"""The inputs of a Hugging Face model, from its config, its class's name and the parameters of `forward`.

    text      input_ids, attention_mask, and token_type_ids if it has several types
    images    pixel_values
    speech    input_features for Whisper; input_values for wav2vec 2.0 and its like

A model with a decoder also takes decoder_input_ids. In training it takes labels in their place, and a model
that answers questions takes start_positions and end_positions.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.torch_io.hugging_face import BY_HAND
from ipusim.torch_io.tensors import dtype_of

_TOKENS = 128
_PIXELS = 224  # where the config has no size, as a convolutional network's need not
_SAMPLES = 16_000  # a second of speech
_CHOICES = 2


class _Input(NamedTuple):
    axes: tuple[int | str, ...]  # a name stands for that dim
    values: range | str | None = None  # or a dim, for a position along it. None is any real number
    is_real: bool = False  # whatever its values


class Inputs:
    def __init__(self, module: Any) -> None:
        self._module, self._config = module, module.config
        self._takes = inspect.signature(module.forward).parameters
        self._task = type(module).__name__.rpartition("For")[2]
        self.dims = {"batch": 1}
        """With their defaults."""
        self.constants = {"use_cache": False} if "use_cache" in self._takes else {}
        """The arguments that are not tensors."""
        self._positions: dict[str, int] = {}
        self._data = self._main()
        self._prompt = self._decoder() if self._config.is_encoder_decoder else {}

    def defaults_beside(self, given: Mapping[str, int]) -> dict[str, int]:
        """A decoder has as many tokens as its encoder."""
        if "decoder_sequence" in self.dims and "sequence" in given:
            return self.dims | {"decoder_sequence": given["sequence"]}
        return self.dims

    def sample(
        self, dims: Mapping[str, int], labelled: bool, random: np.random.Generator
    ) -> dict[str, Array]:
        """With `labelled`, the model computes its loss, and makes a decoder's tokens from the labels."""
        for name, most in self._positions.items():
            if dims[name] > most:
                raise Error(f"it has positions for {most} tokens, so {name} cannot be {dims[name]}")
        arrays: dict[str, Array] = {}
        for name, each in (self._data | (self._labels() if labelled else self._prompt)).items():
            shape = [dims[axis] if isinstance(axis, str) else axis for axis in each.axes]
            values = range(dims[each.values]) if isinstance(each.values, str) else each.values
            drawn = random.integers(values.start, values.stop, shape) if values else random.normal(size=shape)
            arrays[name] = drawn.astype(dtype_of(self._module.dtype)) if each.is_real or not values else drawn
        return arrays

    def _main(self) -> dict[str, _Input]:
        config, name = self._config, self._module.main_input_name
        kinds = self._takes.keys() & {"input_ids", "pixel_values", "input_features", "input_values"}
        if kinds == {"input_ids"} and hasattr(config.get_text_config(encoder=True), "vocab_size"):
            return self._text()
        if kinds == {"pixel_values"}:
            return {"pixel_values": self._image(getattr(config, "encoder", config))}
        if kinds == {"input_features"} and hasattr(config, "num_mel_bins"):
            frames = 2 * config.max_source_positions  # Whisper's convolutions halve them
            return {"input_features": _Input(("batch", config.num_mel_bins, frames))}
        if kinds == {"input_values"} and hasattr(config, "conv_kernel"):
            self.dims["samples"] = _SAMPLES
            return {"input_values": _Input(("batch", "samples"))}
        raise Error(
            f"{type(self._module).__name__} takes {' and '.join(sorted(kinds)) or name}, whose shapes its "
            f"config does not settle; {BY_HAND}"
        )

    def _text(self) -> dict[str, _Input]:
        config = getattr(self._config, "encoder", self._config)
        encoder = self._module.get_encoder() if self._config.is_encoder_decoder else self._module
        axes: tuple[str, ...] = ("batch", self._tokens("sequence", config, encoder))
        if self._task == "MultipleChoice":
            self.dims["choices"], axes = _CHOICES, ("batch", "choices", "sequence")
        inputs = {"input_ids": _Input(axes, range(config.vocab_size))}
        if "attention_mask" in self._takes:
            inputs["attention_mask"] = _Input(axes, range(1, 2))
        if "token_type_ids" in self._takes and (getattr(config, "type_vocab_size", None) or 0) > 1:
            inputs["token_type_ids"] = _Input(axes, range(1))
        return inputs

    def _image(self, config: Any) -> _Input:
        size = getattr(config, "image_size", None) or _PIXELS
        self.dims["height"], self.dims["width"] = size if isinstance(size, list | tuple) else (size, size)
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        return _Input(("batch", *frames, getattr(config, "num_channels", 3), "height", "width"))

    def _decoder(self) -> dict[str, _Input]:
        """Classifiers make its tokens from the encoder's, and detectors have none."""
        is_classifier = self._task in ("SequenceClassification", "QuestionAnswering", "AudioClassification")
        if is_classifier or "decoder_input_ids" not in self._takes:
            return {}
        config = self._config.get_text_config(decoder=True)
        dim = "decoder_sequence" if "sequence" in self.dims else "sequence"
        tokens = self._tokens(dim, config, self._module.get_decoder())
        return {"decoder_input_ids": _Input(("batch", tokens), range(config.vocab_size))}

    def _tokens(self, dim: str, config: Any, stack: torch.nn.Module) -> str:
        if most := _positions(config, stack):
            self._positions[dim] = most
        self.dims[dim] = min(_TOKENS, most or _TOKENS)
        return dim

    def _labels(self) -> dict[str, _Input]:
        config, name = self._config, type(self._module).__name__
        classes = range(config.num_labels)
        if "start_positions" in self._takes:
            return dict.fromkeys(["start_positions", "end_positions"], _Input(("batch",), "sequence"))
        if "labels" not in self._takes:
            raise Error(
                f"{name} has no task head, so it has no loss of its own; give the option loss, or name a "
                "class with a head in its config's `architectures`"
            )
        match self._task:
            case (
                "SequenceClassification"
                | "ImageClassification"
                | "AudioClassification"
                | "VideoClassification"
            ):
                return {"labels": self._class_of_sample()}
            case "TokenClassification":
                return {"labels": _Input(("batch", "sequence"), classes)}
            case "SemanticSegmentation":
                return {"labels": _Input(("batch", "height", "width"), classes)}
            case "MultipleChoice":
                return {"labels": _Input(("batch",), "choices")}
            case "NextSentencePrediction":
                return {"labels": _Input(("batch",), range(2))}
        if self._prompt:
            return {"labels": self._prompt["decoder_input_ids"]}
        if "input_ids" in self._data and self._module.get_output_embeddings() is not None:
            of_pairs = self._takes.keys() & {"next_sentence_label", "sentence_order_label"}
            return {
                "labels": self._data["input_ids"],
                **dict.fromkeys(of_pairs, _Input(("batch",), range(2))),
            }
        raise Error(f"its config does not settle the labels of {name}; give the option loss, or {BY_HAND}")

    def _class_of_sample(self) -> _Input:
        count, problem = self._config.num_labels, self._config.problem_type
        if problem == "multi_label_classification":
            return _Input(("batch", count), range(2), is_real=True)
        if problem == "regression":
            return _Input(("batch", count) if count > 1 else ("batch",))
        return _Input(("batch",), range(count))


def _positions(config: Any, stack: torch.nn.Module) -> int | None:
    """The rows of its table of positions. Rotary and relative ones have no end."""
    if getattr(config, "rope_parameters", None):
        return None
    most = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    for name, table in stack.named_modules():
        padding = getattr(table, "padding_idx", None)
        if most and name.endswith("position_embeddings") and padding is not None:
            most -= padding + 1  # RoBERTa's positions start after it
    return most if most and most > 0 else None
