#include "server/methods/support/profile.h"

static void write_event(td_writer *reply, const td_step_time *step, uint64_t origin) {
    td_nest event = td_write_map(reply);
    td_write_string(td_key(reply, "name"), step->op);
    td_write_string(td_key(reply, "ph"), "X");
    td_write_integer(td_key(reply, "pid"), 1);
    td_write_integer(td_key(reply, "tid"), 1);
    td_write_real(td_key(reply, "ts"), (double)(step->start - origin) / 1e3);
    td_write_real(td_key(reply, "dur"), (double)(step->end - step->start) / 1e3);
    td_nest arguments = td_write_map(td_key(reply, "args"));
    td_write_string(td_key(reply, "node"), step->node);
    td_write_string(td_key(reply, "fusion"), step->fusion);
    td_write_end(reply, arguments);
    td_write_end(reply, event);
}

void td_reply_profile(td_writer *reply, const td_profile *profile) {
    td_writer before = *reply;
    td_nest trace = td_write_map(td_key(reply, "profile"));
    td_nest events = td_write_list(td_key(reply, "traceEvents"));
    for (size_t i = 0; i < profile->count; i++)
        write_event(reply, &profile->steps[i], profile->steps[0].start);
    td_write_end(reply, events);
    td_write_end(reply, trace);
    /* The earlier writer is still valid, because the arena keeps the buffers that it outgrew. */
    if (reply->status != TD_OK)
        *reply = before;
}
