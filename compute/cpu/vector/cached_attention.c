/* A segment takes three passes: the scores, their softmax, and the mixing of the values.
 *
 * Both products keep a strip of sums in registers, a few queries by a few panels. Each sum is one
 * chain of multiply-adds, along a key's width or along the keys. The weights are summed in the
 * lanes that their positions give them. So a query's bits do not depend on the others. */
#include "compute/cpu/vector/cached_attention.h"

#include "compute/cpu/vector/functions.h"

enum {
    PANEL_VECTORS = TD_PANEL_WIDTH / TD_LANES,
    PANEL_FLOATS = TD_BLOCK_TOKENS * TD_PANEL_WIDTH,
    SUM_VECTORS = TD_VEC_REGISTERS * 3 / 4,
    STRIP_ROWS = TD_MIN(6, SUM_VECTORS / PANEL_VECTORS),
    MOST_PANELS = 4,
    SEGMENT_BLOCKS = TD_SEGMENT_KEYS / TD_BLOCK_TOKENS,
    CACHE_LINE = 64,
};

typedef float segment_scores[TD_SEGMENT_KEYS];
typedef td_vec strip_sums[STRIP_ROWS][MOST_PANELS][PANEL_VECTORS];

/* Keys, counted from the start of the segment. */
typedef struct {
    int64_t first, end;
} key_range;

/* For each line that a segment reads, it prefetches one of the next segment. It takes those from
 * all the blocks in turn, since memory delivers several streams faster than one. */
typedef struct {
    uintptr_t blocks[SEGMENT_BLOCKS];
    uint64_t fetched; /* lines */
} prefetching;

/* Some of a group's queries, in one segment. */
typedef struct {
    const td_query_group *group;
    float *const *blocks; /* the segment's */
    const td_query *queries;
    segment_scores *scores;
    td_partial_attention *const *results;
    prefetching *ahead; /* or NULL */
} strip;

// clang-format off
#define EACH_SUM(...) TD_UNROLLED_FOR(row, rows) TD_UNROLLED_FOR(panel, panels) TD_UNROLLED_FOR(v, PANEL_VECTORS) { __VA_ARGS__; }
// clang-format on

/* Adds to each row's sums one element of it times a line of each panel. */
TD_INLINE void add_products(int rows, int panels, strip_sums sums, const float *const *elements,
                            const float *const *lines, int64_t step) {
#define LINE td_vec_load(lines[panel] + (step * TD_PANEL_WIDTH) + (v * TD_LANES))
#define ELEMENT td_vec_splat(elements[row][step])
#define ADD sums[row][panel][v] = td_vec_fma(ELEMENT, LINE, sums[row][panel][v])
    /* The fewer of the two kinds of operand stay in registers. */
    if (rows < panels * PANEL_VECTORS)
        TD_UNROLLED_FOR (panel, panels)
            TD_UNROLLED_FOR (v, PANEL_VECTORS)
                TD_UNROLLED_FOR (row, rows)
                    ADD;
    else
        EACH_SUM(ADD);
#undef ADD
#undef ELEMENT
#undef LINE
}

TD_INLINE void fetch_lines(int count, const prefetching *ahead, uint64_t *fetched) {
    TD_UNROLLED_FOR (i, count) {
        const uint64_t line = (*fetched)++;
        __builtin_prefetch((const void *)(ahead->blocks[line % SEGMENT_BLOCKS] +
                                          (line / SEGMENT_BLOCKS * CACHE_LINE)),
                           0, 2);
    }
}

/* ---- Scores. A panel is the keys of one block. ---- */

TD_INLINE void score_blocks(int rows, int panels, const strip *s, int64_t block, bool fetches) {
    const int64_t width = s->group->layer->key_width;
    const float *queries[STRIP_ROWS], *keys[MOST_PANELS];
    strip_sums sums;
    uint64_t fetched = fetches ? s->ahead->fetched : 0;
    TD_UNROLLED_FOR (row, rows)
        queries[row] = s->queries[row].q;
    TD_UNROLLED_FOR (panel, panels) {
        keys[panel] = s->blocks[block + panel] + s->group->head_offset;
    }
    EACH_SUM(sums[row][panel][v] = td_vec_zero());
    for (int64_t i = 0; i < width; i++) {
        if (fetches)
            fetch_lines(panels, s->ahead, &fetched);
        add_products(rows, panels, sums, queries, keys, i);
    }
    if (fetches)
        s->ahead->fetched = fetched;
    EACH_SUM(td_vec_store(s->scores[row] + ((block + panel) * TD_BLOCK_TOKENS) + (v * TD_LANES),
                          sums[row][panel][v]));
}

/* As many panels as leave registers for the operands. */
TD_INLINE int panels_for(int rows) {
    const int fitting = SUM_VECTORS / (rows * PANEL_VECTORS);
    return fitting >= MOST_PANELS ? MOST_PANELS : TD_MIN(fitting, 2);
}

