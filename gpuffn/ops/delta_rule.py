"""Gated DeltaNet's recurrence."""

from gpuffn.kernels.delta_net import DeltaRule, RecurrentState, record_delta_net
from gpuffn.kernels.positions import Positions
from gpuffn.ops.common import recorder
from gpuffn.ops.widening import widened
from gpuffn.runtime.tape import track_without_rule
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import DeltaNetUse


def delta_rule(inputs: Tensor, places: Positions, rule: DeltaRule, state: RecurrentState) -> Tensor:
    """A short convolution of Q, K and V; then each token updates its sequence's state, and reads it.

    It joins the open recorder.
    """
    active = recorder()
    rows = active.contiguous(widened(inputs))
    use = DeltaNetUse(key_size=rule.key_size, taps=rule.convolution.shape[1], tiled_heads=rule.tiled_heads)
    with proven(active.device, use):
        output = record_delta_net(active, rows, places, rule, state)
    track_without_rule("The delta rule", [inputs, rule.convolution, rule.rates], [output])
    return output
