/* A walk in the order of the nodes notes which values are fixed: computed from variables and
 * constants alone. To learn their shapes it emits their nodes into a scratch builder, where a
 * weight is a parameter, so that none is computed. A layer is then a product of a value that is not
 * fixed with one that is. */
#include "compute/adapt/layers.h"

#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"
#include "protocol/base/text.h"

#include <string.h>

#define MS "com.microsoft."

/* Ops whose result stands for their first input. */
#define SAME_ELEMENTS "Identity|Transpose"
#define OTHER_PRECISION "Cast|CastLike|QuantizeLinear|DequantizeLinear"

/* What may lie between the last layer and the logits. */
#define AFTER_HEAD                                                                                 \
    "Add|Mul|Div|Tanh|Clip|Lora|Reshape|Squeeze|Unsqueeze|Slice|" SAME_ELEMENTS "|" OTHER_PRECISION
enum { MOST_AFTER_HEAD = 24 };

typedef enum {
    FLOATS,  /* it takes and gives floats */
    DYNAMIC, /* its operand is from a DynamicQuantizeLinear */
    STATIC,  /* its operand is bytes with a scale, and its result may be */
} operand_form;

typedef struct {
    const char *ops;
    size_t weight; /* its position */
    operand_form form;
    size_t y_scale;
} product_op;

static const product_op product_ops[] = {
    {"MatMul|Gemm|DynamicMatMul|" MS "FusedMatMul|" MS "TransposeMatMul", 1, FLOATS},
    {MS "MatMulNBits|" MS "MatMulBnb4|" MS "DynamicQuantizeMatMul", 1, FLOATS},
    {"MatMulInteger|" MS "MatMulIntegerToFloat", 1, DYNAMIC},
    {"QLinearMatMul", 3, STATIC, .y_scale = 6},
    {MS "QGemm", 3, STATIC, .y_scale = 7},
};

typedef struct {
    td_value *type;  /* in the scratch builder; NULL unless the value is fixed */
    bool has_weight; /* it depends on a variable that is not marked as a constant */

    const td_value *unquantized; /* what a DynamicQuantizeLinear made it from, or NULL */

    /* The value that it stands for, and how it differs. */
    const td_value *source;
    size_t source_number;
    td_dtype source_dtype;
    bool is_transposed;
    bool is_variable; /* the source is one, and this has its elements exactly */
    bool is_buffer;   /* the source is a float variable with that mark */
} value_facts;

typedef struct graph_frame {
    const td_loaded_graph *graph;
    value_facts *facts; /* by value id */
    const td_node *holder;
    const struct graph_frame *outer;
} graph_frame;

typedef struct {
    td_builder *builder;
    const td_loaded_graph *graph;
    const td_binding *variables;
    size_t variable_count;
    td_layers *layers;
    size_t source_count;
} layer_search;

/* ---- Fixed values ---- */

static value_facts facts_of_source(layer_search *search, const td_value *value, td_value *type) {
    return (value_facts){.type = type,
                         .source = value,
                         .source_number = search->source_count++,
                         .source_dtype = type->dtype};
}

static void note_variables(layer_search *search, const graph_frame *frame) {
    const td_loaded_graph *graph = frame->graph;
    for (size_t i = 0; i < search->variable_count; i++) {
        const td_value *variable = td_map_get(&graph->names, search->variables[i].name);
        td_tensor *tensor = search->variables[i].value;
        if (tensor->kind != TD_DENSE)
            continue;
        const td_tensor like = {.dtype = tensor->dtype, .shape = tensor->shape};
        td_value *type = tensor->shape.rank < 2 && !td_dtype_in(tensor->dtype, TD_FLOATS)
                             ? td_constant(search->builder, tensor) /* It may be a shape. */
                             : td_parameter(search->builder, &like);
        value_facts *facts = &frame->facts[variable->id];
        *facts = facts_of_source(search, variable, type);
        facts->has_weight = facts->is_variable = true;
    }
    /* What a graph updates is state and no weight, except by a trainer's optimizer. */
    for (size_t i = 0; i < graph->ir.update_count; i++)
        if (!td_produced_by(graph->ir.updates[i].value, "TrainingStep"))
            frame->facts[graph->ir.updates[i].target->id] = (value_facts){0};
    for (size_t i = 0; i < graph->desc->mark_count; i++) {
        const td_mark *mark = &graph->desc->marks[i];
        const td_value *value = td_map_get(&graph->names, mark->name);
        value_facts *facts = value ? &frame->facts[value->id] : NULL;
        if (!facts || !td_mark_says_role(mark->kind) ||
            !td_dtype_in(facts->source_dtype, TD_FLOATS))
            continue;
        facts->has_weight &= mark->kind != TD_MARK_CONSTANT;
        facts->is_buffer = mark->kind == TD_MARK_BUFFER;
    }
}

