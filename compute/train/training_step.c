/* The expansion of TrainingStep. It is a late op: it is expanded once the forward graph has been
 * simplified, and before fusion, so the whole step is planned as one graph. In order, it emits:
 *
 * 1. The gradients of the summed loss (contribution_of_batch).
 * 2. In a group, the sums of the loss, its count and the gradients over all replicas.
 * 3. With micro-batches, the addition of the pending ones (add_pending).
 * 4. The gradients' norm, and from that and the count one factor that averages and clips them.
 * 5. The optimizer's updates, each behind a check that can still fail the run (apply).
 *
 * An update whose step number is 0 changes nothing. That is how one plan serves the micro-batches
 * that only accumulate, and leaves alone a parameter that no replica's gradient reached. */
#include "compute/train/training_step.h"

#include "compute/autograd/differentiate.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/optimizers/optimizer.h"
#include "compute/train/data_parallel.h"
#include "compute/train/training_loss.h"

#include <string.h>

/* What PyTorch adds to the norm that it divides by when it clips. */
#define CLIP_EPSILON 1e-6

/* A gradient is of the summed loss, and is divided by `count` only as it is applied. So batches,
 * micro-batches and replicas of any sizes combine by plain addition. */
typedef struct {
    td_value *sum, *count;
    td_value **gradients; /* NULL for a parameter that the loss does not depend on */

    /* By parameter: a bool that tells whether another replica or an earlier micro-batch has a
     * gradient for it. NULL if this batch has one, so that there is no need to ask. */
    td_value **is_reached;
} contribution;

typedef struct {
    td_builder *builder;
    const td_attr *attrs;
    td_strings names; /* of the parameters */
    td_value *learning_rate;
    const double *rate_scales, *weight_decays; /* by parameter */
    td_value *const *state;                    /* as training_step.h lists it */
    td_value **updated;                        /* the new value of each */
    size_t first_parameter, stride;            /* in those two */
    size_t states;   /* that the optimizer has of each parameter, with the weights */
    size_t *masters; /* by parameter, the place of its master copy; 0 unless it is a half */
} training_step;

static size_t place_of(const training_step *step, size_t parameter) {
    return step->first_parameter + (parameter * step->stride);
}

static td_dtype dtype_of(const training_step *step, size_t parameter) {
    return step->state[place_of(step, parameter)]->dtype;
}

static size_t *find_masters(const training_step *step) {
    size_t *masters = td_build_alloc(step->builder, step->names.count, sizeof *masters);
    size_t next = place_of(step, step->names.count);
    for (size_t i = 0; i < step->names.count; i++)
        if (td_dtype_in(dtype_of(step, i), TD_HALVES))
            masters[i] = next++;
    return masters;
}

/* The place of one of an update's operands, which compute/ops/optimizers/update_rule.h lists. */
static size_t place_of_operand(const training_step *step, size_t parameter, size_t operand) {
    if (operand == TD_WEIGHTS && step->masters[parameter])
        return step->masters[parameter];
    return place_of(step, parameter) + (operand < step->states ? operand : TD_WEIGHTS);
}

/* A float64 scalar that is sized even if the forward pass's sizes depend on its data. An update
 * that read an unsized value could not be planned, and so could not write its variables in place.
 */
static td_value *planned_scalar(td_builder *builder, td_value *x) {
    x = td_cast(builder, x, TD_FLOAT64);
    return x->sized ? x : td_known_to_be(builder, x, TD_FLOAT64, (td_shape){0});
}

static contribution contribution_of_batch(const training_step *step, td_value *sum,
                                          td_value *count) {
    td_builder *builder = step->builder;
    td_value **weights = td_build_alloc(builder, step->names.count, sizeof(td_value *));
    td_value **gradients = td_build_alloc(builder, step->names.count, sizeof(td_value *));
    for (size_t i = 0; i < step->names.count; i++)
        weights[i] = step->state[place_of(step, i)];
    td_value *one = TD_OP(builder, "CastLike", td_scalar(builder, TD_FLOAT64, 1), sum);
    td_differentiate(builder, &(td_differentiation){.results = &sum,
                                                    .seeds = &one,
                                                    .result_count = 1,
                                                    .sources = weights,
                                                    .gradients = gradients,
                                                    .source_count = step->names.count,
                                                    .looks_ahead = true,
                                                    .widens_halves = true});
    bool learns = sum->constant != NULL; /* as for an empty batch, whose loss is 0 */
    for (size_t i = 0; i < step->names.count; i++)
        learns |= gradients[i] != NULL;
    if (!learns && !builder->job->group) /* Another replica's batch may reach them. */
        TD_BUILD_REFUSE(builder, "no gradient reaches any parameter from the loss");
    return (contribution){.sum = sum,
                          .count = planned_scalar(builder, count),
                          .gradients = gradients,
                          .is_reached =
                              td_build_alloc(builder, step->names.count, sizeof(td_value *))};
}

