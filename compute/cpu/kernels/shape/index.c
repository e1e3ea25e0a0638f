/* Kernels of the ops in compute/ops/shape/index.h. */
#include "compute/ops/shape/index.h"

#include "compute/core/kernel.h"
#include "compute/cpu/kernels/shape/strided_copy.h"

#include <assert.h>
#include <string.h>

#define TILE_BYTES ((int64_t)128 << 10)
#define TILE_INDICES 16384
#define ROWS_AHEAD 12

static inline int64_t index_at(const td_tensor *indices, int64_t position) {
    return indices->dtype == TD_INT64 ? ((const int64_t *)indices->data)[position]
                                      : ((const int32_t *)indices->data)[position];
}

static inline int64_t from_start(int64_t index, int64_t size) {
    return index < 0 ? index + size : index;
}

/* `indices` is a list of tuples, each with one index for each of `sizes`. */
static td_status check_indices(td_call *call, const td_tensor *indices, td_ints sizes,
                               bool from_end) {
    int64_t count = td_tensor_count(indices), length = (int64_t)sizes.count;
    for (int64_t first = 0, end = 0; first < count; first = end) {
        end = TD_MIN(count, first + (length << 18));
        for (int64_t axis = 0; axis < length; axis++) {
            int64_t size = sizes.items[axis], lowest = from_end ? -size : 0;
            for (int64_t position = first + axis; position < end; position += length) {
                int64_t index = index_at(indices, position);
                if (index < lowest || index >= size)
                    return td_refuse_index(call->error, index, size);
            }
        }
        if (end < count)
            TD_TRY(td_job_poll(call->job));
    }
    return TD_OK;
}

static inline void copy_row(char *to, const char *from, int64_t bytes) {
    if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, (size_t)bytes);
}

/* ---- Gather ---- */

/* The data is seen as `tables` tables of `height` rows, and `count` rows are taken from each. */
typedef struct {
    int64_t tables, count, height, row_bytes;

    /* Set by each run, in its own copy. */
    char *to;
    const char *from;
    const td_tensor *indices;
} gather;

/* Inlined with a constant `row_bytes` where a row is one element. */
static inline __attribute__((always_inline)) void gather_from_table(char *to, const char *table,
                                                                    const gather *task,
                                                                    int64_t first, int64_t end,
                                                                    int64_t row_bytes) {
    const td_tensor indices = {.dtype = task->indices->dtype, .data = task->indices->data};
    for (int64_t position = first, height = task->height; position < end; position++) {
        if (row_bytes >= TD_ALIGNMENT && position + ROWS_AHEAD < end) {
            int64_t ahead = from_start(index_at(&indices, position + ROWS_AHEAD), height);
            for (int64_t line = 0; line < TD_MIN(row_bytes, 4 * TD_ALIGNMENT); line += TD_ALIGNMENT)
                __builtin_prefetch(table + (ahead * row_bytes) + line);
        }
        td_copy_run(to + (position * row_bytes),
                    table + (from_start(index_at(&indices, position), height) * row_bytes),
                    row_bytes);
    }
}

static void gather_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const gather *task = context;
    int64_t count = task->count, row_bytes = task->row_bytes;
    for (int64_t outer = first / count; outer * count < end; outer++) {
        char *to = task->to + (outer * count * row_bytes);
        const char *table = task->from + (outer * task->height * row_bytes);
        int64_t start = TD_MAX(first - (outer * count), 0),
                stop = TD_MIN(end - (outer * count), count);
        if (row_bytes == 4)
            gather_from_table(to, table, task, start, stop, 4);
        else if (row_bytes == 8)
            gather_from_table(to, table, task, start, stop, 8);
        else
            gather_from_table(to, table, task, start, stop, row_bytes);
    }
}

static td_status gather_long_rows(td_job *job, const gather *task, int64_t rows) {
    for (int64_t row = 0; row < rows; row++) {
        int64_t id = from_start(index_at(task->indices, row % task->count), task->height);
        int64_t source = (row / task->count * task->height) + id;
        TD_TRY(td_parallel_copy(job, task->to + (row * task->row_bytes),
                                task->from + (source * task->row_bytes), (size_t)task->row_bytes));
    }
    return TD_OK;
}

static td_status prepare_gather(td_call *call, void *memory) {
    gather *state = memory;
    const td_tensor *data = td_input(call, 0);
    const td_shape *shape = &data->shape;
    int axis = (int)from_start(td_attr_int(call->attrs, "axis"), shape->rank);
    state->tables = td_shape_product(shape, 0, axis);
    state->count = td_tensor_count(td_input(call, 1));
    state->height = shape->sizes[axis];
    state->row_bytes =
        td_shape_product(shape, axis + 1, shape->rank) * (int64_t)td_dtype_size(data->dtype);
    return TD_OK;
}

