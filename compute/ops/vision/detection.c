/* The ops that are particular to object detectors. RoiAlign expands into RegionPool (detection.h).
 * NonMaxSuppression runs on the host: for each image and class it pops boxes from a heap by falling
 * score, and keeps each that does not overlap a kept one too much. */
#include "compute/ops/vision/detection.h"

#include "compute/core/call.h"
#include "compute/ops/common/expansion.h"
#include "compute/ops/shape/ranking.h"
#include "compute/ops/vision/window.h"

#define SCORES_PER_POLL 16384

enum { X, ROIS, BATCH_INDICES, LIKE };

static void expand_roi_align(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X];
    td_require_rank(builder, node, X, 4);
    td_require_rank(builder, node, ROIS, 2);
    int64_t regions = node->inputs[ROIS]->shape.sizes[0];
    td_require_shape(builder, node, ROIS, TD_SHAPE(regions, 4));
    td_require_shape(builder, node, BATCH_INDICES, TD_SHAPE(regions));
    TD_REQUIRE(builder, td_shape_product(&x->shape, 2, 4) > 0,
               "an image of 0 pixels cannot be sampled");
    if (td_attr_int(node->attrs, "sampling_ratio") > TD_MAX_SAMPLING_RATIO)
        td_build_fail(builder, TD_UNSUPPORTED, "a sampling_ratio above %d is not supported",
                      TD_MAX_SAMPLING_RATIO);
    td_dtype working = td_working_dtype(x->dtype);
    td_value *pooled = TD_OP_WITH(
        builder, "RegionPool", node->attrs, td_channels_last(builder, td_cast(builder, x, working)),
        td_cast(builder, node->inputs[ROIS], working), node->inputs[BATCH_INDICES]);
    outputs[0] = td_cast(builder, td_channels_first(builder, pooled), x->dtype);
}

static td_status region_pool_shape(td_call *call) {
    const td_tensor *x = td_input(call, X);
    td_set_output(call, 0, x->dtype,
                  &TD_SHAPE(td_input(call, ROIS)->shape.sizes[0],
                            td_attr_int(call->attrs, "output_height"),
                            td_attr_int(call->attrs, "output_width"), x->shape.sizes[3]));
    return TD_OK;
}

static td_status region_spread_shape(td_call *call) {
    td_set_output(call, 0, td_input(call, X)->dtype, &td_input(call, LIKE)->shape);
    return TD_OK;
}

static void region_pool_gradient(td_builder *builder, const td_node *node,
                                 td_value *const *gradients, td_value **input_gradients) {
    if (!td_attr_is(node->attrs, "mode", "avg"))
        td_build_fail(builder, TD_UNSUPPORTED, "RoiAlign has a gradient only in the mode avg");
    input_gradients[X] =
        TD_OP_WITH(builder, "RegionSpread", node->attrs, gradients[0], node->inputs[ROIS],
                   node->inputs[BATCH_INDICES], node->inputs[X]);
}

typedef struct {
    float low[2], high[2], area;
} box;

typedef struct {
    bool by_centre, has_min_score;
    int64_t max_per_class;
    float max_overlap, min_score;
    td_ranking candidates; /* with room for all of an image */
    box *kept;
    int64_t *selected; /* (image, class, box) for each */
    int64_t selected_count;
} suppression;

static box box_of(const suppression *s, const float *numbers) {
    box result = {.area = 1};
    for (int axis = 0; axis < 2; axis++) {
        float a = numbers[axis], b = numbers[axis + 2];
        result.low[axis] = s->by_centre ? a - (b / 2) : TD_MIN(a, b);
        result.high[axis] = s->by_centre ? a + (b / 2) : TD_MAX(a, b);
        result.area *= result.high[axis] - result.low[axis];
    }
    return result;
}

static bool overlaps(const box *a, const box *b, float most) {
    float width = TD_MIN(a->high[0], b->high[0]) - TD_MAX(a->low[0], b->low[0]);
    float height = TD_MIN(a->high[1], b->high[1]) - TD_MAX(a->low[1], b->low[1]);
    return width > 0 && height > 0 &&
           width * height / (a->area + b->area - (width * height)) > most;
}

