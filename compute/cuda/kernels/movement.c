/* The ops of compute/ops/shape/strided.h, Gather, and the ids of compute/ops/shape/index.h. */
#include "compute/cuda/kernels/kernel.h"
#include "compute/cuda/kernels/operand_range.h"

#define WIDEST_UNIT 16

/* The widest power of two that divides all the addresses and byte counts in `bits`. */
static int widest_unit(uint64_t bits) {
    return 1 << __builtin_ctzll(bits | WIDEST_UNIT);
}

td_status td_cuda_move(td_call *call, td_elements to, td_elements from, td_strided copy) {
    if (td_shape_count(&copy.shape) == 0)
        return TD_OK;
    td_strided_simplify(&copy);
    int64_t size = (int64_t)td_dtype_size(to.dtype);
    td_move_work work = {td_elements_from(to, copy.to.offset).data,
                         td_elements_from(from, copy.from.offset).data};
    /* Adjacent elements make a run, which moves in wider units, if their sources are adjacent too
     * or are all one element. */
    int rank = copy.shape.rank;
    bool is_adjacent = rank > 0 && copy.to.strides[rank - 1] == 1;
    bool repeats = is_adjacent && copy.from.strides[rank - 1] == 0;
    int64_t run = size;
    if (repeats || (is_adjacent && copy.from.strides[rank - 1] == 1))
        run *= copy.shape.sizes[--rank];
    uint64_t to_bits = (uintptr_t)work.to | (uint64_t)run, from_bits = (uintptr_t)work.from;
    for (int axis = 0; axis < rank; axis++) {
        to_bits |= (uint64_t)(copy.to.strides[axis] * size);
        from_bits |= (uint64_t)(copy.from.strides[axis] * size);
    }
    work.unit = widest_unit(repeats ? to_bits : to_bits | from_bits);
    work.from_unit = repeats ? (int)size : work.unit;
    for (int axis = 0; axis < rank; axis++)
        td_grid_append(&work.grid, copy.shape.sizes[axis], copy.to.strides[axis] * size / work.unit,
                       copy.from.strides[axis] * size / work.from_unit, 0);
    if (run > work.unit)
        td_grid_append(&work.grid, run / work.unit, 1, !repeats, 0);
    TD_LAUNCH(call, td_launch_move, &work);
    return TD_OK;
}

td_status td_cuda_fill(td_call *call, td_tensor *tensor, const void *element) {
    return td_cuda_move(call, td_elements_of(tensor), (td_elements){(void *)element, tensor->dtype},
                        (td_strided){TD_SHAPE(td_tensor_count(tensor)), .to.strides = {1}});
}

static td_status prepare_move(td_call *call, void *state) {
    td_strided *copy = state;
    *copy = td_strided_of(call);
    return TD_OK;
}

static td_status run_move(td_call *call) {
    const td_strided *copy = call->state;
    return td_cuda_move(call, td_elements_of(td_output(call, 0)), td_elements_of(td_input(call, 0)),
                        *copy);
}

static td_status run_write(td_call *call) {
    TD_TRY(td_cuda_fill(call, td_output(call, 0), td_elements_of(td_input(call, 1)).data));
    return run_move(call);
}

static td_status prepare_concat(td_call *call, void *axis) {
    return td_axis_resolve(td_attr_int(call->attrs, "axis"), td_output(call, 0)->shape.rank, axis,
                           call->error);
}

static td_status run_concat(td_call *call) {
    const int *axis = call->state;
    const td_tensor *whole = td_output(call, 0);
    int64_t start = 0;
    for (size_t i = 0; i < call->input_count; i++)
        TD_TRY(td_cuda_move(call, td_elements_of(whole), td_elements_of(td_input(call, i)),
                            td_strided_of_part(call, i, *axis, &start)));
    return TD_OK;
}

/* The data is seen as [outer, height] rows. */
typedef struct {
    int64_t outer, height, row_bytes;
    td_integer_range indices;
} gather_state;

static td_status prepare_gather(td_call *call, void *state) {
    const td_tensor *data = td_input(call, 0);
    const td_shape *shape = &data->shape;
    int axis = 0;
    TD_TRY(td_axis_resolve(td_attr_int(call->attrs, "axis"), shape->rank, &axis, call->error));
    int64_t row_length = td_shape_product(shape, axis + 1, shape->rank);
    *(gather_state *)state =
        (gather_state){.outer = td_shape_product(shape, 0, axis),
                       .height = shape->sizes[axis],
                       .row_bytes = row_length * (int64_t)td_dtype_size(data->dtype),
                       .indices = td_range_from_producer(call, 1)};
    return TD_OK;
}

