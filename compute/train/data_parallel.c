/* The loss, its count and the dense gradients are summed in a few buckets, each with a StartSum and
 * an AwaitSum. Gradients are put in the order in which the backward pass completes them, so that an
 * early bucket travels while later gradients are still computed. An embedding table's gradient is
 * instead gathered as rows, by AllGatherRows. A replica that lacks a gradient sends zeros, or no
 * rows. */
#include "compute/train/data_parallel.h"

#include "compute/autograd/differentiate.h"
#include "compute/autograd/running_sum.h"
#include "compute/collective/group.h"
#include "compute/ops/common/elementwise.h"
#include "compute/train/training_loss.h"

#include <stdlib.h>

/* A bucket is closed once it has this many elements, and this share of them all. Each costs a round
 * trip, and the last one overlaps nothing. */
#define SMALLEST_BUCKET ((int64_t)1 << 18)
#define BUCKET_SHARE 8
_Static_assert(BUCKET_SHARE < TD_MAX_BUCKETS, "the rest takes one more");

/* Below this many elements, a table is cheaper to send whole than by rows. */
#define SMALLEST_SPARSE_TABLE 65536

/* A count travels as two digits of this base, so that float32 sums keep it exact. */
#define COUNT_BASE 4096.0

/* The terms that come before the gradients. REACHED has a 1 for each parameter with a gradient. */
enum { SUM, COUNT_HIGH, COUNT_LOW, REACHED, TALLIES };

/* TrainingStep itself reads every parameter, so one use means that the model has none. */
static bool is_unused(const td_value *declared) {
    return declared->use_count == 1;
}

static bool is_only_gathered(const td_value *declared) {
    for (const td_use *use = declared->uses; use < declared->uses + declared->use_count; use++)
        if (!td_node_is(use->node, "TrainingStep") &&
            !(td_node_is(use->node, "Gather") && td_attr_int(use->node->attrs, "axis") == 0))
            return false;
    return true;
}

/* `x` as a sized value of that type, or zeros if it is NULL. */
static td_value *sized_as(td_builder *builder, td_value *x, td_dtype dtype, td_shape shape) {
    if (!x)
        return td_filled(builder, dtype, shape, 0);
    x = td_cast(builder, x, dtype);
    return x->sized ? x : td_known_to_be(builder, x, dtype, shape);
}

static void sum_rows(td_builder *builder, const td_shared_parameter *parameter) {
    td_shape shape = parameter->weights->shape, no_rows = shape;
    td_dtype dtype = td_summing_dtype(parameter->weights->dtype);
    int64_t height = shape.sizes[0];
    no_rows.sizes[0] = 0;
    td_value *gradient = *parameter->gradient, *parts[2];
    const td_node *sparse = td_produced_by(gradient, "FromRows");
    if (sparse) {
        parts[0] = sparse->inputs[0];
        parts[1] = td_cast(builder, sparse->inputs[1], dtype);
    } else { /* All rows of a dense gradient, or none of a missing one. */
        parts[0] = TD_OP(builder, "Range", td_scalar(builder, TD_INT64, 0),
                         td_scalar(builder, TD_INT64, gradient ? (double)height : 0),
                         td_scalar(builder, TD_INT64, 1));
        parts[1] =
            gradient ? td_cast(builder, gradient, dtype) : td_filled(builder, dtype, no_rows, 0);
    }
    td_emit_many(builder, "AllGatherRows", TD_ATTRS(TD_INT("height", height)),
                 TD_VALUES(parts[0], parts[1]), parts, 2);
    gradient = td_from_rows(builder, parts[0], parts[1], height);
    *parameter->gradient =
        parameter->takes_rows ? gradient : sized_as(builder, gradient, dtype, shape);
}

static td_dtype bucket_dtype(const td_group_sums *sums) {
    for (size_t i = 0; i < sums->parameter_count; i++)
        if (sums->parameters[i].weights->dtype == TD_FLOAT64)
            return TD_FLOAT64;
    return TD_FLOAT32;
}

static bool travels_as_rows(const td_shared_parameter *parameter) {
    return is_only_gathered(parameter->declared) &&
           (parameter->takes_rows ||
            td_shape_count(&parameter->weights->shape) >= SMALLEST_SPARSE_TABLE);
}

