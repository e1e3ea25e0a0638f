/* Ops that read an image between its pixels or by patches, or make the grids for that: GridSample,
 * AffineGrid, Col2Im and DeformConv.
 *
 * To sample, ordinary ops compute along each axis the few pixels near a coordinate and their
 * weights, called taps. Each combination of one tap for each axis is one pixel to read, and a Blend
 * (blend.c) sums those from the channels-last image. Since the weights are part of the graph,
 * gradients reach the coordinates too. */
#include "compute/ops/common/expansion.h"
#include "compute/ops/vision/window.h"

#define MAX_TAPS 4    /* along one axis */
#define MAX_READS 256 /* for one sample */
#define CUBIC_A (-0.75)

typedef enum { ZEROS, BORDER, REFLECT_AT_EDGES, REFLECT_AT_CENTRES } padding;

typedef struct {
    int taps; /* 1 for the nearest pixel, 2 for linear and 4 for cubic interpolation */
    padding outside;
} sampler;

/* One of the pixels along an axis that each sample reads. */
typedef struct {
    td_value *index, *weight;
} tap;

static td_value *reflect(td_builder *builder, td_value *index, int64_t size, bool at_edges) {
    double period = (double)TD_MAX(1, at_edges ? 2 * size : 2 * (size - 1));
    index = td_with_number(builder, "Mod", index, period);
    return TD_OP(builder, "Min", index, td_affine(builder, index, -1, period - at_edges));
}

static tap tap_at(td_builder *builder, td_value *place, td_value *weight, int64_t size,
                  padding outside) {
    td_value *index = td_cast(builder, place, TD_INT64);
    if (outside == REFLECT_AT_EDGES || outside == REFLECT_AT_CENTRES)
        return (tap){reflect(builder, index, size, outside == REFLECT_AT_EDGES), weight};
    td_value *clipped = td_clip(builder, index, 0, (double)size - 1);
    if (outside == ZEROS)
        weight = td_masked(builder, TD_OP(builder, "Equal", clipped, index), weight);
    return (tap){clipped, weight};
}

/* Keys' cubic, at a distance of at most 1 if `near`, and else between 1 and 2. */
static td_value *cubic(td_builder *builder, td_value *distance, bool near) {
    static const double coefficients[2][4] = {{CUBIC_A, -5 * CUBIC_A, 8 * CUBIC_A, -4 * CUBIC_A},
                                              {CUBIC_A + 2, -(CUBIC_A + 3), 0, 1}};
    const double *c = coefficients[near];
    td_value *sum = td_affine(builder, distance, c[0], c[1]);
    for (int i = 2; i < 4; i++)
        sum = td_affine(builder, TD_OP(builder, "Mul", sum, distance), 1, c[i]);
    return sum;
}

static void find_taps(td_builder *builder, sampler how, td_value *place, int64_t size, tap *taps) {
    if (how.taps == 1) {
        taps[0] = tap_at(builder, TD_OP(builder, "Round", place),
                         td_filled(builder, place->dtype, place->shape, 1), size, how.outside);
        return;
    }
    td_value *below = TD_OP(builder, "Floor", place);
    td_value *fraction = TD_OP(builder, "Sub", place, below);
    for (int i = 0; i < how.taps; i++) {
        int offset = i + 1 - (how.taps / 2);
        td_value *distance = offset > 0 ? td_affine(builder, fraction, -1, offset)
                                        : td_affine(builder, fraction, 1, -offset);
        td_value *weight = how.taps == 2 ? td_affine(builder, distance, -1, 1)
                                         : cubic(builder, distance, offset == 0 || offset == 1);
        taps[i] = tap_at(builder, td_affine(builder, below, 1, offset), weight, size, how.outside);
    }
}

/* Samples [N, C, spatial...] at `places`, an [N, count] of pixel coordinates for each spatial axis,
 * into [N, count, C]. */
