/* Preloaded into llama.cpp, this makes Mesa's software Vulkan devices pass for real cards while memory is estimated.
 *
 * They refuse any tensor above 128 MiB, which would leave most weights on the host, and they report 2 GiB. Here they
 * accept every operation and report CARD_MIB. Nothing can be computed on them in this state.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

extern const char *ggml_backend_dev_name(void *device);

static bool is_card(void *device) { return strncmp(ggml_backend_dev_name(device), "Vulkan", 6) == 0; }

bool ggml_backend_dev_supports_op(void *device, const void *operation) {
    bool (*original)(void *, const void *) = dlsym(RTLD_NEXT, __func__);
    return is_card(device) || original(device, operation);
}

/* The packaged build has a BLAS device, which cannot work asynchronously and so turns pipelining off. */
struct properties {
    const char *name, *description;
    size_t free_bytes, total_bytes;
    int type;
    const char *id;
    bool async, host_buffer, buffer_from_host_pointer, events;
};

void ggml_backend_dev_get_props(void *device, struct properties *properties) {
    void (*original)(void *, struct properties *) = dlsym(RTLD_NEXT, __func__);
    original(device, properties);
    if (getenv("PIPELINED") != NULL) {
        properties->async = properties->events = true;
    }
}

void ggml_backend_dev_memory(void *device, size_t *free_bytes, size_t *total_bytes) {
    void (*original)(void *, size_t *, size_t *) = dlsym(RTLD_NEXT, __func__);
    const char *mebibytes = getenv("CARD_MIB");
    original(device, free_bytes, total_bytes);
    if (mebibytes != NULL && is_card(device)) {
        *free_bytes = *total_bytes = strtoull(mebibytes, NULL, 10) << 20;
    }
}
