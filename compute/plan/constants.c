/* A plan derives two kinds of tensor from its constants: the results of nodes that read nothing
 * else, and copies in the format and placement that a kernel wants. Each is first looked up in the
 * table of derived tensors, by a key that says how it is made and from what, so that the plans for
 * all shapes share one copy. */
#include "compute/plan/constants.h"

#include "compute/dispatch/device_kernel.h"
#include "compute/dispatch/dispatch.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/builder/float16.h"
#include "compute/ops/quantized/weights.h"
#include "compute/plan/schedule.h"
#include "compute/plan/tables.h"

#include <string.h>

#define KEYED_BY_CONTENT 256 /* bytes; a larger tensor is known by its address */
#define MOST_GROWTH 8
#define MOST_SHRINKAGE 8
#define MOST_INPUTS_WITH_FORMATS 64

/* One tensor to derive: the output of `node`, or without a node, the one source converted. */
typedef struct {
    const td_node *node;
    td_tensor *const *sources;
    size_t source_count;
    td_format format;
    td_placement placement;
} derivation;

static void add_source_to_key(td_key_writer *writer, const td_tensor *tensor) {
    td_key_add(writer, tensor ? tensor->dtype + 1 : 0);
    if (!tensor)
        return;
    td_key_add(writer, tensor->format);
    td_key_add(writer, tensor->placement);
    td_key_add_shape(writer, &tensor->shape);
    size_t bytes = td_tensor_bytes(tensor);
    if (bytes <= KEYED_BY_CONTENT && tensor->placement == TD_ON_HOST)
        td_key_add_bytes(writer, tensor->data, bytes);
    else
        td_key_add(writer, (uintptr_t)tensor->data);
}

static td_cache_key key_of(td_builder *builder, const derivation *wanted, td_key_writer *writer) {
    td_key_begin(writer, &builder->target, &builder->arena, builder->error);
    td_key_add(writer, wanted->node ? wanted->node->op_index + 1 : 0);
    td_key_add_attrs(writer, wanted->node ? wanted->node->attrs : NULL);
    td_key_add(writer, wanted->format);
    td_key_add(writer, wanted->placement);
    for (size_t i = 0; i < wanted->source_count; i++)
        add_source_to_key(writer, wanted->sources[i]);
    td_cache_key key;
    td_build_check(builder, td_key_finish(writer, &key));
    return key;
}

/* A new reference, charged to `payer`. */
static td_tensor *compute(td_builder *builder, const derivation *wanted, td_account *payer) {
    td_job *job = builder->job;
    td_account *own = job->account;
    td_tensor *result = NULL;
    job->account = payer;
    td_status status = wanted->node ? td_dispatch(job, &builder->target, wanted->node,
                                                  wanted->sources, NULL, &result)
                                    : td_tensor_convert(job, wanted->sources[0], wanted->format,
                                                        wanted->placement, &result);
    job->account = own;
    td_build_check(builder, status);
    return result;
}

/* A new reference to the tensor, which another plan may have derived already. */
static td_tensor *derive(td_builder *builder, const td_plan_sharing *sharing,
                         const derivation *wanted) {
    if (!sharing)
        return compute(builder, wanted, builder->job->account);
    if (wanted->node && (wanted->node->op->flags & TD_OP_VIEW))
        return compute(builder, wanted, sharing->table->account);
    td_key_writer writer;
    td_cache_key key = key_of(builder, wanted, &writer);
    td_tensor *result = NULL;
    td_build_check(builder, td_derived_find(builder->job, sharing, &builder->arena, &key, &result));
    if (result)
        return result;
    result = compute(builder, wanted, sharing->table->account);
    td_derived_add(builder->job, sharing, &builder->arena, &key, wanted->sources,
                   wanted->source_count, result);
    return result;
}

static size_t bytes_of(td_value *const *values, size_t count) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (values[i]) {
            size_t own = td_shape_bytes(&values[i]->shape, values[i]->dtype);
            bytes = TD_MIN(bytes + own, TD_MAX_WORKSPACE);
        }
    return bytes;
}

