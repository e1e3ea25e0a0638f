/* The gradients of ONNX's sequence ops; see sequence_gradient.h. Each op has already run on these
 * operands, so its positions and sizes are in range. */
#include "compute/autograd/backward_rule.h"
#include "compute/autograd/sequence_gradient.h"
#include "compute/exec/eager.h"
#include "compute/plan/argument.h"

#include <string.h>

static td_tensor **new_list(td_job *job, size_t count) {
    return (td_tensor **)td_alloc_zeroed(job->account, count, sizeof(td_tensor *), &job->error);
}

/* The position that an operand gives, or `otherwise` if it is absent. */
static td_status read_position(td_job *job, const td_computation *computation, size_t operand,
                               size_t otherwise, size_t *position) {
    td_tensor *given = computation->operands[operand], *readable = NULL;
    *position = otherwise;
    if (!given)
        return TD_OK;
    TD_TRY(td_dense_on_host(job, given, TD_INT64, td_dense_shape(given), &readable));
    int64_t index = td_tensor_int(readable, 0);
    td_tensor_release(readable);
    *position = (size_t)(index < 0 ? index + (int64_t)computation->operands[0]->item_count : index);
    return TD_OK;
}

/* Gives an operand the gradient of the item that it became. */
static td_status take_item(td_job *job, const td_computation *computation, size_t operand,
                           td_tensor *item_gradient, td_tensor **gradients) {
    if (!item_gradient || !td_takes_gradient(computation, operand))
        return TD_OK;
    const td_tensor *value = computation->operands[operand];
    return td_dense_on_host(job, item_gradient, value->dtype, td_dense_shape(value),
                            &gradients[operand]);
}

static td_status construct_backward(td_job *job, const td_computation *computation,
                                    td_tensor *const *seeds, td_tensor **gradients) {
    for (size_t i = 0; i < computation->operand_count; i++)
        TD_TRY(take_item(job, computation, i, td_gradient_of_item(seeds[0], i), gradients));
    return TD_OK;
}

/* The gradient of a sequence from that of one with an item more or less at `position`. */
static td_status shift_items(td_job *job, const td_tensor *sequence, const td_tensor *seed,
                             size_t position, bool was_inserted, td_tensor **gradient) {
    td_tensor **items = new_list(job, sequence->item_count);
    if (!items)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < sequence->item_count; i++) {
        if (i < position)
            items[i] = td_gradient_of_item(seed, i);
        else if (was_inserted || i > position)
            items[i] = td_gradient_of_item(seed, was_inserted ? i + 1 : i - 1);
    }
    td_status status =
        td_sequence_gradient(job, sequence->dtype, 0, items, sequence->item_count, gradient);
    td_free((void *)items);
    return status;
}

static td_status insert_backward(td_job *job, const td_computation *computation,
                                 td_tensor *const *seeds, td_tensor **gradients) {
    const td_tensor *sequence = computation->operands[0];
    size_t position = 0;
    TD_TRY(read_position(job, computation, 2, sequence->item_count, &position));
    TD_TRY(take_item(job, computation, 1, td_gradient_of_item(seeds[0], position), gradients));
    if (!td_takes_gradient(computation, 0))
        return TD_OK;
    if (position == sequence->item_count)
        return td_gradient_of_first_items(job, seeds[0], position, &gradients[0]);
    return shift_items(job, sequence, seeds[0], position, true, &gradients[0]);
}

static td_status erase_backward(td_job *job, const td_computation *computation,
                                td_tensor *const *seeds, td_tensor **gradients) {
    const td_tensor *sequence = computation->operands[0];
    size_t position = 0;
    TD_TRY(read_position(job, computation, 1, sequence->item_count - 1, &position));
    return shift_items(job, sequence, seeds[0], position, false, &gradients[0]);
}

static td_status at_backward(td_job *job, const td_computation *computation,
                             td_tensor *const *seeds, td_tensor **gradients) {
    size_t position = 0;
    TD_TRY(read_position(job, computation, 1, 0, &position));
    return td_sequence_gradient(job, computation->operands[0]->dtype, position, seeds, 1,
                                &gradients[0]);
}

