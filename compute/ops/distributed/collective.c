/* The collective ops. Their results are sized by the group, so each group has plans of its own.
 *
 * AllReduce and ReduceScatter expand into AllReduceMany, in a 32-bit or 64-bit dtype. The other
 * internal ops serve data-parallel training: StartSum begins to sum a bucket of gradients while the
 * backward pass goes on, AwaitSum collects the sums, and AllGatherRows exchanges row-sparse
 * gradients. */
#include "compute/collective/group.h"
#include "compute/ops/common/elementwise.h"
#include "compute/ops/common/operands.h"

#include <inttypes.h>

static int64_t group_size(const td_job *job) {
    return job->group ? job->group->size : 1;
}

/* A graph may be loaded before its session joins a group. The output is then an AwaitsGroup node,
 * which is unsized and fails if it runs. True if that is so. */
static bool defer_until_grouped(td_builder *builder, const td_node *node, td_value **outputs) {
    if (builder->job->group)
        return false;
    outputs[0] = TD_OP(builder, "AwaitsGroup", node->inputs[0]);
    return true;
}

static td_status run_awaits_group(td_call *call) {
    return TD_FAIL(call->error, TD_FAILED_PRECONDITION,
                   "the session is in no group; see group.join");
}

static td_value *reduced(td_builder *builder, td_value *x, const char *reduce) {
    return TD_OP_WITH(builder, "AllReduceMany", TD_ATTRS(TD_STRING("reduce", reduce)), x);
}

/* For a kernel whose extremes skip a NaN, as NCCL's do: the members tell each other where they have
 * one. */
static td_value *with_nans_of(td_builder *builder, td_value *x, td_value *extreme) {
    td_value *own = td_cast(builder, TD_OP(builder, "IsNaN", x), TD_FLOAT32);
    td_value *any = td_cast(builder, reduced(builder, own, "max"), TD_BOOL);
    return TD_OP(builder, "Where", any, td_number(builder, extreme, NAN), extreme);
}

static td_dtype reduction_dtype(td_dtype dtype) {
    if (td_dtype_in(dtype, TD_FLOATS))
        return dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32;
    return td_dtype_in(dtype, TD_UNSIGNED) ? TD_UINT64 : TD_INT64;
}

static td_value *all_reduced(td_builder *builder, const td_node *node) {
    td_value *x = node->inputs[0];
    td_dtype wide = reduction_dtype(x->dtype);
    bool mean = td_attr_is(node->attrs, "reduce", "mean");
    td_value *y = reduced(builder, td_cast(builder, x, wide),
                          mean ? "sum" : td_attr_string(node->attrs, "reduce"));
    bool is_extreme = !mean && !td_attr_is(node->attrs, "reduce", "sum");
    if (is_extreme && td_dtype_in(wide, TD_FLOATS) &&
        td_target_has_trait(&builder->target, "AllReduceMany", wide, TD_SKIPS_NAN))
        y = with_nans_of(builder, x, y);
    if (mean)
        y = TD_OP(builder, "Div", y, td_scalar(builder, wide, (double)group_size(builder->job)));
    return td_cast(builder, y, x->dtype);
}

static void expand_all_reduce(td_builder *builder, const td_node *node, td_value **outputs) {
    outputs[0] = all_reduced(builder, node);
}

static td_value *own_rows(td_builder *builder, td_value *x) {
    const td_group *group = builder->job->group;
    int64_t share = x->shape.sizes[0] / group->size;
    return td_slice(builder, x, 0, group->rank * share, (group->rank + 1) * share);
}

static void expand_reduce_scatter(td_builder *builder, const td_node *node, td_value **outputs) {
    const td_shape *shape = &node->inputs[0]->shape;
    if (shape->rank == 0)
        TD_BUILD_REFUSE(builder, "a scalar has no rows to scatter");
    if (defer_until_grouped(builder, node, outputs))
        return;
    if (shape->sizes[0] % group_size(builder->job) != 0)
        TD_BUILD_REFUSE_SIZES(builder, TD_SIZES(shape->sizes[0], group_size(builder->job)),
                              "%" PRId64 " rows do not divide among %" PRId64 " replicas",
                              shape->sizes[0], group_size(builder->job));
    outputs[0] = own_rows(builder, all_reduced(builder, node));
}

