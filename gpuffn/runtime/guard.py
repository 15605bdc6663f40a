"""What stands around every call into WebGPU."""

from types import TracebackType
from typing import NoReturn

from gpuffn.errors import DeviceError, Error, OutOfMemoryError
from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.backends.common import is_loss

_LOST = "The device was lost. Its tensors and models are gone; new ones can be made on a new device."
_DROPPED = (
    "The driver dropped some of the work and reported no error, which Metal does when memory is short. "
    "Close other programs, or use a smaller model or context."
)


class Guard:
    """A block that runs only in the right process and on a live device, and turns WebGPU's errors into ours."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._saw_loss = False
        self._message = _LOST

    def lose(self, cause: object) -> None:
        """Refuse all further work."""
        if not self._saw_loss:
            self._message = f"{cause} {_LOST}"
            self._saw_loss = True

    def lose_for_dropped_work(self) -> NoReturn:
        """Nobody can tell which weights, tensors or cached blocks were left unwritten, so none may be used again."""
        self.lose(_DROPPED)
        raise DeviceError(self._message)

    @property
    def is_lost(self) -> bool:
        return self._saw_loss or self._backend.gpu.is_destroyed

    def require_live(self) -> None:
        """On wgpu-native a submit to a lost device aborts the process, so the calls just before it must be heard."""
        self._saw_loss |= self._backend.has_heard_loss()
        self.require_not_lost()

    def require_not_lost(self) -> None:
        """Raise if the device is already known to be lost. The driver is not asked."""
        if self._saw_loss or self._backend.gpu.is_destroyed:
            raise DeviceError(self._message)

    def __enter__(self) -> None:
        self._backend.listen()
        self.require_live()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None and not (self._saw_loss or self._backend.has_heard_loss()):
            return
        api = self._backend.api
        is_from_webgpu = isinstance(error, (api.GPUError, RuntimeError)) and not isinstance(error, Error)
        self._saw_loss |= self._backend.has_heard_loss() or (is_from_webgpu and is_loss(error))
        if self._saw_loss and (error is None or is_from_webgpu):
            raise DeviceError(self._message) from error
        # wgpu-native reports a buffer that the driver refused as a validation error.
        if isinstance(error, api.GPUOutOfMemoryError) or (is_from_webgpu and "Not enough memory left" in str(error)):
            raise OutOfMemoryError(f"The device is out of memory: {error}") from error
        if is_from_webgpu:
            raise DeviceError(f"The device refused the work: {error}") from error
