/* Puts a graph's nodes in order, drops the dead ones, and lists each value's uses. */
#include "compute/graph/graph.h"

#include <string.h>

enum { DEAD, LIVE, OPEN, PLACED };

typedef struct {
    td_node **queue, **stack;
    size_t *cursor; /* by node id: a count while ranking, then the next operand to visit */
    uint8_t *state; /* by node id */
} workspace;

static td_node *producer_of(const td_value *value) {
    return value ? value->producer : NULL;
}

static void mark(workspace *work, size_t *height, td_node *node) {
    if (node && work->state[node->id] == DEAD) {
        work->state[node->id] = LIVE;
        work->stack[(*height)++] = node;
    }
}

static void mark_live(td_graph *graph, workspace *work) {
    size_t height = 0;
    for (size_t i = 0; i < graph->output_count; i++)
        mark(work, &height, producer_of(graph->outputs[i] = td_value_current(graph->outputs[i])));
    for (size_t i = 0; i < graph->update_count; i++) {
        td_update *update = &graph->updates[i];
        mark(work, &height, producer_of(update->value = td_value_current(update->value)));
    }
    for (size_t i = 0; i < graph->node_count; i++)
        if (td_node_has_effects(graph->nodes[i]))
            mark(work, &height, graph->nodes[i]);
    while (height > 0) {
        td_node *node = work->stack[--height];
        for (size_t i = 0; i < td_node_operand_count(node); i++)
            mark(work, &height, producer_of(node->inputs[i] = td_value_current(node->inputs[i])));
    }
}

/* A stable counting sort of all nodes, by `sort_key`, into the queue. */
static void rank(const td_graph *graph, workspace *work) {
    size_t count = graph->node_count;
    for (size_t i = 0; i < count; i++)
        work->cursor[TD_MIN(graph->nodes[i]->sort_key, count - 1) + 1]++;
    for (size_t i = 0; i < count; i++)
        work->cursor[i + 1] += work->cursor[i];
    for (size_t i = 0; i < count; i++)
        work->queue[work->cursor[TD_MIN(graph->nodes[i]->sort_key, count - 1)]++] = graph->nodes[i];
    memset(work->cursor, 0, count * sizeof *work->cursor);
}

/* Appends `last` to the graph, after whatever it needs that is not there yet. */
static td_status place(td_graph *graph, workspace *work, td_node *last, td_error *error) {
    size_t height = 0;
    work->stack[height++] = last;
    work->state[last->id] = OPEN;
    while (height > 0) {
        td_node *node = work->stack[height - 1];
        if (work->cursor[node->id] == td_node_operand_count(node)) {
            work->state[node->id] = PLACED;
            graph->nodes[graph->node_count++] = node;
            height--;
            continue;
        }
        const td_value *operand = node->inputs[work->cursor[node->id]++];
        td_node *needed = producer_of(operand);
        if (needed && work->state[needed->id] == OPEN)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "the graph has a cycle through '%s'",
                           operand->name ? operand->name : needed->op->name);
        if (needed && work->state[needed->id] == LIVE) {
            work->state[needed->id] = OPEN;
            work->stack[height++] = needed;
        }
    }
    return TD_OK;
}

static void forget_uses(td_value *const *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (values[i]) {
            values[i]->uses = NULL;
            values[i]->use_count = 0;
            values[i]->is_output = false;
        }
}

static td_status list_uses(td_graph *graph, td_arena *arena, td_error *error) {
    size_t total = 0;
    forget_uses(graph->inputs, graph->input_count);
    forget_uses(graph->outputs, graph->output_count);
    for (size_t i = 0; i < graph->node_count; i++) {
        td_node *node = graph->nodes[i];
        node->id = node->sort_key = i;
        forget_uses(node->inputs, td_node_operand_count(node));
        forget_uses(node->outputs, node->output_count);
        total += td_node_operand_count(node);
    }
    if (total > graph->use_capacity) {
        if (!(graph->use_pool = td_arena_alloc(arena, total + (total / 4), sizeof(td_use), error)))
            return TD_RESOURCE_EXHAUSTED;
        graph->use_capacity = total + (total / 4);
    }
    for (size_t i = 0; i < graph->node_count; i++)
        for (size_t k = 0; k < td_node_operand_count(graph->nodes[i]); k++)
            if (graph->nodes[i]->inputs[k])
                graph->nodes[i]->inputs[k]->use_count++;
    td_use *unused = graph->use_pool;
    for (size_t i = 0; i < graph->node_count; i++)
        for (size_t k = 0; k < td_node_operand_count(graph->nodes[i]); k++) {
            td_value *value = graph->nodes[i]->inputs[k];
            if (value && !value->uses) {
                value->uses = unused;
                unused += value->use_count;
                value->use_count = 0;
            }
            if (value)
                value->uses[value->use_count++] = (td_use){graph->nodes[i], k};
        }
    for (size_t i = 0; i < graph->output_count; i++)
        if (graph->outputs[i])
            graph->outputs[i]->is_output = true;
    for (size_t i = 0; i < graph->update_count; i++)
        graph->updates[i].value->is_output = true;
    return TD_OK;
}

/* A node that an earlier tidy dropped comes back if something has been made to read it. */
static bool is_listed(const td_graph *graph, const td_node *node) {
    return node->id < graph->node_count && graph->nodes[node->id] == node;
}

static td_status relist(td_graph *graph, td_value *value, td_arena *arena, td_error *error) {
    td_node *node = producer_of(td_value_current(value));
    return node && !is_listed(graph, node) ? td_graph_append(graph, node, arena, error) : TD_OK;
}

static td_status relist_all(td_graph *graph, td_arena *arena, td_error *error) {
    for (size_t i = 0; i < graph->output_count; i++)
        TD_TRY(relist(graph, graph->outputs[i], arena, error));
    for (size_t i = 0; i < graph->node_count; i++)
        for (size_t k = 0; k < td_node_operand_count(graph->nodes[i]); k++)
            TD_TRY(relist(graph, graph->nodes[i]->inputs[k], arena, error));
    return TD_OK;
}

static td_status arrange(td_graph *graph, bool keep_all, td_arena *arena, td_error *error) {
    size_t count = graph->node_count;
    td_node **memory = td_alloc_zeroed(arena->account, count + 1,
                                       (2 * sizeof(td_node *)) + sizeof(size_t) + 1, error);
    if (!memory)
        return TD_RESOURCE_EXHAUSTED;
    workspace work = {memory, memory + count, (size_t *)(memory + (2 * count))};
    work.state = (uint8_t *)(work.cursor + count + 1);
    if (keep_all)
        memset(work.state, LIVE, count);
    else
        mark_live(graph, &work);
    rank(graph, &work);
    graph->node_count = 0;
    td_status status = TD_OK;
    for (size_t i = 0; i < count && status == TD_OK; i++)
        if (work.state[work.queue[i]->id] == LIVE)
            status = place(graph, &work, work.queue[i], error);
    td_free(memory);
    return status == TD_OK ? list_uses(graph, arena, error) : status;
}

td_status td_graph_tidy(td_graph *graph, td_arena *arena, td_error *error) {
    TD_TRY(relist_all(graph, arena, error));
    return arrange(graph, false, arena, error);
}

td_status td_graph_sort(td_graph *graph, td_arena *arena, td_error *error) {
    return arrange(graph, true, arena, error);
}
