/* NEON, which every 64-bit ARM CPU has, and with EKE_DOT the dot products of ARMv8.2. */
#include <arm_neon.h>
#include <stdbool.h>
#include <string.h>

#include "../core/inline.h"

enum { LANES = 4, REGISTERS = 32, HAS_FMA = 1 };
#define HAS_INTEGERS 0 /* it multiplies no more 16-bit integers at once than floats */
typedef float32x4_t vec;

INLINE vec vec_all(float x) { return vdupq_n_f32(x); }
INLINE vec vec_load(const float *p) { return vld1q_f32(p); }
INLINE void vec_store(float *p, vec x) { vst1q_f32(p, x); }
INLINE vec vec_add(vec a, vec b) { return vaddq_f32(a, b); }
INLINE vec vec_sub(vec a, vec b) { return vsubq_f32(a, b); }
INLINE vec vec_mul(vec a, vec b) { return vmulq_f32(a, b); }
INLINE vec vec_div(vec a, vec b) { return vdivq_f32(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_accumulate(vec sum, vec a, vec b) { return vec_fma(a, b, sum); }
INLINE vec vec_max(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec vec_min(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec in_register(vec x) { return x; }

#ifdef __GNUC__
INLINE void prefetch(const char *p) { __builtin_prefetch(p, 0, 2); }
#else
#include <intrin.h>
INLINE void prefetch(const char *p) { __prefetch(p); }
#endif

INLINE uint8x16_t load_16_bytes(const char *p) { return vld1q_u8((const uint8_t *)p); }
INLINE uint16x4_t load_halves(const char *p) {
    return vreinterpret_u16_u8(vld1_u8((const uint8_t *)p));
}

INLINE uint8x16_t repeat_4_bytes(const char *p) {
    uint32_t bits;
    memcpy(&bits, p, sizeof bits);
    return vreinterpretq_u8_u32(vdupq_n_u32(bits));
}

INLINE vec vec_load_f32(const char *p) { return vreinterpretq_f32_u8(load_16_bytes(p)); }
INLINE vec vec_load_f16(const char *p) {
    return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(p)));
}
INLINE vec vec_load_bf16(const char *p) {
    return vreinterpretq_f32_u32(vshll_n_u16(load_halves(p), 16));
}

/* Each byte goes to the top of a lane, and is read as a number with 24 bits of fraction. */
INLINE vec vec_load_i8(const char *p) {
    static const uint8_t to_top[16] = {16, 16, 16, 0, 16, 16, 16, 1, 16, 16, 16, 2, 16, 16, 16, 3};
    return vcvtq_n_f32_s32(vreinterpretq_s32_u8(vqtbl1q_u8(repeat_4_bytes(p), vld1q_u8(to_top))),
                           24);
}

INLINE vec vec_zero_below(vec x, vec test, vec limit) {
    return vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(x), vcltq_f32(test, limit)));
}

INLINE vec vec_low_bits_as_exponent(vec x) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}

INLINE float vec_largest(vec x) { return vmaxvq_f32(x); }
INLINE float vec_sum(vec x) { return vaddvq_f32(x); }

INLINE void vec_store_sums(float *out, vec a, vec b, vec c, vec d) {
    vec_store(out, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

typedef uint8x16_t byte_table;

INLINE byte_table load_table(const char *p) { return load_16_bytes(p); }

INLINE void unpack_levels(char *out, byte_table levels, const char *nibbles, bool fifth_bit,
                          const char *bits) {
    const uint8x16_t both = load_16_bytes(nibbles);
    const uint8x16_t bit = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    EACH(half, 2) {
        uint8x16_t x =
            vqtbl1q_u8(levels, half ? vshrq_n_u8(both, 4) : vandq_u8(both, vdupq_n_u8(15)));
        if (fifth_bit) {
            const uint8x16_t bytes = vcombine_u8(vdup_n_u8((uint8_t)bits[2 * half]),
                                                 vdup_n_u8((uint8_t)bits[2 * half + 1]));
            x = vaddq_u8(x, vandq_u8(vtstq_u8(bytes, bit), vdupq_n_u8(16)));
        }
        vst1q_u8((uint8_t *)out + 16 * half, x);
    }
}

typedef uint32x4_t words;

INLINE uint8x16_t as_bytes(words x) { return vreinterpretq_u8_u32(x); }
INLINE words from_bytes(uint8x16_t x) { return vreinterpretq_u32_u8(x); }

INLINE words words_all(uint32_t x) { return vdupq_n_u32(x); }
INLINE words words_load(const void *p) { return from_bytes(load_16_bytes(p)); }
INLINE void words_store(void *p, words x) { vst1q_u8(p, as_bytes(x)); }
INLINE words words_repeat(const void *p) { return from_bytes(repeat_4_bytes(p)); }
INLINE words words_and(words a, words b) { return vandq_u32(a, b); }
INLINE words words_or(words a, words b) { return vorrq_u32(a, b); }
INLINE words words_xor(words a, words b) { return veorq_u32(a, b); }
INLINE words words_add(words a, words b) { return vaddq_u32(a, b); }
INLINE words words_left(words x, int bits) { return vshlq_u32(x, vdupq_n_s32(bits)); }
INLINE words words_right(words x, int bits) { return words_left(x, -bits); }
INLINE vec words_to_vec(words x) { return vcvtq_f32_s32(vreinterpretq_s32_u32(x)); }
INLINE vec words_as_vec(words x) { return vreinterpretq_f32_u32(x); }
INLINE vec halves_to_vec(words x) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(x))); }

