/* Turns a public op's attributes (strides, dilations, pads, auto_pad and so on) into a td_window,
 * with every size and pad explicit, and stores that in an internal op's attributes. */
#include "compute/ops/vision/window.h"

#include <inttypes.h>
#include <string.h>

typedef enum { FOR_CONVOLUTION, FOR_POOL } window_use;

static const td_window_axis UNIT_AXIS = {
    .input = 1, .output = 1, .kernel = 1, .stride = 1, .dilation = 1};

/* An internal op has an attribute for each field of td_window_axis, with an item for each axis. */
static const struct {
    const char *name;
    size_t offset;
} FIELDS[] = {
    {"input", offsetof(td_window_axis, input)},
    {"output", offsetof(td_window_axis, output)},
    {"kernel", offsetof(td_window_axis, kernel)},
    {"strides", offsetof(td_window_axis, stride)},
    {"dilations", offsetof(td_window_axis, dilation)},
    {"pads_before", offsetof(td_window_axis, before)},
    {"pads_after", offsetof(td_window_axis, after)},
};

static td_window unit_window(int rank) {
    return (td_window){rank, {UNIT_AXIS, UNIT_AXIS, UNIT_AXIS}};
}

/* The window's axis for an image's spatial axis. */
static td_window_axis *spatial_axis(td_window *window, int axis) {
    return &window->axes[TD_WINDOW_AXES - window->rank + axis];
}

static int64_t *field_of(td_window *window, int axis, size_t field) {
    return (int64_t *)((char *)spatial_axis(window, axis) + FIELDS[field].offset);
}

static td_status check_list(const char *name, td_ints list, int count, td_error *error) {
    if (list.count != (size_t)count)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s has %zu values and needs %d", name,
                       list.count, count);
    for (int i = 0; i < count; i++)
        if (list.items[i] > TD_WINDOW_LIMIT)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s has %" PRId64 ", over the limit of %d",
                           name, list.items[i], TD_WINDOW_LIMIT);
    return TD_OK;
}

/* The ops that have windows differ in which of the attributes they take. */
static td_ints optional_list(const td_attr *attrs, const char *name) {
    const td_attr *attr = td_attr_find(attrs, name);
    return attr ? attr->ints : (td_ints){0};
}

static bool auto_pad_is(const td_attr *attrs, const char *mode) {
    const td_attr *attr = td_attr_find(attrs, "auto_pad");
    return attr && strcmp(attr->string, mode) == 0;
}

static td_status read_list(const td_attr *attrs, const char *name, int count, int64_t otherwise,
                           int64_t *values, td_error *error) {
    td_ints list = optional_list(attrs, name);
    if (list.count > 0)
        TD_TRY(check_list(name, list, count, error));
    for (int i = 0; i < count; i++)
        values[i] = list.count > 0 ? list.items[i] : otherwise;
    return TD_OK;
}

static bool pads_automatically(const td_attr *attrs) {
    return auto_pad_is(attrs, "SAME_UPPER") || auto_pad_is(attrs, "SAME_LOWER");
}

/* All but the sizes of the input and output. */
static td_status parse_attributes(const td_attr *attrs, const td_shape *x, td_ints kernel,
                                  td_window *window, td_error *error) {
    int rank = x->rank - 2;
    if (rank < 1)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the input needs a batch, a channel and a spatial axis, and has rank %d",
                       x->rank);
    if (rank > TD_WINDOW_AXES)
        return TD_FAIL(error, TD_UNSUPPORTED, "%d spatial axes are more than the %d supported",
                       rank, TD_WINDOW_AXES);
    int64_t strides[TD_WINDOW_AXES], dilations[TD_WINDOW_AXES], pads[2 * TD_WINDOW_AXES];
    TD_TRY(check_list("kernel_shape", kernel, rank, error));
    TD_TRY(read_list(attrs, "strides", rank, 1, strides, error));
    TD_TRY(read_list(attrs, "dilations", rank, 1, dilations, error));
    TD_TRY(read_list(attrs, "pads", 2 * rank, 0, pads, error));
    bool automatic = pads_automatically(attrs) || auto_pad_is(attrs, "VALID");
    *window = unit_window(rank);
    for (int i = 0; i < rank; i++) {
        if (kernel.items[i] == 0)
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "the kernel is empty along axis %d", i + 2);
        if (automatic && (pads[i] > 0 || pads[rank + i] > 0))
            return TD_FAIL(error, TD_INVALID_ARGUMENT, "pads cannot be given with auto_pad %s",
                           td_attr_string(attrs, "auto_pad"));
        *spatial_axis(window, i) = (td_window_axis){.kernel = kernel.items[i],
                                                    .stride = strides[i],
                                                    .dilation = dilations[i],
                                                    .before = pads[i],
                                                    .after = pads[rank + i]};
        if (td_window_span(spatial_axis(window, i)) > TD_MAX_ELEMENTS)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "the dilated kernel is larger along axis %d than any tensor", i + 2);
    }
    return TD_OK;
}

