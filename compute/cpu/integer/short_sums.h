/* AVX2's product for rows of mostly small bytes, such as those that follow a ReLU. It adds in 16
 * bits for as long as that is exact, since widening each product takes a third of the time.
 *
 * A sum of products is at most the norm of the one operand times that of the other (the
 * Cauchy-Schwarz inequality). So depth is cut into spans. Packing notes how large a norm each span
 * of the weights can meet (td_span_limits), and the rows are measured once for all panels. A span
 * that might overflow is widened instead, so the sums are the same either way. */
#pragma once

#include "compute/cpu/integer/byte_gemm.h"

#if defined(__AVX2__) && !defined(__AVXVNNI__) && !defined(__AVX512VNNI__)
#define TD_SUMS_IN_16_BITS

/* Returns whether the rows look small enough to gain. If so, it has written their norms into the
 * room that follows them, which is at least their own size. */
bool td_short_sums_measure(const td_byte_rows *a);

/* Measured rows by one panel. The rows of `sums` are TD_BYTE_BLOCK_COLUMNS apart. */
void td_short_sums_multiply(const td_byte_rows *a, const td_byte_panels *b, int64_t panel,
                            int32_t *sums);
#endif
