/* The one kernel of all element-wise ops. It takes the output a block at a time: it finds, converts
 * or gathers each input's part, and runs the chain's formulas over that while it is in the nearest
 * cache. */
#include "compute/ops/common/elementwise.h"
#include "compute/core/kernel.h"
#include "compute/cpu/formulas.h"
#include "compute/cpu/vector/convert.h"

#include <string.h>

enum {
    BLOCK = 1024,
    TILE = 16 * BLOCK,
    /* The padding keeps registers out of each other's cache sets. */
    REGISTER_BYTES = (BLOCK * sizeof(double)) + (5 * TD_ALIGNMENT),
};
_Static_assert((size_t)TD_CHAIN_REGISTERS *REGISTER_BYTES <= TD_SCRATCH_BYTES, "registers fit");

typedef struct {
    const char *data;
    td_dtype dtype;
    int64_t width; /* of an element, in bytes */
    enum {
        ABSENT,
        WHOLE,    /* it is not broadcast */
        SINGLE,   /* it has one element */
        PERIODIC, /* it is the same in every row */
        STRIDED,
    } kind;
} source;

typedef struct {
    td_chain chain;
    td_broadcast_walk walk; /* set only if a source is PERIODIC or STRIDED */
    source sources[TD_CHAIN_INPUTS];
    size_t source_count;
    td_tensor *output;
    td_dtype dtype; /* of the registers */
    int64_t width;
    td_isa isa;
    int64_t row_length;
    int64_t rows_per_block; /* 0 when rows are long: a block is then a part of one */
    _Atomic td_arithmetic_fault fault;
} pass;

/* `count` elements from `offset` on, or one that is repeated; in `buffer` if they need converting.
 */
static inline td_formula_operand read_run(const pass *self, const source *from, int64_t offset,
                                          int64_t count, bool repeated, void *buffer) {
    td_formula_operand operand = {from->data + (offset * from->width), repeated ? 0 : SIZE_MAX};
    if (from->dtype != self->dtype) {
        td_vector_convert(self->isa)->convert(buffer, self->dtype, operand.data, from->dtype,
                                              repeated ? 1 : (size_t)count);
        operand.data = buffer;
    }
    return operand;
}

