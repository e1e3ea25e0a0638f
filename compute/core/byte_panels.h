/* The byte panel formats of format.h, in which the integer kernels read 8-bit weights. They are the
 * same for every instruction set.
 *
 * A K x N matrix is cut into panels of TD_PANEL_WIDTH columns. A panel is a run of 64-byte quads,
 * each of which holds four steps of depth for its first column, then four for its second, and so
 * on. That is what the processors' dot products of bytes take. Padding is zero.
 *
 * The bytes are signed: 128 is taken from each element of a uint8 tensor. After the panels come the
 * sum of each column, and what byte_limits.h says of each panel. K is at most 65,536. */
#pragma once

#include "compute/core/byte_limits.h"

/* A kernel may read this far past the end of any panel. */
#define TD_BYTE_PANEL_SLACK (16 * TD_QUAD_BYTES)

typedef struct {
    int64_t columns, depth;
    const int8_t *panels;
    int64_t panel_bytes;
    const int32_t *column_sums; /* padded to a whole panel */
    const td_span_limits *limits;
    int64_t limits_per_panel;
    const char *quad_lists;
    int64_t quad_list_bytes;
} td_byte_panels;

static inline const td_span_limits *td_limits_of(const td_byte_panels *b, int64_t panel) {
    return b->limits + (panel * b->limits_per_panel);
}

static inline const td_quad_list *td_quads_of(const td_byte_panels *b, int64_t panel) {
    return (const void *)(b->quad_lists + (panel * b->quad_list_bytes));
}

/* Columns [first, end) alone. The first is at a panel's edge. */
static inline td_byte_panels td_byte_panels_slice(td_byte_panels b, int64_t first, int64_t end) {
    b.columns = end - first;
    b.panels += first / TD_PANEL_WIDTH * b.panel_bytes;
    b.column_sums += first;
    b.limits = td_limits_of(&b, first / TD_PANEL_WIDTH);
    b.quad_lists += first / TD_PANEL_WIDTH * b.quad_list_bytes;
    return b;
}

/* The parts of a packed tensor, whose memory they borrow. */
td_byte_panels td_byte_panels_of(td_format format, const td_shape *shape, const void *packed);

/* For the table in format.c. */
size_t td_byte_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape);
td_status td_byte_panels_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                              const void *plain, void *packed);
td_status td_byte_panels_unpack(td_job *job, td_format format, td_dtype dtype,
                                const td_shape *shape, const void *packed, void *plain);
