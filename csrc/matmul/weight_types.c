/* The table of weight types. A type is one function in types/, and one row here. */
#include "weight_types.h"

#include "../core/cache_types.h"
#include "quantise.h"
#include "tile.h"
#include "types/codebooks.h"
#include "types/q2_k.h"
#include "types/q3_k.h"
#include "types/q4_k.h"
#include "types/q6_k.h"
#include "types/small_blocks.h"

#include "types/iq4_xs.h"

/* name, number in GGUF files, bytes in a block, format, centre, entries of its codebook */
#define WEIGHT_TYPES(X)                       \
    X(q4_k, 12, 144, four_bits, 0, 0)         \
    X(q6_k, 14, 210, six_bits, 32, 0)         \
    X(q5_k, 13, 176, five_bits, 0, 0)         \
    X(q3_k, 11, 110, six_bits, 4, 0)          \
    X(q2_k, 10, 84, two_bits, 0, 0)           \
    X(q8_0, 8, 34, small_eight_bits, 0, 0)    \
    X(q4_0, 2, 18, small, 8, 0)               \
    X(q4_1, 3, 20, small_shifted, 0, 0)       \
    X(q5_0, 6, 22, small, 16, 0)              \
    X(mxfp4, 39, 17, small, 12, 0)            \
    X(iq4_nl, 20, 18, small_eight_bits, 0, 0) \
    X(iq4_xs, 23, 136, eight_bits, 0, 0)      \
    X(iq3_s, 21, 110, six_bits, 15, 512)      \
    X(iq3_xxs, 18, 98, seven_bits, 62, 256)   \
    X(iq2_s, 22, 82, seven_bits, 43, 1024)    \
    X(iq2_xs, 17, 74, seven_bits, 43, 512)    \
    X(iq2_xxs, 16, 66, seven_bits, 43, 256)

/* The rest makes each row's functions. They are macros because a type's function must be inlined.
 */

#define X(name, ...)                                                                           \
    static void quantise_##name(int centre, const float *x, int columns, activations *out) {   \
        quantise_span(format_##name(), centre, x, columns, out);                               \
    }                                                                                          \
    static void multiply_##name(const unpacked w[2], int columns, const char *base,            \
                                const int32_t *offsets, float *sums, int rows, uintptr_t next, \
                                int bytes) {                                                   \
        multiply_span(format_##name(), w, columns, base, offsets, sums, rows, next, bytes);    \
    }                                                                                          \
    static const format_code code_##name = {quantise_##name, multiply_##name};
FORMATS(X)
#undef X

#define READ_SPAN(name, r, columns)                                                             \
    for (r.block = 0; r.block < (r.f.block == SPAN ? 1 : (columns) / SMALL_BLOCK); r.block++) { \
        begin_block(&r);                                                                        \
        end_block(&r, read_##name(&r));                                                         \
    }

#define MULTIPLY_STRIP(name, bytes, kind, interleaved, rows)                                    \
    static inline void multiply_##name##_##interleaved##_##rows(                                \
        cursor *from, int64_t columns, const char *x, const int32_t *offsets, int64_t x_stride, \
        float *out) {                                                                           \
        const activations *own[rows];                                                           \
        partial partials[rows];                                                                 \
        words totals[rows];                                                                     \
        vec sums[rows];                                                                         \
        EACH(t, rows) partials[t] = dot_start(words_all(0)), sums[t] = vec_all(0);              \
        reader r = {format_##kind(), bytes, MULTIPLY, interleaved, rows, .from = *from};        \
        r.x = own, r.partial = partials, r.total = totals, r.sum = sums;                        \
        for (; columns > 0; columns -= SPAN, x += x_stride) {                                   \
            EACH(t, rows) r.x[t] = (const activations *)(x + offsets[t]);                       \
            READ_SPAN(name, r, eke_min(columns, SPAN))                                          \
        }                                                                                       \
        EACH(t, rows) vec_store(out + t * PANEL, r.sum[t]);                                     \
        *from = r.from;                                                                         \
    }

#define UNPACK_SPAN(name, bytes, kind, interleaved)                                             \
    static inline void unpack_##name##_##interleaved(cursor *from, int columns, unpacked *to) { \
        reader r = {format_##kind(), bytes, UNPACK, interleaved, .from = *from, .to = to};      \
        READ_SPAN(name, r, columns)                                                             \
        *from = r.from;                                                                         \
    }

#define X(name, number, bytes, kind, centre, entries)                                        \
    MULTIPLY_STRIP(name, bytes, kind, 0, 1)                                                  \
    MULTIPLY_STRIP(name, bytes, kind, 0, 2)                                                  \
    MULTIPLY_STRIP(name, bytes, kind, 1, 1)                                                  \
    MULTIPLY_STRIP(name, bytes, kind, 1, 2)                                                  \
    MULTIPLY_STRIP(name, bytes, kind, 1, 4)                                                  \
    UNPACK_SPAN(name, bytes, kind, 0)                                                        \
    UNPACK_SPAN(name, bytes, kind, 1)                                                        \
    static inline void interleave_##name(cursor *from, int64_t columns, char *copy) {        \
        reader r = {format_##kind(), bytes, INTERLEAVE, false, .from = *from, .copy = copy}; \
        for (; columns > 0; columns -= SPAN) READ_SPAN(name, r, eke_min(columns, SPAN))      \
    }
WEIGHT_TYPES(X)
#undef X

/* Multiplying while decoding gains a fifth or more, but each count of rows is more code to compile,
 * so only the usual counts have it. Where looking up a codebook takes the time, neither that nor an
 * interleaved copy gains anything. */
#define UNLESS(entries, function) (entries ? NULL : function)
#define X(name, number, bytes, kind, centre, entries)                                        \
    {number,                                                                                 \
     bytes,                                                                                  \
     centre,                                                                                 \
     entries,                                                                                \
     format_##kind,                                                                          \
     &code_##kind,                                                                           \
     {{multiply_##name##_0_1, UNLESS(entries, multiply_##name##_0_2)},                       \
      {UNLESS(entries, multiply_##name##_1_1), UNLESS(entries, multiply_##name##_1_2), NULL, \
       UNLESS(entries, multiply_##name##_1_4)}},                                             \
     {unpack_##name##_0, UNLESS(entries, unpack_##name##_1)},                                \
     UNLESS(entries, interleave_##name)},
static const weight_type types[] = {WEIGHT_TYPES(X)};

const weight_type *FOR_PATH(eke_weight_type)(int64_t number) {
    for (const weight_type *type = types; type < types + sizeof types / sizeof *type; type++)
        if (type->number == number) return type;
    return NULL;
}
