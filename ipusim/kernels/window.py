"""The geometry that convolution and pooling share."""

from dataclasses import dataclass

from ipusim.errors import Error


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis.

    Output `o` with tap `k` reads position `o*stride + k*dilation - pad` of the input, once that has been
    dilated by `input_dilation`. `pads` is the low side and may be negative; the output's shape decides the
    high side.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    input_dilations: tuple[int, ...]

    def __post_init__(self) -> None:
        fields = self.kernel, self.strides, self.dilations, self.pads, self.input_dilations
        if len({len(field) for field in fields}) != 1:
            raise Error(f"{self} needs one entry in each field for each spatial axis")
        if min((*self.strides, *self.dilations, *self.input_dilations), default=1) < 1:
            raise Error(f"the strides and dilations of {self} must be positive")
        if min(self.kernel, default=0) < 0:
            raise Error(f"the kernel of {self} has a negative extent")
