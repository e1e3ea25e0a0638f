/* Computes a loss over a large vocabulary a chunk of rows at a time, so that its logits never exist
 * all at once:
 *
 *     CrossEntropy(Product(h, W), labels)
 *         ->  Concat(CrossEntropy(Product(h[0:n], W), labels[0:n]), ...)
 *
 * The *region* is all that is as large as the logits: the products that make them, the ops that
 * work on them row by row, and the *row losses* that reduce each row to a number. If anything else
 * reads a part of it, as a fetch of the logits does, the graph stays as it is.
 *
 * This comes before differentiation, so the gradient is in chunks too. The compiler then moves each
 * chunk to its gradient (compute/plan/compile.c). */
#include "compute/core/rounding.h"
#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/detector/pattern.h"
#include "compute/ops/math/product.h"
#include "compute/ops/math/reduce.h"
#include "compute/ops/quantized/integer_product.h"

#include <stdlib.h>

enum { LOSS, RESULT };

enum {
    CHUNK_ELEMENTS = 1 << 23,
    LEAST_CHUNK_ROWS = 64, /* with fewer, a product would wait for its weight */
    MOST_CHUNKS = 4096,
    MOST_REGION_NODES = 32,
};

typedef struct {
    int64_t rows, classes;
    const td_node *nodes[MOST_REGION_NODES];
    size_t count;
} region;

/* ---- Finding the region ---- */

static bool is_as_large_as_logits(const region *r, const td_value *value) {
    return value && td_shape_count(&value->shape) == r->rows * r->classes;
}

static bool has_rows_of_classes(const region *r, const td_value *value) {
    return value->shape.rank > 0 && value->shape.sizes[value->shape.rank - 1] == r->classes;
}

static bool is_row_loss(const region *r, const td_node *node) {
    if (td_is_one_of(node->op->name, "CrossEntropy|LabelLoss"))
        return node->inputs[0]->shape.sizes[0] == r->rows;
    return td_node_is(node, "Reduce") && has_rows_of_classes(r, node->inputs[0]) &&
           td_attr_int(node->attrs, "end") == node->inputs[0]->shape.rank &&
           td_shape_count(&node->outputs[0]->shape) == r->rows;
}

/* Each operand is as large as the logits, or the same for each row. */
static bool works_by_rows(const region *r, const td_node *node) {
    if (td_node_is(node, "View"))
        return true;
    if (!td_op_is_elementwise(node->op) && !td_node_is(node, "LogSoftmaxRows"))
        return false;
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *x = node->inputs[i];
        const int64_t count = x ? td_shape_count(&x->shape) : 1;
        if (count != 1 &&
            !(has_rows_of_classes(r, x) && (count == r->classes || is_as_large_as_logits(r, x))))
            return false;
    }
    return node->input_count <= TD_MAX_SLOTS && has_rows_of_classes(r, node->outputs[0]);
}

static bool makes_logits(const region *r, const td_node *node) {
    if (td_node_is(node, "IntegerProduct")) {
        const td_value *zero_point = node->inputs[TD_INTEGER_X_ZERO];
        return has_rows_of_classes(r, node->outputs[0]) &&
               (!zero_point || td_shape_count(&zero_point->shape) == 1);
    }
    if (!td_node_is(node, "Product"))
        return false;
    const td_loops loops = td_product_merged(td_product_loops(node->attrs));
    return loops.count == TD_PRODUCT_LOOPS && loops.sizes[TD_ROWS] == r->rows &&
           !td_loops_are_empty(&loops) && td_loops_are_adjacent(&loops, TD_A, TD_DEPTH) &&
           td_loops_are_adjacent(&loops, TD_Y, TD_COLUMNS);
}

static size_t place_of(const region *r, const td_node *node) {
    size_t place = 0;
    while (place < r->count && r->nodes[place] != node)
        place++;
    return place;
}

