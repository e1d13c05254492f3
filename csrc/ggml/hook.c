/* Puts the kernels inside the engine's own CPU backend, by replacing slots in its tables.
 *
 * A device of our own that claimed products would stop llama.cpp from sending large batches to a
 * GPU. This way the scheduler decides as it always does, and the kernels see only what it gives to
 * the CPU. */
#include <stdlib.h>
#include <string.h>

#include "context.h"

enum { CLOSE_SLOT = 1 };

typedef struct {
    /* A copy of what ggml sees: an identifier, a table whose length varies, the device and the
     * backend's own state. */
    void *words[1 + HOST_MAX_BACKEND_SLOTS + 2];
    void **stock;
    eke_context *context;
} backend;

typedef bool (*supports_function)(void *device, const host_tensor *node);

static void **(*open_stock)(void *device, const char *options);
static supports_function cpu_supports, blas_supports;

static int compute(backend *self, host_graph *graph) {
    int (*stock)(void *, host_graph *) = self->stock[1 + host.compute_slot];
    return eke_compute(self->context, graph, stock, self->stock);
}

static void close_backend(backend *self) {
    host.backend_free(self->stock);
    eke_close_context(self->context);
    free(self);
}

static backend *open_backend(void *device, const char *options) {
    backend *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    self->stock = open_stock(device, options);
    self->context = eke_open_context();
    if (!self->stock || !self->context) return close_backend(self), NULL;
    memcpy(self->words, self->stock, (size_t)(1 + host.backend_slots + 2) * sizeof(void *));
    self->words[1 + CLOSE_SLOT] = (void *)close_backend;
    self->words[1 + host.compute_slot] = (void *)compute;
    return self;
}

/* Whether an op would take this product, if its weights were in their file's layout. */
static bool is_our_product(const host_tensor *node) {
    if (!(eke_ops_for(node) & (1 << OP_matmul | 1 << OP_experts))) return false;
    host_tensor plain = *node, weights = *node->input[0], *only = &plain;
    weights.buffer = NULL, plain.input[0] = &weights, plain.flags = host.computed;
    eke_match match;
    eke_match_nodes(NULL, &only, 1, &match);
    return match.op == OP_matmul || match.op == OP_experts;
}

/* The loader asks this of each buffer type in turn. Weights that no op takes are still repacked. */
static bool supports_on_cpu(void *device, const host_tensor *node) {
    void *buffer = node->input[0] ? node->input[0]->buffer : NULL;
    const bool repacks = buffer && !strcmp(host.backend_buffer_name(buffer), "CPU_REPACK");
    return !(repacks && is_our_product(node)) && cpu_supports(device, node);
}

/* BLAS would turn each matrix into floats for a large batch. */
static bool supports_on_blas(void *device, const host_tensor *node) {
    return !is_our_product(node) && blas_supports(device, node);
}

static void *swap_slot(void *device, int slot, void *ours) {
    void *theirs = ((void **)device)[slot];
    ((void **)device)[slot] = ours;
    return theirs;
}

void eke_hook_devices(void) {
    open_stock = swap_slot(host.cpu_device, HOST_OPEN_SLOT, open_backend);
    cpu_supports = swap_slot(host.cpu_device, HOST_SUPPORTS_SLOT, supports_on_cpu);
#ifndef __APPLE__ /* whose BLAS has matrix hardware */
    for (size_t i = 0; i < host.backend_dev_count() && !blas_supports; i++)
        if (!strcmp(host.backend_dev_name(host.backend_dev_get(i)), "BLAS"))
            blas_supports =
                swap_slot(host.backend_dev_get(i), HOST_SUPPORTS_SLOT, supports_on_blas);
#endif
}
