#include "compute/train/training_step.h"

#include "compute/autograd/differentiate.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"
#include "compute/ops/optimizers/optimizer.h"
#include "compute/train/data_parallel.h"

/* What PyTorch adds to the norm that it divides by when it clips. */
#define CLIP_EPSILON 1e-6

static td_value *at_least_one(td_builder *builder, td_value *count) {
    return TD_OP(builder, "Max", count, td_scalar(builder, TD_FLOAT64, 1));
}

/* A gradient is of the summed loss, and is divided by `count` only as it is applied. So batches,
 * micro-batches and replicas of any sizes combine by plain addition. */
typedef struct {
    td_value *sum, *count;
    td_value **gradients; /* NULL for a parameter that the loss does not depend on */

    /* By parameter. NULL if this batch reaches it; else whether some replica's or micro-batch does.
     */
    td_value **is_reached;
} contribution;

typedef struct {
    td_builder *builder;
    const td_attr *attrs;
    td_strings names;
    td_value *learning_rate;
    td_value *const *state;
    td_value **updated;
    size_t first_parameter, stride; /* in those two */
    size_t states;                  /* that the optimizer has of each parameter, with the weights */
    size_t *masters; /* by parameter, the place of its master copy; 0 unless it is a half */
} step;

static size_t place_of(const step *s, size_t parameter) {
    return s->first_parameter + (parameter * s->stride);
}

static td_dtype dtype_of(const step *s, size_t parameter) {
    return s->state[place_of(s, parameter)]->dtype;
}

static size_t *find_masters(const step *s) {
    size_t *masters = td_build_alloc(s->builder, s->names.count, sizeof *masters);
    size_t next = place_of(s, s->names.count);
    for (size_t i = 0; i < s->names.count; i++)
        if (td_dtype_in(dtype_of(s, i), TD_HALVES))
            masters[i] = next++;
    return masters;
}

/* The place of one of an update's operands, which compute/ops/optimizers/update_rule.h lists. */
static size_t place_of_operand(const step *s, size_t parameter, size_t operand) {
    if (operand == TD_WEIGHTS && s->masters[parameter])
        return s->masters[parameter];
    return place_of(s, parameter) + (operand < s->states ? operand : TD_WEIGHTS);
}

/* The update stays in place even when the sizes of the forward pass depend on its data. */
static td_value *planned_scalar(td_builder *builder, td_value *x) {
    x = td_cast(builder, x, TD_FLOAT64);
    return x->sized ? x : td_known_to_be(builder, x, TD_FLOAT64, (td_shape){0});
}

static contribution contribution_of_batch(const step *s, td_value *sum, td_value *count) {
    td_builder *builder = s->builder;
    td_value **weights = td_build_alloc(builder, s->names.count, sizeof(td_value *));
    td_value **gradients = td_build_alloc(builder, s->names.count, sizeof(td_value *));
    for (size_t i = 0; i < s->names.count; i++)
        weights[i] = s->state[place_of(s, i)];
    td_value *one = TD_OP(builder, "CastLike", td_scalar(builder, TD_FLOAT64, 1), sum);
    td_differentiate(builder, &(td_differentiation){.results = &sum,
                                                    .seeds = &one,
                                                    .result_count = 1,
                                                    .sources = weights,
                                                    .gradients = gradients,
                                                    .source_count = s->names.count,
                                                    .looks_ahead = true,
                                                    .widens_halves = true});
    bool learns = sum->constant != NULL; /* as for an empty batch, whose loss is 0 */
    for (size_t i = 0; i < s->names.count; i++)
        learns |= gradients[i] != NULL;
    if (!learns && !builder->job->group) /* Another replica's batch may reach them. */
        TD_BUILD_REFUSE(builder, "no gradient reaches any parameter from the loss");
    return (contribution){sum, planned_scalar(builder, count), gradients,
                          td_build_alloc(builder, s->names.count, sizeof(td_value *))};
}

static td_value *add_to_pending(const step *s, size_t place, td_value *keep, td_value *more) {
    td_builder *builder = s->builder;
    td_dtype dtype = s->state[place]->dtype;
    td_value *kept = TD_OP(builder, "Mul", s->state[place], td_cast(builder, keep, dtype));
    return s->updated[place] =
               more ? TD_OP(builder, "Add", kept, td_cast(builder, more, dtype)) : kept;
}

