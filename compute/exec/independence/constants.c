/* Relates values that are computed from sizes alone, by looking at their elements. */
#include "compute/core/kernel.h"
#include "compute/exec/independence/twin.h"
#include "compute/graph/builder/driver.h"

#include <assert.h>
#include <string.h>

/* For indices that were too large to be folded as they were emitted. */
#define MOST_EVALUATED_ELEMENTS ((int64_t)1 << 21)
#define MOST_EVALUATED_DEPTH 32

static bool is_plain_constant(const td_value *value) {
    const td_tensor *constant = value->constant;
    return constant && constant->kind == TD_DENSE && td_host_can_read(constant);
}

static bool has_same_bytes(const td_tensor *a, size_t a_offset, const td_tensor *b, size_t b_offset,
                           size_t bytes) {
    return bytes == 0 ||
           memcmp((const char *)a->data + a_offset, (const char *)b->data + b_offset, bytes) == 0;
}

/* Whether `joined` is a copy of `alone` for each row, along that axis. */
static bool repeats(const td_tensor *alone, const td_tensor *joined, int axis, int64_t rows) {
    size_t outer_count = (size_t)td_shape_product(&alone->shape, 0, axis);
    size_t block = (size_t)td_shape_product(&alone->shape, axis, alone->shape.rank) *
                   td_dtype_size(alone->dtype);
    for (size_t outer = 0; outer < outer_count && block > 0; outer++)
        for (size_t row = 0; row < (size_t)rows; row++)
            if (!has_same_bytes(alone, outer * block, joined,
                                ((outer * (size_t)rows) + row) * block, block))
                return false;
    return true;
}

void td_relate_by_elements(int64_t rows, td_twin *output) {
    if (!is_plain_constant(output->alone) || !is_plain_constant(output->joined))
        return;
    const td_tensor *alone = output->alone->constant, *joined = output->joined->constant;
    int axis = td_stacking_axis(output, rows);
    if (td_twin_shapes_agree(output) && has_same_bytes(alone, 0, joined, 0, td_tensor_bytes(alone)))
        output->relation = TD_SHARED;
    else if (axis != TD_NO_AXIS && repeats(alone, joined, axis, rows))
        td_stack_whole(output, axis);
}

/* Makes the value a constant, if it is computed from constants alone. */
static bool evaluate(td_builder *builder, td_value *value, int depth) {
    if (value->constant)
        return is_plain_constant(value);
    const td_node *node = value->producer;
    if (!node || depth > MOST_EVALUATED_DEPTH || node->output_count != 1 || !value->sized ||
        !td_node_is_static(node) || td_shape_count(&value->shape) > MOST_EVALUATED_ELEMENTS)
        return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !evaluate(builder, node->inputs[i], depth + 1))
            return false;

    td_tensor *result = NULL;
    if (node->op->flags & TD_OP_VIEW) {
        assert(node->inputs[0]);
        td_build_check(builder, td_tensor_view(builder->job, node->inputs[0]->constant,
                                               &value->shape, &result));
    } else {
        const td_kernel *kernel = NULL;
        td_call call = td_node_call(builder, node);
        td_target cpu = td_cpu_target(builder->target.variant);
        td_build_check(builder, td_target_choose_kernel(&cpu, &call, &kernel));
        td_build_check(builder, td_kernel_run_allocating(kernel, &call, &result));
    }
    td_builder_hold(builder, result);
    value->constant = result;
    return true;
}

/* Indices into stacked data. Each is a tuple of `width` places, on the axes from `first_axis` on.
 */
typedef struct {
    const td_twin *data;
    const td_tensor *alone, *joined;
    int first_axis;
    int64_t width, rows;
} lookup;

/* Whether two places, given by where they lie among the indices, are the same element of a row. */
static bool is_same_place(const lookup *of, int64_t alone_at, int64_t joined_at, int64_t row) {
    const td_twin *data = of->data;
    int axis = of->first_axis + (int)(alone_at % of->width);
    int64_t size = data->alone->shape.sizes[axis];
    int64_t alone = td_tensor_int(of->alone, alone_at);
    int64_t joined = td_tensor_int(of->joined, joined_at);
    if (alone < 0)
        alone += size;
    if (joined < 0)
        joined += data->joined->shape.sizes[axis];
    if (alone < 0 || alone >= size)
        return false;
    if (axis != data->axis)
        return joined == alone;
    return joined == (((alone / data->run * of->rows) + row) * data->run) + (alone % data->run);
}

/* `stacked_axis` is the axis of the indices along which each row has a block of them. */
static bool leads_each_row_to_itself(const lookup *of, int stacked_axis) {
    const td_shape *shape = &of->alone->shape;
    int64_t block = td_shape_product(shape, stacked_axis, shape->rank);
    for (int64_t at = 0; at < td_tensor_count(of->joined); at++) {
        int64_t outer = at / block / of->rows, row = at / block % of->rows;
        if (!is_same_place(of, (outer * block) + (at % block), at, row))
            return false;
    }
    return true;
}

void td_relate_by_indices(const td_twin_node *site, td_twin *output) {
    const td_node *node = site->node;
    bool takes_tuples = td_node_is(node, "GatherND");
    if (!takes_tuples && !td_node_is(node, "Gather"))
        return;
    const td_twin *data = &site->inputs[0], *indices = &site->inputs[1];
    int index_axis = td_stacking_axis(indices, site->rows);
    int output_axis = td_stacking_axis(output, site->rows);
    if (data->relation != TD_STACKED || index_axis == TD_NO_AXIS || output_axis == TD_NO_AXIS)
        return;

    const td_shape *shape = &indices->alone->shape;
    lookup of = {data, .width = 1, .rows = site->rows};
    of.first_axis = (int)td_attr_int(node->attrs, takes_tuples ? "batch_dims" : "axis");
    if (of.first_axis < 0)
        of.first_axis += data->alone->shape.rank;
    if (takes_tuples)
        of.width = shape->sizes[shape->rank - 1];
    bool picks_rows = of.first_axis <= data->axis && data->axis < of.first_axis + of.width;
    bool keeps_tuples_whole = !takes_tuples || index_axis < shape->rank - 1;
    if (!picks_rows || !keeps_tuples_whole || !evaluate(site->builder, indices->alone, 0) ||
        !evaluate(site->builder, indices->joined, 0))
        return;
    of.alone = indices->alone->constant;
    of.joined = indices->joined->constant;
    if (leads_each_row_to_itself(&of, index_axis))
        td_stack_whole(output, output_axis);
}