static td_status all_reduce_many_shape(td_call *call) {
    for (size_t i = 0; i < call->input_count; i++)
        td_set_output(call, i, td_input(call, i)->dtype, &td_input(call, i)->shape);
    return TD_OK;
}

/* Members that tie for an extreme share its gradient. */
static void all_reduce_many_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                                     td_value **dx) {
    for (size_t i = 0; i < node->input_count; i++) {
        if (!dy[i])
            continue;
        dx[i] = reduced(builder, dy[i], "sum");
        if (td_attr_is(node->attrs, "reduce", "sum"))
            continue;
        td_value *won = td_cast(builder, TD_OP(builder, "Equal", node->inputs[i], node->outputs[i]),
                                dy[i]->dtype);
        td_value *winners = reduced(builder, won, "sum");
        dx[i] = TD_OP(builder, "Div", TD_OP(builder, "Mul", dx[i], won), winners);
    }
}

static void expand_all_gather(td_builder *builder, const td_node *node, td_value **outputs) {
    defer_until_grouped(builder, node, outputs);
}

static td_status all_gather_shape(td_call *call) {
    const td_tensor *x = td_input(call, 0);
    td_shape shape = x->shape.rank > 0 ? x->shape : TD_SHAPE(1);
    if (__builtin_mul_overflow(shape.sizes[0], group_size(call->job), &shape.sizes[0]))
        return TD_REFUSE(call, "the result has too many rows");
    td_set_output(call, 0, x->dtype, &shape);
    return TD_OK;
}

static void all_gather_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                                td_value **dx) {
    dx[0] = td_reshape(builder, TD_OP(builder, "ReduceScatter", dy[0]), node->inputs[0]->shape);
}

static td_status broadcast_shape(td_call *call) {
    int64_t root = td_attr_int(call->attrs, "root");
    if (root >= (call->job->group ? call->job->group->size : TD_MAX_REPLICAS))
        return TD_REFUSE(call, "the group has no rank %" PRId64, root);
    return td_shape_like_input(call);
}

static void broadcast_gradient(td_builder *builder, const td_node *node, td_value *const *dy,
                               td_value **dx) {
    const td_group *group = builder->job->group;
    td_value *sum = TD_OP(builder, "AllReduce", dy[0]);
    bool is_root = !group || group->rank == td_attr_int(node->attrs, "root");
    dx[0] = td_times(builder, sum, is_root ? 1 : 0);
}

/* The ticket has no elements. It makes AwaitSum run after its StartSum, and gives it the dtype. */
static td_status start_sum_shape(td_call *call) {
    td_set_output(call, 0, td_input(call, 0)->dtype, &TD_SHAPE(0));
    return TD_OK;
}

static td_status await_sum_shape(td_call *call) {
    for (size_t i = 0; i < call->output_count; i++)
        td_set_output(call, i, td_input(call, 0)->dtype, &td_input(call, 1 + i)->shape);
    return TD_OK;
}

static td_status count_rows(td_call *call, int64_t *rows, int64_t *total) {
    const td_group *group = call->job->group;
    TD_TRY(td_group_compare(call->job, td_input(call, 0)->shape.sizes, 1));
    for (int rank = 0; rank < group->size; rank++) {
        rows[rank] = *td_group_words(group, rank);
        if (rows[rank] < 0 || __builtin_add_overflow(*total, rows[rank], total))
            return TD_FAIL(call->error, TD_DATA_LOSS, "rank %d sent a malformed count", rank);
    }
    return TD_OK;
}

