// A mock Iris Xe for LD_PRELOAD: enough of libdrm and of the i915 kernel driver for Mesa's Vulkan driver to compile and
// submit. Its memory is one sparse file, and it executes nothing.
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <i915_drm.h>
#include <xf86drm.h>

#define PAGE 4096UL
#define MEMORY_BYTES (1UL << 40)

static char node_path[64];
static char *nodes[DRM_NODE_MAX] = {node_path, node_path, node_path};
static drmPciBusInfo bus;
static drmPciDeviceInfo pci = {.vendor_id = 0x8086, .device_id = 0x9a49, .revision_id = 8};
static drmDevice device = {nodes, 1 << DRM_NODE_RENDER, DRM_BUS_PCI, {.pci = &bus}, {.pci = &pci}};

// One slice of six subslices, with 16 execution units each: struct drm_i915_query_topology_info and its masks.
static const struct {
    __u16 header[8];
    __u8 masks[14];
} topology = {{0, 1, 6, 16, 1, 1, 2, 2}, {1, 63, [2 ... 13] = 255}};

int drmGetDevice2(int fd, uint32_t flags, drmDevicePtr *found) {
    if (!*node_path) {
        int memory = memfd_create("i915 mock", 0);
        if (memory < 0 || ftruncate(memory, MEMORY_BYTES)) return -errno;
        snprintf(node_path, sizeof node_path, "/proc/self/fd/%d", memory);
    }
    *found = &device;
    return 0;
}

int drmGetDevices2(uint32_t flags, drmDevicePtr *found, int room) {
    int error = found ? drmGetDevice2(0, 0, found) : 0;
    return error ? error : 1;
}

void drmFreeDevice(drmDevicePtr *unused) {}

void drmFreeDevices(drmDevicePtr *unused, int count) {}

static unsigned new_handle(void) {
    static _Atomic unsigned last;
    return ++last;
}

// The driver indexes an array by a buffer's handle, so handles are small and the places are kept here.
static unsigned long offsets[1 << 20];

static int create_buffer(struct drm_i915_gem_create *buffer) {
    static _Atomic unsigned long top = PAGE;
    unsigned long size = (buffer->size + PAGE - 1) / PAGE * PAGE, end = top += size;
    buffer->handle = new_handle();
    if (end > MEMORY_BYTES || buffer->handle >= sizeof offsets / sizeof *offsets) {
        errno = ENOMEM;
        return -1;
    }
    offsets[buffer->handle] = end - size;
    return 0;
}

static void describe_driver(struct drm_version *version) {
    version->name_len = version->date_len = version->desc_len = 4;
    if (!version->name) return;
    memcpy(version->name, "i915", 4);
    memcpy(version->date, "mock", 4);
    memcpy(version->desc, "mock", 4);
}

static int parameter(int name) {
    switch (name) {
    case I915_PARAM_MMAP_GTT_VERSION:
        return 4;
    case I915_PARAM_CS_TIMESTAMP_FREQUENCY:
        return 19200000;
    default:
        return 1;
    }
}

static void answer_query(struct drm_i915_query_item *item) {
    if (item->query_id != DRM_I915_QUERY_TOPOLOGY_INFO)
        item->length = -EINVAL;
    else if (item->length)
        memcpy((void *)item->data_ptr, &topology, sizeof topology);
    else
        item->length = sizeof topology;
}

// A request that is not listed, such as a submit or a wait, succeeds at once.
int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *data = va_arg(arguments, void *);
    va_end(arguments);
    if (_IOC_TYPE(request) != DRM_IOCTL_BASE) return syscall(SYS_ioctl, fd, request, data);

    switch (_IOC_NR(request)) {
    case _IOC_NR(DRM_IOCTL_VERSION):
        describe_driver(data);
        break;
    case _IOC_NR(DRM_IOCTL_GET_CAP):
        ((struct drm_get_cap *)data)->value = 1;
        break;
    case _IOC_NR(DRM_IOCTL_SYNCOBJ_CREATE):
        ((struct drm_syncobj_create *)data)->handle = new_handle();
        break;
    case _IOC_NR(DRM_IOCTL_I915_GETPARAM): {
        drm_i915_getparam_t *query = data;
        *query->value = parameter(query->param);
        break;
    }
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE):
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE_EXT):
        return create_buffer(data);
    case _IOC_NR(DRM_IOCTL_I915_GEM_MMAP_OFFSET): {
        struct drm_i915_gem_mmap_offset *map = data;
        map->offset = offsets[map->handle];
        break;
    }
    case _IOC_NR(DRM_IOCTL_I915_GEM_MMAP): {
        struct drm_i915_gem_mmap *map = data;
        off_t offset = offsets[map->handle] + map->offset;
        map->addr_ptr = (__u64)mmap(NULL, map->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
        break;
    }
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_CREATE):
        ((struct drm_i915_gem_context_create *)data)->ctx_id = new_handle();
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_GET_APERTURE):
        ((struct drm_i915_gem_get_aperture *)data)->aper_size = 1UL << 32;
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM):
        ((struct drm_i915_gem_context_param *)data)->value = 1UL << 48;
        break;
    case _IOC_NR(DRM_IOCTL_I915_QUERY):
        answer_query((void *)((struct drm_i915_query *)data)->items_ptr);
        break;
    }
    return 0;
}