typedef struct {
    const td_node *node;
    td_value **operands, **results;
} emission;

static void emit_node(td_builder *builder, void *context) {
    const emission *work = context;
    td_emit_again(builder, work->node, work->operands, work->results);
}

/* NULL if the node is wrong, as it may be in a branch that never runs. */
static td_value **types_of_results(td_builder *builder, const graph_frame *frame,
                                   const td_node *node) {
    emission work = {node, td_build_alloc(builder, node->input_count, sizeof(td_value *)),
                     td_build_alloc(builder, node->output_count, sizeof(td_value *))};
    for (size_t i = 0; i < node->input_count; i++)
        work.operands[i] = node->inputs[i] ? frame->facts[node->inputs[i]->id].type : NULL;
    td_status status = td_build(builder, emit_node, &work);
    if (status == TD_INVALID_ARGUMENT || status == TD_INVALID_TYPE || status == TD_UNSUPPORTED)
        return NULL;
    td_build_check(builder, status);
    return work.results;
}

static bool reads_only_fixed(const graph_frame *frame, const td_node *node) {
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !frame->facts[node->inputs[i]->id].type)
            return false;
    return node->capture_count == 0 && !td_node_has_effects(node) && !td_node_draws_random(node) &&
           !(node->op->flags & TD_OP_LATE);
}

static bool swaps_axes(const td_node *node) {
    if (!td_node_is(node, "Transpose"))
        return false;
    td_ints order = td_attr_ints(node->attrs, "perm");
    return order.count == 0 || order.items[0] != 0;
}

static void note_results(layer_search *search, const graph_frame *frame, const td_node *node) {
    td_value **types = types_of_results(search->builder, frame, node);
    /* A subgraph's own weights are loaded as Constant nodes. */
    bool has_weight = frame->outer && td_node_is(node, "Constant");
    for (size_t i = 0; i < node->input_count; i++)
        has_weight |= node->inputs[i] && frame->facts[node->inputs[i]->id].has_weight;
    for (size_t i = 0; types && i < node->output_count; i++) {
        if (!node->outputs[i] || !types[i] || !types[i]->sized)
            continue;
        value_facts *facts = &frame->facts[node->outputs[i]->id];
        const td_value *first = node->input_count > 0 ? node->inputs[0] : NULL;
        if (first && td_is_one_of(node->op->name, SAME_ELEMENTS "|" OTHER_PRECISION)) {
            *facts = frame->facts[first->id];
            facts->type = types[i];
            facts->is_transposed ^= swaps_axes(node);
            facts->is_variable &= td_is_one_of(node->op->name, SAME_ELEMENTS);
        } else {
            *facts = facts_of_source(search, node->outputs[i], types[i]);
            facts->has_weight = has_weight;
        }
    }
}

/* ---- Layers ---- */

/* The first node of one of those ops that reads the value, or NULL. */
static const td_node *reader_of(const td_value *value, const char *ops) {
    for (size_t i = 0; value && i < value->use_count; i++)
        if (td_is_one_of(value->uses[i].node->op->name, ops))
            return value->uses[i].node;
    return NULL;
}

static const td_value *result_of(const td_node *node) {
    return node ? node->outputs[0] : NULL;
}

