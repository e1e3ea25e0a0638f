/* Tells parameters from the rest in a file that does not say which they are.
 *
 * One pass over the nodes follows each variable through those that only rearrange it, and notes
 * what kind of value the other nodes make. A variable is a parameter if it is plainly a layer's
 * weight, a bias or a norm's gain, and a buffer if it is plainly a statistic, a quantization scale
 * or a literal. Any other is unknown. */
#include "protocol/base/text.h"
#include "protocol/onnx/marks/marks.h"

#include <string.h>

typedef enum {
    OTHER,
    STORED,     /* a variable, perhaps rearranged */
    LAYER,      /* the result of a layer, to which a bias may be added */
    DEVIATION,  /* a square root or its reciprocal, such as a norm divides by */
    NORMALIZED, /* which a gain may multiply */
    GAIN,       /* a gain over a deviation, as TensorFlow computes a norm */
    SCALE,      /* of a quantized value */
} value_kind;

typedef struct {
    value_kind kind;
    td_onnx_variable *variable; /* if it is stored */
} value;

typedef struct {
    td_onnx_editor *editor;
    td_map values;
} classifier;

#define AT(position) (1U << (position))

#define ALL_INPUTS (AT(31) - 1)

typedef struct {
    const char *ops;
    unsigned weights, buffers; /* sets of inputs */
} roles;

static const roles standard_roles[] = {
    {"MatMul Einsum", AT(0) | AT(1)},
    {"Gemm", AT(0) | AT(1) | AT(2)},
    {"Conv ConvTranspose", AT(1) | AT(2)},
    {"DeformConv", AT(1) | AT(3)},
    {"LayerNormalization RMSNormalization GroupNormalization InstanceNormalization", AT(1) | AT(2)},
    {"BatchNormalization", AT(1) | AT(2), AT(3) | AT(4)},
    {"RNN GRU LSTM", AT(1) | AT(2) | AT(3) | AT(7)},
    {"PRelu SimplifiedLayerNormalization", AT(1)},
    {"QuantizeLinear DequantizeLinear Clip Dropout Pad Resize RotaryEmbedding", 0, AT(1) | AT(2)},
    {"QLinearMatMul QLinearConv", 0, AT(1) | AT(4) | AT(6)},
};

/* Of ONNX Runtime's ops, without the prefix of their names. */
static const roles contrib_roles[] = {
    {"FusedMatMul TransposeMatMul", AT(0) | AT(1)},
    {"FusedGemm GemmFastGelu", AT(0) | AT(1) | AT(2)},
    {"Attention CausalConvWithState FusedConv GroupNorm LinearAttentionGate NhwcConv",
     AT(1) | AT(2)},
    {"SkipGroupNorm", AT(1) | AT(2) | AT(4)},
    {"BiasAdd BiasGelu BiasSplitGelu FastGelu GatedRMSNorm", AT(1)},
    {"SkipLayerNormalization SkipSimplifiedLayerNormalization", AT(2) | AT(3) | AT(4)},
    {"EmbedLayerNormalization", AT(2) | AT(3) | AT(4) | AT(5) | AT(6)},
    {"RelativePositionBias", AT(0)},
    {"MultiHeadAttention", AT(3)},
    {"GroupQueryAttention", AT(11) | AT(14) | AT(15), AT(7) | AT(8)},
    {"RotaryEmbedding MRotaryEmbedding GatherBlockQuantized MatMulBnb4", 0, AT(2) | AT(3)},
    {"QAttention", AT(2), AT(3) | AT(4)},
    {"DynamicQuantizeMatMul", AT(4), AT(2)},
    {"MatMulIntegerToFloat", AT(6), AT(2) | AT(3)},
    {"MatMulNBits", AT(5), AT(2) | AT(3)},
    {"DynamicQuantizeLSTM", AT(3) | AT(7), AT(8) | AT(10)},
    {"QuantizeLinear DequantizeLinear", 0, AT(1)},
    {"QEmbedLayerNormalization QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv "
     "QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearReduceMean QLinearSigmoid "
     "QLinearSoftmax QLinearWhere",
     0, ALL_INPUTS},
};

#define REARRANGING                                                                                \
    "Identity Cast Reshape Transpose Squeeze Unsqueeze Flatten Slice Split QuantizeLinear "        \
    "DequantizeLinear"

static value value_of(const classifier *c, const char *name) {
    const value *found = td_map_get(&c->values, name);
    td_onnx_variable *variable = found ? NULL : td_editor_variable(c->editor, name);
    return found ? *found : (value){variable ? STORED : OTHER, variable};
}

/* A use as a buffer outweighs one as a parameter. */
static void classify(value used, td_mark_kind kind) {
    if (used.variable && (!used.variable->mark.name || kind == TD_MARK_BUFFER))
        td_editor_set_kind(used.variable, kind);
}

