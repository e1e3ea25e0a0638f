/* Every value starts as equal on all replicas, and differences spread forward from their sources:
 * inputs that are not broadcast, per-replica variables, and ops whose td_replica_rule says so, such
 * as random ones. Most ops pass a difference on from any operand. A collective such as AllReduce
 * ends it.
 *
 * Differences also flow backward in time: through an update into the next run, and through a Loop's
 * carried values into its next iteration. A label never goes back to equal, so the graph, or the
 * Loop's body, is walked again until no label changes.
 *
 * A nested graph is walked in a frame of its own each time that a node uses it. Control flow
 * "forks" where a condition or a trip count differs. Then all the node's outputs differ, and a
 * collective within it is refused, since some replicas would wait there for others that never come.
 */
#include "compute/graph/replicas.h"

#include <string.h>

#define NODES_BETWEEN_POLLS 4096
#define MOST_TRACED 64 /* steps from a flag back to its constant */

typedef struct {
    td_job *job;
    const td_scope *variables;
    size_t visited;
} analysis;

/* One use of a graph. */
typedef struct frame {
    const td_loaded_graph *graph;
    bool *differs;             /* by value id */
    const td_value **causes;   /* see td_replica_labels; NULL in a nested graph */
    const td_node *forked_at;  /* an enclosing node at which control flow forks, or NULL */
    const struct frame *outer; /* or NULL */
    const td_node *holder;     /* the node of the outer graph that holds this one */
} frame;

static td_status walk(analysis *state, const frame *here);

static bool differs(const frame *here, const td_value *value) {
    return value && here->differs[value->id];
}

static bool is_input(const td_loaded_graph *graph, const td_value *value) {
    return value->id < graph->ir.input_count && graph->ir.inputs[value->id] == value;
}

/* Labels the value as differing. False if it already was. */
static bool mark(const frame *here, const td_value *value, const td_value *cause) {
    if (!value || here->differs[value->id])
        return false;
    if (here->causes)
        here->causes[value->id] = cause;
    here->differs[value->id] = true;
    return true;
}

static const td_value *differing_operand(const frame *here, const td_node *node) {
    for (size_t i = 0; i < node->input_count + node->capture_count; i++)
        if (differs(here, node->inputs[i]))
            return node->inputs[i];
    return NULL;
}

/* The caller frees `inner->differs`. */
static td_status enter(analysis *state, const frame *outer, const td_node *node,
                       const td_loaded_graph *graph, frame *inner) {
    *inner = (frame){.graph = graph, .forked_at = outer->forked_at, .outer = outer, .holder = node};
    inner->differs =
        td_alloc_zeroed(state->job->account, graph->ir.value_count, 1, &state->job->error);
    if (!inner->differs)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < graph->capture_count; i++)
        if (differs(outer, node->inputs[node->input_count + graph->first_capture + i]))
            mark(inner, graph->captures[i], NULL);
    return TD_OK;
}

static void pass_inputs(const frame *outer, const td_node *node, const frame *inner) {
    for (size_t i = 0; i < TD_MIN(node->input_count, inner->graph->ir.input_count); i++)
        if (differs(outer, node->inputs[i]))
            mark(inner, inner->graph->ir.inputs[i], NULL);
}

/* The node's outputs are the graph's, from `first` on. */
static void pass_outputs(const frame *outer, const td_node *node, const frame *inner, size_t first,
                         bool all_differ) {
    const td_value *cause = differing_operand(outer, node);
    for (size_t i = 0; i < node->output_count; i++)
        if (all_differ || first + i >= inner->graph->ir.output_count ||
            differs(inner, inner->graph->ir.outputs[first + i]))
            mark(outer, node->outputs[i], cause);
}

/* A function, or one branch of an If. */
static td_status walk_once(analysis *state, const frame *here, const td_node *node, frame *inner) {
    bool forks = td_node_is(node, "If") && differs(here, node->inputs[0]);
    if (forks)
        inner->forked_at = node;
    pass_inputs(here, node, inner);
    TD_TRY(walk(state, inner));
    pass_outputs(here, node, inner, 0, forks);
    return TD_OK;
}

/* The body takes (iteration, condition, carried...) and gives (condition, carried..., scanned...).
 */
