"""Ask Vulkan whether Linux has a real GPU.

ONNX Runtime offers WebGPU wherever the machine has a display device, and then takes any Vulkan driver. On a server or
a virtual machine, whose display device has no driver, that is Mesa's software one, and nothing says so.
"""

import ctypes

_INSTANCE_CREATE_INFO = 1
# These device types are integrated, discrete and virtual GPUs. Type 4 is a CPU.
_GPU_TYPES = (1, 2, 3)
_MOST_DEVICES = 64


class _InstanceInfo(ctypes.Structure):
    """`VkInstanceCreateInfo`, whose other fields may all be zero."""

    _fields_ = (("type", ctypes.c_uint32), ("others", ctypes.c_uint64 * 7))


class _Properties(ctypes.Structure):
    """`VkPhysicalDeviceProperties`, with room for the limits that follow the device's type."""

    _fields_ = (("versions_and_ids", ctypes.c_uint32 * 4), ("type", ctypes.c_uint32), ("others", ctypes.c_uint64 * 128))


def device_types() -> list[int]:
    """Return each device's `VkPhysicalDeviceType`. The list is empty without Vulkan's loader or without a driver."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(ctypes.byref(_InstanceInfo(_INSTANCE_CREATE_INFO)), None, ctypes.byref(instance)):
        return []
    count = ctypes.c_uint32(_MOST_DEVICES)
    devices = (ctypes.c_void_p * _MOST_DEVICES)()
    failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
    types = []
    for device in [] if failed else devices[: count.value]:
        properties = _Properties()
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), ctypes.byref(properties))
        types.append(properties.type)
    vulkan.vkDestroyInstance(instance, None)
    return types


def has_gpu() -> bool:
    return any(kind in _GPU_TYPES for kind in device_types())