/* Splits the padding between both ends. SAME_UPPER gives the end the greater part. */
static void share_padding(td_window_axis *axis, int64_t total, const td_attr *attrs) {
    int64_t lesser = total >= 0 ? total / 2 : -td_divide_up(-total, 2);
    axis->before = auto_pad_is(attrs, "SAME_UPPER") ? lesser : total - lesser;
    axis->after = total - axis->before;
}

/* Pads so that the last window, which ends at `reach`, lies within the padded input. */
static void pad_to_fit(td_window_axis *axis, int64_t reach, const td_attr *attrs) {
    share_padding(axis, TD_MAX(0, reach - axis->input), attrs);
}

static void size_with_automatic_pads(td_window_axis *axis, window_use use, const td_attr *attrs) {
    axis->output = td_divide_up(axis->input, axis->stride);
    int64_t reach = ((axis->output - 1) * axis->stride) + td_window_span(axis);
    /* A stride above the kernel leaves inputs over. The standard's formula for pools then gives
     * negative pads, which centre the windows; that for convolutions stops at 0. */
    if (use == FOR_POOL && axis->output > 0)
        share_padding(axis, reach - axis->input, attrs);
    else
        pad_to_fit(axis, reach, attrs);
}

/* Returns false if the kernel is too large for the padded input. */
static bool size_with_given_pads(td_window_axis *axis, window_use use, const td_attr *attrs) {
    bool round_up = use == FOR_POOL && td_attr_int(attrs, "ceil_mode");
    int64_t room = axis->before + axis->input + axis->after - td_window_span(axis);
    if (room < 0 && (use != FOR_POOL || axis->input == 0))
        return false;
    /* Dividing a negative room truncates, as in ONNX Runtime. So a pool whose kernel overhangs the
     * input by less than a stride has one window, and by less than two strides has none. */
    int64_t strides = room > 0 && round_up ? td_divide_up(room, axis->stride) : room / axis->stride;
    axis->output = strides + 1;
    if (round_up && axis->output > 0 && td_window_start(axis, axis->output - 1) >= axis->input)
        axis->output--;
    return axis->output >= 0;
}

static td_status parse(const td_attr *attrs, const td_shape *x, td_ints kernel, window_use use,
                       td_window *window, td_error *error) {
    TD_TRY(parse_attributes(attrs, x, kernel, window, error));
    for (int i = 0; i < window->rank; i++) {
        td_window_axis *axis = spatial_axis(window, i);
        axis->input = x->sizes[i + 2];
        if (pads_automatically(attrs))
            size_with_automatic_pads(axis, use, attrs);
        else if (!size_with_given_pads(axis, use, attrs))
            return TD_FAIL_SIZES(
                error, TD_SIZES(td_window_span(axis), axis->before + axis->input + axis->after),
                "along axis %d the kernel spans %" PRId64
                ", but the padded input has size %" PRId64,
                i + 2, td_window_span(axis), axis->before + axis->input + axis->after);
    }
    return TD_OK;
}

td_status td_window_parse(const td_attr *attrs, const td_shape *x, td_ints kernel,
                          td_window *window, td_error *error) {
    return parse(attrs, x, kernel, FOR_CONVOLUTION, window, error);
}

td_status td_window_parse_pool(const td_attr *attrs, const td_shape *x, td_window *window,
                               td_error *error) {
    return parse(attrs, x, td_attr_ints(attrs, "kernel_shape"), FOR_POOL, window, error);
}

td_status td_window_parse_transposed(const td_attr *attrs, const td_shape *x, td_ints kernel,
                                     td_window *window, td_error *error) {
    TD_TRY(parse_attributes(attrs, x, kernel, window, error));
    int64_t extra[TD_WINDOW_AXES] = {0};
    TD_TRY(read_list(attrs, "output_padding", window->rank, 0, extra, error));
    td_ints wanted = optional_list(attrs, "output_shape");
    if (wanted.count == (size_t)x->rank)
        wanted = (td_ints){wanted.items + 2, wanted.count - 2};
    if (wanted.count > 0)
        TD_TRY(check_list("output_shape", wanted, window->rank, error));
    for (int i = 0; i < window->rank; i++) {
        td_window_axis *axis = spatial_axis(window, i);
        axis->output = x->sizes[i + 2];
        if (axis->output - 1 > TD_MAX_ELEMENTS / axis->stride)
            return TD_FAIL_SIZES(error, TD_SIZES(axis->output, axis->stride),
                                 "size %" PRId64 " with stride %" PRId64
                                 " gives too large an output",
                                 axis->output, axis->stride);
        int64_t reach = ((axis->output - 1) * axis->stride) + td_window_span(axis) + extra[i];
        if (wanted.count > 0 || pads_automatically(attrs)) {
            axis->input = wanted.count > 0 ? wanted.items[i] : axis->output * axis->stride;
            pad_to_fit(axis, reach, attrs);
            continue;
        }
        axis->input = reach - axis->before - axis->after;
        if (axis->input < 0)
            return TD_FAIL_SIZES(
                error, TD_SIZES(reach),
                "along axis %d the pads are more than the output's size of %" PRId64, i + 2, reach);
    }
    return TD_OK;
}

