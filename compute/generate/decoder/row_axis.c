/* A value of shape S that follows from the inputs becomes one of shape [rows, S...]. Any other,
 * such as a weight, is shared by the rows and stays as it is. Expansions have left few kinds of op,
 * and the table at the end has a rule for each. */
#include "compute/generate/decoder/row_axis.h"

#include "compute/core/schema.h"
#include "compute/generate/decoder/trace.h"
#include "compute/graph/builder/driver.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/math/product.h"
#include "compute/ops/quantized/integer_product.h"
#include "compute/passes/strides.h"

#include <string.h>

/* A node, some of whose inputs have rows. */
typedef struct {
    td_builder *builder;
    int64_t rows;
    const td_node *node;
    td_value **inputs, **outputs; /* the copies; a rule may give the outputs any shape */
    const bool *has_rows;         /* by input */
} row_node;

/* False if it cannot give the node rows. */
typedef bool row_rule(const row_node *r);

/* `shape`, with axes of size 1 before it up to that rank, and the rows before those. */
static td_shape with_rows(td_builder *builder, int64_t rows, const td_shape *shape, int rank) {
    td_shape result = TD_SHAPE(rows);
    for (int axis = shape->rank - rank; axis < shape->rank; axis++)
        td_build_check(builder,
                       td_shape_append(&result, axis < 0 ? 1 : shape->sizes[axis], builder->error));
    td_build_check(builder, td_shape_check(&result, builder->error));
    return result;
}

static td_shape output_shape(const row_node *r) {
    const td_shape *shape = &r->node->outputs[0]->shape;
    return with_rows(r->builder, r->rows, shape, shape->rank);
}

static bool emit_with(const row_node *r, const td_attr *attrs) {
    td_emit_many(r->builder, r->node->op->name, attrs, r->inputs, r->node->input_count, r->outputs,
                 r->node->output_count);
    return true;
}

static bool only_first_has_rows(const row_node *r) {
    for (size_t i = 1; i < r->node->input_count; i++)
        if (r->has_rows[i])
            return false;
    return true;
}

/* The op's axes move up by one, unless they count from the end. */
static bool emit_with_later_axes(const row_node *r) {
    td_attr attrs[TD_MAX_ATTRS + 1] = {0};
    for (size_t i = 0; r->node->attrs && r->node->attrs[i].name; i++) {
        attrs[i] = r->node->attrs[i];
        if (attrs[i].type == TD_ATTR_INT && attrs[i].integer >= 0 &&
            td_is_one_of(attrs[i].name, "axis|axes|first|end"))
            attrs[i].integer++;
    }
    return emit_with(r, attrs);
}

/* The copy of an input, with its rows where the output has them. */
static td_value *broadcastable(const row_node *r, td_value *copy, size_t input) {
    if (!r->has_rows[input])
        return copy;
    const int rank = r->node->outputs[0]->shape.rank;
    return td_reshape(r->builder, copy,
                      with_rows(r->builder, r->rows, &r->node->inputs[input]->shape, rank));
}

/* ---- Rules ---- */

static bool elementwise(const row_node *r) {
    for (size_t i = 0; i < r->node->input_count; i++)
        r->inputs[i] = broadcastable(r, r->inputs[i], i);
    return emit_with(r, r->node->attrs);
}

static bool view(const row_node *r) {
    r->outputs[0] = r->inputs[0];
    return true;
}

static bool along_axes(const row_node *r) {
    return only_first_has_rows(r) && emit_with_later_axes(r);
}

static bool transpose(const row_node *r) {
    const int rank = r->node->inputs[0]->shape.rank;
    int64_t permutation[TD_MAX_RANK + 1] = {0};
    td_permutation_of(r->node->attrs, rank, permutation + 1);
    for (int axis = 1; axis <= rank; axis++)
        permutation[axis]++;
    r->outputs[0] = td_transpose(r->builder, r->inputs[0], permutation);
    return true;
}

static bool expand(const row_node *r) {
    r->outputs[0] = td_broadcast_to(r->builder, broadcastable(r, r->inputs[0], 0), output_shape(r));
    return true;
}

static bool strided_read(const row_node *r) {
    const td_shape shape = output_shape(r);
    const td_strided copy = td_strided_of_node(r->node);
    td_walk walk = {copy.from.offset, {td_shape_count(&r->node->inputs[0]->shape)}};
    memcpy(walk.strides + 1, copy.from.strides, (size_t)copy.shape.rank * sizeof(int64_t));
    r->outputs[0] = td_strided_read(r->builder, r->inputs[0], shape, walk);
    return true;
}

