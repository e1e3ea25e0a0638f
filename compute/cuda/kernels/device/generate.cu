/* Ranges and random numbers, from the same generator as the CPU's. */
#include "compute/core/random_key.h"
#include "compute/cuda/kernels/device/elements.cuh"
#include "compute/ops/math/philox.h"

namespace td {
namespace {

struct range : td_range_work {
    bool is_real;
    __device__ void operator()(int64_t place) const {
        columns own = quad_at(place, count);
        quad<int64_t> steps = {own.first, own.first + 1, own.first + 2, own.first + 3};
        auto real = [&](int64_t i) { return real_start + ((double)i * real_step); };
        auto whole = [&](int64_t i) { return (int64_t)(start + ((uint64_t)i * step)); };
        if (is_real)
            store_quad(output, own.first, own.count, each_lane(real, steps));
        else
            store_quad(output, own.first, own.count, each_lane(whole, steps));
    }
};

struct derive_key : td_random_work {
    __device__ void operator()(int64_t) const {
        td_derive_key(key, (uint64_t)count, (int64_t *)output.data);
    }
};

struct draw : td_random_work {
    __device__ void operator()(int64_t block) const {
        td_random_block bits = td_philox(key, (uint64_t)block);
        if (output.dtype == TD_FLOAT64) {
            for (int i = 0; i < 2 && (2 * block) + i < count; i++)
                ((double *)output.data)[(2 * block) + i] = td_uniform_double(bits, i);
            return;
        }
        quad<float> numbers;
        TD_FOR_EACH_LANE (i)
            numbers.at[i] = td_uniform_float(bits.words[i]);
        store_quad(output, block * LANES, quad_at(block, count).count, numbers);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_range(const td_range_work *work, cudaStream_t stream) {
    return td::for_each(td::range{*work, td_dtype_in(work->output.dtype, TD_FLOATS)},
                        td::quads_in(work->count), stream);
}

cudaError_t td_launch_key(const td_random_work *work, cudaStream_t stream) {
    return td::for_each(td::derive_key{*work}, 1, stream);
}

cudaError_t td_launch_draw(const td_random_work *work, cudaStream_t stream) {
    int per_block = work->output.dtype == TD_FLOAT64 ? 2 : td::LANES;
    return td::for_each(td::draw{*work}, td::divide_up(work->count, per_block), stream);
}
