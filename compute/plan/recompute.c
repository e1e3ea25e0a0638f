/* The forward pass is cut into segments, as by Chen et al., "Training Deep Nets with Sublinear
 * Memory Cost". A value that a later segment reads is a *checkpoint*, and is kept. The backward
 * pass reads a segment's other values from a copy of the segment, which starts from checkpoints:
 *
 *     forward    [ segment 0 ] * [ segment 1 ] * [ segment 2 ]
 *                              |               |              \       * a checkpoint
 *     backward   <- copy of 0 <- <- copy of 1 <- <-------------'
 *
 * So only the checkpoints and one segment are held at a time. Cuts lie where few bytes cross, which
 * in a transformer is between layers, and there are as many as make that sum least. The first
 * segments are the ones to drop, since their copies run when the later activations are gone. */
#include "compute/plan/recompute.h"

#include "compute/graph/builder/driver.h"

enum { MOST_SEGMENTS = 1024 };

/* Of a value that owns its memory. Its views count as the value itself. */
typedef struct {
    size_t last_forward_use; /* a node's id */
    bool is_saved;           /* the backward pass reads it */
    bool must_stay;          /* it is an output, or its node cannot be run twice */
} value_facts;

typedef struct {
    td_builder *builder;
    td_node **nodes; /* as they were before any was copied */
    size_t count;
    const td_value **owners; /* by value id; NULL unless the forward pass computes it */
    value_facts *facts;      /* by value id */

    /* By node id. Sums of bytes are doubles, which cannot overflow. */
    double *saved;    /* the bytes of its outputs that could be dropped */
    double *crossing; /* the bytes that pass from it, or an earlier node, to a later one */
    size_t *segments;
    double total_saved;
} forward_pass;

static double bytes_of(const td_value *value) {
    return value->sized ? (double)td_shape_bytes(&value->shape, value->dtype) : 0;
}

static bool is_view(const td_node *node) {
    return (node->op->flags & TD_OP_VIEW) && td_node_is_static(node);
}

static bool can_repeat(const td_node *node) {
    return node->phase == TD_FORWARD && td_node_is_static(node) && !td_node_has_effects(node);
}

static value_facts *facts_of(const forward_pass *pass, const td_value *value) {
    const td_value *owner = value ? pass->owners[value->id] : NULL;
    return owner ? &pass->facts[owner->id] : NULL;
}

/* ---- Measuring ---- */

static void note_node(const forward_pass *pass, const td_node *node) {
    for (size_t i = 0; i < td_node_operand_count(node) && !is_view(node); i++) {
        value_facts *facts = facts_of(pass, node->inputs[i]);
        if (facts && node->phase == TD_FORWARD)
            facts->last_forward_use = node->id;
        else if (facts)
            facts->is_saved = true;
    }
    for (size_t i = 0; i < node->output_count; i++) {
        const td_value *value = node->outputs[i];
        if (value && is_view(node)) {
            pass->owners[value->id] = pass->owners[node->inputs[0]->id];
        } else if (value && node->phase == TD_FORWARD) {
            pass->owners[value->id] = value;
            pass->facts[value->id] = (value_facts){node->id, .must_stay = !can_repeat(node)};
        }
        if (facts_of(pass, value))
            facts_of(pass, value)->must_stay |= value->is_output;
    }
}

static bool owns_memory(const forward_pass *pass, const td_value *value) {
    return value && pass->owners[value->id] == value;
}

static void measure(forward_pass *pass) {
    for (size_t id = 0; id < pass->count; id++)
        note_node(pass, pass->nodes[id]);
    for (size_t id = 0; id < pass->count; id++) {
        const td_node *node = pass->nodes[id];
        pass->crossing[id] += id > 0 ? pass->crossing[id - 1] : 0;
        for (size_t i = 0; i < node->output_count; i++) {
            if (!owns_memory(pass, node->outputs[i]))
                continue;
            const value_facts *facts = facts_of(pass, node->outputs[i]);
            const double bytes = bytes_of(node->outputs[i]);
            pass->crossing[id] += bytes;
            pass->crossing[facts->last_forward_use] -= bytes;
            pass->saved[id] += facts->is_saved && !facts->must_stay ? bytes : 0;
        }
        pass->total_saved += pass->saved[id];
    }
}

/* ---- Cutting ---- */

/* The last node of a segment that starts at `first`, and saves from half of `most` to all of it. */
static size_t find_cut(const forward_pass *pass, size_t first, double most) {
    size_t best = SIZE_MAX;
    double saved = 0;
    for (size_t id = first; id < pass->count; id++) {
        saved += pass->saved[id];
        if (saved > most && best != SIZE_MAX)
            return best;
        if (saved >= most / 2 && (best == SIZE_MAX || pass->crossing[id] <= pass->crossing[best]))
            best = id;
    }
    return pass->count - 1;
}

static void cut(const forward_pass *pass, double most) {
    for (size_t id = 0, segment = 0; id < pass->count; segment++)
        for (size_t last = find_cut(pass, id, most); id <= last; id++)
            pass->segments[id] = segment;
}

static bool is_checkpoint(const forward_pass *pass, const td_value *owner) {
    const value_facts *facts = facts_of(pass, owner);
    return facts->must_stay ||
           pass->segments[facts->last_forward_use] != pass->segments[owner->producer->id];
}

