/* The panel formats of format.h for float32 and float16, and what other panels share with them. */
#pragma once

#include "compute/core/format.h"

/* A tensor seen as a K x N matrix, whose row k is tap * channels + channel. */
typedef struct {
    int64_t columns, channels, taps;
    int64_t column_stride, channel_stride; /* in the plain format */
} td_panel_matrix;

td_panel_matrix td_panel_matrix_of(td_format format, const td_shape *shape);

/* The index of an element in the plain format. */
static inline int64_t td_panel_matrix_offset(const td_panel_matrix *m, int64_t k, int64_t column) {
    return (k / m->channels) + (k % m->channels * m->channel_stride) + (column * m->column_stride);
}

size_t td_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape);
TD_MUST_USE td_status td_panels_pack(td_job *job, td_format format, td_dtype dtype,
                                     const td_shape *shape, const void *plain, void *packed);
TD_MUST_USE td_status td_panels_unpack(td_job *job, td_format format, td_dtype dtype,
                                       const td_shape *shape, const void *packed, void *plain);
