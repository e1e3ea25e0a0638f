/* The ops that tell a transformer where its tokens are: RotaryEmbedding, Qwen's MRotaryEmbedding,
 * and T5's RelativePositionBias. */
#include "compute/ops/contrib/contrib.h"
#include "compute/ops/nn/attention.h"

#include <math.h>

enum { INPUT, POSITION_IDS, COS_CACHE, SIN_CACHE };

/* A single id is that of the first token, and the others count on from it. */
static td_value *positions_of(td_builder *builder, const td_node *node) {
    const td_shape *x = &node->inputs[INPUT]->shape, *ids = &node->inputs[POSITION_IDS]->shape;
    const int64_t rows = node->inputs[COS_CACHE]->shape.sizes[0], length = x->sizes[x->rank - 2];
    if (ids->rank > 1)
        return td_input_in_range(builder, node, POSITION_IDS, 0, rows - 1);
    td_scalar_input(builder, node, POSITION_IDS);
    td_value *first = td_input_in_range(builder, node, POSITION_IDS, 0, rows - length);
    return TD_OP(builder, "Add", td_along(builder, td_arange(builder, length), 1, 2), first);
}

/* Without num_heads, a head is as wide as the caches say. */
static int64_t heads_of(td_builder *builder, const td_node *node) {
    const td_shape *x = &node->inputs[INPUT]->shape;
    const int64_t heads = td_attr_int(node->attrs, "num_heads");
    if (heads > 0 || x->rank == 4)
        return heads;
    TD_REQUIRE(builder, td_attr_int(node->attrs, "rotary_embedding_dim") == 0,
               "rotary_embedding_dim needs num_heads");
    return TD_MAX(1, x->sizes[2] / TD_MAX(1, 2 * node->inputs[COS_CACHE]->shape.sizes[1]));
}

/* A cache may have columns for half a head, though less of the head is rotated. ONNX Runtime then
 * reads its first elements as narrower rows, and not the first columns of each row. */
static td_value *narrowed_cache(td_builder *builder, const td_node *node, int position) {
    const td_shape *x = &node->inputs[INPUT]->shape;
    td_value *cache = node->inputs[position];
    const int64_t rows = cache->shape.sizes[0], columns = cache->shape.sizes[1];
    const int64_t pairs = td_attr_int(node->attrs, "rotary_embedding_dim") / 2;
    const int64_t width = x->rank == 4 ? x->sizes[3] : x->sizes[2] / heads_of(builder, node);
    if (pairs == 0 || pairs >= columns || columns != width / 2)
        return cache;
    return td_first_elements(builder, cache, TD_SHAPE(rows, pairs));
}

static void expand_rotary(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    td_require_rank(builder, node, INPUT, in[INPUT]->shape.rank == 4 ? 4 : 3);
    td_require_rank(builder, node, COS_CACHE, 2);
    td_require_shape(builder, node, SIN_CACHE, in[COS_CACHE]->shape);
    td_value *cosines = narrowed_cache(builder, node, COS_CACHE);
    td_value *sines = narrowed_cache(builder, node, SIN_CACHE);
    const td_attr *attrs =
        TD_ATTRS(TD_INT("num_heads", heads_of(builder, node)),
                 TD_INT("interleaved", td_attr_int(node->attrs, "interleaved")),
                 TD_INT("rotary_embedding_dim", td_attr_int(node->attrs, "rotary_embedding_dim")));
    outputs[0] = TD_OP_WITH(builder, "RotaryEmbedding", attrs, in[INPUT], cosines, sines,
                            positions_of(builder, node));
}

/* In MRotaryEmbedding a token has three positions. Each pair of a head is rotated by one of them.
 */
enum { TIME, HEIGHT, WIDTH, POSITION_COUNT };

/* For each pair, which of the three it takes. mrope_section says how many pairs each has. Those lie
 * in three runs, or take turns if mrope_layout is 1. Then TIME gets the turns that the others have
 * no pairs left for. */
