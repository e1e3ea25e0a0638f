/* Strided copies, gathers, and the ids behind indexing. */
#include "compute/cuda/kernels/elements.cuh"

namespace td {
namespace {

template <class Unit>
__device__ void move_as(void *to, int64_t target, const void *from, int64_t source) {
    ((Unit *)to)[target] = from ? ((const Unit *)from)[source] : Unit{};
}

__device__ void move_unit(int unit, void *to, int64_t target, const void *from, int64_t source) {
    if (unit == 16)
        move_as<uint4>(to, target, from, source);
    else if (unit == 8)
        move_as<uint64_t>(to, target, from, source);
    else if (unit == 4)
        move_as<uint32_t>(to, target, from, source);
    else if (unit == 2)
        move_as<uint16_t>(to, target, from, source);
    else
        move_as<uint8_t>(to, target, from, source);
}

struct mover : td_move_work {
    __device__ void operator()(int64_t item) const {
        offsets at = locate(grid, item);
        move_unit(unit, to, at.of[0], from, at.of[1]);
    }
};

/* Counted from the start, or -1 once it is refused. */
__device__ int64_t checked_index(td_elements indices, int64_t place, int64_t size, bool from_end,
                                 td_alarm alarm) {
    int64_t index = load<int64_t>(indices, place);
    if (index < size && index >= (from_end ? -size : 0))
        return index < 0 ? index + size : index;
    refuse(alarm, TD_BAD_INDEX, index, size);
    return -1;
}

struct gatherer : td_gather_work {
    __device__ void operator()(int64_t item) const {
        int64_t table = item, column = split_off(table, width), place = split_off(table, count);
        int64_t row = checked_index(indices, place, height, true, alarm);
        move_unit(unit, to, item, row < 0 ? nullptr : from,
                  (((table * height) + row) * width) + column);
    }
};

struct identifier : td_ids_work {
    __device__ void operator()(int64_t item) const {
        int64_t id = locate(places, item).of[0];
        for (int axis = 0; axis < tuple.rank; axis++) {
            int64_t index = checked_index(indices, (item * tuple.rank) + axis, tuple.sizes[axis],
                                          from_end, alarm);
            id += TD_MAX(index, 0) * tuple.strides[0][axis];
        }
        ids[item] = id;
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_move(const td_move_work *work, cudaStream_t lane) {
    return td::for_each(td::mover{*work}, td_grid_count(&work->grid), lane);
}

cudaError_t td_launch_gather(const td_gather_work *work, cudaStream_t lane) {
    return td::for_each(td::gatherer{*work}, work->outer * work->count * work->width, lane);
}

cudaError_t td_launch_ids(const td_ids_work *work, cudaStream_t lane) {
    return td::for_each(td::identifier{*work}, td_grid_count(&work->places), lane);
}
