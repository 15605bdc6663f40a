"""An optimizer's state dict, which holds NumPy arrays and which PyTorch's optimizers can load all the same."""

import copy
import sys
from typing import Any


class StateDict(dict[str, Any]):
    def copy(self) -> dict[str, Any]:
        """PyTorch's `load_state_dict` starts by taking a copy, and can read only its own tensors in that."""
        torch = sys.modules.get("torch")
        if torch is None:
            return dict(self)
        state = {
            index: {name: torch.as_tensor(values).clone() for name, values in entry.items()}
            for index, entry in self["state"].items()
        }
        return {**self, "state": state}

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateDict":
        return StateDict(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A file holds a plain dict, so that reading it does not depend on this class."""
        return dict, (dict(self),)
