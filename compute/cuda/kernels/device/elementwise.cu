/* Runs a chain of the element-wise formulas, four elements of a row to a thread. A result stays in
 * registers for the next link; only one that is read later is set aside. */
#include "compute/cuda/kernels/device/elements.cuh"

namespace td {
namespace {

template <class real>
__device__ __forceinline__ real evaluate(td_formula formula, real a, real b, real c, real alpha,
                                         real beta) {
    switch (formula) {
#define CASE(name, expression)                                                                     \
    case TD_FORMULA_##name:                                                                        \
        return (real)(expression);
        TD_REAL_FORMULAS(CASE)
    default:
        return 0;
    }
}

/* A GPU's pow may miss a whole result by a few units in the last place: 3 to the power 1 can fall
 * just short of 3, and would then be stored in an integer as 2. */
template <class real> __device__ real settle_on_whole(real power) {
    real whole = rint(power), slack = (real)(sizeof(real) == sizeof(double) ? 0x1p-51 : 0x1p-21);
    return fabs(power - whole) <= slack * fabs(whole) ? whole : power;
}

/* One copy of the long formulas serves all lanes. */
template <class real>
__device__ __noinline__ real evaluate_any(td_formula formula, real a, real b, real c, real alpha,
                                          real beta) {
    real y = evaluate(formula, a, b, c, alpha, beta);
    return formula == TD_FORMULA_POW ? settle_on_whole(y) : y;
}

__device__ __noinline__ int64_t evaluate_integer(td_formula formula, int64_t a, int64_t b,
                                                 int64_t c, bool is_unsigned) {
    using real = int64_t;
    switch (formula) {
        TD_INTEGER_FORMULAS(CASE)
        TD_BIT_FORMULAS(CASE)
#undef CASE
    default:
        return 0;
    }
}

template <class T> struct chain : td_chain_work {
    __device__ quad<T> read(int input, int64_t row, columns own) const {
        const int64_t *steps = strides[input];
        int64_t offset = own.first * steps[rank - 1];
        TD_ROLLED
        for (int axis = rank - 2; axis >= 0; axis--)
            offset += (axis > 0 ? split_off(row, sizes[axis]) : row) * steps[axis];
        return steps[rank - 1] ? load_quad<T, ANY>(inputs[input], offset, own.count)
                               : repeated(load<T, ANY>(inputs[input], offset));
    }

    __device__ T apply_to_integers(td_formula formula, T a, T b, T c) const {
        td_arithmetic_fault fault =
            errors.record ? td_integer_fault(formula, a, b, lowest) : TD_NO_FAULT;
        if (fault != TD_NO_FAULT)
            report(errors, fault == TD_DIVISION_BY_ZERO ? TD_BAD_DIVISOR : TD_BAD_QUOTIENT,
                   output.dtype, 0);
        return evaluate_integer(formula, a, b, c, std::is_unsigned_v<T>);
    }

    __device__ quad<T> apply(const td_link &link, quad<T> a, quad<T> b, quad<T> c) const {
        quad<T> y;
        if constexpr (std::is_integral_v<T>) {
            TD_FOR_EACH_LANE (i)
                y.at[i] = apply_to_integers(link.formula, a.at[i], b.at[i], c.at[i]);
        } else {
/* The short, common formulas are inlined, and the rest go through one call. */
#define EACH_LANE(function, formula)                                                               \
    TD_FOR_EACH_LANE (i)                                                                           \
        y.at[i] = function<T>(formula, a.at[i], b.at[i], c.at[i], (T)link.alpha, (T)link.beta);    \
    break
#define SHORT(name)                                                                                \
    case TD_FORMULA_##name:                                                                        \
        EACH_LANE(evaluate, TD_FORMULA_##name)
            switch (link.formula) {
                SHORT(COPY);
                SHORT(ADD);
                SHORT(SUB);
                SHORT(MUL);
                SHORT(CLAMP);
                SHORT(RELU);
                SHORT(RELU_GRADIENT);
                SHORT(WHERE);
            default:
                EACH_LANE(evaluate_any, link.formula);
            }
        }
        return y;
    }

    __device__ void operator()(int64_t row) const {
        int64_t width = sizes[rank - 1];
        columns own = split_off_quad(row, width);
        quad<T> result = {}, registers[TD_LINKS];
        TD_ROLLED
        for (const td_link *link = links; link < links + length; link++) {
            auto operand = [&](int from) {
                if (from == TD_FROM_PREVIOUS)
                    return result;
                return from >= TD_FROM_REGISTER ? registers[from - TD_FROM_REGISTER]
                                                : read(from, row, own);
            };
            const int8_t *from = link->operands;
            quad<T> a = operand(from[0]), b = from[1] == from[0] ? a : operand(from[1]);
            result = apply(*link, a, b, from[2] == from[0] ? a : operand(from[2]));
            if (link->kept_in >= 0)
                registers[link->kept_in] = result;
        }
        store_quad<ANY>(output, (row * width) + own.first, own.count, result);
    }
};

} // namespace
} // namespace td

cudaError_t td_launch_chain(const td_chain_work *work, cudaStream_t stream) {
    int64_t count = td::quads_in(work->sizes[work->rank - 1]);
    for (int axis = 0; axis < work->rank - 1; axis++)
        count *= work->sizes[axis];
    return td::in_type(work->domain, [&](auto zero) {
        return td::for_each(td::chain<decltype(zero)>{*work}, count, stream);
    });
}
