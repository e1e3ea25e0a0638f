#include "compute/cpu/vector/attention.h"

#include "compute/cpu/vector/functions.h"

/* A mask this low leaves a key no weight, as long as the query sees another. */
#define HIDDEN (-1e30F)

TD_INLINE td_vec load(const float *from, int count) {
    return count == TD_LANES ? td_vec_load(from) : td_vec_load_part(from, count);
}

TD_INLINE td_ivec is_filled(const td_score_block *b, int64_t row, int64_t key, int count) {
    typedef uint8_t bytes __attribute__((vector_size(TD_LANES)));
    const uint8_t *from = b->choice + (row * b->choice_stride) + (key * b->choice_step);
    bytes chosen = {0};
    if (b->choice_step == 0)
        chosen += *from;
    else if (count == TD_LANES)
        memcpy(&chosen, from, TD_LANES);
    else
        memcpy(&chosen, from, (size_t)count);
    return __builtin_convertvector(chosen, td_ivec) == (int32_t)b->fill_where;
}

/* Scales and masks `count` scores. */
TD_INLINE td_vec apply_masks(const td_score_block *b, bool has_choice, int64_t row, int64_t key,
                             int count, td_vec score) {
    td_vec term = td_vec_zero();
    if (b->mask) {
        const float *mask = b->mask + (row * b->mask_stride);
        term = b->mask_step ? load(mask + key, count) : td_vec_splat(*mask);
    }
    score = td_vec_fma(score, td_vec_splat(b->scale), term);
    if (!has_choice)
        return score;
    td_vec fill = b->fills_last ? td_vec_splat(b->fill) : b->fill + term;
    return td_vec_select(is_filled(b, row, key, count), fill, score);
}

TD_INLINE td_vec masked(const td_score_block *b, bool has_choice, int64_t row, int64_t key,
                        int count) {
    return apply_masks(b, has_choice, row, key, count,
                       td_vec_load(b->scores + (row * b->stride) + key));
}

TD_INLINE bool any_is_visible(const td_score_block *b, int64_t row, int64_t key, int count) {
    td_vec term = apply_masks(b, b->choice != NULL, row, key, count, td_vec_zero());
    return td_vec_any(~(term <= HIDDEN) & (td_vec_lane_numbers() < count));
}

static int64_t end_of_visible(const td_score_block *block, int64_t row, int64_t first,
                              int64_t end) {
    const td_score_block b = *block;
    while (end - first >= TD_LANES && !any_is_visible(&b, row, end - TD_LANES, TD_LANES))
        end -= TD_LANES;
    while (end > first && !any_is_visible(&b, row, end - 1, 1))
        end--;
    return end;
}

/* Masks a row in place, up to a whole vector, and returns its greatest scores, lane by lane. */
TD_INLINE td_vec mask_row(const td_score_block *b, bool has_choice, int64_t row) {
    const td_vec hidden = td_vec_splat(-INFINITY);
    const int64_t first = TD_MAX(0, TD_MIN(b->keys, b->earliest + row));
    const int64_t end = TD_MAX(0, TD_MIN(b->keys, b->latest + row + 1));
    float *scores = b->scores + (row * b->stride);
    td_vec greatest = hidden;
    int64_t key = 0;
    for (; first == 0 && key + TD_LANES <= end; key += TD_LANES) {
        td_vec score = masked(b, has_choice, row, key, TD_LANES);
        td_vec_store(scores + key, score);
        greatest = td_vec_max(score, greatest);
    }
    for (; key < b->keys; key += TD_LANES) {
        td_ivec keys = td_vec_lane_numbers() + (int32_t)key;
        td_vec score = masked(b, has_choice, row, key, (int)TD_MIN(TD_LANES, b->keys - key));
        score = td_vec_select((keys >= (int32_t)first) & (keys < (int32_t)end), score, hidden);
        td_vec_store(scores + key, score);
        greatest = td_vec_max(score, greatest);
    }
    return greatest;
}

static void scale(float *to, const float *from, float factor, int64_t count) {
    int64_t i = 0;
    for (; i + TD_LANES <= count; i += TD_LANES)
        td_vec_store(to + i, td_vec_load(from + i) * factor);
    for (; i < count; i++)
        to[i] = from[i] * factor;
}

/* What to subtract from a row's scores. If it sees no key they are all minus infinity, and
 * subtracting that would make them NaN. */
TD_INLINE float origin(float greatest) {
    return greatest == -INFINITY ? 0 : greatest;
}

/* Each pass covers all the rows, so that one row's reduction overlaps the next row's work. */
static void exponentiate(const td_score_block *block, td_running_softmax *running, float *mixed,
                         int64_t width) {
    const td_score_block b = *block;
    float greatest[TD_SCORE_ROWS] = {0};
    for (int64_t row = 0; row < b.rows; row++) {
        td_vec lanes = b.choice ? mask_row(&b, true, row) : mask_row(&b, false, row);
        greatest[row] = td_vec_max_lanes(td_vec_max(lanes, td_vec_splat(running[row].greatest)));
    }
    for (int64_t row = 0; row < b.rows; row++) {
        float *scores = b.scores + (row * b.stride), offset = origin(greatest[row]);
        td_vec sums = td_vec_zero();
        for (int64_t key = 0; key < b.keys; key += TD_LANES) {
            td_vec weight = td_vec_exp_nonpositive(td_vec_load(scores + key) - offset);
            td_vec_store(scores + key, weight);
            sums += weight;
        }
        float sum = td_vec_sum_lanes(sums);
        if (mixed) {
            float decay = td_vec_exp_nonpositive(td_vec_splat(running[row].greatest - offset))[0];
            scale(mixed + (row * width), mixed + (row * width), decay, width);
            sum += running[row].sum * decay;
        }
        running[row] = (td_running_softmax){greatest[row], sum};
    }
}

static void differentiate(const td_score_block *block, int64_t row, const float *statistics,
                          float *slopes, const float *y, const float *dy, int64_t width) {
    const td_score_block b = *block;
    float *scores = b.scores + (row * b.stride);
    const float offset = origin(statistics[0]), reciprocal = statistics[1];
    if (reciprocal == 0) {
        memset(scores, 0, (size_t)b.keys * sizeof *scores);
        memset(slopes, 0, (size_t)b.keys * sizeof *slopes);
        return;
    }
    td_vec products = td_vec_zero();
    for (int64_t i = 0; i < width; i += TD_LANES) {
        int count = (int)TD_MIN(TD_LANES, width - i);
        products = td_vec_fma(load(y + i, count), load(dy + i, count), products);
    }
    const float mean_slope = td_vec_sum_lanes(products);
    if (b.choice)
        mask_row(&b, true, row);
    else
        mask_row(&b, false, row);
    for (int64_t key = 0; key < b.keys; key += TD_LANES) {
        td_vec weight = td_vec_exp_nonpositive(td_vec_load(scores + key) - offset) * reciprocal;
        td_vec slope = (td_vec_load(slopes + key) - mean_slope) * b.scale * weight;
        if (b.choice)
            slope =
                td_vec_keep(~is_filled(&b, row, key, (int)TD_MIN(TD_LANES, b.keys - key)), slope);
        td_vec_store(scores + key, weight);
        td_vec_store(slopes + key, slope);
    }
}

const td_attention_routines TD_VARIANT(td_attention_loops) = {exponentiate, end_of_visible, scale,
                                                              differentiate};
