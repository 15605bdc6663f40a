"""Loads a server's models, each on a WebGPU device of its own.

The devices share one GPU, but no lock and no queue. So a model that compiles its shaders holds up no other model.
Only --embedding-model and --rerank-model share the first device.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuffn.errors import FileError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.llm.loading import LoadOptions, load_encoder, load_for
from gpuffn.runtime.device import Device, default_device
from gpuffn.serve.catalog import Entry
from gpuffn.serve.residents import Resident, Sizes


def _source_of(entry: Entry) -> tuple[Checkpoint | str, LoadOptions]:
    """Files that have been replaced since the start are opened anew."""
    try:
        entry.checkpoint.require_unchanged()
    except FileError:
        return entry.source, entry.options
    # The checkpoint was opened with these three, so their defaults leave it as it is.
    return entry.checkpoint, replace(entry.options, lora=None, chat_template=None, vision=True)


class Loader:
    def __init__(self, device: Device | None, sizes: Sizes) -> None:
        """With no `device`, a default one that fails its checks gives way to the next."""
        self._given = device
        self._sizes = sizes
        self._further: list[Device] = []
        """They are kept for later models, which then find their shaders compiled."""

    def _free_device(self, beside: Sequence[Resident]) -> Device | None:
        taken = [each.model.device for each in beside if not each.is_companion]
        first = self._given or default_device()
        if first not in taken:
            return self._given
        if all(device in taken for device in self._further):
            self._further.append(Device(first.info))
        return next(device for device in self._further if device not in taken)

    def load(self, entry: Entry, beside: Sequence[Resident], progress: bool = False) -> Resident:
        """`beside` has the models that are loaded. A companion is on the first device, as the others' plans assume."""
        device = self._given if entry.is_companion else self._free_device(beside)
        source, options = _source_of(entry)
        if entry.task == "generate":
            return Resident(load_for(lambda _: None, source, options, device, progress), self._sizes)
        return Resident(load_encoder(source, options, device, progress), self._sizes, entry.is_companion)
