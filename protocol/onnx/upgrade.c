/* Opset upgrades. The engine knows each op only in its newest form, so a node of an older opset, or
 * one that bends the standard as real files do, is rewritten as it is read.
 *
 * `rules`, at the end of this file, has a row for each change that the standard made: the ops, the
 * opset that made it, and a function that rewrites a node from before the change to after it. Every
 * row that is newer than the file's opset applies, oldest first, so upgrades build on each other.
 * For example, opset 13 turned an attribute of Squeeze into input 1:
 *
 *     {"Squeeze ", 13, attr_to_input, {"axes", TD_ATTR_INTS}, 1}
 *
 *     y = Squeeze(x, axes=[0])    becomes    c = Constant(value_ints=[0]); y = Squeeze(x, c)
 *
 * A function edits the node in place, and may emit more nodes around it. Those are not upgraded, so
 * they must be in the newest form. A rule that needs a size emits Shape, as none is known yet. */
#include "protocol/onnx/importer.h"

#include <inttypes.h>
#include <string.h>

/* A failure is kept in `status` and checked after each rule, so that rules read like formulas. */
typedef struct {
    td_onnx_importer *importer;
    int64_t opset;
    td_onnx_mutable_node *node;
    td_onnx_list *nodes;
    td_status status;
} upgrader;

typedef struct upgrade_rule upgrade_rule;
struct upgrade_rule {
    const char *ops; /* each followed by a space */
    int since;       /* the opset that made the change */
    void (*apply)(upgrader *, const upgrade_rule *);
    td_attr attr;    /* the attribute that it is about */
    size_t position; /* of the input that the attribute became */
};

static const void *arena_copy(upgrader *u, const void *items, size_t count, size_t size) {
    const void *copy = td_arena_copy(u->importer->arena, items, count, size, u->importer->error);
    if (!copy)
        u->status = TD_RESOURCE_EXHAUSTED;
    return copy;
}

static const char *new_name(upgrader *u) {
    const char *name = td_arena_printf(u->importer->arena, u->importer->error, "upgrade#%zu",
                                       u->importer->names_made++);
    if (!name)
        u->status = TD_RESOURCE_EXHAUSTED;
    return name;
}

static void append(upgrader *u, const td_node_desc *node) {
    if (u->status == TD_OK)
        u->status = td_onnx_append(u->importer, u->nodes, node, sizeof *node);
}

/* Adds a node, and returns its output. Nodes may stand in any order. */
static const char *emit(upgrader *u, const char *output, const char *op, const td_attr *attrs,
                        const char *const *inputs, size_t input_count) {
    size_t attr_count = 0;
    while (attrs && attrs[attr_count].name)
        attr_count++;
    td_node_desc node = {
        .op = op,
        .name = u->node->name,
        .inputs = {input_count ? arena_copy(u, inputs, input_count, sizeof *inputs) : NULL, NULL,
                   input_count},
        .outputs = {arena_copy(u, (const void *)&output, 1, sizeof output), NULL, 1},
        .attrs = attrs ? arena_copy(u, attrs, attr_count + 1, sizeof *attrs) : NULL,
    };
    append(u, &node);
    return output;
}

#define NAMES(...) (const char *[]){__VA_ARGS__}, TD_COUNT_OF(((const char *[]){__VA_ARGS__}))
#define EMIT(u, op, attrs, ...) emit(u, new_name(u), op, attrs, NAMES(__VA_ARGS__))

/* A Constant that holds a number or a list of them. */
static const char *constant(upgrader *u, td_attr value) {
    static const char *const names[] = {[TD_ATTR_INT] = "value_int",
                                        [TD_ATTR_FLOAT] = "value_float",
                                        [TD_ATTR_INTS] = "value_ints",
                                        [TD_ATTR_FLOATS] = "value_floats"};
    value.name = names[value.type];
    return emit(u, new_name(u), "Constant", TD_ATTRS(value), NULL, 0);
}

static const char *constant_list(upgrader *u, int64_t only_item) {
    return constant(u, (td_attr)TD_INTS(NULL, arena_copy(u, &only_item, 1, sizeof only_item), 1));
}

static const char *input(const upgrader *u, size_t position) {
    return position < u->node->input_count ? u->node->inputs[position] : "";
}

static void set_input(upgrader *u, size_t position, const char *name) {
    while (u->node->input_count <= position)
        u->node->inputs[u->node->input_count++] = "";
    u->node->inputs[position] = name;
}

