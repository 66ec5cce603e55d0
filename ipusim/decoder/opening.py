"""From whatever a user gives as a decoder to its front end."""

from importlib import import_module

from ipusim.compiler.modules import is_module
from ipusim.decoder.source import DecoderSource


def open_decoder(model: object) -> DecoderSource:
    """Each front end is imported only for its own models, since torch and onnx are slow to import."""
    if isinstance(model, DecoderSource):
        return model
    if is_module(model) or (isinstance(model, str) and model.startswith("hf:")):
        return import_module("ipusim.decoder.hugging_face").HuggingFaceDecoder(model)
    if isinstance(model, str) and model.startswith("example:"):
        return import_module("ipusim.decoder.example").ExampleDecoder(model)
    return import_module("ipusim.decoder.onnx_file").OnnxDecoder(model)
