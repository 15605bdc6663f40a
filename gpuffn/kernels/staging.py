"""Weights in the host's memory that a product would read many times are first copied to the GPU, a piece at a time.

All of a model's products share the same two buffers for that. A recording runs in order, so each may overwrite them.
"""

from collections.abc import Iterable, Iterator, Sequence

from gpuffn.kernels.operands import chunks
from gpuffn.runtime.commands import Copy, Range
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.recording import Recording
from gpuffn.runtime.weight import PackedRows, Strided

Part = PackedRows | Strided
Segment = tuple[list[Part], list[int]]
"""The rows that one dispatch binds, and the output's columns for each."""
_TILE_ROWS = 256  # Every schedule's tile divides this, so pieces of a multiple of it waste no work.


def bytes_on_host(parts: Sequence[Part]) -> int:
    return sum(part.nbytes for part in parts if isinstance(part, PackedRows) and part.memory.storage.on_host)


def _to_stage(parts: Sequence[Part]) -> list[PackedRows]:
    return [part for part in parts if isinstance(part, PackedRows) and part.staging]


def _fitting_rows(part: PackedRows) -> int:
    return (part.staging[0].nbytes - part.format.grid_bytes) // part.format.packed_row_bytes(part.columns)


def _record_copy(recorder: Recording, part: PackedRows, slot: Memory) -> PackedRows:
    recorder.use("weight", part, writes=False)
    recorder.use_memory("staging", slot, writes=False)  # No other recording reads what this one leaves there.

    def copy(source_offset: int, slot_offset: int, size: int) -> None:
        source = Range(part.memory.storage, source_offset, size, part.memory.ref)
        recorder.commands.append(Copy(source, Range(slot.storage, slot_offset, size, slot.ref)))

    grid_bytes = part.format.grid_bytes
    if grid_bytes:
        copy(0, 0, grid_bytes)
    copy(grid_bytes + part.first * part.format.packed_row_bytes(part.columns), grid_bytes, part.nbytes)
    return part._replace(memory=slot, first=0, staging=())


def _record_piece(recorder: Recording, parts: Sequence[Part], first: int, count: int) -> list[Part]:
    """Some rows of each part. One for which no buffer is left is read where it is."""
    pieces: list[Part] = []
    taken = 0
    for part in parts:
        if isinstance(part, Strided):
            pieces.append(part.rows(first, first + count))
            continue
        piece = part._replace(first=part.first + first, rows=count)
        if taken < len(part.staging):
            piece = _record_copy(recorder, piece, part.staging[taken])
            taken += 1
        pieces.append(piece)
    return pieces


def staged_pieces(
    recorder: Recording, parts: Sequence[Part], rows: int, unit: int = 1
) -> Iterator[tuple[int, int, list[Part]]]:
    """Cut parts of `rows` rows each into pieces of whole `unit`s. Yield the first row, the count and the rows of each.

    A piece overwrites the one before, so its dispatches must be recorded before the next is taken.
    """
    step = min(map(_fitting_rows, _to_stage(parts)), default=0)
    if step < unit:
        yield 0, rows, list(parts)
        return
    if step < rows:
        step -= step % (_TILE_ROWS if unit == 1 and step > _TILE_ROWS else unit)
    for first, count in chunks(rows, step):
        yield first, count, _record_piece(recorder, parts, first, count)


def staged_segments(recorder: Recording, segments: Iterable[Segment]) -> Iterator[Segment]:
    """The segments of a product, where each that lies in the host's memory gives way to its pieces on the GPU."""
    for parts, widths in segments:
        if not _to_stage(parts):
            yield parts, widths
            continue
        # A gate and an up projection have one width, and other weights lie side by side.
        together = [parts] if len(widths) == 1 else [[part] for part in parts]
        for own, width in zip(together, widths, strict=True):
            for _, count, pieces in staged_pieces(recorder, own, width):
                yield pieces, [count]
