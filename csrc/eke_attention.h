/* eke's CPU flash attention: out = softmax(scale * Q K^T + mask) V, without a score matrix. */
#ifndef EKE_ATTENTION_H
#define EKE_ATTENTION_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EKE_EXPORT __declspec(dllexport)
#else
#define EKE_EXPORT __attribute__((visibility("default")))
#endif

/* Raised whenever a declaration here changes; src/eke/attention/library.py checks it. */
#define EKE_FA_INTERFACE 1

enum eke_fa_type {
    EKE_FA_F32,
    EKE_FA_F16,
    EKE_FA_Q8_0, /* blocks of 34 bytes: an f16 scale, then 32 signed bytes */
    EKE_FA_OTHER,
};

/* Rows are contiguous. Strides are in bytes, and a stride of 0 repeats the same data. */
typedef struct {
    void *data;
    int64_t type;
    int64_t row_stride, head_stride, seq_stride;
} eke_fa_tensor;

typedef struct {
    int64_t n_seq, n_head, n_head_kv, n_token, n_cell, dk, dv;
    eke_fa_tensor q;    /* [n_seq][n_head][n_token][dk], f32 */
    eke_fa_tensor k;    /* [n_seq][n_head_kv][n_cell][dk] */
    eke_fa_tensor v;    /* [n_seq][n_head_kv][n_cell][dv] */
    eke_fa_tensor mask; /* [n_seq][n_token][n_cell], f16, -inf hides a cell; data may be NULL */
    eke_fa_tensor out;  /* [n_seq][n_head][n_token][dv], f32; zeros where every cell is hidden */
    float scale;
} eke_fa_problem;

/* A runner calls work(arg, i) at most once for each i in [0, threads), at least for i = 0, and
 * returns when those calls have. */
typedef void (*eke_fa_work)(void *arg, int thread);
typedef void (*eke_fa_runner)(void *context, int threads, eke_fa_work work, void *arg);

typedef struct {
    int isa;              /* an index that eke_fa_isa_name accepts */
    int threads;          /* 1 to EKE_FA_MAX_THREADS */
    void *workspace;      /* eke_fa_workspace_bytes long, at any alignment */
    eke_fa_runner runner; /* NULL starts threads for this call */
    void *runner_context;
} eke_fa_options;

#define EKE_FA_MAX_THREADS 512

EKE_EXPORT int eke_fa_interface(void);

/* The instruction sets that this CPU can run, best first, then NULL. "scalar" is always there. */
EKE_EXPORT const char *eke_fa_isa_name(int isa);

/* NULL when the kernel handles the problem, else why not. Reads no tensor data. */
EKE_EXPORT const char *eke_fa_decline_reason(const eke_fa_problem *p);

/* The next two take only problems that were not declined. */
EKE_EXPORT size_t eke_fa_workspace_bytes(const eke_fa_problem *p, int threads);
EKE_EXPORT void eke_fa_run(const eke_fa_problem *p, const eke_fa_options *options);

#endif
