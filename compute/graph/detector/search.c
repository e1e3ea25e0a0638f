/* Finds a pattern's matches by backtracking outward from its rarest node. */
#include "compute/graph/detector/search.h"

#include <stdlib.h>
#include <string.h>

#define STEPS_PER_NODE 400
#define STEPS_AT_LEAST 200000
#define STEPS_PER_POLL 16384

typedef struct {
    size_t first_node, sequence;
    td_bound *bound;
} found_match;

typedef struct {
    td_job *job;
    const td_prepared_pattern *prepared;
    const td_pattern *pattern;
    const td_node_index *index;
    td_arena *arena;
    td_status status;
    size_t steps_left;

    /* The order in which nodes are bound, and the edge that leads to each from an earlier one. */
    int order[TD_PATTERN_NODES], via[TD_PATTERN_NODES];
    td_bound bound[TD_PATTERN_NODES];

    found_match *found;
    size_t found_count;
    size_t *visited, walks; /* by node id: the last walk that reached it */
    const td_node **stack;
} search;

static bool is_op(const search *s, int id) {
    return s->pattern->nodes[id].kind == TD_OP_NODE;
}

static bool is_intermediate(const search *s, int id) {
    return s->pattern->nodes[id].role == TD_ROLE_INTERMEDIATE;
}

static bool spend(search *s) {
    if (s->status != TD_OK || s->steps_left == 0)
        return false;
    if (--s->steps_left % STEPS_PER_POLL == 0)
        s->status = td_job_poll(s->job);
    return true;
}

static void *allocate(search *s, size_t count, size_t size) {
    void *memory = td_arena_alloc(s->arena, count, size, &s->job->error);
    if (!memory)
        s->status = TD_RESOURCE_EXHAUSTED;
    return memory;
}

static size_t candidate_count(const search *s, int id) {
    size_t count = 0;
    for (size_t word = 0; word < TD_OP_SET_WORDS; word++)
        for (uint64_t ops = s->prepared->ops[id][word] & s->index->present[word]; ops;
             ops &= ops - 1) {
            size_t op = (word * 64) + (size_t)__builtin_ctzll(ops);
            count += s->index->first[op + 1] - s->index->first[op];
        }
    return count;
}

/* False if some op node has no candidate. Edges that lead to few nodes are followed before those
 * from a value to its readers, which may be many. */
static bool choose_order(search *s) {
    size_t fewest = SIZE_MAX;
    s->order[0] = 0;
    for (int id = 0; id < s->prepared->node_count && fewest > 0; id++) {
        size_t count = is_op(s, id) ? candidate_count(s, id) : SIZE_MAX;
        if (count < fewest) {
            fewest = count;
            s->order[0] = id;
        }
    }
    uint64_t placed = (uint64_t)1 << s->order[0];
    for (int depth = 1; depth < s->prepared->node_count && fewest > 0; depth++) {
        bool fans_out = true;
        for (int i = 0; i < s->prepared->edge_count && fans_out; i++) {
            td_pattern_edge edge = s->pattern->edges[i];
            bool forward = (placed >> edge.from) & 1;
            if (forward == ((placed >> edge.to) & 1))
                continue;
            s->order[depth] = forward ? edge.to : edge.from;
            s->via[depth] = i;
            fans_out = forward && !is_op(s, edge.from);
        }
        placed |= (uint64_t)1 << s->order[depth];
    }
    return fewest > 0;
}

static bool commutes(const td_node *node) {
    return (node->op->flags & TD_OP_COMMUTATIVE) && node->input_count == 2;
}

/* The first position from `start` on that an edge into `node` may take, or SIZE_MAX. */
static size_t next_position(const td_node *node, int port, size_t start) {
    size_t first = port == TD_ANY_PORT || (commutes(node) && port < 2) ? 0 : (size_t)port;
    size_t end = port == TD_ANY_PORT ? node->input_count : (size_t)TD_MAX(port, commutes(node)) + 1;
    start = TD_MAX(start, first);
    return start < TD_MIN(end, node->input_count) ? start : SIZE_MAX;
}

static size_t position_of(search *s, const td_node *node, int port, const td_value *value) {
    size_t at = next_position(node, port, 0);
    while (at != SIZE_MAX && node->inputs[at] != value)
        at = spend(s) ? next_position(node, port, at + 1) : SIZE_MAX;
    return at;
}

