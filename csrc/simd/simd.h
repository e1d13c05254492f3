/* The primitives of the instruction set that this file is being compiled for. sse4.h says what each
 * operation on floats must do, and scalar.h each on words. */
#ifndef EKE_SIMD_H
#define EKE_SIMD_H

#include "../core/ops.h"

#include EKE_PRIMITIVES

#endif
