/* A client's single op: checked once, and run on a scope. */
#include "compute/exec/eager.h"
#include "compute/graph/loader/load.h"
#include "compute/plan/cache/cache.h"

struct td_operation {
    atomic_long references;
    td_loaded_root loaded;
};

static bool has_subgraph(const td_node *node) {
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (td_graph_of(attr))
            return true;
    return false;
}

td_status td_operation_create(td_job *job, const td_node_desc *desc, td_operation **operation) {
    td_operation *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    made->references = 1;
    td_status status = td_node_load(job, desc, &made->loaded);
    if (status == TD_OK && has_subgraph(td_operation_node(made)))
        status = td_plan_cache_create(job, true, &made->loaded.plans);
    if (status == TD_OK)
        *operation = made;
    else
        td_operation_release(made);
    return status;
}

td_operation *td_operation_retain(td_operation *operation) {
    atomic_fetch_add_explicit(&operation->references, 1, memory_order_relaxed);
    return operation;
}

void td_operation_release(td_operation *operation) {
    if (!operation || atomic_fetch_sub(&operation->references, 1) != 1)
        return;
    td_plan_cache_destroy(operation->loaded.plans);
    td_loaded_root_clear(&operation->loaded);
    td_free(operation);
}

const td_node *td_operation_node(const td_operation *operation) {
    return operation->loaded.graph.ir.nodes[0];
}

static const char *name_of(const td_value *value) {
    return value ? value->name : NULL;
}

static td_status write_outputs(td_job *job, const td_node *node, td_scope *scope,
                               td_tensor *const *outputs) {
    td_status status = TD_OK;
    td_variable *variable = NULL;
    for (size_t i = 0; i < node->output_count && status == TD_OK; i++)
        if (name_of(node->outputs[i]))
            status = td_scope_declare(scope, node->outputs[i]->name, &variable, &job->error);
    for (size_t i = 0; i < node->output_count; i++) {
        const char *name = name_of(node->outputs[i]);
        if (name && status != TD_OK)
            td_scope_abandon(scope, name);
        else if (name)
            status = td_scope_put(scope, name, outputs[i], &job->error);
    }
    return status;
}

static td_status run_on_scope(td_job *job, const td_node *node, td_scope *scope,
                              const td_eager_options *options, td_tensor **operands) {
    size_t count = td_node_operand_count(node);
    for (size_t i = 0; i < count; i++) {
        const char *name = name_of(node->inputs[i]);
        const td_variable *variable = name ? td_scope_find(scope, name) : NULL;
        if (name && !variable)
            return TD_FAIL(&job->error, TD_NOT_FOUND, "there is no variable '%s'", name);
        operands[i] = variable ? variable->value : NULL;
    }
    TD_TRY(td_node_run(job, node, operands, options, operands + count));
    td_status status = write_outputs(job, node, scope, operands + count);
    td_tensors_release(operands + count, node->output_count);
    return status;
}

td_status td_operation_run(td_job *job, const td_operation *operation, td_scope *scope,
                           const td_eager_options *options) {
    const td_node *node = td_operation_node(operation);
    td_tensor **operands =
        td_alloc_zeroed(job->account, td_node_operand_count(node) + node->output_count,
                        sizeof(td_tensor *), &job->error);
    if (!operands)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = run_on_scope(job, node, scope, options, operands);
    td_free(operands);
    return status;
}