static void fill(const pass *self, char *to, const void *element, int64_t count) {
    if (self->dtype == TD_FLOAT32) {
        td_vector_formulas(self->isa)->fill((float *)to, *(const float *)element, (size_t)count);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        memmove(to + (i * (int64_t)sizeof(double)), element, sizeof(double));
}

/* Lays an input's part of several short rows side by side. */
static td_formula_operand gather_rows(const pass *self, size_t input, int64_t row, int64_t count,
                                      char *buffer) {
    int rank = self->walk.rank;
    const int64_t *strides = self->walk.strides[input];
    int64_t length = self->row_length, period = self->walk.sizes[rank - 2];
    int64_t offset = td_broadcast_row(&self->walk, input, row),
            until_carry = period - (row % period);
    bool repeated = strides[rank - 1] == 0;
    for (char *to = buffer; to < buffer + (count * self->width); to += length * self->width) {
        const void *from = read_run(self, &self->sources[input], offset, length, repeated, to).data;
        if (repeated)
            fill(self, to, from, length);
        else if (from != to)
            memcpy(to, from, (size_t)(length * self->width));
        row++;
        offset =
            --until_carry ? offset + strides[rank - 2] : td_broadcast_row(&self->walk, input, row);
        until_carry = until_carry ? until_carry : period;
    }
    return (td_formula_operand){buffer, SIZE_MAX};
}

/* Points an input's register at a block. In a tile's later blocks it may be right already. */
static void load(const pass *self, size_t input, int64_t at, int64_t count, bool is_first,
                 td_formula_operand *operand, char *buffer) {
    const source *from = &self->sources[input];
    bool is_fixed = from->kind == SINGLE || (from->kind == PERIODIC && self->rows_per_block);
    if (from->kind == ABSENT || (is_fixed && !is_first))
        return;
    if (from->kind == WHOLE || from->kind == SINGLE) {
        *operand = read_run(self, from, is_fixed ? 0 : at, count, is_fixed, buffer);
        return;
    }
    int64_t row = at / self->row_length, column = at % self->row_length;
    if (self->rows_per_block) {
        *operand = gather_rows(self, input, row, count, buffer);
        return;
    }
    int64_t stride = self->walk.strides[input][self->walk.rank - 1];
    int64_t offset = td_broadcast_row(&self->walk, input, row) + (column * stride);
    *operand = read_run(self, from, offset, count, stride == 0, buffer);
}

static void check_division(pass *self, const td_formula_run *run) {
    td_dtype dtype = self->output->dtype;
    int64_t lowest =
        td_dtype_in(dtype, TD_SIGNED) ? INT64_MIN >> (64 - 8 * td_dtype_size(dtype)) : 0;
    const int64_t *a = run->a.data, *b = run->b.data;
    for (size_t i = 0; i < run->count; i++) {
        td_arithmetic_fault fault =
            td_integer_fault(run->formula, a[i & run->a.mask], b[i & run->b.mask], lowest);
        if (fault != TD_NO_FAULT) {
            self->fault = fault;
            return;
        }
    }
}

static void execute(pass *self, const td_formula_run *run) {
    if (self->dtype == TD_FLOAT32) {
        td_formula_on_floats(run, self->isa);
    } else if (self->dtype == TD_FLOAT64) {
        td_formula_on_doubles(run);
    } else {
        if (td_formula_divides(run->formula))
            check_division(self, run);
        td_formula_on_integers(run, self->dtype == TD_UINT64);
    }
}

static void run_chain(pass *self, td_formula_operand *registers, int64_t at, int64_t count,
                      char *scratch) {
    td_dtype dtype = self->output->dtype;
    void *target = (char *)self->output->data + ((size_t)at * td_dtype_size(dtype));
    const td_instruction *last = &self->chain.code[self->chain.length - 1];
    for (const td_instruction *next = self->chain.code; next <= last; next++) {
        void *buffer = scratch + ((size_t)next->result * REGISTER_BYTES);
        td_formula_run run = {
            .formula = next->formula,
            .alpha = next->alpha,
            .beta = next->beta,
            .a = registers[next->operands[0]],
            .b = registers[next->operands[1]],
            .c = registers[next->operands[2]],
            .result = next == last && dtype == self->dtype ? target : buffer,
            .count = (size_t)count,
        };
        execute(self, &run);
        registers[next->result] = (td_formula_operand){run.result, SIZE_MAX};
    }
    if (dtype != self->dtype)
        td_vector_convert(self->isa)->convert(target, dtype, registers[last->result].data,
                                              self->dtype, (size_t)count);
}

/* The most elements that a block at `at` may have. */
static int64_t block_length(const pass *self, int64_t at) {
    if (self->rows_per_block)
        return self->rows_per_block * self->row_length;
    return TD_MIN(BLOCK, self->row_length - (at < self->row_length ? at : at % self->row_length));
}

static void run_tile(void *context, int64_t first, int64_t end, void *scratch) {
    pass *self = context;
    td_formula_operand registers[TD_CHAIN_REGISTERS];
    for (int64_t at = first, count; at < end; at += count) {
        count = block_length(self, at);
        count = TD_MIN(count, end - at);
        for (size_t i = 0; i < self->source_count; i++)
            load(self, i, at, count, at == first, &registers[i],
                 (char *)scratch + (i * REGISTER_BYTES));
        run_chain(self, registers, at, count, scratch);
    }
}

static source source_of(const td_tensor *input, int64_t output_count) {
    if (!input)
        return (source){.kind = ABSENT};
    int64_t count = td_tensor_count(input);
    source found = {input->data, input->dtype, (int64_t)td_dtype_size(input->dtype), STRIDED};
    if (count == 1)
        found.kind = SINGLE;
    else if (count == output_count)
        found.kind = WHOLE;
    return found;
}

/* Cuts the output into the rows that its strided inputs need. */
static void find_rows(pass *self, const td_call *call) {
    td_broadcast_walk_of(call, &self->walk);
    int last = self->walk.rank - 1;
    self->row_length = self->walk.sizes[last];
    self->rows_per_block = self->row_length > BLOCK / 4 ? 0 : BLOCK / self->row_length;
    for (size_t i = 0; i < self->source_count; i++)
        if (self->sources[i].kind == STRIDED && self->walk.strides[i][last] == 1 &&
            td_tensor_count(call->inputs[i]) == self->row_length)
            self->sources[i].kind = PERIODIC;
}

static td_status run_in(td_call *call, td_dtype dtype) {
    pass self; /* not cleared, which would cost a small call more than all its work */
    td_chain_of(call, &self.chain);
    self.output = td_output(call, 0);
    self.dtype = dtype;
    self.width = (int64_t)td_dtype_size(dtype);
    self.isa = td_job_isa(call->job);
    atomic_init(&self.fault, TD_NO_FAULT);
    int64_t count = td_tensor_count(self.output);
    self.row_length = count;
    self.rows_per_block = 0;
    self.source_count = call->input_count;
    bool any_strided = false;
    for (size_t i = 0; i < call->input_count; i++) {
        self.sources[i] = source_of(td_input(call, i), count);
        any_strided |= self.sources[i].kind == STRIDED;
    }
    if (any_strided)
        find_rows(&self, call);

    int64_t grain = self.rows_per_block ? TILE - (TILE % self.row_length) : TILE;
    TD_TRY(td_parallel_ranges(call->job, count, grain, run_tile, &self));
    if (self.fault == TD_DIVISION_BY_ZERO)
        return TD_REFUSE(call, "integer division by zero");
    if (self.fault == TD_QUOTIENT_OVERFLOWS)
        return TD_REFUSE(call, "dividing the least %s by -1 overflows",
                         td_dtype_name(self.output->dtype));
    return TD_OK;
}

static td_status run_tuned(td_call *call) {
    return run_in(call, td_chain_dtype(call));
}

static td_status run_reference(td_call *call) {
    td_dtype dtype = td_chain_dtype(call);
    return run_in(call, dtype == TD_FLOAT32 ? TD_FLOAT64 : dtype);
}

typedef struct {
    const td_tensor *from;
    td_tensor *to;
    td_isa isa;
} cast;

static void cast_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const cast *self = context;
    td_dtype to = self->to->dtype, from = self->from->dtype;
    td_vector_convert(self->isa)->convert(
        (char *)self->to->data + ((size_t)first * td_dtype_size(to)), to,
        (const char *)self->from->data + ((size_t)first * td_dtype_size(from)), from,
        (size_t)(end - first));
}

