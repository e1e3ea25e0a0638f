/* The ops of compute/ops/shape/strided.h, Gather, and the ids of compute/ops/shape/index.h. */
#include "compute/cuda/kernels/kernel.h"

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

static td_status run_move(td_call *call) {
    return td_cuda_move(call, td_elements_of(td_output(call, 0)), td_elements_of(td_input(call, 0)),
                        td_strided_of(call));
}

static td_status run_write(td_call *call) {
    TD_TRY(td_cuda_fill(call, td_output(call, 0), td_elements_of(td_input(call, 1)).data));
    return run_move(call);
}

static td_status run_concat(td_call *call) {
    int64_t start = 0;
    for (size_t i = 0; i < call->input_count; i++)
        TD_TRY(td_cuda_move(call, td_elements_of(td_output(call, 0)),
                            td_elements_of(td_input(call, i)),
                            td_strided_of_part(call, i, &start)));
    return TD_OK;
}

static td_status run_gather(td_call *call) {
    const td_tensor *data = td_input(call, 0), *indices = td_input(call, 1);
    const td_shape *shape = &data->shape;
    int axis = 0;
    TD_TRY(td_axis_resolve(td_attr_int(call->attrs, "axis"), shape->rank, &axis, call->error));
    int64_t row_bytes =
        td_shape_product(shape, axis + 1, shape->rank) * (int64_t)td_dtype_size(data->dtype);
    td_gather_work work = {td_output(call, 0)->data,     data->data,
                           td_elements_of(indices),      .outer = td_shape_product(shape, 0, axis),
                           .height = shape->sizes[axis], .count = td_tensor_count(indices),
                           .alarm = td_alarm_for(call)};
    work.unit = widest_unit((uintptr_t)work.to | (uintptr_t)work.from | (uint64_t)row_bytes);
    work.width = row_bytes / work.unit;
    TD_LAUNCH(call, td_launch_gather, &work);
    return TD_OK;
}

/* Axes [first, end) of the attribute `shape` are indexed, and the ids' own positions give the
 * others: all of them for an element's, and those before for a tuple's. */
static td_status find_ids(td_call *call, int first, int end, int placed, bool from_end) {
    td_tensor *ids = td_output(call, 0);
    td_ints sizes = td_attr_ints(call->attrs, "shape");
    int64_t strides[TD_MAX_RANK] = {0}, stride = 1;
    for (size_t axis = sizes.count; axis-- > 0; stride *= sizes.items[axis])
        strides[axis] = stride;
    td_ids_work work = {ids->data, td_elements_of(td_input(call, 0)), .from_end = from_end,
                        .alarm = td_alarm_for(call)};
    for (int axis = 0; axis < ids->shape.rank; axis++)
        td_grid_append(&work.places, ids->shape.sizes[axis],
                       axis < placed && (axis < first || axis >= end) ? strides[axis] : 0, 0, 0);
    for (int axis = first; axis < end; axis++)
        td_grid_append(&work.tuple, sizes.items[axis], strides[axis], 0, 0);
    TD_LAUNCH(call, td_launch_ids, &work);
    return TD_OK;
}

static td_status run_element_ids(td_call *call) {
    int axis = (int)td_attr_int(call->attrs, "axis");
    return find_ids(call, axis, axis + 1, TD_MAX_RANK, td_attr_int(call->attrs, "from_end"));
}

static td_status run_tuple_ids(td_call *call) {
    int batch = (int)td_attr_int(call->attrs, "batch_dims");
    return find_ids(call, batch, (int)td_attr_ints(call->attrs, "shape").count, batch, true);
}

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("Transpose", TD_ALL_DTYPES, run_move),
    TD_CUDA_KERNEL("Expand", TD_ALL_DTYPES, run_move),
    TD_CUDA_KERNEL("StridedRead", TD_ALL_DTYPES, run_move),
    TD_CUDA_KERNEL("StridedWrite", TD_ALL_DTYPES, run_write),
    TD_CUDA_KERNEL("Concat", TD_ALL_DTYPES, run_concat),
    TD_CUDA_KERNEL("Gather", TD_ALL_DTYPES, run_gather),
    TD_CUDA_KERNEL("ElementIds", TD_INDICES, run_element_ids),
    TD_CUDA_KERNEL("TupleIds", TD_INDICES, run_tuple_ids),
};
TD_REGISTER_CUDA_KERNELS(kernels);