static td_status run_gather(td_call *call) {
    gather task = *(const gather *)call->state;
    task.to = td_output(call, 0)->data;
    task.from = td_input(call, 0)->data;
    task.indices = td_input(call, 1);
    TD_TRY(check_indices(call, task.indices, (td_ints){&task.height, 1}, true));
    int64_t rows = task.tables * task.count;
    if (task.row_bytes > 16 * TILE_BYTES)
        return gather_long_rows(call->job, &task, rows);
    return td_parallel_ranges(call->job, rows, (TILE_BYTES / (task.row_bytes + 8)) + 1, gather_rows,
                              &task);
}

/* ---- ElementIds and TupleIds ---- */

typedef struct {
    td_ints sizes;
    int axis;                  /* of ElementIds; for TupleIds, the first that the tuples index */
    bool from_end;             /* of ElementIds: an index may be negative */
    int64_t tuples_per_sample; /* of TupleIds */

    /* Set by each run, in its own copy. */
    int64_t *ids;
    const td_tensor *indices;
} id_task;

static id_task id_task_of(td_call *call) {
    id_task task = *(const id_task *)call->state;
    task.ids = td_output(call, 0)->data;
    task.indices = td_input(call, 0);
    assert(task.indices);
    return task;
}

static void find_element_ids(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const id_task *task = context;
    const td_shape *shape = &task->indices->shape;
    int last = shape->rank - 1;
    for (int64_t position = first; position < end;) {
        /* Along the last axis only the index, and perhaps the column, vary. */
        int64_t base = 0, stride = 1, index_stride = 0, rest = position;
        for (int axis = last; axis >= 0; rest /= shape->sizes[axis--]) {
            if (axis == task->axis)
                index_stride = stride;
            else
                base += rest % shape->sizes[axis] * stride;
            stride *= task->sizes.items[axis];
        }
        int64_t stop = TD_MIN(end, position + shape->sizes[last] - (position % shape->sizes[last]));
        int64_t size = task->sizes.items[task->axis], *restrict ids = task->ids;
        for (int64_t step = task->axis != last; position < stop; position++, base += step)
            ids[position] =
                base + (from_start(index_at(task->indices, position), size) * index_stride);
    }
}

static td_status prepare_element_ids(td_call *call, void *memory) {
    id_task *state = memory;
    state->sizes = td_attr_ints(call->attrs, "shape");
    state->axis = (int)td_attr_int(call->attrs, "axis");
    state->from_end = td_attr_int(call->attrs, "from_end");
    return TD_OK;
}

static td_status run_element_ids(td_call *call) {
    id_task task = id_task_of(call);
    TD_TRY(check_indices(call, task.indices, (td_ints){task.sizes.items + task.axis, 1},
                         task.from_end));
    return td_parallel_ranges(call->job, td_tensor_count(task.indices), TILE_INDICES,
                              find_element_ids, &task);
}

static void find_tuple_ids(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const id_task task = *(const id_task *)context;
    if (task.sizes.count == 1 && task.axis == 0 && task.indices->dtype == TD_INT64) {
        const int64_t *indices = task.indices->data, size = task.sizes.items[0];
        for (int64_t i = first; i < end; i++)
            task.ids[i] = from_start(indices[i], size);
        return;
    }
    int64_t position = first * ((int64_t)task.sizes.count - task.axis);
    for (int64_t tuple = first; tuple < end; tuple++) {
        int64_t id = task.axis > 0 ? tuple / task.tuples_per_sample : 0;
        for (size_t axis = (size_t)task.axis; axis < task.sizes.count; axis++) {
            int64_t size = task.sizes.items[axis];
            id = (id * size) + from_start(index_at(task.indices, position++), size);
        }
        task.ids[tuple] = id;
    }
}

static td_status prepare_tuple_ids(td_call *call, void *memory) {
    id_task *state = memory;
    const td_shape *ids = &td_output(call, 0)->shape;
    state->sizes = td_attr_ints(call->attrs, "shape");
    state->axis = (int)td_attr_int(call->attrs, "batch_dims");
    state->tuples_per_sample = td_shape_product(ids, state->axis, ids->rank);
    return TD_OK;
}

static td_status run_tuple_ids(td_call *call) {
    id_task task = id_task_of(call);
    if (task.sizes.count > (size_t)task.axis) {
        td_ints indexed = {task.sizes.items + task.axis, task.sizes.count - (size_t)task.axis};
        TD_TRY(check_indices(call, task.indices, indexed, true));
    }
    return td_parallel_ranges(call->job, td_tensor_count(td_output(call, 0)), TILE_INDICES,
                              find_tuple_ids, &task);
}

/* ---- ScatterRows ---- */

typedef struct {
    void *output;
    const void *updates;
    const int64_t *ids;
    int64_t count, width, element;
} scatter;

static void put_columns(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const scatter task = *(const scatter *)context;
    for (int64_t row = 0; row < task.count; row++)
        copy_row((char *)task.output + (((task.ids[row] * task.width) + first) * task.element),
                 (const char *)task.updates + (((row * task.width) + first) * task.element),
                 (end - first) * task.element);
}