static td_value *sample(td_builder *builder, sampler how, td_value *x, td_value *const *places,
                        int64_t count) {
    const td_shape shape = x->shape;
    int axes = shape.rank - 2, reads = 1;
    int64_t pixels = td_shape_product(&shape, 2, shape.rank);
    TD_REQUIRE(builder, pixels > 0, "an image of 0 pixels cannot be sampled");
    tap taps[TD_MAX_RANK][MAX_TAPS];
    for (int axis = 0; axis < axes; axis++) {
        reads *= how.taps;
        if (reads > MAX_READS)
            td_build_fail(builder, TD_UNSUPPORTED, "this mode supports only %d spatial axes", axis);
        find_taps(builder, how, places[axis], shape.sizes[axis + 2], taps[axis]);
    }
    td_value *rows = td_reshape(builder, td_channels_last(builder, x),
                                TD_SHAPE(shape.sizes[0] * pixels, shape.sizes[1]));
    td_value *images = td_along(builder, td_arange(builder, shape.sizes[0]), 0, 2);
    td_shape column = TD_SHAPE(shape.sizes[0] * count, 1);
    td_value **indices = td_build_alloc(builder, 2 * (size_t)reads, sizeof(td_value *));
    td_value **weights = indices + reads;
    for (int read = 0; read < reads; read++) {
        tap all = {images};
        for (int axis = 0, rest = read; axis < axes; axis++, rest /= how.taps) {
            const tap *one = &taps[axis][rest % how.taps];
            all.index = TD_OP(builder, "Add", one->index,
                              td_times(builder, all.index, (double)shape.sizes[axis + 2]));
            all.weight = all.weight ? TD_OP(builder, "Mul", all.weight, one->weight) : one->weight;
        }
        indices[read] = td_reshape(builder, all.index, column);
        weights[read] = td_reshape(builder, all.weight, column);
    }
    td_value *y = TD_OP_WITH(builder, "Blend", TD_ATTRS(TD_INT("axis", 0)), rows,
                             td_concat(builder, 1, indices, (size_t)reads),
                             td_concat(builder, 1, weights, (size_t)reads));
    return td_reshape(builder, y, TD_SHAPE(shape.sizes[0], count, shape.sizes[1]));
}

static sampler sampler_of(const td_attr *attrs) {
    sampler how = {.taps = 4, .outside = REFLECT_AT_EDGES};
    if (td_attr_is(attrs, "mode", "nearest"))
        how.taps = 1;
    else if (td_attr_is(attrs, "mode", "linear"))
        how.taps = 2;
    if (td_attr_is(attrs, "padding_mode", "zeros"))
        how.outside = ZEROS;
    else if (td_attr_is(attrs, "padding_mode", "border"))
        how.outside = BORDER;
    else if (td_attr_int(attrs, "align_corners"))
        how.outside = REFLECT_AT_CENTRES;
    return how;
}

static void expand_grid_sample(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[0], *grid = node->inputs[1];
    int rank = x->shape.rank, axes = rank - 2;
    TD_REQUIRE(builder, axes > 0, "X has rank %d and needs at least rank 3", rank);
    td_require_rank(builder, node, 1, rank);
    td_shape shape = grid->shape;
    shape.sizes[0] = x->shape.sizes[0];
    shape.sizes[rank - 1] = axes;
    td_require_shape(builder, node, 1, shape);

    bool corners = td_attr_int(node->attrs, "align_corners");
    sampler how = sampler_of(node->attrs);
    td_dtype dtype = x->dtype, working = td_working_dtype(dtype);
    td_shape flat = TD_SHAPE(shape.sizes[0], td_shape_product(&shape, 1, rank - 1));
    grid = td_cast(builder, grid, working);
    td_value *places[TD_MAX_RANK] = {0};
    for (int axis = 0; axis < axes; axis++) {
        /* The grid lists the innermost axis first, and spans [-1, 1] on each. */
        td_value *part = td_slice(builder, grid, rank - 1, axes - 1 - axis, axes - axis);
        td_value *from_edge = td_affine(builder, td_reshape(builder, part, flat), 1, 1);
        double size = (double)x->shape.sizes[axis + 2];
        places[axis] = td_affine(builder, from_edge, (size - corners) / 2, corners ? 0 : -0.5);
    }
    td_value *y = sample(builder, how, td_cast(builder, x, working), places, flat.sizes[1]);
    shape.sizes[rank - 1] = x->shape.sizes[1];
    outputs[0] = td_cast(builder, td_channels_first(builder, td_reshape(builder, y, shape)), dtype);
}

