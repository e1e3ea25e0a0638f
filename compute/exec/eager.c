#include "compute/exec/eager.h"

#include "compute/core/schema.h"
#include "compute/exec/executor/execute.h"
#include "compute/exec/executor/on_device.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/compile.h"

#define FEW_OPERANDS 8
#define TRIVIAL_ELEMENTS 1024
#define NODES_WORTH_OPTIMIZING 3

typedef struct {
    td_value *const *values;
    size_t count;
    bool optimize;
    td_schedule schedule;
} evaluation;

static void compile_values(td_builder *builder, void *context) {
    evaluation *wanted = context;
    td_set_outputs(builder, wanted->values, wanted->count);
    td_compile(builder, wanted->optimize, NULL, &wanted->schedule);
}

td_status td_evaluate(td_builder *builder, td_value *const *values, size_t count, bool optimize,
                      td_tensor **results) {
    for (size_t i = 0; i < count; i++)
        results[i] = NULL;
    evaluation wanted = {values, count, optimize};
    TD_TRY(td_build(builder, compile_values, &wanted));
    return td_execute(builder->job, &wanted.schedule, NULL, results);
}

typedef struct {
    const td_node *node;
    td_tensor *const *operands;
    td_tensor *random;
    td_value **outputs;
} rebuilding;

static void rebuild(td_builder *builder, void *context) {
    rebuilding *wanted = context;
    size_t count = td_node_operand_count(wanted->node);
    td_value **operands = td_build_alloc(builder, count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++)
        operands[i] = wanted->operands[i] ? td_constant(builder, wanted->operands[i]) : NULL;
    builder->random = wanted->random ? td_constant(builder, wanted->random) : NULL;
    wanted->outputs = td_build_alloc(builder, wanted->node->output_count, sizeof(td_value *));
    td_emit_again(builder, wanted->node, operands, wanted->outputs);
}

TD_OUT_OF_LINE static td_status run_through_builder(td_job *job, const td_node *node,
                                                    td_tensor *const *operands,
                                                    const td_eager_options *options,
                                                    td_tensor **outputs) {
    td_builder builder;
    td_builder_init(&builder, job);
    builder.target.variant = options->variant;
    rebuilding wanted = {node, operands, options->random};
    td_status status = td_build(&builder, rebuild, &wanted);
    bool optimize = !options->as_written && !options->variant &&
                    builder.graph.node_count >= NODES_WORTH_OPTIMIZING;
    if (status == TD_OK)
        status = td_evaluate(&builder, wanted.outputs, node->output_count, optimize, outputs);
    td_builder_clear(&builder);
    return status;
}

/* Whether the op's kernel or `run` can take the row-sparse operands as they are. */
static bool takes_rows(const td_node *node, td_tensor *const *operands) {
    const td_slot *slots = node->op->inputs;
    for (size_t i = 0; i < node->input_count; i++)
        if (operands[i] && operands[i]->kind == TD_ROW_SPARSE &&
            !td_slot_takes(&slots[td_slot_of(slots, node->input_count, i)], TD_ROW_SPARSE))
            return false;
    return true;
}

static td_status size_and_run(const td_node *node, td_call *call, const char *variant,
                              td_tensor *types, td_tensor **type_list) {
    td_tensor **results = call->outputs;
    for (size_t i = 0; i < node->output_count; i++) {
        types[i] = (td_tensor){0};
        type_list[i] = node->outputs[i] ? &types[i] : NULL;
    }
    td_call sized = *call;
    sized.outputs = type_list;
    TD_TRY(td_call_size_outputs(&sized));
    if (node->op->flags & TD_OP_VIEW)
        return td_tensor_view(call->job, call->inputs[0], &types[0].shape, results);
    const td_kernel *kernel = NULL;
    td_target target = td_job_target(call->job);
    target.variant = variant;
    TD_TRY(td_target_choose_kernel(&target, &sized, &kernel));
    if (call->job->stream)
        return td_device_run_allocating(kernel, &sized, results);
    return td_kernel_run_allocating(kernel, &sized, results);
}

