/* CachedAttention (compute/ops/nn/cached_attention.h).
 *
 * A query's keys are cut into segments at fixed positions. Each segment gives a partial result, and
 * those are merged from first to last. That order is what fixes a result's bits, so the work can be
 * shared in either of two ways:
 *
 *   by units     A unit is one key head of a few successive tokens of one sequence. Its queries go
 *                through the segments together, and merge as they go.
 *   by segments  When there are too few units to occupy the workers, as for one new token, a tile
 *                is one segment of a unit. The partial results wait in the workspace. */
#include "compute/cpu/vector/cached_attention.h"

#include "compute/core/kernel.h"
#include "compute/cpu/vector/attention.h"
#include "compute/ops/nn/attention.h"

#include <math.h>
#include <string.h>

enum {
    /* The workspace has room for each head's partial results over so many segments, of all rows. */
    STORED_SEGMENTS = 128,
    UNITS_PER_THREAD = 4,
};

/* One run. */
typedef struct {
    const td_cached_layer *layer;
    td_isa isa;
    const td_token_row *rows;
    int64_t row_count;
    const float *operands[3]; /* Q, K and V, from their first columns; the last two may be NULL */
    int64_t row_strides[3];
    float *y;

    /* The rows are cut into runs, each of which gives a unit for every key head. */
    int64_t *run_starts, run_count;
    int64_t segments; /* that the longest row has */
    char *partials;
} attention_work;

enum { Q, K, V };

static int64_t group_size(const td_cached_layer *layer) {
    return layer->heads / layer->key_heads;
}

static int64_t key_count(const attention_work *work, const td_token_row *row) {
    return work->operands[K] ? row->position + 1 : row->encoder_length;
}

static float *const *blocks_of(const attention_work *work, const td_token_row *row) {
    return work->operands[K] ? row->blocks : row->encoder_blocks;
}

static void find_runs(attention_work *work) {
    const int64_t longest = TD_MAX(1, TD_MOST_QUERIES / group_size(work->layer));
    for (int64_t i = 0, length = 0; i < work->row_count; i++, length++) {
        if (i == 0 || length == longest || work->rows[i].blocks != work->rows[i - 1].blocks) {
            work->run_starts[work->run_count++] = i;
            length = 0;
        }
        const int64_t segments = td_divide_up(key_count(work, &work->rows[i]), TD_SEGMENT_KEYS);
        work->segments = TD_MAX(work->segments, segments);
    }
    work->run_starts[work->run_count] = work->row_count;
}

static const float *head_of(const attention_work *work, int operand, int64_t row, int64_t head) {
    const int64_t width = operand == V ? work->layer->value_width : work->layer->key_width;
    return work->operands[operand] + (row * work->row_strides[operand]) + (head * width);
}

/* Rows write a head in order, since the first token of a block clears it. */
static void append_heads(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const attention_work *work = context;
    for (int64_t head = first; head < end; head++)
        for (int64_t i = 0; i < work->row_count; i++)
            td_cache_write(work->layer, work->rows[i].blocks, work->rows[i].position, head,
                           (td_head_vector){head_of(work, K, i, head), 1},
                           (td_head_vector){head_of(work, V, i, head), 1});
}

/* Some queries of a unit. */
typedef struct {
    td_query_group group;
    int64_t places[TD_MOST_QUERIES]; /* in the result, as row * heads + head */
    int64_t first_segment, end_segment;
} query_set;

