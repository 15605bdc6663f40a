"""A step as one array of words, padded to a shape that many steps share."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuffn.engine.request import Request
from gpuffn.engine.scheduler import UNREAD, Run
from gpuffn.kernels.attention_schedules import SHORT_CONTEXT
from gpuffn.kernels.embedding import DRAWN
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.positions import BLOCK, BlockTables, Positions
from gpuffn.kernels.sampling import SETTINGS_WORDS
from gpuffn.kernels.stages import Stage
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Group
from gpuffn.runtime.tensor import Tensor, zeros


def padded(tokens: int, stage: Stage = Stage.ANY) -> int:
    """Up to a whole number of the products' tiles, which costs little."""
    if stage is Stage.ANSWER and 8 < tokens < 32:
        # These products have no tiles, so each token of padding costs in full.
        return tokens if tokens <= 16 else tokens + tokens % 2
    unit = power_of_two(tokens) if tokens <= 8 else 4 if tokens <= 16 else 16 if tokens <= 128 else 32
    return groups(tokens, unit) * unit if tokens else 0


def length_bound(length: int, context: int) -> int:
    return min(max(SHORT_CONTEXT, power_of_two(length)), groups(context, BLOCK) * BLOCK)


class Shape(NamedTuple):
    """All that a recording of a step depends on."""

    tokens: int
    sequences: int
    outputs: int
    length: int
    is_decode: bool
    gathers: bool
    """Only some of the tokens need logits."""
    parts: tuple[tuple[Group, tuple[int, ...]], ...]
    stage: Stage
    precision: str

    @property
    def sections(self) -> list[int]:
        """The words of the tokens' places, the sequences, the settings, the ids, the outputs' rows and each group's tables."""
        tables = [self.sequences * self.length // BLOCK] * len(self.parts)
        return [4 * self.tokens, 4 * self.sequences, SETTINGS_WORDS * self.outputs, self.tokens, self.outputs, *tables]


class StepInputs:
    def __init__(self, shape: Shape, drawn: Tensor) -> None:
        self._shape, self._sizes = shape, shape.sections
        *starts, total = itertools.accumulate(self._sizes, initial=0)
        self.words = zeros(total, "u32", device=drawn.device)
        places, sequences, settings, ids, self.output_rows, *tables = map(self.words.span, starts, self._sizes)
        by_window = {
            group.window: BlockTables(table, parts) for (group, parts), table in zip(shape.parts, tables, strict=True)
        }
        positions = Positions(
            places.span(0, shape.tokens, 4),
            sequences.span(0, shape.sequences, 4),
            shape.length,
            shape.is_decode,
            by_window,
        )
        self.batch = Batch(ids, positions, drawn, shape.precision)
        self.settings = settings.span(0, shape.outputs, SETTINGS_WORDS)

    def packed(self, runs: Sequence[Run], drawn_rows: Mapping[Request, int]) -> bytes:
        """`drawn_rows` says which of the previous step's tokens is each request's."""
        shape, width = self._shape, self._shape.length // BLOCK
        places, sequences, settings, ids, output_rows, *tables = sections = [array("I") for _ in self._sizes]
        for index, run in enumerate(runs):
            count, end, request = len(run.tokens), run.end, run.request
            sequences.extend((len(ids), count, run.state, run.start))
            ids.extend([DRAWN + drawn_rows[request]] if run.tokens[0] == UNREAD else run.tokens)
            for position in range(run.start, end):
                places.extend((position, index * width, run.long_rope, 1))
            settings.frombytes(run.settings)
            output_rows.extend(range(len(ids) - run.outputs, len(ids)))
            for table, (group, _) in zip(tables, shape.parts, strict=True):
                table.extend(blocks := run.tables[group][:width])
                table.frombytes(bytes(4 * (width - len(blocks))))
        return b"".join(
            [each.tobytes().ljust(4 * size, b"\0") for each, size in zip(sections, self._sizes, strict=True)]
        )
