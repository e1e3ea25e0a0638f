/* Applies the table of patterns. */
#include "compute/passes/passes.h"

#include "compute/graph/builder/driver.h"
#include "compute/graph/detector/search.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define MOST_PATTERNS 256

/* Each rewrite costs a walk over the graph. Past this many nodes walked, the graph runs as it is.
 */
#define WALKED_PER_NODE 200
#define WALKED_AT_LEAST 4000000

TD_DECLARE_TABLE(td_pattern_tables);

static td_prepared_pattern patterns[MOST_PATTERNS];
static size_t pattern_count;

static int compare_patterns(const void *a, const void *b) {
    const td_pattern *left = ((const td_prepared_pattern *)a)->pattern;
    const td_pattern *right = ((const td_prepared_pattern *)b)->pattern;
    if (left->stage != right->stage)
        return (int)left->stage - (int)right->stage;
    if (left->rank != right->rank)
        return left->rank - right->rank;
    int order = strcmp(left->name, right->name);
    return order ? order : (left > right) - (left < right);
}

static void prepare_patterns(void) {
    td_error error;
    for (const td_table *table = td_pattern_tables_begin; table < td_pattern_tables_end; table++)
        for (size_t i = 0; i < table->count; i++) {
            assert(pattern_count < MOST_PATTERNS);
            td_status status = td_pattern_prepare((const td_pattern *)table->rows + i,
                                                  &patterns[pattern_count++], &error);
            assert(status == TD_OK && "a registered pattern is malformed");
        }
    qsort(patterns, pattern_count, sizeof *patterns, compare_patterns);
}

typedef struct {
    td_stage stage;
    td_arena scratch; /* holds the index and the matches, until the graph changes */
    td_node_index index;
    size_t budget;
    size_t version;                 /* of the graph: it counts the changes */
    size_t tried_on[MOST_PATTERNS]; /* the version on which each pattern last changed nothing */
} pass;

static const td_node *last_op(const td_prepared_pattern *prepared, const td_bound *match) {
    const td_node *last = NULL;
    for (int id = 0; id < prepared->node_count; id++)
        if (prepared->pattern->nodes[id].kind == TD_OP_NODE &&
            (!last || match[id].node->id > last->id))
            last = match[id].node;
    return last;
}

static void note_change(pass *p) {
    td_arena_clear(&p->scratch);
    p->index.graph = NULL;
    p->version++;
}

static bool apply(td_builder *builder, pass *p, size_t which) {
    const td_prepared_pattern *prepared = &patterns[which];
    if (p->tried_on[which] == p->version || p->budget < builder->graph.node_count)
        return false;
    if (!p->index.graph)
        td_build_check(
            builder, td_index_nodes(&builder->graph, true, &p->scratch, &p->index, builder->error));
    td_matches matches;
    bool exhausted = false, changed = false;
    td_build_check(builder,
                   td_search(builder->job, prepared, &p->index, &p->scratch, &matches, &exhausted));
    for (size_t i = 0; i < matches.count; i++) {
        const td_bound *match = matches.bound + (i * (size_t)prepared->node_count);
        td_builder_emit_for(builder, last_op(prepared, match), prepared->pattern->name);
        changed |= prepared->pattern->handle(builder, match);
    }
    p->tried_on[which] = p->version;
    if (!changed)
        return false;
    p->budget -= TD_MIN(p->budget, builder->graph.node_count + 1);
    td_builder_tidy(builder);
    td_build_check(builder, td_job_poll(builder->job));
    note_change(p);
    return true;
}

static void apply_all_ranks(td_builder *builder, pass *p) {
    for (size_t first = 0, end = 0; first < pattern_count; first = end) {
        const td_pattern *lead = patterns[first].pattern;
        while (end < pattern_count && patterns[end].pattern->stage == lead->stage &&
               patterns[end].pattern->rank == lead->rank)
            end++;
        for (bool changed = lead->stage == p->stage; changed;) {
            changed = false;
            for (size_t i = first; i < end; i++)
                changed |= apply(builder, p, i);
        }
    }
}

static void run_stage(td_builder *builder, void *context) {
    pass *p = context;
    for (size_t before = 0; before != p->version;) {
        if (td_merge_duplicates(builder))
            note_change(p);
        before = p->version;
        apply_all_ranks(builder, p);
    }
}

void td_run_passes(td_builder *builder, td_stage stage) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_patterns);
    pass p = {.stage = stage,
              .scratch = {.account = builder->job->account},
              .budget = WALKED_AT_LEAST + (WALKED_PER_NODE * builder->graph.node_count),
              .version = 1};
    td_status status = td_build(builder, run_stage, &p);
    td_arena_clear(&p.scratch);
    td_builder_emit_for(builder, NULL, NULL);
    td_build_check(builder, status);
}
