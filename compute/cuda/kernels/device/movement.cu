/* Strided copies, transposes, gathers, and the ids behind indexing. */
#include "compute/cuda/kernels/device/elements.cuh"

namespace td {
namespace {

/* A unit of fewer than 16 bytes is repeated to fill them. */
__device__ uint4 read_unit(int unit, const void *from, int64_t source) {
    if (!from)
        return {};
    if (unit == 16)
        return ((const uint4 *)from)[source];
    if (unit == 8) {
        uint2 pair = ((const uint2 *)from)[source];
        return {pair.x, pair.y, pair.x, pair.y};
    }
    uint32_t word;
    if (unit == 4)
        word = ((const uint32_t *)from)[source];
    else if (unit == 2)
        word = ((const uint16_t *)from)[source] * 0x00010001U;
    else
        word = ((const uint8_t *)from)[source] * 0x01010101U;
    return {word, word, word, word};
}

__device__ void write_unit(int unit, void *to, int64_t target, uint4 bits) {
    if (unit == 16)
        ((uint4 *)to)[target] = bits;
    else if (unit == 8)
        ((uint2 *)to)[target] = {bits.x, bits.y};
    else if (unit == 4)
        ((uint32_t *)to)[target] = bits.x;
    else if (unit == 2)
        ((uint16_t *)to)[target] = (uint16_t)bits.x;
    else
        ((uint8_t *)to)[target] = (uint8_t)bits.x;
}

struct strided_copy : td_move_work {
    __device__ void operator()(int64_t item) const {
        offsets at = locate(grid, item);
        write_unit(unit, to, at.of[0], read_unit(from_unit, from, at.of[1]));
    }
};

/* Tiles are square, 32 units a side, unless a matrix is narrower than that. */
constexpr int TILE_BITS = 10, TILE = 1 << TILE_BITS, LEAST_SIDE_BITS = 2;
constexpr int64_t WORTH_TILING = TILE / 4;

/* An axis along which one side of a copy is adjacent. */
struct tiled_axis {
    int64_t size, other_stride;
    int bits; /* of a tile's extent */

