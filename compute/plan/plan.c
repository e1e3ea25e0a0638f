#include "compute/plan/plan.h"

#include "compute/graph/builder/driver.h"

td_status td_plan_create(td_job *job, td_plan **plan) {
    td_plan *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_plan){.references = 1};
    td_builder_init(&made->built, job);
    *plan = made;
    return TD_OK;
}

td_plan *td_plan_retain(td_plan *plan) {
    atomic_fetch_add_explicit(&plan->references, 1, memory_order_relaxed);
    return plan;
}

void td_plan_release(td_plan *plan) {
    if (!plan || atomic_fetch_sub(&plan->references, 1) != 1)
        return;
    const td_stream_slots *streams = plan->schedule.stream_slots;
    for (size_t i = 0; streams && i < TD_STREAMS_PER_PLAN; i++)
        if (streams->slots[i].state)
            streams->slots[i].state->destroy(streams->slots[i].state);
    td_derived_release(&plan->derived);
    td_builder_clear(&plan->built);
    td_free(plan);
}
