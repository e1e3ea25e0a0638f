/* Proves that rows are independent, by abstract interpretation of the loaded graph.
 *
 * The graph is emitted twice, side by side: for one row alone, and for the whole batch. That sizes
 * every value and folds the arithmetic on shapes, but computes nothing from the inputs. So each
 * value has a pair of forms, and a walk over the nodes labels how the two are related (pair.h):
 *
 *     shared    the same in both runs, as a weight is
 *     stacked   the batched form is each row's own form, joined along one axis
 *     mixed     neither could be shown
 *
 * The inputs start out stacked on axis 0, and the variables shared. A node that is random or has
 * effects gives mixed outputs, and one that reads only shared values gives shared ones. Any other
 * output starts out mixed, and three methods try to do better: the op's rule for axes (rules.c),
 * the indices of a Gather, and the elements of constants (both in constants.c). The proof holds if
 * every output of the graph ends up stacked on axis 0.
 *
 * For example, MatMul(x, w) carries axis 0 of x to axis 0 of its result, which is then stacked.
 * Softmax of that along axis 1 is stacked too, but along axis 0 it is mixed. Shape(x) is a constant
 * that differs between the runs, so it is mixed: it may size a Reshape or an Expand, but makes
 * anything else mixed. That catches a graph that uses the number of rows as a value. */
#include "compute/exec/independence/proof.h"

#include "compute/exec/independence/pair.h"
#include "compute/graph/builder/branches.h"
#include "compute/graph/builder/driver.h"

#include <inttypes.h>

typedef struct {
    const td_loaded_graph *graph;
    const td_scope *variables;
    td_tensor *const *inputs;
    int64_t rows;
    int64_t rows_alone; /* 1, unless the walk only asks whether the graph takes `rows` */

    td_builder *builder;
    bool is_emitting_batched; /* which of the two runs a failure belongs to */
    bool is_proved;
} proof;

static void walk(proof *p, const td_loaded_graph *graph, td_pair *pairs);

static bool is_sized_and_dense(const td_value *value) {
    return value->sized && value->levels == 0;
}

bool td_pair_shapes_agree(const td_pair *pair) {
    return is_sized_and_dense(pair->alone) && is_sized_and_dense(pair->batched) &&
           pair->alone->dtype == pair->batched->dtype &&
           td_shape_equal(&pair->alone->shape, &pair->batched->shape);
}

int td_stacking_axis(const td_pair *pair, int64_t rows) {
    const td_shape *alone = &pair->alone->shape, *batched = &pair->batched->shape;
    if (!is_sized_and_dense(pair->alone) || !is_sized_and_dense(pair->batched) ||
        alone->rank != batched->rank)
        return TD_NO_AXIS;
    int found = TD_NO_AXIS;
    for (int axis = 0; axis < alone->rank; axis++) {
        if (alone->sizes[axis] == batched->sizes[axis])
            continue;
        bool is_multiple =
            batched->sizes[axis] % rows == 0 && batched->sizes[axis] / rows == alone->sizes[axis];
        if (found != TD_NO_AXIS || !is_multiple)
            return TD_NO_AXIS;
        found = axis;
    }
    return found;
}

void td_stack_whole(td_pair *pair, int axis) {
    pair->relation = TD_STACKED;
    pair->axis = axis;
    pair->block = pair->alone->shape.sizes[axis];
}

static td_pair shared(td_value *value) {
    return (td_pair){value, value, TD_SHARED};
}

/* ---- One node ---- */

/* The node's outputs in one of the two runs. */
static td_value **emit(proof *p, const td_paired_node *paired, bool batched) {
    const td_node *node = paired->node;
    size_t count = td_node_operand_count(node);
    td_value **operands =
        td_build_alloc(p->builder, count + node->output_count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++)
        operands[i] = batched ? paired->inputs[i].batched : paired->inputs[i].alone;
    p->is_emitting_batched = batched;
    td_emit_again(p->builder, node, operands, operands + count);
    return operands + count;
}

/* Whether the nodes that were emitted from `first` on depend on their operands alone. */
static bool are_deterministic(const td_graph *emitted, size_t first) {
    for (size_t i = first; i < emitted->node_count; i++) {
        const td_node *node = emitted->nodes[i];
        if (node->keyed || td_node_has_effects(node) || td_node_is(node, "RandomKey") ||
            td_node_is(node, "RandomDraw"))
            return false;
    }
    return true;
}

