/* The out-of-tree backend that GGML_BACKEND_PATH loads: one accelerator that shares the CPU's
 * memory and accepts only attention, so the scheduler hands it those nodes without a copy.
 *
 * It says on stderr what it ran and what it declined. src/eke/engine/logs.py reads those lines. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../partition.h"
#include "../types.h"
#include "host.h"

#define NAME "EKE"
#define DESCRIPTION "eke CPU attention"

enum { REGIMES = 3, FEATURES = 6 };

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
    bool said_ran[REGIMES][EKE_FA_OTHER][EKE_FA_OTHER], said_used[FEATURES];
} backend_object;

/* The leading fields of a device's properties; ggml has zeroed the rest. */
typedef struct {
    const char *name, *description;
    size_t free_bytes, total_bytes;
    int kind;
} properties_object;

static registry_object registry;
static device_object device;
static int isa, split;
static bool context_is_new;

static void say(const char *verb, const char *text) {
    fprintf(stderr, "eke-attention: %s %s\n", verb, text);
    fflush(stderr);
}

static const char *name(void *self) { return (void)self, NAME; }

/* Backend */

static void announce(backend_object *self, const eke_fa_problem *p) {
    static const char *const regimes[REGIMES] = {"decode", "batch", "prefill"};
    const int regime = (p->n_token > 1) + (p->n_token > MAX_BATCH_TOKENS);
    if (!self->said_ran[regime][p->k.type][p->v.type]) {
        self->said_ran[regime][p->k.type][p->v.type] = true;
        char path[64];
        snprintf(path, sizeof path, "%s %s %s %s", regimes[regime], eke_fa_layouts[p->k.type].name,
                 eke_fa_layouts[p->v.type].name, eke_fa_isa_name(isa));
        say("ran", path);
    }
    const char *const used[FEATURES] = {
        p->soft_cap != 0 ? "soft-cap" : NULL,
        p->max_bias > 0 ? "alibi" : NULL,
        p->sinks ? "sinks" : NULL,
        p->row_list ? "row-list" : NULL,
        p->n_seq > 1 ? "sequences" : NULL,
        eke_fa_plan(p, self->threads.available).teams > 1 ? "head-split" : NULL,
    };
    for (int i = 0; i < FEATURES; i++) {
        if (used[i] && !self->said_used[i]) say("used", used[i]);
        self->said_used[i] |= used[i] != NULL;
    }
}

static int compute(backend_object *self, void *graph) {
    const int threads = self->threads.available;
    for (int i = 0; i < host.graph_n_nodes(graph); i++) {
        const host_tensor *node = host.graph_node(graph, i);
        eke_fa_problem p;
        /* Other nodes are views, which need no work. */
        if (node->op != host.attention_op || eke_read_node(node, &p)) continue;
        p.split = split;
        const size_t bytes = eke_fa_workspace_bytes(&p, threads);
        if (bytes > self->workspace_bytes) {
            free(self->workspace);
            self->workspace = malloc(bytes);
            self->workspace_bytes = self->workspace ? bytes : 0;
            if (!self->workspace) return HOST_OUT_OF_MEMORY;
        }
        eke_fa_run(&p, &(eke_fa_options){isa, threads, self->workspace, eke_lent_threads_run,
                                         &self->threads, NULL});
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
    context_is_new = true;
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

/* A new context tries its row lists on one token and the whole cache, and gives them up for good if
 * they land on any device but the layer's. So that graph, which is never run, is left to the CPU.
 * A wrong guess here costs only speed: stock runs one node, or the kernel gets a longer mask. */
static bool is_trial_of_row_lists(const host_tensor *node, const eke_fa_problem *p) {
    const host_tensor *cache = node->input[HOST_K]->view_of;
    context_is_new &= p->n_token == 1 && (!cache || cache->extent[1] == p->n_row);
    return context_is_new && node->input[HOST_ROW_LIST];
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
    return !reason && !is_trial_of_row_lists(node, &p);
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

static const char *choose_split(void) {
    const char *wanted = getenv("EKE_FA_HEAD_SPLIT");
    if (!wanted || !*wanted || !strcmp(wanted, "1") || !strcmp(wanted, "on")) return NULL;
    split = EKE_FA_NO_HEAD_SPLIT;
    return !strcmp(wanted, "0") || !strcmp(wanted, "off")
               ? NULL
               : "EKE_FA_HEAD_SPLIT is not 1, on, 0 or off";
}

/* ggml's entry point, called again each time that an option loads backends. */
EKE_EXPORT void *ggml_backend_init(void) {
    if (registry.api_version) return &registry;
    const char *refusal = choose_isa();
    if (!refusal) refusal = choose_split();
    if (!refusal) refusal = eke_host_inspect();
    if (refusal) {
        say("refused", refusal);
        return NULL;
    }
    if (getenv("EKE_FA_CHECK")) {
        char outcome[200];
        say(eke_check_paths(isa, outcome, sizeof outcome) ? "checked" : "failed", outcome);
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