static td_status walk_loop(analysis *state, const frame *here, const td_node *node, frame *inner) {
    const td_loaded_graph *body = inner->graph;
    bool forks = differs(here, node->inputs[0]);
    pass_inputs(here, node, inner);
    for (bool changed = true; changed;) {
        forks |= differs(inner, body->ir.inputs[1]);
        inner->forked_at = forks ? node : here->forked_at;
        TD_TRY(walk(state, inner));
        changed = false;
        for (size_t i = 1; i < body->ir.input_count; i++)
            if (differs(inner, body->ir.outputs[i - 1]))
                changed |= mark(inner, body->ir.inputs[i], NULL);
    }
    pass_outputs(here, node, inner, 1, forks);
    /* With no iterations, the carried outputs are the carried inputs. */
    for (size_t i = 2; i < TD_MIN(node->input_count, node->output_count + 2); i++)
        if (differs(here, node->inputs[i]))
            mark(here, node->outputs[i - 2], node->inputs[i]);
    return TD_OK;
}

/* Any other op that holds a graph may run it as often as its operands' sizes say. */
static td_status walk_opaque(analysis *state, const frame *here, const td_node *node,
                             frame *inner) {
    bool spreads = differing_operand(here, node) || td_node_draws_random(node);
    for (size_t i = 0; i < node->input_count; i++)
        if (differs(here, node->inputs[i]))
            inner->forked_at = node;
    for (size_t i = 0; i < inner->graph->ir.input_count && (spreads || inner->graph->has_effects);
         i++)
        mark(inner, inner->graph->ir.inputs[i], NULL);
    TD_TRY(walk(state, inner));
    pass_outputs(here, node, inner, 0, spreads);
    return TD_OK;
}

static td_status walk_subgraph(analysis *state, const frame *here, const td_node *node,
                               const td_loaded_graph *graph) {
    frame inner;
    TD_TRY(enter(state, here, node, graph, &inner));
    td_status status = TD_OK;
    if (td_node_is(node, "Loop"))
        status = walk_loop(state, here, node, &inner);
    else if (td_node_is(node, "If") || td_node_is(node, "Call"))
        status = walk_once(state, here, node, &inner);
    else
        status = walk_opaque(state, here, node, &inner);
    td_free(inner.differs);
    return status;
}

/* What an input or a capture stands for in the outer graph, if it is always one value there. */
static const td_value *outer_value(const frame *here, const td_value *value) {
    const td_loaded_graph *graph = here->graph;
    for (size_t i = 0; i < graph->capture_count; i++)
        if (graph->captures[i] == value)
            return here->holder->inputs[here->holder->input_count + graph->first_capture + i];
    bool is_argument = td_node_is(here->holder, "Call") && is_input(graph, value) &&
                       value->id < here->holder->input_count;
    return is_argument ? here->holder->inputs[value->id] : NULL;
}

static const td_tensor *unchanging_variable(const analysis *state, const frame *here,
                                            const td_value *value) {
    const td_variable *variable = td_scope_find_local(state->variables, value->name);
    for (size_t i = 0; i < here->graph->ir.update_count; i++)
        if (here->graph->ir.updates[i].target == value)
            return NULL;
    return variable && !is_input(here->graph, value) ? variable->value : NULL;
}

/* The elements that a value has in every run, or NULL. */
static const td_tensor *fixed_value(const analysis *state, const frame *here,
                                    const td_value *value) {
    for (int steps = 0; value && steps < MOST_TRACED; steps++) {
        if (value->constant)
            return value->constant;
        if (td_produced_by(value, "Constant"))
            return td_attr_tensor(value->producer->attrs, "value");
        if (value->producer) {
            value = td_produced_by(value, "Identity") ? value->producer->inputs[0] : NULL;
        } else if (here->outer) {
            value = outer_value(here, value);
            here = here->outer;
        } else {
            return unchanging_variable(state, here, value);
        }
    }
    return NULL;
}

static bool is_false(const td_tensor *flag) {
    return flag && flag->kind == TD_DENSE && td_host_can_read(flag) && flag->dtype == TD_BOOL &&
           td_tensor_count(flag) == 1 && td_tensor_int(flag, 0) == 0;
}

