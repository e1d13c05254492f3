/* From a call of the op to the kernel's problem. Whatever is not understood is declined. */
#include "kernel.h"

enum { Q, K, V, MASK, SINKS, ROW_LIST };

/* The last two are hints: the kernel always sums in f32 and finds the visible cells itself. */
enum { SCALE, ALIBI, SOFT_CAP, PRECISION, MOST_VISIBLE_CELLS, KNOWN_PARAMETERS };

int eke_fa_default_split = EKE_FA_BEST_SPLIT;

static eke_fa_tensor view(const eke_tensor *t, int row_axis, int head_axis) {
    int64_t type = 0;
    while (type < EKE_FA_OTHER && eke_fa_layouts[type].number != t->type) type++;
    if (type < EKE_FA_OTHER && t->stride[0] != unit_bytes(type)) type = EKE_FA_OTHER; /* has gaps */
    return (eke_fa_tensor){t->data, type, t->stride[row_axis], t->stride[head_axis],
                           t->extent[3] == 1 ? 0 : t->stride[3]};
}

/* Whether it is a contiguous [rows][columns] of a four-byte type. */
static bool is_table(const eke_tensor *t, int type, int64_t columns, int64_t rows) {
    return t->type == type && t->extent[0] == columns && t->extent[1] == rows &&
           t->stride[0] == 4 && (rows == 1 || t->stride[1] == 4 * columns);
}

static const eke_tensor *optional(const eke_call *call, int input) {
    return present(&call->in[input]) ? &call->in[input] : NULL;
}

const char *eke_fa_read_call(const eke_call *call, eke_fa_problem *p) {
    if (has_parameters_from(call, KNOWN_PARAMETERS)) return "an unknown parameter";
    const eke_tensor *q = &call->in[Q], *k = &call->in[K], *v = &call->in[V];
    const eke_tensor *mask = optional(call, MASK), *sinks = optional(call, SINKS);
    const eke_tensor *rows = optional(call, ROW_LIST);
    *p = (eke_fa_problem){
        .n_seq = q->extent[3],
        .n_head = q->extent[2],
        .n_head_kv = k->extent[2],
        .n_token = q->extent[1],
        .n_cell = rows ? rows->extent[0] : k->extent[1],
        .dk = k->extent[0],
        .dv = v->extent[0],
        .q = view(q, 1, 2),
        .k = view(k, 1, 2),
        .v = view(v, 1, 2),
        .mask = mask ? view(mask, 1, 2) : (eke_fa_tensor){.type = EKE_FA_F16},
        .out = view(&call->out[0], 2, 1),
        .scale = call->parameter[SCALE].real,
        .soft_cap = call->parameter[SOFT_CAP].real,
        .max_bias = call->parameter[ALIBI].real,
        .sinks = sinks ? (const float *)sinks->data : NULL,
        .row_list = rows ? (const int32_t *)rows->data : NULL,
        .n_row = k->extent[1],
        .integers = true,
        .split = eke_fa_default_split,
    };
    const int64_t caches = rows ? 1 : p->n_seq;
    if (q->extent[0] != p->dk || v->extent[1] != p->n_row || v->extent[2] != p->n_head_kv ||
        k->extent[3] != caches || v->extent[3] != caches)
        return "K and V shapes that do not match Q";
    if (mask && (mask->extent[0] != p->n_cell || mask->extent[1] < p->n_token ||
                 mask->extent[2] != 1 || (mask->extent[3] != 1 && mask->extent[3] != p->n_seq)))
        return "a mask that is not one row for each token";
    if (sinks && !is_table(sinks, EKE_F32, p->n_head, 1))
        return "sinks that are not one for each head";
    if (rows && !is_table(rows, EKE_I32, p->n_cell, p->n_seq))
        return "row lists that are not one for each sequence";
    return eke_fa_decline_reason(p);
}
