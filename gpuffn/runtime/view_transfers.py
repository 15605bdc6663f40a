"""WebGPU uploads and reads only whole, consecutive words. Any other view of a tensor needs a dispatch for that."""

from numpy.typing import ArrayLike

from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


def write_view(view: Tensor, array: ArrayLike) -> None:
    """Replace a view's values at once, whatever recorder is open."""
    with CommandRecorder(view.device, "view") as recorder:
        recorder.write(view, array)


def gather_view(view: Tensor) -> Tensor:
    """A contiguous copy of a view. It is submitted at once, whatever recorder is open."""
    with CommandRecorder(view.device, "view") as recorder:
        return recorder.contiguous(view)
