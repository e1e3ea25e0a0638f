#include "compute/generate/step.h"

#include "compute/exec/eager.h"

#include <string.h>

typedef struct {
    td_job *job;
    const td_decoder *decoder;
    const td_piece *pieces;
    size_t piece_count;
    td_step_plans *plans;
    int64_t rows, sampled_rows;

    td_arena arena;
    td_position_values **positions; /* by row */
    td_tensor **inputs, **cut;      /* of the body, and what it gives the head */
    size_t input_count, cut_count;
} step;

void td_step_plans_clear(td_step_plans *plans) {
    for (int part = 0; part < TD_DECODER_PARTS; part++)
        td_plan_release(plans->parts[part]);
    *plans = (td_step_plans){0};
}

static td_status find_plan(const step *s, td_decoder_part part, int64_t rows) {
    td_plan **held = &s->plans->parts[part], *plan = NULL;
    if (*held && (*held)->schedule.graph->inputs[0]->shape.sizes[0] == rows)
        return TD_OK;
    TD_TRY(td_decoder_plan(s->job, s->decoder, part, rows, &plan));
    td_plan_release(*held);
    *held = plan;
    return TD_OK;
}

static td_status run_part(const step *s, td_decoder_part part, td_tensor *const *inputs,
                          td_tensor **outputs) {
    s->job->keeps_rows_apart = true;
    td_status status =
        td_execute(s->job, &s->plans->parts[part]->schedule, td_node_run, inputs, NULL, outputs);
    s->job->keeps_rows_apart = false;
    return status;
}

static size_t row_bytes(const td_tensor *tensor) {
    return td_tensor_bytes(tensor) / (size_t)tensor->shape.sizes[0];
}

static void *row_of(const td_tensor *tensor, int64_t row) {
    return (char *)tensor->data + ((size_t)row * row_bytes(tensor));
}

static td_status fill_row(const step *s, int64_t row, const td_piece *piece, int64_t position) {
    td_conditioning *conditioning = piece->cache->conditioning;
    TD_TRY(td_position_values_get(s->job, conditioning, position, &s->positions[row]));
    *(int64_t *)row_of(s->inputs[TD_TOKEN_PARAMETER], row) = piece->tokens[position];
    *(int64_t *)row_of(s->inputs[TD_POSITION_PARAMETER], row) = position;
    *(td_token_row *)row_of(s->inputs[TD_ROWS_PARAMETER], row) =
        (td_token_row){piece->cache->blocks, conditioning->encoder_blocks, position,
                       conditioning->encoder_keys, s->positions[row]->masks};
    const char *next = s->positions[row]->inputs;
    for (size_t i = TD_FIXED_PARAMETERS; i < s->input_count; i++) {
        memcpy(row_of(s->inputs[i], row), next, row_bytes(s->inputs[i]));
        next += row_bytes(s->inputs[i]);
    }
    return TD_OK;
}

static td_status run_body(step *s) {
    td_error *error = &s->job->error;
    TD_TRY(find_plan(s, TD_BODY, s->rows));
    const td_graph *body = s->plans->parts[TD_BODY]->schedule.graph;
    s->positions = td_arena_alloc(&s->arena, (size_t)s->rows, sizeof(td_position_values *), error);
    s->inputs = td_arena_alloc(&s->arena, body->input_count + body->output_count,
                               sizeof(td_tensor *), error);
    if (!s->positions || !s->inputs)
        return TD_RESOURCE_EXHAUSTED;
    s->input_count = body->input_count;
    s->cut = s->inputs + s->input_count;
    s->cut_count = body->output_count;
    for (size_t i = 0; i < s->input_count; i++)
        TD_TRY(td_tensor_create(s->job, body->inputs[i]->dtype, &body->inputs[i]->shape,
                                &s->inputs[i]));
    int64_t row = 0;
    for (const td_piece *piece = s->pieces; piece < s->pieces + s->piece_count; piece++)
        for (int64_t i = 0; i < piece->count; i++)
            TD_TRY(fill_row(s, row++, piece, piece->cache->length + i));
    td_status status = run_part(s, TD_BODY, s->inputs, s->cut);
    if (status != TD_OK)
        s->cut_count = 0;
    return status;
}

static td_status keep_sampled_rows(const step *s, td_tensor **all) {
    td_shape shape = (*all)->shape;
    shape.sizes[0] = s->sampled_rows;
    td_tensor *kept = NULL;
    TD_TRY(td_tensor_create(s->job, (*all)->dtype, &shape, &kept));
    int64_t end = 0, row = 0;
    for (const td_piece *piece = s->pieces; piece < s->pieces + s->piece_count; piece++) {
        end += piece->count;
        if (piece->wants_logits)
            memcpy(row_of(kept, row++), row_of(*all, end - 1), row_bytes(kept));
    }
    td_tensor_release(*all);
    *all = kept;
    return TD_OK;
}

static td_status run_head(const step *s, td_tensor **logits) {
    for (size_t i = 0; i < s->cut_count && s->sampled_rows < s->rows; i++)
        TD_TRY(keep_sampled_rows(s, &s->cut[i]));
    TD_TRY(find_plan(s, TD_HEAD, s->sampled_rows));
    return run_part(s, TD_HEAD, s->cut, logits);
}

td_status td_decoder_step(td_job *job, const td_decoder *decoder, const td_piece *pieces,
                          size_t piece_count, td_step_plans *plans, td_tensor **logits) {
    step s = {job, decoder, pieces, piece_count, plans, .arena = {.account = job->account}};
    for (size_t i = 0; i < piece_count; i++) {
        s.rows += pieces[i].count;
        s.sampled_rows += pieces[i].wants_logits;
    }
    td_tensor *result = NULL;
    td_status status = run_body(&s);
    if (status == TD_OK && s.sampled_rows > 0)
        status = run_head(&s, &result);
    *logits = status == TD_OK ? result : NULL;
    for (int64_t row = 0; s.positions && row < s.rows; row++)
        td_position_values_release(decoder, s.positions[row]);
    td_tensors_release(s.inputs, s.input_count + s.cut_count);
    td_arena_clear(&s.arena);
    return status;
}