TD_INLINE void score_keys(int rows, const strip *s, key_range keys, bool fetches) {
    const int64_t end = td_divide_up(keys.end, TD_BLOCK_TOKENS);
    int64_t block = keys.first / TD_BLOCK_TOKENS;
    for (; block + panels_for(rows) <= end; block += panels_for(rows))
        score_blocks(rows, panels_for(rows), s, block, fetches);
    for (; block < end; block++)
        score_blocks(rows, 1, s, block, fetches);
}

/* ---- Softmax ---- */

/* What to subtract from scores. If all are minus infinity, subtracting that would give NaN. */
TD_INLINE float origin(float greatest) {
    return greatest == -INFINITY ? 0 : greatest;
}

/* Scales, caps and biases `length` scores in place, and returns the greatest. */
static float finish_scores(const td_cached_layer *layer, float *scores, const float *bias,
                           int64_t length) {
    const td_vec scale = td_vec_splat((float)layer->scale), cap = td_vec_splat((float)layer->cap);
    td_vec greatest = td_vec_splat(-INFINITY);
    if (layer->cap != 0)
        TD_EACH_VECTOR(
            length,
            td_vec_store_some(scores + i,
                              td_vec_tanh(td_vec_load_some(scores + i, count, 0) * scale), count));
    const td_vec factor = layer->cap != 0 ? cap : scale;
    TD_EACH_VECTOR(length, {
        td_vec term = bias ? td_vec_load_some(bias + i, count, 0) : td_vec_zero();
        td_vec score = td_vec_fma(td_vec_load_some(scores + i, count, 0), factor, term);
        td_vec_store_some(scores + i, score, count);
        greatest = td_vec_max(td_vec_select(td_vec_first_lanes(count), score, greatest), greatest);
    });
    return td_vec_max_lanes(greatest);
}

/* Turns a query's scores into weights that are not yet divided by their sum. */
static void exponentiate(float *scores, key_range keys, td_partial_attention *result) {
    const int64_t first = keys.first / TD_LANES * TD_LANES, end = td_round_up(keys.end, TD_LANES);
    for (int64_t key = first; key < keys.first; key++)
        scores[key] = -INFINITY;
    for (int64_t key = keys.end; key < end; key++)
        scores[key] = -INFINITY;
    const float offset = origin(result->greatest);
    td_vec sums = td_vec_zero();
    for (int64_t key = first; key < end; key += TD_LANES) {
        td_vec weights = td_vec_exp_nonpositive(td_vec_load(scores + key) - offset);
        td_vec_store(scores + key, weights);
        sums += weights;
    }
    result->sum = td_vec_sum_lanes(sums);
}

/* ---- Mixing. A panel is some columns of the values. ---- */

TD_INLINE void mix_columns(int rows, int panels, const strip *s, key_range keys, int64_t column,
                           bool fetches) {
    const int64_t offset = (s->group->layer->key_width + column) * TD_BLOCK_TOKENS;
    strip_sums sums;
    uint64_t fetched = fetches ? s->ahead->fetched : 0;
#define RESULT (s->results[row]->mixed + column + (panel * TD_PANEL_WIDTH) + (v * TD_LANES))
    EACH_SUM(sums[row][panel][v] = td_vec_load(RESULT));
    for (int64_t block = keys.first / TD_BLOCK_TOKENS; block * TD_BLOCK_TOKENS < keys.end;
         block++) {
        const int64_t start = block * TD_BLOCK_TOKENS;
        const int64_t end = TD_MIN(TD_BLOCK_TOKENS, keys.end - start);
        const float *weights[STRIP_ROWS], *values[MOST_PANELS];
        TD_UNROLLED_FOR (row, rows)
            weights[row] = s->scores[row] + start;
        TD_UNROLLED_FOR (panel, panels) {
            values[panel] =
                s->blocks[block] + s->group->head_offset + offset + (panel * PANEL_FLOATS);
        }
        for (int64_t token = TD_MAX(0, keys.first - start); token < end; token++) {
            if (fetches)
                fetch_lines(panels, s->ahead, &fetched);
            add_products(rows, panels, sums, weights, values, token);
        }
    }
    if (fetches)
        s->ahead->fetched = fetched;
    EACH_SUM(td_vec_store(RESULT, sums[row][panel][v]));
#undef RESULT
}

TD_INLINE void mix_values(int rows, const strip *s, key_range keys, bool fetches) {
    const int64_t width = td_round_up(s->group->layer->value_width, TD_PANEL_WIDTH);
    const int64_t step = (int64_t)panels_for(rows) * TD_PANEL_WIDTH;
    int64_t column = 0;
    for (; column + step <= width; column += step)
        mix_columns(rows, panels_for(rows), s, keys, column, fetches);
    for (; column < width; column += TD_PANEL_WIDTH)
        mix_columns(rows, 1, s, keys, column, fetches);
}

/* ---- A copy of both products for each number of rows ---- */

