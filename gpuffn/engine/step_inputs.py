"""A step as one array of words, padded to a shape that many steps share."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuffn.engine.request import Request
from gpuffn.engine.step import UNREAD, Chunk
from gpuffn.kernels.attention_schedules import SHORT_CONTEXT
from gpuffn.kernels.embedding import DRAWN
from gpuffn.kernels.lora_tiles import Tiles, Tiling
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.positions import BLOCK, BlockTables, Positions
from gpuffn.kernels.sampling import SETTINGS_WORDS
from gpuffn.kernels.stages import Stage
from gpuffn.nn import Cache, PagedBatch
from gpuffn.nn.cache import Group
from gpuffn.runtime.tensor import Tensor, zeros

_WORD_BYTES = 4
_PLACE_WORDS = 4
_SEQUENCE_WORDS = 4


def padded(tokens: int, stage: Stage = Stage.ANY) -> int:
    """Round `tokens` up to a whole number of the products' tiles, which costs little."""
    if not tokens:
        return 0
    if tokens <= 8:
        return power_of_two(tokens)
    if stage is Stage.ANSWER and tokens < 32:
        # These products have no tiles, so each token of padding costs in full.
        tile = 1 if tokens <= 16 else 2
    elif tokens <= 16:
        tile = 4
    elif tokens <= 128:
        tile = 16
    else:
        tile = 32
    return groups(tokens, tile) * tile


def length_bound(length: int, context: int) -> int:
    """Round the length of a step's longest sequence up to one of the few that graphs are recorded for."""
    whole_context = groups(context, BLOCK) * BLOCK
    return min(max(SHORT_CONTEXT, power_of_two(length)), whole_context)


class StepShape(NamedTuple):
    """All that a recording of a step depends on."""

    tokens: int
    sequences: int
    outputs: int
    length: int
    is_decode: bool
    gathers: bool
    """Only some of the tokens need logits."""
    parts: tuple[tuple[Group, tuple[int, ...]], ...]
    """A large cache is split over several buffers. Each group of attention layers reads these ones."""
    stage: Stage
    has_images: bool = False
    has_loras: bool = False
    """Some of the tokens name a LoRA."""

    @property
    def tilings(self) -> tuple[Tiling, Tiling]:
        """The room for the LoRAs' tiles of the tokens, and for those of the outputs. Without LoRAs it is none."""
        tokens, outputs = (self.tokens, self.outputs) if self.has_loras else (0, 0)
        return Tiling.of(tokens, self.sequences, self.stage), Tiling.of(outputs, self.sequences, self.stage)

    @property
    def sections(self) -> list[int]:
        """The number of words in each section of the inputs."""
        places = _PLACE_WORDS * self.tokens
        sequences = _SEQUENCE_WORDS * self.sequences
        settings = SETTINGS_WORDS * self.outputs
        ids = self.tokens
        output_rows = self.outputs
        tables = [self.sequences * self.length // BLOCK for _ in self.parts]
        tiles = [tiling.word_count for tiling in self.tilings]
        return [places, sequences, settings, ids, output_rows, *tiles, *tables]


class StepInputs:
    """One tensor has all that differs between two steps of a shape, so that a step needs only one upload."""

    def __init__(self, shape: StepShape, cache: Cache, drawn: Tensor, image_rows: Tensor | None = None) -> None:
        self._shape = shape
        self._sizes = shape.sections
        *starts, total = itertools.accumulate(self._sizes, initial=0)
        self.words = zeros(total, "u32", device=drawn.device)
        sections = map(self.words.span, starts, self._sizes)
        places, sequences, settings, ids, output_rows, token_tiles, output_tiles, *tables = sections
        by_window = {}
        for (group, parts), table in zip(shape.parts, tables, strict=True):
            by_window[group.window] = BlockTables(table, parts)
        positions = Positions(
            places.span(0, shape.tokens, _PLACE_WORDS),
            sequences.span(0, shape.sequences, _SEQUENCE_WORDS),
            shape.length,
            shape.is_decode,
            by_window,
            shape.has_images,
        )
        self.batch = PagedBatch(ids, positions, cache, drawn, image_rows)
        self.settings = settings.span(0, shape.outputs, SETTINGS_WORDS)
        self.output_rows = output_rows
        token_tiling, output_tiling = shape.tilings
        self.token_tiles = Tiles(token_tiling, token_tiles) if shape.has_loras else None
        self.output_tiles = Tiles(output_tiling, output_tiles) if shape.has_loras else None

    def packed(
        self, chunks: Sequence[Chunk], drawn_rows: Mapping[Request, int], slots: Mapping[str | None, int]
    ) -> bytes:
        """Return the contents of `words`. `drawn_rows` says which of the previous step's tokens is each request's.

        `slots` has the slot of each LoRA's name.
        """
        table_width = self._shape.length // BLOCK
        sections = [array("I") for _ in self._sizes]
        places, sequences, settings, ids, output_rows, token_tiles, output_tiles, *tables = sections
        first_row = 0
        for index, chunk in enumerate(chunks):
            count = len(chunk.tokens)
            end_row = first_row + count
            table_start = index * table_width
            images = chunk.request.images
            if images:
                for position in range(chunk.start, chunk.start + count):
                    places.extend(images.place(position).words(table_start, chunk.long_rope))
            else:
                for position in range(chunk.start, chunk.start + count):
                    # The last word tells a token from padding.
                    places.extend((position, table_start, chunk.long_rope, 1))
            sequences.extend((first_row, count, chunk.state, chunk.start))
            settings.frombytes(chunk.settings)
            if chunk.tokens[0] == UNREAD:
                ids.append(DRAWN + drawn_rows[chunk.request])
            else:
                ids.extend(chunk.tokens)
            output_rows.extend(range(end_row - chunk.outputs, end_row))
            for table, (group, _) in zip(tables, self._shape.parts, strict=True):
                blocks = chunk.tables[group][:table_width]
                table.extend(blocks)
                table.frombytes(bytes(_WORD_BYTES * (table_width - len(blocks))))
            first_row = end_row
        if self.token_tiles and self.output_tiles:
            token_slots = [slots[chunk.request.lora] for chunk in chunks for _ in chunk.tokens]
            token_tiles.extend(self.token_tiles.tiling.words(token_slots))
            output_tiles.extend(self.output_tiles.tiling.words([token_slots[row] for row in output_rows]))
        data = b""
        for section, size in zip(sections, self._sizes, strict=True):
            data += section.tobytes().ljust(_WORD_BYTES * size, b"\0")
        return data
