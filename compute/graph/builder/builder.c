/* The builder's lifetime, its failures, and the values that have no producer.
 *
 * td_build sets a jump buffer, and td_build_abort jumps to it on a failure. Everything that was
 * made until then is in the arena or on the list of held tensors, so the jump leaks nothing. */
#include "compute/graph/builder/internal.h"

#include <stdarg.h>
#include <stdio.h>

void td_builder_init(td_builder *builder, td_job *job) {
    *builder = (td_builder){.job = job,
                            .error = &job->error,
                            .arena = {.account = job->account},
                            .target = td_job_target(job),
                            .sort_key = SIZE_MAX};
}

void td_builder_clear(td_builder *builder) {
    td_tensor_refs_release(builder->held);
    builder->held = NULL;
    builder->graph = (td_graph){0};
    td_arena_clear(&builder->arena);
}

td_status td_build(td_builder *builder, void (*build)(td_builder *, void *context), void *context) {
    jmp_buf failure;
    jmp_buf *outer = builder->failure;
    const td_node *blamed = builder->blamed;
    td_value *const *blamed_inputs = builder->blamed_inputs;
    int depth = builder->depth;
    builder->failure = &failure;
    builder->blamed = NULL;
    if (setjmp(failure) == 0) {
        build(builder, context);
        builder->status = TD_OK;
    }
    builder->failure = outer;
    builder->blamed = blamed;
    builder->blamed_inputs = blamed_inputs;
    builder->depth = depth;
    return builder->status;
}

void td_build_abort(td_builder *builder, td_status status) {
    const td_node *node = builder->blamed;
    if (node && status != TD_CANCELLED && status != TD_DEADLINE_EXCEEDED) {
        td_node_blame(node, builder->error);
        for (size_t i = 0; i < node->input_count; i++)
            if (builder->blamed_inputs[i]) {
                td_tensor type = td_value_type(builder->blamed_inputs[i]);
                td_describe_input(i, &type, builder->error);
            }
    }
    builder->status = status;
    longjmp(*builder->failure, 1);
}

void td_build_check(td_builder *builder, td_status status) {
    if (status != TD_OK)
        td_build_abort(builder, status);
}

void td_build_fail(td_builder *builder, td_status status, const char *format, ...) {
    td_error text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.message, sizeof text.message, format, arguments);
    va_end(arguments);
    td_build_abort(builder, TD_FAIL(builder->error, status, "%s", text.message));
}

void *td_build_alloc_in(td_builder *builder, td_arena *arena, size_t count, size_t size) {
    void *memory = td_arena_alloc(arena, count, size, builder->error);
    td_build_check(builder, memory ? TD_OK : TD_RESOURCE_EXHAUSTED);
    return memory;
}

void *td_build_alloc(td_builder *builder, size_t count, size_t size) {
    return td_build_alloc_in(builder, &builder->arena, count, size);
}

void td_builder_emit_for(td_builder *builder, const td_node *node, const char *fusion) {
    builder->origin = node ? node->origin : NULL;
    builder->sort_key = node ? node->sort_key : SIZE_MAX;
    builder->phase = node ? node->phase : TD_FORWARD;
    builder->fusion = fusion;
}

td_node *td_copy_node(td_builder *builder, const td_node *node) {
    const size_t operands = td_node_operand_count(node);
    td_node *copy = td_build_alloc(builder, 1, sizeof *copy);
    *copy = *node;
    copy->inputs = td_build_alloc(builder, operands + node->output_count, sizeof(td_value *));
    copy->outputs = copy->inputs + operands;
    for (size_t i = 0; i < operands; i++)
        copy->inputs[i] = node->inputs[i];
    for (size_t i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        td_value *output = copy->outputs[i] = td_new_value(builder, NULL);
        const size_t id = output->id;
        *output = *node->outputs[i];
        output->id = id;
        output->producer = copy;
    }
    td_build_check(builder,
                   td_graph_append(&builder->graph, copy, &builder->arena, builder->error));
    return copy;
}

void td_builder_tidy(td_builder *builder) {
    td_build_check(builder, td_graph_tidy(&builder->graph, &builder->arena, builder->error));
}

void td_set_outputs(td_builder *builder, td_value *const *values, size_t count) {
    builder->graph.outputs = td_build_alloc(builder, count, sizeof(td_value *));
    builder->graph.output_count = count;
    for (size_t i = 0; i < count; i++)
        builder->graph.outputs[i] = values[i];
    td_builder_tidy(builder);
}

td_value *td_new_value(td_builder *builder, const td_tensor *type) {
    td_value *value = td_build_alloc(builder, 1, sizeof *value);
    value->id = builder->graph.value_count++;
    if (type) {
        value->sized = type->kind != TD_ARRAY;
        value->dtype = type->dtype;
        value->shape = type->shape;
        value->format = type->format;
        value->placement = type->placement;
        value->lod = type->lod;
        value->levels = type->levels;
    }
    return value;
}

void td_builder_hold(td_builder *builder, td_tensor *tensor) {
    td_build_check(builder,
                   td_tensor_refs_add(&builder->held, tensor, &builder->arena, builder->error));
}

td_value *td_parameter(td_builder *builder, const td_tensor *like) {
    td_graph *graph = &builder->graph;
    td_value *value = td_new_value(builder, like);
    if (value->lod)
        td_builder_hold(builder, td_tensor_retain(value->lod));
    td_build_check(builder, td_values_append(&graph->inputs, &graph->input_count, value,
                                             &builder->arena, builder->error));
    return value;
}

td_value *td_constant_taken(td_builder *builder, td_tensor *tensor) {
    td_builder_hold(builder, tensor);
    td_value *value = td_new_value(builder, tensor);
    value->constant = tensor;
    return value;
}

td_value *td_constant_data(td_builder *builder, td_dtype dtype, td_shape shape, const void *data) {
    td_tensor *tensor = NULL;
    td_build_check(builder, td_tensor_from_data(builder->job, dtype, &shape, data, &tensor));
    builder->held_bytes += td_tensor_bytes(tensor);
    return td_constant_taken(builder, tensor);
}

td_value *td_scalar(td_builder *builder, td_dtype dtype, double value) {
    max_align_t element;
    td_convert(&element, dtype, &value, TD_FLOAT64, 1);
    return td_constant_data(builder, dtype, (td_shape){0}, &element);
}

td_value *td_int_list(td_builder *builder, const int64_t *items, size_t count) {
    return td_constant_data(builder, TD_INT64, TD_SHAPE((int64_t)count), items);
}

bool td_is_scalar(const td_value *value, double *scalar) {
    if (!value || !td_is_fixed(value) || !value->sized || value->placement == TD_ON_DEVICE ||
        td_shape_count(&value->shape) != 1)
        return false;
    *scalar = td_tensor_double(value->constant, 0);
    return true;
}
