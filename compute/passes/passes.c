/* Runs the patterns of one stage (see passes.h). On first use, the patterns of all files are sorted
 * by stage, rank and name. A stage is then this loop:
 *
 *     repeat until no pattern changes the graph:
 *         merge common subexpressions
 *         for each rank, from the lowest:
 *             sweep each of its patterns in turn, until none changes the graph
 *
 * A sweep finds all the matches of one pattern, calls its handler on each, and tidies the graph. */
#include "compute/passes/passes.h"

#include "compute/graph/builder/driver.h"
#include "compute/graph/detector/search.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PATTERNS 256

/* Each sweep that changes the graph costs a walk over it. A stage may walk this many nodes in all,
 * and then leaves the graph as it is, which is correct but may be slower. */
#define WALKED_PER_NODE 200
#define WALKED_AT_LEAST 4000000

TD_DECLARE_TABLE(td_pattern_tables);

static td_prepared_pattern patterns[MAX_PATTERNS];
static size_t pattern_count;

static int compare_patterns(const void *a, const void *b) {
    const td_pattern *left = ((const td_prepared_pattern *)a)->pattern;
    const td_pattern *right = ((const td_prepared_pattern *)b)->pattern;
    if (left->stage != right->stage)
        return (int)left->stage - (int)right->stage;
    if (left->rank != right->rank)
        return left->rank - right->rank;
    int by_name = strcmp(left->name, right->name);
    if (by_name != 0)
        return by_name;
    return (left > right) - (left < right); /* as they stand in their file's table */
}

static void prepare_patterns(void) {
    td_error error;
    for (const td_table *table = td_pattern_tables_begin; table < td_pattern_tables_end; table++)
        for (size_t i = 0; i < table->count; i++) {
            assert(pattern_count < MAX_PATTERNS);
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
    size_t version;                  /* of the graph: it counts the changes */
    size_t last_swept[MAX_PATTERNS]; /* the version that each pattern last saw */
} stage_run;

static const td_node *last_op(const td_prepared_pattern *prepared, const td_bound *match) {
    const td_node *last = NULL;
    for (int id = 0; id < prepared->node_count; id++)
        if (prepared->pattern->nodes[id].kind == TD_OP_NODE &&
            (!last || match[id].node->id > last->id))
            last = match[id].node;
    return last;
}

static void note_change(stage_run *run) {
    td_arena_clear(&run->scratch);
    run->index.graph = NULL;
    run->version++;
}

static bool sweep(td_builder *builder, stage_run *run, size_t which) {
    const td_prepared_pattern *prepared = &patterns[which];
    if (run->last_swept[which] == run->version || run->budget < builder->graph.node_count)
        return false;
    if (!run->index.graph)
        td_build_check(builder, td_index_nodes(&builder->graph, true, &run->scratch, &run->index,
                                               builder->error));
    td_matches matches;
    bool exhausted = false, changed = false;
    td_build_check(builder, td_search(builder->job, prepared, &run->index, &run->scratch, &matches,
                                      &exhausted));
    for (size_t i = 0; i < matches.count; i++) {
        const td_bound *match = matches.bound + (i * (size_t)prepared->node_count);
        td_builder_emit_for(builder, last_op(prepared, match), prepared->pattern->name);
        changed |= prepared->pattern->handle(builder, match);
    }
    run->last_swept[which] = run->version;
    if (!changed)
        return false;
    run->budget -= TD_MIN(run->budget, builder->graph.node_count + 1);
    td_builder_tidy(builder);
    td_build_check(builder, td_job_poll(builder->job));
    note_change(run);
    return true;
}

static bool have_same_rank(const td_pattern *a, const td_pattern *b) {
    return a->stage == b->stage && a->rank == b->rank;
}

static void sweep_until_stable(td_builder *builder, stage_run *run, size_t first, size_t end) {
    bool changed;
    do {
        changed = false;
        for (size_t i = first; i < end; i++)
            changed |= sweep(builder, run, i);
    } while (changed);
}

static void apply_all_ranks(td_builder *builder, stage_run *run) {
    for (size_t first = 0, end = 0; first < pattern_count; first = end) {
        const td_pattern *leading = patterns[first].pattern;
        while (end < pattern_count && have_same_rank(leading, patterns[end].pattern))
            end++;
        if (leading->stage == run->stage)
            sweep_until_stable(builder, run, first, end);
    }
}

static void run_stage(td_builder *builder, void *context) {
    stage_run *run = context;
    for (size_t before = 0; before != run->version;) {
        if (td_merge_duplicates(builder))
            note_change(run);
        before = run->version;
        apply_all_ranks(builder, run);
    }
}

void td_run_passes(td_builder *builder, td_stage stage) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_patterns);
    stage_run run = {.stage = stage,
                     .scratch = {.account = builder->job->account},
                     .budget = WALKED_AT_LEAST + (WALKED_PER_NODE * builder->graph.node_count),
                     .version = 1};
    td_status status = td_build(builder, run_stage, &run);
    td_arena_clear(&run.scratch);
    td_builder_emit_for(builder, NULL, NULL);
    td_build_check(builder, status);
}
