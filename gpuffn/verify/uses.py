"""The uses of the kernels that only language models have."""

from dataclasses import dataclass
from functools import partial

from gpuffn.kernels.attention_schedules import NARROW_CONTEXT, SHORT_CONTEXT
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.sampling import Sampling
from gpuffn.runtime.device import Device
from gpuffn.verify import lora, steps, weights
from gpuffn.verify.case import Case
from gpuffn.verify.use import Use, options_on


def _worst(*cases: Case) -> Case:
    return max(cases, key=lambda case: case.error)


@dataclass(frozen=True)
class AttentionUse(Use):
    head_size: int
    group_size: int
    interleaved: bool
    normed: bool
    cache_dtype: str = "f16"
    in_passes: bool = False
    sinks: bool = False
    on_matrices: bool = False
    looks_ahead: bool = False
    sections: tuple[int, ...] | None = None

    def describe(self, device: Device) -> str:
        options = options_on(
            interleaved=self.interleaved,
            normed=self.normed,
            in_passes=self.in_passes,
            sinks=self.sinks,
            on_matrix_units=self.on_matrices,
            images_seen_whole=self.looks_ahead,
            images_on_a_grid=bool(self.sections),
        )
        sizes = f"heads of {self.head_size} in groups of {self.group_size}"
        return ", ".join(["attention", sizes, f"{self.cache_dtype} cache", *options])

    def _steps(self) -> list[tuple[int, int]]:
        """The context and the new tokens of each case: decode and prefill, each short and then long enough to be split."""
        if self.on_matrices or self.looks_ahead or self.sections:
            return [(70, 19), (SHORT_CONTEXT + 9, 19)]
        sizes = [(70, 1), (70, 9), (2 * SHORT_CONTEXT + 9, 1), (SHORT_CONTEXT + 9, 9)]
        if self.group_size > 4:  # A long context gives a workgroup more queries.
            sizes.append((NARROW_CONTEXT + 9, 1))
        return sizes

    def check(self, device: Device) -> Case:
        case = partial(
            steps.attention,
            device,
            Heads(2 * self.group_size, 2, self.head_size, self.head_size**-0.5),
            interleaved=self.interleaved,
            normed=self.normed,
            dtype=self.cache_dtype,
            parts=2 if self.in_passes else 1,
            with_sinks=self.sinks,
            precision="fast" if self.on_matrices else "exact",
            looks_ahead=self.looks_ahead,
            sections=self.sections,
        )
        return _worst(*(case(length, tokens) for length, tokens in self._steps()))


@dataclass(frozen=True)
class RepackUse(Use):
    dtype: str

    def describe(self, device: Device) -> str:
        return f"repacking {self.dtype}"

    def check(self, device: Device) -> Case:
        return weights.repacking(device, self.dtype)


@dataclass(frozen=True)
class LoRAUse(Use):
    norm: bool
    bias: bool

    def describe(self, device: Device) -> str:
        return ", ".join(["a LoRA", *options_on(norm=self.norm, bias=self.bias)])

    def check(self, device: Device) -> Case:
        return lora.low_rank(device, self.norm, self.bias)


@dataclass(frozen=True)
class LoRABankUse(Use):
    """Several LoRAs, of which each token has one."""

    norm: bool
    bias: bool
    at_once: bool
    tile_tokens: int
    aligned: bool

    def describe(self, device: Device) -> str:
        options = options_on(norm=self.norm, bias=self.bias, ragged=not self.aligned)
        schedule = "one dispatch" if self.at_once else f"tiles of {self.tile_tokens}"
        return ", ".join(["several LoRAs", schedule, *options])

    def check(self, device: Device) -> Case:
        return lora.bank(device, self.norm, self.bias, self.at_once, self.tile_tokens, self.aligned)


@dataclass(frozen=True)
class TrainedLoRAUse(Use):
    """The products of a LoRA that is being trained, and their gradients."""

    def describe(self, device: Device) -> str:
        return "a LoRA's gradients"

    def check(self, device: Device) -> Case:
        return lora.projection(device)


@dataclass(frozen=True)
class PoolingUse(Use):
    modes: tuple[str, ...]

    def describe(self, device: Device) -> str:
        return f"pooling by {', '.join(self.modes)}"

    def check(self, device: Device) -> Case:
        return steps.pooling(device, self.modes)


@dataclass(frozen=True)
class LogitsUse(Use):
    def describe(self, device: Device) -> str:
        return "penalties, masks and log-probabilities"

    def check(self, device: Device) -> Case:
        return steps.logits(device)


@dataclass(frozen=True)
class DeltaNetUse(Use):
    key_size: int
    taps: int
    tiled_heads: bool

    def describe(self, device: Device) -> str:
        options = options_on(tiled_heads=self.tiled_heads)
        return ", ".join([f"Gated DeltaNet, keys of {self.key_size} and {self.taps} taps", *options])

    def check(self, device: Device) -> Case:
        return steps.delta_net(device, self.key_size, self.taps, self.tiled_heads)


@dataclass(frozen=True)
class SamplingUse(Use):
    vocabulary: int

    def describe(self, device: Device) -> str:
        return f"sampling from {self.vocabulary:,}"

    def check(self, device: Device) -> Case:
        settings = [Sampling()]
        for top_k, top_p in [(0, 1.0), (0, 0.9), (40, 1.0), (40, 0.9)]:
            settings.append(Sampling(temperature=0.8, top_k=top_k, top_p=top_p, seed=5))
        return _worst(*(steps.sampling(device, min(self.vocabulary, 5003), each) for each in settings))
