/* NEON, which every 64-bit ARM CPU has. sse4.c says what each operation must do. */
#include <arm_neon.h>
#include <stdbool.h>
#include <string.h>

#include "../vector/inline.h"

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

#include "../vector/attend.h"

const eke_fa_isa eke_fa_neon = {"neon", attend};