static td_value *position_of_pairs(td_builder *builder, const td_node *node, int64_t pairs) {
    const td_ints sections = td_attr_ints(node->attrs, "mrope_section");
    TD_REQUIRE(builder, sections.count == POSITION_COUNT, "mrope_section needs three sizes");
    int64_t sum = 0;
    for (int i = TIME; i <= WIDTH; i++)
        sum += TD_MIN(sections.items[i], TD_MAX_ELEMENTS + 1);
    TD_REQUIRE_SIZES(builder, sum == pairs, TD_SIZES(sum, pairs),
                     "mrope_section has %" PRId64 " pairs, but the caches have %" PRId64, sum,
                     pairs);
    const bool takes_turns = td_attr_int(node->attrs, "mrope_layout");
    td_value *places = td_arange(builder, pairs);
    if (takes_turns) {
        td_value *turn = td_with_number(builder, "Mod", places, POSITION_COUNT);
        td_value *round = td_with_number(builder, "Div", places, POSITION_COUNT);
        td_value *rounds =
            TD_OP(builder, "Gather", td_int_list(builder, sections.items, sections.count), turn);
        return TD_OP(builder, "Where", TD_OP(builder, "Less", round, rounds), turn,
                     td_scalar(builder, TD_INT64, TIME));
    }
    td_value *runs[POSITION_COUNT];
    for (int i = TIME; i <= WIDTH; i++)
        runs[i] = td_filled(builder, TD_INT64, TD_SHAPE(sections.items[i]), i);
    return td_concat(builder, 0, runs, POSITION_COUNT);
}

static void expand_multimodal_rotary(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *const *in = node->inputs;
    const td_shape *x = &in[INPUT]->shape, *cache = &in[COS_CACHE]->shape;
    td_require_rank(builder, node, INPUT, x->rank == 4 ? 4 : 3);
    td_require_rank(builder, node, COS_CACHE, 2);
    td_require_shape(builder, node, SIN_CACHE, *cache);
    const int64_t batch = x->sizes[0], length = x->sizes[x->rank - 2], pairs = cache->sizes[1];
    td_require_shape(builder, node, POSITION_IDS, TD_SHAPE(POSITION_COUNT, batch, length));
    td_value *ids = td_input_in_range(builder, node, POSITION_IDS, 0, cache->sizes[0] - 1);
    td_value *choices = td_along(builder, position_of_pairs(builder, node, pairs), 3, 4);
    choices = td_broadcast_to(builder, choices,
                              td_checked_shape(builder, TD_SHAPE(1, batch, length, pairs)));

    td_value *inputs[3] = {td_widen_half(builder, in[INPUT])};
    for (int i = 0; i < 2; i++) {
        td_value *all = td_widen_half(builder, TD_OP(builder, "Gather", in[COS_CACHE + i], ids));
        td_value *chosen = td_reshape(builder, TD_OP(builder, "GatherElements", all, choices),
                                      TD_SHAPE(batch, length, pairs));
        inputs[1 + i] = td_times(builder, chosen, td_attr_float(node->attrs, "scale"));
    }
    const td_attr *attrs =
        td_attrs_without(builder, node, "mrope_section|mrope_layout|scale|is_packed_batching");
    td_value *y = td_emit(builder, "RotaryEmbedding", attrs, inputs, TD_COUNT_OF(inputs));
    outputs[0] = td_cast(builder, y, in[INPUT]->dtype);
}

/* Half of the buckets hold one distance each. The others grow logarithmically, up to
 * `max_distance`. The steps are T5's own, in float32, so that its boundaries round alike. */
static td_value *buckets_of(td_builder *builder, td_value *distances, int64_t buckets,
                            int64_t max_distance) {
    const int64_t exact = buckets / 2;
    TD_REQUIRE_SIZES(builder, exact > 0 && max_distance > exact, TD_SIZES(buckets, max_distance),
                     "%" PRId64 " buckets do not suit a max_distance of %" PRId64, buckets,
                     max_distance);
    td_value *far = td_with_number(builder, "Max", distances, (double)exact);
    far = td_with_number(builder, "Div", td_cast(builder, far, TD_FLOAT32), (double)exact);
    far = td_with_number(builder, "Div", TD_OP(builder, "Log", far),
                         log((double)max_distance / (double)exact));
    far = td_cast(builder, td_times(builder, far, (double)(buckets - exact)), TD_INT64);
    td_value *near = td_with_number(builder, "Min", distances, (double)exact);
    return td_with_number(builder, "Min", TD_OP(builder, "Add", near, far), (double)(buckets - 1));
}

