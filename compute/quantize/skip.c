#include "compute/quantize/skip.h"

#include "protocol/base/glob.h"

bool td_skips_name(td_job *job, td_strings globs, const char *name) {
    for (size_t i = 0; name && i < globs.count && td_job_poll(job) == TD_OK; i++)
        if (td_glob_matches(globs.items[i], name))
            return true;
    return false;
}

static bool skips_node(td_job *job, td_strings globs, const td_node *node) {
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i] && td_skips_name(job, globs, node->outputs[i]->name))
            return true;
    return td_skips_name(job, globs, node->name);
}

bool td_skips_weight(td_job *job, td_strings globs, const td_weight_uses *uses) {
    for (size_t i = 0; i < uses->alias_count; i++)
        if (td_skips_name(job, globs, uses->aliases[i].value->name))
            return true;
    for (size_t i = 0; i < uses->reader_count; i++)
        if (skips_node(job, globs, uses->readers[i].node))
            return true;
    return false;
}

static bool matches_in_graph(td_job *job, td_strings globs, const td_loaded_graph *graph) {
    for (size_t i = 0; i < graph->variable_count; i++)
        if (td_skips_name(job, globs, graph->variables[i]->name))
            return true;
    for (size_t i = 0; i < graph->ir.node_count; i++)
        if (skips_node(job, globs, graph->ir.nodes[i]))
            return true;
    return false;
}

td_status td_check_globs(const td_draft *draft, td_strings globs) {
    for (size_t i = 0; i < globs.count; i++) {
        const td_draft_graph *graph = STAILQ_FIRST(&draft->graphs);
        while (graph &&
               !matches_in_graph(draft->job, (td_strings){&globs.items[i], 1}, graph->loaded))
            graph = STAILQ_NEXT(graph, link);
        TD_TRY(td_job_poll(draft->job));
        if (!graph)
            return TD_FAIL(&draft->job->error, TD_NOT_FOUND,
                           "skip: \"%.200s\" matches no weight and no node", globs.items[i]);
    }
    return TD_OK;
}
