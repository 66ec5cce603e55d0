"""A decoder of transformers, as a module of our own that can be captured, and its weights."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from ipusim.errors import Error, listed
from ipusim.torch_io.decoders.experts import EVERY_EXPERT
from ipusim.torch_io.hugging_face import Pretrained
from ipusim.torch_io.tensors import has_values, to_array
from ipusim.torch_io.weights import Loader, missing, named_tensors

_ATTENTIONS = {"full_attention", "sliding_attention", "chunked_attention"}
_WITHOUT_POSITIONS = ("mpt",)  # its ALiBi needs only the distance between two tokens


class LanguageModel:
    def __init__(self, module: Any, weight: Loader) -> None:
        """It changes the module. `weight` gives the tensors that are on the meta device."""
        self.module, self.weight = module.eval(), weight
        self.parameters = inspect.signature(module.forward).parameters
        self.writes_in_place: bool = module._can_compile_fullgraph
        """Otherwise it may take the last position of the cache for the newest, as GPT-Neo's windows do."""
        config = module.config
        takes_positions = "position_ids" in self.parameters or config.model_type in _WITHOUT_POSITIONS
        if not (self.writes_in_place or takes_positions):
            raise counts_by_cache()
        if config._attn_implementation != "sdpa":  # the others are kernels for GPUs
            config._attn_implementation = "eager"
        config._experts_implementation = EVERY_EXPERT
        config.return_dict = True  # the head reads its body's outputs by name
        text = config.get_text_config(decoder=True)
        text.output_router_logits = False  # they are for a loss
        limits = [*_table_of_positions(text), *_fix_frequencies(module)]
        self.most_positions = min(limits, default=None)

    @staticmethod
    def of_pretrained(pretrained: Pretrained) -> LanguageModel:
        config = pretrained.config
        if not config.architectures and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            config.architectures = [causal.__name__]
            pretrained = Pretrained(pretrained.location, config)
        _check_decoder(pretrained.architecture, config)
        return LanguageModel(pretrained.skeleton(), pretrained.weight)

    @staticmethod
    def of_module(module: object) -> LanguageModel:
        """With its weights as they are now. The module is left as it was."""
        if not isinstance(module, transformers.PreTrainedModel):
            raise Error("it is no model of transformers; give one such as AutoModelForCausalLM makes")
        _check_decoder(type(module), module.config)
        tensors = named_tensors(module)
        stand_ins = {id(x): _stand_in(x) for x in tensors.values()}
        arrays = {
            id(x): to_array(x.detach().to(stand_ins[id(x)].dtype, copy=True))
            for x in module.parameters()
            if has_values(x)
        }
        weights = {name: arrays[id(x)] for name, x in tensors.items() if id(x) in arrays}
        own = copy.deepcopy(module, stand_ins)
        return LanguageModel(own, lambda name: weights[name] if name in weights else missing(name))


def counts_by_cache() -> Error:
    return Error(
        "it takes a token's position from the length of its cache, which is not supported; "
        "use a model that goes by position_ids"
    )


def _check_decoder(architecture: Any, config: Any) -> None:
    text = config.get_text_config(decoder=True)
    remedy = "ipusim.compile takes it without a cache"
    if config.is_encoder_decoder:
        raise Error(f"it is an encoder-decoder, and only a decoder alone can generate; {remedy}")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise Error(f"it is built on an encoder, and only a decoder can generate; {remedy}")
    if not architecture.can_generate() or not getattr(text, "is_causal", True):
        raise Error(f"its class, {architecture.__name__}, is no causal language model; {remedy}")
    if not architecture._supports_default_dynamic_cache():
        raise Error(
            f"it has a state of its own kind, and only a cache of keys and values is supported; {remedy}"
        )
    if others := set(getattr(text, "layer_types", None) or ()) - _ATTENTIONS:
        raise Error(
            f"it has layers of {listed(sorted(others))}, and only a cache of keys and values is "
            f"supported; {remedy}"
        )


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    """Float holds every bfloat16, which the IPU lacks."""
    dtype = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
    if isinstance(x, nn.Parameter):
        return nn.Parameter(torch.empty_like(x, dtype=dtype, device="meta"), x.requires_grad)
    return x.detach().to(dtype, copy=True)


def _table_of_positions(config: Any) -> Iterator[int]:
    """Rotary embeddings are computed, and go on for ever."""
    if not _declared(config, "rope_parameters"):
        for name in ("max_position_embeddings", "max_seq_len"):
            if length := _declared(config, name):
                yield length


def _declared(config: Any, name: str) -> Any:
    """A config also keeps the entries that its model never reads."""
    return getattr(config, name) if hasattr(type(config), config.attribute_map.get(name, name)) else None


def _fix_frequencies(module: Any) -> list[int]:
    """Some rotary embeddings change their frequencies past a length, which is then the model's limit."""
    limits = []
    for part in module.modules():
        kinds = getattr(part, "rope_type", {})
        by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
        for layer_type, kind in by_layer_type.items():
            if kind == "longrope":
                rope = part.config.rope_parameters
                limits.append(rope.get(layer_type, rope)["original_max_position_embeddings"])
            elif "dynamic" in kind:
                limits.append(part.config.max_position_embeddings)
            else:
                continue
            prefix = f"{layer_type}_" if layer_type else ""
            setattr(part, f"{prefix}inv_freq", getattr(part, f"{prefix}original_inv_freq").clone())
            part.rope_type = {**part.rope_type, layer_type: "default"} if layer_type else "default"
    return limits
