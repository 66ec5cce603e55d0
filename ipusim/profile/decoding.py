"""What a decoder's two programs cost."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ipusim.errors import Error
from ipusim.files import write_all
from ipusim.profile.limits import Decoding, limits
from ipusim.profile.profile import Profile

_PREFILL = "prefill"


@dataclass(frozen=True, repr=False)
class DecoderProfile:
    """Both programs are on the device together, so their profiles have the same memory."""

    FILES: ClassVar = (*Profile.FILES, *(f"{_PREFILL}/{name}" for name in Profile.FILES))
    """The files that `save` writes."""

    prefill: Profile
    """The profile of the prompts, up to their first new tokens."""
    decode: Profile
    """The profile of one further token for each prompt. That costs the same at any position."""

    @staticmethod
    def load(path: str | os.PathLike[str]) -> DecoderProfile:
        """Open the folder that `save` wrote, or its profile.json."""
        decode = Profile.load(path)
        if not decode.setup.decoder:
            raise Error(f"{path} is not the profile of a decoder; open it with Profile.load")
        return _with_prefill(decode, path)

    @property
    def fits(self) -> bool:
        """Whether both programs fit together."""
        return self.decode.fits

    @property
    def marginal(self) -> bool:
        """Whether the model's error could turn that verdict."""
        return self.decode.marginal

    @property
    def first_token_seconds(self) -> float:
        """From a batch of prompts to their first new tokens."""
        return self.prefill.seconds

    @property
    def tokens_per_second(self) -> float:
        """The rate after the first token, over the batch and replicas."""
        return self.decode.throughput or 0.0

    @cached_property
    def decoding(self) -> Decoding:
        """The two rates, and what limits each."""
        prefill, decode = limits(self.prefill), limits(self.decode)
        return Decoding(
            first_token_seconds=self.first_token_seconds,
            tokens_per_second=self.tokens_per_second,
            token_seconds=self.decode.seconds,
            prefill_limit=next(iter(prefill)),
            decode_limit=next(iter(decode)),
            prefill_limits=prefill,
            decode_limits=decode,
            **self.decode.setup.decoder,
        )

    def to_dict(self) -> dict[str, Any]:
        """What profile.json holds: the profile of decode, and `decoding`."""
        return self.decode.to_dict() | {"decoding": asdict(self.decoding)}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files of decode, and in the folder prefill those of prefill. The reports link."""
        files = self.decode.files(self.decoding, "decode"), self.prefill.files(self.decoding, _PREFILL)
        contents = (data for each in files for data in each.values())
        write_all({Path(folder, name): data for name, data in zip(self.FILES, contents, strict=True)})

    def __repr__(self) -> str:
        return (
            f"<DecoderProfile on {self.decode.target.name}: {self.decode.verdict}, first token after "
            f"{self.first_token_seconds * 1e3:,.3f} ms, then {self.tokens_per_second:,.1f} tokens/s>"
        )

    def _repr_html_(self) -> str:
        from ipusim.profile.report import notebook_summary

        return notebook_summary(self.decode, self.decode.findings, self.decoding)


def load_either(path: str | os.PathLike[str]) -> Profile | DecoderProfile:
    """With both programs, if it is a decoder's and they were saved together."""
    main = Profile.load(path)
    return _with_prefill(main, path) if main.setup.decoder and _prefill_of(path).is_dir() else main


def files_at(path: str | os.PathLike[str]) -> list[Path]:
    """Those that may belong to the profile which this path opens."""
    return [_prefill_of(path).parent / name for name in DecoderProfile.FILES] + [Path(path)] * os.path.isfile(
        path
    )


def _prefill_of(path: str | os.PathLike[str]) -> Path:
    return Path(path if os.path.isdir(path) else Path(path).parent, _PREFILL)


def _with_prefill(decode: Profile, path: str | os.PathLike[str]) -> DecoderProfile:
    prefill = Profile.load(_prefill_of(path))
    if (prefill.setup, prefill.target) != (decode.setup, decode.target):
        raise Error(f"the two programs in {path} are from different compilations; save the profile again")
    return DecoderProfile(prefill, decode)