/* `keep` is false in the first micro-batch, which starts the sum again. `more` may be NULL. */
static td_value *add_to_pending(const training_step *step, size_t place, td_value *keep,
                                td_value *more) {
    td_builder *builder = step->builder;
    td_dtype dtype = step->state[place]->dtype;
    td_value *kept = TD_OP(builder, "Mul", step->state[place], td_cast(builder, keep, dtype));
    step->updated[place] = more ? TD_OP(builder, "Add", kept, td_cast(builder, more, dtype)) : kept;
    return step->updated[place];
}

static void add_pending_gradient(const training_step *step, size_t parameter, td_value *keep,
                                 contribution *batch) {
    td_builder *builder = step->builder;
    td_value *own = batch->gradients[parameter], *by_replicas = batch->is_reached[parameter];
    td_value *total = add_to_pending(step, place_of(step, parameter) + step->states, keep, own);
    batch->gradients[parameter] = total;
    if (own && !by_replicas)
        return;
    /* An earlier micro-batch is taken to have reached the parameter if the total is not all zero.
     */
    td_value *largest = TD_OP_WITH(builder, "ReduceMax", TD_ATTRS(TD_INT("keepdims", 0)),
                                   TD_OP(builder, "Abs", total));
    td_value *earlier = TD_OP(builder, "Greater", largest, td_number(builder, largest, 0));
    batch->is_reached[parameter] =
        by_replicas ? TD_OP(builder, "Or", by_replicas, earlier) : earlier;
}

/* Adds the pending micro-batches to this one, and gives 1 if that completes a batch, else 0. It is
 * all arithmetic, so that one plan serves every run. */
static td_value *add_pending(const training_step *step, contribution *batch) {
    td_builder *builder = step->builder;
    td_value *runs = step->state[TD_STATE_PENDING_RUNS];
    td_value *zero = td_scalar(builder, TD_INT64, 0), *one = td_scalar(builder, TD_INT64, 1);
    td_value *keep = TD_OP(builder, "Greater", runs, zero);
    batch->count = add_to_pending(step, TD_STATE_PENDING_COUNT, keep, batch->count);
    for (size_t i = 0; i < step->names.count; i++)
        add_pending_gradient(step, i, keep, batch);
    int64_t last = td_attr_int(step->attrs, "accumulate") - 1;
    td_value *early =
        TD_OP(builder, "Less", runs, td_constant_data(builder, TD_INT64, (td_shape){0}, &last));
    step->updated[TD_STATE_PENDING_RUNS] =
        TD_OP(builder, "Where", early, TD_OP(builder, "Add", runs, one), zero);
    return TD_OP(builder, "Where", early, zero, one);
}

/* Whether a zero gradient leaves a row as it is, or the client has asked to act as if it did. */
static bool skips_untouched_rows(const training_step *step, size_t parameter) {
    return td_attr_int(step->attrs, "lazy") ||
           (step->states == 1 && step->weight_decays[parameter] == 0);
}

/* Plain SGD can take the rows of an id one by one, unless their norm is wanted, or their sum
 * must be checked against the range of a half. */
static bool needs_merged_rows(const training_step *step, const td_value *weights) {
    return step->states > 1 || td_dtype_in(weights->dtype, TD_HALVES) ||
           td_attr_float(step->attrs, "clip_norm") > 0;
}

