/* How each cache type stores a block of 32 values. */
#ifndef EKE_CACHE_TYPES_H
#define EKE_CACHE_TYPES_H

#include <stdbool.h>

#include "../attention/eke_attention.h"

enum { BLOCK = 32 };

/* A quantised value is scale * level + shift, where the level is a signed byte. Its block holds:
 *   - the scale, as f16;
 *   - with a `centre`, an f16 that makes the shift once centre * scale is added to it;
 *   - with `fifth_bit`, 32 bits, each of which adds 16 to its value's level;
 *   - with `levels`, 16 bytes of indices into them: values 0 to 15 in the low halves and 16 to 31
 * in the high ones. Otherwise the 32 levels themselves. */
typedef struct {
    const char *name;
    int number; /* in GGUF files */
    int bytes;
    bool quantised, fifth_bit;
    int centre;
    const int8_t *levels;
} eke_fa_layout;

extern const eke_fa_layout eke_fa_layouts[EKE_FA_OTHER];
extern const int8_t eke_non_linear_levels[16]; /* of IQ4_NL and IQ4_XS */

static inline int64_t row_bytes(int64_t type, int64_t size) {
    return size * eke_fa_layouts[type].bytes / BLOCK;
}

/* Of a block, or of one value if the type is not quantised. */
static inline int64_t unit_bytes(int64_t type) {
    return row_bytes(type, eke_fa_layouts[type].quantised ? BLOCK : 1);
}

#endif
