/* The vector algorithm, compiled for AVX2, FMA and F16C. */
#include "avx2.h"

#include "decode.h"
#include "prefill.h"

const eke_fa_isa eke_fa_avx2 = {"avx2", decode, prefill};
