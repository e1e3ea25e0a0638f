#include "compute/quantize/readers.h"

#include "compute/core/schema.h"

/* Bounds the recursion. A weight that is passed on more often than this is left alone. */
#define LONGEST_PATH 64

#define MS "com.microsoft."
#define LAST (-1)

/* An input of an op that is a layer's weight. No kernel reads a narrow weight on the left of a
 * product, or a stack of matrices, so those would only get slower. */
typedef struct {
    const char *ops;
    size_t position;
    td_reading reading;
    int channel_axis; /* before the op's own transposing; from the end if it is negative */
} weight_slot;

static const weight_slot slots[] = {
    {"MatMul|Gemm", 1, TD_READS_IN_PRODUCT, LAST},
    {MS "FusedMatMul|" MS "FusedGemm|" MS "Attention", 1, TD_READS_AS_FLOATS, LAST},
    {"Conv", 1, TD_READS_IN_FILTERING, 0},
    {MS "FusedConv", 1, TD_READS_AS_FLOATS, 0},
    {"ConvTranspose", 1, TD_READS_AS_FLOATS, 1},
    {"RNN|GRU|LSTM", 1, TD_READS_AS_FLOATS, 1},
    {"RNN|GRU|LSTM", 2, TD_READS_AS_FLOATS, 1},
    {"Gather", 0, TD_READS_ROWS, 0},
    {MS "EmbedLayerNormalization", 2, TD_READS_ROWS, 0},
    {MS "EmbedLayerNormalization", 3, TD_READS_ROWS, 0},
    {"Shape|Size", 0, TD_READS_SIZES},
    {"CastLike", 1, TD_READS_SIZES},
};

typedef struct {
    td_draft *draft;
    int rank;
    td_weight_uses *uses;
} search;

/* How a value was reached from the weight. */
typedef struct {
    td_draft_graph *graph;
    int length;
    bool is_transposed;
    td_reader *call; /* if it is in a function, which other calls share and so cannot be edited */
} path;

bool td_may_be_weight(const td_tensor *tensor) {
    return tensor->kind == TD_DENSE && tensor->dtype == TD_FLOAT32 && tensor->shape.rank >= 2 &&
           td_tensor_count(tensor) >= TD_FEWEST_WEIGHT_ELEMENTS;
}

td_tensor *td_constant_of(const td_node *node) {
    return td_node_is(node, "Constant") ? td_attr_tensor(node->attrs, "value") : NULL;
}

bool td_passes_weight_on(const td_node *node) {
    if (!td_node_is(node, "Transpose"))
        return td_node_is(node, "Identity");
    td_ints order = td_attr_ints(node->attrs, "perm");
    return order.count == 0 || (order.count == 2 && order.items[0] == 1 && order.items[1] == 0);
}

static const weight_slot *slot_of(td_use use) {
    for (const weight_slot *slot = slots; slot < slots + TD_COUNT_OF(slots); slot++)
        if (slot->position == use.position && td_is_one_of(use.node->op->name, slot->ops))
            return slot;
    return NULL;
}

static int channel_axis_of(const weight_slot *slot, td_use use, int rank, bool is_transposed) {
    const td_attr *attrs = use.node->attrs;
    if (slot->reading == TD_READS_SIZES)
        return TD_NO_AXIS;
    if (td_attr_int_or(attrs, "group", 1) > 1)
        return 0;
    int axis = slot->channel_axis < 0 ? rank + slot->channel_axis : slot->channel_axis;
    bool op_transposes = td_attr_int_or(attrs, "transB", 0) != 0;
    return op_transposes != is_transposed ? (2 * rank) - 3 - axis : axis;
}

static bool is_plain_product(const td_node *node) {
    return !td_node_is(node, "Gemm") ||
           (!td_attr_int(node->attrs, "transA") && td_attr_float(node->attrs, "alpha") == 1 &&
            (!node->inputs[2] || td_attr_float(node->attrs, "beta") == 1));
}