/* Gives an output a new name, so that another node can compute the old one from it. */
static const char *rename_output(upgrader *u, size_t position) {
    const char *old = u->node->outputs[position];
    u->node->outputs[position] = new_name(u);
    return old;
}

/* Removes an attribute and returns it, or one of type TD_ATTR_ABSENT. */
static td_attr take_attr(upgrader *u, const char *name) {
    td_onnx_mutable_node *node = u->node;
    td_attr *found = (td_attr *)td_attr_find(node->attrs, name);
    if (!found)
        return (td_attr){name};
    td_attr attr = *found;
    *found = node->attrs[--node->attr_count];
    node->attrs[node->attr_count] = (td_attr){0};
    return attr;
}

/* The same for one that must have the type of `like`. */
static td_attr take_typed_attr(upgrader *u, td_attr like) {
    td_attr attr = take_attr(u, like.name);
    if (attr.type == TD_ATTR_ABSENT || attr.type == like.type)
        return attr;
    u->status = TD_FAIL(u->importer->error, TD_INVALID_TYPE, "%s: attribute '%s' must be %s",
                        u->node->op, like.name, td_attr_type_name(like.type));
    return (td_attr){like.name};
}

static void set_attr(upgrader *u, td_attr attr) {
    take_attr(u, attr.name);
    u->node->attrs[u->node->attr_count++] = attr;
}

static bool has_string(const upgrader *u, const char *name, const char *value) {
    const td_attr *attr = td_attr_find(u->node->attrs, name);
    return attr && attr->type == TD_ATTR_STRING && !strcmp(attr->string, value);
}

static void refuse(upgrader *u, const upgrade_rule *rule) {
    u->status = TD_FAIL(u->importer->error, TD_UNSUPPORTED,
                        "%s is not supported as of opset %" PRId64 ", only from %d on", u->node->op,
                        u->opset, rule->since);
}

static void refuse_attr(upgrader *u, const upgrade_rule *rule) {
    if (td_attr_find(u->node->attrs, rule->attr.name))
        refuse(u, rule);
}

static void drop_attr(upgrader *u, const upgrade_rule *rule) {
    take_attr(u, rule->attr.name);
}

/* For a value that exporters write to mean that the attribute is not set. */
static void drop_unset(upgrader *u, const upgrade_rule *rule) {
    const td_attr *attr = td_attr_find(u->node->attrs, rule->attr.name);
    if (!attr || attr->type != rule->attr.type)
        return;
    bool is_unset = (attr->type == TD_ATTR_INT && attr->integer == rule->attr.integer) ||
                    (attr->type == TD_ATTR_INTS && attr->ints.count == 0) ||
                    (attr->type == TD_ATTR_STRING && attr->string[0] == '\0');
    if (is_unset)
        drop_attr(u, rule);
}

/* The standard reserves names that start with two underscores for a tool's own notes. */
static void drop_private_attrs(upgrader *u, const upgrade_rule *rule) {
    (void)rule;
    td_onnx_mutable_node *node = u->node;
    size_t kept = 0;
    for (size_t i = 0; i < node->attr_count; i++)
        if (strncmp(node->attrs[i].name, "__", 2) != 0)
            node->attrs[kept++] = node->attrs[i];
    while (node->attr_count > kept)
        node->attrs[--node->attr_count] = (td_attr){0};
}

/* The standard allows only one of the two. ONNX Runtime's pools go by `auto_pad`. */
static void drop_overruled_pads(upgrader *u, const upgrade_rule *rule) {
    if (td_attr_find(u->node->attrs, "auto_pad") && !has_string(u, "auto_pad", "NOTSET"))
        drop_attr(u, rule);
}

static void set_old_default(upgrader *u, const upgrade_rule *rule) {
    if (!td_attr_find(u->node->attrs, rule->attr.name))
        set_attr(u, rule->attr);
}

static void attr_to_input(upgrader *u, const upgrade_rule *rule) {
    td_attr attr = take_typed_attr(u, rule->attr);
    if (attr.type != TD_ATTR_ABSENT)
        set_input(u, rule->position, constant(u, attr));
}

/* For a float attribute that became an input with the dtype of the first. */
static void attr_to_typed_input(upgrader *u, const upgrade_rule *rule) {
    td_attr attr = take_typed_attr(u, rule->attr);
    if (attr.type != TD_ATTR_ABSENT)
        set_input(u, rule->position, EMIT(u, "CastLike", NULL, constant(u, attr), input(u, 0)));
}