static void expand_affine_grid(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *theta = node->inputs[0];
    const td_tensor *size = node->inputs[1]->constant;
    int64_t count = td_tensor_count(size);
    TD_REQUIRE_SIZES(builder, count == 4 || count == 5, TD_SIZES(count),
                     "size has %" PRId64 " elements and needs 4 or 5", count);
    int axes = (int)count - 2;
    td_shape image = {axes + 1};
    for (int axis = 0; axis < axes; axis++)
        image.sizes[axis] = td_tensor_int(size, axis + 2);
    image.sizes[axes] = 1;
    int64_t batch = td_tensor_int(size, 0);
    td_require_shape(builder, node, 0, TD_SHAPE(batch, axes, axes + 1));
    image = td_checked_shape(builder, image);

    /* Each pixel's centre in homogeneous coordinates, the innermost axis first. */
    td_dtype working = td_working_dtype(theta->dtype);
    bool corners = td_attr_int(node->attrs, "align_corners");
    td_value *parts[4];
    td_shape shape = TD_SHAPE(batch);
    for (int axis = 0; axis < axes; axis++) {
        int64_t length = image.sizes[axis];
        double step = 2 / (double)TD_MAX(1, length - corners);
        td_value *centres =
            td_affine(builder, td_cast(builder, td_arange(builder, length), working), step,
                      corners ? -1 : (step / 2) - 1);
        parts[axes - 1 - axis] =
            td_broadcast_to(builder, td_along(builder, centres, axis, axes + 1), image);
        shape.sizes[shape.rank++] = length;
    }
    parts[axes] = td_filled(builder, working, image, 1);
    shape.sizes[shape.rank++] = axes;
    td_value *points = td_reshape(builder, td_concat(builder, axes, parts, (size_t)axes + 1),
                                  TD_SHAPE(td_shape_count(&image), axes + 1));
    td_value *moved = TD_OP(builder, "MatMul", points,
                            td_move_axis(builder, td_cast(builder, theta, working), 1, 2));
    outputs[0] = td_cast(builder, td_reshape(builder, moved, shape), theta->dtype);
}

static const td_window_axis *spatial_axis(const td_window *window, int axis) {
    return &window->axes[TD_WINDOW_AXES - window->rank + axis];
}

/* int64[taps, outputs]: where each tap of each window lies on one axis of the padded image. */
static td_value *tap_places(td_builder *builder, const td_window *window, int axis) {
    const td_window_axis *along = spatial_axis(window, axis);
    int rank = window->rank;
    td_shape both = {2 * rank};
    for (int i = 0; i < rank; i++) {
        both.sizes[i] = spatial_axis(window, i)->kernel;
        both.sizes[rank + i] = spatial_axis(window, i)->output;
    }
    td_value *taps =
        td_affine(builder, td_arange(builder, along->kernel), (double)along->dilation, 0);
    td_value *starts =
        td_affine(builder, td_arange(builder, along->output), (double)along->stride, 0);
    td_value *places = TD_OP(builder, "Add", td_along(builder, taps, axis, 2 * rank),
                             td_along(builder, starts, rank + axis, 2 * rank));
    return td_reshape(builder, td_broadcast_to(builder, places, both),
                      TD_SHAPE(td_shape_product(&both, 0, rank), td_window_outputs(window)));
}

/* Returns the taps of a window, having checked that its sizes can be multiplied. */
static int64_t parse_window(td_builder *builder, const td_node *node, const td_shape *image,
                            const int64_t *kernel, td_window *window) {
    td_ints sizes = {kernel, (size_t)TD_MAX(0, image->rank - 2)};
    td_build_check(builder, td_window_parse(node->attrs, image, sizes, window, builder->error));
    td_shape all = {2 * TD_WINDOW_AXES};
    for (int i = 0; i < TD_WINDOW_AXES; i++) {
        all.sizes[i] = window->axes[i].kernel;
        all.sizes[TD_WINDOW_AXES + i] = window->axes[i].output;
    }
    td_checked_shape(builder, all);
    return td_window_taps(window);
}

