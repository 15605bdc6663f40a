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
from gpuffn.text.image_parts import user_message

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


def _without_arrays(value: Any) -> Any:
    """Ray turns a list into an array, at any depth."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.tolist()
    if isinstance(value, np.ndarray | list):
        return [_without_arrays(each) for each in value]
    if isinstance(value, dict):
        return {key: each if key == "image" else _without_arrays(each) for key, each in value.items()}
    return value


def _images_in(cell: Any) -> list[Any]:
    if cell is None:
        return []
    is_list = isinstance(cell, list) or (isinstance(cell, np.ndarray) and (cell.dtype == object or cell.ndim == 4))
    return list(cell) if is_list else [cell]


class Generate:
    """For `Dataset.map_batches`: each actor loads the model once, on its own adapter.

    `column` holds text, token ids or messages; with `chat`, text is a user's message. `image_column` holds the
    images that go with such a text: a file's bytes, an array of pixels, or a list of those. The columns `text`,
    `reasoning`, `tool_calls` (as JSON), `finish_reason` and `error` are added. A row that cannot be answered, or that
    comes with an error, has only an error. `family` is one of your own, which each actor then registers.
    """

    def __init__(  # type: ignore[misc]  # Here `lora` is the one to load, and never the option that names one.
        self,
        source: Source,
        *,
        column: str = "prompt",
        chat: bool = False,
        image_column: str | None = None,
        quantize: str | None = None,
        context: int | None = None,
        adapter: int | str | None = None,
        cache_budget: int | None = None,
        precision: str = "fast",
        cache_dtype: str = "f16",
        lora: Source | None = None,
        chat_template: Source | None = None,
        gpu_memory: int | float | str | None = None,
        vision: bool | Source = True,
        family: Family | None = None,
        **options: Unpack[Options],
    ) -> None:
        if family:
            register(family)
        chosen = assigned_adapter() if adapter is None else adapter
        device = None if chosen is None else Device(chosen)
        self._column = column
        self._chat = chat or image_column is not None
        self._image_column = image_column
        self._budget = cache_budget
        self._options = options
        trial = self._prompt("?")  # a fault in the options is the job's, and no row's
        loading = LoadOptions(
            quantize,
            context,
            precision,
            cache_dtype,
            lora=lora,
            chat_template=chat_template,
            gpu_memory=gpu_memory,
            vision=vision,
        )
        self._model = load_for(lambda prompts: prompts.prepare(trial, options), source, loading, device, False)

    def _prompt(self, value: Any, images: Any = None) -> Any:
        if self._chat and isinstance(value, str):
            return [user_message(value, _images_in(images))]
        if _images_in(images):
            raise ArgumentError(f"column must hold text in a row that has images, got {value!r:.60}")
        return _without_arrays(value)

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        for option, name in {"column": self._column, "image_column": self._image_column}.items():
            if name is not None and name not in batch:
                raise ArgumentError(f"{option} must be one of {list(batch)}, got {name!r}")
        values = batch[self._column]
        images = [None] * len(values) if self._image_column is None else batch[self._image_column]
        results: list[Any] = [
            each if isinstance(each, str) else None for each in batch.get("error", [None] * len(values))
        ]
        prompts = {}
        for index, value in enumerate(values):
            try:
                if not results[index]:
                    prompts[index] = self._prompt(value, images[index])
            except ArgumentError as error:
                results[index] = error
        answers = self._model.generate_batch(
            prompts.values(), cache_budget=self._budget, return_errors=True, progress=False, **self._options
        )
        for index, answer in zip(prompts, answers, strict=True):
            results[index] = answer
        columns = np.array(list(map(_row, results)), object).reshape(-1, len(_COLUMNS)).T
        return {**batch, **dict(zip(_COLUMNS, columns, strict=True))}