/* A Dropout draws no random numbers if its training mode is certainly off. */
static td_replica_rule rule_of(const analysis *state, const frame *here, const td_node *node) {
    enum { TRAINING_MODE = 2 };
    if (!td_node_is(node, "Dropout"))
        return node->op->replicas;
    const td_value *trains = node->inputs[TRAINING_MODE];
    bool is_off = trains ? is_false(fixed_value(state, here, trains))
                         : !td_attr_int(node->attrs, "training_mode");
    return is_off ? TD_EQUAL_IF_INPUTS_ARE : node->op->replicas;
}

static td_status label(analysis *state, const frame *here, const td_node *node) {
    if (here->forked_at && (node->op->flags & TD_OP_EFFECT)) {
        td_error_set(&state->job->error,
                     "its condition or trip count may differ between replicas, so the %s within "
                     "it would deadlock",
                     node->op->name);
        td_node_blame(here->forked_at, &state->job->error);
        return TD_INVALID_ARGUMENT;
    }
    bool nests = false;
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (td_graph_of(attr)) {
            TD_TRY(walk_subgraph(state, here, node, td_graph_of(attr)));
            nests = true;
        }
    td_replica_rule rule = rule_of(state, here, node);
    const td_value *cause = differing_operand(here, node);
    if (!nests && (rule == TD_DIFFERS_BY_REPLICA || (rule == TD_EQUAL_IF_INPUTS_ARE && cause)))
        for (size_t i = 0; i < node->output_count; i++)
            mark(here, node->outputs[i], cause);
    return TD_OK;
}

static td_status walk(analysis *state, const frame *here) {
    for (size_t i = 0; i < here->graph->ir.node_count; i++) {
        if (++state->visited % NODES_BETWEEN_POLLS == 0)
            TD_TRY(td_job_poll(state->job));
        TD_TRY(label(state, here, here->graph->ir.nodes[i]));
    }
    return TD_OK;
}

static td_status mark_sources(const frame *here, td_strings own, td_error *error) {
    const td_loaded_graph *graph = here->graph;
    for (size_t i = 0; i < graph->ir.input_count; i++)
        if (!graph->desc->inputs[i].broadcast)
            mark(here, graph->ir.inputs[i], NULL);
    for (size_t i = 0; i < own.count; i++) {
        const td_value *variable = td_map_get(&graph->names, own.items[i]);
        if (!variable || variable->producer)
            return TD_FAIL(error, TD_NOT_FOUND, "per_replica: the graph has no variable '%s'",
                           own.items[i]);
        mark(here, variable, NULL);
    }
    return TD_OK;
}

td_status td_analyze_replicas(td_job *job, const td_loaded_graph *graph, const td_scope *variables,
                              td_strings own, td_arena *arena, td_replica_labels *labels) {
    labels->differs = td_arena_alloc(arena, graph->ir.value_count, sizeof(bool), &job->error);
    labels->causes = td_arena_alloc(arena, graph->ir.value_count, sizeof(td_value *), &job->error);
    if (!labels->differs || !labels->causes)
        return TD_RESOURCE_EXHAUSTED;
    analysis state = {.job = job, .variables = variables};
    frame here = {.graph = graph, .differs = labels->differs, .causes = labels->causes};
    TD_TRY(mark_sources(&here, own, &job->error));
    for (bool changed = true; changed;) {
        TD_TRY(walk(&state, &here));
        changed = false;
        for (size_t i = 0; i < graph->ir.update_count; i++) {
            const td_update *update = &graph->ir.updates[i];
            if (differs(&here, update->value) && !is_input(graph, update->target))
                changed |= mark(&here, update->target, update->value);
        }
    }
    return TD_OK;
}

/* A cause was marked before its effect, so the chain has no cycle. */
td_status td_divergence_path(const td_replica_labels *labels, const td_value *value,
                             td_arena *arena, td_strings *path, td_error *error) {
    size_t count = 0;
    for (const td_value *link = value; link; link = labels->causes[link->id])
        count++;
    const char **names = td_arena_alloc(arena, count, sizeof *names, error);
    if (!names)
        return TD_RESOURCE_EXHAUSTED;
    *path = (td_strings){names, count};
    for (const td_value *link = value; link; link = labels->causes[link->id])
        names[--count] = link->name ? link->name : "";
    return TD_OK;
}
