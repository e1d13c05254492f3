/* Plain C, as vectors of one lane. It runs anywhere, and says what each operation on words must do.
 */
#include <math.h>
#include <string.h>

enum { LANES = 1, REGISTERS = 16 };
typedef float vec;

INLINE void prefetch(const char *p) { (void)p; }

INLINE vec vec_all(float x) { return x; }
INLINE vec vec_load(const float *p) { return *p; }
INLINE void vec_store(float *p, vec x) { *p = x; }
INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec vec_sub(vec a, vec b) { return a - b; }
INLINE vec vec_mul(vec a, vec b) { return a * b; }
INLINE vec vec_div(vec a, vec b) { return a / b; }
INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_accumulate(vec sum, vec a, vec b) { return vec_fma(a, b, sum); }
INLINE vec vec_max(vec a, vec b) { return a > b ? a : b; }
INLINE vec vec_min(vec a, vec b) { return a < b ? a : b; }
INLINE vec vec_zero_below(vec x, vec test, vec limit) { return test < limit ? 0 : x; }
INLINE float vec_largest(vec x) { return x; }
INLINE float vec_sum(vec x) { return x; }

INLINE void vec_store_sums(float *out, vec a, vec b, vec c, vec d) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
}

/* Each lane of `words` holds 32 bits: an integer, or four bytes, or two halves. */
typedef uint32_t words;

INLINE words words_all(uint32_t x) { return x; }
INLINE void words_store(void *p, words x) { memcpy(p, &x, sizeof x); }

INLINE words words_load(const void *p) {
    words x;
    memcpy(&x, p, sizeof x);
    return x;
}

/* The word at p, in every lane. */
INLINE words words_repeat(const void *p) { return words_load(p); }

/* Lane i gets the word at p + offsets[i]. */
INLINE words words_gather(const char *p, const int64_t offsets[LANES]) {
    return words_load(p + offsets[0]);
}

/* Lane i of out[j] gets word j of the four at p + i * stride. */
INLINE void words_transpose(words out[4], const char *p, int64_t stride) {
    (void)stride;
    memcpy(out, p, 4 * sizeof *out);
}

INLINE words words_and(words a, words b) { return a & b; }
INLINE words words_or(words a, words b) { return a | b; }
INLINE words words_xor(words a, words b) { return a ^ b; }
INLINE words words_add(words a, words b) { return a + b; }
INLINE words words_left(words x, int bits) { return x << bits; }
INLINE words words_right(words x, int bits) { return x >> bits; }
INLINE vec words_to_vec(words x) { return (float)(int32_t)x; }

INLINE vec words_as_vec(words x) {
    vec same;
    memcpy(&same, &x, sizeof x);
    return same;
}

INLINE vec vec_low_bits_as_exponent(vec x) { return words_as_vec(words_load(&x) << 23); }

/* The f16 in the low half of each word. */
INLINE vec halves_to_vec(words x) {
    const words fields = x & 0x7FFF;
    const vec size = fields < 0x400    ? (float)fields * 0x1p-24f
                     : fields < 0x7C00 ? words_as_vec((fields << 13) + (112u << 23))
                                       : words_as_vec(fields << 13 | 0x7F800000);
    return x & 0x8000 ? -size : size;
}

INLINE vec vec_load_f16(const char *p) {
    return halves_to_vec((words)(uint8_t)p[0] | (words)(uint8_t)p[1] << 8);
}

/* sum + the products of the signed low halves and of the signed high halves. */
INLINE words halves_dot(words sum, words a, words b) {
    return sum + (words)((int16_t)a * (int16_t)b + (int16_t)(a >> 16) * (int16_t)(b >> 16));
}

/* The four vectors' values in order, each rounded to the nearest integer from -127 to 127. */
INLINE words bytes_round(const vec x[4]) {
    words out = 0;
    EACH(i, 4) out |= (words)(uint8_t)(fabsf(x[i]) < 128 ? lrintf(x[i]) : 0) << 8 * i;
    return out;
}

INLINE words bytes_add(words a, words b) {
    return ((a & 0x7F7F7F7F) + (b & 0x7F7F7F7F)) ^ ((a ^ b) & 0x80808080);
}

/* Each byte, which is below 16, becomes that entry of the table. */
INLINE words bytes_look_up(const void *table, words x) {
    words out = 0;
    EACH(i, 4) out |= (words)((const uint8_t *)table)[x >> 8 * i & 15] << 8 * i;
    return out;
}

/* Each byte of `pattern` picks one of the lane's own four bytes, or is 0x80 to give a zero. */
INLINE words bytes_pick(words x, uint32_t pattern) {
    words out = 0;
    EACH(i, 4) {
        const words from = pattern >> 8 * i & 255;
        out |= (from < 4 ? x >> 8 * from & 255 : 0) << 8 * i;
    }
    return out;
}

/* Each byte becomes `value` if it has the one bit of the same byte of `bits`, or else 0. */
INLINE words bytes_test(words x, uint32_t bits, uint8_t value) {
    words out = 0;
    EACH(i, 4) out |= (x & bits) >> 8 * i & 255 ? (words)value << 8 * i : 0;
    return out;
}

/* The dot products of each lane's four levels with four signed bytes, added up in a `partial`.
 *
 * With DOT_BITS of 16, a partial has one 16-bit sum for the first two bytes and one for the others.
 * Those wrap round, so only their last values have to fit. dot_start takes a word in that form.
 *
 * Levels are from 0 to 127, except that dot_full takes signed ones, to which FULL_CENTRE has been
 * added. With DOT_BITS of 16, nothing may be added to its result. */
enum { DOT_BITS = 32, FULL_CENTRE = 0 };
typedef words partial;

INLINE partial dot_start(words start) { return start; }

INLINE partial dot_add(partial sum, words levels, words x) {
    EACH(i, 4) sum += (words)((int8_t)(levels >> 8 * i) * (int8_t)(x >> 8 * i));
    return sum;
}

INLINE partial dot_first(words levels, words x) { return dot_add(0, levels, x); }
INLINE partial dot_full(words levels, words x) { return dot_first(levels, x); }
INLINE words dot_total(partial sum) { return sum; }

/* One byte of each lane, in the form that dot_scale takes. If it is unsigned it is below 128. */
INLINE words dot_factor(words x, int byte, bool is_signed) {
    return (void)is_signed, (words)(int8_t)(x >> 8 * byte);
}

/* total + dot_total(sum) * factor */
INLINE words dot_scale(words total, partial sum, words factor) { return total + sum * factor; }
