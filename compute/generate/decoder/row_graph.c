#include "compute/generate/decoder/row_graph.h"

#include "compute/core/schema.h"
#include "compute/generate/decoder/trace.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/compile.h"

#include <string.h>

/* Primes, so that a pass is unlikely to mistake them for one of the model's own sizes. */
static const int64_t fused_rows[] = {67, 71};

/* One copy. `copies` and `twins` are by the id of a value in the first fused graph. */
typedef struct {
    td_builder *builder;
    int64_t rows;
    td_value **copies;
    const td_value **twins; /* in the second */
    const td_node *node;    /* to blame */
} resizing;

static void require_alike(const resizing *r, bool are_alike) {
    if (!are_alike)
        td_refuse_node(r->builder, r->node, "how it is fused depends on the number of tokens");
}

static int64_t resized(const resizing *r, int64_t first, int64_t second) {
    if (first == second)
        return first;
    const int64_t step = fused_rows[1] - fused_rows[0];
    require_alike(r, first >= 0 && second > first && second <= TD_MAX_ELEMENTS &&
                         (second - first) % step == 0);
    return first + ((second - first) / step * (r->rows - fused_rows[0]));
}

static td_ints resized_list(const resizing *r, td_ints first, td_ints second) {
    require_alike(r, first.count == second.count);
    int64_t *items = td_build_alloc(r->builder, first.count, sizeof *items);
    for (size_t i = 0; i < first.count; i++)
        items[i] = resized(r, first.items[i], second.items[i]);
    return (td_ints){items, first.count};
}

static void resize_attrs(const resizing *r, const td_attr *first, const td_attr *second,
                         td_attr *attrs) {
    for (; first && first->name; first++, second++, attrs++) {
        require_alike(r, first->name == second->name);
        *attrs = *first;
        if (first->type == TD_ATTR_INT)
            attrs->integer = resized(r, first->integer, second->integer);
        else if (first->type == TD_ATTR_INTS)
            attrs->ints = resized_list(r, first->ints, second->ints);
        else
            require_alike(r, td_attrs_equal(TD_ATTRS(*first), TD_ATTRS(*second)));
    }
    require_alike(r, !second || !second->name);
}

static bool repeats(const td_tensor *all, const void *row, size_t row_bytes, int64_t rows) {
    if (td_tensor_bytes(all) != row_bytes * (size_t)rows)
        return false;
    for (size_t i = 0; i < (size_t)rows; i++)
        if (memcmp((const char *)all->data + (i * row_bytes), row, row_bytes) != 0)
            return false;
    return true;
}

/* The copies of a constant for each row, which were folded into one. */
static td_value *repeated_constant(const resizing *r, const td_tensor *a, const td_tensor *b) {
    const int64_t count = td_tensor_count(a) / fused_rows[0];
    const size_t bytes = td_dtype_bytes(a->dtype, (size_t)count);
    require_alike(r, count > 0 && td_dtype_in(a->dtype, TD_ALL_DTYPES) &&
                         repeats(a, a->data, bytes, fused_rows[0]) &&
                         repeats(b, a->data, bytes, fused_rows[1]));
    td_shape shape = a->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.sizes[axis] = resized(r, a->shape.sizes[axis], b->shape.sizes[axis]);
    td_value *row = td_constant_data(r->builder, a->dtype, TD_SHAPE(count), a->data);
    return td_reshape(r->builder, td_broadcast_to(r->builder, row, TD_SHAPE(r->rows, count)),
                      shape);
}

/* A list of sizes, as Expand takes, may have the rows in it. */
static td_value *resized_constant(const resizing *r, const td_value *first,
                                  const td_value *second) {
    const td_tensor *a = first->constant, *b = second->constant;
    require_alike(r, a && b && a->dtype == b->dtype && a->format == b->format &&
                         a->shape.rank == b->shape.rank);
    if (!td_shape_equal(&a->shape, &b->shape))
        return repeated_constant(r, a, b);
    if (a->data == b->data || memcmp(a->data, b->data, td_tensor_bytes(a)) == 0)
        return td_constant(r->builder, first->constant);
    const size_t count = (size_t)td_tensor_count(a);
    require_alike(r, a->dtype == TD_INT64 && a->shape.rank == 1 && count <= TD_MAX_RANK);
    return td_int_list(r->builder,
                       resized_list(r, (td_ints){a->data, count}, (td_ints){b->data, count}).items,
                       count);
}

