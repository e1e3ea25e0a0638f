#include "compute/generate/decoder/side_graph.h"

#include "compute/exec/eager.h"

#include <string.h>

/* It has one of `node`, `input` and `constant`. */
struct td_side_step {
    bool is_positional;
    size_t *operands, *outputs; /* slots */
    size_t output_count;

    const td_node *node;
    const td_decoder_input *input;
    td_tensor *constant;

    /* If set, the constant is a shape in the first probe, and this is the same in the second. */
    td_tensor *second_shape;
    size_t follows;
};

/* ---- Making it ---- */

typedef struct {
    td_builder *builder;
    td_arena *arena;
    td_side_graph *graph;
} making;

static void *allocate(const making *m, size_t count, size_t size) {
    return td_build_alloc_in(m->builder, m->arena, count, size);
}

static td_tensor *keep(const making *m, td_tensor *tensor) {
    td_build_check(m->builder, td_tensor_refs_add(&m->graph->constants, td_tensor_retain(tensor),
                                                  m->arena, m->builder->error));
    return tensor;
}

size_t td_side_slot(td_trace *trace, td_trace_value *value, bool is_read_later) {
    if (value->slot == 0)
        value->slot = ++trace->slot_count;
    value->is_read_later |= is_read_later;
    return value->slot;
}

/* Whether it takes no node to compute. */
static bool is_leaf(const td_trace_value *value) {
    return value->input || value->is_shape || (!value->depends && value->probes[0]->constant);
}

static bool is_needed(const td_side_node *side) {
    for (size_t i = 0; i < side->node->output_count; i++)
        if (side->outputs[i] && side->outputs[i]->slot && !is_leaf(side->outputs[i]))
            return true;
    return false;
}

static td_side_step *add_step(const making *m, td_trace_value *const *outputs, size_t count) {
    td_side_graph *graph = m->graph;
    td_side_step *step = &graph->steps[graph->step_count++];
    step->outputs = allocate(m, count, sizeof(size_t));
    step->output_count = count;
    for (size_t i = 0; i < count; i++) {
        if (!outputs[i])
            continue;
        step->outputs[i] = outputs[i]->slot;
        outputs[i]->has_step = true;
        graph->is_read_later[outputs[i]->slot] = outputs[i]->is_read_later;
        step->is_positional |= (outputs[i]->depends & TD_ON_POSITION) != 0;
    }
    return step;
}

/* Adds a step for a value that has none, which is then a leaf. */
static size_t slot_of(const making *m, td_trace_value *value) {
    if (value->has_step)
        return value->slot;
    td_side_step *step = add_step(m, &value, 1);
    step->input = value->input;
    step->follows = value->follows;
    if (!value->input)
        step->constant = keep(m, value->probes[0]->constant);
    if (value->is_shape)
        step->second_shape = keep(m, value->probes[1]->constant);
    return value->slot;
}

static void add_node(const making *m, const td_side_node *side) {
    const size_t count = td_node_operand_count(side->node);
    size_t *operands = allocate(m, count, sizeof *operands);
    for (size_t i = 0; i < count; i++)
        operands[i] = side->operands[i] ? slot_of(m, side->operands[i]) : 0;
    td_side_step *step = add_step(m, side->outputs, side->node->output_count);
    step->node = side->node;
    step->operands = operands;
    m->graph->most_operands = TD_MAX(m->graph->most_operands, count + step->output_count);
}

/* Marks what the needed values are computed from, and returns a bound on the number of steps. */
static size_t mark_operands(td_trace *trace) {
    size_t steps = 0;
    const td_side_node *side = NULL;
    TAILQ_FOREACH_REVERSE (side, &trace->side_nodes, td_side_nodes, link) {
        if (!is_needed(side))
            continue;
        steps += 1 + td_node_operand_count(side->node);
        unsigned depends = 0;
        for (size_t i = 0; i < side->node->output_count; i++)
            if (side->outputs[i]) {
                td_side_slot(trace, side->outputs[i], false);
                depends |= side->outputs[i]->depends;
            }
        for (size_t i = 0; i < td_node_operand_count(side->node); i++)
            if (side->operands[i])
                td_side_slot(trace, side->operands[i], depends & TD_ON_POSITION);
    }
    return steps + trace->parameter_capacity;
}

