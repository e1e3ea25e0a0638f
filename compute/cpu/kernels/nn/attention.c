/* TiledAttention and its gradient, in the manner of FlashAttention: the scores exist only a block
 * at a time, in a tile's scratch.
 *
 * Forward, a tile takes up to BLOCK_QUERIES queries of one head through the keys, BLOCK_KEYS at a
 * time. For each block it multiplies Q by K into scores, turns those into exponentials, and adds
 * their product with V to the queries' sums. Each query keeps its greatest score so far and its sum
 * of exponentials, and its sums are scaled down whenever the greatest rises. At the end they are
 * divided by that sum. The last keys are skipped where a mask hides them from all the queries.
 *
 * Backward, a tile takes whole heads. It computes each block's weights again from Q, K and the
 * statistics that the forward pass saved, and adds the block's share to dQ, dK and dV. */
#include "compute/ops/nn/attention.h"

#include "compute/core/kernel.h"
#include "compute/core/rounding.h"
#include "compute/cpu/gemm.h"
#include "compute/cpu/vector/attention.h"

#include <math.h>
#include <string.h>

enum {
    BLOCK_QUERIES = 192,
    BLOCK_KEYS = 256,
    /* An odd number of cache lines apart, rows do not compete for the same sets. */
    SCORE_STRIDE = BLOCK_KEYS + TD_PANEL_WIDTH,
    /* With no more queries than this, K and V are read where they lie. */
    FEW_QUERIES = 4,
};

/* In multiply-adds. */
#define LEAST_TILE_WORK 100000
#define MOST_TILE_WORK 40000000

/* One run, which its tiles share. */
typedef struct {
    const td_attention_geometry *geometry; /* the kernel's state */
    td_isa isa;
    const void *inputs[TD_ATTENDED_GRADIENT + 1];
    float *outputs[3];
    int64_t queries_per_tile, tiles_per_head; /* forward */
    int64_t first_query, end_query;           /* of this round of the gradient */
} attention;

/* One member of the batch. */
typedef struct {
    const attention *all;
    const int64_t *sizes;
    int64_t index, offsets[TD_LOOP_OPERANDS];
} head;

typedef struct {
    int64_t first, end;
} range;

static head head_at(const attention *all, int64_t index) {
    head h = {all, all->geometry->loops.sizes, index};
    td_loops_locate(&all->geometry->loops, index, h.offsets);
    return h;
}

static int64_t stride(const head *h, int operand, int loop) {
    return h->all->geometry->loops.operands[operand].strides[loop];
}

/* Where an operand's elements for a query and a key start. Most operands depend on only one. */
static int64_t offset_of(const head *h, int operand, int64_t query, int64_t key) {
    return h->offsets[operand] + (query * stride(h, operand, TD_QUERIES)) +
           (key * stride(h, operand, TD_KEYS));
}

static const float *input_at(const head *h, int operand, int64_t query, int64_t key) {
    return (const float *)h->all->inputs[operand] + offset_of(h, operand, query, key);
}

static td_score_block score_block(const head *h, range queries, range keys, float *scores) {
    const td_attention_geometry *g = h->all->geometry;
    const uint8_t *choice = h->all->inputs[TD_CHOICE];
    return (td_score_block){
        .scores = scores,
        .stride = SCORE_STRIDE,
        .rows = queries.end - queries.first,
        .keys = keys.end - keys.first,
        .scale = (float)g->scale,
        .fill = (float)g->fill,
        .fill_where = g->fill_where,
        .fills_last = g->fills_last,
        .mask = h->all->inputs[TD_MASK] ? input_at(h, TD_MASK, queries.first, keys.first) : NULL,
        .choice = choice ? choice + offset_of(h, TD_CHOICE, queries.first, keys.first) : NULL,
        .mask_stride = stride(h, TD_MASK, TD_QUERIES),
        .mask_step = stride(h, TD_MASK, TD_KEYS) != 0,
        .choice_stride = stride(h, TD_CHOICE, TD_QUERIES),
        .choice_step = stride(h, TD_CHOICE, TD_KEYS) != 0,
        .earliest = g->earliest + queries.first - keys.first,
        .latest = g->latest + queries.first - keys.first};
}