/* The table is declared as [buckets, heads], but its elements lie as [heads, buckets]. */
static void expand_relative_bias(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { BIAS_TABLE, QUERY_LENGTH, KEY_LENGTH };
    td_value *table = node->inputs[BIAS_TABLE];
    td_require_rank(builder, node, BIAS_TABLE, 2);
    const int64_t buckets = table->shape.sizes[0], heads = table->shape.sizes[1];
    const td_shape shape = td_checked_shape(
        builder, TD_SHAPE(1, heads, td_sizing_int_or(builder, node, QUERY_LENGTH, 0),
                          td_sizing_int_or(builder, node, KEY_LENGTH, 0)));
    const int64_t max_distance = td_attr_int(node->attrs, "max_distance");
    td_value *ahead = td_key_distances(builder, shape.sizes[2], shape.sizes[3]), *ids = NULL;
    if (td_attr_int(node->attrs, "is_bidirectional")) {
        const int64_t half = buckets / 2;
        td_value *side = td_times(builder, td_clip(builder, ahead, 0, 1), (double)half);
        ids = TD_OP(builder, "Add", side,
                    buckets_of(builder, TD_OP(builder, "Abs", ahead), half, max_distance));
    } else {
        td_value *behind = td_with_number(builder, "Max", TD_OP(builder, "Neg", ahead), 0);
        ids = buckets_of(builder, behind, buckets, max_distance);
    }
    td_value *bias = TD_OP_WITH(builder, "Gather", TD_ATTRS(TD_INT("axis", 1)),
                                td_reshape(builder, table, TD_SHAPE(heads, buckets)), ids);
    outputs[0] = td_reshape(builder, bias, shape);
}

/* ONNX Runtime declares a scale for RotaryEmbedding, but its kernels do not apply it. */
static td_status check_rotary(const td_node *node, td_error *error) {
    if (td_attr_float(node->attrs, "scale") != 1)
        return TD_FAIL(error, TD_UNSUPPORTED, "a scale other than 1 is not supported");
    return td_refuse_lacking(node, error);
}

// clang-format off
#define ROTARY_INPUTS                                                                              \
    .inputs = {{"input", TD_FLOATS}, {"position_ids", TD_INDICES},                                 \
               {"cos_cache", TD_FLOATS, TD_SAME_DTYPE}, {"sin_cache", TD_FLOATS, TD_SAME_DTYPE}}
#define ROTARY_ATTRS                                                                               \
    {TD_INT("interleaved", 0), .range = TD_FLAG},                                                  \
    {TD_INT("num_heads", 0), .range = TD_NOT_NEGATIVE},                                            \
    {TD_INT("rotary_embedding_dim", 0), .range = TD_NOT_NEGATIVE},                                 \
    {TD_FLOAT("scale", 1)}, {TD_INT("is_packed_batching", 0)}
// clang-format on

static const td_op ops[] = {
    {"com.microsoft.RotaryEmbedding", ROTARY_INPUTS, .outputs = {{"output"}},
     .attrs = {ROTARY_ATTRS}, .check = check_rotary, .expand = expand_rotary,
     .details = "is_packed_batching"},
    {"com.microsoft.MRotaryEmbedding", ROTARY_INPUTS, .outputs = {{"output"}},
     .attrs = {ROTARY_ATTRS,
               {TD_REQUIRED_ATTR("mrope_section", TD_ATTR_INTS), TD_NOT_NEGATIVE},
               {TD_INT("mrope_layout", 0), .range = TD_FLAG}},
     .expand = expand_multimodal_rotary, TD_LACKS("is_packed_batching")},
    {"com.microsoft.RelativePositionBias",
     .inputs = {{"bias_table", TD_FLOATS},
                {"query_length", TD_INDICES, TD_SIZING},
                {"key_length", TD_INDICES, TD_SIZING}},
     .outputs = {{"output"}},
     .attrs = {{TD_REQUIRED_ATTR("max_distance", TD_ATTR_INT), TD_POSITIVE},
               {TD_INT("is_bidirectional", 0), .range = TD_FLAG}},
     .expand = expand_relative_bias},
};
TD_REGISTER_OPS(ops);
