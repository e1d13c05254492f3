/* Run-time choice of instruction set. Compiled for the baseline CPU, so it loads anywhere.
 *
 * CMakeLists.txt has the table of paths, and writes those that it builds into paths.inc, best
 * first, as PATH(its name, what it needs, whose attention it runs, whose other ops it runs). */
#include "../attention/kernel.h"
#include "cpu.h"

#define DECLARE(owner, name, node, inputs, limit) extern const eke_kernel eke_##name##_##owner;
#define PATH(name, needs, attention, others) \
    eke_attend eke_attend_##attention;       \
    EKE_OPS(DECLARE, others)
#include "paths.inc"
#undef PATH

typedef struct {
    const char *name;
    int needs;
    eke_attend *attend;
    const eke_kernel *kernels[OP_COUNT];
} path;

#define REFER(owner, name, node, inputs, limit) &eke_##name##_##owner,
#define PATH(name, needs, attention, others) \
    {name, needs, eke_attend_##attention, {EKE_OPS(REFER, others)}},
static const path best_first[] = {
#include "paths.inc"
};

/* The index-th best path of this CPU, or NULL. */
static const path *find(int index) {
    const int features = eke_cpu_features();
    for (const path *p = best_first; p < best_first + sizeof best_first / sizeof *p; p++)
        if ((features & p->needs) == p->needs && index-- == 0) return p;
    return NULL;
}

const char *eke_fa_isa_name(int isa) { return find(isa) ? find(isa)->name : NULL; }
eke_attend *eke_find_attend(int isa) { return find(isa)->attend; }
const eke_kernel *eke_find_kernel(int op, int isa) { return find(isa)->kernels[op]; }
