/* Pools, and the patches that make a convolution a product. A thread has four channels of one
 * pixel of what is written, so a gradient gathers rather than scatters, and repeats bit for bit. */
#include "compute/cuda/kernels/device/elements.cuh"

namespace td {
namespace {

struct pixel {
    int64_t image, at[TD_WINDOW_AXES];
};

/* Along one axis of a kernel, whose size TD_WINDOW_LIMIT bounds. */
struct tap_range {
    int first, end;
};

template <class T> struct windowed : td_window_work {
    __device__ pixel pixel_at(int64_t index, bool of_input) const {
        pixel found;
        TD_UNROLLED
        for (int i = TD_WINDOW_AXES - 1; i >= 0; i--)
            found.at[i] = split_off(index, of_input ? window.axes[i].input : window.axes[i].output);
        found.image = index;
        return found;
    }

    __device__ int64_t taps() const {
        return window.axes[0].kernel * window.axes[1].kernel * window.axes[2].kernel;
    }

    /* Calls `visit(input pixel, tap)` for what an output reads within the image. Taps are numbered
     * as in a filter, and for a pool may wrap. */
    template <class Visit> __device__ void each_input(const pixel &output, Visit visit) const {
        tap_range within[TD_WINDOW_AXES];
        TD_UNROLLED
        for (int i = 0; i < TD_WINDOW_AXES; i++) {
            const td_window_axis &axis = window.axes[i];
            td_interval steps = td_steps_within(td_window_start(&axis, output.at[i]), axis.dilation,
                                                axis.kernel, axis.input);
            within[i] = {(int)steps.first, (int)steps.end};
        }
        each_step<0>(output, within, output.image, 0, visit);
    }

    template <int i, class Visit>
    __device__ void each_step(const pixel &output, const tap_range *within, int64_t input,
                              uint64_t tap, Visit visit) const {
        if constexpr (i == TD_WINDOW_AXES) {
            visit(input, (int64_t)tap);
        } else {
            const td_window_axis &axis = window.axes[i];
            int64_t start = (input * axis.input) + td_window_start(&axis, output.at[i]);
            TD_ROLLED
            for (int step = within[i].first; step < within[i].end; step++)
                each_step<i + 1>(output, within, start + (step * axis.dilation),
                                 (tap * axis.kernel) + step, visit);
        }
    }

    /* Calls `visit(output pixel, tap)` for each output that reads an input. */
    template <int i = 0, class Visit>
    __device__ void each_reader(const pixel &input, int64_t output, uint64_t tap,
                                Visit visit) const {
        if constexpr (i == TD_WINDOW_AXES) {
            visit(output, (int64_t)tap);
        } else {
            const td_window_axis &axis = window.axes[i];
            int64_t reach = input.at[i] + axis.before, last = reach;
            if (reach < 0)
                return;
            split_off(last, axis.stride);
            TD_ROLLED
            for (int64_t at = TD_MIN(last, axis.output - 1); at >= 0; at--) {
                int64_t step = reach - (at * axis.stride);
                bool is_tap = axis.dilation == 1 || split_off(step, axis.dilation) == 0;
                if (step >= axis.kernel)
                    break;
                if (is_tap)
                    each_reader<i + 1>(input, (output * axis.output) + at,
                                       (tap * axis.kernel) + step, visit);
            }
        }
    }

    __device__ quad<T> read(td_elements all, int64_t row, columns own) const {
        return load_quad<T>(all, (row * channels) + own.first, own.count);
    }

    __device__ void write(int64_t row, columns own, quad<T> values) const {
        store_quad(to, (row * channels) + own.first, own.count, values);
    }

    /* The winner is the first NaN, or else the first of the largest. Lanes of `wins` say whether
     * that is the input `candidate`. */
    __device__ quad<T> find_largest(td_elements x, const pixel &output, columns own,
                                    int64_t candidate, quad<bool> &wins) const {
        quad<T> largest = repeated((T)-INFINITY);
        bool is_first = true;
        each_input(output, [&](int64_t input, int64_t) {
            quad<T> values = read(x, input, own);
            TD_FOR_EACH_LANE (i) {
                T value = values.at[i];
                if (is_first || value > largest.at[i] || (isnan(value) && !isnan(largest.at[i]))) {
                    wins.at[i] = input == candidate;
                    largest.at[i] = value;
                }
            }
            is_first = false;
        });
        return largest;
    }

    __device__ quad<T> weighted(quad<T> values, int64_t tap, columns own) const {
        return each_lane([](T a, T b) { return a * b; }, values, read(other, tap, own));
    }

    __device__ quad<T> averaged(quad<T> values, const pixel &output) const {
        T count = (T)td_window_divisor(&window, output.at, divisor);
        return each_lane([&](T value) { return value / count; }, values);
    }
};

/* im2col: a thread copies one tap of one output's patch, or zeros for padding. */
template <class T> struct patching : windowed<T> {
    __device__ void operator()(int64_t row) const {
        columns own = split_off_quad(row, this->channels);
        int64_t index = row, tap[TD_WINDOW_AXES];
        TD_UNROLLED
        for (int i = TD_WINDOW_AXES - 1; i >= 0; i--)
            tap[i] = split_off(index, this->window.axes[i].kernel);
        int64_t group = split_off(index, this->groups);
        pixel output = this->pixel_at(index, false);
        int64_t input = output.image;
        bool is_padding = false;
        TD_UNROLLED
        for (int i = 0; i < TD_WINDOW_AXES; i++) {
            const td_window_axis &axis = this->window.axes[i];
            int64_t at = td_window_start(&axis, output.at[i]) + (tap[i] * axis.dilation);
            is_padding |= at < 0 || at >= axis.input;
            input = is_padding ? 0 : (input * axis.input) + at;
        }
        quad<T> values = {};
        if (!is_padding)
            values = this->read(this->from, (input * this->groups) + group, own);
        this->write(row, own, values);
    }
};

/* Each output combines the inputs in its window: the pools, and a depthwise convolution. */
template <class T> struct pooling : windowed<T> {
    __device__ void operator()(int64_t row) const {
        columns own = split_off_quad(row, this->channels);
        pixel output = this->pixel_at(row, false);
        quad<bool> unused;
        if (this->formula == TD_POOL_MAX)
            return this->write(row, own, this->find_largest(this->from, output, own, -1, unused));
        bool is_mean = this->formula == TD_POOL_MEAN;
        quad<T> sum = {};
        this->each_input(output, [&](int64_t input, int64_t tap) {
            quad<T> values = this->read(this->from, input, own);
            sum = combine(TD_FOLD_SUM, sum, is_mean ? values : this->weighted(values, tap, own));
        });
        this->write(row, own, is_mean ? this->averaged(sum, output) : sum);
    }
};

/* The transposes of those two: each input sums over the outputs that read it. The pools' gradients
 * are compiled apart, since they need more registers. */
template <class T, bool pools> struct spreading : windowed<T> {
    /* What an input gets of the value `given` at one of its readers, under a pool. */
    __device__ quad<T> share(quad<T> given, int64_t input, int64_t reader, columns own) const {
        pixel output = this->pixel_at(reader, false);
        if (this->formula == TD_POOL_MEAN_GRADIENT)
            return this->averaged(given, output);
        quad<bool> wins = {};
        this->find_largest(this->other, output, own, input, wins);
        return each_lane([](bool won, T value) { return won ? value : 0; }, wins, given);
    }

    __device__ void operator()(int64_t row) const {
        columns own = split_off_quad(row, this->channels);
        int64_t index = row, group = split_off(index, this->groups);
        pixel input = this->pixel_at(index, true);
        bool has_patches = !pools && this->formula == TD_FROM_PATCHES;
        quad<T> sum = {};
        this->each_reader(input, input.image, 0, [&](int64_t reader, int64_t tap) {
            int64_t source =
                has_patches ? (((reader * this->groups) + group) * this->taps()) + tap : reader;
            quad<T> given = this->read(this->from, source, own);
            if constexpr (pools)
                given = share(given, index, reader, own);
            else if (!has_patches)
                given = this->weighted(given, tap, own);
            sum = combine(TD_FOLD_SUM, sum, given);
        });
        this->write(row, own, sum);
    }
};

} // namespace

template <class T> constexpr int BLOCKS_TO_FIT<spreading<T, true>> = 2;

} // namespace td

cudaError_t td_launch_window(const td_window_work *work, cudaStream_t stream) {
    td_window_formula formula = work->formula;
    bool unpools = formula == TD_POOL_MAX_GRADIENT || formula == TD_POOL_MEAN_GRADIENT;
    bool spreads = unpools || formula == TD_FROM_PATCHES || formula == TD_DEPTHWISE_TRANSPOSED;
    int64_t count = work->batch * work->groups * td::quads_in(work->channels);
    for (const td_window_axis &axis : work->window.axes)
        count *= spreads ? axis.input : axis.output * (formula == TD_TO_PATCHES ? axis.kernel : 1);
    return td::in_real_type(work->to.dtype, [&](auto zero) {
        using T = decltype(zero);
        if (unpools)
            return td::for_each(td::spreading<T, true>{{*work}}, count, stream);
        if (spreads)
            return td::for_each(td::spreading<T, false>{{*work}}, count, stream);
        if (formula == TD_TO_PATCHES)
            return td::for_each(td::patching<T>{{*work}}, count, stream);
        return td::for_each(td::pooling<T>{{*work}}, count, stream);
    });
}
