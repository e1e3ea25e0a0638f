/* Makes max pools and their gradients cheaper:
 *
 *     WindowMax(Relu(x))                       ->  Relu(WindowMax(x))
 *     WindowMax(x), WindowMaxGradient(dy, x)   ->  WindowWinners(x), WindowWinnersGradient(dy, ...)
 *
 * WindowWinners also gives the position of each maximum, so the gradient need not search x. */
#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/detector/pattern.h"
#include "compute/ops/common/kernel_query.h"
#include "compute/ops/vision/window.h"

#define WINNERS "pool and its gradient"

/* A pattern's nodes are numbered without gaps, and no pattern has both RELU and GRADIENT. */
enum { X, POOL, POOLED, RELU, GRADIENT = RELU, UNPOOLED };

/* A window that is all padding gives minus infinity, which a Relu after the pool would make 0. */
static bool has_no_empty_window(const td_node *pool, const td_pattern_node *self) {
    (void)self;
    td_window window = td_window_of(pool->attrs);
    return td_window_is_never_empty(&window);
}

/* The two commute, and after the pool the Relu and its gradient have less to do. */
static bool pool_first(td_builder *builder, const td_bound *match) {
    td_value *pooled =
        TD_OP_WITH(builder, "WindowMax", match[POOL].node->attrs, match[RELU].node->inputs[0]);
    td_value_replace(match[POOLED].value, TD_OP(builder, "Relu", pooled));
    return true;
}

static bool can_record_argmax(const td_bound *match) {
    td_window window = td_window_of(match[POOL].node->attrs);
    const td_value *x = match[X].value;
    return x->dtype == TD_FLOAT32 && td_shape_count(&x->shape) > 0 &&
           td_window_inputs(&window) <= INT32_MAX &&
           td_attrs_equal(match[POOL].node->attrs, match[GRADIENT].node->attrs);
}

static bool record_argmax(td_builder *builder, const td_bound *match) {
    const td_node *pool = match[POOL].node, *gradient = match[GRADIENT].node;
    td_value *outputs[2];
    if (!td_target_has_kernel(&builder->target, "WindowWinnersGradient", TD_FLOAT32) ||
        !td_would_support(builder, "WindowWinners", pool->attrs, pool->inputs, 1, 2))
        return false;
    td_builder_emit_for(builder, pool, WINNERS);
    td_emit_many(builder, "WindowWinners", pool->attrs, pool->inputs, 1, outputs, 2);
    td_builder_emit_for(builder, gradient, WINNERS);
    td_value_replace(match[POOLED].value, outputs[0]);
    td_value_replace(
        match[UNPOOLED].value,
        TD_OP_WITH(builder, "WindowWinnersGradient", pool->attrs, gradient->inputs[0], outputs[1]));
    return true;
}

static const td_pattern patterns[] = {
    {"pool before relu", TD_SIMPLIFY, .handle = pool_first,
     .nodes = {[RELU] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Relu"},
               [X] = {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},
               [POOL] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "WindowMax", has_no_empty_window},
               [POOLED] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{RELU, X, 0}, {X, POOL, 0}, {POOL, POOLED, 0}}},
    {WINNERS, TD_FUSE, .accept = can_record_argmax, .handle = record_argmax,
     .nodes = {[X] = {TD_VALUE_NODE, TD_ROLE_INPUT},
               [POOL] = {TD_OP_NODE, TD_ROLE_NONE, "WindowMax"},
               [POOLED] = {TD_VALUE_NODE, TD_ROLE_OUTPUT},
               [GRADIENT] = {TD_OP_NODE, TD_ROLE_NONE, "WindowMaxGradient"},
               [UNPOOLED] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{X, POOL, 0}, {POOL, POOLED, 0}, {X, GRADIENT, 1}, {GRADIENT, UNPOOLED, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
