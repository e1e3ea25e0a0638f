/* A probe that fails may only have been given sizes that the graph is not meant for. So the graph
 * is refused only if the fault is shown not to depend on the free sizes, and otherwise it is left
 * to the run that meets it.
 *
 * Only TD_INVALID_ARGUMENT can be about sizes. Two probes meet the same such fault if they stop at
 * the same node, and either
 *   - the same check found the same two numbers at odds (td_mismatch), or
 *   - the node's operands were the same in both, so that no free size reached it.
 * The small and the large probe must agree in this way. Then no odd sizing may get past that node,
 * or meet another fault there. */
#include "compute/exec/models/loading/refusal.h"

#include <string.h>

/* The index of the first node after the last that gave a value, or after all nodes if the probe
 * failed in the updates. One more than that if it was emitted whole. */
static size_t progress(const td_probe *probe) {
    const td_graph *graph = &probe->model->loaded.graph.ir;
    if (probe->is_emitted)
        return graph->node_count + 1;
    for (size_t end = graph->node_count; probe->spec.values && end > 0; end--) {
        const td_node *node = graph->nodes[end - 1];
        for (size_t i = 0; i < node->output_count; i++)
            if (node->outputs[i] && probe->spec.values[node->outputs[i]->id])
                return end;
    }
    return 0;
}

static bool have_same_elements(const td_tensor *a, const td_tensor *b) {
    if (a == b)
        return true;
    if (!a || !b || a->kind != TD_DENSE || b->kind != TD_DENSE || !td_host_can_read(a) ||
        !td_host_can_read(b))
        return false;
    return td_tensor_bytes(a) == 0 || memcmp(a->data, b->data, td_tensor_bytes(a)) == 0;
}

/* Whether a rule could not tell them apart. A ragged value's number of segments is a free size. */
static bool look_alike(const td_value *a, const td_value *b) {
    if (!a || !b)
        return a == b;
    return a->sized == b->sized && a->dtype == b->dtype && td_shape_equal(&a->shape, &b->shape) &&
           a->levels == 0 && b->levels == 0 && have_same_elements(a->constant, b->constant);
}

/* For two probes of equal progress. The node that failed is the next needed one, unless that has no
 * outputs: it may then have passed and left no trace, so the one after it is compared too. */
static bool failed_on_same_operands(const td_probe *a, const td_probe *b) {
    const td_graph *graph = &a->model->loaded.graph.ir;
    if (!a->spec.needed_nodes || !b->spec.needed_nodes)
        return false;
    for (size_t i = progress(a); i < graph->node_count; i++) {
        const td_node *node = graph->nodes[i];
        if (!a->spec.needed_nodes[i])
            continue;
        for (size_t k = 0; k < td_node_operand_count(node); k++) {
            const td_value *operand = node->inputs[k];
            if (operand && !look_alike(a->spec.values[operand->id], b->spec.values[operand->id]))
                return false;
        }
        if (node->output_count > 0)
            return true;
    }
    return false;
}

static bool is_same_mismatch(const td_mismatch *a, const td_mismatch *b) {
    return a->function && a->function == b->function && a->line == b->line &&
           a->numbers[0] == b->numbers[0] && a->numbers[1] == b->numbers[1];
}

/* Whether `failed`, whose fault could be about sizes, and `other` met the same fault. */
static bool is_same_fault(const td_probe *failed, const td_probe *other) {
    return other->status == failed->status && progress(other) == progress(failed) &&
           (is_same_mismatch(&failed->error.mismatch, &other->error.mismatch) ||
            failed_on_same_operands(failed, other));
}

/* Whether `other` got past the node that `failed` stopped at, or met another fault of size there.
 * Stopping earlier says nothing about that node. */
static bool fares_differently(const td_probe *failed, const td_probe *other) {
    if (progress(other) != progress(failed))
        return progress(other) > progress(failed);
    return failed->status == TD_INVALID_ARGUMENT && other->status == TD_INVALID_ARGUMENT &&
           !is_same_fault(failed, other);
}

static bool depends_on_sizes(td_job *job, const td_probe *small, const td_probe *large) {
    bool depends = small->status == TD_INVALID_ARGUMENT && !is_same_fault(small, large);
    for (size_t i = 0; i < TD_ODD_SIZING_COUNT && !depends; i++) {
        td_probe odd = td_probe_like(small, td_odd_sizes[i]);
        td_probe_run(job, &odd);
        depends = fares_differently(small, &odd);
        td_probe_clear(&odd);
    }
    return depends;
}

/* Whether the fault goes away once loose inputs of rank 0 may have any shape. */
static bool depends_on_scalars(td_job *job, const td_probe *failed) {
    const td_graph_desc *desc = failed->model->loaded.graph.desc;
    bool has_one = false;
    for (size_t i = 0; i < desc->input_count; i++)
        has_one |= td_is_loose_scalar(&desc->inputs[i]);
    if (!has_one || failed->status != TD_INVALID_ARGUMENT)
        return false;
    td_probe doubting = td_probe_like(failed, TD_SMALL_SIZES);
    doubting.doubts_scalars = true;
    td_probe_run(job, &doubting);
    td_probe_clear(&doubting);
    return doubting.status == TD_OK;
}

td_status td_refuse_incurable(td_job *job, const td_probe *small, const td_probe *large) {
    if (small->status == TD_OK || (large != small && depends_on_sizes(job, small, large)) ||
        depends_on_scalars(job, small))
        return TD_OK;
    job->error = small->error;
    return small->status;
}