static td_status run_cast(td_call *call) {
    cast self = {td_input(call, 0), td_output(call, 0), td_job_isa(call->job)};
    return td_parallel_ranges(call->job, td_tensor_count(call->outputs[0]), TILE, cast_range,
                              &self);
}

// clang-format off
#define EXACT(op, dtypes) {op, dtypes, run_tuned}
#define MIXED(op, dtypes) {op, dtypes, run_tuned}, {op, dtypes, run_reference, TD_REFERENCE}
#define REAL(op) MIXED(op, TD_FLOATS)

static const td_kernel kernels[] = {
    MIXED("Add", TD_NUMBERS), MIXED("Sub", TD_NUMBERS), MIXED("Mul", TD_NUMBERS),
    MIXED("Div", TD_NUMBERS), MIXED("Mod", TD_NUMBERS), MIXED("Pow", TD_FLOATS | TD_INDICES),
    MIXED("Maximum", TD_NUMBERS), MIXED("Minimum", TD_NUMBERS), MIXED("Clip", TD_NUMBERS),
    MIXED("Neg", TD_FLOATS | TD_SIGNED), MIXED("Abs", TD_NUMBERS), MIXED("Sign", TD_NUMBERS),
    REAL("Reciprocal"), REAL("Sqrt"), REAL("Floor"), REAL("Ceil"), REAL("Round"),
    REAL("RoundThrough"),

    REAL("Exp"), REAL("Expm1"), REAL("Log"), REAL("Log1p"), REAL("Erf"),
    REAL("Sin"), REAL("Cos"), REAL("Tan"), REAL("Asin"), REAL("Acos"), REAL("Atan"),
    REAL("Sinh"), REAL("Cosh"), REAL("Tanh"), REAL("Asinh"), REAL("Acosh"), REAL("Atanh"),

    MIXED("Relu", TD_FLOATS | TD_SIGNED), MIXED("PRelu", TD_NUMBERS), REAL("LeakyRelu"),
    REAL("Elu"), REAL("Celu"), REAL("Sigmoid"), REAL("Swish"), REAL("HardSigmoid"),
    REAL("HardSwish"), REAL("Softplus"), REAL("Gelu"),
    REAL("ReluGradient"), REAL("SigmoidGradient"), REAL("TanhGradient"), REAL("GeluGradient"),

    MIXED("Equal", TD_ALL_DTYPES), MIXED("Less", TD_NUMBERS), MIXED("LessOrEqual", TD_NUMBERS),
    MIXED("Greater", TD_NUMBERS), MIXED("GreaterOrEqual", TD_NUMBERS), REAL("IsNaN"), REAL("IsInf"),
    EXACT("Not", TD_ONLY(TD_BOOL)), EXACT("And", TD_ONLY(TD_BOOL)), EXACT("Or", TD_ONLY(TD_BOOL)),
    EXACT("Xor", TD_ONLY(TD_BOOL)), EXACT("BitwiseNot", TD_INTEGERS),
    EXACT("BitwiseAnd", TD_INTEGERS), EXACT("BitwiseOr", TD_INTEGERS),
    EXACT("BitwiseXor", TD_INTEGERS), EXACT("BitShift", TD_INTEGERS),
    MIXED("Where", TD_ALL_DTYPES), MIXED("Elementwise", TD_ALL_DTYPES),

    {"Cast", TD_ALL_DTYPES, run_cast}, {"Cast", TD_ALL_DTYPES, run_cast, TD_REFERENCE},
    {"CastThrough", TD_FLOATS, run_cast},
};
// clang-format on
TD_REGISTER_KERNELS(kernels);