/* The keys that have any weight for these queries. Causal masks and padding hide the last ones. */
static range visible_keys(const head *h, range queries) {
    td_score_block b = score_block(h, queries, (range){0, h->sizes[TD_KEYS]}, NULL);
    range band = {TD_MAX(0, b.earliest), TD_MIN(b.keys, b.latest + b.rows)};
    const td_attention_routines *loops = td_attention_loops(h->all->isa);
    int64_t needed = band.first;
    for (int64_t row = b.rows - 1; row >= 0 && needed < band.end; row--) {
        int64_t first = TD_MAX(0, b.earliest + row), end = TD_MIN(b.keys, b.latest + row + 1);
        int64_t last = loops->end_of_visible(&b, row, first, end);
        /* If all its keys are hidden by a finite mask, a query weighs them all. */
        needed = TD_MAX(needed, last > first ? last : end);
    }
    return (range){band.first, needed};
}

static range part_from(range whole, int64_t first, int64_t most) {
    return (range){first, TD_MIN(whole.end, first + most)};
}

/* ---- Forward ---- */

typedef struct {
    char gemm[TD_GEMM_SCRATCH_BYTES];
    float keys[BLOCK_KEYS * TD_MAX_HEAD_WIDTH], values[BLOCK_KEYS * TD_MAX_HEAD_WIDTH];
    float scores[TD_SCORE_ROWS * SCORE_STRIDE];
    float mixed[BLOCK_QUERIES * TD_MAX_HEAD_WIDTH];
    td_running_softmax running[BLOCK_QUERIES];
    range visible[BLOCK_QUERIES / TD_SCORE_ROWS];
} forward_scratch;
_Static_assert(sizeof(forward_scratch) <= TD_SCRATCH_BYTES, "it fits");

/* The product of rows like Q's with the transpose of rows like K's, into a block of scores. */
static td_gemm scoring(const head *h, const float *rows, int row_operand, int key_operand,
                       range queries, range keys, float *scores) {
    int width = key_operand == TD_K ? TD_KEY_WIDTH : TD_VALUE_WIDTH;
    return (td_gemm){.rows = queries.end - queries.first,
                     .columns = keys.end - keys.first,
                     .depth = h->sizes[width],
                     .a = rows + offset_of(h, row_operand, queries.first, 0),
                     .a_row_stride = stride(h, row_operand, TD_QUERIES),
                     .a_depth_stride = stride(h, row_operand, width),
                     .b = input_at(h, key_operand, 0, keys.first),
                     .b_depth_stride = stride(h, key_operand, width),
                     .b_column_stride = stride(h, key_operand, TD_KEYS),
                     .c = scores,
                     .c_row_stride = SCORE_STRIDE};
}

/* The product of a block of scores with the rows of K or V. */
static td_gemm mixing(const head *h, const float *scores, int operand, range queries, range keys) {
    int width = operand == TD_K ? TD_KEY_WIDTH : TD_VALUE_WIDTH;
    return (td_gemm){.rows = queries.end - queries.first,
                     .columns = h->sizes[width],
                     .depth = keys.end - keys.first,
                     .a = scores,
                     .a_row_stride = SCORE_STRIDE,
                     .a_depth_stride = 1,
                     .b = input_at(h, operand, 0, keys.first),
                     .b_depth_stride = stride(h, operand, TD_KEYS),
                     .b_column_stride = stride(h, operand, width)};
}

static void pack_b(td_isa isa, td_gemm *gemm, float *panels) {
    td_gemm_pack(isa, panels, gemm->b, gemm->b_depth_stride, gemm->b_column_stride, gemm->depth,
                 gemm->columns);
    gemm->b = panels;
    gemm->b_panel_stride = gemm->depth * TD_PANEL_WIDTH;
}

