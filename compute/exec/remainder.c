/* The remainder of a graph is every node that follows from an unsized result. It also gets its own
 * copy of the nodes that prepare its weights, such as casts, so that its passes see whole patterns.
 *
 * Its nodes are copied out of the graph before any pass changes them, and are emitted again for
 * each set of types. The copy lies in the arena of the plan that it was cut from. Its plans may
 * stay in the cache for longer, but their keys have a serial number that is never used again. */
#include "compute/exec/remainder.h"

#include "compute/exec/executor/execute.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/argument.h"
#include "compute/plan/cache/cache.h"

/* With fewer weights, as after a detector's last layer, a plan for each size costs more to compile
 * than it saves. */
#define LEAST_WEIGHTS 65536
#define MOST_NESTED 4 /* a remainder may have one of its own */
#define MOST_GUESSED_ELEMENTS 65536

typedef struct {
    const td_loaded_graph *source;
    td_graph graph; /* its inputs have the first ids */
    bool *sizes;    /* by input: whether sizes depend on its elements */
    int depth;
} cut_graph;

/* ---- Finding it ---- */

typedef enum { STAYS, PREPARES_WEIGHTS, COPIED, MOVED } fate;

static fate fate_of(const fate *fates, const td_value *value) {
    return value && value->producer ? fates[value->producer->id] : STAYS;
}

static fate first_fate(const fate *fates, const td_node *node) {
    bool reads_only_weights = td_node_is_static(node);
    for (size_t i = 0; i < td_node_operand_count(node); i++) {
        const td_value *input = node->inputs[i];
        if (!input || input->constant)
            continue;
        if (fate_of(fates, input) == MOVED || (input->producer && !input->sized))
            return MOVED;
        reads_only_weights &= fate_of(fates, input) == PREPARES_WEIGHTS;
    }
    return reads_only_weights ? PREPARES_WEIGHTS : STAYS;
}

static bool is_in_remainder(fate of_node) {
    return of_node == COPIED || of_node == MOVED;
}

/* The order of effects, and what a late op differentiates, must be seen in one graph. A GPU's
 * cached plan leaves its results in memory that its next run writes again. */
static bool can_be_cut(const td_builder *builder) {
    const td_graph *graph = &builder->graph;
    for (size_t i = 0; i < graph->node_count; i++)
        if (td_node_has_effects(graph->nodes[i]) || (graph->nodes[i]->op->flags & TD_OP_LATE))
            return false;
    return graph->update_count == 0 && td_target_placement(&builder->target) == TD_ON_HOST;
}

static bool has_dynamic_node(const td_graph *graph) {
    for (size_t i = 0; i < graph->node_count; i++)
        if (!td_node_is_static(graph->nodes[i]))
            return true;
    return false;
}

/* By node id; NULL if no remainder is worth a plan. */
static const fate *find_fates(td_builder *builder) {
    const td_graph *graph = &builder->graph;
    if (!has_dynamic_node(graph) || !can_be_cut(builder))
        return NULL;
    fate *fates = td_build_alloc(builder, graph->node_count, sizeof *fates);
    for (size_t i = 0; i < graph->node_count; i++)
        fates[i] = first_fate(fates, graph->nodes[i]);
    int64_t weights = 0;
    for (size_t i = graph->node_count; i-- > 0;) {
        const td_node *node = graph->nodes[i];
        for (size_t k = 0; is_in_remainder(fates[i]) && k < td_node_operand_count(node); k++) {
            const td_value *input = node->inputs[k];
            if (fate_of(fates, input) == PREPARES_WEIGHTS)
                fates[input->producer->id] = COPIED;
            if (input && input->constant && input->shape.rank > 1 && k < node->input_count)
                weights += TD_MIN(td_shape_count(&input->shape), LEAST_WEIGHTS);
        }
    }
    return weights >= LEAST_WEIGHTS ? fates : NULL;
}

bool td_has_remainder(td_builder *builder) {
    return find_fates(builder) != NULL;
}

/* ---- Cutting it off ---- */

typedef struct {
    td_builder *builder;
    cut_graph *cut;
    td_value **copies;   /* by the id of the original */
    td_value **operands; /* the originals of the inputs */
} copier;

static td_value *copy_value(const copier *c, const td_value *value) {
    if (value && !c->copies[value->id]) {
        td_value *copy = td_build_alloc(c->builder, 1, sizeof *copy);
        *copy = (td_value){
            .id = c->cut->graph.value_count++, .name = value->name, .constant = value->constant};
        c->copies[value->id] = copy;
    }
    return value ? c->copies[value->id] : NULL;
}

static td_value **copy_values(const copier *c, td_value *const *values, size_t count) {
    td_value **copies = td_build_alloc(c->builder, count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++)
        copies[i] = copy_value(c, values[i]);
    return copies;
}