static bool strided_write(const row_node *r) {
    enum { X, FILL };
    if (!only_first_has_rows(r))
        return false;
    const td_shape *whole = &r->node->outputs[0]->shape;
    td_walk walk = {td_attr_int(r->node->attrs, "offset"), {td_shape_count(whole)}};
    const td_ints strides = td_attr_ints(r->node->attrs, "strides");
    for (size_t axis = 0; axis < strides.count; axis++)
        walk.strides[1 + axis] = strides.items[axis];
    r->outputs[0] =
        td_strided_write(r->builder, r->inputs[X], r->inputs[FILL], output_shape(r), walk);
    return true;
}

/* Gives each row a copy of an input that they share. */
static void repeat_if_shared(const row_node *r, size_t input) {
    const td_shape *shape = &r->node->inputs[input]->shape;
    if (!r->has_rows[input])
        r->inputs[input] = td_broadcast_to(r->builder, r->inputs[input],
                                           with_rows(r->builder, r->rows, shape, shape->rank));
}

static bool concat(const row_node *r) {
    for (size_t i = 0; i < r->node->input_count; i++)
        repeat_if_shared(r, i);
    return emit_with_later_axes(r);
}

/* With one token, whatever follows a norm has the shape of a row. So a residual may have become its
 * Bias, or a gate its Scale, and those are taken out again. */
static bool norm(const row_node *r) {
    enum { X, SCALE, BIAS };
    td_value *scale = r->has_rows[SCALE] ? r->inputs[SCALE] : NULL;
    td_value *bias = scale || r->has_rows[BIAS] ? r->inputs[BIAS] : NULL;
    repeat_if_shared(r, X);
    if (scale)
        r->inputs[SCALE] = NULL;
    if (bias)
        r->inputs[BIAS] = NULL;
    emit_with_later_axes(r);
    td_value *y = r->outputs[0];
    if (scale)
        y = TD_OP(r->builder, "Mul", y, broadcastable(r, scale, SCALE));
    if (bias)
        y = TD_OP(r->builder, "Add", y, broadcastable(r, bias, BIAS));
    r->outputs[0] = y;
    return true;
}

static bool gather(const row_node *r) {
    const int64_t axis = td_attr_int(r->node->attrs, "axis");
    if (r->has_rows[0])
        return along_axes(r);
    return (axis == 0 || axis == -r->inputs[0]->shape.rank) && emit_with(r, r->node->attrs);
}

/* The rows become the outermost loop of its batch. */
static bool product(const row_node *r) {
    td_product p = td_product_of(r->node);
    td_loops *loops = &p.loops;
    if (loops->count == TD_MAX_LOOPS)
        return false;
    const size_t moved = (size_t)(loops->count++ - loops->fixed) * sizeof(int64_t);
    memmove(loops->sizes + loops->fixed + 1, loops->sizes + loops->fixed, moved);
    loops->sizes[loops->fixed] = r->rows;
    for (int operand = TD_A; operand <= TD_Y; operand++) {
        const td_value *alone = operand == TD_Y ? r->node->outputs[0] : r->node->inputs[operand];
        int64_t *strides = loops->operands[operand].strides + loops->fixed;
        memmove(strides + 1, strides, moved);
        strides[0] = operand == TD_Y || r->has_rows[operand] ? td_shape_count(&alone->shape) : 0;
    }
    p.inputs[TD_A] = r->inputs[TD_A];
    p.inputs[TD_B] = r->inputs[TD_B];
    p.shape = output_shape(r);
    p.order = NULL;
    r->outputs[0] = td_emit_product(r->builder, &p);
    return true;
}

/* Before fusion it has no inputs past the zero points. */
static bool integer_product(const row_node *r) {
    const td_value *zero = r->inputs[TD_INTEGER_X_ZERO];
    if (!r->has_rows[TD_INTEGER_X] || r->has_rows[TD_INTEGER_W] || r->has_rows[TD_INTEGER_W_ZERO] ||
        (zero && !r->has_rows[TD_INTEGER_X_ZERO] && td_shape_count(&zero->shape) > 1))
        return false;
    td_integer_product p = td_integer_product_of(r->node);
    for (int i = 0; i < TD_INTEGER_INPUTS; i++)
        p.inputs[i] = r->inputs[i];
    p.shape = output_shape(r);
    r->outputs[0] = td_emit_integer_product(r->builder, &p);
    return true;
}

/* The rows take the place of its batch of one. */
static bool rotate_pairs(const row_node *r) {
    if (!r->has_rows[0] || r->has_rows[1] != r->has_rows[2] ||
        r->node->inputs[0]->shape.sizes[0] != 1)
        return false;
    for (size_t i = 0; i < r->node->input_count; i++) {
        td_shape shape = r->node->inputs[i]->shape;
        shape.sizes[0] = r->has_rows[i] ? r->rows : 1;
        r->inputs[i] = td_reshape(r->builder, r->inputs[i], shape);
    }
    return emit_with(r, r->node->attrs);
}