static bool include(region *r, const td_node *node) {
    if (place_of(r, node) < r->count)
        return true;
    if (!node || r->count == MOST_REGION_NODES || !td_node_is_static(node) ||
        node->output_count != 1 || node->outputs[0]->replacement || node->phase != TD_FORWARD)
        return false;
    r->nodes[r->count++] = node;
    return true;
}

static bool include_readers(region *r, const td_value *value) {
    for (size_t i = 0; i < value->use_count; i++)
        if (!include(r, value->uses[i].node))
            return false;
    return !value->is_output;
}

static bool include_neighbours(region *r, const td_node *node) {
    if (is_row_loss(r, node))
        return include(r, node->inputs[0]->producer);
    if (!is_as_large_as_logits(r, node->outputs[0]) || !include_readers(r, node->outputs[0]))
        return false;
    if (makes_logits(r, node))
        return place_of(r, node->inputs[0]->producer) == r->count;
    for (size_t i = 0; i < node->input_count; i++)
        if (is_as_large_as_logits(r, node->inputs[i]) && !include(r, node->inputs[i]->producer))
            return false;
    return works_by_rows(r, node);
}

static int compare_ids(const void *a, const void *b) {
    const td_node *left = *(const td_node *const *)a, *right = *(const td_node *const *)b;
    return (left->id > right->id) - (left->id < right->id);
}

/* Whether the value may be computed from that node or a later one. It looks one node back. */
static bool may_follow(const td_value *x, const td_node *node) {
    const td_node *maker = x->producer;
    if (!maker || maker->id < node->id)
        return false;
    for (size_t i = 0; i < td_node_operand_count(maker); i++)
        if (maker->inputs[i] && maker->inputs[i]->producer &&
            maker->inputs[i]->producer->id >= node->id)
            return true;
    return maker == node;
}

/* Whether a node of the region could read, by way of others, what one of its row losses gives. It
 * would then need all chunks before the first could end. */
static bool may_read_own_result(const region *r) {
    size_t first_loss = 0;
    while (!is_row_loss(r, r->nodes[first_loss]))
        first_loss++;
    for (size_t i = first_loss; i < r->count; i++)
        for (size_t k = 0; k < r->nodes[i]->input_count; k++) {
            const td_value *x = r->nodes[i]->inputs[k];
            const bool is_labels = k == 1 && is_row_loss(r, r->nodes[i]);
            if (x && !is_labels && !is_as_large_as_logits(r, x) &&
                may_follow(x, r->nodes[first_loss]))
                return true;
        }
    return false;
}

static bool find_region(const td_node *loss, region *r) {
    const td_shape *logits = &loss->inputs[0]->shape;
    *r = (region){.rows = logits->sizes[0], .classes = logits->sizes[1]};
    if (!include(r, loss))
        return false;
    for (size_t i = 0; i < r->count; i++)
        if (!include_neighbours(r, r->nodes[i]))
            return false;
    qsort((void *)r->nodes, r->count, sizeof(td_node *), compare_ids);
    return !may_read_own_result(r);
}

/* ---- Emitting a chunk ---- */

typedef struct {
    const region *region;
    int64_t first, rows;
    td_value *results[MOST_REGION_NODES]; /* of the region's nodes */
} chunk;

/* The chunk's rows of a value from outside the region, as a matrix. */
static td_value *rows_of(td_builder *builder, const chunk *c, td_value *x) {
    const int64_t rows = c->region->rows;
    x = td_reshape(builder, x, TD_SHAPE(rows, td_shape_count(&x->shape) / rows));
    return td_slice(builder, x, 0, c->first, c->first + c->rows);
}

static td_value *operand_of(td_builder *builder, const chunk *c, td_value *x) {
    if (is_as_large_as_logits(c->region, x))
        return c->results[place_of(c->region, x->producer)];
    return x ? td_reshape(builder, x, TD_SHAPE(td_shape_count(&x->shape))) : NULL;
}