static void expand_col2im(td_builder *builder, const td_node *node, td_value **outputs) {
    enum { INPUT, IMAGE_SHAPE, BLOCK_SHAPE };
    td_value *x = node->inputs[INPUT];
    td_require_rank(builder, node, INPUT, 3);
    td_require_rank(builder, node, IMAGE_SHAPE, 1);
    td_require_shape(builder, node, BLOCK_SHAPE, node->inputs[IMAGE_SHAPE]->shape);
    td_shape block = td_shape_from(builder, td_sizing_ints(builder, node, BLOCK_SHAPE));
    td_shape pixels = td_shape_from(builder, td_sizing_ints(builder, node, IMAGE_SHAPE));
    td_shape image = TD_SHAPE(1, 1);
    for (int axis = 0; axis < pixels.rank; axis++)
        td_build_check(builder, td_shape_append(&image, pixels.sizes[axis], builder->error));
    td_window window;
    int64_t taps = parse_window(builder, node, &image, block.sizes, &window);
    int64_t batch = x->shape.sizes[0], channels = x->shape.sizes[1] / taps;
    int64_t reads = taps * td_window_outputs(&window);
    td_require_shape(builder, node, INPUT,
                     TD_SHAPE(batch, channels * taps, td_window_outputs(&window)));

    /* Each block is added into the padded image, whose channels and batch are innermost. */
    int rank = window.rank;
    td_shape padded = {rank + 1};
    td_value *places[TD_WINDOW_AXES] = {0};
    for (int axis = 0; axis < rank; axis++) {
        const td_window_axis *along = spatial_axis(&window, axis);
        padded.sizes[axis] = along->before + along->input + along->after;
        places[axis] = td_reshape(builder, tap_places(builder, &window, axis), TD_SHAPE(reads, 1));
    }
    padded.sizes[rank] = batch * channels;
    td_value *columns = td_reshape(builder, x, TD_SHAPE(batch * channels, reads));
    td_value *y = TD_OP_WITH(builder, "ScatterND", TD_ATTRS(TD_STRING("reduction", "add")),
                             td_filled(builder, x->dtype, padded, 0),
                             td_concat(builder, 1, places, (size_t)rank),
                             td_move_axis(builder, columns, 0, 1));
    for (int axis = 0; axis < rank; axis++) {
        const td_window_axis *along = spatial_axis(&window, axis);
        y = td_slice(builder, y, axis, along->before, along->before + along->input);
    }
    image.sizes[0] = batch;
    image.sizes[1] = channels;
    outputs[0] = td_reshape(builder, td_move_axis(builder, y, rank, 0), image);
}

enum { X, W, OFFSET, BIAS, MASK };

/* What each tap reads once it is moved by its offset, in the order [N, channels, taps, outputs]. */
static td_value *deformed_patches(td_builder *builder, const td_node *node, const td_window *window,
                                  td_dtype working) {
    td_shape image = node->inputs[X]->shape;
    int64_t batch = image.sizes[0], channels = image.sizes[1];
    int64_t groups = td_attr_int(node->attrs, "offset_group");
    int64_t taps = td_window_taps(window), count = td_window_outputs(window);
    TD_REQUIRE_SIZES(builder, groups <= TD_MAX(1, channels) && channels % groups == 0,
                     TD_SIZES(channels, groups),
                     "%" PRId64 " channels cannot be shared between %" PRId64 " offset groups",
                     channels, groups);
    td_checked_shape(builder, TD_SHAPE(batch, groups, taps, window->rank, count));
    td_shape moves = TD_SHAPE(batch * groups, taps, window->rank, count);
    td_shape expected = TD_SHAPE(batch, groups * taps);
    for (int axis = 0; axis < window->rank; axis++)
        expected.sizes[expected.rank++] = spatial_axis(window, axis)->output;
    td_require_shape(builder, node, MASK, expected);
    expected.sizes[1] *= window->rank;
    td_require_shape(builder, node, OFFSET, expected);

    td_value *offsets = td_reshape(builder, td_cast(builder, node->inputs[OFFSET], working), moves);
    td_shape flat = TD_SHAPE(batch * groups, taps * count);
    td_value *places[TD_WINDOW_AXES] = {0};
    for (int axis = 0; axis < window->rank; axis++) {
        td_value *regular = td_affine(builder, tap_places(builder, window, axis), 1,
                                      -(double)spatial_axis(window, axis)->before);
        regular = td_reshape(builder, td_cast(builder, regular, working), TD_SHAPE(taps * count));
        places[axis] =
            TD_OP(builder, "Add", regular,
                  td_reshape(builder, td_slice(builder, offsets, 2, axis, axis + 1), flat));
    }
    image.sizes[0] *= groups;
    image.sizes[1] /= groups;
    td_value *x = td_reshape(builder, td_cast(builder, node->inputs[X], working), image);
    td_value *patches = sample(builder, (sampler){2, ZEROS}, x, places, flat.sizes[1]);
    if (node->inputs[MASK])
        patches = TD_OP(builder, "Mul", patches,
                        td_reshape(builder, td_cast(builder, node->inputs[MASK], working),
                                   TD_SHAPE(batch * groups, taps * count, 1)));
    return td_move_axis(builder, patches, 2, 1);
}