static bool edge_holds(search *s, td_pattern_edge edge) {
    td_bound from = s->bound[edge.from], to = s->bound[edge.to];
    if (!from.node || !to.node)
        return true;
    if (is_op(s, edge.from))
        return to.value->producer == from.node &&
               (edge.port == TD_ANY_PORT || to.value->position == (size_t)edge.port);
    return position_of(s, to.node, edge.port, from.value) != SIZE_MAX;
}

/* Edges into one op need an input each, so `x` can stand for two of them only in Add(x, x). */
static bool has_enough_inputs(search *s, td_pattern_edge edge) {
    const td_node *node = s->bound[edge.to].node;
    const td_value *value = s->bound[edge.from].value;
    size_t wanted = 0;
    for (int i = 0; i < s->prepared->edge_count; i++)
        wanted += s->pattern->edges[i].to == edge.to &&
                  s->bound[s->pattern->edges[i].from].value == value;
    if (wanted == 1)
        return true;
    for (size_t i = 0; i < node->input_count && wanted > 0 && spend(s); i++)
        wanted -= node->inputs[i] == value;
    return wanted == 0;
}

static int binding_of(const search *s, const void *element) {
    for (int id = 0; id < s->prepared->node_count; id++)
        if (s->bound[id].node == element)
            return id;
    return -1;
}

static bool is_used_outside(const search *s, int id) {
    if (is_op(s, id)) {
        const td_node *node = s->bound[id].node;
        for (size_t i = 0; i < node->output_count; i++) {
            const td_value *output = node->outputs[i];
            if (output && (output->use_count || output->is_output) && binding_of(s, output) < 0)
                return true;
        }
        return false;
    }
    const td_value *value = s->bound[id].value;
    for (size_t i = 0; i < value->use_count; i++)
        if (binding_of(s, value->uses[i].node) < 0 ||
            value->uses[i].position >= value->uses[i].node->input_count)
            return true;
    return value->is_output;
}

static bool will_be_deleted(const search *s, const void *element) {
    int id = binding_of(s, element);
    return id >= 0 && is_intermediate(s, id);
}

/* Stacks the readers of a value that stay and come before `limit`. True if the path has been
 * outside the intermediates and now meets one. */
static bool follow(search *s, const td_value *value, bool outside, size_t limit, size_t *height) {
    bool deleted = will_be_deleted(s, value);
    if (deleted && outside)
        return true;
    for (size_t i = 0; i < value->use_count && value->uses[i].node->id <= limit && spend(s); i++) {
        const td_node *reader = value->uses[i].node;
        if (will_be_deleted(s, reader)) {
            if (!deleted)
                return true;
        } else if (s->visited[reader->id] != s->walks) {
            s->visited[reader->id] = s->walks;
            s->stack[(*height)++] = reader;
        }
    }
    return false;
}

static bool follow_outputs(search *s, const td_node *node, bool outside, size_t limit,
                           size_t *height) {
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i] && follow(s, node->outputs[i], outside, limit, height))
            return true;
    return false;
}

/* Whether a path leaves the intermediates and comes back, so that contracting them makes a cycle.
 */
static bool makes_cycle(search *s) {
    size_t limit = 0, height = 0, count = 0;
    for (int id = 0; id < s->prepared->node_count; id++) {
        const td_node *node = is_op(s, id) ? s->bound[id].node : s->bound[id].value->producer;
        count += is_intermediate(s, id);
        if (node && is_intermediate(s, id))
            limit = TD_MAX(limit, node->id);
    }
    size_t node_count = s->index->graph->node_count;
    if (count < 2 || (!s->stack && (!(s->visited = allocate(s, node_count, sizeof(size_t))) ||
                                    !(s->stack = allocate(s, node_count, sizeof(td_node *))))))
        return false;
    s->walks++;
    for (int id = 0; id < s->prepared->node_count; id++)
        if (is_intermediate(s, id) &&
            (is_op(s, id) ? follow_outputs(s, s->bound[id].node, false, limit, &height)
                          : follow(s, s->bound[id].value, false, limit, &height)))
            return true;
    while (height > 0) {
        const td_node *node = s->stack[--height];
        if (follow_outputs(s, node, true, limit, &height))
            return true;
    }
    return false;
}

static bool is_valid(search *s) {
    for (int i = 0; i < s->prepared->edge_count; i++)
        if (is_op(s, s->pattern->edges[i].to) && !has_enough_inputs(s, s->pattern->edges[i]))
            return false;
    for (int id = 0; id < s->prepared->node_count; id++)
        if (is_intermediate(s, id) && is_used_outside(s, id))
            return false;
    return (!s->pattern->accept || s->pattern->accept(s->bound)) && !makes_cycle(s) && spend(s);
}

