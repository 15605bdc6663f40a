"""The architectures, by transformers' `model_type`. Each is a function that builds a decoder from shared parts."""

from collections.abc import Callable

from gpuffn.errors import UnsupportedError
from gpuffn.formats.format import Format
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.settings import Settings
from gpuffn.models import gemma3, gemma4, llama, phi3, qwen, qwen3_5
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.loader import Loader, Loading
from gpuffn.runtime.device import Device

ARCHITECTURES: dict[str, Callable[[Loader, Settings], Decoder]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.mistral,
    "ministral3": llama.ministral3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "phi3": phi3.phi3,
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "qwen3_5_text": qwen3_5.qwen3_5,
}


def build_decoder(
    checkpoint: Checkpoint, device: Device, quantize: Format | None, precision: str, progress: bool = False
) -> Decoder:
    if checkpoint.model_type not in ARCHITECTURES:
        raise UnsupportedError(
            f"{checkpoint.name}: the architecture {checkpoint.model_type!r} is not supported; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )
    checkpoint.settings.require("is_causal", True)
    loading = Loading(checkpoint, device, quantize, precision)
    decoder = ARCHITECTURES[checkpoint.model_type](Loader(loading), checkpoint.settings)
    loading.finish(progress)
    return decoder