void td_side_graph_make(td_trace *trace, td_arena *arena, td_side_graph *graph) {
    const making m = {trace->builder, arena, graph};
    graph->signature = trace->signature;
    graph->steps = allocate(&m, mark_operands(trace), sizeof(td_side_step));
    graph->kept = allocate(&m, trace->signature->input_count, sizeof(int64_t));
    graph->slot_count = trace->slot_count + 1;
    graph->is_read_later = allocate(&m, graph->slot_count, sizeof(bool));
    const td_side_node *side = NULL;
    TAILQ_FOREACH (side, &trace->side_nodes, link)
        if (is_needed(side))
            add_node(&m, side);
    for (size_t i = 0; i < trace->parameter_capacity; i++) {
        const td_trace_parameter *parameter = &trace->parameters[i];
        if (parameter->present)
            graph->kept[parameter->value->follows] = parameter->present->kept;
        else if (parameter->value && parameter->value->slot)
            slot_of(&m, parameter->value);
    }
}

void td_side_graph_clear(td_side_graph *graph) {
    td_tensor_refs_release(graph->constants);
    *graph = (td_side_graph){0};
}

/* ---- Running it ---- */

typedef struct {
    td_job *job;
    const td_side_graph *graph;
    const td_side_values *values;
    int64_t position;
    td_tensor **operands; /* room for a node's, and its outputs */
} running;

static td_status run_node(const running *r, const td_side_step *step) {
    td_tensor **slots = r->values->slots,
              **outputs = r->operands + td_node_operand_count(step->node);
    for (size_t i = 0; i < td_node_operand_count(step->node); i++)
        r->operands[i] = slots[step->operands[i]];
    TD_TRY(td_node_run(r->job, step->node, r->operands, &(td_eager_options){0}, outputs));
    for (size_t i = 0; i < step->output_count; i++)
        if (step->outputs[i])
            slots[step->outputs[i]] = outputs[i];
    return TD_OK;
}

/* A size that differs between the probes goes on growing at that rate. */
static td_status extend_shape(const running *r, const td_side_step *step, td_tensor **shape) {
    const int64_t *probed = td_probe_pasts;
    int64_t length = r->position;
    if (step->follows == TD_FOLLOWS_ENCODER) {
        probed = td_probe_encodings;
        length = r->values->encoder_length;
    } else if (step->follows != TD_FOLLOWS_POSITION) {
        length = td_past_length(r->graph->kept[step->follows], r->position);
    }
    TD_TRY(td_tensor_copy(r->job, step->constant, shape));
    int64_t *sizes = (*shape)->data;
    for (int64_t i = 0; i < td_tensor_count(*shape); i++) {
        const int64_t rate =
            (td_tensor_int(step->second_shape, i) - sizes[i]) / (probed[1] - probed[0]);
        int64_t growth = 0;
        if (__builtin_mul_overflow(rate, length - probed[0], &growth) ||
            __builtin_add_overflow(sizes[i], growth, &sizes[i]))
            return TD_FAIL(&r->job->error, TD_INVALID_ARGUMENT, "a size overflows");
    }
    return TD_OK;
}

static td_status run_step(const running *r, const td_side_step *step) {
    td_tensor **output = &r->values->slots[step->outputs[0]];
    if (step->node)
        return run_node(r, step);
    if (step->second_shape)
        return extend_shape(r, step, output);
    if (step->input && step->is_positional)
        return td_make_decoder_input(r->job, step->input, (td_token_span){NULL, r->position, 1},
                                     output);
    *output = td_tensor_retain(
        step->input ? r->values->feeds[step->input - r->graph->signature->inputs] : step->constant);
    return TD_OK;
}

static td_status run_steps(running r, bool positional) {
    r.operands =
        td_alloc_zeroed(r.job->account, r.graph->most_operands, sizeof(td_tensor *), &r.job->error);
    td_status status = r.operands ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < r.graph->step_count && status == TD_OK; i++)
        if (r.graph->steps[i].is_positional == positional)
            status = run_step(&r, &r.graph->steps[i]);
    td_free((void *)r.operands);
    return status == TD_OK ? td_job_poll(r.job) : status;
}

td_status td_side_graph_run_once(td_job *job, const td_side_graph *graph,
                                 const td_side_values *values) {
    return run_steps((running){job, graph, values}, false);
}

td_status td_side_graph_run_position(td_job *job, const td_side_graph *graph,
                                     const td_side_values *values, int64_t position) {
    return run_steps((running){job, graph, values, position}, true);
}

void td_side_graph_release_position(const td_side_graph *graph, const td_side_values *values) {
    for (const td_side_step *step = graph->steps; step < graph->steps + graph->step_count; step++)
        for (size_t i = 0; step->is_positional && i < step->output_count; i++)
            td_tensors_release(&values->slots[step->outputs[i]], 1);
}