static bool is_sizing(const td_node *node, size_t position) {
    return position < node->input_count && (td_input_slot(node, position)->flags & TD_SIZING);
}

static void list_inputs(const copier *c, const fate *fates, const td_node *node) {
    for (size_t i = 0; i < td_node_operand_count(node); i++) {
        td_value *input = node->inputs[i];
        if (!input || input->constant || is_in_remainder(fate_of(fates, input)))
            continue;
        size_t id = copy_value(c, input)->id;
        c->operands[id] = input;
        c->cut->sizes[id] |= is_sizing(node, i);
    }
}

static td_node *copy_node(const copier *c, const td_node *node) {
    td_node *copy = td_build_alloc(c->builder, 1, sizeof *copy);
    *copy = *node;
    copy->inputs = copy_values(c, node->inputs, td_node_operand_count(node));
    copy->outputs = copy_values(c, node->outputs, node->output_count);
    return copy;
}

static void copy_remainder(const copier *c, const fate *fates) {
    const td_graph *whole = &c->builder->graph;
    td_graph *part = &c->cut->graph;
    for (size_t i = 0; i < whole->node_count; i++)
        if (is_in_remainder(fates[i]))
            list_inputs(c, fates, whole->nodes[i]);
    part->input_count = part->value_count;
    part->inputs = copy_values(c, c->operands, part->input_count);
    part->nodes = td_build_alloc(c->builder, whole->node_count, sizeof(td_node *));
    for (size_t i = 0; i < whole->node_count; i++)
        if (is_in_remainder(fates[i]))
            part->nodes[part->node_count++] = copy_node(c, whole->nodes[i]);
    part->outputs = td_build_alloc(c->builder, whole->output_count, sizeof(td_value *));
    for (size_t i = 0; i < whole->output_count; i++)
        if (fate_of(fates, whole->outputs[i]) == MOVED)
            part->outputs[part->output_count++] = copy_value(c, whole->outputs[i]);
}

static void cut_off(td_builder *builder, const td_loaded_graph *source, int depth) {
    static _Atomic int64_t last_serial;
    const fate *fates = depth < MOST_NESTED ? find_fates(builder) : NULL;
    if (!fates)
        return;
    td_graph *graph = &builder->graph;
    cut_graph *cut = td_build_alloc(builder, 1, sizeof *cut);
    *cut = (cut_graph){.source = source,
                       .sizes = td_build_alloc(builder, graph->value_count, sizeof(bool)),
                       .depth = depth};
    copier c = {builder, cut, td_build_alloc(builder, graph->value_count, sizeof(td_value *)),
                td_build_alloc(builder, graph->value_count, sizeof(td_value *))};
    copy_remainder(&c, fates);

    td_value **results = td_build_alloc(builder, cut->graph.output_count, sizeof(td_value *));
    td_builder_emit_for(builder, NULL, NULL);
    td_emit_many(builder, "Remainder", TD_ATTRS(TD_INT("serial", ++last_serial)), c.operands,
                 cut->graph.input_count, results, cut->graph.output_count);
    ((td_attr *)td_attr_get(results[0]->producer->attrs, "serial"))->loaded = cut;
    for (size_t i = 0; i < graph->output_count; i++)
        if (fate_of(fates, graph->outputs[i]) == MOVED) {
            (*results)->name = graph->outputs[i]->name;
            graph->outputs[i] = *results++;
        }
    td_builder_tidy(builder);
}

void td_cut_remainder(td_builder *builder, const td_loaded_graph *graph) {
    cut_off(builder, graph, 0);
}

/* ---- Guessing its sizes ---- */

static td_value *guessed(td_builder *builder, td_value *value, int64_t size) {
    if (value->constant || !value->sized || td_shape_count(&value->shape) > MOST_GUESSED_ELEMENTS)
        return value;
    size_t count = (size_t)td_shape_count(&value->shape), bytes = td_dtype_size(value->dtype);
    char *elements = td_build_alloc(builder, count, bytes);
    for (size_t i = 0; i < count; i++)
        td_convert(elements + (i * bytes), value->dtype, &size, TD_INT64, 1);
    return td_constant_data(builder, value->dtype, value->shape, elements);
}