static bool is_field(const char *name) {
    for (size_t field = 0; field < TD_COUNT_OF(FIELDS); field++)
        if (strcmp(name, FIELDS[field].name) == 0)
            return true;
    return false;
}

const td_attr *td_window_attrs(td_builder *builder, const td_window *window,
                               const td_attr *others) {
    td_window source = *window;
    td_attr *attrs = td_build_alloc(builder, TD_MAX_ATTRS + 1, sizeof *attrs);
    size_t count = 0;
    for (; count < TD_COUNT_OF(FIELDS); count++) {
        int64_t *values = td_build_alloc(builder, TD_WINDOW_AXES, sizeof *values);
        for (int i = 0; i < source.rank; i++)
            values[i] = *field_of(&source, i, count);
        attrs[count] = (td_attr)TD_INTS(FIELDS[count].name, values, source.rank);
    }
    for (; others && others->name; others++)
        if (!is_field(others->name))
            attrs[count++] = *others;
    return attrs;
}

td_window td_window_of(const td_attr *attrs) {
    td_window window = unit_window((int)td_attr_ints(attrs, "kernel").count);
    for (size_t field = 0; field < TD_COUNT_OF(FIELDS); field++) {
        td_ints values = td_attr_ints(attrs, FIELDS[field].name);
        for (int i = 0; i < window.rank; i++)
            *field_of(&window, i, field) = values.items[i];
    }
    return window;
}

static td_shape image_shape(const td_window *window, bool of_input, int64_t batch,
                            int64_t channels) {
    td_shape shape = {1, {batch}};
    for (int i = TD_WINDOW_AXES - window->rank; i < TD_WINDOW_AXES; i++)
        shape.sizes[shape.rank++] = of_input ? window->axes[i].input : window->axes[i].output;
    shape.sizes[shape.rank++] = channels;
    return shape;
}

td_shape td_window_input_shape(const td_window *window, int64_t batch, int64_t channels) {
    return image_shape(window, true, batch, channels);
}

td_shape td_window_output_shape(const td_window *window, int64_t batch, int64_t channels) {
    return image_shape(window, false, batch, channels);
}

int64_t td_window_inputs(const td_window *window) {
    return window->axes[0].input * window->axes[1].input * window->axes[2].input;
}

int64_t td_window_outputs(const td_window *window) {
    return window->axes[0].output * window->axes[1].output * window->axes[2].output;
}

int64_t td_window_taps(const td_window *window) {
    return window->axes[0].kernel * window->axes[1].kernel * window->axes[2].kernel;
}

bool td_window_is_pointwise(const td_window *window) {
    for (const td_window_axis *axis = window->axes; axis < window->axes + TD_WINDOW_AXES; axis++)
        if (axis->kernel != 1 || axis->stride != 1 || axis->before != 0 ||
            axis->input != axis->output)
            return false;
    return true;
}

/* The axis of a transpose's input that becomes `axis` of its result. */
static int64_t source_axis(int axis, int rank, bool to_last) {
    if (axis == 0)
        return 0;
    if (to_last)
        return axis == rank - 1 ? 1 : axis + 1;
    return axis == 1 ? rank - 1 : axis - 1;
}

static td_value *move_channels(td_builder *builder, td_value *x, bool to_last) {
    int64_t permutation[TD_MAX_RANK] = {0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        permutation[axis] = source_axis(axis, x->shape.rank, to_last);
    return td_transpose(builder, x, permutation);
}

static bool moves_channels(const td_node *transpose, bool to_last) {
    td_ints permutation = td_attr_ints(transpose->attrs, "perm");
    int rank = (int)permutation.count;
    for (int axis = 0; axis < rank; axis++)
        if (permutation.items[axis] != source_axis(axis, rank, to_last))
            return false;
    return rank >= 3 && td_node_is_static(transpose);
}

bool td_window_is_never_empty(const td_window *window) {
    for (const td_window_axis *axis = window->axes; axis < window->axes + TD_WINDOW_AXES; axis++)
        if (axis->dilation > axis->input || TD_MAX(axis->before, axis->after) >= axis->kernel)
            return false;
    return true;
}

td_value *td_channels_last(td_builder *builder, td_value *x) {
    return move_channels(builder, x, true);
}

td_value *td_channels_first(td_builder *builder, td_value *x) {
    return move_channels(builder, x, false);
}

bool td_makes_channels_last(const td_node *transpose) {
    return moves_channels(transpose, true);
}

bool td_restores_channels_first(const td_node *transpose) {
    return moves_channels(transpose, false);
}