/* The best is at the heap's top. Indices are negated, so that the first wins a tie. */
static td_status rank_candidates(suppression *s, const float *scores, int64_t count) {
    td_ranking *heap = &s->candidates;
    heap->count = 0;
    for (int64_t i = 0; i < count; i++) {
        if (i % SCORES_PER_POLL == 0)
            TD_TRY(td_job_poll(heap->job));
        if (s->has_min_score ? scores[i] > s->min_score : !isnan(scores[i])) {
            td_ranked *entry = &heap->entries[heap->count++];
            td_sort_keys(&entry->key, &scores[i], TD_FLOAT32, 1);
            entry->index = -i;
        }
    }
    return td_ranking_heap(heap);
}

static td_status select_of_class(suppression *s, const float *numbers, const float *scores,
                                 int64_t count, int64_t image, int64_t class) {
    td_ranking *heap = &s->candidates;
    TD_TRY(rank_candidates(s, scores, count));
    for (int64_t kept = 0; heap->count > 0 && kept < s->max_per_class;) {
        int64_t index = -heap->entries[0].index, rival = 0;
        heap->count--;
        TD_TRY(td_ranking_replace_top(heap, heap->entries[heap->count]));
        box best = box_of(s, numbers + (4 * index));
        while (rival < kept && !overlaps(&s->kept[rival], &best, s->max_overlap))
            rival++;
        TD_TRY(td_ranking_spend(heap, rival));
        if (rival < kept)
            continue;
        s->kept[kept++] = best;
        int64_t *row = s->selected + (3 * s->selected_count);
        s->selected_count++;
        row[0] = image;
        row[1] = class;
        row[2] = index;
    }
    return TD_OK;
}

enum { BOXES, SCORES, MAX_PER_CLASS, MAX_OVERLAP, MIN_SCORE };

static td_status read_suppression(td_call *call, suppression *s) {
    const td_shape *boxes = &td_input(call, BOXES)->shape, *scores = &td_input(call, SCORES)->shape;
    if (boxes->rank != 3 || scores->rank != 3 ||
        !td_shape_equal(boxes, &TD_SHAPE(scores->sizes[0], scores->sizes[2], 4)))
        return TD_REFUSE_SIZES(call, TD_SIZES(td_shape_sum(boxes), td_shape_sum(scores)),
                               "boxes %s and scores %s must be [images,n,4] and [images,classes,n]",
                               td_shape_text(boxes).text, td_shape_text(scores).text);
    double limits[MIN_SCORE + 1] = {0};
    bool is_given[MIN_SCORE + 1] = {0};
    for (size_t i = MAX_PER_CLASS; i <= MIN_SCORE; i++) {
        const td_tensor *limit = td_input(call, i);
        if (limit && td_tensor_count(limit) > 1)
            return TD_REFUSE_SIZES(call, TD_SIZES(td_tensor_count(limit)),
                                   "%s has %" PRId64 " elements and needs one",
                                   call->op->inputs[i].name, td_tensor_count(limit));
        is_given[i] = limit && td_tensor_count(limit) == 1;
        limits[i] = is_given[i] ? td_tensor_double(limit, 0) : 0;
    }
    if (!(limits[MAX_OVERLAP] >= 0 && limits[MAX_OVERLAP] <= 1))
        return TD_REFUSE(call, "iou_threshold is %g and must be in [0, 1]", limits[MAX_OVERLAP]);
    *s = (suppression){
        .candidates = {.job = call->job},
        .by_centre = td_attr_int(call->attrs, "center_point_box"),
        .has_min_score = is_given[MIN_SCORE],
        .max_per_class = (int64_t)fmin(fmax(limits[MAX_PER_CLASS], 0), (double)boxes->sizes[1]),
        .max_overlap = (float)limits[MAX_OVERLAP],
        .min_score = (float)limits[MIN_SCORE],
    };
    return TD_OK;
}