static void add_pending_gradient(const step *s, size_t parameter, td_value *keep,
                                 contribution *batch) {
    td_builder *builder = s->builder;
    td_value *own = batch->gradients[parameter], *by_replicas = batch->is_reached[parameter];
    td_value *total = add_to_pending(s, place_of(s, parameter) + s->states, keep, own);
    batch->gradients[parameter] = total;
    if (own && !by_replicas)
        return;
    td_value *largest = TD_OP_WITH(builder, "ReduceMax", TD_ATTRS(TD_INT("keepdims", 0)),
                                   TD_OP(builder, "Abs", total));
    td_value *earlier = TD_OP(builder, "Greater", largest, td_number(builder, largest, 0));
    batch->is_reached[parameter] =
        by_replicas ? TD_OP(builder, "Or", by_replicas, earlier) : earlier;
}

/* Adds the pending micro-batches to this one, and gives 1 if that completes a batch, else 0. It is
 * all arithmetic, so that one plan serves every run. */
static td_value *add_pending(const step *s, contribution *batch) {
    td_builder *builder = s->builder;
    td_value *runs = s->state[TD_STATE_PENDING_RUNS];
    td_value *zero = td_scalar(builder, TD_INT64, 0), *one = td_scalar(builder, TD_INT64, 1);
    td_value *keep = TD_OP(builder, "Greater", runs, zero);
    batch->count = add_to_pending(s, TD_STATE_PENDING_COUNT, keep, batch->count);
    for (size_t i = 0; i < s->names.count; i++)
        add_pending_gradient(s, i, keep, batch);
    int64_t last = td_attr_int(s->attrs, "accumulate") - 1;
    td_value *early =
        TD_OP(builder, "Less", runs, td_constant_data(builder, TD_INT64, (td_shape){0}, &last));
    s->updated[TD_STATE_PENDING_RUNS] =
        TD_OP(builder, "Where", early, TD_OP(builder, "Add", runs, one), zero);
    return TD_OP(builder, "Where", early, zero, one);
}

/* Whether a zero gradient leaves a row as it is, or the client has asked to act as if it did. */
static bool skips_untouched_rows(const step *s) {
    return td_attr_int(s->attrs, "lazy") ||
           (s->states == 1 && td_attr_float(s->attrs, "weight_decay") == 0);
}

/* Plain SGD can take the rows of an id one by one, unless their norm is wanted, or their sum
 * must be checked against the range of a half. */
static bool needs_merged_rows(const step *s, const td_value *weights) {
    return s->states > 1 || td_dtype_in(weights->dtype, TD_HALVES) ||
           td_attr_float(s->attrs, "clip_norm") > 0;
}

/* Replaces the gradients that may stay sparse with their rows, and gives the ids of those. */
static td_value **split_sparse_gradients(const step *s, td_value **gradients) {
    td_builder *builder = s->builder;
    td_value **ids = td_build_alloc(builder, s->names.count, sizeof(td_value *));
    for (size_t i = 0; i < s->names.count && skips_untouched_rows(s); i++) {
        const td_node *sparse = td_produced_by(gradients[i], "FromRows");
        if (!sparse)
            continue;
        td_value *parts[2] = {sparse->inputs[0], sparse->inputs[1]};
        if (needs_merged_rows(s, s->state[place_of(s, i)]))
            td_emit_many(builder, "MergeRows", NULL, TD_VALUES(parts[0], parts[1]), parts, 2);
        ids[i] = parts[0];
        gradients[i] = parts[1];
    }
    return ids;
}

/* Also fails the run, before its gate, unless the loss and the gradients are finite. */
static td_value *checked_norm(const step *s, const contribution *batch) {
    td_builder *builder = s->builder;
    td_value **inputs = td_build_alloc(builder, 1 + s->names.count, sizeof(td_value *));
    const char **names = td_build_alloc(builder, s->names.count, sizeof *names);
    size_t count = 0;
    inputs[0] = planned_scalar(builder, batch->sum);
    for (size_t i = 0; i < s->names.count; i++)
        if (batch->gradients[i]) {
            names[count] = s->names.items[i];
            inputs[++count] = batch->gradients[i];
        }
    const td_attr *attrs =
        TD_ATTRS({.name = "names", .type = TD_ATTR_STRINGS, .strings = {names, count}});
    return td_emit(builder, "GradientNorm", attrs, inputs, 1 + count);
}