/* What an If gives for an output of one of its branches, or NULL. */
static const td_value *outside_branch(const graph_frame *frame, const td_value *value) {
    const td_graph *branch = &frame->graph->ir;
    for (size_t i = 0; i < TD_MIN(branch->output_count, frame->holder->output_count); i++)
        if (branch->outputs[i] == value && td_node_is(frame->holder, "If"))
            return frame->holder->outputs[i];
    return NULL;
}

/* Those of a model that the graph calls have its name first. */
static bool is_named_logits(const td_value *value) {
    return value->name &&
           (strcmp(value->name, "logits") == 0 || td_ends_with(value->name, ".logits"));
}

/* It follows every reader, since a loss may read the logits too, but only for `*steps` in all. */
static bool becomes_logits(const graph_frame *frame, const td_value *value, int *steps) {
    if (!value || (*steps)-- <= 0)
        return false;
    if (is_named_logits(value))
        return true;
    if (value->is_output && frame->outer)
        return becomes_logits(frame->outer, outside_branch(frame, value), steps);
    for (size_t i = 0; i < value->use_count; i++) {
        const td_node *reader = value->uses[i].node;
        if (td_is_one_of(reader->op->name, AFTER_HEAD) &&
            becomes_logits(frame, reader->outputs[0], steps))
            return true;
    }
    return false;
}

/* The sums of a MatMulInteger become floats by a Cast, and a Mul by both scales at once. */
static const td_value *dequantized(const td_value *sums) {
    const td_value *floats = result_of(reader_of(sums, "Cast"));
    const td_node *scaling = reader_of(floats, "Mul");
    const td_node *scale = scaling ? scaling->inputs[scaling->inputs[0] == floats]->producer : NULL;
    return scale && td_is_one_of(scale->op->name, "Mul|Div") ? scaling->outputs[0] : NULL;
}

static void find_operand_and_result(const graph_frame *frame, const product_op *op,
                                    td_layer *layer) {
    const td_node *product = layer->product;
    layer->x = product->inputs[0];
    layer->y = product->outputs[0];
    if (op->form == STATIC) {
        layer->x_scale = 1;
        layer->y_scale = product->inputs[op->y_scale] ? op->y_scale : 0;
    }
    if (op->form == DYNAMIC)
        layer->x = frame->facts[layer->x->id].unquantized;
    if (td_node_is(product, "MatMulInteger"))
        layer->y = dequantized(layer->y);
}

/* False unless the weight is a matrix. */
static bool find_sizes(const value_facts *weight, td_layer *layer) {
    const td_attr *attrs = layer->product->attrs;
    const bool op_transposes = td_attr_int_or(attrs, "transB", 0) != 0;
    if (td_attr_find(attrs, "K")) { /* The codes are not shaped as the matrix. */
        layer->inputs = td_attr_int(attrs, "K");
        layer->outputs = td_attr_int(attrs, "N");
        return td_attr_int_or(attrs, "transB", 1) != 0;
    }
    layer->inputs = weight->type->shape.sizes[op_transposes];
    layer->outputs = weight->type->shape.sizes[!op_transposes];
    layer->is_transposed = op_transposes == weight->is_transposed;
    return weight->type->shape.rank == 2;
}

static bool is_plain_product(const td_node *node) {
    return td_node_is(node, "MatMul") ||
           (td_node_is(node, "Gemm") && td_attr_float(node->attrs, "alpha") == 1);
}

static const td_node *adapter_of(const td_layer *layer) {
    const td_value *y =
        layer->y_scale ? result_of(reader_of(layer->y, "DequantizeLinear")) : layer->y;
    const td_node *adapter = reader_of(y, "Lora");
    return adapter && adapter->inputs[TD_LORA_Y] == y ? adapter : NULL;
}