void td_guess_remainder(td_builder *builder, int64_t size) {
    for (size_t i = 0, end = builder->graph.node_count; i < end; i++) {
        const td_node *node = builder->graph.nodes[i];
        if (td_node_is_static(node))
            continue;
        size_t count = td_node_operand_count(node);
        td_value **operands =
            td_build_alloc(builder, count + node->output_count, sizeof(td_value *));
        for (size_t k = 0; k < count; k++) {
            operands[k] = td_value_current(node->inputs[k]);
            if (operands[k] && is_sizing(node, k))
                operands[k] = guessed(builder, operands[k], size);
        }
        td_builder_emit_for(builder, node, node->fusion);
        td_emit_again(builder, node, operands, operands + count);
        for (size_t k = 0; k < node->output_count; k++)
            if (node->outputs[k])
                td_value_replace(node->outputs[k], operands[count + k]);
    }
    td_builder_emit_for(builder, NULL, NULL);
    td_builder_tidy(builder);
}

/* ---- Running it ---- */

typedef struct {
    const cut_graph *cut;
    td_tensor *const *operands;
} invocation;

static td_argument argument_at(const invocation *run, size_t index) {
    td_tensor *tensor = run->operands[index];
    bool is_short = tensor->kind == TD_DENSE && td_tensor_count(tensor) <= (int64_t)2 * TD_MAX_RANK;
    return (td_argument){tensor, .as_constant = run->cut->sizes[index] && is_short};
}

/* What the copies have become in a builder, whose `values` are by their ids. */
static td_value **emitted(td_builder *builder, td_value **values, td_value *const *copies,
                          size_t count) {
    td_value **list = td_build_alloc(builder, count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++) {
        const td_value *copy = copies[i];
        if (!copy)
            continue;
        if (!values[copy->id])
            values[copy->id] = td_constant(builder, copy->constant);
        list[i] = values[copy->id];
        if (!list[i]->name)
            list[i]->name = copy->name;
    }
    return list;
}

static void build(td_builder *builder, void *context) {
    const invocation *run = context;
    const td_graph *graph = &run->cut->graph;
    td_value **values = td_build_alloc(builder, graph->value_count, sizeof(td_value *));
    for (size_t i = 0; i < graph->input_count; i++)
        values[i] = td_argument_emit(builder, argument_at(run, i));
    for (size_t i = 0; i < graph->node_count; i++) {
        const td_node *node = graph->nodes[i];
        td_value **outputs = td_build_alloc(builder, node->output_count, sizeof(td_value *));
        builder->fusion = node->fusion;
        td_emit_again(builder, node,
                      emitted(builder, values, node->inputs, td_node_operand_count(node)), outputs);
        for (size_t k = 0; k < node->output_count; k++)
            if (node->outputs[k])
                values[node->outputs[k]->id] = outputs[k];
    }
    builder->fusion = NULL;
    td_set_outputs(builder, emitted(builder, values, graph->outputs, graph->output_count),
                   graph->output_count);
    cut_off(builder, run->cut->source, run->cut->depth + 1);
}

/* Out of line, so that the key is off the stack while the plan runs. */
TD_OUT_OF_LINE static td_status find_plan(td_job *job, invocation *run, int64_t serial,
                                          td_plan **plan) {
    td_arena arena = {.account = job->account};
    td_key_writer writer;
    td_plan_key_begin(&writer, job, NULL, &arena);
    td_key_add(&writer, (uint64_t)serial);
    for (size_t i = 0; i < run->cut->graph.input_count; i++)
        td_key_add_argument(&writer, argument_at(run, i));
    td_cache_key key;
    td_status status = td_key_finish(&writer, &key);
    if (status == TD_OK)
        status = td_plan_cache_get(job, run->cut->source->root->plans, &key, build, run, plan);
    td_arena_clear(&arena);
    return status;
}

td_status td_remainder_run(td_job *job, const td_node *node, td_tensor *const *operands,
                           const td_eager_options *options, td_node_runner *run_node,
                           td_tensor **outputs) {
    const td_attr *serial = td_attr_get(node->attrs, "serial");
    invocation run = {serial->loaded, operands};
    td_plan *plan = NULL;
    TD_TRY(find_plan(job, &run, serial->integer, &plan));
    size_t bound = 0;
    td_tensor **inputs =
        td_alloc_zeroed(job->account, 2 * node->input_count, sizeof(td_tensor *), &job->error);
    td_status status = inputs ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < node->input_count && status == TD_OK; i++)
        status = td_argument_bind(job, argument_at(&run, i), inputs, &bound);
    if (status == TD_OK)
        status = td_execute(job, &plan->schedule, run_node, inputs, options->profile, outputs);
    td_tensors_release(inputs, bound);
    td_free(inputs);
    td_plan_release(plan);
    return status;
}

static const td_op ops[] = {
    {"Remainder", .inputs = {{"inputs", 0, TD_VARIADIC, TD_ANY_KIND}},
     .outputs = {{"outputs", .flags = TD_VARIADIC}},
     .attrs = {{TD_REQUIRED_ATTR("serial", TD_ATTR_INT)}}, .flags = TD_OP_INTERNAL},
};
TD_REGISTER_OPS(ops);
