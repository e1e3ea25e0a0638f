/* What works along a row or an axis: reductions, softmax, its losses, and normalisation. */
#include "compute/cuda/kernels/elements.cuh"

#include <limits>

namespace td {
namespace {

template <class T> T neutral(td_fold fold) {
    using limits = std::numeric_limits<T>;
    T highest = limits::has_infinity ? limits::infinity() : limits::max();
    T lowest = limits::has_infinity ? -limits::infinity() : limits::lowest();
    return fold == TD_FOLD_MAX ? lowest : fold == TD_FOLD_MIN ? highest : fold == TD_FOLD_PRODUCT;
}

/* Adjacent elements go to a team. Otherwise a thread walks down a column beside its neighbours. */
template <class T, bool in_teams> struct reduction : td_reduce_work {
    T start;
    __device__ void operator()(int64_t item) const {
        int64_t line = item, column = split_off(line, inner);
        int64_t first = split_off(line, parts) * part_length;
        int64_t count = TD_MIN(part_length, length - first);
        auto term = [&](int64_t i) {
            return load<T>(from, (((line * length) + first + i) * inner) + column);
        };
        T result = start;
        if constexpr (in_teams)
            result =
                fold_together(count, start, term, [&](T a, T b) { return combine(fold, a, b); });
        else
            for (int64_t i = 0; i < count; i++)
                result = combine(fold, result, term(i));
        if (!in_teams || leads_team())
            store(to, item, divisor < 0 ? result : result / (T)divisor);
    }
};

template <class T> struct softmax : td_softmax_work {
    __device__ void gradient(int64_t first) const {
        auto dy = [&](int64_t i) { return load<T>(inputs[0], first + i); };
        auto y = [&](int64_t i) { return load<T>(inputs[1], first + i); };
        T expected = sum_together<T>(length, [&](int64_t i) { return dy(i) * y(i); });
        share_out(length, [&](int64_t i) { store(output, first + i, (dy(i) - expected) * y(i)); });
    }

    __device__ void operator()(int64_t row) const {
        int64_t first = row * length;
        if (formula == TD_ROW_SOFTMAX_GRADIENT)
            return gradient(first);
        auto x = [&](int64_t i) { return load<T>(inputs[0], first + i); };
        int64_t label = inputs[1].data ? ((const int64_t *)inputs[1].data)[row] : -1;
        if (formula == TD_ROW_LABEL_LOSS) {
            if (leads_team())
                store(output, row, label < 0 ? 0 : -x(label));
            return;
        }
        T top = fold_together(length, (T)-INFINITY, x, [](T a, T b) { return fmax(a, b); });
        T sum = sum_together<T>(length, [&](int64_t i) { return exp(x(i) - top); });
        if (formula == TD_ROW_CROSS_ENTROPY) {
            if (leads_team())
                store(output, row, label < 0 ? 0 : log(sum) - (x(label) - top));
            return;
        }
        T rest = log(sum), dy = inputs[2].data ? load<T>(inputs[2], row) : 0;
        share_out(length, [&](int64_t i) {
            T y = formula == TD_ROW_LOG_SOFTMAX ? (x(i) - top) - rest : exp(x(i) - top) / sum;
            if (formula == TD_ROW_CROSS_ENTROPY_GRADIENT)
                y = label < 0 ? 0 : (y - (i == label)) * dy;
            store(output, first + i, y);
        });
    }
};

struct label_check : td_labels_work {
    __device__ void operator()(int64_t i) const {
        int64_t label = labels[i];
        bool counts = !ignores || label != ignored, is_class = label >= 0 && label < classes;
        if (counts && !is_class)
            refuse(alarm, TD_BAD_LABEL, label, classes);
        checked[i] = counts && is_class ? label : -1;
    }
};

template <class T> struct norm : td_norm_work {
    __device__ void operator()(int64_t row) const {
        int64_t first = row * length;
        auto given = [&](int64_t i) { return load<T>(x, first + i); };
        auto factor = [&](int64_t i) { return scale.data ? load<T>(scale, i) : 1; };
        T mean = centered ? sum_together<T>(length, given) / length : 0;
        T squares = sum_together<T>(length, [&](int64_t i) {
            T deviation = given(i) - mean;
            return deviation * deviation;
        });
        T inverse = 1 / sqrt((squares / length) + (T)epsilon);
        auto standard = [&](int64_t i) { return (given(i) - mean) * inverse; };
        if (!dy.data)
            return share_out(length, [&](int64_t i) {
                store(y, first + i, (standard(i) * factor(i)) + (bias.data ? load<T>(bias, i) : 0));
            });

        if (leads_team()) {
            statistics[2 * row] = mean;
            statistics[(2 * row) + 1] = inverse;
        }
        auto scaled = [&](int64_t i) { return load<T>(dy, first + i) * factor(i); };
        T shift = centered ? sum_together<T>(length, scaled) / length : 0;
        T stretch =
            sum_together<T>(length, [&](int64_t i) { return scaled(i) * standard(i); }) / length;
        share_out(y.data ? length : 0, [&](int64_t i) {
            store(y, first + i, (scaled(i) - shift - (standard(i) * stretch)) * inverse);
        });
    }
};

template <class T> struct norm_sums : td_norm_work {
    __device__ void operator()(int64_t item) const {
        int64_t part = item, column = split_off(part, length);
        T of_scale = 0, of_bias = 0;
        for (int64_t row = part * part_rows; row < TD_MIN(rows, (part + 1) * part_rows); row++) {
            T gradient = load<T>(dy, (row * length) + column);
            of_scale += gradient * (load<T>(x, (row * length) + column) - (T)statistics[2 * row]) *
                        (T)statistics[(2 * row) + 1];
            of_bias += gradient;
        }
        if (scale_sums.data)
            store(scale_sums, item, of_scale);
        if (bias_sums.data)
            store(bias_sums, item, of_bias);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_reduce(const td_reduce_work *work, cudaStream_t lane) {
    return td::in_type(work->from.dtype, [&](auto zero) {
        using T = decltype(zero);
        T start = td::neutral<T>(work->fold);
        int64_t count = work->outer * work->parts * work->inner;
        int64_t length = TD_MIN(work->length, work->part_length);
        if (work->inner == 1 && length >= td::WARP / 2)
            return td::for_each_in_teams(td::reduction<T, true>{*work, start}, count, length, lane);
        return td::for_each(td::reduction<T, false>{*work, start}, count, lane);
    });
}

cudaError_t td_launch_softmax(const td_softmax_work *work, cudaStream_t lane) {
    return td::in_real_type(work->output.dtype, [&](auto zero) {
        return td::for_each_in_teams(td::softmax<decltype(zero)>{*work}, work->rows, work->length,
                                     lane);
    });
}

cudaError_t td_launch_labels(const td_labels_work *work, cudaStream_t lane) {
    return td::for_each(td::label_check{*work}, work->count, lane);
}

cudaError_t td_launch_norm(const td_norm_work *work, cudaStream_t lane) {
    return td::in_real_type(work->x.dtype, [&](auto zero) {
        using T = decltype(zero);
        cudaError_t result =
            td::for_each_in_teams(td::norm<T>{*work}, work->rows, work->length, lane);
        if (result != cudaSuccess || !(work->scale_sums.data || work->bias_sums.data))
            return result;
        int64_t parts = (work->rows + work->part_rows - 1) / work->part_rows;
        return td::for_each(td::norm_sums<T>{*work}, parts * work->length, lane);
    });
}
