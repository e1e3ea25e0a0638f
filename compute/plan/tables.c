/* Three sweeps over the nodes: one finds those that follow from small constants and what each
 * costs, one goes backwards to choose the tables and mark what they need, and one computes that.
 * The values in between are freed at the end. */
#include "compute/plan/tables.h"

#include "compute/dispatch/dispatch.h"
#include "compute/graph/builder/driver.h"

#define MOST_SOURCE_BYTES ((size_t)32 << 10) /* anything larger is a weight */
#define MOST_KEPT_BYTES ((size_t)1 << 20)    /* by one plan */
#define MOST_COST ((size_t)32 << 20)         /* of all its tables */
#define LEAST_COST_PER_BYTE 3

/* Of one node, which has one output. */
typedef struct {
    size_t cost; /* the bytes written to compute it from constants; 0 if it cannot be */
    bool is_needed, is_kept;
    td_tensor *result;
} table;

static size_t bytes_of(const td_value *value) {
    return td_shape_bytes(&value->shape, value->dtype);
}

static bool is_small_constant(const td_value *value) {
    return td_is_readable_constant(value) && bytes_of(value) <= MOST_SOURCE_BYTES;
}

static size_t cost_of(const table *tables, const td_node *node) {
    if (node->output_count != 1 || !node->outputs[0])
        return 0;
    size_t cost = node->op->flags & TD_OP_VIEW ? 1 : 1 + bytes_of(node->outputs[0]);
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *input = node->inputs[i];
        if (!input || is_small_constant(input))
            continue;
        if (!input->producer || tables[input->producer->id].cost == 0)
            return 0;
        cost += tables[input->producer->id].cost;
    }
    return cost <= MOST_COST && td_node_is_static(node) && !td_node_has_effects(node) ? cost : 0;
}

/* Whether a step that each run computes anyway reads the value. */
static bool is_read_by_runs(const table *tables, const td_value *value) {
    for (size_t i = 0; i < value->use_count; i++)
        if (tables[value->uses[i].node->id].cost == 0)
            return true;
    return value->is_output;
}

/* False if no table is worth keeping. */
static bool choose(const td_graph *graph, table *tables) {
    size_t kept_bytes = 0, spent = 0;
    for (size_t id = graph->node_count; id-- > 0;) {
        const td_node *node = graph->nodes[id];
        table *own = &tables[id];
        if (own->cost == 0)
            continue;
        size_t bytes = bytes_of(node->outputs[0]);
        own->is_kept = own->cost > LEAST_COST_PER_BYTE * bytes && spent + own->cost <= MOST_COST &&
                       kept_bytes + bytes <= MOST_KEPT_BYTES &&
                       is_read_by_runs(tables, node->outputs[0]);
        kept_bytes += own->is_kept ? bytes : 0;
        spent += own->is_kept ? own->cost : 0;
        own->is_needed |= own->is_kept;
        for (size_t i = 0; own->is_needed && i < node->input_count; i++)
            if (node->inputs[i] && node->inputs[i]->producer)
                tables[node->inputs[i]->producer->id].is_needed = true;
    }
    return spent > 0;
}

void td_make_constant(td_builder *builder, td_value *output, td_tensor *result) {
    td_builder_hold(builder, result);
    output->constant = result;
    output->format = result->format;
    output->placement = result->placement;
    output->producer = NULL;
}

static void compute(td_builder *builder, void *context) {
    table *tables = context;
    for (size_t id = 0; id < builder->graph.node_count; id++) {
        const td_node *node = builder->graph.nodes[id];
        if (!tables[id].is_needed)
            continue;
        td_tensor **inputs = td_build_alloc(builder, node->input_count, sizeof(td_tensor *));
        for (size_t i = 0; i < node->input_count; i++) {
            const td_value *input = node->inputs[i];
            if (input)
                inputs[i] = input->producer ? tables[input->producer->id].result : input->constant;
        }
        td_build_check(builder, td_job_poll(builder->job));
        td_build_check(builder, td_dispatch(builder->job, &builder->target, node, inputs, NULL,
                                            &tables[id].result));
        if (tables[id].is_kept) {
            builder->held_bytes += td_tensor_bytes(tables[id].result);
            td_make_constant(builder, node->outputs[0], td_tensor_retain(tables[id].result));
        }
    }
}

bool td_fold_tables(td_builder *builder) {
    const td_graph *graph = &builder->graph;
    table *tables =
        td_alloc_zeroed(builder->job->account, graph->node_count, sizeof *tables, builder->error);
    if (!tables)
        td_build_abort(builder, TD_RESOURCE_EXHAUSTED);
    for (size_t id = 0; id < graph->node_count; id++)
        tables[id].cost = cost_of(tables, graph->nodes[id]);
    bool found = choose(graph, tables);
    td_status status = found ? td_build(builder, compute, tables) : TD_OK;
    for (size_t id = 0; id < graph->node_count; id++)
        td_tensor_release(tables[id].result);
    td_free(tables);
    td_build_check(builder, status);
    return found;
}