static bool is_vector(const td_onnx_variable *variable) {
    if (!variable || variable->value.shape.rank == 0)
        return false;
    int long_axes = 0;
    for (int axis = 0; axis < variable->value.shape.rank; axis++)
        long_axes += variable->value.shape.sizes[axis] > 1;
    return long_axes <= 1;
}

/* The name of one of ONNX Runtime's ops without its prefix; "" for any other op. */
static const char *contrib_name(const td_node_desc *node) {
    static const char prefix[] = "com.microsoft.";
    return td_starts_with(node->op, prefix) ? node->op + strlen(prefix) : "";
}

static roles roles_of(const td_node_desc *node) {
    for (size_t i = 0; i < TD_COUNT_OF(standard_roles); i++)
        if (td_fx_is_among(node->op, standard_roles[i].ops))
            return standard_roles[i];
    for (size_t i = 0; i < TD_COUNT_OF(contrib_roles); i++)
        if (td_fx_is_among(contrib_name(node), contrib_roles[i].ops))
            return contrib_roles[i];
    return (roles){0};
}

/* True if the node has a weight. */
static bool classify_operands(const classifier *c, const td_node_desc *node) {
    const roles of_op = roles_of(node);
    bool has_weight = false;
    for (unsigned position = 0; (of_op.weights | of_op.buffers) >> position; position++) {
        value input = value_of(c, td_desc_input(node, position));
        if (of_op.buffers & AT(position))
            classify(input, TD_MARK_BUFFER);
        if (of_op.weights & AT(position) && input.variable) {
            classify(input, TD_MARK_PARAMETER);
            has_weight = true;
        }
    }
    return has_weight;
}

static bool is_scalar(const td_onnx_variable *variable) {
    return variable && variable->value.shape.rank == 0 &&
           td_dtype_in(variable->value.dtype, TD_FLOATS);
}

static double number_in(const td_literal *scalar) {
    uint64_t aligned;
    double number;
    memcpy(&aligned, scalar->data, td_dtype_size(scalar->dtype));
    td_convert(&number, TD_FLOAT64, &aligned, scalar->dtype, 1);
    return number;
}

/* The scalars of a norm that is spelled out: the 2 of a square, and the epsilon under a root. */
static void classify_scalars(const classifier *c, const td_node_desc *node) {
    const double largest_epsilon = 0.01;
    value exponent = value_of(c, td_desc_input(node, 1));
    if (td_desc_is(node, "Pow") && is_scalar(exponent.variable) &&
        number_in(&exponent.variable->value) == 2)
        classify(exponent, TD_MARK_BUFFER);
    const td_node_desc *sum = td_editor_producer(c->editor, td_desc_input(node, 0));
    if (!td_desc_is(node, "Sqrt") || !td_desc_is(sum, "Add"))
        return;
    for (size_t position = 0; position < 2; position++) {
        value term = value_of(c, td_desc_input(sum, position));
        if (is_scalar(term.variable) && number_in(&term.variable->value) < largest_epsilon)
            classify(term, TD_MARK_BUFFER);
    }
}

/* The kind of a * b. The caller also tries b * a, if this gives OTHER. */
static value_kind classify_product(value a, value b) {
    if (a.kind == SCALE && (b.kind == STORED || b.kind == SCALE)) {
        classify(b, TD_MARK_BUFFER);
        return SCALE;
    }
    if ((a.kind == NORMALIZED || a.kind == DEVIATION) && is_vector(b.variable)) {
        classify(b, TD_MARK_PARAMETER);
        return a.kind == DEVIATION ? GAIN : LAYER;
    }
    if (b.kind == GAIN || (a.kind == LAYER && b.kind == SCALE))
        return LAYER;
    return b.kind == DEVIATION && a.kind != STORED ? NORMALIZED : OTHER;
}