static void record(search *s) {
    if ((s->found_count & (s->found_count - 1)) == 0) { /* It doubles at powers of 2. */
        found_match *grown = allocate(s, TD_MAX(1, 2 * s->found_count), sizeof *grown);
        if (!grown)
            return;
        for (size_t i = 0; i < s->found_count; i++)
            grown[i] = s->found[i];
        s->found = grown;
    }
    found_match match = {SIZE_MAX, s->found_count,
                         allocate(s, (size_t)s->prepared->node_count, sizeof(td_bound))};
    for (int id = 0; match.bound && id < s->prepared->node_count; id++) {
        match.bound[id] = s->bound[id];
        if (is_op(s, id))
            match.first_node = TD_MIN(match.first_node, s->bound[id].node->id);
    }
    s->found[s->found_count++] = match;
}

/* The answer is kept, since a node with many operands is reached from each of them. */
static bool is_eligible(const td_node_index *index, const td_node *node) {
    if (!index->eligibility)
        return true;
    if (index->eligibility[node->id] == TD_UNASKED)
        index->eligibility[node->id] = td_node_is_static(node) ? TD_ELIGIBLE : TD_INELIGIBLE;
    return index->eligibility[node->id] == TD_ELIGIBLE;
}

static bool may_bind(const search *s, int id, td_bound candidate) {
    const td_pattern_node *wanted = &s->pattern->nodes[id];
    if (is_op(s, id)) {
        size_t op = candidate.node->op_index;
        if (!((s->prepared->ops[id][op / 64] >> (op % 64)) & 1) ||
            !is_eligible(s->index, candidate.node))
            return false;
    }
    int other = binding_of(s, candidate.node);
    if (other >= 0 && (is_op(s, id) || wanted->role != TD_ROLE_INPUT ||
                       s->pattern->nodes[other].role != TD_ROLE_INPUT))
        return false;
    return is_op(s, id) ? !wanted->op_is || wanted->op_is(candidate.node, wanted)
                        : td_pattern_accepts_value(wanted, candidate.value);
}

static void extend(search *s, int depth);

static void try_binding(search *s, int depth, td_bound candidate) {
    int id = s->order[depth];
    if (!candidate.node || !spend(s) || !may_bind(s, id, candidate))
        return;
    s->bound[id] = candidate;
    bool holds = true;
    for (int i = 0; i < s->prepared->edge_count && holds; i++) {
        td_pattern_edge edge = s->pattern->edges[i];
        holds = (edge.from != id && edge.to != id) || edge_holds(s, edge);
    }
    if (holds && depth + 1 < s->prepared->node_count)
        extend(s, depth + 1);
    else if (holds && is_valid(s))
        record(s);
    s->bound[id].node = NULL;
}

static void try_inputs(search *s, int depth, const td_node *node, int port) {
    /* The way that the pattern is written comes first, so that it wins over its mirror image. */
    size_t written = port >= 0 && (size_t)port < node->input_count ? (size_t)port : SIZE_MAX;
    if (written != SIZE_MAX)
        try_binding(s, depth, (td_bound){.value = node->inputs[written]});
    for (size_t at = next_position(node, port, 0); at != SIZE_MAX && spend(s);
         at = next_position(node, port, at + 1)) {
        td_value *input = node->inputs[at];
        if (input && (written == SIZE_MAX || input != node->inputs[written]) &&
            position_of(s, node, port, input) == at)
            try_binding(s, depth, (td_bound){.value = input});
    }
}

static void extend(search *s, int depth) {
    td_pattern_edge edge = s->pattern->edges[s->via[depth]];
    bool forward = edge.to == s->order[depth];
    td_bound known = s->bound[forward ? edge.from : edge.to];
    if (forward && is_op(s, edge.from)) {
        for (size_t i = 0; i < known.node->output_count; i++)
            try_binding(s, depth, (td_bound){.value = known.node->outputs[i]});
    } else if (forward) {
        const td_use *uses = known.value->uses;
        for (size_t i = 0; i < known.value->use_count && spend(s); i++)
            if (i == 0 || uses[i].node != uses[i - 1].node)
                try_binding(s, depth, (td_bound){.node = uses[i].node});
    } else if (is_op(s, edge.from)) {
        try_binding(s, depth, (td_bound){.node = known.value->producer});
    } else {
        try_inputs(s, depth, known.node, edge.port);
    }
}