static td_value *emit_logits(td_builder *builder, const chunk *c, const td_node *node) {
    const td_shape shape = TD_SHAPE(c->rows, c->region->classes);
    if (td_node_is(node, "IntegerProduct")) {
        td_integer_product product = td_integer_product_of(node);
        product.inputs[TD_INTEGER_X] = rows_of(builder, c, node->inputs[TD_INTEGER_X]);
        product.shape = shape;
        return td_emit_integer_product(builder, &product);
    }
    td_product product = td_product_of(node);
    product.inputs[TD_A] = rows_of(builder, c, node->inputs[TD_A]);
    product.loops = td_product_merged(product.loops);
    product.loops.sizes[TD_ROWS] = c->rows;
    product.shape = shape;
    return td_emit_product(builder, &product);
}

static td_value *emit_row_loss(td_builder *builder, const chunk *c, const td_node *node) {
    td_value *x = operand_of(builder, c, node->inputs[0]);
    if (td_node_is(node, "Reduce"))
        return td_reduce(builder, td_reduction_of(node->attrs), x, 1, 2);
    td_value *labels = td_slice(builder, node->inputs[1], 0, c->first, c->first + c->rows);
    return TD_OP(builder, node->op->name, x, labels);
}

static td_value *emit_in_chunk(td_builder *builder, const chunk *c, const td_node *node) {
    if (is_row_loss(c->region, node))
        return emit_row_loss(builder, c, node);
    if (makes_logits(c->region, node))
        return emit_logits(builder, c, node);
    td_value *inputs[TD_MAX_SLOTS] = {0};
    for (size_t i = 0; i < node->input_count; i++)
        inputs[i] = operand_of(builder, c, node->inputs[i]);
    return td_node_is(node, "View")
               ? inputs[0]
               : td_emit(builder, node->op->name, node->attrs, inputs, node->input_count);
}

/* ---- The pattern ---- */

static int64_t rows_per_chunk(const td_shape *logits) {
    const int64_t most = TD_MAX(LEAST_CHUNK_ROWS, CHUNK_ELEMENTS / logits->sizes[1]);
    return td_even_part(logits->sizes[0], TD_MAX(most, td_divide_up(logits->sizes[0], MOST_CHUNKS)),
                        1);
}

static bool has_large_logits(const td_node *node, const td_pattern_node *self) {
    (void)self;
    const td_shape *logits = &node->inputs[0]->shape;
    return node->phase == TD_FORWARD && td_shape_count(logits) > CHUNK_ELEMENTS &&
           logits->sizes[1] > 1 && rows_per_chunk(logits) < logits->sizes[0];
}

static bool cut_into_chunks(td_builder *builder, const td_bound *match) {
    region r;
    if (!find_region(match[LOSS].node, &r))
        return false;
    const int64_t step = rows_per_chunk(&match[LOSS].node->inputs[0]->shape);
    const size_t count = (size_t)td_divide_up(r.rows, step);
    td_value **results = td_build_alloc(builder, r.count * count, sizeof(td_value *));
    builder->phase = TD_LOSS_CHUNK;
    for (size_t k = 0; k < count; k++) {
        chunk c = {&r, (int64_t)k * step, TD_MIN(step, r.rows - ((int64_t)k * step))};
        for (size_t i = 0; i < r.count; i++)
            results[(i * count) + k] = c.results[i] = emit_in_chunk(builder, &c, r.nodes[i]);
    }
    builder->phase = TD_FORWARD;
    for (size_t i = 0; i < r.count; i++) {
        td_value *old = r.nodes[i]->outputs[0];
        if (is_row_loss(&r, r.nodes[i])) {
            td_value *joined = td_emit(builder, "Concat", TD_ATTRS(TD_INT("axis", 0)),
                                       results + (i * count), count);
            td_value_replace(old, td_reshape(builder, joined, old->shape));
        }
    }
    return true;
}

static const td_pattern patterns[] = {
    {"loss in chunks", TD_SIMPLIFY, .rank = 3, .handle = cut_into_chunks,
     .nodes = {[LOSS] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "CrossEntropy|LabelLoss",
                         has_large_logits},
               [RESULT] = {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
     .edges = {{LOSS, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
