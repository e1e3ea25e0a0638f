/* td_graph_tidy and td_graph_sort. Tidying has five parts, each linear in the graph's size:
 *
 * 1. Nodes that an earlier tidy dropped are listed again if something has come to read them.
 * 2. A walk back from the outputs, updates and effects marks the live nodes. It also points each
 *    operand that it passes at the operand's replacement.
 * 3. The nodes are queued by `sort_key`.
 * 4. Each live node of the queue is placed, after any of its producers that are not placed yet.
 * 5. Each value's uses are listed, in the new order.
 *
 * Sorting is the last three, with every node live. Graphs can be very deep, so nothing recurses. */
#include "compute/graph/graph.h"

#include <string.h>

/* A node is OPEN while its producers are being placed. */
enum { DEAD, LIVE, OPEN, PLACED };

typedef struct {
    td_node **queue, **stack;
    size_t *cursor; /* by node id: the next operand to visit; also the counts of queue_by_key */
    uint8_t *state; /* by node id */
    size_t height;  /* of the stack */
} workspace;

static td_node *producer_of(const td_value *value) {
    return value ? value->producer : NULL;
}

static void mark(workspace *work, td_node *node) {
    if (node && work->state[node->id] == DEAD) {
        work->state[node->id] = LIVE;
        work->stack[work->height++] = node;
    }
}

/* Brings the operand up to date, and marks its producer. */
static void mark_operand(workspace *work, td_value **operand) {
    *operand = td_value_current(*operand);
    mark(work, producer_of(*operand));
}

static void mark_live(td_graph *graph, workspace *work) {
    for (size_t i = 0; i < graph->output_count; i++)
        mark_operand(work, &graph->outputs[i]);
    for (size_t i = 0; i < graph->update_count; i++)
        mark_operand(work, &graph->updates[i].value);
    for (size_t i = 0; i < graph->node_count; i++)
        if (td_node_has_effects(graph->nodes[i]))
            mark(work, graph->nodes[i]);
    while (work->height > 0) {
        td_node *node = work->stack[--work->height];
        for (size_t i = 0; i < td_node_operand_count(node); i++)
            mark_operand(work, &node->inputs[i]);
    }
}

/* A stable counting sort of all nodes into the queue. Keys past the last place count as that. */
static void queue_by_key(const td_graph *graph, workspace *work) {
    size_t count = graph->node_count, *starts = work->cursor;
    for (size_t i = 0; i < count; i++)
        starts[TD_MIN(graph->nodes[i]->sort_key, count - 1) + 1]++;
    for (size_t i = 0; i < count; i++)
        starts[i + 1] += starts[i];
    for (size_t i = 0; i < count; i++) {
        size_t key = TD_MIN(graph->nodes[i]->sort_key, count - 1);
        work->queue[starts[key]++] = graph->nodes[i];
    }
    memset(work->cursor, 0, count * sizeof *work->cursor);
}

/* Appends `last` to the graph, after whatever it needs that is not there yet. */
static td_status place(td_graph *graph, workspace *work, td_node *last, td_error *error) {
    work->stack[work->height++] = last;
    work->state[last->id] = OPEN;
    while (work->height > 0) {
        td_node *node = work->stack[work->height - 1];
        if (work->cursor[node->id] == td_node_operand_count(node)) {
            work->state[node->id] = PLACED;
            graph->nodes[graph->node_count++] = node;
            work->height--;
            continue;
        }
        const td_value *operand = node->inputs[work->cursor[node->id]++];
        td_node *needed = producer_of(operand);
        if (needed && work->state[needed->id] == OPEN)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "the graph has a cycle through '%s'",
                           operand->name ? operand->name : needed->op->name);
        if (needed && work->state[needed->id] == LIVE) {
            work->state[needed->id] = OPEN;
            work->stack[work->height++] = needed;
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

/* Also renumbers the nodes. Uses are counted first, so that each value can take a stretch of the
 * pool when its first use is met. */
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
        size_t capacity = total + (total / 4);
        graph->use_pool = td_arena_alloc(arena, capacity, sizeof(td_use), error);
        if (!graph->use_pool)
            return TD_RESOURCE_EXHAUSTED;
        graph->use_capacity = capacity;
    }
    for (size_t i = 0; i < graph->node_count; i++)
        for (size_t k = 0; k < td_node_operand_count(graph->nodes[i]); k++)
            if (graph->nodes[i]->inputs[k])
                graph->nodes[i]->inputs[k]->use_count++;
    td_use *unused = graph->use_pool;
    for (size_t i = 0; i < graph->node_count; i++)
        for (size_t k = 0; k < td_node_operand_count(graph->nodes[i]); k++) {
            td_value *value = graph->nodes[i]->inputs[k];
            if (!value)
                continue;
            if (!value->uses) {
                value->uses = unused;
                unused += value->use_count;
                value->use_count = 0;
            }
            value->uses[value->use_count++] = (td_use){graph->nodes[i], k};
        }
    for (size_t i = 0; i < graph->output_count; i++)
        if (graph->outputs[i])
            graph->outputs[i]->is_output = true;
    for (size_t i = 0; i < graph->update_count; i++)
        graph->updates[i].value->is_output = true;
    return TD_OK;
}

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
    workspace work = {
        .queue = memory, .stack = memory + count, .cursor = (size_t *)(memory + (2 * count))};
    work.state = (uint8_t *)(work.cursor + count + 1);
    if (keep_all)
        memset(work.state, LIVE, count);
    else
        mark_live(graph, &work);
    queue_by_key(graph, &work);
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
