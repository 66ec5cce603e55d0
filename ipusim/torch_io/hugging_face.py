"""A Hugging Face model by its name or its folder: a module without weights now, and the weights on demand."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from logging import CRITICAL
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops
from transformers.utils import logging

from ipusim.dtypes import Array
from ipusim.errors import Error, SimulationWarning, listed
from ipusim.torch_io.tensors import to_array

BY_HAND = "build the module yourself, and give it to ipusim.compile(module, inputs=...)"

_FILES = ("config.json", "*.safetensors", "*.bin", "*.index.json")
# A config may name kernels on the hub, which are code. None leaves the choice to transformers.
_BUILT_IN_KERNELS = {"attn_implementation": None, "experts_implementation": None}


class Pretrained:
    """Making one reads the config, and nothing else."""

    def __init__(self, name: str, config: Any = None) -> None:
        folder = folder_named(name)
        self.location = str(folder or name)
        """A name on the hub, or an absolute path."""
        self.files = [file for pattern in _FILES for file in folder.glob(pattern)] if folder else []
        self.config = config or _read_config(self.location)
        self.architecture = _architecture(self.config)
        # Float holds every bfloat16, which the IPU lacks. Half does not.
        self.dtype = torch.float16 if self.config.dtype == torch.float16 else torch.float32

    def __reduce__(self) -> tuple[object, ...]:
        return Pretrained, (self.location, self.config)

    def skeleton(self) -> torch.nn.Module:
        """What a checkpoint holds is on the meta device. The buffers that the model computes are real."""
        config = copy.deepcopy(self.config)
        # Left open, this is decided from the labels, and by some models from their values.
        config.problem_type = config.problem_type or _usual_problem(config.num_labels)
        try:
            with silenced(), torch.random.fork_rng(devices=()):
                with torch.device("meta"), meta_device_safe_creation_ops():
                    module = self.architecture._from_config(config, **self._settings)
                for name, buffer in list(module.named_non_persistent_buffers()):
                    owner, _, attribute = name.rpartition(".")
                    setattr(module.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
                module.initialize_weights()
            if config.separate_head and (head := module.get_output_embeddings()) is not None:
                head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        except Exception as error:  # each architecture checks its config in its own way
            raise Error(f"its config describes no {self.architecture.__name__}: {gist(error)}") from None
        return module  # type: ignore[no-any-return]

    def weight(self, name: str) -> Array:
        """By its name in `state_dict()`. The first call loads them all."""
        return to_array(self._checkpoint[name])

    @property
    def _settings(self) -> dict[str, Any]:
        return {"dtype": self.dtype, **_BUILT_IN_KERNELS}

    @cached_property
    def _checkpoint(self) -> Mapping[str, torch.Tensor]:
        try:
            with silenced(), torch.random.fork_rng(devices=()):
                torch.manual_seed(0)  # so that what the files lack is the same each time
                module, report = self.architecture.from_pretrained(
                    self.location,
                    config=self.config,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # its own refusal only points to its log
                    trust_remote_code=False,
                    **self._settings,
                )
        except MemoryError:
            raise
        except Exception as error:  # from the hub's client, safetensors or pickle
            raise Error(
                f"a run needs the weights of hf:{self.location}, which cannot be loaded: {gist(error)}"
            ) from None
        if report["mismatched_keys"]:
            name, stored, wanted = min(report["mismatched_keys"])
            raise Error(
                f"the weights of hf:{self.location} do not suit its config: {name!r} has the shape "
                f"{list(stored)}, and not {list(wanted)}"
            )
        if missing := listed(sorted(report["missing_keys"])):
            message = f"hf:{self.location} has no weights for {missing}, so they are initialised afresh"
            warnings.warn(message, SimulationWarning, stacklevel=1)
        tensors = dict(module.state_dict())
        for first, other in _ties(self.skeleton()):
            if tensors[first].data_ptr() != tensors[other].data_ptr():
                raise Error(
                    f"the config of hf:{self.location} ties {other!r} to {first!r}, but their weights "
                    f"differ; {BY_HAND}"
                )
        return tensors


@contextmanager
def silenced() -> Iterator[None]:
    """Without transformers' log and progress bars. The hub's client still shows its downloads."""
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity(CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def folder_named(name: str) -> Path | None:
    """None for a name on the hub."""
    if not name:
        raise Error("give a name on the hub or a folder, as in hf:google-bert/bert-base-uncased")
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise Error("that is a file; name the folder that holds config.json")
    return None


def check_hub_name(name: str) -> None:
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise Error("there is no such folder")


def _read_config(location: str) -> Any:
    if Path(location).is_dir():
        if not Path(location, "config.json").is_file():
            raise Error("that folder has no config.json; save_pretrained writes one")
    else:
        check_hub_name(location)
    try:
        with silenced():
            entries, _ = transformers.PreTrainedConfig.get_config_dict(location)
    except Exception as error:
        where = "" if Path(location).is_dir() else "it is no folder here, and on the hub "
        raise Error(f"{where}its config.json cannot be read: {gist(error)}") from None
    kind = entries.get("model_type")
    if not isinstance(kind, str):
        raise Error("its config.json has no model_type, so it is not a model of transformers")
    if kind not in transformers.CONFIG_MAPPING:
        raise _not_built_in(f"model type {kind!r}")
    if entries.get("quantization_config"):
        raise Error("its weights are quantised; name the model that they were made from")
    try:
        with silenced():
            config = transformers.AutoConfig.from_pretrained(
                location, trust_remote_code=False, return_dict=True
            )
    except Exception as error:
        raise Error(f"its config.json is not valid: {gist(error)}") from None
    # transformers ties the head of every T5, and unties it only on seeing other values in the weights.
    config.separate_head = False in (entries.get("tie_word_embeddings"), entries.get("scale_decoder_outputs"))
    return config


def _architecture(config: Any) -> Any:
    """The class that the config names, or else the model without a head."""
    if not config.architectures:
        if type(config) not in transformers.MODEL_MAPPING:
            raise Error("its config.json must name a class in `architectures`")
        found: Any = transformers.MODEL_MAPPING[type(config)]
        return found[0] if isinstance(found, tuple) else found
    found = getattr(transformers, name := str(config.architectures[0]), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise _not_built_in(f"architecture {name!r}")
    return found


def _ties(module: torch.nn.Module) -> Iterator[tuple[str, str]]:
    firsts: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if (first := firsts.setdefault(id(parameter), name)) != name:
            yield first, name


def _usual_problem(labels: int) -> str:
    return "regression" if labels == 1 else "single_label_classification"


def _not_built_in(what: str) -> Error:
    return Error(
        f"transformers {transformers.__version__} has no {what}, and code that comes with a model is never "
        f"run; upgrade transformers, or {BY_HAND}"
    )


def gist(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
