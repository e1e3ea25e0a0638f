/* What works along a row or an axis: reductions, softmax, its losses, and normalisation. */
#include "compute/cuda/kernels/device/elements.cuh"

namespace td {
namespace {

/* A team folds a part of one row, or of four columns beside the teams of the next ones. */
template <class T> struct reduction : td_reduce_work {
    static constexpr int AHEAD = 4; /* loads that a thread starts before it waits for one */
    T start;

    __host__ __device__ int64_t quads_of_part(int64_t count) const {
        return inner == 1 ? quads_in(count) : count;
    }

    /* One member's share of `count` rows of `width` columns, from `base` on. */
    __device__ quad<T> fold_share(team crew, int64_t base, int64_t count, int width) const {
        int64_t quads = quads_of_part(count), steps = divide_up(quads, AHEAD);
        auto span_at = [&](int64_t place) {
            if (place >= quads)
                return columns{};
            return inner == 1 ? quad_at(place, count) : columns{place * inner, width};
        };
        quad<T> result = repeated(start);
        crew.share_out(steps, [&](int64_t step) {
            quad<T> terms[AHEAD] = {};
            int counts[AHEAD];
            TD_UNROLLED
            for (int k = 0; k < AHEAD; k++) {
                columns span = span_at(step + (k * steps));
                counts[k] = span.count;
                if (span.count > 0)
                    terms[k] = load_quad<T>(from, base + span.first, span.count);
            }
            TD_UNROLLED
            for (int k = 0; k < AHEAD; k++) {
                TD_FOR_EACH_LANE (i)
                    terms[k].at[i] = i < counts[k] ? terms[k].at[i] : start;
                result = combine(fold, result, terms[k]);
            }
        });
        return result;
    }

    __device__ void operator()(int64_t part, team crew) const {
        columns own = split_off_quad(part, inner);
        int64_t line = part, first = split_off(line, parts) * part_length;
        quad<T> result = fold_share(crew, (((line * length) + first) * inner) + own.first,
                                    TD_MIN(part_length, length - first), own.count);
        TD_FOR_EACH_LANE (i)
            if (i > 0 && inner == 1)
                result.at[0] = combine(fold, result.at[0], result.at[i]);
        result = join_lanes(crew, fold, result, (int)TD_MIN(inner, LANES));
        if (!crew.leads())
            return;
        if (divisor >= 0)
            result = each_lane([&](T sum) { return sum / (T)divisor; }, result);
        store_quad(to, (part * inner) + own.first, own.count, result);
    }
};

/* A row of an operand. One that is absent reads as `otherwise`. */
template <class T> struct row_of {
    td_elements all;
    int64_t first;
    T otherwise;

    __device__ quad<T> read(columns own) const {
        return all.data ? load_quad<T>(all, first + own.first, own.count) : repeated(otherwise);
    }
};

template <class T> struct one_hot {
    int64_t place;

    __device__ quad<T> read(columns own) const {
        int64_t lane = place - own.first;
        return {(T)(lane == 0), (T)(lane == 1), (T)(lane == 2), (T)(lane == 3)};
    }
};

/* A team's passes along rows. A formula is given one element of each. */
template <class T> struct passes {
    team crew;
    int64_t length;

    template <class Combine, class Formula, class... Rows>
    __device__ T fold(T start, Combine combine, Formula formula, Rows... rows) const {
        crew.share_out(quads_in(length), [&](int64_t place) {
            columns own = quad_at(place, length);
            quad<T> terms = each_lane(formula, rows.read(own)...);
            TD_FOR_EACH_LANE (i)
                start = i < own.count ? combine(start, terms.at[i]) : start;
        });
        return crew.join(start, combine);
    }

    template <class Formula, class... Rows> __device__ T sum(Formula formula, Rows... rows) const {
        return fold(
            0, [](T a, T b) { return a + b; }, formula, rows...);
    }

    template <class Formula, class... Rows> __device__ T mean(Formula formula, Rows... rows) const {
        return sum(formula, rows...) / (T)length;
    }

    template <class Formula, class... Rows>
    __device__ void write(row_of<T> to, Formula formula, Rows... rows) const {
        crew.share_out(quads_in(length), [&](int64_t place) {
            columns own = quad_at(place, length);
            store_quad(to.all, to.first + own.first, own.count,
                       each_lane(formula, rows.read(own)...));
        });
    }
};

/* One body serves all the row formulas, since most begin with a row's maximum and its sum of
 * exponentials. A negative label is one that is ignored. */
template <class T> struct softmax : td_softmax_work {
    __device__ void gradient(passes<T> pass, int64_t first) const {
        row_of<T> dys = {inputs[0], first}, ys = {inputs[1], first};
        T expected = pass.sum([](T dy, T y) { return dy * y; }, dys, ys);
        pass.write(
            {output, first}, [&](T dy, T y) { return (dy - expected) * y; }, dys, ys);
    }

    __device__ void operator()(int64_t row, team crew) const {
        passes<T> pass = {crew, length};
        row_of<T> xs = {inputs[0], row * length};
        if (formula == TD_ROW_SOFTMAX_GRADIENT)
            return gradient(pass, xs.first);
        int64_t label = inputs[1].data ? ((const int64_t *)inputs[1].data)[row] : -1;
        T top = 0, sum = 1;
        if (formula != TD_ROW_LABEL_LOSS) {
            top = pass.fold(
                -INFINITY, [](T a, T b) { return fmax(a, b); }, [](T x) { return x; }, xs);
            sum = pass.sum([&](T x) { return exp(x - top); }, xs);
        }
        T rest = log(sum), share = 1 / sum;
        if (formula == TD_ROW_LABEL_LOSS || formula == TD_ROW_CROSS_ENTROPY) {
            if (crew.leads())
                store(output, row,
                      label < 0 ? 0 : rest - (load<T>(xs.all, xs.first + label) - top));
            return;
        }
        T dy = inputs[2].data ? load<T>(inputs[2], row) : 1;
        bool is_ignored = inputs[1].data && label < 0;
        auto result = [&](T x, T wanted) {
            if (formula == TD_ROW_LOG_SOFTMAX)
                return (x - top) - rest;
            return is_ignored ? 0 : ((exp(x - top) * share) - wanted) * dy;
        };
        pass.write({output, xs.first}, result, xs, one_hot<T>{label});
    }
};

struct label_check : td_labels_work {
    __device__ void operator()(int64_t i) const {
        int64_t label = labels[i];
        bool counts = !ignores || label != ignored, is_class = label >= 0 && label < classes;
        if (counts && !is_class)
            report(errors, TD_BAD_LABEL, label, classes);
        checked[i] = counts && is_class ? label : -1;
    }
};

/* Normalises a row, or with `dy` gives its gradient and leaves its statistics for norm_sums. */
template <class T> struct norm : td_norm_work {
    __device__ void operator()(int64_t row, team crew) const {
        passes<T> pass = {crew, length};
        row_of<T> xs = {x, row * length}, ys = {y, xs.first}, dys = {dy, xs.first};
        row_of<T> factors = {scale, 0, 1}, terms = {bias, 0, 0};
        T mean = centered ? pass.mean([](T given) { return given; }, xs) : 0;
        T variance = pass.mean([&](T given) { return (given - mean) * (given - mean); }, xs);
        T inverse = 1 / sqrt(variance + (T)epsilon);
        auto standard = [&](T given) { return (given - mean) * inverse; };
        auto forward = [&](T given, T factor, T term) { return (standard(given) * factor) + term; };
        if (!dy.data)
            return pass.write(ys, forward, xs, factors, terms);

        if (crew.leads()) {
            ((T *)statistics)[2 * row] = mean;
            ((T *)statistics)[(2 * row) + 1] = inverse;
        }
        if (!y.data)
            return;
        auto scaled = [](T slope, T factor) { return slope * factor; };
        auto aligned = [&](T slope, T factor, T given) { return slope * factor * standard(given); };
        T shift = centered ? pass.mean(scaled, dys, factors) : 0;
        T stretch = pass.mean(aligned, dys, factors, xs);
        auto backward = [&](T slope, T factor, T given) {
            return ((slope * factor) - shift - (standard(given) * stretch)) * inverse;
        };
        pass.write(ys, backward, dys, factors, xs);
    }
};

/* The gradients of the scale and the bias, each summed over one part of the rows. */
template <class T> struct norm_sums : td_norm_work {
    __device__ void operator()(int64_t part, team crew) const {
        columns own = split_off_quad(part, length);
        quad<T> of_scale = {}, of_bias = {};
        crew.share_out(TD_MIN(part_rows, rows - (part * part_rows)), [&](int64_t step) {
            int64_t row = (part * part_rows) + step;
            T mean = ((const T *)statistics)[2 * row];
            T inverse = ((const T *)statistics)[(2 * row) + 1];
            quad<T> slopes = row_of<T>{dy, row * length}.read(own);
            quad<T> given = row_of<T>{x, row * length}.read(own);
            TD_FOR_EACH_LANE (i) {
                of_scale.at[i] += slopes.at[i] * (given.at[i] - mean) * inverse;
                of_bias.at[i] += slopes.at[i];
            }
        });
        auto finish = [&](td_elements sums, quad<T> own_sums) {
            own_sums = join_lanes(crew, TD_FOLD_SUM, own_sums);
            if (sums.data && crew.leads())
                store_quad(sums, (part * length) + own.first, own.count, own_sums);
        };
        finish(scale_sums, of_scale);
        finish(bias_sums, of_bias);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_reduce(const td_reduce_work *work, cudaStream_t stream) {
    return td::in_type(work->from.dtype, [&](auto zero) {
        using T = decltype(zero);
        td::reduction<T> body = {*work, td::neutral<T>(work->fold)};
        int64_t across = td::quads_in(work->inner);
        int64_t quads = body.quads_of_part(TD_MIN(work->length, work->part_length));
        return td::for_each_in_teams(body, work->outer * work->parts * across,
                                     td::divide_up(quads, body.AHEAD), across, stream);
    });
}

cudaError_t td_launch_softmax(const td_softmax_work *work, cudaStream_t stream) {
    int64_t steps = work->formula == TD_ROW_LABEL_LOSS ? 1 : td::quads_in(work->length);
    return td::in_real_type(work->output.dtype, [&](auto zero) {
        return td::for_each_in_teams(td::softmax<decltype(zero)>{*work}, work->rows, steps, 1,
                                     stream);
    });
}

cudaError_t td_launch_labels(const td_labels_work *work, cudaStream_t stream) {
    return td::for_each(td::label_check{*work}, work->count, stream);
}

cudaError_t td_launch_norm(const td_norm_work *work, cudaStream_t stream) {
    return td::in_real_type(work->x.dtype, [&](auto zero) {
        using T = decltype(zero);
        int64_t quads = td::quads_in(work->length);
        cudaError_t result =
            td::for_each_in_teams(td::norm<T>{*work}, work->rows, quads, 1, stream);
        if (result != cudaSuccess || !(work->scale_sums.data || work->bias_sums.data))
            return result;
        return td::for_each_in_teams(td::norm_sums<T>{*work},
                                     td::divide_up(work->rows, work->part_rows) * quads,
                                     TD_MIN(work->rows, work->part_rows), quads, stream);
    });
}
