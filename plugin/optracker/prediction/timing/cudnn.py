"""The kernels that cuDNN, or MIOpen, picks for a convolution."""

from typing import NamedTuple

from optracker.costs.work import Convolution, Work, streaming
from optracker.devices import Device
from optracker.prediction.timing.hardware import is_amd, uses_tensor_cores


class Cudnn(NamedTuple):
    """GPUs that agree in this launch the same kernels.

    Attributes:
        channels_last_dtypes: Those whose convolutions run on channels-last kernels only.
    """

    tf32: bool
    channels_last_dtypes: tuple[str, ...]

    def kernels(self, work: Work) -> list[Work]:
        """The kernels that cuDNN runs for a convolution."""
        shape = work.shape
        assert isinstance(shape, Convolution)
        if work.kind == "depthwise":
            return [work]
        dtype = "tf32" if work.dtype == "float32" and self.tf32 else work.dtype
        kernel = work._replace(dtype=dtype)
        if dtype not in self.channels_last_dtypes:
            return [kernel]
        if shape.channels_last:
            return [*_padded(shape, work.dtype), kernel]
        # cuDNN turns both operands to channels-last, and the result back. A 1x1 filter is a plain
        # matmul as it lies, which cuDNN often uses if the rows are aligned.
        is_matmul = shape.taps == 1 and shape.in_pixels == shape.out_pixels and shape.aligned
        kind = f"layout_1x1_{shape.direction}" if is_matmul else "layout"
        return [
            Work(kind, work.dtype, 0, 2 * work.moved_bytes, launches=1 if is_matmul else 3),
            kernel,
        ]


def cudnn_of(device: Device, allow_tf32: bool) -> Cudnn:
    narrow = () if is_amd(device) else ("float16", "bfloat16", "tf32")
    return Cudnn(
        tf32=allow_tf32 and "tf32" in device.peak_tflops,
        channels_last_dtypes=tuple(dtype for dtype in narrow if uses_tensor_cores(device, dtype)),
    )


def _padded(shape: Convolution, dtype: str) -> list[Work]:
    """Tensor cores read channels eight at a time; cuDNN copies a tensor that has an odd rest."""
    sides = ((shape.in_channels, shape.in_pixels), (shape.out_channels, shape.out_pixels))
    return [
        streaming("channel_padding", -(-channels // 4) * 4 * pixels, dtype, passes=2)
        for channels, pixels in sides
        if channels % 8 and shape.groups == 1
    ]
