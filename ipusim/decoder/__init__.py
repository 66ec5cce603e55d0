"""Language models: a prefill and a decode program, which share weights and a cache."""

from ipusim.decoder.decoder import Decoder, compile_decoder
from ipusim.decoder.opening import open_decoder
from ipusim.profile import DecoderProfile

__all__ = ["Decoder", "DecoderProfile", "compile_decoder", "open_decoder"]