static void attr_to_list_input(upgrader *u, const upgrade_rule *rule) {
    td_attr attr = take_typed_attr(u, rule->attr);
    if (attr.type != TD_ATTR_ABSENT)
        set_input(u, rule->position, constant_list(u, attr.integer));
}

/* Old Softmax treats all axes from `axis` on as one. When that is the last, as it nearly always is,
 * both reshapes vanish as soon as the graph is sized. */
static void upgrade_softmax(upgrader *u, const upgrade_rule *rule) {
    td_attr given = take_typed_attr(u, rule->attr);
    int64_t axis = given.type == TD_ATTR_INT ? given.integer : 1;
    if (axis == -1 || u->node->output_count == 0)
        return;
    const char *x = input(u, 0);
    const char *flat = EMIT(u, "Flatten", TD_ATTRS(TD_INT("axis", axis)), x);
    const char *outer = EMIT(u, "Shape", TD_ATTRS(TD_INT("end", axis)), x);
    const char *inner = EMIT(u, "Shape", TD_ATTRS(TD_INT("start", 1)), flat);
    const char *merged = EMIT(u, "Concat", TD_ATTRS(TD_INT("axis", 0)), outer, inner);
    const td_attr *allow_zero = TD_ATTRS(TD_INT("allowzero", 1));
    set_input(u, 0, EMIT(u, "Reshape", allow_zero, x, merged));
    const char *y = rename_output(u, 0), *shape = EMIT(u, "Shape", NULL, x);
    emit(u, y, "Reshape", allow_zero, NAMES(u->node->outputs[0], shape));
}

static void upgrade_split(upgrader *u, const upgrade_rule *rule) {
    if (!*input(u, 1))
        set_attr(u, (td_attr)TD_INT(rule->attr.name, (int64_t)u->node->output_count));
}

static void rename_op(upgrader *u, const upgrade_rule *rule) {
    u->node->op = rule->attr.string;
}

static void upgrade_upsample(upgrader *u, const upgrade_rule *rule) {
    u->node->op = "Resize";
    set_attr(u, rule->attr);
    set_attr(u, (td_attr)TD_STRING("nearest_mode", "floor"));
    set_input(u, 2, input(u, 1));
    set_input(u, 1, "");
}

/* Old Resize is Upsample, except that it rounds up to find the nearest element of an axis that
 * shrinks. So it becomes one Resize that shrinks and one that enlarges. Usually one of the two has
 * scales that are all 1, and costs nothing. */
static void upgrade_resize(upgrader *u, const upgrade_rule *rule) {
    upgrade_upsample(u, rule);
    if (has_string(u, "mode", "linear"))
        return;
    const char *one = constant(u, (td_attr)TD_FLOAT(NULL, 1));
    const char *shrinking = EMIT(u, "Min", NULL, input(u, 2), one);
    set_input(u, 0,
              EMIT(u, "Resize", TD_ATTRS(rule->attr, TD_STRING("nearest_mode", "ceil")),
                   input(u, 0), "", shrinking));
    set_input(u, 2, EMIT(u, "Max", NULL, input(u, 2), one));
}

static void upgrade_grid_sample(upgrader *u, const upgrade_rule *rule) {
    if (has_string(u, rule->attr.name, "bilinear"))
        set_attr(u, (td_attr)TD_STRING(rule->attr.name, "linear"));
    if (has_string(u, rule->attr.name, "bicubic"))
        set_attr(u, (td_attr)TD_STRING(rule->attr.name, "cubic"));
}

/* In old opsets a second output means training mode. Outputs 4 and 5 are only for a runtime's own
 * gradients, and are dropped. */
static void upgrade_batch_norm(upgrader *u, const upgrade_rule *rule) {
    td_onnx_mutable_node *node = u->node;
    node->output_count = TD_MIN(node->output_count, 3);
    if (node->output_count > 1 && *node->outputs[1])
        set_attr(u, rule->attr);
}

/* With `spatial` 0, each position of each channel had its own statistics, as if it were a channel.
 */
static void upgrade_spatial(upgrader *u, const upgrade_rule *rule) {
    td_attr spatial = take_typed_attr(u, rule->attr);
    if (spatial.type != TD_ATTR_INT || spatial.integer != 0)
        return;
    if (u->node->output_count != 1) {
        refuse(u, rule);
        return;
    }
    const char *x = input(u, 0), *flat = constant_list(u, -1);
    set_input(u, 0, EMIT(u, "Flatten", NULL, x));
    for (size_t position = 1; position < u->node->input_count; position++)
        set_input(u, position, EMIT(u, "Reshape", NULL, input(u, position), flat));
    const char *y = rename_output(u, 0), *shape = EMIT(u, "Shape", NULL, x);
    emit(u, y, "Reshape", TD_ATTRS(TD_INT("allowzero", 1)), NAMES(u->node->outputs[0], shape));
}

