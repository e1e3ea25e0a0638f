/* A copy is cut into blocks of rows and columns. The columns are its last axis; the rows are the
 * axis that is contiguous in the source if the last is not, and otherwise the one before. */
#include "compute/cpu/kernels/shape/strided_copy.h"

#include "compute/cpu/vector/transpose.h"

#include <string.h>

#define TILE_BYTES ((int64_t)128 << 10)
#define TRANSPOSED_SIDE 64 /* so that a block's cache lines, on both sides, stay in L1 */

typedef struct {
    int64_t size, from, to; /* strides are in elements */
} extent;

typedef struct {
    char *to;
    const char *from;
    int64_t element;
    td_isa isa;
    extent rows, columns;
    int64_t block_rows, block_columns;
    /* Over blocks: the other axes, then down the rows, then across the columns. */
    extent loops[TD_MAX_RANK];
    int loop_count;
} blocked_copy;

/* Inlined with a constant `element`, so that each memcpy is one move. */
static inline __attribute__((always_inline)) void
copy_elements(char *to, const char *from, extent rows, extent columns, int64_t element) {
    for (int64_t row = 0; row < rows.size; row++) {
        char *target = to + (row * rows.to * element);
        const char *source = from + (row * rows.from * element);
        int64_t column = 0;
        if (columns.from == 0 && columns.to == 1) {
            char pattern[32];
            int64_t repeats = (int64_t)sizeof pattern / element;
            for (int64_t i = 0; i < repeats; i++)
                memcpy(pattern + (i * element), source, (size_t)element);
            for (; column + repeats <= columns.size; column += repeats)
                memcpy(target + (column * element), pattern, sizeof pattern);
        }
        for (; column < columns.size; column++)
            memcpy(target + (column * columns.to * element),
                   source + (column * columns.from * element), (size_t)element);
    }
}

static void copy_block(const blocked_copy *copy, char *to, const char *from, extent rows,
                       extent columns) {
    int64_t element = copy->element;
    if (columns.from == 1 && columns.to == 1 && columns.size > 3) {
        for (int64_t row = 0; row < rows.size; row++)
            td_copy_run(to + (row * rows.to * element), from + (row * rows.from * element),
                        columns.size * element);
    } else if (element == 4 && rows.from == 1 && columns.to == 1 && columns.from > 1) {
        td_transposition(copy->isa)->block((void *)to, rows.to, (const void *)from, columns.from,
                                           rows.size, columns.size);
    } else if (element == 1 && columns.size < 8 && columns.size < rows.size) {
        copy_elements(to, from, columns, rows, 1); /* such as an image's colours */
    } else if (element == 1) {
        copy_elements(to, from, rows, columns, 1);
    } else if (element == 2) {
        copy_elements(to, from, rows, columns, 2);
    } else if (element == 4) {
        copy_elements(to, from, rows, columns, 4);
    } else {
        copy_elements(to, from, rows, columns, 8);
    }
}

static void copy_blocks(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const blocked_copy *copy = context;
    int last = copy->loop_count - 1;
    int64_t place[TD_MAX_RANK] = {0}, from = 0, to = 0;
    for (int64_t loop = last, rest = first; rest > 0; rest /= copy->loops[loop--].size) {
        place[loop] = rest % copy->loops[loop].size;
        from += place[loop] * copy->loops[loop].from;
        to += place[loop] * copy->loops[loop].to;
    }
    for (int64_t block = first; block < end; block++) {
        extent rows = copy->rows, columns = copy->columns;
        rows.size = TD_MIN(copy->block_rows, rows.size - (place[last - 1] * copy->block_rows));
        columns.size =
            TD_MIN(copy->block_columns, columns.size - (place[last] * copy->block_columns));
        copy_block(copy, copy->to + (to * copy->element), copy->from + (from * copy->element), rows,
                   columns);
        for (int loop = last; loop >= 0; loop--) {
            const extent *along = &copy->loops[loop];
            int64_t steps = place[loop] + 1 < along->size ? 1 : -place[loop];
            place[loop] += steps;
            from += steps * along->from;
            to += steps * along->to;
            if (steps > 0)
                break;
        }
    }
}

static extent extent_of(const td_strided *copy, int axis) {
    if (axis < 0)
        return (extent){1, 0, 0};
    return (extent){copy->shape.sizes[axis], copy->from.strides[axis], copy->to.strides[axis]};
}

static extent in_blocks_of(extent whole, int64_t block) {
    return (extent){(whole.size + block - 1) / block, whole.from * block, whole.to * block};
}

static void cut_into_blocks(blocked_copy *blocked, const td_strided *copy) {
    int last = copy->shape.rank - 1, row_axis = last - 1;
    blocked->columns = extent_of(copy, last);
    bool transposes = false;
    for (int axis = 0; axis < last && blocked->columns.from > 1; axis++)
        if (copy->from.strides[axis] == 1) {
            row_axis = axis;
            transposes = true;
        }
    blocked->rows = extent_of(copy, row_axis);

    int64_t area = transposes ? TRANSPOSED_SIDE * TRANSPOSED_SIDE : TILE_BYTES / blocked->element;
    int64_t width = transposes ? area / TD_MIN(blocked->rows.size, TRANSPOSED_SIDE) : area;
    blocked->block_columns = TD_MIN(blocked->columns.size, width);
    blocked->block_rows = TD_MIN(blocked->rows.size, area / blocked->block_columns);
    for (int axis = 0; axis < last; axis++)
        if (axis != row_axis)
            blocked->loops[blocked->loop_count++] = extent_of(copy, axis);
    blocked->loops[blocked->loop_count++] = in_blocks_of(blocked->rows, blocked->block_rows);
    blocked->loops[blocked->loop_count++] = in_blocks_of(blocked->columns, blocked->block_columns);
}

td_status td_copy_strided(td_job *job, void *to, const void *from, size_t element,
                          td_strided copy) {
    int64_t size = (int64_t)element, bytes = td_shape_count(&copy.shape) * size;
    if (bytes == 0)
        return TD_OK;
    td_strided_simplify(&copy);
    blocked_copy blocked = {.to = (char *)to + (copy.to.offset * size),
                            .from = (const char *)from + (copy.from.offset * size),
                            .element = size,
                            .isa = td_job_isa(job)};
    if (bytes <= 256 && copy.shape.rank <= 2) { /* too small to cut, as lists of sizes are */
        copy_block(&blocked, blocked.to, blocked.from, extent_of(&copy, copy.shape.rank - 2),
                   extent_of(&copy, copy.shape.rank - 1));
        return TD_OK;
    }
    cut_into_blocks(&blocked, &copy);
    int64_t blocks = 1;
    for (int loop = 0; loop < blocked.loop_count; loop++)
        blocks *= blocked.loops[loop].size;
    int64_t grain = TILE_BYTES / (blocked.block_rows * blocked.block_columns * size);
    return td_parallel_ranges(job, blocks, grain, copy_blocks, &blocked);
}

td_status td_fill(td_job *job, void *to, const void *value, size_t element, int64_t count) {
    static const uint64_t zero;
    return td_copy_strided(job, to, value ? value : &zero, element,
                           (td_strided){TD_SHAPE(count), .to.strides = {1}});
}
