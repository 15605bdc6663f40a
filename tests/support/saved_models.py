"""Tiny models that are kept between runs, for Windows's Python, which has no PyTorch to make them with.

`python -m tests.support.saved_models` writes them anew, and SmolLM2's GGUF if it is missing.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.support import ROOT, llama_cpp

FOLDER = ROOT / ".cache" / "tiny-models"
NAMES = ("llama", "gemma4 edge", "qwen3.5")
IDS = list(range(40, 85))


def saved_model(name):
    """Its folder. `logits.npy` there has transformers' logits for `IDS`."""
    if not (path := FOLDER / name).exists():
        from tests.support.tiny_models import oracle_logits, tiny_model

        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=FOLDER))
        np.save(unfinished / "logits.npy", oracle_logits(tiny_model(name, unfinished), IDS))
        unfinished.rename(path)
    return path


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for each in NAMES:
        saved_model(each)
    llama_cpp.smollm2_gguf()