/* Before the standard had this op, ONNX Runtime's gave its result the dtype of the scale. */
static void upgrade_layer_norm(upgrader *u, const upgrade_rule *rule) {
    (void)rule;
    set_input(u, 0, EMIT(u, "CastLike", NULL, input(u, 0), input(u, 1)));
}

/* The attribute, or else `like`, as a value of the first input's dtype. */
static const char *take_as_operand(upgrader *u, td_attr like) {
    td_attr attr = take_typed_attr(u, like);
    return EMIT(u, "CastLike", NULL, constant(u, attr.type == TD_ATTR_ABSENT ? like : attr),
                input(u, 0));
}

static void become_binary(upgrader *u, const char *op, const char *first, const char *second) {
    u->node->op = op;
    set_input(u, 0, first);
    set_input(u, 1, second);
}

static void upgrade_scale(upgrader *u, const upgrade_rule *rule) {
    become_binary(u, "Mul", input(u, 0), take_as_operand(u, rule->attr));
}

static void upgrade_affine(upgrader *u, const upgrade_rule *rule) {
    const char *scaled = EMIT(u, "Mul", NULL, input(u, 0), take_as_operand(u, rule->attr));
    become_binary(u, "Add", scaled, take_as_operand(u, (td_attr)TD_FLOAT("beta", 0)));
}

/* A scale, and then a bias for each channel of an image. */
static void upgrade_image_scaler(upgrader *u, const upgrade_rule *rule) {
    static const double no_bias[] = {0};
    static const int64_t by_channel[] = {-1, 1, 1};
    const char *scaled = EMIT(u, "Mul", NULL, input(u, 0), take_as_operand(u, rule->attr));
    const char *bias = take_as_operand(u, (td_attr)TD_REALS("bias", no_bias, 1));
    const char *shape = constant(u, (td_attr)TD_INTS(NULL, by_channel, 3));
    become_binary(u, "Add", scaled, EMIT(u, "Reshape", NULL, bias, shape));
}

static td_operand_names new_names(upgrader *u, size_t count) {
    const char **names =
        td_arena_alloc(u->importer->arena, count, sizeof *names, u->importer->error);
    if (!names) {
        u->status = TD_RESOURCE_EXHAUSTED;
        return (td_operand_names){0};
    }
    for (size_t i = 0; i < count; i++)
        names[i] = new_name(u);
    return (td_operand_names){.names = names, .count = count};
}

static const td_port *untyped_ports(upgrader *u, td_operand_names list) {
    td_port *ports =
        td_arena_alloc(u->importer->arena, list.count, sizeof *ports, u->importer->error);
    if (!ports)
        u->status = TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; ports && i < list.count; i++)
        ports[i] = (td_port){.name = list.names[i]};
    return ports;
}

/* A graph whose one node is `op`, and whose ports are that node's operands. */
static const td_graph_desc *single_node_graph(upgrader *u, const char *op, const td_attr *attrs,
                                              size_t input_count, size_t output_count) {
    td_node_desc node = {op, u->node->name, new_names(u, input_count), new_names(u, output_count),
                         attrs};
    td_graph_desc graph = {.inputs = untyped_ports(u, node.inputs),
                           .input_count = node.inputs.count,
                           .outputs = untyped_ports(u, node.outputs),
                           .output_count = node.outputs.count,
                           .nodes = arena_copy(u, &node, 1, sizeof node),
                           .node_count = 1};
    return arena_copy(u, &graph, 1, sizeof graph);
}

/* Every operand had a batch axis first, and the first input gave the sequences' lengths. The node
 * becomes a Scan over the batch, whose body is the newest Scan of one sequence. */