/* Lists as many as fit of a unit's queries from `first` on. False if there are none left. */
static bool list_queries(const attention_work *work, int64_t unit, int64_t first, query_set *set) {
    const td_cached_layer *layer = work->layer;
    const int64_t key_head = unit / work->run_count, size = group_size(layer);
    const int64_t *run = work->run_starts + (unit % work->run_count);
    const td_token_row *leader = &work->rows[run[0]];
    set->group.layer = layer;
    set->group.blocks = blocks_of(work, leader);
    set->group.head_offset = td_cached_head_offset(layer, key_head);
    set->group.count = (int)TD_MIN(TD_MOST_QUERIES, ((run[1] - run[0]) * size) - first);
    set->first_segment = INT64_MAX;
    set->end_segment = 0;
    for (int i = 0; i < set->group.count; i++) {
        const int64_t row = run[0] + ((first + i) / size);
        const int64_t head = (key_head * size) + ((first + i) % size);
        const td_key_mask *mask = &work->rows[row].masks[layer->mask];
        const int64_t end = key_count(work, &work->rows[row]);
        set->group.queries[i] =
            (td_query){.q = head_of(work, Q, row, head),
                       .bias = mask->bias ? mask->bias + (head * mask->head_stride) : NULL,
                       .first = mask->first,
                       .end = end};
        set->places[i] = (row * layer->heads) + head;
        set->first_segment = TD_MIN(set->first_segment, mask->first / TD_SEGMENT_KEYS);
        set->end_segment = TD_MAX(set->end_segment, td_divide_up(end, TD_SEGMENT_KEYS));
    }
    return set->group.count > 0;
}

/* The segment that follows one of a unit: its own next, or the next unit's first. NULL if none. */
static const td_next_segment *find_next(const attention_work *work, int64_t unit, int64_t segment,
                                        td_next_segment *next) {
    const int64_t end = TD_MIN(unit + 2, work->run_count * work->layer->key_heads);
    for (int64_t first = (segment + 1) * TD_SEGMENT_KEYS; unit < end; unit++, first = 0) {
        const td_token_row *row = &work->rows[work->run_starts[unit % work->run_count]];
        const int64_t left = key_count(work, row) - first;
        if (left <= 0)
            continue;
        *next = (td_next_segment){blocks_of(work, row) + (first / TD_BLOCK_TOKENS),
                                  td_divide_up(left, TD_BLOCK_TOKENS),
                                  td_cached_head_offset(work->layer, unit / work->run_count)};
        return next;
    }
    return NULL;
}

static td_partial_attention *partial_at(const attention_work *work, void *all, int64_t index) {
    return (void *)((char *)all + ((size_t)index * td_partial_attention_bytes(work->layer)));
}

static void clear_total(const attention_work *work, td_partial_attention *total) {
    memset(total, 0, td_partial_attention_bytes(work->layer));
    total->greatest = -INFINITY;
}

/* A query that sees no key gets zeros. */
static void store_result(const attention_work *work, const td_partial_attention *total,
                         int64_t place) {
    const int64_t width = work->layer->value_width;
    td_attention_loops(work->isa)->scale(work->y + (place * width), total->mixed,
                                         total->sum == 0 ? 0 : 1 / total->sum, width);
}

/* ---- By units ---- */

static void attend_unit(void *context, int64_t unit, void *scratch) {
    const attention_work *work = context;
    const td_cached_attention_routines *loops = td_cached_attention_loops(work->isa);
    unit = td_tile_in_order(unit, work->run_count * work->layer->key_heads);
    query_set set;
    for (int64_t first = 0; list_queries(work, unit, first, &set); first += TD_MOST_QUERIES) {
        td_partial_attention *totals[TD_MOST_QUERIES], *parts[TD_MOST_QUERIES];
        const int count = set.group.count;
        for (int64_t i = 0; i < count; i++) {
            totals[i] = partial_at(work, scratch, 2 * i);
            parts[i] = partial_at(work, scratch, (2 * i) + 1);
            clear_total(work, totals[i]);
        }
        for (int64_t segment = set.first_segment; segment < set.end_segment; segment++) {
            td_next_segment next;
            loops->attend(&set.group, segment, find_next(work, unit, segment, &next), parts);
            for (int i = 0; i < count; i++)
                loops->merge(totals[i], parts[i], work->layer->value_width);
        }
        for (int i = 0; i < count; i++)
            store_result(work, totals[i], set.places[i]);
    }
}

/* ---- By segments ---- */