/* Replaces the gradients that may stay sparse with their rows, and gives the ids of those. */
static td_value **split_sparse_gradients(const training_step *step, td_value **gradients) {
    td_builder *builder = step->builder;
    td_value **ids = td_build_alloc(builder, step->names.count, sizeof(td_value *));
    for (size_t i = 0; i < step->names.count; i++) {
        const td_node *sparse = td_produced_by(gradients[i], "FromRows");
        if (!sparse || !skips_untouched_rows(step, i))
            continue;
        td_value *parts[2] = {sparse->inputs[0], sparse->inputs[1]};
        if (needs_merged_rows(step, step->state[place_of(step, i)]))
            td_emit_many(builder, "MergeRows", NULL, TD_VALUES(parts[0], parts[1]), parts, 2);
        ids[i] = parts[0];
        gradients[i] = parts[1];
    }
    return ids;
}

/* Also fails the run, before its gate, unless the loss and the gradients are finite. */
static td_value *checked_norm(const training_step *step, const contribution *batch) {
    td_builder *builder = step->builder;
    td_value **inputs = td_build_alloc(builder, 1 + step->names.count, sizeof(td_value *));
    const char **names = td_build_alloc(builder, step->names.count, sizeof *names);
    size_t count = 0;
    inputs[0] = planned_scalar(builder, batch->sum);
    for (size_t i = 0; i < step->names.count; i++)
        if (batch->gradients[i]) {
            names[count] = step->names.items[i];
            inputs[1 + count] = batch->gradients[i];
            count++;
        }
    const td_attr *attrs =
        TD_ATTRS({.name = "names", .type = TD_ATTR_STRINGS, .strings = {names, count}});
    return td_emit(builder, "GradientNorm", attrs, inputs, 1 + count);
}

/* The norm to report. The checked one is not it if a sparse gradient may still have several rows
 * for an id. Then this is computed apart, and so only in a plan that fetches it. */
static td_value *exact_norm(const training_step *step, const contribution *batch,
                            td_value *const *ids, td_value *checked) {
    td_builder *builder = step->builder;
    bool is_exact = true;
    for (size_t i = 0; i < step->names.count; i++)
        is_exact &= !ids[i] || td_produced_by(ids[i], "MergeRows");
    if (is_exact)
        return checked;
    td_value *total = td_scalar(builder, TD_FLOAT64, 0);
    for (size_t i = 0; i < step->names.count; i++) {
        td_value *parts[2] = {ids[i], batch->gradients[i]};
        if (!parts[1])
            continue;
        if (ids[i] && !td_produced_by(ids[i], "MergeRows"))
            td_emit_many(builder, "MergeRows", NULL, TD_VALUES(parts[0], parts[1]), parts, 2);
        td_value *squares =
            TD_OP_WITH(builder, "ReduceSumSquare", TD_ATTRS(TD_INT("keepdims", 0)), parts[1]);
        total = TD_OP(builder, "Add", total, td_cast(builder, squares, TD_FLOAT64));
    }
    return TD_OP(builder, "Sqrt", total);
}

/* What turns the gradients of the sum into the clipped gradients of the mean. */
static td_value *gradient_scale(const training_step *step, td_value *count, td_value *norm) {
    td_builder *builder = step->builder;
    td_value *divisor = td_divisor(builder, count);
    double limit = td_attr_float(step->attrs, "clip_norm");
    if (limit > 0) {
        td_value *mean_norm = TD_OP(builder, "Add", TD_OP(builder, "Div", norm, divisor),
                                    td_scalar(builder, TD_FLOAT64, CLIP_EPSILON));
        td_value *excess = TD_OP(builder, "Div", mean_norm, td_scalar(builder, TD_FLOAT64, limit));
        divisor = TD_OP(builder, "Mul", divisor,
                        TD_OP(builder, "Max", excess, td_scalar(builder, TD_FLOAT64, 1)));
    }
    double sign = td_attr_int(step->attrs, "maximize") ? -1 : 1;
    return TD_OP(builder, "Div", td_scalar(builder, TD_FLOAT64, sign), divisor);
}

/* The attributes of an update of the parameters in `members`, and of its check. */
static void list_update_attrs(const training_step *step, const size_t *members, size_t count,
                              td_attr *attrs) {
    static const td_attr_spec shared[] = {TD_OPTIMIZER_ATTRS};
    const char **names = td_build_alloc(step->builder, count, sizeof *names);
    for (size_t i = 0; i < count; i++)
        names[i] = step->names.items[members[i]];
    for (size_t i = 0; i < TD_COUNT_OF(shared); i++) {
        attrs[i] = *td_attr_find(step->attrs, shared[i].attr.name);
        if (strcmp(attrs[i].name, "weight_decay") == 0)
            attrs[i].real = step->weight_decays[members[0]];
    }
    attrs[TD_COUNT_OF(shared)] = (td_attr)TD_INT("has_master", step->masters[members[0]] != 0);
    attrs[TD_COUNT_OF(shared) + 1] =
        (td_attr){.name = "names", .type = TD_ATTR_STRINGS, .strings = {names, count}};
}

