/* What a plan derives from weights: the results of nodes that read nothing else, and other formats.
 * Each is looked up by what it was made from, so that the plans for all shapes share one copy. */
#include "compute/core/schema.h"
#include "compute/exec/eager.h"
#include "compute/exec/executor/on_device.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/builder/float16.h"
#include "compute/plan/compile.h"

#include <string.h>

#define KEYED_BY_CONTENT 256 /* bytes; a larger tensor is known by its address */
#define MOST_GROWTH 8
#define MOST_SHRINKAGE 8
#define MOST_INPUTS_WITH_FORMATS 64

static uint64_t hash_constant(const td_tensor *tensor, uint64_t so_far) {
    if (!tensor)
        return so_far + 1;
    so_far = td_hash(tensor->shape.sizes, (size_t)tensor->shape.rank * sizeof(int64_t),
                     so_far + tensor->dtype + ((uint64_t)tensor->format << 8) +
                         ((uint64_t)tensor->placement << 16));
    size_t bytes = td_tensor_bytes(tensor);
    return bytes <= KEYED_BY_CONTENT && tensor->placement != TD_ON_DEVICE
               ? td_hash(tensor->data, bytes, so_far)
               : td_hash(&tensor->data, sizeof tensor->data, so_far);
}

static size_t bytes_of(td_value *const *values, size_t count) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (values[i]) {
            size_t own =
                (size_t)td_shape_count(&values[i]->shape) * td_dtype_size(values[i]->dtype);
            bytes = TD_MIN(bytes + own, TD_MAX_WORKSPACE);
        }
    return bytes;
}

/* A result much larger than its inputs, as a broadcast's, is cheaper to make than to keep, and one
 * much smaller, as a slice of a table, is cheap to make and differs from shape to shape. */
static bool is_worth_deriving(const td_node *node) {
    if (!td_node_is_static(node) || td_node_has_effects(node) || node->output_count != 1)
        return false;
    /* Keeping float16 weights widened, and packed, would take five times the model's memory. */
    if (node->fusion && strcmp(node->fusion, TD_WIDENING) == 0)
        return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->constant)
            return false;
    size_t read = bytes_of(node->inputs, node->input_count), written = bytes_of(node->outputs, 1);
    return written <= MOST_GROWTH * read && read <= MOST_SHRINKAGE * written;
}

/* Returns the job's own account, which the caller puts back. */
static td_account *charge_to_sharers(td_job *job, const td_plan_sharing *sharing) {
    td_account *own = job->account;
    if (sharing)
        job->account = sharing->derived->account;
    return own;
}

static void derive_output(td_builder *builder, const td_plan_sharing *sharing,
                          const td_node *node) {
    td_tensor **inputs = td_build_alloc(builder, node->input_count, sizeof(td_tensor *));
    uint64_t key =
        td_attrs_hash(node->attrs, node->op_index + (td_stream_key(builder->job->stream) << 32));
    for (size_t i = 0; i < node->input_count; i++) {
        inputs[i] = node->inputs[i] ? node->inputs[i]->constant : NULL;
        key = hash_constant(inputs[i], key);
    }
    bool is_view = (node->op->flags & TD_OP_VIEW) != 0;
    td_tensor *result = is_view ? NULL : td_derived_find(sharing->derived, sharing->plan, key);
    if (!result) {
        td_eager_options options = {.variant = builder->target.variant};
        td_account *own = charge_to_sharers(builder->job, sharing);
        td_status status = td_node_run(builder->job, node, inputs, &options, &result);
        builder->job->account = own;
        td_build_check(builder, status);
        if (!is_view)
            td_derived_add(sharing->derived, sharing->plan, key, inputs, node->input_count, result);
    }
    td_builder_hold(builder, result);
    node->outputs[0]->constant = result;
    node->outputs[0]->format = result->format;
    node->outputs[0]->placement = result->placement;
    node->outputs[0]->producer = NULL;
}

static td_value *converted_to(td_builder *builder, const td_plan_sharing *sharing, td_value *value,
                              td_format format, td_placement placement) {
    if (value->format == format && value->placement == placement)
        return value;
    uint64_t key = hash_constant(value->constant, ~(format + (placement << 8) +
                                                    (td_stream_key(builder->job->stream) << 32)));
    td_tensor *result = sharing ? td_derived_find(sharing->derived, sharing->plan, key) : NULL;
    if (!result) {
        td_account *own = charge_to_sharers(builder->job, sharing);
        td_status status =
            td_tensor_convert(builder->job, value->constant, format, placement, &result);
        builder->job->account = own;
        td_build_check(builder, status);
        if (sharing)
            td_derived_add(sharing->derived, sharing->plan, key, &value->constant, 1, result);
    }
    td_value *converted = td_constant_taken(builder, result);
    converted->name = value->name;
    return converted;
}

static td_placement wanted_placement(td_builder *builder, td_use use) {
    if (td_target_placement(&builder->target) == TD_ON_HOST)
        return TD_ON_HOST;
    const td_kernel *kernel = td_kernel_for(builder, use.node);
    bool falls_back = kernel && kernel->backend == TD_CPU;
    return !falls_back && td_device_reads(use.node, use.position) ? TD_ON_DEVICE : TD_ON_HOST;
}

td_format td_wanted_format(td_builder *builder, td_use use) {
    const td_value *value = use.node->inputs[use.position];
    if (value->shape.rank < 2 || td_shape_count(&value->shape) == 0)
        return TD_PLAIN;
    if (use.node->input_count > MOST_INPUTS_WITH_FORMATS)
        return TD_PLAIN; /* Asking about each item of a long list would take quadratic time. */
    const td_kernel *kernel = td_kernel_for(builder, use.node);
    if (!kernel || !kernel->format || kernel->backend != builder->target.backend)
        return TD_PLAIN;
    td_call call = td_node_call(builder, use.node);
    td_format format = kernel->format(&call, use.position);
    return td_format_holds(format, value->dtype) ? format : TD_PLAIN;
}

static void convert_operands(td_builder *builder, const td_plan_sharing *sharing, td_node *node) {
    if (!td_node_is_static(node))
        return; /* A step without a kernel hands its operands on as they are. */
    for (size_t i = 0; i < td_node_operand_count(node); i++) {
        td_value *input = node->inputs[i];
        if (input && input->constant &&
            (sharing || !td_host_can_read(input->constant) ||
             td_target_placement(&builder->target) == TD_ON_DEVICE))
            node->inputs[i] =
                converted_to(builder, sharing, input, td_wanted_format(builder, (td_use){node, i}),
                             wanted_placement(builder, (td_use){node, i}));
    }
}

static td_value *unpacked(td_builder *builder, const td_plan_sharing *sharing, td_value *value) {
    return converted_to(builder, sharing, value, TD_PLAIN, value->placement);
}

void td_compile_constants(td_builder *builder, const td_plan_sharing *sharing) {
    td_graph *graph = &builder->graph;
    for (size_t i = 0; i < graph->node_count; i++) {
        if (sharing && is_worth_deriving(graph->nodes[i]))
            derive_output(builder, sharing, graph->nodes[i]);
        else
            convert_operands(builder, sharing, graph->nodes[i]);
    }
    for (size_t i = 0; i < graph->output_count; i++)
        if (graph->outputs[i])
            graph->outputs[i] = unpacked(builder, sharing, graph->outputs[i]);
    for (size_t i = 0; i < graph->update_count; i++)
        graph->updates[i].value = unpacked(builder, sharing, graph->updates[i].value);
    td_builder_tidy(builder);
}