static bool are_all_shared(const td_paired_node *paired) {
    for (size_t i = 0; i < td_node_operand_count(paired->node); i++)
        if (paired->inputs[i].relation != TD_SHARED)
            return false;
    return true;
}

static bool reads_sizes(const td_node *node) {
    return td_node_is(node, "Shape") || td_node_is(node, "Size");
}

/* The node to blame if an output turns out to be mixed. */
static const td_node *cause_of(const td_paired_node *paired) {
    const td_node *node = paired->node;
    for (size_t i = 0; i < td_node_operand_count(node) && !reads_sizes(node); i++)
        if (paired->inputs[i].relation == TD_MIXED && !td_decides_only_type(node, i))
            return paired->inputs[i].cause;
    return node;
}

static void relate(const td_paired_node *paired, size_t position, td_pair *output) {
    const td_pair *first = &paired->inputs[0];
    if (output->alone == first->alone && output->batched == first->batched) {
        *output = *first; /* The op passed it on, as a Dropout does that is not training. */
        return;
    }
    td_relate_by_rule(paired, position, output);
    if (output->relation == TD_MIXED)
        td_relate_by_indices(paired, output);
    if (output->relation == TD_MIXED)
        td_relate_by_elements(paired->rows, output);
}

static void visit_op(proof *p, const td_paired_node *paired, td_pair *pairs) {
    const td_node *node = paired->node;
    size_t first_emitted = p->builder->graph.node_count;
    bool is_shared = are_all_shared(paired);
    td_value **alone = emit(p, paired, false);
    td_value **batched = is_shared ? alone : emit(p, paired, true);
    bool is_deterministic = are_deterministic(&p->builder->graph, first_emitted);
    const td_node *cause = is_deterministic ? cause_of(paired) : node;
    for (size_t i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        td_pair *output = &pairs[node->outputs[i]->id];
        *output = (td_pair){alone[i], batched[i], TD_MIXED, .cause = cause};
        if (is_deterministic && is_shared)
            output->relation = TD_SHARED;
        else if (is_deterministic)
            relate(paired, i, output);
    }
}

static void visit_inlined(proof *p, const td_paired_node *paired, const td_loaded_graph *graph,
                          td_pair *pairs) {
    const td_node *node = paired->node;
    td_pair *inner = td_build_alloc(p->builder, graph->ir.value_count, sizeof *inner);
    for (size_t i = 0; i < TD_MIN(graph->ir.input_count, node->input_count); i++)
        inner[graph->ir.inputs[i]->id] = paired->inputs[i];
    for (size_t i = 0; i < graph->capture_count; i++)
        inner[graph->captures[i]->id] =
            paired->inputs[node->input_count + graph->first_capture + i];
    walk(p, graph, inner);
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            pairs[node->outputs[i]->id] = inner[graph->ir.outputs[i]->id];
}

/* `pairs` is by value id. Loading has bounded how deep graphs nest. */
static void walk(proof *p, const td_loaded_graph *graph, td_pair *pairs) {
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        td_pair *inputs = td_build_alloc(p->builder, td_node_operand_count(node), sizeof *inputs);
        for (size_t k = 0; k < td_node_operand_count(node); k++)
            inputs[k] = node->inputs[k] ? pairs[node->inputs[k]->id] : shared(NULL);
        td_paired_node paired = {p->builder, p->rows, node, inputs};
        const bool is_shared = node->input_count > 0 && inputs[0].relation == TD_SHARED;
        const td_loaded_graph *inlined = td_inlined_graph(node, is_shared ? inputs[0].alone : NULL);
        if (inlined)
            visit_inlined(p, &paired, inlined, pairs);
        else
            visit_op(p, &paired, pairs);
    }
}

/* ---- The whole graph ---- */

static td_value *parameter_with_rows(td_builder *builder, const td_tensor *like, int64_t rows) {
    td_tensor type = {.dtype = like->dtype, .shape = like->shape};
    type.shape.sizes[0] = rows;
    td_build_check(builder, td_shape_check(&type.shape, builder->error));
    return td_parameter(builder, &type);
}