/* Emits one update of the parameters in `members`, which can share one, and the check that comes
 * before it. `ids` is set if its one gradient is sparse. */
static void emit_update(const training_step *step, const size_t *members, size_t count,
                        td_value *ids, td_value *const *gradients, td_value *const *factors) {
    td_builder *builder = step->builder;
    size_t each = step->states + (step->masters[members[0]] != 0);
    size_t written = count * each;
    td_value **inputs =
        td_build_alloc(builder, written + 1 + count + TD_FACTOR_COUNT, sizeof(td_value *));
    td_value **outputs = td_build_alloc(builder, written, sizeof(td_value *));
    size_t used = 0;
    for (size_t i = 0; i < written; i++)
        inputs[used++] = step->state[place_of_operand(step, members[i / each], i % each)];
    if (ids)
        inputs[used++] = ids;
    for (size_t i = 0; i < count; i++)
        inputs[used++] = gradients[members[i]];
    for (size_t i = 0; i < TD_FACTOR_COUNT; i++)
        inputs[used++] = i == TD_LEARNING_RATE
                             ? td_times(builder, factors[i], step->rate_scales[members[0]])
                             : factors[i];

    td_attr attrs[TD_MAX_ATTRS + 1] = {0};
    list_update_attrs(step, members, count, attrs);
    td_emit_many(builder, ids ? "CheckUpdateRows" : "CheckUpdate", attrs, inputs, used, NULL, 0);
    td_emit_many(builder, ids ? "OptimizerUpdateRows" : "OptimizerUpdate", attrs, inputs, used,
                 outputs, written);
    for (size_t i = 0; i < written; i++)
        step->updated[place_of_operand(step, members[i / each], i % each)] = outputs[i];
}

static bool can_share_update(const training_step *step, size_t a, size_t b) {
    return dtype_of(step, a) == dtype_of(step, b) && step->rate_scales[a] == step->rate_scales[b] &&
           step->weight_decays[a] == step->weight_decays[b];
}

/* Emits as few updates as the `count` parameters in `left` allow, and overwrites that list. */
static void emit_shared_updates(const training_step *step, size_t *left, size_t count,
                                td_value *const *gradients, td_value *const *factors) {
    size_t *members = td_build_alloc(step->builder, count, sizeof *members);
    while (count > 0) {
        size_t first = left[0], member_count = 0, left_count = 0;
        for (size_t i = 0; i < count; i++) {
            if (can_share_update(step, first, left[i]))
                members[member_count++] = left[i];
            else
                left[left_count++] = left[i];
        }
        emit_update(step, members, member_count, NULL, gradients, factors);
        count = left_count;
    }
}

/* A parameter whose gradient is sparse, or may be missing, gets an update of its own. Gives the
 * norm of the summed gradients. */
static td_value *apply(const training_step *step, contribution *batch, td_value *step_number) {
    td_value **ids = split_sparse_gradients(step, batch->gradients);
    td_value *norm = checked_norm(step, batch);
    td_value *factors[TD_FACTOR_COUNT] = {
        [TD_LEARNING_RATE] = step->learning_rate,
        [TD_GRADIENT_SCALE] = gradient_scale(step, batch->count, norm),
        [TD_GRADIENT_NORM] = norm,
    };
    for (size_t i = 0; i < step->names.count; i++) {
        td_value *is_reached = batch->is_reached[i];
        if (!batch->gradients[i] || !(ids[i] || is_reached))
            continue;
        /* Momentum and weight decay must not move a parameter that nothing reached. */
        factors[TD_STEP_NUMBER] =
            is_reached ? td_masked(step->builder, is_reached, step_number) : step_number;
        emit_update(step, &i, 1, ids[i], batch->gradients, factors);
    }

    factors[TD_STEP_NUMBER] = step_number;
    size_t *dense = td_build_alloc(step->builder, step->names.count, sizeof *dense);
    size_t count = 0;
    for (size_t i = 0; i < step->names.count; i++)
        if (batch->gradients[i] && !ids[i] && !batch->is_reached[i])
            dense[count++] = i;
    emit_shared_updates(step, dense, count, batch->gradients, factors);
    return exact_norm(step, batch, ids, norm);
}

