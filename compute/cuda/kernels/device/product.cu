/* What products need besides cuBLAS. */
#include "compute/cuda/kernels/device/elements.cuh"

namespace td {
namespace {

template <class T> struct plain_product : td_product_work {
    __device__ void operator()(int64_t item) const {
        offsets at = locate(outputs, item);
        T sum = accumulate ? load<T>(y, at.of[2]) : 0;
        TD_ROLLED
        for (int64_t term = 0, count = depth ? td_grid_count(&terms) : 0; term < count; term++) {
            offsets more = locate(terms, term);
            for (int64_t k = 0; k < depth; k++)
                sum += load<T>(a, at.of[0] + more.of[0] + (k * a_step)) *
                       load<T>(b, at.of[1] + more.of[1] + (k * b_step));
        }
        store(y, at.of[2], sum);
    }
};

struct address_list : td_addresses_work {
    int64_t count;
    __device__ void operator()(int64_t member) const {
        offsets at = locate(batch, member);
        for (int operand = 0; operand < 3; operand++)
            addresses[(operand * count) + member] = bases[operand] + at.of[operand];
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_product(const td_product_work *work, cudaStream_t stream) {
    auto launch = [&](auto zero) {
        return td::for_each(td::plain_product<decltype(zero)>{*work}, td_grid_count(&work->outputs),
                            stream);
    };
    /* Signed integers wrap, so they are multiplied as unsigned ones. */
    return td_dtype_in(work->y.dtype, TD_FLOATS) ? td::in_real_type(work->y.dtype, launch)
                                                 : launch(uint64_t{0});
}

cudaError_t td_launch_addresses(const td_addresses_work *work, cudaStream_t stream) {
    int64_t count = td_grid_count(&work->batch);
    return td::for_each(td::address_list{*work, count}, count, stream);
}