/* What turns the gradients of the sum into the clipped gradients of the mean. */
static td_value *gradient_scale(const step *s, td_value *count, td_value *norm) {
    td_builder *builder = s->builder;
    td_value *divisor = at_least_one(builder, count);
    double limit = td_attr_float(s->attrs, "clip_norm");
    if (limit > 0) {
        td_value *mean_norm = TD_OP(builder, "Add", TD_OP(builder, "Div", norm, divisor),
                                    td_scalar(builder, TD_FLOAT64, CLIP_EPSILON));
        td_value *excess = TD_OP(builder, "Div", mean_norm, td_scalar(builder, TD_FLOAT64, limit));
        divisor = TD_OP(builder, "Mul", divisor, at_least_one(builder, excess));
    }
    double sign = td_attr_int(s->attrs, "maximize") ? -1 : 1;
    return TD_OP(builder, "Div", td_scalar(builder, TD_FLOAT64, sign), divisor);
}

/* The attributes of an update of the parameters in `members`, and of its check. */
static void list_update_attrs(const step *s, const size_t *members, size_t count, td_attr *attrs) {
    static const td_attr_spec shared[] = {TD_OPTIMIZER_ATTRS};
    const char **names = td_build_alloc(s->builder, count, sizeof *names);
    for (size_t i = 0; i < count; i++)
        names[i] = s->names.items[members[i]];
    for (size_t i = 0; i < TD_COUNT_OF(shared); i++)
        *attrs++ = *td_attr_find(s->attrs, shared[i].attr.name);
    *attrs++ = (td_attr)TD_INT("has_master", s->masters[members[0]] != 0);
    *attrs = (td_attr){.name = "names", .type = TD_ATTR_STRINGS, .strings = {names, count}};
}

/* Emits one update of the parameters in `members`, which have one dtype, and the check that comes
 * before it. `ids` is set if its one gradient is sparse. */
static void emit_update(const step *s, const size_t *members, size_t count, td_value *ids,
                        td_value *const *gradients, td_value *const *factors) {
    td_builder *builder = s->builder;
    size_t each = s->states + (s->masters[members[0]] != 0);
    size_t written = count * each;
    td_value **inputs =
        td_build_alloc(builder, written + 1 + count + TD_FACTOR_COUNT, sizeof(td_value *));
    td_value **outputs = td_build_alloc(builder, written, sizeof(td_value *));
    size_t used = 0;
    for (size_t i = 0; i < written; i++)
        inputs[used++] = s->state[place_of_operand(s, members[i / each], i % each)];
    if (ids)
        inputs[used++] = ids;
    for (size_t i = 0; i < count; i++)
        inputs[used++] = gradients[members[i]];
    for (size_t i = 0; i < TD_FACTOR_COUNT; i++)
        inputs[used++] = factors[i];

    td_attr attrs[TD_MAX_ATTRS + 1] = {0};
    list_update_attrs(s, members, count, attrs);
    td_emit_many(builder, ids ? "CheckUpdateRows" : "CheckUpdate", attrs, inputs, used, NULL, 0);
    td_emit_many(builder, ids ? "OptimizerUpdateRows" : "OptimizerUpdate", attrs, inputs, used,
                 outputs, written);
    for (size_t i = 0; i < written; i++)
        s->updated[place_of_operand(s, members[i / each], i % each)] = outputs[i];
}

