/* Makes the values, constants and nodes of the graph that is being exported. */
#include "compute/export/exporter.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* A constant of this size becomes an initializer. It is then stored once, however often its
 * function is inlined, and can be external data. */
#define LARGE_CONSTANT_BYTES 1024

void td_exporter_init(td_exporter *x, td_job *job) {
    const td_map empty = {.account = job->account};
    *x = (td_exporter){.large_constants = empty, .names = empty, .node_names = empty};
    td_builder_init(&x->builder, job);
    x->builder.target = td_cpu_target(NULL);
    STAILQ_INIT(&x->initializers);
}

void td_exporter_clear(td_exporter *x) {
    td_map_clear(&x->large_constants);
    td_map_clear(&x->names);
    td_map_clear(&x->node_names);
    td_builder_clear(&x->builder);
}

void td_export_refuse(td_exporter *x, const td_node *origin, const char *format, ...) {
    td_error cause;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(cause.message, sizeof cause.message, format, arguments);
    va_end(arguments);
    td_error_set(x->builder.error, "%s", cause.message);
    if (origin)
        td_node_blame(origin, x->builder.error);
    td_build_abort(&x->builder, TD_UNSUPPORTED);
}

static td_export_value *value_like(td_exporter *x, td_value *example) {
    td_export_value *value = td_build_alloc(&x->builder, 1, sizeof *value);
    value->example = example;
    return value;
}

td_export_value *td_export_new_value(td_exporter *x, td_dtype dtype, td_shape shape) {
    return value_like(x, td_parameter(&x->builder, &(td_tensor){.dtype = dtype, .shape = shape}));
}

/* ---- Nodes ---- */

td_export_node *td_export_new_node(td_exporter *x, const td_op *op, size_t input_count,
                                   size_t output_count) {
    td_builder *builder = &x->builder;
    if (++x->node_count > TD_MAX_GRAPH_NODES)
        td_build_fail(builder, TD_RESOURCE_EXHAUSTED,
                      "the exported graph would pass the limit of %d nodes", TD_MAX_GRAPH_NODES);
    td_build_check(builder, td_job_poll(builder->job));
    td_export_node *node = td_build_alloc(builder, 1, sizeof *node);
    *node = (td_export_node){
        .op = op,
        .inputs = td_build_alloc(builder, input_count, sizeof(td_export_value *)),
        .outputs = td_build_alloc(builder, output_count, sizeof(td_export_value *)),
        .input_count = input_count,
        .output_count = output_count,
        .origin = x->origin};
    return node;
}

void td_export_append(td_exporter *x, td_export_node *node) {
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            node->outputs[i]->producer = node;
    TAILQ_INSERT_TAIL(&x->graph->nodes, node, link);
}

static size_t attr_count(const td_attr *attrs) {
    size_t count = 0;
    while (attrs && attrs[count].name)
        count++;
    return count;
}

/* The node keeps a copy of `given`, but for any attribute that is named `except`. That copy is
 * returned, and has room for one more. */
static td_attr *copy_given(td_exporter *x, const td_attr *given, const char *except) {
    td_attr *copy = td_build_alloc(&x->builder, attr_count(given) + 2, sizeof *copy), *next = copy;
    for (const td_attr *attr = given; attr && attr->name; attr++)
        if (!except || strcmp(attr->name, except) != 0)
            *next++ = *attr;
    return copy;
}

static void check_attrs(td_exporter *x, td_export_node *node, const td_attr *given) {
    td_builder *builder = &x->builder;
    td_attr *checked = NULL;
    td_build_check(builder,
                   td_attrs_check(node->op, given, &builder->arena, &checked, builder->error));
    node->given = given;
    node->attrs = checked;
}

void td_export_set_attr(td_exporter *x, td_export_node *node, td_attr attr) {
    td_attr *given = copy_given(x, node->given, attr.name);
    if (attr.type != TD_ATTR_ABSENT)
        given[attr_count(given)] = attr;
    check_attrs(x, node, given);
}

td_export_value *td_export_emit(td_exporter *x, const char *op_name, const td_attr *attrs,
                                td_export_value *const *inputs, size_t input_count) {
    const td_op *op = td_op_find(op_name);
    size_t positions = 0;
    td_build_check(&x->builder, td_positions_for(op->inputs, "input", input_count, &positions,
                                                 x->builder.error));
    td_export_node *node = td_export_new_node(x, op, positions, 1);
    for (size_t i = 0; i < input_count; i++)
        node->inputs[i] = inputs[i];
    check_attrs(x, node, copy_given(x, attrs, NULL));
    node->outputs[0] = value_like(x, NULL);
    td_export_find_examples(x, node);
    td_export_append(x, node);
    return node->outputs[0];
}

