"""Generation as a step of a Ray Data pipeline. It needs the ray extra."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.completion import Completion
from gpuffn.engine.options import Options
from gpuffn.errors import ArgumentError, DeviceError
from gpuffn.io.source import Source
from gpuffn.llm.loading import LoadOptions, load_for
from gpuffn.models import Family, register
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.adapters import adapters
from gpuffn.runtime.device import Device

_COLUMNS = "text", "reasoning", "tool_calls", "finish_reason", "error"
_NVIDIA = 0x10DE
# Ray counts the GPUs of one vendor, the first of these that it finds, and sets that vendor's variable.
_VENDOR_VARIABLES = {
    "HIP_VISIBLE_DEVICES": 0x1002,
    "ROCR_VISIBLE_DEVICES": 0x1002,
    "ZE_AFFINITY_MASK": 0x8086,
    "ONEAPI_DEVICE_SELECTOR": 0x8086,
    "CUDA_VISIBLE_DEVICES": _NVIDIA,
}


def _rays_vendor(ids: Sequence[object]) -> int:
    listed = ",".join(map(str, ids))
    named = (vendor for name, vendor in _VENDOR_VARIABLES.items() if os.environ.get(name, "").split(":")[-1] == listed)
    return next(named, _NVIDIA)


def assigned_adapter() -> AdapterInfo | None:
    """The GPU that Ray gave this actor. Ray hides the others from CUDA, which means nothing to WebGPU."""
    import ray

    if not (ids := ray.get_gpu_ids()):
        return None
    gpus = [info for info in adapters() if not info.is_software]
    if len({info.vendor_id for info in gpus}) > 1:
        gpus = [info for info in gpus if info.vendor_id == _rays_vendor(ids)]
    gpus = [info for info in gpus if info.backend == gpus[0].backend]  # one GPU may be listed once for each back end
    if not str(ids[0]).isdigit() or int(ids[0]) >= len(gpus):
        raise DeviceError(
            f"Ray gave this actor GPU {ids[0]}, and WebGPU finds {len(gpus)} of its vendor. Pass adapter= to choose one."
        )
    return gpus[int(ids[0])]


def _row(result: object) -> tuple[str | None, ...]:
    if not isinstance(result, Completion):
        return None, None, None, None, str(result)
    calls = json.dumps(result.message["tool_calls"]) if result.tool_calls else None
    return result.text, result.reasoning, calls, result.finish_reason, None


class Generate:
    """For `Dataset.map_batches`: each actor loads the model once, on its own adapter.

    `column` holds text, token ids or messages; with `chat`, text is a user's message. The columns `text`,
    `reasoning`, `tool_calls` (as JSON), `finish_reason` and `error` are added. A row that cannot be answered, or that
    comes with an error, has only an error. `family` is one of your own, which each actor then registers.
    """

    def __init__(
        self,
        source: Source,
        *,
        column: str = "prompt",
        chat: bool = False,
        quantize: str | None = None,
        context: int | None = None,
        adapter: int | str | None = None,
        cache_budget: int | None = None,
        precision: str = "fast",
        cache_dtype: str = "f16",
        lora: Source | None = None,
        chat_template: Source | None = None,
        gpu_memory: int | float | str | None = None,
        family: Family | None = None,
        **options: Unpack[Options],
    ) -> None:
        if family:
            register(family)
        chosen = assigned_adapter() if adapter is None else adapter
        device = None if chosen is None else Device(chosen)
        self._column = column
        self._chat = chat
        self._budget = cache_budget
        self._options = options
        trial = self._prompt("?")  # a fault in the options is the job's, and no row's
        loading = LoadOptions(
            quantize, context, precision, cache_dtype, lora=lora, chat_template=chat_template, gpu_memory=gpu_memory
        )
        self._model = load_for(lambda prompts: prompts.prepare(trial, options), source, loading, device, False)

    def _prompt(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.tolist()
        return [{"role": "user", "content": value}] if self._chat and isinstance(value, str) else value

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        if self._column not in batch:
            raise ArgumentError(f"column must be one of {list(batch)}, got {self._column!r}")
        values = batch[self._column]
        results: list[Any] = [
            each if isinstance(each, str) else None for each in batch.get("error", [None] * len(values))
        ]
        sound = [index for index, error in enumerate(results) if not error]
        prompts = [self._prompt(values[index]) for index in sound]
        answers = self._model.generate_batch(
            prompts, cache_budget=self._budget, return_errors=True, progress=False, **self._options
        )
        for index, answer in zip(sound, answers, strict=True):
            results[index] = answer
        columns = np.array(list(map(_row, results)), object).reshape(-1, len(_COLUMNS)).T
        return {**batch, **dict(zip(_COLUMNS, columns, strict=True))}
