"""The uses of the kernels that take rows by their indices."""

import numpy as np

from gpuffn.kernels.embedding import DRAWN, record_embedding
from gpuffn.kernels.gather import record_gather, record_scatter
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor, zeros
from gpuffn.verify.case import Case, checked, normal
from gpuffn.verify.use import FamilyUse, Use, by_fields, options_on
from gpuffn.verify.weights import random_matrix

_ROWS = np.array([4, 0, 4, 2], np.uint32)


@by_fields
class EmbeddingUse(Use):
    dtype: str
    with_drawn: bool = False

    def describe(self, device: Device) -> str:
        return ", ".join([f"embedding of {self.dtype}", *options_on(with_drawn=self.with_drawn)])

    def check(self, device: Device) -> Case:
        matrix = random_matrix(self.dtype, 5, 515, np.random.default_rng(0))
        ids = tensor([4, DRAWN + 1 if self.with_drawn else 0, 2], "u32", device=device)
        drawn = tensor([3, 0], "u32", device=device) if self.with_drawn else None
        recorder = CommandRecorder(device)
        rows = record_embedding(recorder, matrix.upload(device), ids, 1.0, drawn)
        return checked(recorder, [(rows, matrix.values()[[4, 0, 2]])], 1e-6)


@by_fields
class GatherUse(Use):
    def describe(self, device: Device) -> str:
        return "rows by index"

    def check(self, device: Device) -> Case:
        table = normal(5, 67)
        recorder = CommandRecorder(device)
        output = recorder.empty((len(_ROWS), 67))
        record_gather(recorder, tensor(table, device=device), tensor(_ROWS, device=device), output)
        return checked(recorder, [(output, table[_ROWS])], 0)


def _scatter(device: Device) -> Case:
    source = normal(len(_ROWS), 67)
    expected = np.zeros((5, 67))
    np.add.at(expected, _ROWS, source)
    recorder = CommandRecorder(device)
    total = zeros(expected.shape, device=device)
    record_scatter(recorder, tensor(source, device=device), tensor(_ROWS, device=device), total, True)
    return checked(recorder, [(total, expected)])


SCATTER = FamilyUse("adding to rows by index", _scatter)
