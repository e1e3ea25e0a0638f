#include "server/models/generators.h"

static td_status take_snapshot(td_job *job, const td_named_model *named, td_model **model) {
    td_arena arena = {.account = job->account};
    td_graph_desc desc;
    td_model_options options;
    td_status status = td_named_model_describe(named, &arena, &desc, &options, &job->error);
    options.trusted = options.is_probed = true;
    if (status == TD_OK)
        status = td_model_create(job, &desc, &options, model);
    td_arena_clear(&arena);
    return status;
}

static td_status add_generator(td_job *job, td_named_model *named, td_tenant_generation *tenant,
                               const td_feed *feeds, size_t feed_count,
                               td_generator_entry **added) {
    td_generator_entry *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    td_model *model = td_named_model_is_shared(named) ? td_model_retain(named->model) : NULL;
    td_status status = model ? TD_OK : take_snapshot(job, named, &model);
    if (status == TD_OK)
        status = td_generator_create(job, model, tenant, feeds, feed_count, &made->generator);
    td_model_release(model);
    if (status != TD_OK) {
        td_free(made);
        return status;
    }
    SLIST_INSERT_HEAD(&named->generators, made, link);
    *added = made;
    return TD_OK;
}

td_status td_named_model_generator(td_job *job, td_named_model *named, td_tenant_generation *tenant,
                                   const td_feed *feeds, size_t feed_count,
                                   td_generator **generator) {
    td_lock_ticket ticket;
    TD_TRY(td_job_lock_acquire(job, &named->generators_lock, &ticket));
    td_generator_entry *found = NULL;
    SLIST_FOREACH (found, &named->generators, link)
        if (td_generator_serves(found->generator, job, tenant))
            break;
    /* What all of a tenant's sessions use is the tenant's to pay for. */
    td_account *own = job->account;
    if (td_named_model_is_shared(named))
        job->account = tenant->prefixes.account;
    td_status status = found ? TD_OK : add_generator(job, named, tenant, feeds, feed_count, &found);
    job->account = own;
    if (status == TD_OK)
        *generator = td_generator_retain(found->generator);
    td_job_lock_release(&named->generators_lock, &ticket);
    return status;
}