static void upgrade_scan(upgrader *u, const upgrade_rule *rule) {
    td_onnx_mutable_node *node = u->node;
    if (node->input_count < 2 || input(u, 0)[0]) {
        refuse(u, rule);
        return;
    }
    node->inputs++;
    node->input_count--;
    td_attr *directions = (td_attr *)td_attr_find(node->attrs, "directions");
    if (directions)
        directions->name = "scan_input_directions";
    const td_attr *attrs = arena_copy(u, node->attrs, node->attr_count + 1, sizeof *attrs);
    const td_graph_desc *body =
        single_node_graph(u, "Scan", attrs, node->input_count, node->output_count);
    take_attr(u, "scan_input_directions");
    set_attr(u, (td_attr){.name = "body", .type = TD_ATTR_GRAPH, .graph = body});
    set_attr(u, (td_attr)TD_INT("num_scan_inputs", (int64_t)node->input_count));
}

/* The mask had the dtype of the data. */
static void upgrade_dropout(upgrader *u, const upgrade_rule *rule) {
    (void)rule;
    if (u->node->output_count < 2 || !*u->node->outputs[1])
        return;
    const char *mask = rename_output(u, 1);
    emit(u, mask, "CastLike", NULL, NAMES(u->node->outputs[1], input(u, 0)));
}

/* The old scale and bias have an element for each group, and the new ones for each channel. */
static void upgrade_group_norm(upgrader *u, const upgrade_rule *rule) {
    (void)rule;
    const char *channels =
        EMIT(u, "Shape", TD_ATTRS(TD_INT("start", 1), TD_INT("end", 2)), input(u, 0));
    for (size_t position = 1; position <= 2; position++) {
        const char *column = EMIT(u, "Flatten", NULL, input(u, position));
        const char *groups = EMIT(u, "Size", NULL, column);
        const char *repeats = EMIT(u, "Div", NULL, channels, groups);
        const char *repeated = EMIT(u, "Expand", NULL, column, repeats);
        set_input(u, position, EMIT(u, "Reshape", NULL, repeated, channels));
    }
}

#define ASYMMETRIC TD_STRING("coordinate_transformation_mode", "asymmetric")
#define ARITHMETIC "Add Sub Mul Div Pow And Or Xor Equal Less Greater "
#define POOLS "MaxPool AveragePool LpPool "
#define ANY_OP NULL
#define ALWAYS (TD_ONNX_NEWEST_OPSET + 1)

/* Applied from top to bottom. An op's rows add at most TD_ONNX_UPGRADE_ROOM attributes, and set
 * only inputs among the first TD_ONNX_UPGRADE_ROOM. */