static void attend_segment(void *context, int64_t tile, void *scratch) {
    (void)scratch;
    const attention_work *work = context;
    td_next_segment next;
    tile = td_tile_in_order(tile, work->run_count * work->layer->key_heads * work->segments);
    const int64_t unit = tile / work->segments, segment = tile % work->segments;
    query_set set;
    for (int64_t first = 0; list_queries(work, unit, first, &set); first += TD_MOST_QUERIES) {
        td_partial_attention *parts[TD_MOST_QUERIES];
        for (int i = 0; i < set.group.count; i++) {
            parts[i] = partial_at(work, work->partials, (set.places[i] * work->segments) + segment);
            parts[i]->sum = 0;
        }
        if (segment >= set.first_segment && segment < set.end_segment)
            td_cached_attention_loops(work->isa)->attend(
                &set.group, segment, find_next(work, unit, segment, &next), parts);
    }
}

static void merge_segments(void *context, int64_t first, int64_t end, void *scratch) {
    const attention_work *work = context;
    for (int64_t place = first; place < end; place++) {
        clear_total(work, scratch);
        for (int64_t i = place * work->segments; i < (place + 1) * work->segments; i++)
            td_cached_attention_loops(work->isa)->merge(
                scratch, partial_at(work, work->partials, i), work->layer->value_width);
        store_result(work, scratch, place);
    }
}

/* ---- The kernel ---- */

static int64_t row_count(td_call *call) {
    return td_tensor_count(td_input(call, TD_CACHED_ROWS)) / (int64_t)sizeof(td_token_row);
}

static size_t partials_bytes(const td_cached_layer *layer) {
    return (size_t)(STORED_SEGMENTS * layer->heads) * td_partial_attention_bytes(layer);
}

static size_t attention_workspace(td_call *call) {
    return partials_bytes(call->state) + ((size_t)(row_count(call) + 1) * sizeof(int64_t));
}

static td_status prepare_attention(td_call *call, void *memory) {
    *(td_cached_layer *)memory = td_cached_layer_of(call->attrs);
    return TD_OK;
}

static bool has_narrow_heads(td_call *call) {
    return td_attr_int(call->attrs, "value_width") <= 2 * TD_MAX_HEAD_WIDTH;
}

static td_status run_attention(td_call *call) {
    enum { APPENDED_PER_TILE = 16, MERGED_PER_TILE = 256 };
    const td_cached_layer *layer = call->state;
    if (row_count(call) == 0)
        return TD_OK;
    attention_work work = {.layer = layer,
                           .isa = td_job_isa(call->job),
                           .rows = td_input(call, TD_CACHED_ROWS)->data,
                           .row_count = row_count(call),
                           .y = td_output(call, 0)->data,
                           .run_starts = (void *)((char *)call->workspace + partials_bytes(layer)),
                           .partials = call->workspace};
    for (int i = Q; i <= V; i++) {
        const td_tensor *operand = td_input(call, TD_CACHED_Q + i);
        work.operands[i] = operand ? (const float *)operand->data + layer->columns[i] : NULL;
        work.row_strides[i] = operand ? td_tensor_count(operand) / work.row_count : 0;
    }
    find_runs(&work);
    if (work.operands[K])
        TD_TRY(td_parallel_ranges(call->job, layer->key_heads, APPENDED_PER_TILE / work.row_count,
                                  append_heads, &work));

    const int64_t units = work.run_count * layer->key_heads;
    const int64_t threads = td_pool_threads(call->job->pool);
    if (threads == 1 || units >= UNITS_PER_THREAD * threads || work.segments == 1 ||
        work.row_count * work.segments > STORED_SEGMENTS)
        return td_parallel(call->job, units, attend_unit, &work);
    TD_TRY(td_parallel(call->job, units * work.segments, attend_segment, &work));
    return td_parallel_ranges(call->job, work.row_count * layer->heads,
                              MERGED_PER_TILE / work.segments, merge_segments, &work);
}

static const td_kernel kernels[] = {
    {"CachedAttention", TD_ONLY(TD_FLOAT32), run_attention, .supports = has_narrow_heads,
     TD_PREPARE(prepare_attention, td_cached_layer), .workspace = attention_workspace},
};
TD_REGISTER_KERNELS(kernels);