/* The compiler turns a run of constant length into vectors. */
#define RUN 8
#define DEFINE_REDUCTION(name, type, formula)                                                      \
    static inline void name##_run(type totals[restrict], const type updates[restrict],             \
                                  int length) {                                                    \
        for (int i = 0; i < length; i++) {                                                         \
            type a = totals[i], b = updates[i];                                                    \
            totals[i] = (formula);                                                                 \
        }                                                                                          \
    }                                                                                              \
    static void name(void *context, int64_t first, int64_t end, void *scratch) {                   \
        (void)scratch;                                                                             \
        const scatter task = *(const scatter *)context;                                            \
        for (int64_t row = 0; row < task.count; row++) {                                           \
            int64_t to = task.ids[row] * task.width, from = row * task.width, column = first;      \
            for (; column + RUN <= end; column += RUN)                                             \
                name##_run((type *)task.output + to + column,                                      \
                           (const type *)task.updates + from + column, RUN);                       \
            name##_run((type *)task.output + to + column,                                          \
                       (const type *)task.updates + from + column, (int)(end - column));           \
        }                                                                                          \
    }

/* A NaN on either side is the result. */
#define DEFINE_FLOAT_REDUCTIONS(type)                                                              \
    DEFINE_REDUCTION(add_##type, type, a + b)                                                      \
    DEFINE_REDUCTION(mul_##type, type, (a) * (b))                                                  \
    DEFINE_REDUCTION(max_##type, type, (b > a) | (b != b) ? b : a)                                 \
    DEFINE_REDUCTION(min_##type, type, (b < a) | (b != b) ? b : a)

DEFINE_FLOAT_REDUCTIONS(float)
DEFINE_FLOAT_REDUCTIONS(double)
DEFINE_REDUCTION(add_wrapping, uint64_t, a + b)
DEFINE_REDUCTION(mul_wrapping, uint64_t, (a) * (b))
DEFINE_REDUCTION(max_signed, int64_t, TD_MAX(a, b))
DEFINE_REDUCTION(min_signed, int64_t, TD_MIN(a, b))
DEFINE_REDUCTION(max_unsigned, uint64_t, TD_MAX(a, b))
DEFINE_REDUCTION(min_unsigned, uint64_t, TD_MIN(a, b))

typedef struct {
    td_range_function *scatter_columns;
} scatter_state;

static td_status prepare_scatter_rows(td_call *call, void *memory) {
    static const char *const names[] = {"add", "mul", "max", "min"};
    static td_range_function *const functions[TD_DTYPE_COUNT][TD_COUNT_OF(names)] = {
        [TD_FLOAT32] = {add_float, mul_float, max_float, min_float},
        [TD_FLOAT64] = {add_double, mul_double, max_double, min_double},
        [TD_INT64] = {add_wrapping, mul_wrapping, max_signed, min_signed},
        [TD_UINT64] = {add_wrapping, mul_wrapping, max_unsigned, min_unsigned},
    };
    scatter_state *state = memory;
    state->scatter_columns = put_columns;
    for (size_t i = 0; i < TD_COUNT_OF(names); i++)
        if (td_attr_is(call->attrs, "reduction", names[i]))
            state->scatter_columns = functions[td_input(call, 0)->dtype][i];
    return TD_OK;
}

/* Rows go in order, in batches, and threads share a batch by columns, so repeated ids are safe. */
static td_status run_scatter_rows(td_call *call) {
    const td_tensor *data = td_input(call, 0), *ids = td_input(call, 1);
    const char *updates = td_input(call, 2)->data;
    td_tensor *output = td_output(call, 0);
    TD_TRY(td_parallel_copy(call->job, output->data, data->data, td_tensor_bytes(data)));

    const scatter_state *state = call->state;
    int64_t count = td_tensor_count(ids), width = data->shape.sizes[1];
    int64_t element = (int64_t)td_dtype_size(data->dtype), band = TD_MIN(width, 1024);
    int64_t batch = 4 * TILE_BYTES / ((band * element) + 8);
    for (int64_t row = 0; row < count; row += batch) {
        scatter task = {.output = output->data,
                        .updates = updates + (row * width * element),
                        .ids = (const int64_t *)ids->data + row,
                        .count = TD_MIN(batch, count - row),
                        .width = width,
                        .element = element};
        TD_TRY(td_parallel_ranges(call->job, width, band, state->scatter_columns, &task));
        TD_TRY(td_job_poll(call->job));
    }
    return TD_OK;
}

static const td_kernel kernels[] = {
    {"Gather", TD_ALL_DTYPES, run_gather, TD_PREPARE(prepare_gather, gather)},
    {"ElementIds", TD_INDICES, run_element_ids, TD_PREPARE(prepare_element_ids, id_task)},
    {"TupleIds", TD_INDICES, run_tuple_ids, TD_PREPARE(prepare_tuple_ids, id_task)},
    {"ScatterRows", TD_ALL_DTYPES, run_scatter_rows,
     TD_PREPARE(prepare_scatter_rows, scatter_state)},
};
TD_REGISTER_KERNELS(kernels);
