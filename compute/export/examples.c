/* Finds the dtype and rank of a node's outputs. ONNX needs them for the outputs of a graph, and
 * they decide some lowerings and opsets.
 *
 * The ops' own rules are asked, by emitting the node on its inputs' examples. Where a size depends
 * on data, the data is made up as well. Made-up sizes need not fit each other, so if the node
 * refuses them, it is tried again with every size 1, and then with more axes, in case a rank was
 * guessed too low. If that fails too, the outputs are taken to be like the inputs. */
#include "compute/export/exporter.h"

#include <string.h>

/* An operand that gives a shape, pads or splits keeps its length, if it is no longer than this. */
#define LONGEST_LIST 4096

typedef struct {
    const td_export_node *node;
    bool has_unit_sizes;
    int least_rank; /* of the operands that have unit sizes and are not fixed */
    td_value **results;
    bool has_made_up_operand;
} attempt;

static td_shape with_unit_sizes(td_shape shape) {
    for (int axis = 0; axis < shape.rank; axis++)
        shape.sizes[axis] = 1;
    return shape;
}

/* For an operand whose elements decide a size: distinct axes, or else ones. */
static td_value *made_up_elements(td_builder *builder, const td_value *example, bool is_axes) {
    bool is_list = example->shape.rank == 1 && example->shape.sizes[0] <= LONGEST_LIST;
    td_shape shape = is_list ? example->shape : with_unit_sizes(example->shape);
    size_t count = (size_t)td_shape_count(&shape);
    int64_t *numbers = td_build_alloc(builder, count, sizeof *numbers);
    void *elements = td_build_alloc(builder, count, td_dtype_size(example->dtype));
    for (size_t i = 0; i < count; i++)
        numbers[i] = is_axes ? (int64_t)i : 1;
    td_convert(elements, example->dtype, numbers, TD_INT64, count);
    return td_constant_data(builder, example->dtype, shape, elements);
}

static td_value *operand_at(td_builder *builder, const attempt *trial, size_t position) {
    const td_export_node *node = trial->node;
    if (!node->inputs[position])
        return NULL;
    td_value *example = node->inputs[position]->example;
    const td_slot *slots = node->op->inputs;
    const td_slot *slot = &slots[td_slot_of(slots, node->input_count, position)];
    if (slot->flags & TD_SIZING) {
        bool is_axes = td_is_one_of(slot->name, "axes|axis");
        bool is_kept = example->constant && (is_axes || !trial->has_unit_sizes);
        return is_kept ? example : made_up_elements(builder, example, is_axes);
    }
    if (!trial->has_unit_sizes)
        return example;
    td_shape shape = example->shape;
    if (!node->inputs[position]->is_fixed)
        shape.rank = TD_MAX(shape.rank, trial->least_rank);
    return td_parameter(builder,
                        &(td_tensor){.dtype = example->dtype, .shape = with_unit_sizes(shape)});
}

static void emit_examples(td_builder *builder, void *context) {
    attempt *trial = context;
    const td_export_node *node = trial->node;
    td_value **operands = td_build_alloc(builder, node->input_count, sizeof(td_value *));
    for (size_t i = 0; i < node->input_count; i++) {
        const td_export_value *input = node->inputs[i];
        operands[i] = operand_at(builder, trial, i);
        trial->has_made_up_operand |= input && !(input->is_fixed && operands[i] == input->example);
    }
    td_value **wanted = td_build_alloc(builder, node->output_count + TD_MAX_SLOTS, sizeof(void *));
    size_t output_count = 0;
    td_build_check(builder, td_positions_for(node->op->outputs, "output", node->output_count,
                                             &output_count, builder->error));
    td_value present = {0}; /* Of a pattern's outputs, only their presence counts. */
    for (size_t i = 0; i < output_count; i++) {
        const td_slot *slot = &node->op->outputs[td_slot_of(node->op->outputs, output_count, i)];
        bool is_given = i < node->output_count && node->outputs[i];
        wanted[i] = is_given || !(slot->flags & TD_OPTIONAL) ? &present : NULL;
    }
    td_node pattern = {.op = node->op,
                       .attrs = node->attrs,
                       .input_count = node->input_count,
                       .outputs = wanted,
                       .output_count = output_count};
    td_emit_again(builder, &pattern, operands, trial->results);
}