static bool cached_attention(const row_node *r) {
    for (size_t i = 0; i < r->node->input_count; i++)
        if (r->inputs[i] && !r->has_rows[i])
            return false;
    return emit_with(r, r->node->attrs);
}

static const struct {
    const char *ops;
    row_rule *rule;
} rules[] = {
    {"View|StopGradient", view},
    {"DynamicQuantize|InRange|LogSoftmaxRows|Reduce|SoftmaxRows", along_axes},
    {"LayerNorm|RmsNorm", norm},
    {"Transpose", transpose},
    {"Expand", expand},
    {"StridedRead", strided_read},
    {"StridedWrite", strided_write},
    {"Concat", concat},
    {"Gather", gather},
    {"Product", product},
    {"IntegerProduct", integer_product},
    {"RotatePairs", rotate_pairs},
    {"CachedAttention", cached_attention},
};

static row_rule *rule_for(const td_op *op) {
    for (size_t i = 0; i < TD_COUNT_OF(rules); i++)
        if (td_is_one_of(op->name, rules[i].ops))
            return rules[i].rule;
    return td_op_is_elementwise(op) ? elementwise : NULL;
}

/* ---- The graph ---- */

/* Both lists are by the id of a value in the original. */
typedef struct {
    td_builder *builder;
    int64_t rows;
    td_value **copies;
    bool *has_rows;
} copying;

static void copy_node(const copying *c, const td_node *node) {
    td_builder *builder = c->builder;
    td_value **operands =
        td_build_alloc(builder, node->input_count + node->output_count, sizeof(td_value *));
    bool *has_rows = td_build_alloc(builder, node->input_count, sizeof(bool)), any = false;
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *input = node->inputs[i];
        if (!input)
            continue;
        if (!c->copies[input->id])
            c->copies[input->id] = td_constant(builder, input->constant);
        operands[i] = c->copies[input->id];
        has_rows[i] = c->has_rows[input->id];
        any |= has_rows[i];
    }
    const row_node r = {builder, c->rows, node, operands, operands + node->input_count, has_rows};
    row_rule *rule = rule_for(node->op);
    td_builder_emit_for(builder, node, node->fusion);
    if (!any)
        emit_with(&r, node->attrs);
    else if (!rule || !rule(&r))
        td_refuse_node(builder, node, "it cannot compute many tokens at once");
    for (size_t i = 0; i < node->output_count; i++) {
        const td_value *output = node->outputs[i];
        if (!output)
            continue;
        c->has_rows[output->id] = any;
        c->copies[output->id] =
            any ? td_reshape(builder, r.outputs[i],
                             with_rows(builder, c->rows, &output->shape, output->shape.rank))
                : r.outputs[i];
    }
}

/* By node id: whether the outputs need it, given the inputs. */
static bool *find_needed(const copying *c, const td_row_copy *copy) {
    const td_graph *graph = copy->graph;
    bool *needed = td_build_alloc(c->builder, graph->node_count, sizeof *needed);
    for (size_t i = 0; i < copy->output_count; i++)
        if (!c->copies[copy->outputs[i]->id])
            needed[copy->outputs[i]->producer->id] = true;
    for (size_t id = graph->node_count; id-- > 0;)
        for (size_t i = 0; needed[id] && i < graph->nodes[id]->input_count; i++) {
            const td_value *input = graph->nodes[id]->inputs[i];
            if (input && input->producer && !c->copies[input->id])
                needed[input->producer->id] = true;
        }
    return needed;
}

void td_copy_with_rows(td_builder *builder, const td_row_copy *copy) {
    const td_graph *graph = copy->graph;
    const copying c = {builder, copy->rows,
                       td_build_alloc(builder, graph->value_count, sizeof(td_value *)),
                       td_build_alloc(builder, graph->value_count, sizeof(bool))};
    for (size_t i = 0; i < copy->input_count; i++) {
        const td_value *input = copy->inputs[i];
        const td_tensor type = {
            .dtype = input->dtype,
            .shape = with_rows(builder, copy->rows, &input->shape, input->shape.rank)};
        c.copies[input->id] = td_parameter(builder, &type);
        c.has_rows[input->id] = true;
    }
    const bool *needed = find_needed(&c, copy);
    for (size_t id = 0; id < graph->node_count; id++)
        if (needed[id])
            copy_node(&c, graph->nodes[id]);
    td_builder_emit_for(builder, NULL, NULL);
    td_value **outputs = td_build_alloc(builder, copy->output_count, sizeof(td_value *));
    for (size_t i = 0; i < copy->output_count; i++)
        outputs[i] = c.copies[copy->outputs[i]->id];
    td_set_outputs(builder, outputs, copy->output_count);
}
