/* What AVX2 must know of 8-bit weights to multiply them both quickly and exactly. Its one fast
 * instruction multiplies unsigned bytes by signed ones, but adds neighbouring products in 16 bits,
 * which saturate. So packing (byte_panels.h) describes each panel in two ways. */
#pragma once

#include "compute/core/format.h"

#define TD_QUAD_DEPTH 4
#define TD_QUAD_BYTES ((int64_t)TD_QUAD_DEPTH * TD_PANEL_WIDTH)

/* ---- For any bytes, the quads are sorted into three kinds ---- */

typedef enum {
    TD_SMALL_QUADS,  /* two in a row, whose 16-bit sums can even be added to each other */
    TD_MEDIUM_QUADS, /* no 16-bit sum can saturate */
    TD_LARGE_QUADS,
    TD_QUAD_KINDS
} td_quad_kind;

typedef struct {
    uint16_t counts[TD_QUAD_KINDS];
    uint16_t quads[]; /* their numbers, kind by kind; of two small quads, only the first */
} td_quad_list;

/* `scratch` has a byte for each quad. */
void td_list_quads(const int8_t *panel, int64_t count, td_quad_list *list, uint8_t *scratch);

/* ---- For small bytes, each span has a limit (compute/cpu/integer/short_sums.h) ---- */

#define TD_SPAN_DEPTH 16

/* Each column has two 16-bit sums: one over the first two bytes of every quad, and one over the
 * last two. A limit is the largest squared norm of bytes with which no such sum can overflow. */
typedef struct {
    int32_t each[2]; /* of two spans in a row */
    int32_t both;    /* -1 if the panel ends with the first */
} td_span_limits;

void td_find_span_limits(const int8_t *panel, int64_t quad_count, td_span_limits *limits);
