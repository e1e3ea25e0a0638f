/* Every integer form is made in the same way. The weight is seen as a matrix with a row for each
 * channel. Each row, or each block of one, gets a scale and is rounded into bytes. Those are then
 * arranged as the form's op wants them. There are no zero points, so 0 stays exact. */
#include "compute/quantize/codes.h"

#include "compute/core/rounding.h"
#include "compute/exec/eager.h"

#include <float.h>
#include <math.h>

enum {
    ELEMENTS_PER_TILE = 16384,
    ELEMENTS_PER_POLL = 1 << 20,
    /* Two products of a byte and such a code add up within 16 bits, so AVX2's fast instruction is
     * exact. */
    MOST_IN_INTEGER_OPS = 64,
    LEAST_NIBBLE = -8,
    MOST_NIBBLE = 7,
};

#define FLOAT16_MAX 65504.0F
#define FLOAT16_LEAST_NORMAL 0x1p-14F
#define BFLOAT16_MAX 0x1.FEp127F

/* ---- Rounding ---- */

/* The element of the largest magnitude. */
static float extreme_of(const float *values, int64_t count) {
    float extreme = 0;
    for (int64_t i = 0; i < count; i++)
        if (fabsf(values[i]) > fabsf(extreme))
            extreme = values[i];
    return extreme;
}

/* Rounds elements that share a scale, and returns that. The extreme one is kept exactly: clipping
 * it to lower the squared error does not make models more accurate. With 4 bits it becomes -8,
 * which has no positive twin, so the scale may be negative. */
static float round_group(const float *values, int64_t count, float most, int8_t *codes) {
    float extreme = extreme_of(values, count);
    float scale = most == MOST_NIBBLE ? extreme / LEAST_NIBBLE : fabsf(extreme) / most;
    if (fabsf(scale) < FLT_MIN)
        scale = 1; /* They are as good as zeros. */
    for (int64_t i = 0; i < count; i++)
        codes[i] = (int8_t)rintf(TD_MIN(values[i] / scale, most));
    return scale;
}

typedef struct {
    const float *values;
    int8_t *codes;
    float *scales;
    int64_t depth, block; /* the elements of a row, and those that share a scale */
    float most;           /* of the codes */
} rounding;

static void round_rows(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const rounding *work = context;
    float *scale = work->scales + (first * td_divide_up(work->depth, work->block));
    for (int64_t row = first; row < end; row++)
        for (int64_t start = 0; start < work->depth; start += work->block) {
            int64_t at = (row * work->depth) + start;
            *scale++ = round_group(work->values + at, TD_MIN(work->block, work->depth - start),
                                   work->most, work->codes + at);
        }
}

static bool has_blocks(td_form form) {
    return form == TD_FORM_BLOCKS || form == TD_FORM_NBITS;
}

/* `rows` has the channels along its first axis, and so do the results. */
static td_status round_channels(td_job *job, const td_tensor *rows, td_recipe recipe,
                                td_codes *result) {
    int64_t channels = rows->shape.sizes[0], depth = td_tensor_count(rows) / channels;
    float most = recipe.form == TD_FORM_CHANNELS ? INT8_MAX : MOST_IN_INTEGER_OPS;
    rounding work = {rows->data, .depth = depth, .block = depth, .most = most};
    td_shape scales = TD_SHAPE(channels);
    if (has_blocks(recipe.form)) {
        work.block = recipe.block;
        work.most = MOST_NIBBLE;
        scales = TD_SHAPE(channels, td_divide_up(depth, recipe.block));
    }
    TD_TRY(td_tensor_create(job, TD_INT8, &rows->shape, &result->codes));
    TD_TRY(td_tensor_create(job, TD_FLOAT32, &scales, &result->scales));
    work.codes = result->codes->data;
    work.scales = result->scales->data;
    return td_parallel_ranges(job, channels, td_divide_up(ELEMENTS_PER_TILE, depth), round_rows,
                              &work);
}

/* ---- Arranging. Each of these puts its result in the place of the caller's reference. ---- */

static td_status apply(td_job *job, const char *op, const td_attr *attrs, td_tensor **tensor) {
    td_tensor *result = NULL;
    TD_TRY(td_op_run(job, op, attrs, tensor, 1, &result));
    td_tensors_release(tensor, 1);
    td_status status = td_tensor_to_host(job, result, tensor);
    td_tensor_release(result);
    return status;
}

