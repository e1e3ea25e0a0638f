/* Labels only ever go from equal to differing, so each fixed point is reached by repeating a walk
 * until nothing changes. */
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
    bool *differs;
    const td_value **causes;   /* only for the outermost */
    const td_node *uncertain;  /* an enclosing node that not all replicas may take alike */
    const struct frame *outer; /* or NULL */
    const td_node *holder;     /* of this graph, in the outer one */
} frame;

static td_status walk(analysis *a, const frame *f);

static bool differs(const frame *f, const td_value *value) {
    return value && f->differs[value->id];
}

static bool is_input(const td_loaded_graph *graph, const td_value *value) {
    return value->id < graph->ir.input_count && graph->ir.inputs[value->id] == value;
}

/* Whether that is news. */
static bool mark(const frame *f, const td_value *value, const td_value *cause) {
    if (!value || f->differs[value->id])
        return false;
    if (f->causes)
        f->causes[value->id] = cause;
    return f->differs[value->id] = true;
}

static const td_value *differing_operand(const frame *f, const td_node *node) {
    for (size_t i = 0; i < node->input_count + node->capture_count; i++)
        if (differs(f, node->inputs[i]))
            return node->inputs[i];
    return NULL;
}

/* The caller frees `inner->differs`. */
static td_status enter(analysis *a, const frame *outer, const td_node *node,
                       const td_loaded_graph *graph, frame *inner) {
    *inner = (frame){graph, .uncertain = outer->uncertain, .outer = outer, .holder = node};
    inner->differs = td_alloc_zeroed(a->job->account, graph->ir.value_count, 1, &a->job->error);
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
static td_status walk_once(analysis *a, const frame *f, const td_node *node, frame *inner) {
    bool forks = td_node_is(node, "If") && differs(f, node->inputs[0]);
    if (forks)
        inner->uncertain = node;
    pass_inputs(f, node, inner);
    TD_TRY(walk(a, inner));
    pass_outputs(f, node, inner, 0, forks);
    return TD_OK;
}

/* The body takes (iteration, condition, carried...) and gives (condition, carried..., scanned...).
 */
static td_status walk_loop(analysis *a, const frame *f, const td_node *node, frame *inner) {
    const td_loaded_graph *body = inner->graph;
    bool forks = differs(f, node->inputs[0]);
    pass_inputs(f, node, inner);
    for (bool changed = true; changed;) {
        forks |= differs(inner, body->ir.inputs[1]);
        inner->uncertain = forks ? node : f->uncertain;
        TD_TRY(walk(a, inner));
        changed = false;
        for (size_t i = 1; i < body->ir.input_count; i++)
            if (differs(inner, body->ir.outputs[i - 1]))
                changed |= mark(inner, body->ir.inputs[i], NULL);
    }
    pass_outputs(f, node, inner, 1, forks);
    for (size_t i = 2; i < TD_MIN(node->input_count, node->output_count + 2); i++)
        if (differs(f, node->inputs[i]))
            mark(f, node->outputs[i - 2], node->inputs[i]);
    return TD_OK;
}

/* Any other op that holds a graph may run it as often as its operands' sizes say. */
static td_status walk_opaque(analysis *a, const frame *f, const td_node *node, frame *inner) {
    bool spreads = differing_operand(f, node) || td_node_draws_random(node);
    for (size_t i = 0; i < node->input_count; i++)
        if (differs(f, node->inputs[i]))
            inner->uncertain = node;
    for (size_t i = 0; i < inner->graph->ir.input_count && (spreads || inner->graph->has_effects);
         i++)
        mark(inner, inner->graph->ir.inputs[i], NULL);
    TD_TRY(walk(a, inner));
    pass_outputs(f, node, inner, 0, spreads);
    return TD_OK;
}

static td_status walk_subgraph(analysis *a, const frame *f, const td_node *node,
                               const td_loaded_graph *graph) {
    frame inner;
    TD_TRY(enter(a, f, node, graph, &inner));
    td_status status = td_node_is(node, "Loop") ? walk_loop(a, f, node, &inner)
                       : td_node_is(node, "If") || td_node_is(node, "Call")
                           ? walk_once(a, f, node, &inner)
                           : walk_opaque(a, f, node, &inner);
    td_free(inner.differs);
    return status;
}

/* What an input or a capture stands for in the outer graph, if it is always one value there. */
static const td_value *outer_value(const frame *f, const td_value *value) {
    const td_loaded_graph *graph = f->graph;
    for (size_t i = 0; i < graph->capture_count; i++)
        if (graph->captures[i] == value)
            return f->holder->inputs[f->holder->input_count + graph->first_capture + i];
    bool is_argument = td_node_is(f->holder, "Call") && is_input(graph, value) &&
                       value->id < f->holder->input_count;
    return is_argument ? f->holder->inputs[value->id] : NULL;
}

static const td_tensor *unchanging_variable(const analysis *a, const frame *f,
                                            const td_value *value) {
    const td_variable *variable = td_scope_find_local(a->variables, value->name);
    for (size_t i = 0; i < f->graph->ir.update_count; i++)
        if (f->graph->ir.updates[i].target == value)
            return NULL;
    return variable && !is_input(f->graph, value) ? variable->value : NULL;
}

/* The elements that a value has in every run, or NULL. */
static const td_tensor *fixed_value(const analysis *a, const frame *f, const td_value *value) {
    for (int steps = 0; value && steps < MOST_TRACED; steps++) {
        if (value->constant)
            return value->constant;
        if (td_produced_by(value, "Constant"))
            return td_attr_tensor(value->producer->attrs, "value");
        if (value->producer) {
            value = td_produced_by(value, "Identity") ? value->producer->inputs[0] : NULL;
        } else if (f->outer) {
            value = outer_value(f, value);
            f = f->outer;
        } else {
            return unchanging_variable(a, f, value);
        }
    }
    return NULL;
}

static bool is_false(const td_tensor *flag) {
    return flag && flag->kind == TD_DENSE && td_host_can_read(flag) && flag->dtype == TD_BOOL &&
           td_tensor_count(flag) == 1 && td_tensor_int(flag, 0) == 0;
}

static td_replica_rule rule_of(const analysis *a, const frame *f, const td_node *node) {
    enum { TRAINING_MODE = 2 };
    if (!td_node_is(node, "Dropout"))
        return node->op->replicas;
    const td_value *trains = node->inputs[TRAINING_MODE];
    bool is_off =
        trains ? is_false(fixed_value(a, f, trains)) : !td_attr_int(node->attrs, "training_mode");
    return is_off ? TD_EQUAL_IF_INPUTS_ARE : node->op->replicas;
}

static td_status label(analysis *a, const frame *f, const td_node *node) {
    if (f->uncertain && (node->op->flags & TD_OP_EFFECT)) {
        td_error_set(&a->job->error,
                     "its condition or trip count may differ between replicas, so the %s within "
                     "it would deadlock",
                     node->op->name);
        td_node_blame(f->uncertain, &a->job->error);
        return TD_INVALID_ARGUMENT;
    }
    bool nests = false;
    for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
        if (td_graph_of(attr)) {
            TD_TRY(walk_subgraph(a, f, node, td_graph_of(attr)));
            nests = true;
        }
    td_replica_rule rule = rule_of(a, f, node);
    const td_value *cause = differing_operand(f, node);
    if (!nests && (rule == TD_DIFFERS_BY_REPLICA || (rule == TD_EQUAL_IF_INPUTS_ARE && cause)))
        for (size_t i = 0; i < node->output_count; i++)
            mark(f, node->outputs[i], cause);
    return TD_OK;
}

static td_status walk(analysis *a, const frame *f) {
    for (size_t i = 0; i < f->graph->ir.node_count; i++) {
        if (++a->visited % NODES_BETWEEN_POLLS == 0)
            TD_TRY(td_job_poll(a->job));
        TD_TRY(label(a, f, f->graph->ir.nodes[i]));
    }
    return TD_OK;
}

static td_status mark_sources(const frame *f, td_strings own, td_error *error) {
    const td_loaded_graph *graph = f->graph;
    for (size_t i = 0; i < graph->ir.input_count; i++)
        if (!graph->desc->inputs[i].broadcast)
            mark(f, graph->ir.inputs[i], NULL);
    for (size_t i = 0; i < own.count; i++) {
        const td_value *variable = td_map_get(&graph->names, own.items[i]);
        if (!variable || variable->producer)
            return TD_FAIL(error, TD_NOT_FOUND, "per_replica: the graph has no variable '%s'",
                           own.items[i]);
        mark(f, variable, NULL);
    }
    return TD_OK;
}

td_status td_analyze_replicas(td_job *job, const td_loaded_graph *graph, const td_scope *variables,
                              td_strings own, td_arena *arena, td_replica_labels *labels) {
    labels->differs = td_arena_alloc(arena, graph->ir.value_count, sizeof(bool), &job->error);
    labels->causes = td_arena_alloc(arena, graph->ir.value_count, sizeof(td_value *), &job->error);
    if (!labels->differs || !labels->causes)
        return TD_RESOURCE_EXHAUSTED;
    analysis a = {job, variables};
    frame f = {graph, labels->differs, labels->causes};
    TD_TRY(mark_sources(&f, own, &job->error));
    for (bool changed = true; changed;) {
        TD_TRY(walk(&a, &f));
        changed = false;
        for (size_t i = 0; i < graph->ir.update_count; i++) {
            const td_update *update = &graph->ir.updates[i];
            if (differs(&f, update->value) && !is_input(graph, update->target))
                changed |= mark(&f, update->target, update->value);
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
    *path = (td_strings){names, count};
    for (const td_value *link = value; link && names; link = labels->causes[link->id])
        names[--count] = link->name ? link->name : "";
    return names ? TD_OK : TD_RESOURCE_EXHAUSTED;
}