INLINE words words_gather(const char *p, const int64_t offsets[LANES]) {
    uint32_t lanes[LANES];
    EACH(i, LANES) memcpy(lanes + i, p + offsets[i], sizeof *lanes);
    return vld1q_u32(lanes);
}

INLINE void words_transpose(words out[4], const char *p, int64_t stride) {
    words rows[4];
    EACH(i, 4) rows[i] = words_load(p + i * stride);
    const words a = vzip1q_u32(rows[0], rows[2]), b = vzip1q_u32(rows[1], rows[3]);
    const words c = vzip2q_u32(rows[0], rows[2]), d = vzip2q_u32(rows[1], rows[3]);
    out[0] = vzip1q_u32(a, b), out[1] = vzip2q_u32(a, b);
    out[2] = vzip1q_u32(c, d), out[3] = vzip2q_u32(c, d);
}

INLINE words halves_dot(words sum, words a, words b) {
    const int16x8_t x = vreinterpretq_s16_u32(a), y = vreinterpretq_s16_u32(b);
    const int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
    return words_add(sum, vreinterpretq_u32_s32(vpaddq_s32(low, vmull_high_s16(x, y))));
}

INLINE words bytes_round(const vec x[4]) {
    const int16x8_t low = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[0])), vcvtnq_s32_f32(x[1]));
    const int16x8_t high = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[2])), vcvtnq_s32_f32(x[3]));
    return vreinterpretq_u32_s8(vqmovn_high_s16(vqmovn_s16(low), high));
}

INLINE words bytes_add(words a, words b) { return from_bytes(vaddq_u8(as_bytes(a), as_bytes(b))); }

INLINE words bytes_look_up(const void *table, words x) {
    return from_bytes(vqtbl1q_u8(load_16_bytes(table), as_bytes(x)));
}

INLINE words bytes_pick(words x, uint32_t pattern) {
    static const uint32_t lanes[LANES] = {0, 0x04040404, 0x08080808, 0x0C0C0C0C};
    const words places = words_add(words_all(pattern), vld1q_u32(lanes));
    return from_bytes(vqtbl1q_u8(as_bytes(x), as_bytes(places)));
}

INLINE words bytes_test(words x, uint32_t bits, uint8_t value) {
    return from_bytes(
        vandq_u8(vtstq_u8(as_bytes(x), as_bytes(words_all(bits))), vdupq_n_u8(value)));
}

#ifdef EKE_DOT
enum { DOT_BITS = 32, FULL_CENTRE = 0 };
typedef int32x4_t partial;

INLINE partial dot_start(words start) { return vreinterpretq_s32_u32(start); }
INLINE words dot_total(partial sum) { return vreinterpretq_u32_s32(sum); }

INLINE partial dot_add(partial sum, words levels, words x) {
    return vdotq_s32(sum, vreinterpretq_s8_u32(levels), vreinterpretq_s8_u32(x));
}
#else
/* Each byte has a 16-bit sum of its own until the end, which adds neighbours. */
enum { DOT_BITS = 16, FULL_CENTRE = 0 };
typedef struct {
    int16x8_t low, high;
} partial;

INLINE partial dot_start(words start) {
    const uint16x8_t halves = vreinterpretq_u16_u32(start);
    return (partial){vreinterpretq_s16_u32(vmovl_u16(vget_low_u16(halves))),
                     vreinterpretq_s16_u32(vmovl_high_u16(halves))};
}

INLINE words dot_total(partial sum) {
    return vreinterpretq_u32_s32(vpaddlq_s16(vpaddq_s16(sum.low, sum.high)));
}

INLINE partial dot_add(partial sum, words levels, words x) {
    const int8x16_t a = vreinterpretq_s8_u32(levels), b = vreinterpretq_s8_u32(x);
    return (partial){vmlal_s8(sum.low, vget_low_s8(a), vget_low_s8(b)),
                     vmlal_high_s8(sum.high, a, b)};
}
#endif

INLINE partial dot_first(words levels, words x) {
    return dot_add(dot_start(words_all(0)), levels, x);
}
INLINE partial dot_full(words levels, words x) { return dot_first(levels, x); }

INLINE words dot_factor(words x, int byte, bool is_signed) {
    const int32x4_t top = vreinterpretq_s32_u32(words_left(x, 24 - 8 * byte));
    return (void)is_signed, vreinterpretq_u32_s32(vshrq_n_s32(top, 24));
}

INLINE words dot_scale(words total, partial sum, words factor) {
    return vmlaq_u32(total, dot_total(sum), factor);
}