static td_status cast(td_job *job, td_dtype dtype, td_tensor **tensor) {
    return apply(job, "Cast", TD_ATTRS(TD_INT("to", td_dtype_to_onnx(dtype))), tensor);
}

static td_status swap_with_first_axis(td_job *job, int axis, td_tensor **tensor) {
    if (axis == 0)
        return TD_OK;
    int64_t order[TD_MAX_RANK] = {axis};
    int rank = (*tensor)->shape.rank;
    for (int i = 1; i < rank; i++)
        order[i] = i == axis ? 0 : i;
    return apply(job, "Transpose", TD_ATTRS(TD_INTS("perm", order, rank)), tensor);
}

/* MatMulNBits takes whole blocks of unsigned codes, whose zero point is 8, in a tensor of bytes. */
static td_status pack_into_blocks(td_job *job, int64_t block, td_tensor **codes) {
    int64_t rows = (*codes)->shape.sizes[0], depth = (*codes)->shape.sizes[1];
    int64_t blocks = td_divide_up(depth, block), padded = blocks * block;
    td_tensor *packed = NULL;
    TD_TRY(td_tensor_create(job, TD_UINT8, &TD_SHAPE(rows, blocks, block / 2), &packed));
    td_status status = TD_OK;
    for (int64_t row = 0; row < rows && status == TD_OK; row++) {
        const int8_t *from = (const int8_t *)(*codes)->data + (row * depth);
        for (int64_t i = 0; i < padded; i++)
            td_put_nibble(packed->data, (size_t)((row * padded) + i),
                          (i < depth ? from[i] : 0) - LEAST_NIBBLE);
        status = td_job_poll(job);
    }
    td_tensor_release(*codes);
    *codes = packed;
    return status;
}

static td_status arrange(td_job *job, td_recipe recipe, td_codes *result) {
    if (recipe.form == TD_FORM_NBITS)
        return pack_into_blocks(job, recipe.block, &result->codes);
    int axis = recipe.form == TD_FORM_PRODUCT ? 1 : recipe.channel_axis;
    TD_TRY(swap_with_first_axis(job, axis, &result->codes));
    if (recipe.form != TD_FORM_BLOCKS)
        return TD_OK;
    TD_TRY(swap_with_first_axis(job, axis, &result->scales));
    return cast(job, TD_INT4, &result->codes);
}

/* ---- The whole ---- */

/* It is infinite if an element is NaN. */
static td_status find_largest_magnitude(td_job *job, const td_tensor *weight, float *largest) {
    const float *values = weight->data;
    float found = 0;
    for (int64_t first = 0, count = td_tensor_count(weight); first < count;
         first += ELEMENTS_PER_POLL) {
        for (int64_t i = first; i < TD_MIN(first + ELEMENTS_PER_POLL, count); i++)
            if (!(fabsf(values[i]) <= found))
                found = isnan(values[i]) ? INFINITY : fabsf(values[i]);
        TD_TRY(td_job_poll(job));
    }
    *largest = found;
    return TD_OK;
}

static bool can_hold(td_form form, float largest) {
    if (form == TD_FORM_FLOAT16)
        return largest == 0 || (largest >= FLOAT16_LEAST_NORMAL && largest <= FLOAT16_MAX);
    /* A code times its scale may round to a little more than the largest element. */
    return largest <= (form == TD_FORM_BFLOAT16 ? BFLOAT16_MAX : FLT_MAX / 2);
}

td_status td_encode_weight(td_job *job, td_tensor *weight, td_recipe recipe, td_codes *result) {
    *result = (td_codes){0};
    float largest = 0;
    TD_TRY(find_largest_magnitude(job, weight, &largest));
    if (!can_hold(recipe.form, largest))
        return TD_OK;
    if (recipe.form == TD_FORM_FLOAT16 || recipe.form == TD_FORM_BFLOAT16) {
        result->codes = td_tensor_retain(weight);
        return cast(job, recipe.form == TD_FORM_FLOAT16 ? TD_FLOAT16 : TD_BFLOAT16, &result->codes);
    }
    td_tensor *rows = td_tensor_retain(weight);
    td_status status = swap_with_first_axis(job, recipe.channel_axis, &rows);
    if (status == TD_OK)
        status = round_channels(job, rows, recipe, result);
    td_tensor_release(rows);
    return status == TD_OK ? arrange(job, recipe, result) : status;
}