static void attend_to_block(const head *h, range queries, range keys, bool is_first,
                            forward_scratch *s) {
    const td_isa isa = h->all->isa;
    const int64_t width = h->sizes[TD_VALUE_WIDTH];
    td_gemm score = scoring(h, h->all->inputs[TD_Q], TD_Q, TD_K, queries, keys, s->scores);
    td_gemm mix = mixing(h, s->scores, TD_V, queries, keys);
    mix.c_row_stride = width;
    mix.accumulate = !is_first;
    bool packs = h->sizes[TD_QUERIES] > FEW_QUERIES;
    if (packs) {
        pack_b(isa, &score, s->keys);
        pack_b(isa, &mix, s->values);
    }
    for (int64_t row = 0; queries.first + row < queries.end; row += TD_SCORE_ROWS) {
        range strip = part_from(queries, queries.first + row, TD_SCORE_ROWS);
        /* The first block always runs, since it is what sets the sums. */
        int64_t count = TD_MIN(keys.end, s->visible[row / TD_SCORE_ROWS].end) - keys.first;
        if (count <= 0 && !is_first)
            continue;
        mix.depth = TD_MAX(count, 1);
        mix.c = s->mixed + (row * width);
        score.rows = mix.rows = strip.end - strip.first;
        score.a = input_at(h, TD_Q, strip.first, 0);
        /* Whole panels are quicker than an edge, and there is room for them. */
        score.columns = packs ? td_round_up(mix.depth, TD_PANEL_WIDTH) : mix.depth;
        td_gemm_run_serial(isa, &score, s->gemm);
        td_score_block block =
            score_block(h, strip, part_from(keys, keys.first, mix.depth), s->scores);
        td_attention_loops(isa)->exponentiate(&block, s->running + row, is_first ? NULL : mix.c,
                                              width);
        td_gemm_run_serial(isa, &mix, s->gemm);
    }
}

static void finish_row(const head *h, int64_t query, td_running_softmax running,
                       const float *mixed) {
    const td_guard guard = h->all->geometry->guard;
    const int64_t width = h->sizes[TD_VALUE_WIDTH];
    float *y = h->all->outputs[0] + offset_of(h, TD_ATTENDED, query, 0);
    bool is_zero =
        running.sum == 0 ? guard != TD_GUARD_NONE : isnan(running.sum) && guard == TD_GUARD_ALL;
    float reciprocal = is_zero ? 0 : 1 / running.sum;
    if (is_zero)
        memset(y, 0, (size_t)width * sizeof *y);
    else
        td_attention_loops(h->all->isa)->scale(y, mixed, reciprocal, width);
    if (h->all->outputs[1]) {
        float *statistics = h->all->outputs[1] + (2 * ((h->index * h->sizes[TD_QUERIES]) + query));
        statistics[0] = running.greatest;
        statistics[1] = reciprocal;
    }
}

static void attend(const head *h, range queries, forward_scratch *s) {
    range keys = {h->sizes[TD_KEYS] - 1, 0};
    for (int64_t row = 0; queries.first + row < queries.end; row += TD_SCORE_ROWS) {
        range visible = visible_keys(h, part_from(queries, queries.first + row, TD_SCORE_ROWS));
        s->visible[row / TD_SCORE_ROWS] = visible;
        keys = (range){TD_MIN(keys.first, visible.first), TD_MAX(keys.end, visible.end)};
    }
    keys.end = TD_MIN(h->sizes[TD_KEYS], TD_MAX(keys.end, keys.first + 1));
    for (int64_t row = 0; queries.first + row < queries.end; row++)
        s->running[row] = (td_running_softmax){-INFINITY, 0};
    for (int64_t key = keys.first; key < keys.end; key += BLOCK_KEYS)
        attend_to_block(h, queries, part_from(keys, key, BLOCK_KEYS), key == keys.first, s);
    for (int64_t row = 0; queries.first + row < queries.end; row++)
        finish_row(h, queries.first + row, s->running[row],
                   s->mixed + (row * h->sizes[TD_VALUE_WIDTH]));
}