static void emit_sources(const proof *p, td_pair *pairs) {
    td_builder *builder = p->builder;
    for (size_t i = 0; i < p->graph->ir.input_count; i++) {
        td_pair *input = &pairs[p->graph->ir.inputs[i]->id];
        input->alone = parameter_with_rows(builder, p->inputs[i], p->rows_alone);
        input->batched = parameter_with_rows(builder, p->inputs[i], p->rows);
        td_stack_whole(input, 0);
    }
    for (size_t i = 0; i < p->graph->variable_count; i++) {
        const td_value *declared = p->graph->variables[i];
        const td_variable *variable = td_scope_find_local(p->variables, declared->name);
        if (!variable)
            td_build_fail(builder, TD_NOT_FOUND, "the variable '%s' was dropped", declared->name);
        /* As a constant, a ragged variable would lose its offsets. */
        bool is_ragged = variable->value->kind == TD_RAGGED;
        pairs[declared->id] = shared(is_ragged ? td_parameter(builder, variable->value)
                                               : td_constant(builder, variable->value));
    }
    builder->random = td_parameter(builder, &(td_tensor){.dtype = TD_INT64, .shape = TD_SHAPE(2)});
}

static bool check_output(const td_pair *output, const char *name, td_error *error) {
    if (output->alone && output->relation == TD_STACKED && output->axis == 0 &&
        output->alone->shape.sizes[0] == 1)
        return true;
    if (output->relation != TD_MIXED) {
        td_error_set(error, "the output '%s' does not have a row for each row of the inputs", name);
        return false;
    }
    td_error_set(error, reads_sizes(output->cause)
                            ? "the number of rows that it reads may change a row's result"
                            : "a row's result may differ from what the row gets alone");
    td_node_blame(output->cause, error);
    return false;
}

static void prove(td_builder *builder, void *context) {
    proof *p = context;
    const td_loaded_graph *graph = p->graph;
    p->builder = builder;
    if (graph->has_effects || graph->ir.update_count > 0) {
        td_error_set(builder->error, "a run has effects besides its outputs");
        return;
    }
    td_pair *pairs = td_build_alloc(builder, graph->ir.value_count, sizeof *pairs);
    emit_sources(p, pairs);
    walk(p, graph, pairs);
    p->is_proved = true;
    for (size_t i = 0; i < graph->ir.output_count && p->is_proved; i++)
        p->is_proved = check_output(&pairs[graph->ir.outputs[i]->id], graph->desc->outputs[i].name,
                                    builder->error);
}

static td_status attempt(td_job *job, proof *p) {
    td_builder builder;
    td_builder_init(&builder, job);
    /* Ops mean the same on every device, and constants are compared on the host. */
    builder.target = td_cpu_target(NULL);
    td_status status = td_build(&builder, prove, p);
    td_builder_clear(&builder);
    return status;
}

static bool is_interruption(td_status status) {
    return status == TD_CANCELLED || status == TD_DEADLINE_EXCEEDED ||
           status == TD_RESOURCE_EXHAUSTED;
}

/* Emitting the graph for one row has failed. If it also fails for all the rows, the inputs are
 * invalid. Otherwise the graph only has a fixed batch size, or the like, and nothing is proved. */
static td_status judge_failure_alone(td_job *job, proof *p, td_row_verdict *verdict) {
    td_error cause = job->error;
    p->rows_alone = p->rows;
    td_status status = attempt(job, p);
    if (is_interruption(status))
        return status;
    *verdict = status == TD_OK ? TD_ROWS_UNPROVED : TD_ROWS_INVALID;
    td_error_set(&job->error, "it does not take a single row: %s", cause.message);
    return TD_OK;
}

td_status td_prove_rows_independent(td_job *job, const td_loaded_graph *graph,
                                    const td_scope *variables, td_tensor *const *inputs,
                                    int64_t rows, td_row_verdict *verdict) {
    proof p = {graph, variables, inputs, rows, .rows_alone = 1};
    td_status status = attempt(job, &p);
    if (is_interruption(status))
        return status;
    if (status != TD_OK && !p.is_emitting_batched)
        return judge_failure_alone(job, &p, verdict);
    *verdict = p.is_proved ? TD_ROWS_INDEPENDENT : TD_ROWS_UNPROVED;
    if (status != TD_OK)
        td_error_prepend(&job->error, "it does not take %" PRId64 " rows: ", rows);
    return TD_OK;
}