/* A gradient is complete once the backward pass has reached its parameter's first reader. */
static int compare_completion(const void *left, const void *right) {
    const td_value *a = ((const td_shared_parameter *)left)->declared;
    const td_value *b = ((const td_shared_parameter *)right)->declared;
    if (a->uses->node != b->uses->node)
        return a->uses->node->id > b->uses->node->id ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

/* The terms of the dense sums, in the order that they come to exist: the tallies, then gradients.
 */
typedef struct {
    td_shared_parameter *parameters; /* of those after the tallies */
    td_value **terms, **totals;      /* this replica's, and the group's */
    td_value **likes; /* for each term a value of its shape, which AwaitSum reads in its place */
    size_t count;
    size_t ends[TD_MAX_BUCKETS], bucket_count; /* bucket i ends before term ends[i] */
    td_value *tickets[TD_MAX_BUCKETS];         /* from StartSum, for AwaitSum */
} buckets;

static td_value *list_reached(td_builder *builder, const td_group_sums *sums) {
    bool *flags = td_build_alloc(builder, sums->parameter_count, sizeof *flags);
    for (size_t i = 0; i < sums->parameter_count; i++)
        flags[i] = *sums->parameters[i].gradient != NULL;
    return td_constant_data(builder, TD_BOOL, TD_SHAPE((int64_t)sums->parameter_count), flags);
}

/* Sets `is_reached` of each parameter that this replica has no gradient for. */
static void tell_reached(td_builder *builder, const td_group_sums *sums, td_value *own,
                         td_value *totals) {
    td_value *flags = TD_OP(builder, "Greater", totals, td_number(builder, totals, 0));
    for (size_t i = 0; i < sums->parameter_count; i++)
        if (!((const bool *)own->constant->data)[i])
            *sums->parameters[i].is_reached =
                TD_OP(builder, "Gather", flags, td_scalar(builder, TD_INT64, (double)i));
}

static void list_terms(td_builder *builder, const td_group_sums *sums, td_value *reached,
                       buckets *list) {
    size_t room = TALLIES + sums->parameter_count, dense = 0;
    list->parameters = td_build_alloc(builder, room, sizeof *list->parameters);
    for (size_t i = 0; i < sums->parameter_count; i++)
        if (!is_unused(sums->parameters[i].declared) && !travels_as_rows(&sums->parameters[i]))
            list->parameters[dense++] = sums->parameters[i];
    qsort(list->parameters, dense, sizeof *list->parameters, compare_completion);

    list->terms = td_build_alloc(builder, 3 * room, sizeof(td_value *));
    list->likes = list->terms + room;
    list->totals = list->likes + room;
    td_dtype dtype = bucket_dtype(sums);
    td_value *high = TD_OP(builder, "Floor", td_times(builder, *sums->count, 1 / COUNT_BASE));
    td_value *low = TD_OP(builder, "Sub", *sums->count, td_times(builder, high, COUNT_BASE));
    list->terms[SUM] = sized_as(builder, *sums->sum, dtype, (td_shape){0});
    list->terms[COUNT_HIGH] = td_cast(builder, high, dtype);
    list->terms[COUNT_LOW] = td_cast(builder, low, dtype);
    list->terms[REACHED] = td_cast(builder, reached, dtype);
    for (list->count = 0; list->count < TALLIES; list->count++)
        list->likes[list->count] = list->terms[list->count];
    for (const td_shared_parameter *each = list->parameters; each < list->parameters + dense;
         each++) {
        list->likes[list->count] = each->weights;
        list->terms[list->count++] =
            sized_as(builder, *each->gradient, dtype, each->weights->shape);
    }
}

static void cut_into_buckets(buckets *list) {
    int64_t total = 0, filled = 0;
    for (size_t i = 0; i < list->count; i++)
        total += td_shape_count(&list->likes[i]->shape);
    for (size_t i = 0; i < list->count; i++) {
        filled += td_shape_count(&list->likes[i]->shape);
        if (filled >= TD_MAX(SMALLEST_BUCKET, total / BUCKET_SHARE) || i + 1 == list->count) {
            list->ends[list->bucket_count++] = i + 1;
            filled = 0;
        }
    }
}

static void start_buckets(td_builder *builder, buckets *list) {
    for (size_t i = 0, first = 0; i < list->bucket_count; first = list->ends[i++])
        list->tickets[i] = td_emit(builder, "StartSum", TD_ATTRS(TD_INT("bucket", (int64_t)i)),
                                   list->terms + first, list->ends[i] - first);
}

static void await_buckets(td_builder *builder, const buckets *list) {
    td_value **inputs = td_build_alloc(builder, 1 + list->count, sizeof(td_value *));
    for (size_t i = 0, first = 0; i < list->bucket_count; first = list->ends[i++]) {
        size_t count = list->ends[i] - first;
        inputs[0] = list->tickets[i];
        for (size_t k = 0; k < count; k++)
            inputs[1 + k] = list->likes[first + k];
        td_emit_many(builder, "AwaitSum", TD_ATTRS(TD_INT("bucket", (int64_t)i)), inputs, 1 + count,
                     list->totals + first, count);
    }
}

void td_sum_over_group(td_builder *builder, const td_group_sums *sums) {
    buckets list = {0};
    td_value *reached = list_reached(builder, sums);
    list_terms(builder, sums, reached, &list);
    cut_into_buckets(&list);
    start_buckets(builder, &list);
    for (size_t i = 0; i < sums->parameter_count; i++)
        if (!is_unused(sums->parameters[i].declared) && travels_as_rows(&sums->parameters[i]))
            sum_rows(builder, &sums->parameters[i]);
    await_buckets(builder, &list);
    tell_reached(builder, sums, reached, list.totals[REACHED]);

    for (size_t i = TALLIES; i < list.count; i++) {
        const td_shared_parameter *parameter = &list.parameters[i - TALLIES];
        *parameter->gradient =
            td_cast(builder, list.totals[i], td_summing_dtype(parameter->weights->dtype));
    }
    *sums->sum = TD_OP(builder, "CastLike", list.totals[SUM], *sums->sum);
    td_value *high =
        td_times(builder, td_cast(builder, list.totals[COUNT_HIGH], TD_FLOAT64), COUNT_BASE);
    *sums->count =
        TD_OP(builder, "Add", high, td_cast(builder, list.totals[COUNT_LOW], TD_FLOAT64));
}

/* The means of the replicas' new running statistics, weighted by their counts. They are taken of
 * the changes, so that they stay as they are if no replica has rows. */
static void expand_mean_statistics(td_builder *builder, const td_node *node, td_value **outputs) {
    size_t count = node->output_count;
    td_value *weight = node->inputs[0], *const *old = node->inputs + 1, *const *fresh = old + count;
    for (size_t i = 0; i < count; i++)
        outputs[i] = fresh[i];
    if (!builder->job->group)
        return;
    td_value **shares = td_build_alloc(builder, 2 * (count + 1), sizeof(td_value *));
    td_value **totals = shares + count + 1;
    for (size_t i = 0; i < count; i++) {
        td_value *change = TD_OP(builder, "Sub", td_cast(builder, fresh[i], TD_FLOAT64),
                                 td_cast(builder, old[i], TD_FLOAT64));
        shares[i] = TD_OP(builder, "Mul", change, weight);
    }
    shares[count] = weight;
    td_emit_many(builder, "AllReduceMany", NULL, shares, count + 1, totals, count + 1);
    td_value *divisor = td_divisor(builder, totals[count]);
    for (size_t i = 0; i < count; i++) {
        td_value *change = TD_OP(builder, "Div", totals[i], divisor);
        td_value *mean = TD_OP(builder, "Add", td_cast(builder, old[i], TD_FLOAT64), change);
        outputs[i] = td_cast(builder, mean, old[i]->dtype);
    }
}

static const td_op ops[] = {
    {.name = "MeanStatistics",
     .inputs = {{"count"}, {"old_then_new", 0, TD_VARIADIC}},
     .outputs = {{"means", 0, TD_VARIADIC}},
     .flags = TD_OP_INTERNAL | TD_OP_EFFECT,
     .expand = expand_mean_statistics,
     .replicas = TD_EQUAL_ON_ALL_REPLICAS},
};
TD_REGISTER_OPS(ops);
