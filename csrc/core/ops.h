/* The table of ops, and what their files share. An op is one file, which ends with DEFINE_OP and is
 * compiled for each instruction set, and one row here. */
#ifndef EKE_OPS_H
#define EKE_OPS_H

#include <stdbool.h>

#include "eke_kernels.h"
#include "inline.h"

/* Each row has the op's name, the kind of llama.cpp's node that it starts at, how many inputs of
 * that it knows, and the limit of its self-check: how far its output may be from the engine's own,
 * over that output's length. A node goes to the first op of its kind that does not decline it. */
#define EKE_OPS(X, with)                           \
    X(with, attention, "FLASH_ATTN_EXT", 6, 2e-2)  \
    X(with, matmul, "MUL_MAT", 2, 1e-2)            \
    X(with, experts, "MUL_MAT_ID", 3, 1e-2)        \
    X(with, router, "MUL_MAT", 2, 1e-4)            \
    X(with, expert_sum, "MUL", 2, 1e-4)            \
    X(with, delta_net, "GATED_DELTA_NET", 6, 1e-4) \
    X(with, convolution, "SSM_CONV", 2, 1e-4)      \
    X(with, concat, "CONCAT", 2, 0)                \
    X(with, rms_norm, "RMS_NORM", 1, 1e-4)         \
    X(with, interleave, "", 0, 0)

#define X(with, name, node, inputs, limit) OP_##name,
enum { EKE_OPS(X, ) OP_COUNT };
#undef X

typedef struct {
    const char *name, *node;
    int inputs;
    double limit;
} eke_op;

extern const eke_op eke_ops[OP_COUNT];

/* One op on one instruction set. See eke_kernels.h. */
typedef struct {
    const char *(*decline)(const eke_call *);
    size_t (*scratch_bytes)(const eke_call *, int threads); /* NULL if it needs none */
    void (*run)(const eke_call *, const eke_team *);
} eke_kernel;

#define EKE_JOIN_EXPANDED(a, b) a##_##b
#define EKE_JOIN(a, b) EKE_JOIN_EXPANDED(a, b)
#define FOR_PATH(name) EKE_JOIN(name, EKE_PATH)
#define DEFINE_OP(name, ...) const eke_kernel FOR_PATH(eke_##name) = {__VA_ARGS__}

const eke_kernel *eke_find_kernel(int op, int isa);

/* Runs `work` as a runner does, on `threads` of the team's. */
void eke_fork(const eke_team *team, int threads, eke_work work, void *arg);

/* Calls step(arg, thread, i) for each i in [0, count), on as many threads as the number of `values`
 * that they handle between them repays. */
typedef void (*eke_step)(void *arg, int thread, int64_t index);
void eke_for(const eke_team *team, int64_t count, int64_t values, eke_step step, void *arg);

static inline bool present(const eke_tensor *t) { return t->extent[0] != 0; }

static inline int64_t row_count(const eke_tensor *t) {
    return t->extent[1] * t->extent[2] * t->extent[3];
}

static inline int64_t value_count(const eke_tensor *t) { return t->extent[0] * row_count(t); }

static inline char *tensor_at(const eke_tensor *t, int64_t row, int64_t third, int64_t fourth) {
    return t->data + row * t->stride[1] + third * t->stride[2] + fourth * t->stride[3];
}

/* Counting through all three outer axes. */
static inline float *float_row(const eke_tensor *t, int64_t row) {
    if (row < t->extent[1]) return (float *)tensor_at(t, row, 0, 0);
    const int64_t outer = row / t->extent[1];
    return (float *)tensor_at(t, row % t->extent[1], outer % t->extent[2], outer / t->extent[2]);
}

static inline bool has_float_rows(const eke_tensor *t) {
    return present(t) && t->type == EKE_F32 && t->stride[0] == sizeof(float);
}

static inline bool is_contiguous_floats(const eke_tensor *t) {
    int64_t stride = sizeof(float);
    for (int axis = 0; axis < 4; stride *= t->extent[axis++])
        if (t->extent[axis] != 1 && t->stride[axis] != stride) return false;
    return present(t) && t->type == EKE_F32;
}

/* From the first float of a tensor to the end of its last. */
static inline int64_t spanned_bytes(const eke_tensor *t) {
    int64_t bytes = sizeof(float);
    for (int axis = 0; axis < 4; axis++) bytes += (t->extent[axis] - 1) * t->stride[axis];
    return bytes;
}

static inline bool overlap(const eke_tensor *a, const eke_tensor *b) {
    const uintptr_t x = (uintptr_t)a->data, y = (uintptr_t)b->data;
    return x < y + (uintptr_t)spanned_bytes(b) && y < x + (uintptr_t)spanned_bytes(a);
}

/* Whether an op that goes value by value can write `out` while it reads `in`. */
static inline bool can_overwrite(const eke_tensor *out, const eke_tensor *in) {
    const bool same = out->data == in->data && value_count(out) == value_count(in) &&
                      is_contiguous_floats(out) && is_contiguous_floats(in);
    return same || !overlap(out, in);
}

/* Whether the call has a parameter other than 0, from this one on. */
static inline bool has_parameters_from(const eke_call *call, int first) {
    for (int i = first; i < EKE_PARAMETERS; i++)
        if (call->parameter[i].bits) return true;
    return false;
}

#endif
