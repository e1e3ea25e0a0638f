#include "compute/core/word_panels.h"

#include "compute/core/panels.h"
#include "compute/core/rounding.h"

#include <string.h>

enum { WORD_ROWS_PER_TILE = 1024, BYTES_PER_TILE = 16384 };

typedef struct {
    td_panel_matrix matrix;
    int bits;
    int64_t words; /* in a column */
    uint32_t signs;
    const void *from;
    void *to;
} conversion;

static conversion conversion_of(td_format format, td_dtype dtype, const td_shape *shape) {
    conversion work = {td_panel_matrix_of(format, shape), td_dtype_bits(dtype),
                       .signs = td_word_signs(dtype)};
    work.words = td_divide_up(work.matrix.channels * work.matrix.taps, 32 / work.bits);
    return work;
}

/* Rows of TD_PANEL_WIDTH words, counted through all the panels. */
static int64_t word_row_count(const conversion *work) {
    return td_divide_up(work->matrix.columns, TD_PANEL_WIDTH) * work->words;
}

size_t td_word_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape) {
    conversion work = conversion_of(format, dtype, shape);
    return (size_t)word_row_count(&work) * TD_PANEL_WIDTH * sizeof(uint32_t);
}

static void pack_row(const conversion *work, int64_t row, uint32_t *words) {
    const td_panel_matrix *m = &work->matrix;
    const int64_t column = row / work->words * TD_PANEL_WIDTH;
    const int64_t width = TD_MIN(TD_PANEL_WIDTH, m->columns - column);
    const int64_t first = row % work->words * (32 / work->bits);
    const int64_t count = TD_MIN(32 / work->bits, (m->channels * m->taps) - first);
    memset(words, 0, TD_PANEL_WIDTH * sizeof *words);
    for (int64_t i = 0; i < count; i++) {
        int64_t start = td_panel_matrix_offset(m, first + i, column);
        for (int64_t j = 0; j < width; j++)
            words[j] |= td_bits_at(work->from, work->bits, start + (j * m->column_stride))
                        << (i * work->bits);
    }
    for (int64_t j = 0; j < width; j++)
        words[j] ^= work->signs;
}

static void pack_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const conversion *work = context;
    for (int64_t row = first; row < end; row++)
        pack_row(work, row, (uint32_t *)work->to + (row * TD_PANEL_WIDTH));
}

/* The element that has this index in the plain format, or 0 past the last. */
static uint32_t unpacked_element(const conversion *work, int64_t index) {
    const td_panel_matrix *m = &work->matrix;
    if (index == m->columns * m->channels * m->taps)
        return 0;
    int64_t column = index / m->column_stride % m->columns;
    int64_t k = (index % m->taps * m->channels) + (index / m->channel_stride % m->channels);
    const uint32_t *words = (const uint32_t *)work->from + (column % TD_PANEL_WIDTH) +
                            (column / TD_PANEL_WIDTH * work->words * TD_PANEL_WIDTH);
    return td_bits_in_column(words, work->bits, k) ^ (work->signs >> (32 - work->bits));
}

/* It goes by bytes, so that no two workers write halves of one. */
static void unpack_bytes(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const conversion *work = context;
    for (int64_t byte = first; byte < end; byte++) {
        uint32_t bits = unpacked_element(work, byte * 8 / work->bits);
        if (work->bits == 4)
            bits |= unpacked_element(work, (2 * byte) + 1) << 4;
        else if (work->bits == 16)
            bits >>= byte % 2 * 8;
        ((uint8_t *)work->to)[byte] = (uint8_t)bits;
    }
}

td_status td_word_panels_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                              const void *plain, void *packed) {
    conversion work = conversion_of(format, dtype, shape);
    work.from = plain;
    work.to = packed;
    return td_parallel_ranges(job, word_row_count(&work), WORD_ROWS_PER_TILE, pack_rows, &work);
}

td_status td_word_panels_unpack(td_job *job, td_format format, td_dtype dtype,
                                const td_shape *shape, const void *packed, void *plain) {
    conversion work = conversion_of(format, dtype, shape);
    work.from = packed;
    work.to = plain;
    return td_parallel_ranges(job, (int64_t)td_shape_bytes(shape, dtype), BYTES_PER_TILE,
                              unpack_bytes, &work);
}
