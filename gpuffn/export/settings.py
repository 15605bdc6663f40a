"""What a GGUF says of a model beside its family's own keys: its pooling and its sampling."""

import numpy as np

from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.gguf.checkpoint import SAMPLING
from gpuffn.io.gguf.pooling import POOLING_TYPES, RANK
from gpuffn.io.gguf_table import Keys
from gpuffn.settings import Settings


def pooling_keys(checkpoint: Checkpoint) -> Keys:
    pooling = checkpoint.pooling
    if not pooling:
        return {}
    if pooling.task == "rerank":
        return {"pooling_type": RANK, "classifier.output_labels": ["score"]}
    keys: Keys = {"pooling_type": next((number for number, mode in POOLING_TYPES.items() if mode in pooling.modes), 1)}
    for index in range(len(pooling.dense)):
        outputs, inputs = checkpoint.tensors[f"dense.{index}.weight"].shape
        keys |= {f"dense_{index + 2}_feat_in": inputs, f"dense_{index + 2}_feat_out": outputs}
    return keys


def sampling_keys(generation: Settings) -> Keys:
    wanted = SAMPLING if generation.get("do_sample") else ["penalty_repeat"]
    settings = generation.with_defaults(temperature=1.0)
    keys: Keys = {}
    for key in wanted:
        value = settings.get(SAMPLING[key])
        if value is not None:
            keys[f"general.sampling.{key}"] = np.int32(value) if key == "top_k" else float(value)
    return keys
