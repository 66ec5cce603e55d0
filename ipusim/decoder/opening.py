"""From whatever a user gives as a decoder to its front end."""

from __future__ import annotations

from ipusim.compiler.families import EXAMPLE, HUGGING_FACE
from ipusim.compiler.modules import is_module
from ipusim.compiler.sources import Given
from ipusim.decoder.source import DecoderSource


def open_decoder(model: Given | DecoderSource) -> DecoderSource:
    """Each front end is imported only for its own models, since torch and onnx are slow to import."""
    if isinstance(model, DecoderSource):
        return model
    if is_module(model) or (isinstance(model, str) and model.startswith(HUGGING_FACE)):
        from ipusim.decoder.hugging_face import HuggingFaceDecoder

        return HuggingFaceDecoder(model)
    if isinstance(model, str) and model.startswith(EXAMPLE):
        from ipusim.decoder.example import ExampleDecoder

        return ExampleDecoder(model)
    from ipusim.decoder.onnx_file import OnnxDecoder

    return OnnxDecoder(model)
