/* The word panels of format.h, for the table in format.c.
 *
 * They are panels whose elements are 32-bit words. A word holds as many successive elements of one
 * column as fit, the first in the lowest bits. So a vector of words, shifted and masked, gives a
 * row of the panel, whatever the width of an element. A signed integer is stored with its top bit
 * flipped, which makes it an unsigned one that is greater by half its range. */
#pragma once

#include "compute/core/format.h"

size_t td_word_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape);
TD_MUST_USE td_status td_word_panels_pack(td_job *job, td_format format, td_dtype dtype,
                                          const td_shape *shape, const void *plain, void *packed);
TD_MUST_USE td_status td_word_panels_unpack(td_job *job, td_format format, td_dtype dtype,
                                            const td_shape *shape, const void *packed, void *plain);

/* The bits that are flipped in a word of that dtype. */
static inline uint32_t td_word_signs(td_dtype dtype) {
    if (dtype == TD_INT4)
        return 0x88888888;
    return dtype == TD_INT8 ? 0x80808080 : 0;
}

/* Element `index` of some that have 2, 4, 8 or 16 bits each, and follow each other lowest first. */
static inline uint32_t td_bits_at(const void *elements, int bits, int64_t index) {
    if (bits == 16)
        return ((const uint16_t *)elements)[index];
    return (((const uint8_t *)elements)[index * bits >> 3] >> (index * bits & 7)) &
           ((1U << bits) - 1);
}

/* Element `k` of the column whose first word is given, as it is stored. */
static inline uint32_t td_bits_in_column(const uint32_t *column, int bits, int64_t k) {
    return (column[(k * bits >> 5) * TD_PANEL_WIDTH] >> (k * bits & 31)) & ((1U << bits) - 1);
}
