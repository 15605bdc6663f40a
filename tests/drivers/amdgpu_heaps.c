// Preloaded before the mock kernel, this adds up the memory that AMD's driver asks for, and can make the GPU smaller.
// With $VRAM_REPORTED the kernel says that it has that many bytes, and with $VRAM_GRANTED it refuses more than those.
#define _GNU_SOURCE
#include <amdgpu_drm.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>

enum { VRAM, HOST, MOST_HANDLES = 1 << 16 };
uint64_t held_bytes[2], peak_bytes[2];
static struct {
    uint64_t size;
    int heap;
} allocations[MOST_HANDLES];

static int next_ioctl(int fd, unsigned long request, void *argument) {
    return ((int (*)(int, unsigned long, void *))dlsym(RTLD_NEXT, "ioctl"))(fd, request, argument);
}

static uint64_t setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

static int create(int fd, unsigned long request, union drm_amdgpu_gem_create *call) {
    uint64_t size = call->in.bo_size;
    int heap = call->in.domains & AMDGPU_GEM_DOMAIN_VRAM ? VRAM : HOST;
    uint64_t granted = setting("VRAM_GRANTED");
    if (heap == VRAM && granted && held_bytes[VRAM] + size > granted) {
        errno = ENOMEM;
        return -1;
    }
    int result = next_ioctl(fd, request, call);
    if (result != 0) return result;
    if (call->out.handle >= MOST_HANDLES) abort();
    allocations[call->out.handle].size = size;
    allocations[call->out.handle].heap = heap;
    held_bytes[heap] += size;
    if (held_bytes[heap] > peak_bytes[heap]) peak_bytes[heap] = held_bytes[heap];
    return 0;
}

static void release(uint32_t handle) {
    if (handle >= MOST_HANDLES) return;
    held_bytes[allocations[handle].heap] -= allocations[handle].size;
    allocations[handle].size = 0;
}

static void report(const struct drm_amdgpu_info *call) {
    void *answer = (void *)(uintptr_t)call->return_pointer;
    uint64_t reported = setting("VRAM_REPORTED");
    if (call->query == AMDGPU_INFO_MEMORY && reported) {
        struct drm_amdgpu_memory_info *memory = answer;
        memory->vram.total_heap_size = memory->vram.usable_heap_size = reported;
        memory->cpu_accessible_vram = memory->vram;
    }
    if (call->query == AMDGPU_INFO_VRAM_USAGE || call->query == AMDGPU_INFO_VIS_VRAM_USAGE) {
        *(uint64_t *)answer = reported ? held_bytes[VRAM] : 0;
    }
}

int ioctl(int fd, unsigned long request, void *argument) {
    unsigned kind = request;
    if (kind == (unsigned)DRM_IOCTL_AMDGPU_GEM_CREATE) return create(fd, request, argument);
    if (kind == (unsigned)DRM_IOCTL_GEM_CLOSE) release(((struct drm_gem_close *)argument)->handle);
    int result = next_ioctl(fd, request, argument);
    if (kind == (unsigned)DRM_IOCTL_AMDGPU_INFO && result == 0) report(argument);
    return result;
}
