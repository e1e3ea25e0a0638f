/* WindowMax on bytes, so that a static graph's activations stay integers through a max pool. A
 * window that is all padding gives the least byte. */
#include "compute/core/kernel.h"
#include "compute/ops/quantized/integer_product.h"

#include <string.h>

enum { STRETCH = 32, READS_PER_TILE = 1 << 18 };

typedef struct {
    const td_window *window;
    int64_t channels;
    uint8_t flip; /* orders signed bytes as unsigned ones */
    const uint8_t *x;
    uint8_t *y;
} pooling;

/* Compilers vectorise it where `count` is a constant. */
static inline __attribute__((always_inline)) void pool_stretch(const pooling *work,
                                                               const td_footprint *footprint,
                                                               const uint8_t *x, uint8_t *y,
                                                               size_t count) {
    uint8_t largest[STRETCH] = {0};
    const uint8_t flip = work->flip;
    TD_FOR_EACH_TAP (tap, footprint) {
        const uint8_t *pixel = x + (tap.pixel * work->channels);
        for (size_t c = 0; c < count; c++)
            largest[c] = TD_MAX(largest[c], (uint8_t)(pixel[c] ^ flip));
    }
    for (size_t c = 0; c < count; c++)
        largest[c] ^= flip;
    memcpy(y, largest, count);
}

static void pool_pixels(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const pooling work = *(const pooling *)context;
    const int64_t image_bytes = td_window_inputs(work.window) * work.channels;
    td_pixel pixel = td_pixel_at(work.window, first);
    for (int64_t i = first; i < end; i++, td_pixel_advance(work.window, &pixel, 1)) {
        const td_footprint footprint = td_window_footprint(work.window, pixel.at);
        const uint8_t *x = work.x + (pixel.image * image_bytes);
        uint8_t *y = work.y + (i * work.channels);
        int64_t c = 0;
        for (; c + STRETCH <= work.channels; c += STRETCH)
            pool_stretch(&work, &footprint, x + c, y + c, STRETCH);
        if (c < work.channels)
            pool_stretch(&work, &footprint, x + c, y + c, (size_t)(work.channels - c));
    }
}

static td_status prepare_pool(td_call *call, void *window) {
    *(td_window *)window = td_window_of(call->attrs);
    return TD_OK;
}

static td_status run_pool(td_call *call) {
    const td_tensor *x = td_input(call, 0), *y = td_output(call, 0);
    pooling work = {call->state, td_channel_count(&y->shape), x->dtype == TD_INT8 ? 0x80 : 0,
                    x->data, y->data};
    int64_t reads = TD_MAX(work.channels, STRETCH);
    for (int i = 0; i < TD_WINDOW_AXES; i++)
        reads *= TD_MIN(work.window->axes[i].kernel, work.window->axes[i].input);
    return td_parallel_ranges(call->job, td_tensor_count(y) / work.channels,
                              1 + (READS_PER_TILE / (reads + work.channels)), pool_pixels, &work);
}

static const td_kernel kernels[] = {
    {"WindowMax", TD_BYTES, run_pool, TD_PREPARE(prepare_pool, td_window)},
};
TD_REGISTER_KERNELS(kernels);