/* `declared` is the state as the loaded graph has it. */
static void add_other_replicas(const training_step *step, td_value *const *declared,
                               contribution *batch) {
    td_shared_parameter *parameters =
        td_build_alloc(step->builder, step->names.count, sizeof *parameters);
    bool accumulates = td_attr_int(step->attrs, "accumulate") > 1;
    for (size_t i = 0; i < step->names.count; i++)
        parameters[i] =
            (td_shared_parameter){.weights = step->state[place_of(step, i)],
                                  .declared = declared[place_of(step, i)],
                                  .gradient = &batch->gradients[i],
                                  .is_reached = &batch->is_reached[i],
                                  .takes_rows = skips_untouched_rows(step, i) && !accumulates};
    td_group_sums sums = {.sum = &batch->sum,
                          .count = &batch->count,
                          .parameters = parameters,
                          .parameter_count = step->names.count};
    td_sum_over_group(step->builder, &sums);
}

static void expand_step(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { SUM, COUNT, LEARNING_RATE, STATE };
    enum { LOSS, NORM, UPDATED };
    bool accumulates = td_attr_int(node->attrs, "accumulate") > 1;
    size_t states = (size_t)td_update_states(node->attrs);
    training_step step = {.builder = builder,
                          .attrs = node->attrs,
                          .names = td_attr_strings(node->attrs, "names"),
                          .learning_rate = node->inputs[LEARNING_RATE],
                          .rate_scales = td_attr_floats(node->attrs, "rate_scales").items,
                          .weight_decays = td_attr_floats(node->attrs, "weight_decays").items,
                          .state = node->inputs + STATE,
                          .updated = outputs + UPDATED,
                          .first_parameter =
                              1 + (accumulates ? TD_STATE_PENDING_COUNT : TD_STATE_STEP),
                          .stride = states + accumulates,
                          .states = states};
    step.masters = find_masters(&step);
    for (size_t i = 0; i < node->input_count - STATE; i++)
        step.updated[i] = step.state[i];

    if (td_attr_int(node->attrs, "bfloat16"))
        builder->product_dtype = TD_BFLOAT16;

    contribution batch = contribution_of_batch(&step, node->inputs[SUM], node->inputs[COUNT]);
    if (builder->job->group)
        add_other_replicas(&step, node->origin->inputs + STATE, &batch);
    outputs[LOSS] = td_mean_loss(builder, batch.sum, batch.count);

    td_value *completes_batch =
        accumulates ? add_pending(&step, &batch) : td_scalar(builder, TD_INT64, 1);
    td_value *step_count = TD_OP(builder, "Add", step.state[TD_STATE_STEP], completes_batch);
    step.updated[TD_STATE_STEP] = step_count;
    td_value *norm =
        apply(&step, &batch,
              accumulates ? TD_OP(builder, "Mul", step_count, completes_batch) : step_count);
    outputs[NORM] = TD_OP(builder, "Div", norm, td_divisor(builder, batch.count));
}

static const td_op ops[] = {
    {.name = "TrainingStep",
     .inputs = {{"sum"}, {"count"}, {"learning_rate"}, {"state", 0, TD_VARIADIC}},
     .outputs = {{"loss"}, {"norm"}, {"updated", 0, TD_VARIADIC}},
     .attrs = {TD_OPTIMIZER_ATTRS,
               {TD_INT("maximize", 0)},
               {TD_INT("lazy", 0)},
               {TD_FLOAT("clip_norm", 0)},
               {TD_INT("accumulate", 1)},
               {TD_INT("bfloat16", 0)},
               {TD_REQUIRED_ATTR("rate_scales", TD_ATTR_FLOATS)},
               {TD_REQUIRED_ATTR("weight_decays", TD_ATTR_FLOATS)},
               {TD_REQUIRED_ATTR("names", TD_ATTR_STRINGS)}},
     .flags = TD_OP_INTERNAL | TD_OP_LATE,
     .expand = expand_step,
     .replicas = TD_EQUAL_ON_ALL_REPLICAS},
};
TD_REGISTER_OPS(ops);
