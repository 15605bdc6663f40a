"""The architectures, by transformers' `model_type`. Each is a reader of its config, and a module."""

from collections.abc import Callable
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.formats.format import Format
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.loader import Loader
from gpuffn.io.settings import Settings
from gpuffn.models import gemma3, gemma4, llama, mistral, phi3, qwen, qwen3_5
from gpuffn.models.config import DecoderConfig
from gpuffn.models.decoder import Decoder
from gpuffn.runtime.device import Device

ARCHITECTURES: dict[str, tuple[Callable[[Settings], DecoderConfig], Callable[[Any, Loader], Decoder]]] = {
    "llama": (llama.llama_config, llama.Llama),
    "mistral": (mistral.mistral_config, llama.Llama),
    "ministral": (mistral.mistral_config, llama.Llama),
    "ministral3": (mistral.ministral3_config, llama.Llama),
    "qwen2": (qwen.qwen2_config, llama.Llama),
    "qwen3": (qwen.qwen3_config, qwen.Qwen3),
    "phi3": (phi3.phi3_config, phi3.Phi3),
    "gemma3_text": (gemma3.gemma3_config, gemma3.Gemma3),
    "gemma4_text": (gemma4.gemma4_config, gemma4.Gemma4),
    "gemma4_unified_text": (gemma4.gemma4_unified_config, gemma4.Gemma4),
    "qwen3_5_text": (qwen3_5.qwen3_5_config, qwen3_5.Qwen35),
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
    read_config, model = ARCHITECTURES[checkpoint.model_type]
    weights = Loader(checkpoint, device, quantize, precision)
    decoder = model(read_config(checkpoint.settings), weights)
    weights.upload(progress)
    return decoder
