/* TiledAttention, the internal op that computes, for each member of a batch,
 *
 *     Y = softmax(scale * Q K' + mask) V
 *
 * without ever holding all the scores, as FlashAttention does. Its operands are strided
 * (compute/ops/common/loops.h).
 *
 * Its second output, `statistics`, is float32 [batch, queries, 2]: each row's greatest score, and
 * the reciprocal of its sum of exponentials, which is 0 for a row that the guard made zero.
 * AttentionGradient takes the same inputs and attributes, and then Y, `statistics` and Y's
 * gradient, and gives those of Q, K and V. */
#pragma once

#include "compute/ops/common/loops.h"

enum { TD_QUERIES, TD_KEYS, TD_KEY_WIDTH, TD_VALUE_WIDTH, TD_ATTENTION_LOOPS };

/* The inputs, and then Y, which is TD_ATTENDED. Two masks are optional: TD_MASK is added to the
 * scores, and TD_CHOICE is a bool that says which scores to replace, as masked_fill does. */
enum { TD_Q, TD_K, TD_V, TD_MASK, TD_CHOICE, TD_ATTENDED };
#define TD_ATTENTION_INPUTS TD_ATTENDED

/* The further inputs of AttentionGradient. */
enum { TD_STATISTICS = TD_ATTENDED + 1, TD_ATTENDED_GRADIENT };

/* The widest head that the tiled ops take. */
#define TD_MAX_HEAD_WIDTH 256

/* Beyond any distance between a query and a key. */
#define TD_NO_WINDOW (4 * TD_MAX_ELEMENTS)

/* A guard gives zeros for a row of weights that softmax would make NaN: for no such row, for one
 * whose keys are all hidden, or for any. */
typedef enum { TD_GUARD_NONE, TD_GUARD_HIDDEN_ROWS, TD_GUARD_ALL } td_guard;

typedef struct {
    td_loops loops;
    double scale;

    /* A score whose TD_CHOICE is `fill_where` becomes `fill`, before the mask is added unless it
     * `fills_last`. */
    double fill;
    bool fill_where, fills_last;

    /* Query i sees key j only if j - i lies in [earliest, latest]. */
    int64_t earliest, latest;

    td_guard guard;
} td_attention_geometry;

typedef struct {
    td_value *inputs[TD_ATTENTION_INPUTS];
    td_attention_geometry geometry;
    td_shape shape; /* of Y, which the loops cover exactly */
} td_attention;

td_attention_geometry td_attention_read(const td_attr *attrs);
td_attention td_attention_of(const td_node *node);

/* Whether the strides and sizes suit the tiled op. */
bool td_attention_is_regular(const td_loops *loops);

/* The same, and whether the target supports the node. */
bool td_attention_can_tile(td_builder *builder, const td_attention *attention);

/* Emits a TiledAttention; `outputs` gets both of its outputs. */
void td_emit_attention(td_builder *builder, const td_attention *attention, td_value *outputs[2]);

/* The same in plain ops, a stage at a time. All but the last give [batch..., queries, keys]. */
td_value *td_attention_scores(td_builder *builder, const td_attention *attention);
td_value *td_attention_masked(td_builder *builder, const td_attention *attention, td_value *scores);
td_value *td_attention_weights(td_builder *builder, const td_attention *attention,
                               td_value *masked);
td_value *td_attention_mix(td_builder *builder, const td_attention *attention, td_value *weights);

/* `scores`, with minus infinity where `distances` is outside [earliest, latest]. */
td_value *td_within_window(td_builder *builder, td_value *scores, td_value *distances,
                           int64_t earliest, int64_t latest);

/* The int64 [queries, keys] of j - i. */
td_value *td_key_distances(td_builder *builder, int64_t queries, int64_t keys);
