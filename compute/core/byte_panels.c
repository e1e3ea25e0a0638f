#include "compute/core/byte_panels.h"

#include "compute/core/panels.h"
#include "compute/core/rounding.h"

#include <string.h>

#define BYTES_PER_TILE 65536

typedef struct {
    td_panel_matrix plain;
    int64_t depth, panel_count, panel_bytes;
} matrix;

static matrix as_matrix(td_format format, const td_shape *shape) {
    matrix m = {td_panel_matrix_of(format, shape)};
    m.depth = m.plain.channels * m.plain.taps;
    m.panel_count = td_divide_up(m.plain.columns, TD_PANEL_WIDTH);
    m.panel_bytes = td_divide_up(m.depth, TD_QUAD_DEPTH) * TD_QUAD_BYTES;
    return m;
}

/* The offsets of what follows the panels. */
static int64_t sums_offset(const matrix *m) {
    return (m->panel_count * m->panel_bytes) + TD_BYTE_PANEL_SLACK;
}

static int64_t limits_per_panel(const matrix *m) {
    return td_divide_up(m->depth, (int64_t)2 * TD_SPAN_DEPTH);
}

static int64_t limits_offset(const matrix *m, int64_t panel) {
    return sums_offset(m) + (m->panel_count * TD_PANEL_WIDTH * (int64_t)sizeof(int32_t)) +
           (panel * limits_per_panel(m) * (int64_t)sizeof(td_span_limits));
}

static int64_t list_bytes(const matrix *m) {
    return (TD_QUAD_KINDS + (m->panel_bytes / TD_QUAD_BYTES)) * (int64_t)sizeof(uint16_t);
}

static int64_t list_offset(const matrix *m, int64_t panel) {
    return limits_offset(m, m->panel_count) + (panel * list_bytes(m));
}

static int64_t place_in_panel(int64_t k, int64_t column) {
    return (k / TD_QUAD_DEPTH * TD_QUAD_BYTES) + (column * TD_QUAD_DEPTH) + (k % TD_QUAD_DEPTH);
}

size_t td_byte_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape) {
    (void)dtype;
    matrix m = as_matrix(format, shape);
    return (size_t)list_offset(&m, m.panel_count);
}

td_byte_panels td_byte_panels_of(td_format format, const td_shape *shape, const void *packed) {
    matrix m = as_matrix(format, shape);
    const uint8_t *bytes = packed;
    return (td_byte_panels){.columns = m.plain.columns,
                            .depth = m.depth,
                            .panels = packed,
                            .panel_bytes = m.panel_bytes,
                            .column_sums = (const void *)(bytes + sums_offset(&m)),
                            .limits = (const void *)(bytes + limits_offset(&m, 0)),
                            .limits_per_panel = limits_per_panel(&m),
                            .quad_lists = (const char *)bytes + list_offset(&m, 0),
                            .quad_list_bytes = list_bytes(&m)};
}

typedef struct {
    matrix matrix;
    uint8_t flip; /* the top bit, if the plain bytes are unsigned */
    const uint8_t *from;
    uint8_t *to;
} conversion;

static void pack_panel(const conversion *work, int64_t index) {
    const matrix m = work->matrix;
    const int64_t first = index * TD_PANEL_WIDTH,
                  width = TD_MIN(TD_PANEL_WIDTH, m.plain.columns - first);
    const uint8_t flip = work->flip;
    uint8_t *panel = work->to + (index * m.panel_bytes);
    uint32_t sums[TD_PANEL_WIDTH] = {0};
    memset(panel, 0, (size_t)m.panel_bytes);
    for (int64_t k = 0; k < m.depth; k++) {
        const uint8_t *row = work->from + td_panel_matrix_offset(&m.plain, k, first);
        for (int64_t j = 0; j < width; j++) {
            const uint8_t bits = row[j * m.plain.column_stride] ^ flip;
            const int weight = (bits ^ 0x80) - 0x80;
            panel[place_in_panel(k, j)] = bits;
            sums[j] += (uint32_t)weight;
        }
    }
    memcpy(work->to + sums_offset(&m) + (index * (int64_t)sizeof sums), sums, sizeof sums);
}

static void unpack_panel(const conversion *work, int64_t index) {
    const matrix m = work->matrix;
    const int64_t first = index * TD_PANEL_WIDTH,
                  width = TD_MIN(TD_PANEL_WIDTH, m.plain.columns - first);
    const uint8_t *panel = work->from + (index * m.panel_bytes);
    for (int64_t k = 0; k < m.depth; k++) {
        uint8_t *row = work->to + td_panel_matrix_offset(&m.plain, k, first);
        for (int64_t j = 0; j < width; j++)
            row[j * m.plain.column_stride] = panel[place_in_panel(k, j)] ^ work->flip;
    }
}

static void pack_panels(void *context, int64_t first, int64_t end, void *scratch) {
    const conversion *work = context;
    const matrix *m = &work->matrix;
    for (int64_t index = first; index < end; index++) {
        pack_panel(work, index);
        const int8_t *panel = (const int8_t *)work->to + (index * m->panel_bytes);
        const int64_t quads = m->panel_bytes / TD_QUAD_BYTES;
        td_find_span_limits(panel, quads, (void *)(work->to + limits_offset(m, index)));
        td_list_quads(panel, quads, (void *)(work->to + list_offset(m, index)), scratch);
    }
}

static void unpack_panels(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    for (int64_t index = first; index < end; index++)
        unpack_panel(context, index);
}

static td_status convert(td_job *job, td_range_function *function, conversion *work) {
    int64_t grain = BYTES_PER_TILE / (work->matrix.panel_bytes + TD_QUAD_BYTES);
    return td_parallel_ranges(job, work->matrix.panel_count, TD_MAX(grain, 1), function, work);
}

td_status td_byte_panels_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                              const void *plain, void *packed) {
    conversion work = {as_matrix(format, shape), dtype == TD_UINT8 ? 0x80 : 0, plain, packed};
    TD_TRY(convert(job, pack_panels, &work));
    memset(work.to + sums_offset(&work.matrix) - TD_BYTE_PANEL_SLACK, 0, TD_BYTE_PANEL_SLACK);
    return TD_OK;
}

td_status td_byte_panels_unpack(td_job *job, td_format format, td_dtype dtype,
                                const td_shape *shape, const void *packed, void *plain) {
    conversion work = {as_matrix(format, shape), dtype == TD_UINT8 ? 0x80 : 0, packed, plain};
    return convert(job, unpack_panels, &work);
}
