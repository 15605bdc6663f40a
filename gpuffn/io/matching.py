"""Which of a checkpoint's tensors fill each of a model's placeholders, and in which dtype."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import UnsupportedError
from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.mix import target_format
from gpuffn.io.tensors import StoredTensor
from gpuffn.io.vision import TowerFiles
from gpuffn.kernels.operands import chunks
from gpuffn.nn.module import Module, dotted
from gpuffn.nn.placeholders import Kind, Placeholder, Scope, Source
from gpuffn.nn.trees import rebuilt

HEAD = "lm_head.weight"
_COMPARED_AT_ONCE = 1 << 19


class Part(NamedTuple):
    """What one source gives to a weight."""

    source: Source
    stored: StoredTensor | None
    """It is None where the source's default stands in."""
    target: Format

    @property
    def taken(self) -> StoredTensor:
        """The rows of a matrix that the weight has."""
        assert self.stored
        rows = self.source.rows
        return self.stored if rows is None else self.stored.rows(rows.start, len(rows))

    def values(self) -> Array:
        """Read what the weight has of a small tensor, as float32."""
        shape = self.source.shape
        values = self.stored.floats().reshape(shape) if self.stored else np.full(shape, self.source.default, np.float32)
        rows = self.source.rows
        return values if rows is None else values[rows.start : rows.stop]


class Match(NamedTuple):
    name: str
    """The weight's dotted name in the model."""
    placeholder: Placeholder
    parts: list[Part]


def _placeholders(model: Module) -> dict[Placeholder, list[str]]:
    """Each with its names, of which a tied weight has several. Those that the whole model shares come first."""
    found: dict[Placeholder, list[str]] = {}

    def note(name: str, value: Any) -> Any:
        if isinstance(value, Placeholder):
            found.setdefault(value, []).append(name)
        return value

    rebuilt(model, note)
    return dict(sorted(found.items(), key=lambda item: item[0].scope is not Scope.MODEL))


def _sources(name: str, placeholder: Placeholder) -> list[Source]:
    """Under their whole names."""
    if not placeholder.sources:
        return [Source(name, placeholder.shape)]
    layer = name.rpartition(".")[0]
    prefix = {Scope.LAYER: layer, Scope.PARENT: layer.rpartition(".")[0], Scope.MODEL: ""}[placeholder.scope]
    return [source._replace(name=dotted(prefix, source.name)) for source in placeholder.sources]


def _equal_slices(first: StoredTensor, second: StoredTensor) -> Iterator[bool]:
    """Whether each slice of their rows is equal, from the last to the first."""
    step = max(1, _COMPARED_AT_ONCE // first.shape[-1])
    for skipped, count in chunks(first.row_count, step):
        stop = first.row_count - skipped
        yield np.array_equal(first.floats(stop - count, stop), second.floats(stop - count, stop))


class Matching:
    """Making one checks the checkpoint against the model. It refuses a tensor that is missing, misshapen or left over."""

    def __init__(
        self,
        model: Module,
        checkpoint: Checkpoint | TowerFiles,
        quantize: Format | None,
        untied: Collection[str] = (),
        *,
        root: str = "",
        ignored: Collection[str] = (),
    ) -> None:
        """The checkpoint's names lack the prefix `root`. It may have tensors of the `ignored` modules too."""
        self.origin = checkpoint.name
        self.quantize = quantize
        self._shapes = checkpoint.shapes
        self.layers = checkpoint.settings.integer("num_hidden_layers", 32)
        """It decides which layers get more bits, among those that have the usual names."""
        self._root = root
        self.matches: list[Match] = []
        self.targets: dict[str, Format] = {}
        """The dtype of each tensor that the model takes, for a file of it. What is never quantized is f32."""
        self.tied_names: dict[str, str] = {}
        """For each weight that shares the tensor of an earlier one, the name of that one."""
        self._copies: dict[str, tuple[StoredTensor, StoredTensor]] = {}
        for placeholder, names in _placeholders(model).items():
            self._match_all(placeholder, [name.removeprefix(root) for name in names], untied)
        self._require_none_left(ignored)

    def owner(self, name: str) -> str:
        """The name of the match for the placeholder that has this name in the model."""
        name = name.removeprefix(self._root)
        return self.tied_names.get(name, name)

    def differing_copies(self) -> list[str]:
        """The tied weights whose own tensors are not copies after all. This reads them whole."""
        return [name for name, pair in self._copies.items() if not all(_equal_slices(*pair))]

    def _is_tied(self, name: str, first: str, shape: tuple[int, ...]) -> bool:
        """A stored tensor outranks a tie, unless it is a copy. Its last rows, which a fine-tune changes, stand for all."""
        if not self._shapes.has(name):
            return True
        pair = self._shapes.tensor(first, *shape), self._shapes.tensor(name, *shape)
        is_copy = next(_equal_slices(*pair))
        if is_copy:
            self._copies[name] = pair
        return is_copy

    def _match_all(self, placeholder: Placeholder, names: list[str], untied: Collection[str]) -> None:
        first = next(filter(self._shapes.has, names), names[0])
        others = [name for name in names if name != first]
        tied = [name for name in others if name not in untied and self._is_tied(name, first, placeholder.shape)]
        self.tied_names |= dict.fromkeys(tied, first)
        self._match(first, placeholder, is_head=HEAD in (first, *tied))
        for name in others:
            if name not in tied:
                self._match(name, placeholder, is_head=name == HEAD)

    def _match(self, name: str, placeholder: Placeholder, is_head: bool) -> None:
        sources = _sources(name, placeholder)
        has_any = any(self._shapes.has(source.name) for source in sources)
        parts = []
        for source in sources:
            if has_any and source.default is not None and not self._shapes.has(source.name):
                parts.append(Part(source, None, FORMATS["f32"]))
                continue
            stored = self._shapes.tensor(source.name, *source.shape)
            target = FORMATS[stored.dtype]
            is_quantizable = placeholder.kind in (Kind.MATRIX, Kind.TABLE, Kind.EXPERTS) and not placeholder.exact
            if self.quantize and is_quantizable:
                target = target_format(
                    self.quantize,
                    target,
                    source.name,
                    stored.shape[-1],
                    layers=self.layers,
                    is_head=is_head,
                    is_table=placeholder.kind is Kind.TABLE,
                )
            self.targets[source.name] = target if is_quantizable else FORMATS["f32"]
            parts.append(Part(source, stored, target))
        self.matches.append(Match(name, placeholder, parts))

    def _require_none_left(self, ignored: Collection[str]) -> None:
        def is_left(name: str) -> bool:
            is_harmless = name.rpartition(".")[0] in ignored or "rotary_emb" in name
            return not (name in self.targets or name in self._copies or is_harmless)

        left = [stored.name for name, stored in self._shapes.tensors.items() if is_left(name)]
        if left:
            raise UnsupportedError(
                f"{self.origin} has {len(left)} tensors that its architecture does not implement, "
                f"such as {', '.join(left[:3])}"
            )
