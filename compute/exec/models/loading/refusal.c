/* A probe that fails may only have been given sizes that the graph is not meant for. So the graph
 * is refused only if the fault is shown not to depend on the free sizes, and otherwise it is left
 * to the run that meets it.
 *
 * Only TD_INVALID_ARGUMENT can be about sizes, and a check that looks at sizes gives them with its
 * error (TD_FAIL_SIZES). So two probes meet the same fault if they stop at the same node, with the
 * same sizes at fault and the same ranks. The small and the large probe must agree in this way.
 * Then no odd sizing may get past that node, or meet another fault there. */
#include "compute/exec/models/loading/refusal.h"

/* A rank can follow from sizes, as when Squeeze drops every axis of size 1. */
static bool have_same_ranks(const td_probe *a, const td_probe *b) {
    if (!a->spec.values || !b->spec.values)
        return true;
    for (size_t id = 0; id < a->model->loaded.graph.ir.value_count; id++) {
        const td_value *in_a = a->spec.values[id], *in_b = b->spec.values[id];
        if (in_a && in_b && in_a->shape.rank != in_b->shape.rank)
            return false;
    }
    return true;
}

static bool is_same_fault(const td_probe *a, const td_probe *b) {
    return a->status == b->status && td_probe_progress(a) == td_probe_progress(b) &&
           a->error.sizes.first == b->error.sizes.first &&
           a->error.sizes.second == b->error.sizes.second && have_same_ranks(a, b);
}

/* Whether `other` got past the node that `failed` stopped at, or met another fault of size there.
 * Stopping earlier says nothing about that node. */
static bool fares_differently(const td_probe *failed, const td_probe *other) {
    if (td_probe_progress(other) != td_probe_progress(failed))
        return td_probe_progress(other) > td_probe_progress(failed);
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