static void attend_tiles(void *context, int64_t first, int64_t end, void *scratch) {
    const attention *all = context;
    for (int64_t tile = first; tile < end; tile++) {
        head h = head_at(all, tile / all->tiles_per_head);
        int64_t query = tile % all->tiles_per_head * all->queries_per_tile;
        attend(&h, part_from((range){0, h.sizes[TD_QUERIES]}, query, all->queries_per_tile),
               scratch);
    }
}

static td_status prepare_attention(td_call *call, void *memory) {
    td_attention_geometry *geometry = memory;
    *geometry = td_attention_read(call->attrs);
    return TD_OK;
}

static attention read_call(td_call *call) {
    attention all = {.geometry = call->state, .isa = td_job_isa(call->job)};
    for (size_t i = 0; i < call->input_count; i++)
        all.inputs[i] = td_input_data(call, i);
    for (size_t i = 0; i < call->output_count; i++)
        all.outputs[i] = td_output(call, i) ? td_output(call, i)->data : NULL;
    return all;
}

/* A query's exponentials and overheads count as a few more multiply-adds for each key. */
static int64_t work_per_query(const int64_t *sizes) {
    return (sizes[TD_KEYS] + TD_PANEL_WIDTH) * (sizes[TD_KEY_WIDTH] + sizes[TD_VALUE_WIDTH] + 16);
}

static td_status run_forward(td_call *call) {
    attention all = read_call(call);
    const int64_t *sizes = all.geometry->loops.sizes, queries = sizes[TD_QUERIES];
    const int64_t heads = td_loops_batch_count(&all.geometry->loops), work = work_per_query(sizes);
    /* With few heads, each is cut into more tiles. The cuts affect the result's bits, so they must
     * not depend on the number of threads. */
    int64_t most = TD_MIN(heads < 8 ? BLOCK_QUERIES / 2 : BLOCK_QUERIES, MOST_TILE_WORK / work);
    all.queries_per_tile = td_even_part(queries, td_round_up(TD_MAX(most, 1), 6), 6);
    all.tiles_per_head = td_divide_up(queries, all.queries_per_tile);
    int64_t grain = LEAST_TILE_WORK / (work * TD_MAX(all.queries_per_tile, FEW_QUERIES));
    return td_parallel_ranges(call->job, heads * all.tiles_per_head, grain, attend_tiles, &all);
}

/* ---- Backward ---- */

typedef struct {
    char gemm[TD_GEMM_SCRATCH_BYTES];
    float weights[BLOCK_QUERIES * SCORE_STRIDE], slopes[BLOCK_QUERIES * SCORE_STRIDE];
} backward_scratch;
_Static_assert(sizeof(backward_scratch) <= TD_SCRATCH_BYTES, "it fits");

/* Adds to the gradient of K or V the transpose of a block times some queries' `rows`. */
static void add_to_keys(const head *h, int operand, const float *block, const float *rows,
                        range queries, range keys, void *scratch) {
    if (!h->all->outputs[operand])
        return;
    int like = operand == TD_K ? TD_Q : TD_ATTENDED;
    td_gemm gemm = {.rows = keys.end - keys.first,
                    .columns = h->sizes[operand == TD_K ? TD_KEY_WIDTH : TD_VALUE_WIDTH],
                    .depth = queries.end - queries.first,
                    .a = block,
                    .a_row_stride = 1,
                    .a_depth_stride = SCORE_STRIDE,
                    .b = rows + offset_of(h, like, queries.first, 0),
                    .b_depth_stride = stride(h, like, TD_QUERIES),
                    .b_column_stride = 1,
                    .c = h->all->outputs[operand] + offset_of(h, operand, 0, keys.first),
                    .c_row_stride = stride(h, operand, TD_KEYS),
                    .accumulate = queries.first > 0};
    td_gemm_run_serial(h->all->isa, &gemm, scratch);
}

