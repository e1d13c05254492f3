/* eke's CPU flash attention: out = softmax(scale * Q K^T + mask) V, without a score matrix. */
#ifndef EKE_ATTENTION_H
#define EKE_ATTENTION_H

#include "../core/eke_kernels.h"

/* Laid out as in llama.cpp's cache; see core/cache_types.c. */
enum eke_fa_type {
    EKE_FA_F32,
    EKE_FA_F16,
    EKE_FA_Q8_0,
    EKE_FA_BF16,
    EKE_FA_Q4_0,
    EKE_FA_Q4_1,
    EKE_FA_Q5_0,
    EKE_FA_Q5_1,
    EKE_FA_IQ4_NL,
    EKE_FA_OTHER,
};

/* How threads share out the work; see partition.c. The last three are there to be compared. */
enum eke_fa_split {
    EKE_FA_BEST_SPLIT,
    EKE_FA_NO_HEAD_SPLIT, /* the better of the last two */
    EKE_FA_BY_HEAD,
    EKE_FA_BY_QUERY,
    EKE_FA_BY_CELL,
};

/* Rows are contiguous. Strides are in bytes, and a stride of 0 repeats the same data. */
typedef struct {
    void *data;
    int64_t type;
    int64_t row_stride, head_stride, seq_stride;
} eke_fa_tensor;

/* The mask may be padded with any number of further rows, holding anything. It is loaded one row at
 * a time, which divides every padding, and neither those rows nor a cell past n_cell is read. */
typedef struct {
    int64_t n_seq, n_head, n_head_kv, n_token, n_cell, dk, dv;
    eke_fa_tensor q;    /* [n_seq][n_head][n_token][dk], f32 */
    eke_fa_tensor k;    /* [n_seq][n_head_kv][n_cell][dk] */
    eke_fa_tensor v;    /* [n_seq][n_head_kv][n_cell][dv] */
    eke_fa_tensor mask; /* [n_seq][n_token][n_cell], f16, -inf hides a cell; data may be NULL */
    eke_fa_tensor out;  /* [n_seq][n_head][n_token][dv], f32; zeros where every cell is hidden */
    float scale;
    float soft_cap;     /* unless 0, a scaled product x becomes soft_cap * tanh(x / soft_cap) */
    float max_bias;     /* above 0, each head multiplies the mask by its ALiBi slope */
    const float *sinks; /* [n_head] or NULL: one more score for each head, with no V row */
    /* [n_seq][n_cell] or NULL: the row of K and V for each cell, of n_row. Any other hides it. */
    const int32_t *row_list;
    int64_t n_row;
    int32_t integers; /* whether a quantised cache may meet Q and the weights as 16-bit integers */
    int32_t split;    /* an eke_fa_split */
} eke_fa_problem;

/* A thread's unit of work. The ranges are half-open, and the heads are KV heads. */
typedef struct {
    int64_t seq;
    int64_t head, head_end;
    int64_t token, token_end;
    int64_t cell, cell_end;
    int64_t clear, clear_end; /* cells for which the mask is known to be 0 for all these tokens */
} eke_fa_job;

typedef struct {
    eke_team team; /* its scratch is eke_fa_workspace_bytes long */
    /* NULL, or called after each job, on its thread, with the number of cells that it read. */
    void (*observer)(int thread, const eke_fa_job *job, int64_t cells_read);
} eke_fa_options;

/* NULL when the kernel handles the problem, else why not. Reads no tensor data. */
EKE_EXPORT const char *eke_fa_decline_reason(const eke_fa_problem *p);

/* The next two take only problems that were not declined. */
EKE_EXPORT size_t eke_fa_workspace_bytes(const eke_fa_problem *p, int threads);
EKE_EXPORT void eke_fa_run(const eke_fa_problem *p, const eke_fa_options *options);

#endif
