#include "compute/autograd/replay_backward.h"

#include "compute/autograd/differentiate.h"
#include "compute/autograd/replay_node.h"
#include "compute/autograd/sequence_gradient.h"
#include "compute/core/call.h"
#include "compute/exec/eager.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/argument.h"

#include <string.h>

typedef struct {
    const td_computation *computation;
    td_tensor *const *seeds;
    td_value **gradients;
} replay;

/* A traced constant for an operand that wants a gradient. It is made dense and plain first.
 * Otherwise ops would be emitted on its parts, and no gradient would reach the whole. */
static td_value *trace(td_builder *builder, td_tensor *tensor) {
    td_tensor *plain = NULL;
    if (tensor->kind == TD_ROW_SPARSE) {
        td_shape shape = td_dense_shape(tensor);
        const td_attr *attrs = TD_ATTRS(TD_INTS("shape", shape.sizes, shape.rank));
        td_build_check(builder, td_op_run(builder->job, "View", attrs, &tensor, 1, &plain));
    } else {
        td_build_check(builder, td_tensor_unpack(builder->job, tensor, &plain));
    }
    td_builder_hold(builder, plain);
    return td_traced(builder, plain);
}

static const bool *nodes_behind_seeds(td_builder *builder, const replay *work) {
    const td_computation *computation = work->computation;
    const td_loaded_graph *graph = computation->graph;
    bool *needed = td_build_alloc(builder, graph->ir.node_count, sizeof *needed);
    for (size_t i = 0; i < computation->result_count; i++)
        if (work->seeds[i] && computation->results[i]->producer)
            needed[computation->results[i]->producer->id] = true;
    for (size_t i = graph->ir.node_count; i-- > 0;)
        for (size_t k = 0; needed[i] && k < td_node_operand_count(graph->ir.nodes[i]); k++) {
            const td_value *operand = graph->ir.nodes[i]->inputs[k];
            if (operand && operand->producer)
                needed[operand->producer->id] = true;
        }
    return needed;
}

/* Ops on a ragged constant give dense values, but ops on a ragged feed pass its offsets on. This
 * makes a constant behave like the feed that it was in the forward run. */
static td_value *as_fed(td_builder *builder, td_value *operand) {
    if (!operand || !operand->levels)
        return operand;
    td_value *fed = TD_OP(builder, "WithLevels", operand, td_traced(builder, operand->constant));
    fed->levels = operand->levels;
    fed->lod = operand->lod;
    return fed;
}

static void emit_graph(td_builder *builder, const replay *work, td_value *const *operands,
                       td_value **results) {
    const td_computation *computation = work->computation;
    const td_loaded_graph *graph = computation->graph;
    td_value **values = td_build_alloc(builder, graph->ir.value_count, sizeof(td_value *));
    for (size_t i = 0; i < computation->operand_count; i++)
        values[td_computation_operand(graph, i)->id] = as_fed(builder, operands[i]);
    td_inline_into(builder, graph, values, nodes_behind_seeds(builder, work));
    for (size_t i = 0; i < computation->result_count; i++)
        results[i] = values[computation->results[i]->id];
}

static void emit_backward(td_builder *builder, void *context) {
    replay *work = context;
    const td_computation *computation = work->computation;
    size_t count = computation->operand_count, result_count = computation->result_count;
    td_value **operands =
        td_build_alloc(builder, (3 * count) + (2 * result_count), sizeof(td_value *));
    td_value **sources = operands + count, **gradients = sources + count;
    td_value **results = gradients + count, **seeds = results + result_count;
    for (size_t i = 0; i < count; i++) {
        td_tensor *operand = computation->operands[i];
        if (computation->wanted[i] && td_dtype_in(operand->dtype, TD_FLOATS | TD_QUANTIZED))
            operands[i] = sources[i] = trace(builder, operand);
        else if (operand)
            operands[i] = td_constant(builder, operand);
    }
    if (computation->random)
        builder->random = td_constant(builder, computation->random);
    if (computation->node)
        td_emit_again(builder, computation->node, operands, results);
    else
        emit_graph(builder, work, operands, results);
    for (size_t i = 0; i < result_count; i++)
        seeds[i] = work->seeds[i] ? td_constant(builder, work->seeds[i]) : NULL;
    td_differentiate(builder, &(td_differentiation){.results = results,
                                                    .seeds = seeds,
                                                    .result_count = result_count,
                                                    .sources = sources,
                                                    .sparse = computation->sparse,
                                                    .gradients = gradients,
                                                    .source_count = count});
    work->gradients = gradients;
}