static void differentiate_block(const head *h, range queries, range keys, backward_scratch *s) {
    const td_isa isa = h->all->isa;
    const float *q = h->all->inputs[TD_Q], *dy = h->all->inputs[TD_ATTENDED_GRADIENT];
    const float *statistics = h->all->inputs[TD_STATISTICS];
    td_gemm gemm = scoring(h, q, TD_Q, TD_K, queries, keys, s->weights);
    td_gemm_run_serial(isa, &gemm, s->gemm);
    gemm = scoring(h, dy, TD_ATTENDED, TD_V, queries, keys, s->slopes);
    td_gemm_run_serial(isa, &gemm, s->gemm);

    td_score_block block = score_block(h, queries, keys, s->weights);
    for (int64_t row = 0, query = queries.first; query < queries.end; row++, query++)
        td_attention_loops(isa)->differentiate(
            &block, row, statistics + (2 * ((h->index * h->sizes[TD_QUERIES]) + query)),
            s->slopes + (row * SCORE_STRIDE), input_at(h, TD_ATTENDED, query, 0),
            dy + offset_of(h, TD_ATTENDED, query, 0), h->sizes[TD_VALUE_WIDTH]);

    add_to_keys(h, TD_V, s->weights, dy, queries, keys, s->gemm);
    add_to_keys(h, TD_K, s->slopes, q, queries, keys, s->gemm);
    if (!h->all->outputs[TD_Q])
        return;
    gemm = mixing(h, s->slopes, TD_K, queries, keys);
    gemm.c = h->all->outputs[TD_Q] + offset_of(h, TD_Q, queries.first, 0);
    gemm.c_row_stride = stride(h, TD_Q, TD_QUERIES);
    gemm.accumulate = keys.first > 0;
    td_gemm_run_serial(isa, &gemm, s->gemm);
}

static void clear_keys(const head *h, int operand, int width, range keys) {
    for (int64_t key = keys.first; key < keys.end && h->all->outputs[operand]; key++)
        memset(h->all->outputs[operand] + offset_of(h, operand, 0, key), 0,
               (size_t)h->sizes[width] * sizeof(float));
}

static void differentiate_heads(void *context, int64_t first, int64_t end, void *scratch) {
    const attention *all = context;
    const range queries = {all->first_query, all->end_query};
    for (int64_t index = first; index < end; index++) {
        head h = head_at(all, index);
        range keys = {0, TD_MIN(h.sizes[TD_KEYS], TD_MAX(1, visible_keys(&h, queries).end))};
        for (int64_t key = 0; key < keys.end; key += BLOCK_KEYS)
            differentiate_block(&h, queries, part_from(keys, key, BLOCK_KEYS), scratch);
        if (queries.first == 0) {
            clear_keys(&h, TD_K, TD_KEY_WIDTH, (range){keys.end, h.sizes[TD_KEYS]});
            clear_keys(&h, TD_V, TD_VALUE_WIDTH, (range){keys.end, h.sizes[TD_KEYS]});
        }
    }
}

/* All queries add to the same rows of dK and dV, so a head's blocks of them go in rounds. */
static td_status run_backward(td_call *call) {
    attention all = read_call(call);
    const int64_t *sizes = all.geometry->loops.sizes, work = 3 * work_per_query(sizes);
    const int64_t step = TD_MAX(FEW_QUERIES, TD_MIN(BLOCK_QUERIES / 2, MOST_TILE_WORK / work));
    for (; all.first_query < sizes[TD_QUERIES]; all.first_query = all.end_query) {
        all.end_query = TD_MIN(sizes[TD_QUERIES], all.first_query + step);
        TD_TRY(td_job_poll(call->job));
        TD_TRY(td_parallel_ranges(call->job, td_loops_batch_count(&all.geometry->loops),
                                  LEAST_TILE_WORK / (work * (all.end_query - all.first_query)),
                                  differentiate_heads, &all));
    }
    return TD_OK;
}

#define TUNED (TD_ONLY(TD_FLOAT32) | TD_HALVES)

/* Their reference is the same attention in plain ops. */
static const td_kernel kernels[] = {
    {"TiledAttention", TUNED, run_forward, .computes_in = TD_FLOAT32,
     TD_PREPARE(prepare_attention, td_attention_geometry)},
    {"AttentionGradient", TUNED, run_backward, .computes_in = TD_FLOAT32,
     TD_PREPARE(prepare_attention, td_attention_geometry)},
};
TD_REGISTER_KERNELS(kernels);