static td_value *copy_of(const resizing *r, const td_value *first, const td_value *second) {
    require_alike(r, !first == !second);
    if (!first || !second)
        return NULL;
    if (first->constant)
        return resized_constant(r, first, second);
    require_alike(r, r->twins[first->id] == second);
    return r->copies[first->id];
}

static void note_copy(const resizing *r, const td_value *first, const td_value *second,
                      td_value *copy) {
    r->twins[first->id] = second;
    r->copies[first->id] = copy;
}

static void resize_node(const resizing *r, const td_node *first, const td_node *second) {
    require_alike(r, first->op == second->op && first->input_count == second->input_count &&
                         first->output_count == second->output_count);
    td_attr attrs[TD_MAX_ATTRS + 1] = {0};
    resize_attrs(r, first->attrs, second->attrs, attrs);
    td_value **inputs =
        td_build_alloc(r->builder, first->input_count + first->output_count, sizeof(td_value *));
    td_value **outputs = inputs + first->input_count;
    for (size_t i = 0; i < first->input_count; i++)
        inputs[i] = copy_of(r, first->inputs[i], second->inputs[i]);
    td_builder_emit_for(r->builder, first, first->fusion);
    td_emit_many(r->builder, first->op->name, attrs, inputs, first->input_count, outputs,
                 first->output_count);
    for (size_t i = 0; i < first->output_count; i++)
        if (first->outputs[i])
            note_copy(r, first->outputs[i], second->outputs[i], outputs[i]);
}

void td_row_graph_emit(td_builder *builder, const td_row_graph *graph, int64_t rows) {
    const td_graph *first = &graph->fused[0].graph, *second = &graph->fused[1].graph;
    resizing r = {builder, rows, td_build_alloc(builder, first->value_count, sizeof(td_value *)),
                  td_build_alloc(builder, first->value_count, sizeof(td_value *))};
    require_alike(&r, first->node_count == second->node_count);
    for (size_t i = 0; i < first->input_count; i++) {
        td_tensor type = td_value_type(first->inputs[i]);
        type.shape.sizes[0] = rows;
        note_copy(&r, first->inputs[i], second->inputs[i], td_parameter(builder, &type));
    }
    for (size_t id = 0; id < first->node_count; id++) {
        r.node = first->nodes[id];
        resize_node(&r, first->nodes[id], second->nodes[id]);
    }
    td_builder_emit_for(builder, NULL, NULL);
    td_value **outputs = td_build_alloc(builder, first->output_count, sizeof(td_value *));
    for (size_t i = 0; i < first->output_count; i++)
        outputs[i] = copy_of(&r, first->outputs[i], second->outputs[i]);
    td_set_outputs(builder, outputs, first->output_count);
    builder->is_rewritten = true;
}

static void copy_and_fuse(td_builder *builder, void *part) {
    td_copy_with_rows(builder, part);
    td_compile_rewrite(builder, true);
}

static void emit_one_row(td_builder *builder, void *graph) {
    td_row_graph_emit(builder, graph, 1);
}

td_status td_row_graph_make(td_job *job, td_row_copy part, td_row_graph *graph) {
    for (size_t i = 0; i < TD_COUNT_OF(graph->fused); i++) {
        part.rows = fused_rows[i];
        td_builder_init(&graph->fused[i], job);
        TD_TRY(td_build(&graph->fused[i], copy_and_fuse, &part));
    }
    td_builder trial;
    td_builder_init(&trial, job);
    td_status status = td_build(&trial, emit_one_row, graph);
    td_builder_clear(&trial);
    return status;
}

void td_row_graph_clear(td_row_graph *graph) {
    for (size_t i = 0; i < TD_COUNT_OF(graph->fused); i++)
        td_builder_clear(&graph->fused[i]);
}
