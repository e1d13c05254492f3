/* Rounds activations to bytes, and adds up what a format needs of them. */
#ifndef EKE_QUANTISE_H
#define EKE_QUANTISE_H

#include "format.h"

/* Returns the scale. */
INLINE float round_block(const float *x, int8_t *levels, const int count) {
    vec highest = vec_all(0), lowest = vec_all(0);
    for (int i = 0; i < count; i += LANES) {
        highest = vec_max(highest, vec_load(x + i));
        lowest = vec_min(lowest, vec_load(x + i));
    }
    const float largest = vec_largest(vec_max(highest, vec_sub(vec_all(0), lowest)));
    const vec inverse = vec_all(largest > 1e-30f ? 127 / largest : 0);
    for (int i = 0; i < count; i += 4 * LANES) {
        vec scaled[4];
        /* The widest vectors take more values at a time than a small block has. */
        EACH(j, 4) scaled[j] = vec_mul(vec_load(x + (i + j * LANES) % count), inverse);
        const words bytes = bytes_round(scaled);
        memcpy(levels + i, &bytes, (size_t)eke_min(4 * LANES, count));
    }
    return largest / 127;
}

typedef struct {
    int first, second; /* over the first two bytes of each step, and over the other two */
} pair_sums;

/* For an even number of steps, eight bytes at a time. */
INLINE pair_sums add_up(const int8_t *levels, const int steps) {
    const uint64_t low_bytes = 0x00FF00FF00FF00FF;
    uint64_t sums = 0;
    EACH(i, steps / 2) {
        uint64_t eight;
        memcpy(&eight, levels + 8 * i, sizeof eight);
        eight ^= 0x8080808080808080;
        sums += (eight & low_bytes) + (eight >> 8 & low_bytes);
    }
    sums += sums >> 32;
    return (pair_sums){(uint16_t)sums - 256 * steps, (uint16_t)(sums >> 16) - 256 * steps};
}

INLINE void quantise_span(const format f, int centre, const float *x, int columns,
                          activations *out) {
    for (int b = 0; b < columns / f.block; b++)
        out->scales[b] = round_block(x + b * f.block, out->levels + b * f.block, f.block);
    const int run = run_steps(f);
    if (is_full(f)) centre = FULL_CENTRE;
    for (int i = 0; has_starts(f) && i < columns / 4 / run; i++) {
        const pair_sums s = add_up(out->levels + 4 * run * i, run);
        const uint32_t first = (uint32_t)(-centre * s.first),
                       second = (uint32_t)(-centre * s.second);
        out->starts[i] = DOT_BITS == 16 ? (first & 0xFFFF) | second << 16 : first + second;
    }
    for (int g = 0; f.minimums && g < columns / f.group; g++) {
        const pair_sums s = add_up(out->levels + f.group * g, f.group / 4);
        if (f.block == SPAN)
            out->sums[g] = (int16_t)(s.first + s.second);
        else
            out->scaled_sums[g] = out->scales[g] * (float)(s.first + s.second);
    }
}

#endif