/* The ids come from other servers, and what reads them takes them to be in range. */
static td_status gather_rows(td_call *call, td_tensor **plain) {
    int64_t rows[TD_MAX_REPLICAS], total = 0, height = td_attr_int(call->attrs, "height");
    TD_TRY(count_rows(call, rows, &total));
    for (size_t i = 0; i < 2; i++) {
        td_shape shape = td_input(call, i)->shape;
        shape.sizes[0] = total;
        TD_TRY(td_tensor_to_host(call->job, call->inputs[i], &plain[i]));
        TD_TRY(td_tensor_create(call->job, plain[i]->dtype, &shape, &call->outputs[i]));
    }
    TD_TRY(td_group_gather_rows(call->job, rows, plain, call->outputs, 2));
    const int64_t *ids = call->outputs[0]->data;
    for (int64_t i = 0; i < total; i++)
        if (ids[i] < 0 || ids[i] >= height)
            return TD_FAIL(call->error, TD_DATA_LOSS, "a replica sent a row that is out of range");
    return TD_OK;
}

static td_status run_gather_rows(td_call *call) {
    td_tensor *plain[2] = {0};
    td_status status = gather_rows(call, plain);
    td_tensors_release(plain, 2);
    return status;
}

// clang-format off
#define BUCKET_ATTR {TD_REQUIRED_ATTR("bucket", TD_ATTR_INT)}
#define REDUCE_ATTR {TD_STRING("reduce", "sum"), .choices = "sum|mean|min|max"}

static const td_op ops[] = {
    {"AllReduce", {{"input", TD_NUMBERS}}, {{"output"}}, {REDUCE_ATTR}, .flags = TD_OP_EFFECT,
     .expand = expand_all_reduce, .replicas = TD_EQUAL_ON_ALL_REPLICAS},
    {"ReduceScatter", {{"input", TD_NUMBERS}}, {{"output"}}, {REDUCE_ATTR}, .flags = TD_OP_EFFECT,
     .expand = expand_reduce_scatter, .replicas = TD_DIFFERS_BY_REPLICA},
    {"AllGather", {{"input"}}, {{"output"}}, .flags = TD_OP_EFFECT, .shape = all_gather_shape,
     .expand = expand_all_gather, .gradient = all_gather_gradient,
     .replicas = TD_EQUAL_ON_ALL_REPLICAS},
    {"Broadcast", {{"input"}}, {{"output"}}, {{TD_INT("root", 0), .range = TD_NOT_NEGATIVE}},
     .flags = TD_OP_EFFECT, .shape = broadcast_shape, .gradient = broadcast_gradient,
     .replicas = TD_EQUAL_ON_ALL_REPLICAS},

    {"AllReduceMany", {{"inputs", 0, TD_VARIADIC}}, {{"outputs", 0, TD_VARIADIC}},
     {{TD_STRING("reduce", "sum"), .choices = "sum|min|max"}},
     .flags = TD_OP_INTERNAL | TD_OP_EFFECT, .shape = all_reduce_many_shape,
     .gradient = all_reduce_many_gradient},
    {"StartSum", {{"inputs", 0, TD_VARIADIC}}, {{"ticket"}}, {BUCKET_ATTR},
     .flags = TD_OP_INTERNAL | TD_OP_EFFECT | TD_OP_URGENT, .shape = start_sum_shape},
    {"AwaitSum", {{"ticket", 0, TD_SHAPE_ONLY}, {"like", 0, TD_VARIADIC | TD_SHAPE_ONLY}},
     {{"sums", 0, TD_VARIADIC}}, {BUCKET_ATTR},
     .flags = TD_OP_INTERNAL | TD_OP_EFFECT, .shape = await_sum_shape},
    {"AllGatherRows", {{"ids", TD_ONLY(TD_INT64)}, {"rows"}}, {{"all_ids"}, {"all_rows"}},
     {{TD_REQUIRED_ATTR("height", TD_ATTR_INT)}}, .flags = TD_OP_INTERNAL | TD_OP_EFFECT,
     .run = run_gather_rows},
    {"AwaitsGroup", {{"input"}}, {{"output"}}, .flags = TD_OP_INTERNAL | TD_OP_EFFECT,
     .run = run_awaits_group},
};
// clang-format on
TD_REGISTER_OPS(ops);
