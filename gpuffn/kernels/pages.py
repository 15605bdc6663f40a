"""Equal blocks of device memory, whose number can grow."""

from gpuffn.kernels.operands import chunks
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, zeros


class Pages:
    """Blocks of `size` values of 4 bytes, in parts that each fit a binding. It starts with none."""

    def __init__(self, device: Device, size: int, dtype: str) -> None:
        self.device = device
        self.size = size
        self.dtype = dtype
        self.per_part = max(1, device.span_bytes // (4 * size))
        self.parts: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def block(self, index: int) -> Tensor:
        return self.parts[index // self.per_part].span(index % self.per_part * self.size, self.size)

    def grow(self, count: int) -> None:
        """Keep the values. Graphs that were recorded on the old memory refuse to run."""
        for index, (_, blocks) in enumerate(chunks(count, self.per_part)):
            if index == len(self.parts):
                self.parts.append(zeros((blocks, self.size), self.dtype, device=self.device))
            elif (old := self.parts[index]).shape[0] < blocks:
                new = zeros((blocks, self.size), self.dtype, device=self.device)
                with CommandRecorder(self.device) as recorder:
                    recorder.move(old, new.span(0, *old.shape))
                self.parts[index] = new
                self.device.wait(self.device.milestone(), run_tasks=False)  # so that one layer at a time is held twice
                old.memory.retire()
