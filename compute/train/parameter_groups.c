#include "compute/train/parameter_groups.h"

#include "protocol/base/glob.h"

typedef struct {
    td_job *job;
    td_strings parameters;
    td_map places; /* from a parameter's name to its item of `parameters` */
    size_t glob_count;
    const td_parameter_options *options;
} group_matcher;

static void assign(const group_matcher *matcher, const td_parameter_group *group,
                   size_t parameter) {
    if (group->rate_scale)
        matcher->options->rate_scales[parameter] = *group->rate_scale;
    if (group->weight_decay)
        matcher->options->weight_decays[parameter] = *group->weight_decay;
}

/* A parameter's own name stands for it alone, as in `params`. */
static td_status assign_matches(group_matcher *matcher, const td_parameter_group *group,
                                const char *glob) {
    td_error *error = &matcher->job->error;
    const char *const *named = td_map_get(&matcher->places, glob);
    if (named) {
        assign(matcher, group, (size_t)(named - matcher->parameters.items));
        return TD_OK;
    }
    if (++matcher->glob_count > TD_MOST_GLOBS)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "groups: there are more than %d globs",
                       TD_MOST_GLOBS);
    bool found = false;
    for (size_t i = 0; i < matcher->parameters.count; i++) {
        if (td_glob_matches(glob, matcher->parameters.items[i])) {
            assign(matcher, group, i);
            found = true;
        }
        TD_TRY(td_job_poll(matcher->job));
    }
    if (!found)
        return TD_FAIL(error, TD_NOT_FOUND, "groups: '%.200s' matches no trained parameter", glob);
    return TD_OK;
}

/* The last group goes first, so that the earlier ones overwrite it. */
static td_status assign_groups(group_matcher *matcher, const td_optimizer *optimizer) {
    const char *const *names = matcher->parameters.items;
    for (size_t i = 0; i < matcher->parameters.count; i++)
        TD_TRY(td_map_put(&matcher->places, names[i], (void *)&names[i], &matcher->job->error));
    for (size_t i = optimizer->group_count; i-- > 0;) {
        const td_parameter_group *group = &optimizer->groups[i];
        for (size_t k = 0; k < group->globs.count; k++)
            TD_TRY(assign_matches(matcher, group, group->globs.items[k]));
    }
    return TD_OK;
}

td_status td_apply_parameter_groups(td_job *job, const td_optimizer *optimizer,
                                    td_strings parameters, td_arena *arena,
                                    td_parameter_options *options) {
    options->rate_scales = td_arena_alloc(arena, parameters.count, sizeof(double), &job->error);
    options->weight_decays = td_arena_alloc(arena, parameters.count, sizeof(double), &job->error);
    if (!options->rate_scales || !options->weight_decays)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < parameters.count; i++) {
        options->rate_scales[i] = 1;
        options->weight_decays[i] = optimizer->weight_decay;
    }
    group_matcher state = {.job = job,
                           .parameters = parameters,
                           .places = {.account = job->account},
                           .options = options};
    td_status status = assign_groups(&state, optimizer);
    td_map_clear(&state.places);
    return status;
}
