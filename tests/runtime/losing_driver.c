// A Vulkan driver that passes everything to $REAL_DRIVER, and reports a lost device while $LOSE_DEVICE is set.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_LOST -4
#define LOSING_CALLS X(vkQueueSubmit) X(vkWaitSemaphores) X(vkGetSemaphoreCounterValue)

typedef void *(*Lookup)(void *, const char *);
static Lookup device_lookup;

#define X(name) \
    static int (*real_##name)(void *, void *, void *, void *, void *, void *); \
    static int losing_##name(void *a, void *b, void *c, void *d, void *e, void *f) { \
        return getenv("LOSE_DEVICE") ? DEVICE_LOST : real_##name(a, b, c, d, e, f); \
    }
LOSING_CALLS
#undef X

static void *losing_lookup(void *device, const char *wanted) {
    void *found = device_lookup(device, wanted);
#define X(name) if (found && !strcmp(wanted, #name)) return real_##name = found, losing_##name;
    LOSING_CALLS
    return found;
}

static void *real(const char *name) { return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name); }

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *found = ((Lookup)real("vk_icdGetInstanceProcAddr"))(instance, name);
    if (found && !strcmp(name, "vkGetDeviceProcAddr")) return device_lookup = found, losing_lookup;
    return found;
}

int vk_icdNegotiateLoaderICDInterfaceVersion(unsigned *version) {
    if (*version > 5) *version = 5;
    return ((int (*)(unsigned *))real("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}