td_export_value *td_export_cast(td_exporter *x, td_export_value *value, td_dtype dtype) {
    if (td_export_dtype(value) == dtype)
        return value;
    return TD_EXPORT_WITH(x, "Cast", TD_ATTRS(TD_INT("to", td_dtype_to_onnx(dtype))), value);
}

/* ---- Constants ---- */

static td_export_value *value_of(td_exporter *x, td_tensor *dense) {
    td_export_value *value = value_like(x, td_constant(&x->builder, dense));
    value->elements = dense;
    value->is_fixed = true;
    return value;
}

static td_export_value *sequence_of(td_exporter *x, const td_tensor *array) {
    if (array->item_count == 0) {
        td_dtype dtype = array->dtype == TD_NO_DTYPE ? TD_FLOAT32 : array->dtype;
        return td_export_emit(x, "SequenceEmpty",
                              TD_ATTRS(TD_INT("dtype", td_dtype_to_onnx(dtype))), NULL, 0);
    }
    td_export_value **items =
        td_build_alloc(&x->builder, array->item_count, sizeof(td_export_value *));
    for (size_t i = 0; i < array->item_count; i++)
        items[i] = td_export_constant(x, array->items[i]);
    return td_export_emit(x, "SequenceConstruct", NULL, items, array->item_count);
}

/* The rows are added to zeros. */
static td_export_value *dense_of(td_exporter *x, const td_tensor *sparse) {
    td_tensor *rows = NULL;
    td_build_check(&x->builder, td_tensor_view(x->builder.job, sparse, &sparse->shape, &rows));
    td_builder_hold(&x->builder, rows);
    td_shape shape = sparse->shape;
    shape.sizes[0] = sparse->height;
    td_export_value *zero = td_export_scalar(x, sparse->dtype, 0);
    td_export_value *zeros =
        TD_EXPORT(x, "Expand", zero, td_export_list(x, shape.sizes, (size_t)shape.rank));
    td_export_value *ids = td_export_constant(x, sparse->rows);
    ids = TD_EXPORT(x, "Unsqueeze", ids, TD_EXPORT_LIST(x, 1));
    return TD_EXPORT_WITH(x, "ScatterND", TD_ATTRS(TD_STRING("reduction", "add")), zeros, ids,
                          td_export_constant(x, rows));
}

static td_export_value *add_initializer(td_exporter *x, td_export_value *value, td_merge source) {
    td_export_weight *weight = td_build_alloc(&x->builder, 1, sizeof *weight);
    *weight = (td_export_weight){value, source};
    STAILQ_INSERT_TAIL(&x->initializers, weight, link);
    return value;
}

td_export_value *td_export_initializer(td_exporter *x, td_tensor *tensor) {
    if (tensor->kind == TD_ARRAY)
        return sequence_of(x, tensor);
    if (tensor->kind == TD_ROW_SPARSE)
        return dense_of(x, tensor);
    return add_initializer(x, value_of(x, tensor), (td_merge){.weight = tensor});
}

td_export_value *td_export_merged_weight(td_exporter *x, const td_merge *merge) {
    td_shape shape = merge->weight->shape;
    if (merge->transposes_sum)
        shape = TD_SHAPE(shape.sizes[1], shape.sizes[0]);
    td_export_value *value = td_export_new_value(x, merge->weight->dtype, shape);
    value->is_fixed = true;
    return add_initializer(x, value, *merge);
}

static td_export_value *large_constant(td_exporter *x, td_tensor *tensor) {
    td_builder *builder = &x->builder;
    const char *key = td_arena_printf(&builder->arena, builder->error, "%p", (void *)tensor);
    td_build_check(builder, key ? TD_OK : TD_RESOURCE_EXHAUSTED);
    td_export_value *value = td_map_get(&x->large_constants, key);
    if (!value) {
        value = td_export_initializer(x, tensor);
        td_build_check(builder, td_map_put(&x->large_constants, key, value, builder->error));
    }
    return value;
}

td_export_value *td_export_constant(td_exporter *x, td_tensor *tensor) {
    if (tensor->kind != TD_DENSE)
        return td_export_initializer(x, tensor);
    if (td_tensor_bytes(tensor) >= LARGE_CONSTANT_BYTES)
        return large_constant(x, tensor);
    td_export_node *node = td_export_new_node(x, td_op_find("Constant"), 0, 1);
    node->outputs[0] = value_of(x, tensor);
    td_export_append(x, node);
    return node->outputs[0];
}

td_export_value *td_export_scalar(td_exporter *x, td_dtype dtype, double number) {
    return td_export_constant(x, td_scalar(&x->builder, dtype, number)->constant);
}

td_export_value *td_export_list(td_exporter *x, const int64_t *items, size_t count) {
    return td_export_constant(x, td_int_list(&x->builder, items, count)->constant);
}