static const upgrade_rule rules[] = {
    /* No opset allows these, but ONNX Runtime does. */
    {ANY_OP, ALWAYS, drop_private_attrs},
    {POOLS "Conv ConvTranspose ConvInteger QLinearConv ", ALWAYS, drop_unset,
     TD_STRING("auto_pad", "")},
    {"com.microsoft.FusedConv com.microsoft.QLinearAveragePool com.microsoft.QLinearConv ", ALWAYS,
     drop_unset, TD_STRING("auto_pad", "")},
    {POOLS "com.microsoft.QLinearAveragePool ", ALWAYS, drop_overruled_pads, {"pads"}},
    {"LayerNormalization SimplifiedLayerNormalization ", ALWAYS, drop_unset,
     TD_INT("stash_type", 0)},
    {"Attention ", ALWAYS, drop_unset, TD_INT("q_num_heads", 0)},
    {"Attention ", ALWAYS, drop_unset, TD_INT("kv_num_heads", 0)},
    {"Attention ", ALWAYS, drop_unset, TD_INT("softmax_precision", 0)},
    {"Attention ", ALWAYS, drop_unset, TD_INT("qk_matmul_output_mode", -1)},
    /* These were experimental, and never entered the standard. */
    {"Scale ", ALWAYS, upgrade_scale, TD_FLOAT("scale", 1)},
    {"Affine ", ALWAYS, upgrade_affine, TD_FLOAT("alpha", 1)},
    {"ImageScaler ", ALWAYS, upgrade_image_scaler, TD_FLOAT("scale", 1)},
    {"DynamicSlice ", ALWAYS, rename_op, TD_STRING(NULL, "Slice")},

    {"Pad Split LpPool GlobalLpPool ", 2, refuse},
    {"Concat ", 4, set_old_default, TD_INT("axis", 1)},
    {"Reshape ", 5, attr_to_input, {"shape", TD_ATTR_INTS}, 1},
    {"Cast Tile Selu ", 6, refuse},
    {ANY_OP, 6, drop_attr, {"consumed_inputs"}},
    {"PRelu Upsample ", 7, refuse},
    {ARITHMETIC, 7, refuse_attr, {"axis"}},
    {ARITHMETIC "Gemm ", 7, drop_attr, {"broadcast"}},
    {"BatchNormalization Dropout ", 7, drop_attr, {"is_test"}},
    {"RNN GRU LSTM ", 7, drop_attr, {"output_sequence"}},
    {"BatchNormalization ", 9, upgrade_spatial, {"spatial", TD_ATTR_INT}},
    {"Scan ", 9, upgrade_scan},
    {"Upsample ", 9, attr_to_input, {"scales", TD_ATTR_FLOATS}, 1},
    {"Dropout ", 10, upgrade_dropout},
    {"Slice ", 10, attr_to_input, {"starts", TD_ATTR_INTS}, 1},
    {"Slice ", 10, attr_to_input, {"ends", TD_ATTR_INTS}, 2},
    {"Slice ", 10, attr_to_input, {"axes", TD_ATTR_INTS}, 3},
    {"TopK ", 10, attr_to_list_input, {"k", TD_ATTR_INT}, 1},
    {"Clip ", 11, attr_to_typed_input, {"min", TD_ATTR_FLOAT}, 1},
    {"Clip ", 11, attr_to_typed_input, {"max", TD_ATTR_FLOAT}, 2},
    {"Pad ", 11, attr_to_input, {"pads", TD_ATTR_INTS}, 1},
    {"Pad ", 11, attr_to_typed_input, {"value", TD_ATTR_FLOAT}, 2},
    {"Resize ", 11, upgrade_resize, ASYMMETRIC},
    {"Dropout ", 12, attr_to_input, {"ratio", TD_ATTR_FLOAT}, 1},
    {"Softmax LogSoftmax Hardmax ", 13, upgrade_softmax, {"axis", TD_ATTR_INT}},
    {"Squeeze ", 13, drop_unset, {"axes", TD_ATTR_INTS}},
    {"ReduceSum Squeeze Unsqueeze ", 13, attr_to_input, {"axes", TD_ATTR_INTS}, 1},
    {"Split ", 13, attr_to_input, {"split", TD_ATTR_INTS}, 1},
    {"BatchNormalization ", 14, upgrade_batch_norm, TD_INT("training_mode", 1)},
    {"RoiAlign ", 16, set_old_default,
     TD_STRING("coordinate_transformation_mode", "output_half_pixel")},
    {"LayerNormalization ", 17, upgrade_layer_norm},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSumSquare ",
     18,
     attr_to_input,
     {"axes", TD_ATTR_INTS},
     1},
    {"Split ", 18, upgrade_split, {"num_outputs"}},
    {"DFT ", 20, set_old_default, TD_INT("axis", 1)},
    {"DFT ", 20, attr_to_input, {"axis", TD_ATTR_INT}, 2},
    {"GridSample ", 20, upgrade_grid_sample, {"mode"}},
    {"GroupNormalization ", 21, upgrade_group_norm},
    {"HammingWindow ", 29, set_old_default, TD_FLOAT("alpha", 25.0 / 46)},
    {"HammingWindow ", 29, set_old_default, TD_FLOAT("beta", 21.0 / 46)},
    /* These two were withdrawn, but models of later opsets still have them. */
    {"Scatter ", ALWAYS, rename_op, TD_STRING(NULL, "ScatterElements")},
    {"Upsample ", ALWAYS, upgrade_upsample, ASYMMETRIC},
};

static bool is_listed(const char *op, const char *ops) {
    while (*ops) {
        size_t length = strcspn(ops, " ");
        if (!strncmp(ops, op, length) && op[length] == '\0')
            return true;
        ops += length + 1;
    }
    return false;
}

td_status td_onnx_upgrade(td_onnx_importer *importer, int64_t opset, td_onnx_mutable_node *node,
                          td_onnx_list *nodes) {
    upgrader u = {importer, opset, node, nodes};
    for (const upgrade_rule *rule = rules; rule < rules + TD_COUNT_OF(rules); rule++) {
        if (opset < rule->since && (rule->ops == ANY_OP || is_listed(node->op, rule->ops)))
            rule->apply(&u, rule);
        TD_TRY(u.status);
    }
    if (!strcmp(node->op, "Constant") && td_attr_find(node->attrs, "sparse_value")) {
        td_attr dense = take_attr(&u, "sparse_value");
        dense.name = "value";
        set_attr(&u, dense);
    }
    append(&u, &(td_node_desc){node->op,
                               node->name,
                               {node->inputs, NULL, node->input_count},
                               {node->outputs, NULL, node->output_count},
                               node->attrs});
    return u.status;
}