static td_reading reading_of(const weight_slot *slot, const td_node *node) {
    if (slot->reading == TD_READS_IN_PRODUCT && !is_plain_product(node))
        return TD_READS_AS_FLOATS;
    if (slot->reading == TD_READS_IN_FILTERING && td_attr_int(node->attrs, "group") != 1)
        return TD_READS_AS_FLOATS;
    return slot->reading;
}

static td_status add_reader(const search *state, const path *at, const td_reader *reader) {
    if (!at->call)
        return td_draft_append(state->draft, &state->uses->readers, &state->uses->reader_count,
                               reader, sizeof *reader);
    if (at->call->channel_axis == TD_NO_AXIS)
        at->call->channel_axis = reader->channel_axis;
    return TD_OK;
}

static td_status visit_layer(const search *state, const path *at, td_use use) {
    const weight_slot *slot = slot_of(use);
    if (!slot || (slot->channel_axis == LAST && state->rank != 2) ||
        (td_node_is(use.node, "Gather") && td_attr_int(use.node->attrs, "axis") != 0)) {
        state->uses->has_other_use = true;
        return TD_OK;
    }
    td_reader reader = {at->graph,
                        use.node,
                        use.position,
                        at->is_transposed,
                        reading_of(slot, use.node),
                        channel_axis_of(slot, use, state->rank, at->is_transposed)};
    return add_reader(state, at, &reader);
}

static td_status visit_uses(const search *state, path at, const td_value *value);

static td_status visit_alias(const search *state, path at, const td_value *value) {
    if (!at.call)
        TD_TRY(td_draft_append(state->draft, &state->uses->aliases, &state->uses->alias_count,
                               &(td_weight_alias){at.graph, value}, sizeof(td_weight_alias)));
    return visit_uses(state, at, value);
}

static td_status visit_capture(const search *state, path at, td_use use) {
    size_t capture = use.position - use.node->input_count;
    for (const td_attr *attr = use.node->attrs; attr->name; attr++) {
        const td_loaded_graph *body = td_graph_of(attr);
        if (body && capture >= body->first_capture &&
            capture - body->first_capture < body->capture_count) {
            at.graph = td_draft_graph_of(state->draft, body);
            TD_TRY(visit_uses(state, at, body->captures[capture - body->first_capture]));
        }
    }
    return TD_OK;
}

static td_status visit_call(const search *state, const path *at, td_use use) {
    const td_loaded_graph *function = td_attr_graph(use.node->attrs, "function");
    if (use.position >= function->ir.input_count)
        return visit_layer(state, at, use);
    td_reader call = {at->graph,         use.node,           use.position,
                      at->is_transposed, TD_READS_AS_FLOATS, TD_NO_AXIS};
    path inside = *at;
    inside.call = &call;
    TD_TRY(visit_uses(state, inside, function->ir.inputs[use.position]));
    return add_reader(state, at, &call);
}

static td_status visit_use(const search *state, path at, td_use use) {
    const td_node *node = use.node;
    if (use.position >= node->input_count)
        return visit_capture(state, at, use);
    if (td_node_is(node, "Call"))
        return visit_call(state, &at, use);
    bool transposes = td_node_is(node, "Transpose");
    if (!td_passes_weight_on(node) || (transposes && state->rank != 2))
        return visit_layer(state, &at, use);
    at.is_transposed ^= transposes;
    return visit_alias(state, at, node->outputs[0]);
}

static td_status visit_uses(const search *state, path at, const td_value *value) {
    state->uses->has_other_use |= value->is_output || ++at.length > LONGEST_PATH;
    for (size_t i = 0; i < value->use_count && !state->uses->has_other_use; i++)
        if (!td_draft_has_removed(value->uses[i].node))
            TD_TRY(visit_use(state, at, value->uses[i]));
    return td_job_poll(state->draft->job);
}

td_status td_find_readers(td_draft *draft, td_draft_graph *graph, const td_value *weight, int rank,
                          td_weight_uses *uses) {
    *uses = (td_weight_uses){0};
    const td_graph *ir = &graph->loaded->ir;
    for (size_t i = 0; i < ir->update_count; i++)
        uses->has_other_use |= ir->updates[i].target == weight;
    return visit_alias(&(search){draft, rank, uses}, (path){graph}, weight);
}
