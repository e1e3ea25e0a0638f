/* The byte panel formats of format.h, in which the integer kernels read 8-bit weights. They are the
 * same for every instruction set.
 *
 * A K x N matrix is cut into panels of TD_PANEL_WIDTH columns. A panel is a run of 64-byte quads,
 * each of which holds four steps of depth for its first column, then four for its second, and so
 * on. That is what the processors' dot products of bytes take. Padding is zero.
 *
 * The bytes are signed: 128 is taken from each element of a uint8 tensor. After the panels come the
 * sum of each column, and a byte that says whether all the weights fit in 7 bits. */
#pragma once

#include "compute/core/format.h"

#define TD_QUAD_DEPTH 4
#define TD_QUAD_BYTES ((int64_t)TD_QUAD_DEPTH * TD_PANEL_WIDTH)

/* A kernel may read this far past the end of any panel. */
#define TD_BYTE_PANEL_SLACK (16 * TD_QUAD_BYTES)

typedef struct {
    int64_t columns, depth;
    const int8_t *panels;
    int64_t panel_bytes;
    const int32_t *column_sums; /* padded to a whole panel */
    /* No weight is beyond 64 either way, so two products with unsigned bytes fit in an int16. */
    bool is_7_bit;
} td_byte_panels;

/* The parts of a packed tensor, whose memory they borrow. */
td_byte_panels td_byte_panels_of(td_format format, const td_shape *shape, const void *packed);

/* For the table in format.c. */
size_t td_byte_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape);
td_status td_byte_panels_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                              const void *plain, void *packed);
td_status td_byte_panels_unpack(td_job *job, td_format format, td_dtype dtype,
                                const td_shape *shape, const void *packed, void *plain);
