"""The uses of RoPE and of attention on tensors."""

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.flash_attention import Attention, record_attention, record_attention_backward
from gpuffn.kernels.flash_schedules import flash_schedule
from gpuffn.kernels.rope import record_rope, turns_table
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, normal
from gpuffn.verify.use import FamilyUse, Use, by_fields, options_on

_LENGTHS = np.array([5, 1, 287])  # of the sequences in a pack. Together they are long enough for the keys to be split.


def _rope(device: Device) -> Case:
    """The gradient and the interleaved form run the same shader, with other parameters."""
    x = normal(9, 12)
    positions = 1000 * np.arange(9)
    frequencies = 1e4 ** -(np.arange(6) / 6)
    turned = (x[:, :6] + 1j * x[:, 6:]) * np.exp(1j * positions[:, None] * frequencies)
    recorder = CommandRecorder(device)
    places = tensor(positions, "i32", device=device)
    output = record_rope(recorder, tensor(x, device=device), places, turns_table(device, frequencies), False)
    return checked(recorder, [(output, np.concatenate([turned.real, turned.imag], -1))])


ROPE = FamilyUse("RoPE", _rope)


@by_fields
class FlashAttentionUse(Use):
    kind: str
    """Either "output", or a gradient of `record_attention_backward`."""
    head_size: int
    mask: bool
    spans: bool

    @staticmethod
    def of(kind: str, inputs: Attention) -> "FlashAttentionUse":
        head_size = max(inputs.k.shape[-1], inputs.v.shape[-1])
        return FlashAttentionUse(kind, head_size, mask=inputs.mask is not None, spans=inputs.spans is not None)

    def describe(self, device: Device) -> str:
        schedule = flash_schedule(device, self.kind, self.head_size)
        options = options_on(tiled=schedule.is_tiled, mask=self.mask, packed=self.spans)
        return ", ".join([f"attention's {self.kind}, {schedule.lanes} lanes × {schedule.blocks}", *options])

    def _scores(self, q: Array, k: Array, mask: Array) -> Array:
        """Of causal attention."""
        scores: Array = q.astype(np.float64) @ k.T * self.head_size**-0.5
        if self.mask:
            scores += mask
        scores[np.triu_indices_from(scores, 1)] = -np.inf
        if self.spans:
            sequence = np.repeat(np.arange(len(_LENGTHS)), _LENGTHS)
            scores[sequence != sequence[:, None]] = -np.inf
        return scores

    def check(self, device: Device) -> Case:
        ends = np.cumsum(_LENGTHS)
        tokens = int(ends[-1])
        spans = np.repeat(np.stack([ends - _LENGTHS, ends], -1), _LENGTHS, 0)
        q, k, v, grad = normal(4, tokens, self.head_size)
        mask = normal(tokens, tokens)
        scores = self._scores(q, k, mask)
        weights = references.softmax(scores)
        output = weights @ v

        recorder = CommandRecorder(device)
        inputs = Attention(
            q=tensor(q, device=device),
            k=tensor(k, device=device),
            v=tensor(v, device=device),
            mask=tensor(mask, device=device) if self.mask else None,
            scale=self.head_size**-0.5,
            band=(-tokens, 0),
            spans=tensor(spans, "u32", device=device) if self.spans else None,
        )
        if self.kind == "output":
            return checked(recorder, [(record_attention(recorder, inputs)[0], output)])

        largest = scores.max(-1)
        dots = (grad * output).sum(-1)
        statistics = np.stack([largest, np.exp(scores - largest[:, None]).sum(-1), dots], -1)
        grad_scores = weights * (grad @ v.T - dots[:, None])
        expected = {
            "grad_queries": grad_scores @ k * inputs.scale,
            "grad_keys": np.concatenate([grad_scores.T @ q * inputs.scale, weights.T @ grad], -1),
            "grad_mask": grad_scores,
        }
        result = record_attention_backward(
            recorder, self.kind, inputs, tensor(grad, device=device), tensor(statistics, "f32", device=device)
        )
        return checked(recorder, [(result, expected[self.kind])])
