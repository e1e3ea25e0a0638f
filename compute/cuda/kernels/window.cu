/* Pools, and the patches that make a convolution a product. A thread has one channel of one pixel
 * of what is written, so a gradient gathers rather than scatters, and repeats bit for bit. */
#include "compute/cuda/kernels/elements.cuh"

namespace td {
namespace {

struct pixel {
    int64_t image, at[TD_WINDOW_AXES];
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
    template <int i = 0, class Visit>
    __device__ void each_input(const pixel &output, int64_t input, uint64_t tap,
                               Visit visit) const {
        if constexpr (i == TD_WINDOW_AXES) {
            visit(input, (int64_t)tap);
        } else {
            const td_window_axis &axis = window.axes[i];
            int64_t start = td_window_start(&axis, output.at[i]);
            td_interval within = td_steps_within(start, axis.dilation, axis.kernel, axis.input);
            TD_ROLLED
            for (int64_t step = within.first; step < within.end; step++)
                each_input<i + 1>(output, (input * axis.input) + start + (step * axis.dilation),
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

    /* The first NaN, or else the first of the largest; -1 for a window in the padding. */
    __device__ int64_t find_winner(td_elements x, const pixel &output, int64_t channel,
                                   T &largest) const {
        int64_t winner = -1;
        largest = -INFINITY;
        each_input(output, output.image, 0, [&](int64_t input, int64_t) {
            T value = load<T>(x, (input * channels) + channel);
            if (winner < 0 || value > largest || (isnan(value) && !isnan(largest))) {
                winner = input;
                largest = value;
            }
        });
        return winner;
    }
};

template <class T> struct patching : windowed<T> {
    __device__ void operator()(int64_t item) const {
        int64_t index = item, channel = split_off(index, this->channels);
        pixel output = this->pixel_at(index, false);
        int64_t next = item * this->taps(), first = next;
        auto pad_up_to = [&](int64_t end) {
            for (; next < end; next++)
                store(this->to, next, (T)0);
        };
        this->each_input(output, output.image, 0, [&](int64_t input, int64_t tap) {
            pad_up_to(first + tap);
            store(this->to, next++, load<T>(this->from, (input * this->channels) + channel));
        });
        pad_up_to(first + this->taps());
    }
};

template <class T> struct pooling : windowed<T> {
    __device__ void operator()(int64_t item) const {
        int64_t index = item, channel = split_off(index, this->channels);
        pixel output = this->pixel_at(index, false);
        T result = 0;
        if (this->formula == TD_POOL_MAX) {
            this->find_winner(this->from, output, channel, result);
        } else {
            bool is_mean = this->formula == TD_POOL_MEAN;
            this->each_input(output, output.image, 0, [&](int64_t input, int64_t tap) {
                T weight = is_mean ? 1 : load<T>(this->other, (channel * this->taps()) + tap);
                result += weight * load<T>(this->from, (input * this->channels) + channel);
            });
            result /= (T)td_window_divisor(&this->window, output.at, this->divisor);
        }
        store(this->to, item, result);
    }
};

template <class T> struct spreading : windowed<T> {
    __device__ T share(int64_t input, int64_t reader, int64_t channel, int64_t tap) const {
        int64_t place = (reader * this->channels) + channel;
        if (this->formula == TD_FROM_PATCHES)
            return load<T>(this->from, (place * this->taps()) + tap);
        pixel output = this->pixel_at(reader, false);
        T given = load<T>(this->from, place), largest;
        if (this->formula == TD_POOL_MEAN_GRADIENT)
            return given / (T)td_window_divisor(&this->window, output.at, this->divisor);
        return this->find_winner(this->other, output, channel, largest) == input ? given : 0;
    }

    __device__ void operator()(int64_t item) const {
        int64_t index = item, channel = split_off(index, this->channels);
        pixel input = this->pixel_at(index, true);
        T sum = 0;
        this->each_reader(input, input.image, 0, [&](int64_t reader, int64_t tap) {
            sum += share(index, reader, channel, tap);
        });
        store(this->to, item, sum);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_window(const td_window_work *work, cudaStream_t lane) {
    bool spreads = work->formula == TD_FROM_PATCHES || work->formula == TD_POOL_MAX_GRADIENT ||
                   work->formula == TD_POOL_MEAN_GRADIENT;
    int64_t count = work->batch * work->channels;
    for (const td_window_axis &axis : work->window.axes)
        count *= spreads ? axis.input : axis.output;
    return td::in_real_type(work->to.dtype, [&](auto zero) {
        using T = decltype(zero);
        if (spreads)
            return td::for_each(td::spreading<T>{{*work}}, count, lane);
        if (work->formula == TD_TO_PATCHES)
            return td::for_each(td::patching<T>{{*work}}, count, lane);
        return td::for_each(td::pooling<T>{{*work}}, count, lane);
    });
}
