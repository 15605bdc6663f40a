"""Proof that the GPU ran all that it was given. Short of memory, Metal drops work and reports success.

The host and the GPU both count the compute passes, and each read-back carries the GPU's count beside its values. Work that
was dropped at any time before the read leaves that count short, and a stale or empty result has an older count or none.

On Metal each pass can fail by itself, and so can the uploads that precede a submit. So a pass is counted from within,
and those uploads count as one more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.usage import Usage

COUNT_BYTES = 4
_MODULUS = 1 << 32
_ONE = np.ones(1, np.uint32)

Encode = Callable[[Any], object]
"""A function that adds commands to a `GPUCommandEncoder`."""


class CommandBuffer(NamedTuple):
    wgpu: Any
    passes: int
    """How many of its passes add to the count."""


class Expected(NamedTuple):
    """The bounds of the GPU's count at one point of the queue.

    They differ only after Ctrl-C has cut a submit short, since its passes may or may not have been sent.
    """

    least: int
    most: int
    surplus: int
    """How much of `least` comes from such submits."""


class PassCounter:
    """The host's and the GPU's counts of passes. Call its methods with the device's lock held."""

    def __init__(self, backend: Backend) -> None:
        gpu = backend.gpu
        self._backend = backend
        self._buffer = gpu.create_buffer(size=16, usage=Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST)
        module = gpu.create_shader_module(code=(SHADERS / "runtime/count_pass.wgsl").read_text(encoding="utf-8"))
        self._pipeline = gpu.create_compute_pipeline(label="count_pass", layout="auto", compute={"module": module})
        entries = [{"binding": 0, "resource": {"buffer": self._buffer}}]
        self._bind_group = gpu.create_bind_group(layout=self._pipeline.get_bind_group_layout(0), entries=entries)
        self._attempted = 0
        self._submitted = 0
        self._surplus = 0
        """The passes of interrupted submits that a read has shown to be sent."""
        self.is_checked = True
        """When false, `confirm` accepts any count. That is for a mock GPU, which computes nothing."""

    def count(self, compute: Any) -> None:
        """Add the dispatch that counts to a `GPUComputePassEncoder`. It must be that pass's last."""
        compute.set_pipeline(self._pipeline)
        compute.set_bind_group(0, self._bind_group)
        compute.dispatch_workgroups(1)

    def finish(self, encoder: Any, passes: int = 0, then: Encode | None = None) -> CommandBuffer:
        """An encoder with no counted `passes` gets one, so that every submit counts. `then` comes after the count."""
        if not passes:
            compute = encoder.begin_compute_pass()
            self.count(compute)
            compute.end()
            passes = 1
        if then:
            then(encoder)
        return CommandBuffer(encoder.finish(), passes)

    def submit(self, command_buffer: CommandBuffer, has_uploads: bool) -> None:
        count = command_buffer.passes
        if has_uploads:
            self._backend.write(self._buffer, COUNT_BYTES, _ONE)
            count += 1
        self._attempted += count
        self._backend.gpu.queue.submit([command_buffer.wgpu])
        self._submitted += count

    def copy_count(self, encoder: Any, buffer: Any) -> None:
        """Copy the GPU's count into the last bytes of `buffer`."""
        encoder.copy_buffer_to_buffer(self._buffer, 0, buffer, buffer.size - COUNT_BYTES, COUNT_BYTES)

    def expected(self) -> Expected:
        """The count after all that has been submitted so far."""
        return Expected(self._submitted + self._surplus, self._attempted, self._surplus)

    def confirm(self, data: memoryview, expected: Expected) -> bool:
        """Whether `data`, the bytes of a buffer that `copy_count` wrote to, show that no work was dropped.

        It also notes any passes beyond the fewest expected, so that those cannot hide a later loss.
        """
        found = int.from_bytes(data[-COUNT_BYTES:], "little")
        excess = (found - expected.least) % _MODULUS
        if expected.least + excess > expected.most:
            return not self.is_checked
        self._surplus = max(self._surplus, expected.surplus + excess)
        return True

    def probe(self, require_live: Callable[[], None]) -> bool:
        """Whether the adapter runs a pass at all."""
        backend = self._backend
        staging = backend.gpu.create_buffer(size=16, usage=Usage.MAP_READ | Usage.COPY_DST)
        encoder = backend.gpu.create_command_encoder()
        command_buffer = self.finish(encoder, then=lambda encoder: self.copy_count(encoder, staging))
        self.submit(command_buffer, has_uploads=False)
        backend.wait(backend.fence(), require_live)
        return self.confirm(backend.read(staging), self.expected())
