"""A LoRA as llama.cpp's convert_lora_to_gguf.py writes it."""

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.files import Folder
from gpuffn.io.gguf.header import read_header
from gpuffn.io.lora import LoRA, Pair, read_factors
from gpuffn.io.tensors import StoredTensor, stored_tensor
from gpuffn.settings import Settings


def read_gguf_lora(folder: Folder, file: str) -> LoRA:
    origin = folder.describe(file)
    with folder.open(file) as stream:
        header = read_header(stream, origin)
    metadata = Settings(origin, header.metadata)
    if (kind := metadata.get("general.type", "model")) != "adapter":
        raise FileError(f"{origin} is not a LoRA: its general.type is {kind!r}")
    metadata.require("adapter.type", "lora")
    metadata.require("adapter.alora.invocation_tokens")
    architecture = metadata.text("general.architecture")
    alpha = metadata.real("adapter.lora.alpha", 0, zero=True)
    folder.fetch([file])
    stored: dict[str, dict[str, StoredTensor]] = {}
    for name, entry in header.tensors.items():
        weight, _, factor = name.rpartition(".lora_")
        if factor not in ("a", "b") or weight == "token_embd.weight":
            raise UnsupportedError(f"{origin} changes {name}, which is not implemented for a LoRA")
        projection = weight.removesuffix(".weight")
        stored.setdefault(projection, {})[factor] = stored_tensor(folder, file, name, entry)
    factors = {name: read_factors(origin, name, each) for name, each in stored.items()}
    folder.require_unchanged()
    pairs = {name: Pair(a, b, alpha / len(a) if alpha else 1.0) for name, (a, b) in factors.items()}
    return LoRA(origin, pairs, architecture, folder=folder)
