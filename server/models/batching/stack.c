#include "server/models/batching/stack.h"

#include "compute/exec/eager.h"

#include <assert.h>
#include <string.h>

static const td_graph_desc *desc_of(const td_model *model) {
    return td_model_graph(model)->desc;
}

static td_status check_ports(const td_port *ports, size_t count, const char *side,
                             td_error *error) {
    if (count == 0 || count > TD_MAX_STACKED_PORTS)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "batching takes from 1 to %d %ss, not %zu",
                       TD_MAX_STACKED_PORTS, side, count);
    for (const td_port *port = ports; port < ports + count; port++) {
        bool is_fixed =
            port->has_shape && (port->shape.rank == 0 || port->shape.sizes[0] != TD_FREE_SIZE);
        if (is_fixed || port->is_array || port->lod_level > 0)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "batching needs dense tensors with a free first size, which the %s "
                           "\"%.200s\" is not",
                           side, port->name);
    }
    return TD_OK;
}

td_status td_stack_check_model(const td_model *model, td_error *error) {
    const td_graph_desc *desc = desc_of(model);
    TD_TRY(check_ports(desc->inputs, desc->input_count, "input", error));
    TD_TRY(check_ports(td_model_outputs(model), desc->output_count, "output", error));
    if (desc->update_count > 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a graph with updates cannot be batched");
    return TD_OK;
}

/* `count` if there is no port of that name. */
static size_t port_index(const td_port *ports, size_t count, const char *name) {
    size_t index = 0;
    while (index < count && strcmp(ports[index].name, name) != 0)
        index++;
    return index;
}

bool td_stack_part_init(td_stack_part *part, const td_model *model) {
    const td_graph_desc *desc = desc_of(model);
    const td_run *run = part->run;
    if (run->feed_count != desc->input_count || run->fetch_count > TD_MAX_STACKED_PORTS)
        return false;
    for (size_t i = 0; i < run->feed_count; i++) {
        size_t input = port_index(desc->inputs, desc->input_count, run->feeds[i].name);
        td_tensor *value = run->feeds[i].value;
        if (input == desc->input_count || part->feeds[input])
            return false;
        if (!value || value->kind != TD_DENSE || value->shape.rank == 0 ||
            td_dtype_in(value->dtype, TD_NIBBLES))
            return false;
        if (i > 0 && value->shape.sizes[0] != part->rows)
            return false;
        part->feeds[input] = value;
        part->rows = value->shape.sizes[0];
    }
    for (size_t i = 0; i < run->fetch_count; i++) {
        part->outputs[i] = port_index(desc->outputs, desc->output_count, run->fetches[i]);
        if (part->outputs[i] == desc->output_count)
            return false;
    }
    return part->rows > 0;
}

td_status td_stack_init(td_stack *stack, td_model *model, size_t capacity, td_arena *arena,
                        td_error *error) {
    const td_graph_desc *desc = desc_of(model);
    *stack = (td_stack){.model = model, .capacity = capacity};
    stack->feeds = td_arena_alloc(arena, capacity * desc->input_count, sizeof(td_tensor *), error);
    stack->results = td_arena_alloc(arena, desc->output_count, sizeof(td_tensor *), error);
    stack->wanted = td_arena_alloc(arena, desc->output_count, sizeof(bool), error);
    return stack->feeds && stack->results && stack->wanted ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static td_tensor **feeds_of(const td_stack *stack, size_t input) {
    return stack->feeds + (input * stack->capacity);
}

void td_stack_clear(td_stack *stack) {
    const td_graph_desc *desc = desc_of(stack->model);
    for (size_t input = 0; input < desc->input_count; input++)
        td_tensors_release(feeds_of(stack, input), stack->count);
    td_tensors_release(stack->results, desc->output_count);
}

bool td_stack_matches(const td_stack *stack, const td_stack_part *part) {
    size_t input_count = desc_of(stack->model)->input_count;
    for (size_t input = 0; input < input_count; input++) {
        const td_tensor *first = feeds_of(stack, input)[0], *feed = part->feeds[input];
        assert(first && feed);
        td_shape shape = first->shape;
        shape.sizes[0] = part->rows;
        if (first->dtype != feed->dtype || !td_shape_equal(&shape, &feed->shape))
            return false;
    }
    return true;
}

void td_stack_add(td_stack *stack, td_stack_part *part) {
    size_t input_count = desc_of(stack->model)->input_count;
    for (size_t input = 0; input < input_count; input++)
        feeds_of(stack, input)[stack->count] = td_tensor_retain(part->feeds[input]);
    for (size_t i = 0; i < part->run->fetch_count; i++)
        stack->wanted[part->outputs[i]] = true;
    part->first_row = stack->rows;
    stack->rows += part->rows;
    stack->count++;
}

/* `fetched` has a tensor for each output that is wanted. */
static td_status keep_results(td_job *job, td_stack *stack, td_tensor *const *fetched) {
    size_t output_count = desc_of(stack->model)->output_count;
    for (size_t output = 0; output < output_count; output++) {
        if (!stack->wanted[output])
            continue;
        TD_TRY(td_tensor_to_host(job, *fetched++, &stack->results[output]));
        const td_tensor *result = stack->results[output];
        if (result->kind != TD_DENSE || !td_host_can_read(result) || result->shape.rank == 0 ||
            result->shape.sizes[0] != stack->rows || td_dtype_in(result->dtype, TD_NIBBLES))
            return TD_FAIL(&job->error, TD_FAILED_PRECONDITION, "a result cannot be split by rows");
    }
    return TD_OK;
}

static td_status run_stacked(td_job *job, td_stack *stack, td_tensor *const *stacked,
                             td_tensor *random) {
    const td_graph_desc *desc = desc_of(stack->model);
    td_feed feeds[TD_MAX_STACKED_PORTS];
    const char *fetches[TD_MAX_STACKED_PORTS];
    td_tensor *results[TD_MAX_STACKED_PORTS];
    td_run run = {.feeds = feeds,
                  .feed_count = desc->input_count,
                  .fetches = fetches,
                  .random = random,
                  .results = results};
    for (size_t input = 0; input < desc->input_count; input++)
        feeds[input] = (td_feed){.name = desc->inputs[input].name, .value = stacked[input]};
    for (size_t output = 0; output < desc->output_count; output++)
        if (stack->wanted[output])
            fetches[run.fetch_count++] = desc->outputs[output].name;
    TD_TRY(td_model_run(job, stack->model, &run));
    td_status status = keep_results(job, stack, results);
    td_tensors_release(results, run.fetch_count);
    return status;
}

td_status td_stack_compute(td_job *job, td_stack *stack, td_tensor *random) {
    size_t input_count = desc_of(stack->model)->input_count;
    td_tensor *stacked[TD_MAX_STACKED_PORTS] = {0};
    td_status status = TD_OK;
    for (size_t input = 0; input < input_count && status == TD_OK; input++)
        status = td_op_run(job, "Concat", TD_ATTRS(TD_INT("axis", 0)), feeds_of(stack, input),
                           stack->count, &stacked[input]);
    if (status == TD_OK)
        status = run_stacked(job, stack, stacked, random);
    td_tensors_release(stacked, input_count);
    return status;
}

td_status td_stack_take_rows(td_job *job, const td_stack *stack, const td_stack_part *part) {
    td_run *run = part->run;
    td_status status = TD_OK;
    memset((void *)run->results, 0, run->fetch_count * sizeof(td_tensor *));
    for (size_t i = 0; i < run->fetch_count && status == TD_OK; i++) {
        const td_tensor *whole = stack->results[part->outputs[i]];
        size_t row_bytes = td_tensor_bytes(whole) / (size_t)stack->rows;
        const char *first = (const char *)whole->data + (row_bytes * (size_t)part->first_row);
        td_shape shape = whole->shape;
        shape.sizes[0] = part->rows;
        status = td_tensor_from_data(job, whole->dtype, &shape, first, &run->results[i]);
    }
    if (run->gate)
        status = run->gate(job, run, status);
    if (status != TD_OK)
        td_tensors_release(run->results, run->fetch_count);
    return status;
}
