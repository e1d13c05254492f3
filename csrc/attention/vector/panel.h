/* What the wide algorithm's products work on: a panel of query rows, and one staged tile. */
#ifndef EKE_PANEL_H
#define EKE_PANEL_H

#include "lookahead.h"
#include "query.h"

enum { MAX_VECTORS = 3, MAX_STRIP = 8, MAX_WIDTH = MAX_VECTORS * LANES };
/* A product that is not fused with its sum needs a register of its own. */
enum { UNFUSED_VECTORS = REGISTERS == 32 ? MAX_VECTORS : 2 };
enum { FLOAT_VECTORS = HAS_FMA ? (int)MAX_VECTORS : (int)UNFUSED_VECTORS };
enum { STEPS = 4 }; /* of an inner loop that are unrolled */

/* Up to MAX_VECTORS vectors of query rows. Its arrays are [index][row of the panel]. */
typedef struct {
    int vectors;
    float *q;                        /* [dk] floats, or [dk / 2] pairs of integers */
    float *acc;                      /* [dv] */
    float *sums;                     /* [blocks of K] */
    float *unit, *slope, *max, *sum; /* [1] */
    lookahead *ahead;                /* advanced with each strip of a product */
} panel;

/* One head's K or V in a tile, converted once for all the panels. */
typedef struct {
    const reader *from;
    int64_t size;
    int cells;     /* the tile's, rounded up to MAX_STRIP; the added ones get no weight */
    float *values; /* [blocks][TILE][BLOCK] floats; integers are described in panel_integers.h */
    float *peak;   /* [TILE]: for an integer V, the size of each cell's largest scale */
    float poison;  /* for an integer V, NaN if any scale is not finite, else 0 */
} staged;

/* The cells of K, or values of V, that a product takes at once: as many as the registers hold. */
INLINE int strip_of(int vectors) { return REGISTERS == 32 || vectors == 1 ? MAX_STRIP : 4; }

#endif
