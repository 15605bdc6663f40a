"""How much of a GPU's own memory is free. WebGPU does not tell, so this asks Vulkan, where the system has it.

Waiting for a refusal is not enough: some drivers accept more than fits, and then swap it in and out at every step.
"""

import ctypes
import sys
from ctypes import byref, c_char, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

from gpuffn.runtime.adapter_info import AdapterInfo

_VERSION_1_1 = 1 << 22 | 1 << 12
_INSTANCE_CREATE_INFO = 1
_MEMORY_PROPERTIES_2 = 1000059006
_MEMORY_BUDGET_PROPERTIES = 1000237000
_DEVICE_LOCAL = 1
_MOST_HEAPS = 16
_MOST_GPUS = 64


class _Chained(ctypes.Structure):
    _fields_: ClassVar[Any] = (("type", c_uint32), ("next", c_void_p))


class _Application(_Chained):
    _fields_ = (
        ("name", c_void_p),
        ("version", c_uint32),
        ("engine", c_void_p),
        ("engine_version", c_uint32),
        ("api_version", c_uint32),
    )


class _InstanceInfo(_Chained):
    _fields_ = (("flags", c_uint32), ("application", c_void_p), ("layers_and_extensions", c_void_p * 4))


class _Properties(ctypes.Structure):
    _fields_ = (("versions_and_ids", c_uint32 * 5), ("name", c_char * 256), ("limits", c_uint64 * 128))


class _Heap(ctypes.Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _Heaps(_Chained):
    _fields_ = (("types", c_uint32 * 65), ("count", c_uint32), ("heaps", _Heap * _MOST_HEAPS))


class _Budgets(_Chained):
    _fields_ = (("budgets", c_uint64 * _MOST_HEAPS), ("used", c_uint64 * _MOST_HEAPS))


def _name(vulkan: Any, gpu: c_void_p) -> str:
    properties = _Properties()
    vulkan.vkGetPhysicalDeviceProperties(gpu, byref(properties))
    return str(properties.name.decode(errors="replace"))


def _free_in_largest_heap(vulkan: Any, gpu: c_void_p) -> int:
    """A driver that has no budgets leaves them zero, and the heap's size stands in."""
    budgets = _Budgets(type=_MEMORY_BUDGET_PROPERTIES)
    memory = _Heaps(type=_MEMORY_PROPERTIES_2, next=ctypes.addressof(budgets))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(gpu, byref(memory))
    own = [index for index in range(memory.count) if memory.heaps[index].flags & _DEVICE_LOCAL]
    largest = max(own, key=lambda index: memory.heaps[index].size)
    budget = budgets.budgets[largest] or memory.heaps[largest].size
    return max(0, int(budget - budgets.used[largest]))


def free_bytes(info: AdapterInfo) -> int | None:
    """It is None where Vulkan does not list the GPU. Of several with one name, it is the most that any has."""
    try:
        vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        return None
    application = _Application(api_version=_VERSION_1_1)
    request = _InstanceInfo(type=_INSTANCE_CREATE_INFO, application=ctypes.addressof(application))
    instance = c_void_p()
    if vulkan.vkCreateInstance(byref(request), None, byref(instance)) != 0:
        return None
    try:
        count = c_uint32(_MOST_GPUS)
        handles = (c_void_p * _MOST_GPUS)()
        if vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
            return None
        gpus = [c_void_p(handle) for handle in handles[: count.value]]
        named = [gpu for gpu in gpus if f"{_name(vulkan, gpu)} via {info.backend}" == info.name]
        return max((_free_in_largest_heap(vulkan, gpu) for gpu in named), default=None)
    finally:
        vulkan.vkDestroyInstance(instance, None)
