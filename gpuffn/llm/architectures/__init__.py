"""The architectures, by transformers' `model_type`. Each is a function that builds a decoder from shared parts."""

from collections.abc import Callable

from gpuffn.errors import UnsupportedError
from gpuffn.formats.format import Format
from gpuffn.llm.architectures import llama
from gpuffn.llm.checkpoints.checkpoint import Checkpoint
from gpuffn.llm.checkpoints.settings import Settings
from gpuffn.llm.parts.decoder import Decoder
from gpuffn.llm.parts.loader import Loader, Loading
from gpuffn.runtime.device import Device

ARCHITECTURES: dict[str, Callable[[Loader, Settings], Decoder]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
}


def build_decoder(checkpoint: Checkpoint, device: Device, quantize: Format | None, progress: bool = False) -> Decoder:
    if checkpoint.model_type not in ARCHITECTURES:
        raise UnsupportedError(
            f"{checkpoint.name}: the architecture {checkpoint.model_type!r} is not supported; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )
    checkpoint.settings.require("is_causal", True)
    loading = Loading(checkpoint, device, quantize)
    decoder = ARCHITECTURES[checkpoint.model_type](Loader(loading), checkpoint.settings)
    loading.finish(progress)
    return decoder
