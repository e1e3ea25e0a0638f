/* A function from one byte to another has only 256 cases, so it can be computed beforehand:
 *
 *     Quantize(f(Dequantize(q)))  ->  LookUp(q, Quantize(f(Dequantize(all the bytes))))
 *
 * Here f is any element-wise ops on that one tensor and on scalar constants. It may also read what
 * an earlier match has made a LookUp of q. So a GELU or a SiLU that a quantizer has spelled out,
 * with a rounding after each op, ends as one table. */
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/quantized/quantize.h"
#include "compute/passes/quantized_operands.h"

enum { QUANTIZE, RESULT };
enum { MOST_OPS = 24, MOST_INPUTS = 3, BYTE_COUNT = 256 };

typedef struct {
    td_value *source; /* the bytes that the result is a function of */
    int ops;          /* visited so far, each as often as it is read */
    bool has_table;
} cone;

static bool is_fixed_scalar(const td_value *value) {
    double ignored;
    return td_is_scalar(value, &ignored);
}

static bool is_function_of_one_byte(cone *found, td_value *value) {
    value = td_value_current(value);
    if (!value || is_fixed_scalar(value))
        return true;
    const td_node *node = value->producer;
    if (td_dtype_in(value->dtype, TD_BYTES)) {
        if (td_produced_by(value, "LookUp")) {
            found->has_table = true;
            value = td_value_current(node->inputs[0]);
        }
        found->source = found->source ? found->source : value;
        return found->source == value;
    }
    /* Only floats, since an integer op could refuse one of the bytes that never occurs. */
    if (!node || !td_dtype_in(value->dtype, TD_FLOATS) || !td_node_is_static(node) ||
        !td_op_is_elementwise(node->op) || node->input_count > MOST_INPUTS ||
        ++found->ops > MOST_OPS)
        return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (!is_function_of_one_byte(found, node->inputs[i]))
            return false;
    return true;
}

static td_value *tabulate_node(td_builder *builder, const td_node *node, td_value *all_bytes);

/* The value for each of `all_bytes`. The builder folds it into a constant. */
static td_value *tabulate(td_builder *builder, td_value *value, td_value *all_bytes) {
    value = td_value_current(value);
    if (!value || is_fixed_scalar(value))
        return value;
    if (!td_dtype_in(value->dtype, TD_BYTES))
        return tabulate_node(builder, value->producer, all_bytes);
    return td_produced_by(value, "LookUp") ? value->producer->inputs[1] : all_bytes;
}

static td_value *tabulate_node(td_builder *builder, const td_node *node, td_value *all_bytes) {
    td_value *inputs[MOST_INPUTS];
    for (size_t i = 0; i < node->input_count; i++)
        inputs[i] = tabulate(builder, node->inputs[i], all_bytes);
    return td_emit(builder, node->op->name, node->attrs, inputs, node->input_count);
}

static bool look_up(td_builder *builder, const td_bound *match) {
    const td_node *quantize = match[QUANTIZE].node;
    td_grid grid;
    cone found = {0};
    /* A Dequantize alone is as quick as a table. */
    if (!td_has_fixed_grid(quantize, "Quantize", &grid) ||
        !td_target_has_kernel(&builder->target, "LookUp", TD_UINT8) ||
        !is_function_of_one_byte(&found, quantize->inputs[TD_QUANTIZE_X]) || !found.source ||
        (found.ops < 2 && !found.has_table) ||
        !td_shape_equal(&found.source->shape, &match[RESULT].value->shape))
        return false;
    uint8_t bits[BYTE_COUNT];
    for (int i = 0; i < BYTE_COUNT; i++)
        bits[i] = (uint8_t)i;
    td_value *all_bytes =
        td_constant_data(builder, found.source->dtype, TD_SHAPE(BYTE_COUNT), bits);
    td_value *table =
        td_reshape(builder, tabulate_node(builder, quantize, all_bytes), all_bytes->shape);
    td_value_replace(match[RESULT].value, TD_OP(builder, "LookUp", found.source, table));
    return true;
}

static const td_pattern patterns[] = {
    {"byte table", TD_FUSE, -30, .handle = look_up,
     .nodes = {[QUANTIZE] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Quantize"},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{QUANTIZE, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
