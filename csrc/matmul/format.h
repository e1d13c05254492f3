/* The integer arithmetic of a product with quantised weights.
 *
 * A vector's lanes hold LANES rows of the matrix, a strip, with four neighbouring columns in each
 * lane: a step. The activations are rounded to bytes, and a step's four are repeated in every lane.
 * So nothing is ever summed across lanes, and scales are decoded for a whole strip at once.
 *
 * A weight is scale * (level - centre) - minimum. Types that differ only in how they pack these
 * share a format, and with it the code that multiplies. */
#ifndef EKE_FORMAT_H
#define EKE_FORMAT_H

#include "../simd/simd.h"

enum {
    SPAN = 256,       /* columns that are handled at a time */
    SMALL_BLOCK = 32, /* and the fewest that a type stores together */
    STEPS = SPAN / 4,
};

typedef struct {
    /* With blocks of SPAN, each group's scale is a small integer times one float for the block.
     * With small blocks it is a float. Activations get one scale for each block, as llama.cpp's do.
     */
    int block, group;
    int run; /* steps whose products can be added up in 16 bits; 1 for signed 8-bit levels */
    bool centred, minimums;
} format;

/* name, then the fields above */
#define FORMATS(X)                                    \
    X(four_bits, SPAN, 32, 8, false, true)            \
    X(five_bits, SPAN, 32, 4, false, true)            \
    X(two_bits, SPAN, 16, 4, false, true)             \
    X(six_bits, SPAN, 16, 4, true, false)             \
    X(seven_bits, SPAN, 16, 2, true, false)           \
    X(eight_bits, SPAN, 32, 1, false, false)          \
    X(small, SMALL_BLOCK, 32, 8, true, false)         \
    X(small_shifted, SMALL_BLOCK, 32, 8, false, true) \
    X(small_eight_bits, SMALL_BLOCK, 32, 1, false, false)

#define X(name, ...) \
    INLINE format format_##name(void) { return (format){__VA_ARGS__}; }
FORMATS(X)
#undef X

INLINE bool is_full(const format f) { return f.run == 1; }
INLINE int run_steps(const format f) { return DOT_BITS == 16 ? f.run : f.group / 4; }
INLINE bool has_starts(const format f) { return f.centred || (is_full(f) && FULL_CENTRE != 0); }

/* One span of a row of activations. Only as much of the union is stored as the format uses. */
typedef struct {
    int8_t levels[SPAN];
    float scales[SPAN / SMALL_BLOCK];
    union {
        uint32_t starts[STEPS / 2]; /* of each run's sum: -centre times its activations */
        int16_t sums[SPAN / 16];    /* of each group, for its minimum */
        float scaled_sums[SPAN / SMALL_BLOCK]; /* the same, with small blocks */
    };
} activations;

INLINE int64_t activation_bytes(const format f) {
    const int extra = has_starts(f) ? 4 * STEPS / run_steps(f) : 32;
    return (int64_t)offsetof(activations, starts) + extra;
}

/* One span of a strip, decoded. */
typedef struct {
    words levels[STEPS];
    union {
        struct {
            words factors[SPAN / 16];
            words minimums[SPAN / 32]; /* of two groups in each */
            vec scale, minimum_scale;
        };
        struct {
            vec scales[SPAN / SMALL_BLOCK], shifts[SPAN / SMALL_BLOCK];
        };
    };
} unpacked;

/* Adds one step's products to its run's sum. `step` counts from the start of `group`. */
INLINE partial add_step(const format f, partial sum, words levels, words four, const activations *x,
                        int group, const int step) {
    const int run = run_steps(f);
    if (step % run) return dot_add(sum, levels, four);
    if (!has_starts(f)) return is_full(f) ? dot_full(levels, four) : dot_first(levels, four);
    const uint32_t *start = x->starts + group * (f.group / 4 / run) + step / run;
    return dot_add(dot_start(words_repeat(start)), levels, four);
}

/* After the last step of a run, adds its sum to the block's total. */
INLINE words end_step(const format f, words total, partial sum, words factor, const int step) {
    const int run = run_steps(f);
    if (step % run != run - 1) return total;
    if (f.block == SPAN) return dot_scale(total, sum, factor);
    return step < run ? dot_total(sum) : words_add(total, dot_total(sum));
}

INLINE vec add_block(vec sum, words total, vec scale, const activations *x, int block) {
    return vec_fma(words_to_vec(total), vec_mul(scale, vec_all(x->scales[block])), sum);
}

INLINE vec add_shift(vec sum, vec shift, const activations *x, int block) {
    return vec_fma(shift, vec_all(x->scaled_sums[block]), sum);
}

/* `scale` is negative. */
INLINE vec add_minimums(const format f, vec sum, const words *minimums, vec scale,
                        const activations *x) {
    words total = words_all(0);
    EACH(i, SPAN / f.group / 2)
        total = halves_dot(total, minimums[i], words_repeat(x->sums + 2 * i));
    return add_block(sum, total, scale, x, 0);
}

#endif