static td_status run_gather(td_call *call) {
    const gather_state *state = call->state;
    const td_tensor *indices = td_input(call, 1);
    td_integer_range range = td_range_of_input(call, 1, state->indices);
    td_gather_work work = {
        .to = td_output(call, 0)->data,
        .from = td_input(call, 0)->data,
        .indices = td_elements_of(indices),
        .outer = state->outer,
        .height = state->height,
        .count = td_tensor_count(indices),
        .errors = td_error_sink_unless(call, td_range_fits_axis(range, state->height, true))};
    work.unit = widest_unit((uintptr_t)work.to | (uintptr_t)work.from | (uint64_t)state->row_bytes);
    work.width = state->row_bytes / work.unit;
    TD_LAUNCH(call, td_launch_gather, &work);
    return TD_OK;
}

typedef struct {
    td_ids_work work;      /* without its operands */
    int64_t shortest_axis; /* of those that are indexed */
    td_integer_range indices;
} ids_state;

/* Axes [first, end) of the attribute `shape` are indexed. Along the others before `placed`, an id
 * takes its own position: that is all others for an element's id, and the batch for a tuple's. */
static void prepare_ids(td_call *call, int first, int end, int placed, ids_state *state) {
    const td_shape *ids = &td_output(call, 0)->shape;
    td_ints sizes = td_attr_ints(call->attrs, "shape");
    int64_t strides[TD_MAX_RANK] = {0}, stride = 1;
    for (int axis = (int)sizes.count - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride *= sizes.items[axis];
    }
    for (int axis = 0; axis < ids->rank; axis++) {
        bool is_placed = axis < placed && (axis < first || axis >= end);
        td_grid_append(&state->work.places, ids->sizes[axis], is_placed ? strides[axis] : 0, 0, 0);
    }
    state->shortest_axis = INT64_MAX;
    for (int axis = first; axis < end; axis++) {
        td_grid_append(&state->work.tuple, sizes.items[axis], strides[axis], 0, 0);
        state->shortest_axis = TD_MIN(state->shortest_axis, sizes.items[axis]);
    }
    state->indices = td_range_from_producer(call, 0);
}

static td_status prepare_element_ids(td_call *call, void *memory) {
    ids_state *state = memory;
    int axis = (int)td_attr_int(call->attrs, "axis");
    prepare_ids(call, axis, axis + 1, TD_MAX_RANK, state);
    state->work.from_end = td_attr_int(call->attrs, "from_end");
    return TD_OK;
}

static td_status prepare_tuple_ids(td_call *call, void *memory) {
    ids_state *state = memory;
    int batch = (int)td_attr_int(call->attrs, "batch_dims");
    prepare_ids(call, batch, (int)td_attr_ints(call->attrs, "shape").count, batch, state);
    state->work.from_end = true;
    return TD_OK;
}

static td_status run_ids(td_call *call) {
    const ids_state *state = call->state;
    td_integer_range range = td_range_of_input(call, 0, state->indices);
    td_ids_work work = state->work;
    work.ids = td_output(call, 0)->data;
    work.indices = td_elements_of(td_input(call, 0));
    work.errors =
        td_error_sink_unless(call, td_range_fits_axis(range, state->shortest_axis, work.from_end));
    TD_LAUNCH(call, td_launch_ids, &work);
    return TD_OK;
}

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("Transpose", TD_ALL_DTYPES, run_move, TD_PREPARE(prepare_move, td_strided)),
    TD_CUDA_KERNEL("Expand", TD_ALL_DTYPES, run_move, TD_PREPARE(prepare_move, td_strided)),
    TD_CUDA_KERNEL("StridedRead", TD_ALL_DTYPES, run_move, TD_PREPARE(prepare_move, td_strided)),
    TD_CUDA_KERNEL("StridedWrite", TD_ALL_DTYPES, run_write, TD_PREPARE(prepare_move, td_strided)),
    TD_CUDA_KERNEL("Concat", TD_ALL_DTYPES, run_concat, TD_PREPARE(prepare_concat, int)),
    TD_CUDA_KERNEL("Gather", TD_ALL_DTYPES, run_gather, TD_PREPARE(prepare_gather, gather_state)),
    TD_CUDA_KERNEL("ElementIds", TD_INDICES, run_ids, TD_PREPARE(prepare_element_ids, ids_state)),
    TD_CUDA_KERNEL("TupleIds", TD_INDICES, run_ids, TD_PREPARE(prepare_tuple_ids, ids_state)),
};
TD_REGISTER_CUDA_KERNELS(kernels);