static void apply(const step *s, contribution *batch, td_value *step_number) {
    static const td_dtype dtypes[] = {TD_FLOAT32, TD_FLOAT64, TD_FLOAT16, TD_BFLOAT16};
    td_value **ids = split_sparse_gradients(s, batch->gradients);
    td_value *norm = checked_norm(s, batch);
    td_value *factors[TD_FACTOR_COUNT] = {
        [TD_LEARNING_RATE] = s->learning_rate,
        [TD_GRADIENT_SCALE] = gradient_scale(s, batch->count, norm),
        [TD_GRADIENT_NORM] = norm,
    };
    for (size_t i = 0; i < s->names.count; i++) {
        td_value *is_reached = batch->is_reached[i];
        if (!batch->gradients[i] || !(ids[i] || is_reached))
            continue;
        /* Momentum and weight decay must not move a parameter that nothing reached. */
        factors[TD_STEP_NUMBER] =
            is_reached ? td_masked(s->builder, is_reached, step_number) : step_number;
        emit_update(s, &i, 1, ids[i], batch->gradients, factors);
    }

    factors[TD_STEP_NUMBER] = step_number;
    size_t *dense = td_build_alloc(s->builder, s->names.count, sizeof *dense);
    for (size_t k = 0; k < TD_COUNT_OF(dtypes); k++) {
        size_t count = 0;
        for (size_t i = 0; i < s->names.count; i++)
            if (batch->gradients[i] && !ids[i] && !batch->is_reached[i] &&
                dtype_of(s, i) == dtypes[k])
                dense[count++] = i;
        if (count > 0)
            emit_update(s, dense, count, NULL, batch->gradients, factors);
    }
}

/* `declared` is the state as the loaded graph has it. */
static void add_other_replicas(const step *s, td_value *const *declared, contribution *batch) {
    td_shared_parameter *parameters =
        td_build_alloc(s->builder, s->names.count, sizeof *parameters);
    for (size_t i = 0; i < s->names.count; i++)
        parameters[i] = (td_shared_parameter){s->state[place_of(s, i)], declared[place_of(s, i)],
                                              &batch->gradients[i], &batch->is_reached[i]};
    bool takes_rows = skips_untouched_rows(s) && td_attr_int(s->attrs, "accumulate") == 1;
    td_sum_over_group(s->builder, &(td_group_sums){&batch->sum, &batch->count, parameters,
                                                   s->names.count, takes_rows});
}

static void expand_step(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { SUM, COUNT, LEARNING_RATE, STATE };
    bool accumulates = td_attr_int(node->attrs, "accumulate") > 1;
    size_t states = (size_t)td_update_states(node->attrs);
    step s = {.builder = builder,
              .attrs = node->attrs,
              .names = td_attr_strings(node->attrs, "names"),
              .learning_rate = node->inputs[LEARNING_RATE],
              .state = node->inputs + STATE,
              .updated = outputs + 1,
              .first_parameter = 1 + (accumulates ? TD_STATE_PENDING_COUNT : TD_STATE_STEP),
              .stride = states + accumulates,
              .states = states};
    s.masters = find_masters(&s);
    for (size_t i = 0; i < node->input_count - STATE; i++)
        s.updated[i] = s.state[i];

    if (td_attr_int(node->attrs, "bfloat16"))
        builder->product_dtype = TD_BFLOAT16;

    contribution batch = contribution_of_batch(&s, node->inputs[SUM], node->inputs[COUNT]);
    if (builder->job->group)
        add_other_replicas(&s, node->origin->inputs + STATE, &batch);
    outputs[0] = td_mean_loss(builder, batch.sum, batch.count);

    td_value *due = accumulates ? add_pending(&s, &batch) : td_scalar(builder, TD_INT64, 1);
    td_value *taken = s.updated[TD_STATE_STEP] = TD_OP(builder, "Add", s.state[TD_STATE_STEP], due);
    apply(&s, &batch, accumulates ? TD_OP(builder, "Mul", taken, due) : taken);
}

static const td_op ops[] = {
    {.name = "TrainingStep",
     .inputs = {{"sum"}, {"count"}, {"learning_rate"}, {"state", 0, TD_VARIADIC}},
     .outputs = {{"loss"}, {"updated", 0, TD_VARIADIC}},
     .attrs = {TD_OPTIMIZER_ATTRS,
               {TD_INT("maximize", 0)},
               {TD_INT("lazy", 0)},
               {TD_FLOAT("clip_norm", 0)},
               {TD_INT("accumulate", 1)},
               {TD_INT("bfloat16", 0)},
               {TD_REQUIRED_ATTR("names", TD_ATTR_STRINGS)}},
     .flags = TD_OP_INTERNAL | TD_OP_LATE,
     .expand = expand_step,
     .replicas = TD_EQUAL_ON_ALL_REPLICAS},
};
TD_REGISTER_OPS(ops);
