/* SequenceMap runs its body's plan once for each item of its arrays. */
#include "compute/exec/subgraph.h"
#include "compute/ops/control/scan.h"

static td_status check_mapped_body(const td_node *node, td_error *error) {
    for (size_t i = 0; i < node->input_count; i++)
        if (!node->inputs[i])
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "input %zu cannot be left out", i);
    return td_check_body(node, error);
}

/* `tensors` has room for the body's inputs and outputs, and then for each output's items. */
static td_status map_items(td_call *call, const td_loaded_graph *body, size_t length,
                           td_tensor **tensors) {
    td_tensor **results = tensors + body->ir.input_count, **items = results + body->ir.output_count;
    for (size_t item = 0; item < length; item++) {
        for (size_t i = 0; i < body->ir.input_count; i++) {
            td_tensor *input = call->inputs[i];
            tensors[i] = input->kind == TD_ARRAY ? input->items[item] : input;
        }
        TD_TRY(td_job_poll(call->job));
        TD_TRY(td_subgraph_run(call, body, (int64_t)item, tensors, results));
        for (size_t i = 0; i < body->ir.output_count; i++)
            items[(i * length) + item] = results[i];
    }
    for (size_t i = 0; i < call->output_count; i++) {
        td_dtype dtype = length > 0 ? items[i * length]->dtype : body->desc->outputs[i].dtype;
        td_tensor **of_output = items + (i * length);
        for (size_t item = 0; item < length; item++)
            if (of_output[item]->kind != TD_DENSE || of_output[item]->dtype != dtype)
                return TD_FAIL(call->error, TD_INVALID_TYPE,
                               "the body's output %zu must be dense, and always of one dtype", i);
        td_tensor *array = NULL;
        TD_TRY(td_tensor_array(call->job, dtype, of_output, length, &array));
        td_give_output(call, i, array);
    }
    return TD_OK;
}

static td_status run_sequence_map(td_call *call) {
    const td_loaded_graph *body = td_attr_graph(call->attrs, "body");
    size_t length = td_input(call, 0)->item_count;
    for (size_t i = 1; i < call->input_count; i++)
        if (td_input(call, i)->kind == TD_ARRAY && td_input(call, i)->item_count != length)
            return TD_REFUSE(call, "the sequences have %zu and %zu items", length,
                             td_input(call, i)->item_count);
    size_t ports = body->ir.input_count + body->ir.output_count,
           items = body->ir.output_count * length;
    td_tensor **tensors =
        td_alloc_zeroed(call->job->account, ports + items, sizeof(td_tensor *), call->error);
    if (!tensors)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = map_items(call, body, length, tensors);
    td_tensors_release(tensors + ports, items);
    td_free(tensors);
    return status;
}

static const td_op ops[] = {
    {"SequenceMap",
     .inputs = {{"input_sequence", .kinds = TD_ONLY(TD_ARRAY)},
                {"additional_inputs", 0, TD_VARIADIC | TD_OPTIONAL,
                 TD_ONLY(TD_DENSE) | TD_ONLY(TD_ARRAY)}},
     .outputs = {{"out_sequence", .flags = TD_VARIADIC, .kinds = TD_ONLY(TD_ARRAY)}},
     .attrs = {{TD_REQUIRED_ATTR("body", TD_ATTR_GRAPH)}}, .check = check_mapped_body,
     .run = run_sequence_map},
};
TD_REGISTER_OPS(ops);
