/* The two methods of the proof (proof.c) that look at elements, for values that are computed from
 * sizes alone. One compares the two forms of a constant. The other serves a Gather that picks along
 * the stacked axis, as x[arange(rows), i] does: it evaluates the indices in both runs, and checks
 * that in the batch each row's indices point to that row's own elements. */
#include "compute/core/kernel.h"
#include "compute/exec/independence/pair.h"
#include "compute/graph/builder/driver.h"

#include <assert.h>
#include <string.h>

/* For indices that were too large to be folded as they were emitted. */
#define MAX_EVALUATED_ELEMENTS ((int64_t)1 << 21)
#define MAX_EVALUATED_DEPTH 32

static bool is_plain_constant(const td_value *value) {
    const td_tensor *constant = value->constant;
    return constant && constant->kind == TD_DENSE && td_host_can_read(constant);
}

static bool has_same_bytes(const td_tensor *a, size_t a_offset, const td_tensor *b, size_t b_offset,
                           size_t bytes) {
    return bytes == 0 ||
           memcmp((const char *)a->data + a_offset, (const char *)b->data + b_offset, bytes) == 0;
}

/* Whether `batched` is a copy of `alone` for each row, along that axis. */
static bool is_repeated_per_row(const td_tensor *alone, const td_tensor *batched, int axis,
                                int64_t rows) {
    if (td_dtype_in(alone->dtype, TD_NIBBLES))
        return false;
    size_t outer_count = (size_t)td_shape_product(&alone->shape, 0, axis);
    size_t block = (size_t)td_shape_product(&alone->shape, axis, alone->shape.rank) *
                   td_dtype_size(alone->dtype);
    for (size_t outer = 0; outer < outer_count && block > 0; outer++)
        for (size_t row = 0; row < (size_t)rows; row++)
            if (!has_same_bytes(alone, outer * block, batched,
                                ((outer * (size_t)rows) + row) * block, block))
                return false;
    return true;
}

void td_relate_by_elements(int64_t rows, td_pair *output) {
    if (!is_plain_constant(output->alone) || !is_plain_constant(output->batched))
        return;
    const td_tensor *alone = output->alone->constant, *batched = output->batched->constant;
    int axis = td_stacking_axis(output, rows);
    if (td_pair_shapes_agree(output) &&
        has_same_bytes(alone, 0, batched, 0, td_tensor_bytes(alone)))
        output->relation = TD_SHARED;
    else if (axis != TD_NO_AXIS && is_repeated_per_row(alone, batched, axis, rows))
        td_stack_whole(output, axis);
}

/* Makes the value a constant, if it is computed from constants alone. */
static bool evaluate(td_builder *builder, td_value *value, int depth) {
    if (value->constant)
        return is_plain_constant(value);
    const td_node *node = value->producer;
    if (!node || depth > MAX_EVALUATED_DEPTH || node->output_count != 1 || !value->sized ||
        !td_node_is_static(node) || td_shape_count(&value->shape) > MAX_EVALUATED_ELEMENTS)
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

/* Both forms of indices into stacked data, in tuples of `width` for the axes from `first_axis`. */
typedef struct {
    const td_pair *data;
    const td_tensor *alone, *batched;
    int first_axis;
    int64_t width, rows;
} gather_indices;

/* Whether the index at `batched_at` picks, from the part of the data that belongs to `row`, what
 * the index at `alone_at` picks from a row alone. */
static bool picks_same_element(const gather_indices *lookup, int64_t alone_at, int64_t batched_at,
                               int64_t row) {
    const td_pair *data = lookup->data;
    int axis = lookup->first_axis + (int)(alone_at % lookup->width);
    int64_t size = data->alone->shape.sizes[axis];
    int64_t alone = td_tensor_int(lookup->alone, alone_at);
    int64_t batched = td_tensor_int(lookup->batched, batched_at);
    if (alone < 0)
        alone += size;
    if (batched < 0)
        batched += data->batched->shape.sizes[axis];
    if (alone < 0 || alone >= size)
        return false;
    if (axis != data->axis)
        return batched == alone;
    int64_t block_in_batch = (alone / data->block * lookup->rows) + row;
    return batched == (block_in_batch * data->block) + (alone % data->block);
}

/* `stacked_axis` is the axis of the indices along which each row has a block of them. */
static bool each_row_reads_itself(const gather_indices *lookup, int stacked_axis) {
    const td_shape *shape = &lookup->alone->shape;
    int64_t block = td_shape_product(shape, stacked_axis, shape->rank);
    for (int64_t at = 0; at < td_tensor_count(lookup->batched); at++) {
        int64_t outer = at / block / lookup->rows, row = at / block % lookup->rows;
        if (!picks_same_element(lookup, (outer * block) + (at % block), at, row))
            return false;
    }
    return true;
}

void td_relate_by_indices(const td_paired_node *paired, td_pair *output) {
    const td_node *node = paired->node;
    bool takes_tuples = td_node_is(node, "GatherND");
    if (!takes_tuples && !td_node_is(node, "Gather"))
        return;
    const td_pair *data = &paired->inputs[0], *indices = &paired->inputs[1];
    int index_axis = td_stacking_axis(indices, paired->rows);
    int output_axis = td_stacking_axis(output, paired->rows);
    if (data->relation != TD_STACKED || index_axis == TD_NO_AXIS || output_axis == TD_NO_AXIS)
        return;

    const td_shape *shape = &indices->alone->shape;
    gather_indices lookup = {data, .width = 1, .rows = paired->rows};
    lookup.first_axis = (int)td_attr_int(node->attrs, takes_tuples ? "batch_dims" : "axis");
    if (lookup.first_axis < 0)
        lookup.first_axis += data->alone->shape.rank;
    if (takes_tuples)
        lookup.width = shape->sizes[shape->rank - 1];
    bool picks_rows =
        lookup.first_axis <= data->axis && data->axis < lookup.first_axis + lookup.width;
    bool keeps_tuples_whole = !takes_tuples || index_axis < shape->rank - 1;
    if (!picks_rows || !keeps_tuples_whole || !evaluate(paired->builder, indices->alone, 0) ||
        !evaluate(paired->builder, indices->batched, 0))
        return;
    lookup.alone = indices->alone->constant;
    lookup.batched = indices->batched->constant;
    if (each_row_reads_itself(&lookup, index_axis))
        td_stack_whole(output, output_axis);
}
