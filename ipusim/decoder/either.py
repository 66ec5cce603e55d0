"""For the tools that take a decoder as they take any other model. Its lengths say which it is."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ipusim.compiler.compile import Compilation, compile
from ipusim.compiler.options import LENGTHS, Options
from ipusim.compiler.plan import stored_in
from ipusim.compiler.sources import Given, Opened, open_model
from ipusim.decoder.decoder import Decoder, compile_decoder
from ipusim.decoder.opening import open_decoder
from ipusim.decoder.source import DecoderSource
from ipusim.errors import Error
from ipusim.profile import DecoderProfile, Profile

Subject: TypeAlias = "Opened | DecoderSource"


def has_lengths(keywords: Mapping[str, Any]) -> bool:
    """Among the keywords, or in their plan."""
    planned = {} if (plan := keywords.get("plan")) is None else stored_in(plan).options
    return any(each.get(name) is not None for each in (keywords, planned) for name in LENGTHS)


def open_subject(model: "Given | DecoderSource", decodes: bool, inputs: object = None) -> Subject:
    if not (decodes or isinstance(model, DecoderSource)):
        return open_model(model, inputs)
    if inputs is not None:
        raise Error("a decoder takes no inputs; max_length, prompt_length and batch give its shapes")
    return open_decoder(model)


def compilation_of(subject: Subject, options: Options) -> Compilation:
    if isinstance(subject, DecoderSource):
        return Decoder(subject, options).compilation()
    return Compilation(subject, options)


def profile_of(subject: Subject, keywords: Mapping[str, Any]) -> Profile | DecoderProfile:
    if isinstance(subject, DecoderSource):
        return compile_decoder(subject, **keywords).profile()
    return compile(subject, **keywords).profile()


def main_program(profile: Profile | DecoderProfile) -> Profile:
    """The one that runs again and again."""
    return profile.decode if isinstance(profile, DecoderProfile) else profile
