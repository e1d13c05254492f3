/* Interleaved copies of dense weights, made on first use while EKE_COPY_MIB lasts. They belong to
 * one context, which its model outlives. Experts get none: they are most of a mixture's bytes. */
#include <stdlib.h>
#include <string.h>

#include "../core/atomics.h"
#include "../matmul/matmul.h"
#include "context.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

enum { SLOTS = 4093, HUGE_PAGE = 2 << 20, CHUNK = 64 << 20, SAMPLE = 32 };

typedef struct {
    eke_tensor weights;
    char sample[SAMPLE]; /* in case a server of RPC is given other weights in the same place */
    char *copy;          /* or NULL */
} entry;

struct eke_copies {
    entry entries[SLOTS];
    int count;
    long kib;
    /* Copies are packed into chunks, so that small ones get huge pages too. Each chunk starts with
     * a pointer to the one before. */
    void **chunk;
    char *next;
    int64_t room;
};

static char *allocate(eke_copies *c, int64_t bytes) {
    if (bytes > c->room) {
        const int64_t room = eke_max(bytes, CHUNK);
        void **chunk = malloc((size_t)room + HUGE_PAGE);
        if (!chunk) return NULL;
        *chunk = c->chunk, c->chunk = chunk, c->room = room;
        c->next = (char *)chunk + HUGE_PAGE - (uintptr_t)chunk % HUGE_PAGE;
#ifdef __linux__
        madvise(c->next, (size_t)room, MADV_HUGEPAGE);
#endif
    }
    c->next += bytes, c->room -= bytes;
    return c->next - bytes;
}

static char *make_copy(eke_copies *c, const eke_tensor *weights, const eke_team *team) {
    const long kib = (long)eke_div_up(weights->extent[1] * weights->stride[1], 1024);
    char *copy =
        atomic_add(&switches.copy_kib, -kib) >= kib ? allocate(c, (int64_t)kib * 1024) : NULL;
    if (!copy) return atomic_add(&switches.copy_kib, kib), NULL;
    c->kib += kib;
    const eke_call call = {.in = {[PRODUCT_WEIGHTS] = *weights}, .out = {{.data = copy}}};
    eke_run(OP_interleave, &call, team);
    return copy;
}

static char *find_copy(eke_copies *c, const eke_tensor *weights, const eke_team *team) {
    size_t slot = (uintptr_t)weights->data % SLOTS;
    for (; present(&c->entries[slot].weights); slot = (slot + 1) % SLOTS) {
        const entry *e = &c->entries[slot];
        if (!memcmp(&e->weights, weights, sizeof *weights) &&
            !memcmp(e->sample, weights->data, SAMPLE))
            return e->copy;
    }
    if (c->count == SLOTS * 3 / 4) return NULL;
    entry *e = &c->entries[slot];
    c->count++, e->weights = *weights;
    memcpy(e->sample, weights->data, SAMPLE);
    return e->copy = make_copy(c, weights, team);
}

void eke_attach_copies(eke_copies **copies, eke_call *call, const eke_team *team) {
    if (!*copies && atomic_read(&switches.copy_kib) > 0) *copies = calloc(1, sizeof **copies);
    for (eke_tensor *t = &call->in[PRODUCT_COPY]; t <= &call->in[PRODUCT_UP_COPY]; t++) {
        t->data = present(t) && *copies ? find_copy(*copies, t, team) : NULL;
        if (!t->data) *t = (eke_tensor){0};
    }
}

void eke_free_copies(eke_copies *c) {
    if (!c) return;
    for (void **before; c->chunk; c->chunk = before) before = *c->chunk, free(c->chunk);
    atomic_add(&switches.copy_kib, c->kib);
    free(c);
}
