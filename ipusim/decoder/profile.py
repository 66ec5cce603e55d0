"""What a decoder's two programs cost."""

from dataclasses import dataclass

from ipusim.profile import Profile


@dataclass(frozen=True, repr=False)
class DecoderProfile:
    """Both programs are on the device together, so their profiles have the same memory."""

    prefill: Profile
    """Of a batch of prompts, up to their first new tokens."""
    decode: Profile
    """Of one further token for each prompt. That costs the same at any position."""

    @property
    def fits(self) -> bool:
        return self.decode.fits

    @property
    def first_token_seconds(self) -> float:
        return self.prefill.seconds

    @property
    def tokens_per_second(self) -> float:
        """After the first, over the batch and the replicas."""
        return self.decode.throughput

    def __repr__(self) -> str:
        return (
            f"<DecoderProfile on {self.decode.target.name}: {self.decode.verdict}, first token after "
            f"{self.first_token_seconds * 1e3:,.3g} ms, then {self.tokens_per_second:,.1f} tokens/s>"
        )
