/* The inputs of the ops `matmul` and `experts`. */
#ifndef EKE_MATMUL_H
#define EKE_MATMUL_H

enum {
    PRODUCT_WEIGHTS, /* [columns][rows], and for `experts` [experts] */
    PRODUCT_X,       /* [columns][any shape]; for `experts` [columns][1 or slots][tokens] */
    PRODUCT_IDS, /* for `experts`, [slots][tokens] of i32: an expert, or -1 for a row of zeros */
    /* The rest are optional. With more weights like the first, the output is SwiGLU: the SiLU of
     * the first product times the second. */
    PRODUCT_UP,
    PRODUCT_CODEBOOK, /* of i32; see types/codebooks.h */
    PRODUCT_COPY,     /* for `matmul`, what `interleave` made of the weights */
    PRODUCT_UP_COPY,
};

#endif