static void note_layer(layer_search *search, const graph_frame *frame, const td_node *node,
                       const product_op *op) {
    const value_facts *weight = &frame->facts[node->inputs[op->weight]->id];
    if (!weight->has_weight || td_attr_int_or(node->attrs, "transA", 0) ||
        td_attr_int_or(node->attrs, "transBatchA", 0))
        return;
    td_layer layer = {.graph = frame->graph,
                      .product = node,
                      .weight = weight->source,
                      .dtype = weight->source_dtype,
                      .reads_buffer = weight->is_buffer,
                      .is_plain = weight->is_variable && is_plain_product(node) &&
                                  td_dtype_in(weight->source_dtype, TD_FLOATS)};
    find_operand_and_result(frame, op, &layer);
    bool is_integer_arithmetic =
        is_plain_product(node) && !td_dtype_in(weight->type->dtype, TD_FLOATS);
    if (!layer.x || !layer.y || !layer.y->name || is_integer_arithmetic ||
        !find_sizes(weight, &layer) || layer.inputs == 0 || layer.outputs == 0)
        return;
    layer.weight_number = (2 * weight->source_number) + layer.is_transposed;
    layer.makes_logits = becomes_logits(frame, layer.y, &(int){MOST_AFTER_HEAD});
    layer.adapter = adapter_of(&layer);
    search->layers->items[search->layers->count++] = layer;
}

/* ---- The walk ---- */

static const product_op *product_op_of(const td_node *node) {
    for (const product_op *op = product_ops; op < product_ops + TD_COUNT_OF(product_ops); op++)
        if (td_is_one_of(node->op->name, op->ops))
            return op;
    return NULL;
}

static size_t count_products(const td_loaded_graph *graph) {
    size_t count = 0;
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        count += product_op_of(node) != NULL;
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                count += count_products(td_graph_of(attr));
    }
    return count;
}

static graph_frame new_frame(td_builder *builder, const td_loaded_graph *graph) {
    return (graph_frame){graph,
                         td_build_alloc(builder, graph->ir.value_count, sizeof(value_facts))};
}

static void walk(layer_search *search, const graph_frame *frame);

static void walk_subgraph(layer_search *search, const graph_frame *outer, const td_node *holder,
                          const td_loaded_graph *graph) {
    graph_frame frame = new_frame(search->builder, graph);
    frame.holder = holder;
    frame.outer = outer;
    td_value *const *captured = holder->inputs + holder->input_count + graph->first_capture;
    for (size_t i = 0; i < graph->capture_count; i++)
        frame.facts[graph->captures[i]->id] = outer->facts[captured[i]->id];
    walk(search, &frame);
}

static void walk(layer_search *search, const graph_frame *frame) {
    for (size_t i = 0; i < frame->graph->ir.node_count; i++) {
        const td_node *node = frame->graph->ir.nodes[i];
        const product_op *op = product_op_of(node);
        if (reads_only_fixed(frame, node))
            note_results(search, frame, node);
        else if (op)
            note_layer(search, frame, node, op);
        else if (td_node_is(node, "DynamicQuantizeLinear"))
            frame->facts[node->outputs[0]->id].unquantized = node->inputs[0];
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (attr->type == TD_ATTR_GRAPH)
                walk_subgraph(search, frame, node, td_graph_of(attr));
        td_build_check(search->builder, td_job_poll(search->builder->job));
    }
}

static void search_graph(td_builder *builder, void *context) {
    layer_search *search = context;
    graph_frame frame = new_frame(builder, search->graph);
    note_variables(search, &frame);
    walk(search, &frame);
    search->layers->weight_count = 2 * search->source_count;
}

td_status td_find_layers(td_job *job, const td_loaded_graph *graph, const td_binding *variables,
                         size_t variable_count, td_arena *arena, td_layers *layers) {
    *layers =
        (td_layers){td_arena_alloc(arena, count_products(graph), sizeof(td_layer), &job->error)};
    if (!layers->items)
        return TD_RESOURCE_EXHAUSTED;
    td_builder builder;
    td_builder_init(&builder, job);
    td_status status =
        td_build(&builder, search_graph,
                 &(layer_search){&builder, graph, variables, variable_count, layers});
    td_builder_clear(&builder);
    return status;
}