/* Only a pattern of one node starts from a value. */
static void start_from_values(search *s) {
    const td_graph *graph = s->index->graph;
    for (size_t i = 0; i < graph->input_count; i++)
        try_binding(s, 0, (td_bound){.value = graph->inputs[i]});
    for (size_t i = 0; i < s->index->variable_count; i++)
        try_binding(s, 0, (td_bound){.value = s->index->variables[i]});
    for (size_t i = 0; i < graph->node_count; i++)
        for (size_t k = 0; k < graph->nodes[i]->output_count; k++)
            try_binding(s, 0, (td_bound){.value = graph->nodes[i]->outputs[k]});
}

static void start_from_ops(search *s) {
    const td_node_index *index = s->index;
    for (size_t word = 0; word < TD_OP_SET_WORDS; word++)
        for (uint64_t ops = s->prepared->ops[s->order[0]][word] & index->present[word]; ops;
             ops &= ops - 1) {
            size_t op = (word * 64) + (size_t)__builtin_ctzll(ops);
            for (size_t i = index->first[op]; i < index->first[op + 1]; i++)
                try_binding(s, 0, (td_bound){.node = index->nodes[i]});
        }
}

static int compare_sizes(size_t a, size_t b) {
    return (a > b) - (a < b);
}

static int compare_matches(const void *a, const void *b, void *context) {
    const found_match *left = a, *right = b;
    const search *s = context;
    int order = compare_sizes(left->first_node, right->first_node);
    for (int id = 0; id < s->prepared->node_count && order == 0; id++)
        if (is_op(s, id))
            order = compare_sizes(left->bound[id].node->id, right->bound[id].node->id);
    return order ? order : compare_sizes(left->sequence, right->sequence);
}

static void drop_overlaps(search *s, td_matches *matches) {
    enum { FREE, SHARED, TAKEN };
    const td_graph *graph = s->index->graph;
    size_t width = (size_t)s->prepared->node_count;
    uint8_t *claims = allocate(s, graph->node_count + graph->value_count, 1);
    if (!claims || !(matches->bound = allocate(s, s->found_count * width, sizeof(td_bound))))
        return;
    qsort_r(s->found, s->found_count, sizeof *s->found, compare_matches, s);
    for (size_t i = 0; i < s->found_count; i++) {
        const td_bound *bound = s->found[i].bound;
        uint8_t *claim[TD_PATTERN_NODES], wanted[TD_PATTERN_NODES];
        bool is_free = true;
        for (size_t id = 0; id < width; id++) {
            td_role role = s->pattern->nodes[id].role;
            wanted[id] = role == TD_ROLE_INPUT || role == TD_ROLE_OUTPUT ? SHARED : TAKEN;
            claim[id] = &claims[is_op(s, (int)id) ? bound[id].node->id
                                                  : graph->node_count + bound[id].value->id];
            is_free &= *claim[id] == FREE || (*claim[id] == SHARED && wanted[id] == SHARED);
        }
        for (size_t id = 0; id < width && is_free; id++) {
            *claim[id] = wanted[id];
            matches->bound[(matches->count * width) + id] = bound[id];
        }
        matches->count += is_free;
    }
}

td_status td_search(td_job *job, const td_prepared_pattern *prepared, const td_node_index *index,
                    td_arena *arena, td_matches *matches, bool *exhausted) {
    const td_graph *graph = index->graph;
    search s = {job,
                prepared,
                prepared->pattern,
                index,
                arena,
                .steps_left =
                    STEPS_AT_LEAST + (STEPS_PER_NODE * (graph->node_count + graph->value_count))};
    if (choose_order(&s))
        (is_op(&s, s.order[0]) ? start_from_ops : start_from_values)(&s);
    *matches = (td_matches){.before_overlaps = s.found_count};
    if (s.status == TD_OK && s.found_count > 0)
        drop_overlaps(&s, matches);
    *exhausted = s.steps_left == 0;
    return s.status;
}

td_status td_pattern_match(td_job *job, const td_pattern *pattern, const td_loaded_graph *graph,
                           td_arena *arena, td_matches *matches) {
    td_prepared_pattern prepared;
    td_node_index index;
    bool exhausted = false;
    TD_TRY(td_pattern_prepare(pattern, &prepared, &job->error));
    TD_TRY(td_index_nodes(&graph->ir, false, arena, &index, &job->error));
    index.variables = graph->variables;
    index.variable_count = graph->variable_count;
    TD_TRY(td_search(job, &prepared, &index, arena, matches, &exhausted));
    if (exhausted)
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED,
                       "the search passed its budget of steps; make the pattern more specific");
    return TD_OK;
}