static value_kind classify_result(const classifier *c, const td_node_desc *node, bool has_weight) {
    value a = value_of(c, td_desc_input(node, 0)), b = value_of(c, td_desc_input(node, 1));
    if (td_desc_is(node, "Gather") && a.variable && a.variable->value.shape.rank == 2 &&
        td_desc_int(node, "axis", 0) == 0)
        classify(a, TD_MARK_PARAMETER);
    if (td_fx_is_among(node->op, "Add Sub") && (a.kind == LAYER || b.kind == LAYER)) {
        value bias = a.kind == LAYER ? b : a;
        if (is_vector(bias.variable) && (td_desc_is(node, "Add") || b.kind == LAYER))
            classify(bias, TD_MARK_PARAMETER);
    }
    if (td_desc_is(node, "Mul")) {
        value_kind kind = classify_product(a, b);
        return kind != OTHER ? kind : classify_product(b, a);
    }
    if (td_desc_is(node, "Sqrt") || (td_desc_is(node, "Reciprocal") && a.kind == DEVIATION))
        return DEVIATION;
    if (td_desc_is(node, "Div") && b.kind == DEVIATION) {
        /* PyTorch writes rsqrt as 1 / sqrt. */
        const td_node_desc *numerator = td_editor_producer(c->editor, td_desc_input(node, 0));
        return td_desc_is(numerator, "Constant") || a.kind == STORED ? DEVIATION : NORMALIZED;
    }
    if (td_fx_is_among(node->op, "InstanceNormalization MeanVarianceNormalization") ||
        (td_desc_is(node, "LayerNormalization") && !has_weight))
        return NORMALIZED;
    bool is_product = td_fx_is_among(node->op, "MatMul Einsum Gemm Conv ConvTranspose") ||
                      td_fx_is_among(contrib_name(node), "FusedMatMul TransposeMatMul");
    bool is_quantized_product =
        td_fx_is_among(node->op, "MatMulInteger ConvInteger") ||
        td_fx_is_among(contrib_name(node),
                       "DynamicQuantizeMatMul MatMulBnb4 MatMulIntegerToFloat MatMulNBits");
    return (is_product && has_weight) || is_quantized_product ? LAYER : OTHER;
}

static td_status set_value(classifier *c, const char *name, value made) {
    td_onnx_importer *importer = c->editor->importer;
    if (made.kind == OTHER || !*name)
        return TD_OK;
    value *copy = td_arena_copy(importer->arena, &made, 1, sizeof made, importer->error);
    return copy ? td_map_put(&c->values, name, copy, importer->error) : TD_RESOURCE_EXHAUSTED;
}

static td_status classify_node(classifier *c, const td_node_desc *node) {
    bool has_weight = classify_operands(c, node);
    if (!c->editor->importer->is_from_pytorch) /* whose literals are no variables */
        classify_scalars(c, node);
    if (td_desc_is(node, "DynamicQuantizeLinear"))
        return set_value(c, td_desc_output(node, 1), (value){SCALE});
    if (!td_fx_is_among(node->op, REARRANGING))
        return set_value(c, td_desc_output(node, 0), (value){classify_result(c, node, has_weight)});
    value input = value_of(c, td_desc_input(node, 0));
    for (size_t i = 0; i < node->outputs.count; i++)
        TD_TRY(set_value(c, node->outputs.names[i], input));
    return TD_OK;
}

static td_status classify_nodes(classifier *c, const td_node_desc *nodes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (nodes[i].op)
            TD_TRY(classify_node(c, &nodes[i]));
        for (const td_attr *attr = nodes[i].attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                TD_TRY(classify_nodes(c, attr->graph->nodes, attr->graph->node_count));
    }
    return TD_OK;
}

/* A bias must be a vector, because some models call their attention mask "bias". */
static bool is_named_as_parameter(const td_onnx_variable *variable) {
    const char *name = td_fx_last_part(variable->name);
    bool is_recurrent = strstr(name, "_ih") || strstr(name, "_hh") || strstr(name, "_hr");
    if (td_starts_with(name, "weight"))
        return is_recurrent || strcmp(name, "weight") == 0;
    return td_starts_with(name, "bias") && is_vector(variable) &&
           (is_recurrent || strcmp(name, "bias") == 0);
}

/* PyTorch keeps a formula's literals in Constant nodes, which tools may turn into variables of the
 * same names. Other exporters store them as scalars, with a name that says so or, from TensorFlow,
 * that of an op's argument. */
static bool is_named_as_literal(const td_onnx_editor *editor, const td_onnx_variable *variable) {
    if (variable->name[0] == '/' && strstr(variable->name, "/Constant"))
        return true;
    if (variable->value.shape.rank > 0 || editor->importer->is_from_pytorch)
        return false;
    const char *slash = strrchr(variable->name, '/');
    return strcasestr(variable->name, "const") ||
           (slash && td_fx_is_among(slash + 1, "x y x:0 y:0"));
}

td_status td_mark_by_use(td_onnx_editor *editor) {
    classifier c = {editor, {.account = editor->importer->arena->account}};
    td_status status = classify_nodes(&c, editor->nodes, editor->node_count);
    td_map_clear(&c.values);
    TD_TRY(status);
    for (size_t i = 0; i < editor->variables.count; i++) {
        td_onnx_variable *variable = td_editor_variable_at(editor, i);
        if (!td_dtype_in(variable->value.dtype, TD_FLOATS))
            variable->mark = (td_mark){0};
        else if (is_named_as_literal(editor, variable))
            td_editor_set_kind(variable, TD_MARK_BUFFER);
        else if (!variable->mark.name)
            td_editor_set_kind(variable, is_named_as_parameter(variable) ? TD_MARK_PARAMETER
                                                                         : TD_MARK_UNKNOWN);
    }
    return TD_OK;
}
