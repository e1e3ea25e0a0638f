#include "compute/generate/decoder/whole_run.h"

typedef struct {
    td_arena arena;
    td_feed *feeds; /* each holds a reference */
    const char **fetches;
    td_run run;
} run_lists;

static td_status feed_inputs(td_job *job, const td_signature *signature, const td_whole_run *whole,
                             run_lists *lists) {
    for (size_t i = 0; i < signature->input_count; i++) {
        const td_decoder_input *input = &signature->inputs[i];
        td_tensor *value =
            td_tensor_retain(input->role == TD_FED ? whole->feeds[i] : whole->pasts[i]);
        if (!value)
            TD_TRY(td_make_decoder_input(job, input, whole->tokens, &value));
        lists->feeds[lists->run.feed_count++] = (td_feed){input->port->name, value};
        if (whole->presents & TD_ONLY(input->role))
            lists->fetches[lists->run.fetch_count++] = input->present;
    }
    if (whole->logits)
        lists->fetches[lists->run.fetch_count++] = TD_LOGITS;
    return TD_OK;
}

static td_status take_last_logits(td_job *job, td_tensor *all, td_tensor **last) {
    const int64_t count = all->kind == TD_DENSE && all->shape.rank > 0 ? td_tensor_count(all) : 0;
    if (count == 0 || !td_dtype_in(all->dtype, TD_FLOATS))
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                       "the output '" TD_LOGITS
                       "' is %s%s, and must have a float for each token id",
                       td_dtype_name(all->dtype), td_shape_text(&all->shape).text);
    const int64_t width = all->shape.sizes[all->shape.rank - 1];
    td_tensor *readable = NULL;
    TD_TRY(td_tensor_to_host(job, all, &readable));
    td_status status = td_tensor_create(job, TD_FLOAT32, &TD_SHAPE(width), last);
    if (status == TD_OK)
        td_convert((*last)->data, TD_FLOAT32,
                   (char *)readable->data + td_dtype_bytes(all->dtype, (size_t)(count - width)),
                   all->dtype, (size_t)width);
    td_tensor_release(readable);
    return status;
}

static td_status run_with_lists(td_job *job, const td_signature *signature,
                                const td_whole_run *whole, run_lists *lists) {
    const size_t room = signature->input_count + 1;
    td_run *run = &lists->run;
    run->feeds = lists->feeds = td_arena_alloc(&lists->arena, room, sizeof(td_feed), &job->error);
    run->fetches = lists->fetches =
        td_arena_alloc(&lists->arena, room, sizeof(char *), &job->error);
    run->results = td_arena_alloc(&lists->arena, room, sizeof(td_tensor *), &job->error);
    if (!run->feeds || !run->fetches || !run->results)
        return TD_RESOURCE_EXHAUSTED;
    const int64_t random[] = {0, whole->tokens.first};
    TD_TRY(td_tensor_from_data(job, TD_INT64, &TD_SHAPE(2), random, &run->random));
    TD_TRY(feed_inputs(job, signature, whole, lists));
    TD_TRY(td_model_run(job, signature->model, run));
    if (whole->logits)
        TD_TRY(take_last_logits(job, run->results[run->fetch_count - 1], whole->logits));
    td_tensor *const *present = run->results;
    for (size_t i = 0; i < signature->input_count; i++)
        if (whole->presents & TD_ONLY(signature->inputs[i].role)) {
            td_tensor_release(whole->pasts[i]);
            whole->pasts[i] = td_tensor_retain(*present++);
        }
    return TD_OK;
}

td_status td_run_whole_decoder(td_job *job, const td_signature *signature,
                               const td_whole_run *run) {
    run_lists lists = {.arena = {.account = job->account}};
    td_status status = run_with_lists(job, signature, run, &lists);
    for (size_t i = 0; i < lists.run.feed_count; i++)
        td_tensor_release(lists.feeds[i].value);
    td_tensors_release(lists.run.results, lists.run.fetch_count);
    td_tensor_release(lists.run.random);
    td_arena_clear(&lists.arena);
    return status;
}

td_status td_signature_measure(td_job *job, td_signature *signature, td_tensor *const *feeds) {
    td_tensor **pasts =
        td_alloc_zeroed(job->account, signature->input_count, sizeof(td_tensor *), &job->error);
    if (!pasts)
        return TD_RESOURCE_EXHAUSTED;
    td_tensor *logits = NULL;
    const td_whole_run run = {.tokens = {(const int64_t[]){0}, 0, 1},
                              .feeds = feeds,
                              .pasts = pasts,
                              .presents = TD_ONLY(TD_PAST) | TD_ONLY(TD_ENCODER_PAST),
                              .logits = &logits};
    td_status status = td_run_whole_decoder(job, signature, &run);
    if (status == TD_OK)
        signature->vocabulary = td_tensor_count(logits);
    for (size_t i = 0; i < signature->input_count; i++)
        if (pasts[i])
            signature->inputs[i].shape = pasts[i]->shape;
    td_tensor_release(logits);
    td_tensors_release(pasts, signature->input_count);
    td_free((void *)pasts);
    return status;
}