/* The bytes of the checkpoints, and of the largest segment. */
static double bytes_held(const forward_pass *pass) {
    double checkpoints = 0, largest = 0, segment = 0;
    for (size_t id = 0; id < pass->count; id++) {
        const td_node *node = pass->nodes[id];
        const bool goes_on = id > 0 && pass->segments[id] == pass->segments[id - 1];
        segment = (goes_on ? segment : 0) + pass->saved[id];
        largest = TD_MAX(largest, segment);
        for (size_t i = 0; i < node->output_count; i++)
            if (owns_memory(pass, node->outputs[i]) && is_checkpoint(pass, node->outputs[i]))
                checkpoints += bytes_of(node->outputs[i]);
    }
    return checkpoints + largest;
}

static void cut_for_least_memory(const forward_pass *pass) {
    size_t best = 0;
    double least = 0;
    for (size_t parts = 2; parts <= MOST_SEGMENTS; parts += (parts + 3) / 4) {
        cut(pass, pass->total_saved / (double)parts);
        const double held = bytes_held(pass);
        if (best == 0 || held < least) {
            best = parts;
            least = held;
        }
        td_build_check(pass->builder, td_job_poll(pass->builder->job));
    }
    cut(pass, pass->total_saved / (double)best);
}

/* How many segments to drop. Dropping the last would gain nothing. */
static size_t segments_to_drop(const forward_pass *pass, int level) {
    const double wanted = pass->total_saved * level / TD_RECOMPUTE_LEVELS;
    size_t id = 0;
    for (double dropped = 0; id + 1 < pass->count && dropped < wanted; id++)
        dropped += pass->saved[id];
    return TD_MIN(pass->segments[id] + 1, pass->segments[pass->count - 1]);
}

/* ---- Copying ---- */

static bool is_dropped(const forward_pass *pass, const td_value *value, size_t segment_count) {
    const td_value *owner = value ? pass->owners[value->id] : NULL;
    return owner && pass->segments[owner->producer->id] < segment_count &&
           !is_checkpoint(pass, owner);
}

static void read_copies(td_node *node, td_value *const *copies) {
    for (size_t i = 0; i < td_node_operand_count(node); i++)
        if (node->inputs[i] && copies[node->inputs[i]->id])
            node->inputs[i] = copies[node->inputs[i]->id];
}

/* A copy has the last sort key, so tidying places it just before its first reader, or drops it if
 * there is none. A view of a dropped value is copied too, wherever it is. */
static void drop_segments(const forward_pass *pass, size_t segment_count) {
    td_builder *builder = pass->builder;
    td_value **copies = td_build_alloc(builder, builder->graph.value_count, sizeof(td_value *));
    for (size_t id = 0; id < pass->count; id++) {
        td_node *node = pass->nodes[id], *copy = NULL;
        for (size_t i = 0; i < node->output_count; i++) {
            if (!is_dropped(pass, node->outputs[i], segment_count))
                continue;
            if (!copy) {
                copy = td_copy_node(builder, node);
                copy->fusion = "recomputed";
                copy->sort_key = SIZE_MAX;
                read_copies(copy, copies);
            }
            copies[node->outputs[i]->id] = copy->outputs[i];
        }
        if (node->phase != TD_FORWARD && !is_view(node))
            read_copies(node, copies);
    }
    td_builder_tidy(builder);
}

static bool has_backward_pass(const td_graph *graph) {
    for (size_t i = graph->node_count; i-- > 0;)
        if (graph->nodes[i]->phase == TD_BACKWARD)
            return true;
    return false;
}

static void recompute(forward_pass *pass, int level) {
    measure(pass);
    if (level == 0 || pass->total_saved == 0)
        return;
    cut_for_least_memory(pass);
    drop_segments(pass, segments_to_drop(pass, level));
}

typedef struct {
    int level;
    double saved;
    td_arena scratch;
} recomputation;

static void recompute_in_scratch(td_builder *builder, void *context) {
    recomputation *work = context;
    const td_graph *graph = &builder->graph;
    td_arena *arena = &work->scratch;
    forward_pass pass = {
        .builder = builder,
        .nodes = graph->nodes, /* Appending leaves these as they are, even if the list moves. */
        .count = graph->node_count,
        .owners = td_build_alloc_in(builder, arena, graph->value_count, sizeof(td_value *)),
        .facts = td_build_alloc_in(builder, arena, graph->value_count, sizeof(value_facts)),
        .saved = td_build_alloc_in(builder, arena, graph->node_count, sizeof(double)),
        .crossing = td_build_alloc_in(builder, arena, graph->node_count, sizeof(double)),
        .segments = td_build_alloc_in(builder, arena, graph->node_count, sizeof(size_t)),
    };
    recompute(&pass, work->level);
    work->saved = pass.total_saved;
}

size_t td_recompute_activations(td_builder *builder, int level) {
    if (!has_backward_pass(&builder->graph))
        return 0;
    recomputation work = {level, .scratch = {.account = builder->job->account}};
    td_status status = td_build(builder, recompute_in_scratch, &work);
    td_arena_clear(&work.scratch);
    td_build_check(builder, status);
    return (size_t)TD_MIN(work.saved, (double)TD_MAX_WORKSPACE);
}