static td_status run_kernel(const td_node *node, td_call *call, const char *variant) {
    if (node->output_count <= FEW_OPERANDS) {
        td_tensor types[FEW_OPERANDS], *type_list[FEW_OPERANDS];
        return size_and_run(node, call, variant, types, type_list);
    }
    td_tensor *types = td_alloc_zeroed(call->job->account, node->output_count,
                                       sizeof(td_tensor) + sizeof(td_tensor *), call->error);
    if (!types)
        return TD_RESOURCE_EXHAUSTED;
    td_status status =
        size_and_run(node, call, variant, types, (td_tensor **)(types + node->output_count));
    td_free(types);
    return status;
}

static td_status run_own_way(const td_node *node, td_call *call) {
    TD_TRY(node->op->run(call));
    for (size_t i = 0; i < node->output_count; i++) {
        if (node->outputs[i] && !call->outputs[i])
            return TD_REFUSE(call, "there is no output %zu with these inputs and attributes", i);
        if (!node->outputs[i])
            td_tensors_release(&call->outputs[i], 1);
    }
    return TD_OK;
}

static td_status run_plain(const td_node *node, td_call *call, const char *variant) {
    TD_TRY(td_call_check_inputs(call));
    return node->op->run ? run_own_way(node, call) : run_kernel(node, call, variant);
}

/* A kernel or a view takes what is on a GPU as it is, unless the host must read it to size them. */
static inline bool must_be_plain(const td_node *node, const td_tensor *input, size_t position) {
    if (position >= node->input_count || !input || td_host_can_read(input))
        return false;
    const td_slot *slots = node->op->inputs;
    return input->format != TD_PLAIN || node->op->run ||
           (slots[td_slot_of(slots, node->input_count, position)].flags & TD_SIZING);
}

static bool takes_inputs_as_they_are(const td_node *node, const td_call *call) {
    for (size_t i = 0; i < call->input_count; i++)
        if (must_be_plain(node, call->inputs[i], i))
            return false;
    return true;
}

/* Captures stay packed: a subgraph's plan knows what to do with them. */
TD_OUT_OF_LINE static td_status run_unpacked(const td_node *node, td_call *call,
                                             const char *variant) {
    size_t count = call->input_count + call->capture_count;
    td_tensor **plain =
        td_alloc_zeroed(call->job->account, count, sizeof(td_tensor *), call->error);
    td_status status = plain ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count && status == TD_OK; i++)
        if (must_be_plain(node, call->inputs[i], i))
            status = td_tensor_to_host(call->job, call->inputs[i], &plain[i]);
        else
            plain[i] = td_tensor_retain(call->inputs[i]);
    td_call unpacked = *call;
    unpacked.inputs = plain;
    if (status == TD_OK)
        status = run_plain(node, &unpacked, variant);
    td_tensors_release(plain, plain ? count : 0);
    td_free(plain);
    return status;
}

static td_status run_directly(const td_node *node, td_call *call, const char *variant) {
    td_status status = takes_inputs_as_they_are(node, call) ? run_plain(node, call, variant)
                                                            : run_unpacked(node, call, variant);
    if (status == TD_OK || status == call->job->stop)
        return status;
    td_node_blame(node, call->error);
    for (size_t i = 0; i < call->input_count; i++)
        td_describe_input(i, call->inputs[i], call->error);
    return status;
}

static td_status pass_offsets_on(td_call *call) {
    td_tensor *output = td_output(call, 0);
    if (!output || output->kind == TD_ARRAY || output->kind == TD_ROW_SPARSE)
        return TD_OK;
    const td_tensor *source = td_call_kept_rows(call, &output->shape);
    if (!source && !call->op->offsets)
        return TD_OK;
    TD_TRY(td_tensor_view(call->job, output, &output->shape, &call->outputs[0]));
    td_tensor_release(output);
    if (call->op->offsets)
        call->op->offsets(call);
    else
        td_tensor_share_offsets(call->outputs[0], source, source->levels);
    return TD_OK;
}

static td_set kinds_among(td_tensor *const *inputs, size_t count) {
    td_set kinds = 0;
    for (size_t i = 0; i < count; i++)
        kinds |= inputs[i] ? TD_ONLY(inputs[i]->kind) : 0;
    return kinds;
}

