/* What both this CPU and the operating system support. */
#ifndef EKE_CPU_H
#define EKE_CPU_H

enum {
    HAS_SSE4 = 1 << 0,
    HAS_AVX = 1 << 1,  /* with F16C */
    HAS_AVX2 = 1 << 2, /* with FMA */
    HAS_AVX_VNNI = 1 << 3,
    HAS_AVX512 = 1 << 4, /* F, DQ, BW and VL */
    HAS_AVX512_VNNI = 1 << 5,
    HAS_NEON_DOT = 1 << 6,
};

int eke_cpu_features(void);

#endif
