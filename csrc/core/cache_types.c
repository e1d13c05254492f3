#include "cache_types.h"

#define FROM(x)                                                   \
    {x,     x + 1, x + 2,  x + 3,  x + 4,  x + 5,  x + 6,  x + 7, \
     x + 8, x + 9, x + 10, x + 11, x + 12, x + 13, x + 14, x + 15}

static const int8_t four_bits[16] = FROM(-8), five_bits[16] = FROM(-16);
const int8_t eke_non_linear_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};

const eke_fa_layout eke_fa_layouts[EKE_FA_OTHER] = {
    [EKE_FA_F32] = {"f32", 0, .bytes = 128},
    [EKE_FA_F16] = {"f16", 1, .bytes = 64},
    [EKE_FA_BF16] = {"bf16", 30, .bytes = 64},
    [EKE_FA_Q8_0] = {"q8_0", 8, 34, .quantised = true},
    [EKE_FA_Q4_0] = {"q4_0", 2, 18, .quantised = true, .levels = four_bits},
    [EKE_FA_Q4_1] = {"q4_1", 3, 20, .quantised = true, .centre = 8, .levels = four_bits},
    [EKE_FA_Q5_0] = {"q5_0", 6, 22, .quantised = true, .fifth_bit = true, .levels = five_bits},
    [EKE_FA_Q5_1] = {"q5_1", 7, 24, .quantised = true, .fifth_bit = true, .centre = 16,
                     .levels = five_bits},
    [EKE_FA_IQ4_NL] = {"iq4_nl", 20, 18, .quantised = true, .levels = eke_non_linear_levels},
};
