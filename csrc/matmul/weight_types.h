/* What the code for each weight type offers to the ops. */
#ifndef EKE_WEIGHT_TYPES_H
#define EKE_WEIGHT_TYPES_H

#include "reader.h"

typedef struct {
    void (*quantise)(int centre, const float *x, int columns, activations *out);
    void (*multiply)(const unpacked w[2], int columns, const char *base, const int32_t *offsets,
                     float *sums, int rows, uintptr_t next, int bytes);
} format_code;

typedef struct {
    int number, block_bytes, centre;
    int entries; /* of its codebook, if it has one */
    format (*format)(void);
    const format_code *shared;
    /* The next two are for strips in place, and then for interleaved ones. They move the cursor on.
     * The first is also by the count of rows less one, and NULL for some. Span s of row t is at
     * x + s * x_stride + offsets[t], and its results go to out[t][PANEL]. */
    void (*multiply[2][FEW])(cursor *from, int64_t columns, const char *x, const int32_t *offsets,
                             int64_t x_stride, float *out);
    void (*unpack[2])(cursor *from, int columns, unpacked *to);
    void (*interleave)(cursor *from, int64_t columns, char *copy);
} weight_type;

/* By its number in GGUF files, or NULL. */
const weight_type *FOR_PATH(eke_weight_type)(int64_t number);

#endif