static td_status run_node(td_job *job, const td_node *node, td_tensor *const *operands,
                          const td_eager_options *options, td_tensor **outputs) {
    td_call call = {.op = node->op,
                    .attrs = node->attrs,
                    .job = job,
                    .error = &job->error,
                    .inputs = operands,
                    .outputs = outputs,
                    .input_count = node->input_count,
                    .output_count = node->output_count,
                    .capture_count = node->capture_count,
                    .node = node,
                    .random = options->random};
    td_set kinds = kinds_among(operands, node->input_count);
    bool needs_builder =
        node->op->expand || ((kinds & TD_ONLY(TD_ROW_SPARSE)) && !takes_rows(node, operands));
    td_status status = needs_builder ? run_through_builder(job, node, operands, options, outputs)
                                     : run_directly(node, &call, options->variant);
    if (status == TD_OK && (kinds & TD_ONLY(TD_RAGGED)))
        status = pass_offsets_on(&call);
    if (status != TD_OK)
        td_tensors_release(outputs, node->output_count);
    return status;
}

td_status td_node_run(td_job *job, const td_node *node, td_tensor *const *operands,
                      const td_eager_options *options, td_tensor **outputs) {
    for (size_t i = 0; i < node->output_count; i++)
        outputs[i] = NULL;
    if (!job->stream)
        return run_node(job, node, operands, options, outputs);
    size_t count = td_node_operand_count(node);
    td_tensor **moved = td_alloc_zeroed(job->account, count, sizeof(td_tensor *), &job->error);
    if (!moved)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = td_device_take_operands(job, node, operands, moved);
    if (status == TD_OK)
        status = run_node(job, node, moved, options, outputs);
    td_tensors_release(moved, count);
    td_free(moved);
    return status;
}

/* How many elements the inputs span when they are broadcast; 0 if they cannot be. */
TD_OUT_OF_LINE static int64_t span_of(td_tensor *const *inputs, size_t count) {
    td_shape span = {0};
    td_error ignored;
    for (size_t i = 0; i < count; i++)
        if (inputs[i] && td_shape_broadcast(&span, &inputs[i]->shape, &span, &ignored) != TD_OK)
            return 0;
    return td_shape_count(&span);
}

/* Small operands bound the work only if the outputs are no larger than what the inputs span. */
bool td_node_is_trivial(const td_node *node, td_tensor *const *operands) {
    const td_op *op = node->op;
    if (op->run || op->expand || (op->flags & TD_OP_EFFECT) || op->attrs[0].attr.name ||
        node->input_count > FEW_OPERANDS)
        return false;
    const td_shape *common = NULL;
    bool are_alike = true;
    for (size_t i = 0; i < node->input_count; i++) {
        const td_tensor *input = operands[i];
        if (!input)
            continue;
        if (input->kind != TD_DENSE ||
            (op->inputs[td_slot_of(op->inputs, node->input_count, i)].flags & TD_SIZING))
            return false;
        are_alike &= !common || td_shape_equal(common, &input->shape);
        common = &input->shape;
    }
    int64_t span =
        common && are_alike ? td_shape_count(common) : span_of(operands, node->input_count);
    return span > 0 && span <= TRIVIAL_ELEMENTS;
}

typedef struct {
    const char *op;
    const td_attr *attrs;
    td_tensor *const *inputs;
    size_t input_count;
    td_value *output;
} named_op;

static void emit_named(td_builder *builder, void *context) {
    named_op *wanted = context;
    td_value **inputs = td_build_alloc(builder, wanted->input_count, sizeof(td_value *));
    for (size_t i = 0; i < wanted->input_count; i++)
        inputs[i] = wanted->inputs[i] ? td_constant(builder, wanted->inputs[i]) : NULL;
    wanted->output = td_emit(builder, wanted->op, wanted->attrs, inputs, wanted->input_count);
}

td_status td_op_run(td_job *job, const char *op, const td_attr *attrs, td_tensor *const *inputs,
                    size_t input_count, td_tensor **output) {
    td_builder builder;
    td_builder_init(&builder, job);
    named_op wanted = {op, attrs, inputs, input_count};
    td_status status = td_build(&builder, emit_named, &wanted);
    if (status == TD_OK)
        status = td_evaluate(&builder, &wanted.output, 1, false, output);
    td_builder_clear(&builder);
    return status;
}
