/* The library's C interface: any op of the table in ops.h, on tensors in the caller's memory. */
#ifndef EKE_KERNELS_H
#define EKE_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EKE_EXPORT __declspec(dllexport)
#else
#define EKE_EXPORT __attribute__((visibility("default")))
#endif

/* Raised whenever a declaration here or in attention/eke_attention.h changes.
 * src/eke/attention/library.py checks it. */
#define EKE_INTERFACE 3

enum { EKE_INPUTS = 7, EKE_OUTPUTS = 2, EKE_PARAMETERS = 16, EKE_MAX_THREADS = 512 };
enum { EKE_F32 = 0, EKE_F16 = 1, EKE_I32 = 26 };

/* The first axis is the fastest. An absent tensor is all zeros. */
typedef struct {
    char *data;
    int64_t type; /* as GGUF files number it */
    int64_t extent[4];
    int64_t stride[4]; /* in bytes; the first is from one block of values to the next */
} eke_tensor;

typedef union {
    int32_t bits;
    float real;
} eke_parameter;

/* Each op's file says what these hold for it. */
typedef struct {
    eke_tensor in[EKE_INPUTS], out[EKE_OUTPUTS];
    eke_parameter parameter[EKE_PARAMETERS];
} eke_call;

/* A runner calls work(arg, i) at most once for each i in [0, threads), at least for i = 0, and
 * returns when those calls have. */
typedef void (*eke_work)(void *arg, int thread);
typedef void (*eke_runner)(void *context, int threads, eke_work work, void *arg);

/* Who runs a call, and with what. */
typedef struct {
    int isa;           /* an index that eke_fa_isa_name accepts */
    int threads;       /* 1 to EKE_MAX_THREADS */
    void *scratch;     /* eke_scratch_bytes long, at any alignment */
    eke_runner runner; /* NULL starts threads for this call */
    void *runner_context;
} eke_team;

EKE_EXPORT int eke_fa_interface(void);

/* The instruction sets that this CPU can run, best first, then NULL. "scalar" is always there. */
EKE_EXPORT const char *eke_fa_isa_name(int isa);

/* The ops, then NULL. */
EKE_EXPORT const char *eke_op_name(int op);

/* NULL when the op handles the call, else what about it the op declines. Reads no tensor data. */
EKE_EXPORT const char *eke_decline_reason(int op, int isa, const eke_call *call);

/* The next two take only calls that were not declined. */
EKE_EXPORT size_t eke_scratch_bytes(int op, const eke_call *call, const eke_team *team);
EKE_EXPORT void eke_run(int op, const eke_call *call, const eke_team *team);

#endif