#define EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#define DEFINE_ONE(name, rows, product)                                                            \
    static void name##_##rows(const strip *s, key_range keys) {                                    \
        if (s->ahead)                                                                              \
            product(TD_MIN(rows, STRIP_ROWS), s, keys, true);                                      \
        else                                                                                       \
            product(TD_MIN(rows, STRIP_ROWS), s, keys, false);                                     \
    }
#define DEFINE(rows) DEFINE_ONE(score, rows, score_keys) DEFINE_ONE(mix, rows, mix_values)
EACH_HEIGHT(DEFINE)
#undef DEFINE

static const struct {
    void (*score)(const strip *s, key_range keys);
    void (*mix)(const strip *s, key_range keys);
} by_height[] = {
#define ROW(rows) [rows] = {score_##rows, mix_##rows},
    EACH_HEIGHT(ROW)
#undef ROW
};

/* ---- A segment ---- */

static key_range visible_keys(const td_query *query, int64_t start) {
    const int64_t first = TD_MIN(TD_MAX(query->first - start, 0), TD_SEGMENT_KEYS);
    return (key_range){first, TD_MAX(first, TD_MIN(query->end - start, TD_SEGMENT_KEYS))};
}

static void mix_one_row(strip s, int row, int64_t first, int64_t end) {
    s.scores += row;
    s.results += row;
    s.ahead = NULL;
    if (first < end)
        mix_1(&s, (key_range){first, end});
}

/* The keys that all the rows see are mixed together, and those before and after them row by row. */
static void attend_strip(const strip *s, int rows, int64_t start) {
    const td_cached_layer *layer = s->group->layer;
    key_range visible[STRIP_ROWS], any = {TD_SEGMENT_KEYS, 0}, all = {0, TD_SEGMENT_KEYS};
    for (int row = 0; row < rows; row++) {
        const key_range keys = visible[row] = visible_keys(&s->queries[row], start);
        all = (key_range){TD_MAX(all.first, keys.first), TD_MIN(all.end, keys.end)};
        if (keys.first < keys.end)
            any = (key_range){TD_MIN(any.first, keys.first), TD_MAX(any.end, keys.end)};
    }
    all.end = TD_MAX(all.first, all.end);
    by_height[rows].score(s, any);
    for (int row = 0; row < rows; row++) {
        const td_query *query = &s->queries[row];
        const key_range keys = visible[row];
        const float *bias = query->bias && keys.first < keys.end
                                ? query->bias + (start + keys.first - query->first)
                                : NULL;
        s->results[row]->greatest =
            finish_scores(layer, s->scores[row] + keys.first, bias, keys.end - keys.first);
    }
    for (int row = 0; row < rows; row++) {
        exponentiate(s->scores[row], visible[row], s->results[row]);
        for (int64_t i = 0; i < td_round_up(layer->value_width, TD_PANEL_WIDTH); i += TD_LANES)
            td_vec_store(s->results[row]->mixed + i, td_vec_zero());
        mix_one_row(*s, row, visible[row].first, TD_MIN(visible[row].end, all.first));
    }
    if (all.first < all.end)
        by_height[rows].mix(s, all);
    for (int row = 0; row < rows; row++)
        mix_one_row(*s, row, all.end, visible[row].end);
}

static void attend(const td_query_group *group, int64_t segment, const td_next_segment *next,
                   td_partial_attention *const *results) {
    _Alignas(TD_ALIGNMENT) segment_scores scores[STRIP_ROWS];
    const int64_t start = segment * TD_SEGMENT_KEYS;
    prefetching ahead = {0};
    for (int64_t i = 0; next && i < SEGMENT_BLOCKS; i++)
        ahead.blocks[i] =
            (uintptr_t)(next->blocks[TD_MIN(i, next->block_count - 1)] + next->head_offset);
    const int step = (int)td_even_part(group->count, STRIP_ROWS, 1);
    for (int row = 0; row < group->count; row += step) {
        const strip s = {
            group,         group->blocks + (start / TD_BLOCK_TOKENS), group->queries + row, scores,
            results + row, row == 0 && next ? &ahead : NULL};
        attend_strip(&s, TD_MIN(step, group->count - row), start);
    }
}

/* A part with no weight changes nothing, so a query's bits do not depend on whether it is merged.
 */
static void merge(td_partial_attention *total, const td_partial_attention *next, int64_t width) {
    if (next->sum == 0)
        return;
    const float greatest = TD_MAX(total->greatest, next->greatest);
    const td_vec old = td_vec_exp_nonpositive(td_vec_splat(total->greatest - origin(greatest)));
    const td_vec new = td_vec_exp_nonpositive(td_vec_splat(next->greatest - origin(greatest)));
    total->greatest = greatest;
    total->sum = td_vec_fma(td_vec_splat(total->sum), old, next->sum * new)[0];
    for (int64_t i = 0; i < width; i += TD_LANES)
        td_vec_store(total->mixed + i, td_vec_fma(td_vec_load(total->mixed + i), old,
                                                  td_vec_load(next->mixed + i) * new));
}

const td_cached_attention_routines TD_VARIANT(td_cached_attention_loops) = {attend, merge};
