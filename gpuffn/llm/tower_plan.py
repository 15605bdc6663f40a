"""How much memory a vision tower needs: its weights from its tree, and its scratch memory from a dry run."""

from gpuffn.engine.tower_runner import record_tower
from gpuffn.llm.dry_run import dry_run
from gpuffn.models.towers import FoundTower
from gpuffn.models.vision import Tile, Tower
from gpuffn.runtime.device import Device
from gpuffn.runtime.planning import PlanningDevice


class TowerPlan:
    def __init__(self, found: FoundTower, like: Device | None) -> None:
        self._files = found.files
        self._loader = found.loader
        self._device = PlanningDevice(like)
        self.tower = found.loader.unfilled(self._device)
        self.weights = self._device.allocated_bytes
        self._scratch: dict[Tile, list[int]] = {}

    def weight_buffers(self) -> list[int]:
        """The sizes of the buffers of its matrices."""
        return [size for sizes in self._loader.buffer_sizes(self._device).values() for size in sizes]

    def scratch_buffers(self, tokens: int) -> list[int]:
        """The sizes of the buffers that the tower needs for the largest tile that a prompt of `tokens` can have."""
        tile = self.tower.largest_tile(tokens)
        if tile not in self._scratch:
            self._scratch[tile] = dry_run(self._device, lambda: record_tower(self.tower, tile, self._device)).buffers
        return self._scratch[tile]

    def load(self, device: Device, progress: bool) -> Tower:
        folder = self._files.folder
        folder.fetch(self._files.files)
        tower = self._loader.filled(device, progress)
        folder.require_unchanged()
        return tower