static bool ask_the_op(td_exporter *x, const td_export_node *node, bool has_unit_sizes,
                       int least_rank) {
    td_builder *builder = &x->builder;
    attempt trial = {node, has_unit_sizes, least_rank,
                     td_build_alloc(builder, node->output_count + TD_MAX_SLOTS, sizeof(void *))};
    td_status status = td_build(builder, emit_examples, &trial);
    if (status == TD_RESOURCE_EXHAUSTED || status == TD_CANCELLED || status == TD_DEADLINE_EXCEEDED)
        td_build_abort(builder, status);
    if (status != TD_OK)
        return false;
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i] && !(trial.results[i] && trial.results[i]->sized))
            return false;
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i]) {
            node->outputs[i]->example = trial.results[i];
            node->outputs[i]->is_fixed = !trial.has_made_up_operand;
        }
    return true;
}

/* ---- Without the op's rules ---- */

typedef struct {
    td_dtype dtype;
    td_shape shape;
    bool is_array;
} value_type;

static value_type type_of(const td_export_value *value) {
    return (value_type){td_export_dtype(value), value->example->shape, value->is_array};
}

static value_type with_rank(value_type type, int rank, bool is_array) {
    td_shape shape = {.rank = TD_MIN(TD_MAX(rank, 0), TD_MAX_RANK)};
    return (value_type){type.dtype, with_unit_sizes(shape), is_array};
}

/* The dtype of the op's main input, and the highest rank of any. */
static value_type like_inputs(const td_export_node *node) {
    value_type type = {TD_FLOAT32};
    td_span main = td_slot_span(node->op->inputs, node->input_count, node->op->dtype_slot);
    if (node->input_count > 0 && main.count > 0 && node->inputs[main.first])
        type = type_of(node->inputs[main.first]);
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && td_export_rank(node->inputs[i]) > type.shape.rank)
            type.shape = node->inputs[i]->example->shape;
    return type;
}

/* The first rows are for the ops that have no shape rule, as they make their own outputs. */
static value_type guess_type(const td_export_node *node) {
    value_type type = like_inputs(node);
    int rank = type.shape.rank;
    if (td_export_is(node, "SequenceEmpty")) {
        td_dtype dtype = td_dtype_from_onnx(td_attr_int_or(node->attrs, "dtype", 0));
        return (value_type){dtype == TD_NO_DTYPE ? TD_FLOAT32 : dtype, .is_array = true};
    }
    if (td_export_is(node, "SequenceConstruct|SequenceInsert"))
        return (value_type){type.dtype, type.shape, true};
    if (td_export_is(node, "SplitToSequence")) {
        bool drops_axis = !node->inputs[1] && !td_attr_int(node->attrs, "keepdims");
        return with_rank(type, rank - drops_axis, true);
    }
    if (td_export_is(node, "SequenceAt"))
        return (value_type){type.dtype, type.shape};
    if (td_export_is(node, "ConcatFromSequence"))
        return with_rank(type, rank + (td_attr_int(node->attrs, "new_axis") != 0), false);
    if (td_export_is(node, "SequenceLength"))
        return (value_type){TD_INT64};
    if (td_export_is(node, "OptionalHasElement"))
        return (value_type){TD_BOOL};
    if (td_export_is(node, "NonMaxSuppression"))
        return (value_type){TD_INT64, TD_SHAPE(1, 3)};
    if (td_export_is(node, "ConvInteger"))
        return (value_type){TD_INT32, type.shape};
    if (td_export_is(node, "AffineGrid"))
        return with_rank(type, (int)TD_MIN(td_shape_count(&node->inputs[1]->example->shape), 5),
                         false);
    return type;
}

static bool has_array_input(const td_export_node *node) {
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && node->inputs[i]->is_array)
            return true;
    return false;
}

void td_export_find_examples(td_exporter *x, const td_export_node *node) {
    bool has_rules = !node->op->run && !(node->op->flags & TD_OP_LATE) && !has_array_input(node);
    if (has_rules && ask_the_op(x, node, false, 0))
        return;
    for (int rank = 0; has_rules && rank <= TD_MAX_RANK; rank++)
        if (ask_the_op(x, node, true, rank))
            return;
    value_type type = guess_type(node);
    for (size_t i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        td_dtype dtype = i > 0 && td_export_is(node, "MaxPool") ? TD_INT64 : type.dtype;
        node->outputs[i]->example = td_export_new_value(x, dtype, type.shape)->example;
        node->outputs[i]->is_array = type.is_array;
    }
}