/* Each part's gradient, or zeros. */
static td_status list_part_gradients(td_job *job, const td_tensor *parts, const td_tensor *seed,
                                     td_tensor **items) {
    for (size_t i = 0; i < parts->item_count; i++) {
        items[i] = td_tensor_retain(td_gradient_of_item(seed, i));
        if (items[i])
            continue;
        TD_TRY(td_tensor_create(job, seed->dtype, &parts->items[i]->shape, &items[i]));
        memset(items[i]->data, 0, td_tensor_bytes(items[i]));
    }
    return TD_OK;
}

static td_status join_part_gradients(td_job *job, const td_computation *computation,
                                     const td_tensor *parts, const td_tensor *seed,
                                     td_tensor **gradients) {
    td_tensor **items = new_list(job, parts->item_count), *all = NULL, *joined = NULL;
    if (!items)
        return TD_RESOURCE_EXHAUSTED;
    bool lost_axis = parts->items[0]->shape.rank < computation->operands[0]->shape.rank;
    const td_attr *attrs =
        TD_ATTRS(*td_attr_get(computation->node->attrs, "axis"), TD_INT("new_axis", lost_axis));
    td_status status = list_part_gradients(job, parts, seed, items);
    if (status == TD_OK)
        status = td_tensor_array(job, seed->dtype, items, parts->item_count, &all);
    if (status == TD_OK)
        status = td_op_run(job, "ConcatFromSequence", attrs, &all, 1, &joined);
    if (status == TD_OK)
        status = take_item(job, computation, 0, joined, gradients);
    td_tensor_release(joined);
    td_tensor_release(all);
    td_tensors_release(items, parts->item_count);
    td_free((void *)items);
    return status;
}

/* The op runs again, to tell the shapes of the parts that have no gradient. */
static td_status split_backward(td_job *job, const td_computation *computation,
                                td_tensor *const *seeds, td_tensor **gradients) {
    td_tensor *parts = NULL;
    TD_TRY(
        td_node_run(job, computation->node, computation->operands, &(td_eager_options){0}, &parts));
    td_status status = TD_OK;
    if (parts->item_count > 0)
        status = join_part_gradients(job, computation, parts, seeds[0], gradients);
    td_tensor_release(parts);
    return status;
}

/* The sizes of a sequence's items along an axis, as an int64 list. */
static td_status list_sizes(td_job *job, const td_tensor *sequence, int64_t axis,
                            td_tensor **sizes) {
    TD_TRY(td_tensor_create(job, TD_INT64, &TD_SHAPE((int64_t)sequence->item_count), sizes));
    for (size_t i = 0; i < sequence->item_count; i++) {
        const td_shape *shape = &sequence->items[i]->shape;
        ((int64_t *)(*sizes)->data)[i] = shape->sizes[axis < 0 ? axis + shape->rank : axis];
    }
    return TD_OK;
}

static td_status concat_backward(td_job *job, const td_computation *computation,
                                 td_tensor *const *seeds, td_tensor **gradients) {
    const td_tensor *sequence = computation->operands[0];
    int64_t axis = td_attr_int(computation->node->attrs, "axis");
    bool stacks = td_attr_int(computation->node->attrs, "new_axis");
    td_tensor *operands[] = {seeds[0], NULL}, *parts = NULL;
    if (!stacks)
        TD_TRY(list_sizes(job, sequence, axis, &operands[1]));
    const td_attr *attrs = TD_ATTRS(TD_INT("axis", axis), TD_INT("keepdims", !stacks));
    td_status status = td_op_run(job, "SplitToSequence", attrs, operands, 2, &parts);
    if (status == TD_OK)
        status = td_sequence_gradient(job, sequence->dtype, 0, parts->items, parts->item_count,
                                      &gradients[0]);
    td_tensor_release(parts);
    td_tensor_release(operands[1]);
    return status;
}

static const td_backward_rule rules[] = {
    {"SequenceConstruct", construct_backward}, {"SequenceInsert", insert_backward},
    {"SequenceErase", erase_backward},         {"SequenceAt", at_backward},
    {"SplitToSequence", split_backward},       {"ConcatFromSequence", concat_backward},
};
TD_REGISTER_BACKWARD_RULES(rules);
