"""How much memory a vision tower needs: its weights from its tree, and its scratch memory from a dry run."""

from gpuffn.engine.isolation import isolated
from gpuffn.engine.tower_runner import record_tower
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
        self._scratch: dict[Tile, int] = {}

    def scratch(self, tokens: int) -> int:
        """The bytes that the tower needs for the largest tile that a prompt of `tokens` can have."""
        tile = self.tower.largest_tile(tokens)
        if tile not in self._scratch:
            before = self._device.allocated_bytes
            recorded = isolated(lambda: record_tower(self.tower, tile, self._device))
            self._scratch[tile] = self._device.allocated_bytes - before
            del recorded
        return self._scratch[tile]

    def load(self, device: Device, progress: bool) -> Tower:
        folder = self._files.folder
        folder.fetch(self._files.files)
        tower = self._loader.filled(device, progress)
        folder.require_unchanged()
        return tower