static td_status select_boxes(td_call *call, suppression *s) {
    const td_tensor *boxes = td_input(call, BOXES), *scores = td_input(call, SCORES);
    int64_t classes = scores->shape.sizes[1], count = scores->shape.sizes[2];
    int64_t lists = s->max_per_class > 0 ? scores->shape.sizes[0] * classes : 0;
    td_account *account = call->job->account;
    size_t room = lists ? (size_t)count : 0, most = lists ? (size_t)s->max_per_class : 0;
    s->candidates.entries = td_alloc(account, room * sizeof(td_ranked), call->error);
    if (!s->candidates.entries)
        return TD_RESOURCE_EXHAUSTED;
    s->kept = td_alloc(account, most * sizeof(box), call->error);
    if (!s->kept)
        return TD_RESOURCE_EXHAUSTED;
    s->selected = td_alloc(account, (size_t)lists * most * 3 * sizeof(int64_t), call->error);
    if (!s->selected)
        return TD_RESOURCE_EXHAUSTED;
    for (int64_t list = 0; list < lists; list++)
        TD_TRY(select_of_class(s, (const float *)boxes->data + (list / classes * count * 4),
                               (const float *)scores->data + (list * count), count, list / classes,
                               list % classes));
    td_tensor *result;
    TD_TRY(td_tensor_from_data(call->job, TD_INT64, &TD_SHAPE(s->selected_count, 3), s->selected,
                               &result));
    td_give_output(call, 0, result);
    return TD_OK;
}

static td_status run_non_max_suppression(td_call *call) {
    suppression s;
    TD_TRY(read_suppression(call, &s));
    td_status status = select_boxes(call, &s);
    td_free(s.candidates.entries);
    td_free(s.kept);
    td_free(s.selected);
    return status;
}

// clang-format off
#define REGION_INPUTS                                                                              \
    {"X", TD_FLOATS},                                                                              \
    {"rois", TD_FLOATS, TD_SAME_DTYPE | TD_NO_GRADIENT},                                           \
    {"batch_indices", TD_INDICES}
#define REGION_ATTRS                                                                               \
    {TD_STRING("coordinate_transformation_mode", "half_pixel"),                                    \
     .choices = "half_pixel|output_half_pixel"},                                                   \
    {TD_STRING("mode", "avg"), .choices = "avg|max"},                                              \
    {TD_INT("output_height", 1), .range = TD_POSITIVE},                                            \
    {TD_INT("output_width", 1), .range = TD_POSITIVE},                                             \
    {TD_INT("sampling_ratio", 0), .range = TD_NOT_NEGATIVE},                                       \
    {TD_FLOAT("spatial_scale", 1)}
// clang-format on

static const td_op ops[] = {
    {"RoiAlign", .inputs = {REGION_INPUTS}, .outputs = {{"Y"}}, .attrs = {REGION_ATTRS},
     .expand = expand_roi_align},
    {"RegionPool", .inputs = {REGION_INPUTS}, .outputs = {{"Y"}}, .attrs = {REGION_ATTRS},
     .flags = TD_OP_INTERNAL, .shape = region_pool_shape, .gradient = region_pool_gradient},
    {"RegionSpread", .inputs = {REGION_INPUTS, {"like", .flags = TD_SHAPE_ONLY}},
     .outputs = {{"Y"}}, .attrs = {REGION_ATTRS}, .flags = TD_OP_INTERNAL,
     .shape = region_spread_shape},
    {"NonMaxSuppression",
     .inputs = {{"boxes", TD_ONLY(TD_FLOAT32)},
                {"scores", TD_ONLY(TD_FLOAT32)},
                {"max_output_boxes_per_class", TD_INDICES, TD_OPTIONAL},
                {"iou_threshold", TD_FLOATS, TD_OPTIONAL},
                {"score_threshold", TD_FLOATS, TD_OPTIONAL}},
     .outputs = {{"selected_indices"}},
     .attrs = {{TD_INT("center_point_box", 0), .range = TD_FLAG}}, .run = run_non_max_suppression},
};
TD_REGISTER_OPS(ops);