/* A result much larger than its inputs, such as a broadcast, is cheaper to make than to keep. One
 * much smaller, such as a slice of a table, is cheap to make and differs from shape to shape. */
static bool is_worth_deriving(const td_builder *builder, const td_node *node) {
    if (!td_node_is_static(node) || td_node_has_effects(node) || node->output_count != 1)
        return false;
    /* Keeping float16 weights widened, and packed, would take five times the model's memory. */
    if (node->fusion && strcmp(node->fusion, TD_WIDENING) == 0)
        return false;
    td_weight weight;
    if (td_node_widens(node, &weight) && td_keeps_weights_narrow(builder))
        return false;
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->constant)
            return false;
    size_t read = bytes_of(node->inputs, node->input_count), written = bytes_of(node->outputs, 1);
    return written <= MOST_GROWTH * read && read <= MOST_SHRINKAGE * written;
}

/* Turns the node's output into a constant, which leaves the node to be dropped. */
static void derive_output(td_builder *builder, const td_plan_sharing *sharing,
                          const td_node *node) {
    td_tensor **inputs = td_build_alloc(builder, node->input_count, sizeof(td_tensor *));
    for (size_t i = 0; i < node->input_count; i++)
        inputs[i] = node->inputs[i] ? node->inputs[i]->constant : NULL;
    derivation wanted = {.node = node, .sources = inputs, .source_count = node->input_count};
    td_make_constant(builder, node->outputs[0], derive(builder, sharing, &wanted));
}

static td_value *converted_to(td_builder *builder, const td_plan_sharing *sharing, td_value *value,
                              td_format format, td_placement placement) {
    if (value->format == format && value->placement == placement)
        return value;
    derivation wanted = {
        .sources = &value->constant, .source_count = 1, .format = format, .placement = placement};
    td_value *converted = td_constant_taken(builder, derive(builder, sharing, &wanted));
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
    return format == TD_ANY_FORMAT || td_format_holds(format, value->dtype) ? format : TD_PLAIN;
}

static void convert_operands(td_builder *builder, const td_plan_sharing *sharing, td_node *node) {
    if (!td_node_is_static(node))
        return; /* A dynamic step hands its operands on as they are. */
    bool is_for_host = td_target_placement(&builder->target) == TD_ON_HOST;
    for (size_t i = 0; i < td_node_operand_count(node); i++) {
        td_value *input = node->inputs[i];
        if (!input || !input->constant)
            continue;
        /* Packing does not pay for a plan that runs once. */
        if (!sharing && is_for_host && td_host_can_read(input->constant))
            continue;
        td_use use = {node, i};
        td_format format = td_wanted_format(builder, use);
        node->inputs[i] =
            converted_to(builder, sharing, input, format == TD_ANY_FORMAT ? input->format : format,
                         wanted_placement(builder, use));
    }
}

static td_value *unpacked(td_builder *builder, const td_plan_sharing *sharing, td_value *value) {
    return converted_to(builder, sharing, value, TD_PLAIN, value->placement);
}

void td_compile_constants(td_builder *builder, const td_plan_sharing *sharing) {
    td_graph *graph = &builder->graph;
    if (sharing) {
        for (size_t i = 0; i < graph->node_count; i++)
            if (is_worth_deriving(builder, graph->nodes[i]))
                derive_output(builder, sharing, graph->nodes[i]);
        td_builder_tidy(builder);
        if (td_fold_tables(builder))
            td_builder_tidy(builder);
    }
    for (size_t i = 0; i < graph->node_count; i++)
        convert_operands(builder, sharing, graph->nodes[i]);
    for (size_t i = 0; i < graph->output_count; i++)
        if (graph->outputs[i])
            graph->outputs[i] = unpacked(builder, sharing, graph->outputs[i]);
    for (size_t i = 0; i < graph->update_count; i++)
        graph->updates[i].value = unpacked(builder, sharing, graph->updates[i].value);
    td_builder_tidy(builder);
}