    __device__ int64_t split_off_tile(int64_t &index) const {
        return split_off(index, ((size - 1) >> bits) + 1) << bits;
    }
};

/* Reads rows of a tile and writes its columns. A row in shared memory has one unit of padding, so
 * that a column lies in different banks. `grid` has the other axes. */
template <class Unit> struct transposer : td_move_work {
    tiled_axis read, written;

    /* Calls `visit(line, place on it, count)` if the tile has such a quad within the matrix. */
    template <class Visit>
    __device__ static void at_step(int step, int bits, int64_t length, int64_t lines, Visit visit) {
        int line = (step * LANES) >> bits, place = (step * LANES) - (line << bits);
        if (line < lines && place < length)
            visit(line, place, (int)TD_MIN(length - place, LANES));
    }

    __device__ void operator()(int64_t item, team crew) const {
        int64_t row = written.split_off_tile(item), column = read.split_off_tile(item);
        offsets at = locate(grid, item);
        Unit *target = (Unit *)to + at.of[0] + (column * read.other_stride) + row;
        const Unit *source = (const Unit *)from + at.of[1] + (row * written.other_stride) + column;
        int64_t height = written.size - row, width = read.size - column;
        int pitch = (1 << read.bits) + 1;
        auto fill = [&](Unit *tile, int step) {
            at_step(step, read.bits, width, height, [&](int down, int across, int count) {
                quad<Unit> units =
                    read_quad(source + (down * written.other_stride) + across, count);
                TD_FOR_EACH_LANE (i)
                    tile[(down * pitch) + across + i] = units.at[i];
            });
        };
        auto drain = [&](const Unit *tile, int step) {
            at_step(step, written.bits, height, width, [&](int across, int down, int count) {
                quad<Unit> units;
                TD_FOR_EACH_LANE (i)
                    units.at[i] = tile[((down + (i < count ? i : 0)) * pitch) + across];
                write_quad(target + (across * read.other_stride) + down, count, units);
            });
        };
        crew.relay<Unit>(TILE / LANES, fill, drain);
    }
};

/* The innermost axis along which an operand is adjacent, or -1. */
int adjacent_axis(const td_grid &grid, int operand) {
    int axis = grid.rank - 1;
    while (axis >= 0 && grid.strides[operand][axis] != 1)
        axis--;
    return axis;
}

template <class Unit>
cudaError_t transpose(const td_move_work &work, int read, int written, cudaStream_t stream) {
    const td_grid &all = work.grid;
    transposer<Unit> body = {work,
                             {all.sizes[read], all.strides[0][read]},
                             {all.sizes[written], all.strides[1][written]}};
    body.grid.sizes[read] = body.grid.sizes[written] = 1;
    bool reads_narrow = body.read.size < body.written.size;
    tiled_axis &narrow = reads_narrow ? body.read : body.written;
    tiled_axis &wide = reads_narrow ? body.written : body.read;
    body.read.bits = body.written.bits = TILE_BITS / 2;
    while (narrow.bits > LEAST_SIDE_BITS && narrow.size <= 1 << (narrow.bits - 1))
        narrow.bits--;
    wide.bits = TILE_BITS - narrow.bits;
    int64_t tiles = td_grid_count(&body.grid) * divide_up(body.read.size, 1 << body.read.bits) *
                    divide_up(body.written.size, 1 << body.written.bits);
    return for_each_tile(body, tiles, (TILE + (1U << body.written.bits)) * sizeof(Unit), stream);
}

/* The index at `place`, counted from the axis's start, or -1 if it is out of range. */
__device__ int64_t checked_index(td_elements indices, int64_t place, int64_t size, bool from_end,
                                 td_error_sink errors) {
    int64_t index = load<int64_t>(indices, place);
    if (index < size && index >= (from_end ? -size : 0))
        return index < 0 ? index + size : index;
    report(errors, TD_BAD_INDEX, index, size);
    return -1;
}

struct gatherer : td_gather_work {
    __device__ void operator()(int64_t item) const {
        int64_t table = item, column = split_off(table, width), place = split_off(table, count);
        int64_t row = checked_index(indices, place, height, true, errors);
        int64_t source = (((table * height) + row) * width) + column;
        write_unit(unit, to, item, read_unit(unit, row < 0 ? nullptr : from, source));
    }
};

struct flat_ids : td_ids_work {
    __device__ void operator()(int64_t item) const {
        int64_t id = locate(places, item).of[0];
        TD_ROLLED
        for (int axis = 0; axis < tuple.rank; axis++) {
            int64_t index = checked_index(indices, (item * tuple.rank) + axis, tuple.sizes[axis],
                                          from_end, errors);
            id += TD_MAX(index, 0) * tuple.strides[0][axis];
        }
        ids[item] = id;
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_move(const td_move_work *work, cudaStream_t stream) {
    const td_grid &grid = work->grid;
    int read = td::adjacent_axis(grid, 1), written = td::adjacent_axis(grid, 0);
    if (read < 0 || written < 0 || read == written || work->from_unit != work->unit ||
        work->unit == 16 || grid.sizes[read] * grid.sizes[written] < td::WORTH_TILING)
        return td::for_each(td::strided_copy{*work}, td_grid_count(&grid), stream);
    switch (work->unit) {
    case 8:
        return td::transpose<uint64_t>(*work, read, written, stream);
    case 4:
        return td::transpose<uint32_t>(*work, read, written, stream);
    case 2:
        return td::transpose<uint16_t>(*work, read, written, stream);
    default:
        return td::transpose<uint8_t>(*work, read, written, stream);
    }
}

cudaError_t td_launch_gather(const td_gather_work *work, cudaStream_t stream) {
    return td::for_each(td::gatherer{*work}, work->outer * work->count * work->width, stream);
}

cudaError_t td_launch_ids(const td_ids_work *work, cudaStream_t stream) {
    return td::for_each(td::flat_ids{*work}, td_grid_count(&work->places), stream);
}