static td_status apply_rule(td_job *job, const td_backward_rule *rule,
                            const td_computation *computation, td_tensor *const *seeds,
                            td_tensor **gradients) {
    bool is_needed = false;
    for (size_t i = 0; i < computation->operand_count; i++) {
        gradients[i] = NULL;
        is_needed |= td_takes_gradient(computation, i);
    }
    td_status status = is_needed ? rule->backward(job, computation, seeds, gradients) : TD_OK;
    if (status != TD_OK)
        td_tensors_release(gradients, computation->operand_count);
    return status;
}

td_status td_replay_backward(td_job *job, const td_computation *computation,
                             td_tensor *const *seeds, td_tensor **gradients) {
    const td_backward_rule *rule =
        computation->node ? td_backward_rule_of(computation->node->op) : NULL;
    if (rule)
        return apply_rule(job, rule, computation, seeds, gradients);
    td_builder builder;
    td_builder_init(&builder, job);
    builder.target.variant = computation->variant;
    replay work = {.computation = computation, .seeds = seeds};
    td_status status = td_build(&builder, emit_backward, &work);
    if (status == TD_OK)
        status = td_evaluate(&builder, work.gradients, computation->operand_count,
                             computation->optimize, gradients);
    td_builder_clear(&builder);
    return status;
}

/* A row-sparse tensor without rows. */
static td_status make_sparse_zeros(td_job *job, td_dtype dtype, td_shape shape, td_tensor **zero) {
    int64_t height = shape.sizes[0];
    shape.sizes[0] = 0;
    td_tensor *ids = NULL, *rows = NULL;
    td_status status = td_tensor_create(job, TD_INT64, &TD_SHAPE(0), &ids);
    if (status == TD_OK)
        status = td_tensor_create(job, dtype, &shape, &rows);
    if (status == TD_OK)
        status = td_tensor_row_sparse(job, ids, rows, height, zero);
    td_tensor_release(ids);
    td_tensor_release(rows);
    return status;
}

/* A Replay node must give all its outputs, even for an operand that no gradient reached, as when
 * the branch that was taken did not read it. An operand that turns out to be no float gets float32
 * zeros, which its producer ignores. */
static td_status make_zero_gradient(td_job *job, const td_tensor *operand, bool is_sparse,
                                    td_tensor **zero) {
    td_dtype dtype = td_gradient_dtype(operand->dtype);
    td_shape shape = td_dense_shape(operand);
    if (operand->kind == TD_ARRAY)
        return td_sequence_gradient(job, dtype, 0, NULL, 0, zero);
    if (is_sparse && shape.rank > 0)
        return make_sparse_zeros(job, dtype, shape, zero);
    TD_TRY(td_tensor_create(job, dtype, &shape, zero));
    memset((*zero)->data, 0, td_tensor_bytes(*zero));
    return TD_OK;
}

static td_status run_replay(td_call *call) {
    const td_replay_recipe *saved = (const td_replay_recipe *)td_attr_graph(call->attrs, "of");
    size_t count = td_node_operand_count(&saved->node), all = count + saved->node.output_count;
    td_tensor **given =
        td_alloc_zeroed(call->job->account, all + count, sizeof(td_tensor *), call->error);
    if (!given)
        return TD_RESOURCE_EXHAUSTED;
    td_tensor **gradients = given + all;
    for (size_t i = 0, next = 0; i < all; i++)
        given[i] = saved->present[i] ? call->inputs[next++] : NULL;
    td_computation computation = {.node = &saved->node,
                                  .result_count = saved->node.output_count,
                                  .operands = given,
                                  .wanted = saved->wanted,
                                  .sparse = saved->sparse,
                                  .operand_count = count};
    td_status status = td_replay_backward(call->job, &computation, given + count, gradients);
    for (size_t i = 0; i < count && status == TD_OK; i++)
        if (saved->wanted[i] && !gradients[i])
            status = make_zero_gradient(call->job, given[i], saved->sparse[i], &gradients[i]);
    for (size_t i = 0, next = 0; i < count && status == TD_OK; i++)
        if (saved->wanted[i])
            td_give_output(call, next++, td_tensor_retain(gradients[i]));
    td_tensors_release(gradients, count);
    td_free((void *)given);
    return status;
}

static const td_op ops[] = {
    {.name = "Replay",
     .inputs = {{"operands", TD_STORED_DTYPES, TD_VARIADIC, TD_ANY_KIND}},
     .outputs = {{"gradients", 0, TD_VARIADIC}},
     .attrs = {{TD_REQUIRED_ATTR("of", TD_ATTR_STRING)}},
     .flags = TD_OP_INTERNAL,
     .run = run_replay},
};
TD_REGISTER_OPS(ops);
