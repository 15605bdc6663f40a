"""What the optimizers share: parameter groups, the step over them, and the state dict."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand
from gpuffn.optim.group import Group
from gpuffn.optim.state_dict import StateDict
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, require_tensor

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
"""Tensors, or groups: dicts with "params" and the options in which they differ."""


def gradient_list(grads: object) -> list[Any]:
    if type(grads) is list:  # The checks below are slow.
        return grads.copy()
    if isinstance(grads, Mapping | Tensor) or not isinstance(grads, Iterable):
        raise ArgumentTypeError(f"grads must be a list, in the order of the parameters, got {type(grads).__name__}")
    return list(grads)


def _listed(group: object) -> dict[str, Any]:
    """A group whose parameters are a list."""
    params = group.get("params") if isinstance(group, Mapping) else None
    if not isinstance(group, Mapping) or not isinstance(params, Tensor | Iterable) or isinstance(params, set):
        raise ArgumentTypeError(f'a parameter group must be a dict with a list under "params", got {group!r:.80}')
    return {**group, "params": [params] if isinstance(params, Tensor) else list(params)}


class Optimizer:
    _GROUP: ClassVar[type[Group]]

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        given = list(params) if isinstance(params, Iterable) and not isinstance(params, Tensor) else []
        has_groups = any(isinstance(each, Mapping) for each in given)
        groups = [_listed(each) for each in given] if has_groups else [{"params": given}]
        first = next((param for group in groups for param in group["params"]), None)
        if not isinstance(first, Tensor):
            raise ArgumentTypeError(f"params must be a list of f32 tensors that is not empty, got {params!r:.80}")
        self.device = first.device
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self._memories: set[Memory] = set()
        for group in groups:
            self.add_param_group(group)

    @property
    def params(self) -> list[Tensor]:
        """The parameters of all the groups, in the order in which `step` takes their gradients."""
        return [param for group in self.param_groups for param in group.params]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Train more parameters. A step that was captured earlier goes on without them."""
        options = self.defaults | _listed(param_group)
        added = options.pop("params")
        params = [*self.params, *added]
        for index, param in enumerate(params):
            require_tensor(f"params[{index}]", param, self.device, "f32")
        memories = {param.memory for param in params}
        if len(memories) < len(params):
            raise ArgumentError("params must be distinct tensors, got one twice")
        self.param_groups.append(self._GROUP(added, options, self.device))
        self._memories = memories

    def _placed_groups(self) -> Iterator[tuple[Group, range]]:
        """Each group, with the indices of its parameters."""
        first = 0
        for group in self.param_groups:
            yield group, range(first, first + len(group.params))
            first += len(group.params)

    def step(self, grads: Iterable[Operand | None], *, recorder: CommandRecorder | None = None) -> None:
        """Update every parameter, in one recording. `grads` are in the order of `params`; None leaves one as it is."""
        given = gradient_list(grads)
        placed = list(self._placed_groups())
        count = placed[-1][1].stop
        if len(given) != count:
            raise ArgumentError(f"grads must have one gradient for each of {count} parameters, got {len(given)}")

        def work(active: CommandRecorder) -> None:
            # A gradient may be another group's parameter, so all are taken before any changes.
            checked = []
            for group, indices in placed:
                own_grads = given[indices.start : indices.stop]
                checked.append((group, group.checked_grads(active, own_grads, indices.start, self._memories)))
            for group, own_grads in checked:
                group.step(active, own_grads)

        recording(recorder, self.device, type(self).__name__.lower(), work)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's layout, with NumPy arrays. PyTorch's optimizer of the same name loads it."""
        stored = StateDict(state={}, param_groups=[])
        for group, indices in self._placed_groups():
            stored["state"] |= group.stored_state(indices.start)
            stored["param_groups"].append({**group, "params": list(indices)})
        return stored

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict, which may be PyTorch's. Nothing changes unless all of it fits."""
        sizes = [len(group.params) for group in self.param_groups]
        try:
            groups = state_dict["param_groups"]
            state = state_dict["state"]
            keys = [each["params"] for each in groups]
            stored_sizes = [len(each) for each in keys]
            if stored_sizes != sizes or set(state).difference(*keys):
                raise ArgumentError(f"state_dict must be for groups of {sizes} parameters, got {stored_sizes}")
            parts = [group.parsed(stored, state) for group, stored in zip(self.param_groups, groups, strict=True)]
        except ArgumentError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ArgumentError(f"state_dict must be {type(self).__name__}'s, got one with {error!r}") from error
        for group, loaded in zip(self.param_groups, parts, strict=True):
            group.load(loaded)
