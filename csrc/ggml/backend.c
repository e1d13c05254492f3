/* The out-of-tree backend that GGML_BACKEND_PATH loads: one accelerator that shares the CPU's memory
 * and accepts only attention, so the scheduler hands it those nodes without a copy.
 *
 * It says on stderr what it ran and what it declined. src/eke/engine/logs.py reads those lines. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../partition.h"
#include "host.h"

#define NAME "EKE"
#define DESCRIPTION "eke CPU attention"

typedef struct {
    int api_version;
    host_slot table[4];
    void *context;
} registry_object;

typedef struct {
    host_slot table[HOST_DEVICE_SLOTS];
    registry_object *registry;
    void *context;
} device_object;

typedef struct {
    /* What ggml sees: an identifier, a table whose length varies, the device and a context. */
    void *words[1 + HOST_MAX_BACKEND_SLOTS + 2];
    eke_lent_threads threads;
    void *workspace;
    size_t workspace_bytes;
    bool announced[2][EKE_FA_OTHER][EKE_FA_OTHER]; /* [decode][K type][V type] */
} backend_object;

/* The leading fields of a device's properties; ggml has zeroed the rest. */
typedef struct {
    const char *name, *description;
    size_t free_bytes, total_bytes;
    int kind;
} properties_object;

static registry_object registry;
static device_object device;
static int isa;

static void say(const char *verb, const char *text) {
    fprintf(stderr, "eke-attention: %s %s\n", verb, text);
    fflush(stderr);
}

static const char *name(void *self) { return (void)self, NAME; }

/* Backend */

static void announce(backend_object *self, const eke_fa_problem *p) {
    const bool decode = eke_fa_is_decode(p);
    bool *announced = &self->announced[decode][p->k.type][p->v.type];
    if (*announced) return;
    *announced = true;
    char path[64];
    snprintf(path, sizeof path, "%s %s %s %s", decode ? "decode" : "prefill",
             p->k.type == EKE_FA_F16 ? "f16" : "q8_0", p->v.type == EKE_FA_F16 ? "f16" : "q8_0",
             eke_fa_isa_name(isa));
    say("ran", path);
}

static int compute(backend_object *self, void *graph) {
    const int threads = self->threads.available;
    for (int i = 0; i < host.graph_n_nodes(graph); i++) {
        const host_tensor *node = host.graph_node(graph, i);
        eke_fa_problem p;
        /* Other nodes are views, which need no work. */
        if (node->op != host.attention_op || eke_read_node(node, &p)) continue;
        const size_t bytes = eke_fa_workspace_bytes(&p, threads);
        if (bytes > self->workspace_bytes) {
            free(self->workspace);
            self->workspace = malloc(bytes);
            self->workspace_bytes = self->workspace ? bytes : 0;
            if (!self->workspace) return HOST_OUT_OF_MEMORY;
        }
        eke_fa_run(&p, &(eke_fa_options){isa, threads, self->workspace, eke_lent_threads_run,
                                         &self->threads});
        announce(self, &p);
    }
    return HOST_OK;
}

static void set_threads(backend_object *self, int threads) {
    self->threads.available = (int)eke_min(eke_max(threads, 1), EKE_FA_MAX_THREADS);
}

static void close_backend(backend_object *self) {
    eke_lent_threads_close(&self->threads);
    free(self->workspace);
    free(self);
}

static backend_object *open_backend(device_object *owner, const char *options) {
    static char identifier[16] = "eke-attention-1";
    (void)options;
    backend_object *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    if (!eke_lent_threads_open(&self->threads)) {
        close_backend(self);
        return NULL;
    }
    void **table = self->words + 1;
    self->words[0] = identifier;
    table[0] = (void *)name;
    table[1] = (void *)close_backend;
    table[host.compute_slot] = (void *)compute;
    table[host.backend_slots] = owner;
    return self;
}

/* Device */

static const char *description(void *self) { return (void)self, DESCRIPTION; }
static int kind(void *self) { return (void)self, HOST_ACCELERATOR; }

static void memory(void *self, size_t *free_bytes, size_t *total_bytes) {
    (void)self;
    *free_bytes = *total_bytes = 0;
}

static void properties(void *self, properties_object *out) {
    (void)self;
    out->name = NAME;
    out->description = DESCRIPTION;
    out->kind = HOST_ACCELERATOR;
}

/* The scheduler moves a node here only from a backend with the same buffer type, and with a GPU
 * the CPU backend takes the host buffer type of the model's first one. */
static void *buffer_type(void *self) {
    (void)self;
    const char *first_gpu = getenv("EKE_FA_HOST_DEVICE");
    void *gpu = first_gpu ? host.backend_dev_by_name(first_gpu) : NULL;
    void *pinned = gpu ? host.backend_dev_host_buffer_type(gpu) : NULL;
    return pinned ? pinned : host.backend_cpu_buffer_type();
}

static bool accepts_buffer(void *self, void *type) {
    return (void)self, host.backend_buft_is_host(type);
}

static bool accepts_node(void *self, const host_tensor *node) {
    enum { MOST_REASONS = 16 };
    static const char *said[MOST_REASONS];
    (void)self;
    if (node->op != host.attention_op) return false;
    eke_fa_problem p;
    const char *reason = eke_read_node(node, &p);
    for (int i = 0; reason && i < MOST_REASONS && said[i] != reason; i++) {
        if (said[i]) continue;
        say("declined", said[i] = reason);
        break;
    }
    return !reason;
}

/* Registry */

static size_t device_count(void *self) { return (void)self, 1; }
static device_object *device_at(void *self, size_t i) { return (void)self, (void)i, &device; }

static void *function_named(void *self, const char *wanted) {
    (void)self;
    return strcmp(wanted, "ggml_backend_set_n_threads") ? NULL : (void *)set_threads;
}

static const char *choose_isa(void) {
    const char *wanted = getenv("EKE_FA_ISA");
    if (!wanted || !*wanted) return NULL;
    for (isa = 0; eke_fa_isa_name(isa); isa++)
        if (!strcmp(eke_fa_isa_name(isa), wanted)) return NULL;
    return "EKE_FA_ISA names an instruction set that this CPU or library lacks";
}

/* ggml's entry point, called again each time that an option loads backends. */
EKE_EXPORT void *ggml_backend_init(void) {
    if (registry.api_version) return &registry;
    const char *refusal = choose_isa();
    if (!refusal) refusal = eke_host_inspect();
    if (refusal) {
        say("refused", refusal);
        return NULL;
    }
    device = (device_object){
        .table = {(host_slot)name, (host_slot)description, (host_slot)memory, (host_slot)kind,
                  (host_slot)properties, (host_slot)open_backend, (host_slot)buffer_type,
                  [9] = (host_slot)accepts_node, (host_slot)accepts_buffer},
        .registry = &registry,
    };
    registry = (registry_object){
        .api_version = host.api_version,
        .table = {(host_slot)name, (host_slot)device_count, (host_slot)device_at,
                  (host_slot)function_named},
    };
    say("loaded", eke_fa_isa_name(isa));
    return &registry;
}