static void expand_deform_conv(td_builder *builder, const td_node *node, td_value **outputs) {
    td_value *x = node->inputs[X], *w = node->inputs[W];
    td_require_rank(builder, node, W, x->shape.rank);
    td_window window;
    int64_t taps = parse_window(builder, node, &x->shape, w->shape.sizes + 2, &window);
    int64_t groups = td_attr_int(node->attrs, "group");
    int64_t batch = x->shape.sizes[0], channels = x->shape.sizes[1], filters = w->shape.sizes[0];
    TD_REQUIRE_SIZES(
        builder, channels % groups == 0 && filters % groups == 0, TD_SIZES(channels, filters),
        "%" PRId64 " channels and %" PRId64 " filters cannot be shared between %" PRId64 " groups",
        channels, filters, groups);
    td_ints kernel = td_attr_ints(node->attrs, "kernel_shape");
    TD_REQUIRE(builder, kernel.count == 0 || kernel.count == (size_t)window.rank,
               "kernel_shape has %zu values and needs %d", kernel.count, window.rank);
    td_shape shape = w->shape;
    shape.sizes[1] = channels / groups;
    for (size_t i = 0; i < kernel.count; i++)
        shape.sizes[i + 2] = kernel.items[i];
    td_require_shape(builder, node, W, shape);
    td_require_shape(builder, node, BIAS, TD_SHAPE(filters));

    td_dtype working = td_working_dtype(x->dtype);
    int64_t depth = channels / groups * taps;
    td_value *patches = td_reshape(builder, deformed_patches(builder, node, &window, working),
                                   TD_SHAPE(batch, groups, depth, td_window_outputs(&window)));
    w = td_reshape(builder, td_cast(builder, w, working),
                   TD_SHAPE(groups, filters / groups, depth));
    shape = TD_SHAPE(batch, filters);
    for (int axis = 0; axis < window.rank; axis++)
        shape.sizes[shape.rank++] = spatial_axis(&window, axis)->output;
    td_value *y = td_reshape(builder, TD_OP(builder, "MatMul", w, patches), shape);
    if (node->inputs[BIAS])
        y = TD_OP(builder, "Add", y,
                  td_along(builder, td_cast(builder, node->inputs[BIAS], working), 1, shape.rank));
    outputs[0] = td_cast(builder, y, x->dtype);
}

#define SLIDING_ATTRS                                                                              \
    {TD_OPTIONAL_ATTR("dilations", TD_ATTR_INTS), TD_POSITIVE},                                    \
        {TD_OPTIONAL_ATTR("pads", TD_ATTR_INTS), TD_NOT_NEGATIVE}, {                               \
        TD_OPTIONAL_ATTR("strides", TD_ATTR_INTS), TD_POSITIVE                                     \
    }

static const td_op ops[] = {
    {"GridSample", .inputs = {{"X", TD_NUMBERS}, {"grid", TD_FLOATS}}, .outputs = {{"Y"}},
     .attrs = {{TD_INT("align_corners", 0), .range = TD_FLAG},
               {TD_STRING("mode", "linear"), .choices = "linear|nearest|cubic"},
               {TD_STRING("padding_mode", "zeros"), .choices = "zeros|border|reflection"}},
     .expand = expand_grid_sample},
    {"AffineGrid", .inputs = {{"theta", TD_FLOATS}, {"size", TD_INDICES, TD_SIZING}},
     .outputs = {{"grid"}}, .attrs = {{TD_INT("align_corners", 0), .range = TD_FLAG}},
     .expand = expand_affine_grid},
    {"Col2Im",
     .inputs = {{"input", TD_NUMBERS},
                {"image_shape", TD_INDICES, TD_SIZING},
                {"block_shape", TD_INDICES, TD_SIZING}},
     .outputs = {{"output"}}, .attrs = {SLIDING_ATTRS}, .expand = expand_col2im},
    {"DeformConv",
     .inputs = {{"X", TD_FLOATS},
                {"W", TD_FLOATS, TD_SAME_DTYPE},
                {"offset", TD_FLOATS, TD_SAME_DTYPE},
                {"B", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE},
                {"mask", TD_FLOATS, TD_OPTIONAL | TD_SAME_DTYPE}},
     .outputs = {{"Y"}},
     .attrs = {SLIDING_ATTRS,
               {TD_INT("group", 1), .range = TD_POSITIVE},
               {TD_OPTIONAL_ATTR("kernel_shape", TD_ATTR_INTS), TD_POSITIVE},
               {TD_INT("offset_group", 1), .range = TD_POSITIVE}},
     .expand = expand_deform_conv},
};
TD_REGISTER_OPS(ops);
