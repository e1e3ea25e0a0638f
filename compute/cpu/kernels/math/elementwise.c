/* The one kernel of all element-wise ops. Each is a chain of formulas, of which a single op has one
 * and a fused `Elementwise` node many (compute/ops/common/elementwise.h).
 *
 * The kernel is a small interpreter whose registers are runs of elements. It takes the output a
 * block of BLOCK elements at a time, so that all the registers stay in the nearest cache:
 *
 *   1. It points each input's register at that input's part of the block. An input is read where it
 *      lies, unless it must be converted or gathered into the register's buffer, in the scratch.
 *   2. It runs each instruction over the whole block, with the loops of compute/cpu/formulas.h.
 *   3. The last instruction writes to the output, by way of a conversion if the dtypes differ.
 *
 * For broadcasting, the output is seen as rows along which each input either advances or repeats
 * one element. A block is then a part of one long row, or several short rows side by side. */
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

typedef enum {
    ABSENT,
    WHOLE,    /* it is not broadcast */
    SINGLE,   /* it has one element */
    PERIODIC, /* it is the same in every row */
    STRIDED,
} source_kind;

typedef struct {
    const td_instruction *code;
    int length;
    td_dtype dtype; /* of the registers */
    int64_t width;  /* of one of their elements, in bytes */
    uint8_t source_kinds[TD_CHAIN_INPUTS];
    const td_broadcast_walk *walk; /* NULL unless a source is PERIODIC or STRIDED */
    int64_t row_length;
    int64_t rows_per_block; /* 0 when rows are long: a block is then a part of one */
} chain_state;

typedef struct {
    const char *data;
    td_dtype dtype;
    int64_t width; /* of an element, in bytes */
    source_kind kind;
} source;

/* One run of the kernel, which its tiles share. */
typedef struct {
    chain_state state;
    source sources[TD_CHAIN_INPUTS];
    size_t source_count;
    td_tensor *output;
    td_isa isa;
    _Atomic td_arithmetic_fault fault;
} pass;

/* `count` elements from `offset` on, or one that is repeated. If they are not of the registers'
 * dtype, they are converted into `buffer`. */
static inline td_formula_operand read_run(const pass *self, const source *from, int64_t offset,
                                          int64_t count, bool repeated, void *buffer) {
    td_formula_operand operand = {from->data + (offset * from->width), repeated ? 0 : SIZE_MAX};
    if (from->dtype != self->state.dtype) {
        td_vector_convert(self->isa)->convert(buffer, self->state.dtype, operand.data, from->dtype,
                                              repeated ? 1 : (size_t)count);
        operand.data = buffer;
    }
    return operand;
}

static void fill(const pass *self, char *to, const void *element, int64_t count) {
    if (self->state.dtype == TD_FLOAT32) {
        td_vector_formulas(self->isa)->fill((float *)to, *(const float *)element, (size_t)count);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        memmove(to + (i * (int64_t)sizeof(double)), element, sizeof(double));
}

/* Lays an input's part of several short rows side by side. */
static td_formula_operand gather_rows(const pass *self, size_t input, int64_t row, int64_t count,
                                      char *buffer) {
    int rank = self->state.walk->rank;
    const int64_t *strides = self->state.walk->strides[input];
    int64_t length = self->state.row_length, period = self->state.walk->sizes[rank - 2];
    int64_t offset = td_broadcast_row(self->state.walk, input, row);
    int64_t until_carry = period - (row % period); /* rows until an axis further out moves */
    bool repeated = strides[rank - 1] == 0;
    for (char *to = buffer; to < buffer + (count * self->state.width);
         to += length * self->state.width) {
        const void *from = read_run(self, &self->sources[input], offset, length, repeated, to).data;
        if (repeated)
            fill(self, to, from, length);
        else if (from != to)
            memcpy(to, from, (size_t)(length * self->state.width));
        row++;
        if (--until_carry > 0) {
            offset += strides[rank - 2];
        } else {
            offset = td_broadcast_row(self->state.walk, input, row);
            until_carry = period;
        }
    }
    return (td_formula_operand){buffer, SIZE_MAX};
}

/* Points an input's register at the block that starts at `at`. An input that is the same in every
 * block is loaded only for the first block of a tile. */
static void load(const pass *self, size_t input, int64_t at, int64_t count, bool is_first,
                 td_formula_operand *operand, char *buffer) {
    const source *from = &self->sources[input];
    bool is_fixed = from->kind == SINGLE || (from->kind == PERIODIC && self->state.rows_per_block);
    if (from->kind == ABSENT || (is_fixed && !is_first))
        return;
    if (from->kind == WHOLE || from->kind == SINGLE) {
        *operand = read_run(self, from, is_fixed ? 0 : at, count, is_fixed, buffer);
        return;
    }
    int64_t row = at / self->state.row_length, column = at % self->state.row_length;
    if (self->state.rows_per_block) {
        *operand = gather_rows(self, input, row, count, buffer);
        return;
    }
    int64_t stride = self->state.walk->strides[input][self->state.walk->rank - 1];
    int64_t offset = td_broadcast_row(self->state.walk, input, row) + (column * stride);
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
    if (self->state.dtype == TD_FLOAT32) {
        td_formula_on_floats(run, self->isa);
    } else if (self->state.dtype == TD_FLOAT64) {
        td_formula_on_doubles(run);
    } else {
        if (td_formula_divides(run->formula))
            check_division(self, run);
        td_formula_on_integers(run, self->state.dtype == TD_UINT64);
    }
}

static void run_chain(pass *self, td_formula_operand *registers, int64_t at, int64_t count,
                      char *scratch) {
    td_dtype dtype = self->output->dtype;
    void *target = (char *)self->output->data + ((size_t)at * td_dtype_size(dtype));
    const td_instruction *last = &self->state.code[self->state.length - 1];
    for (const td_instruction *next = self->state.code; next <= last; next++) {
        void *buffer = scratch + ((size_t)next->result * REGISTER_BYTES);
        td_formula_run run = {
            .formula = next->formula,
            .alpha = next->alpha,
            .beta = next->beta,
            .a = registers[next->operands[0]],
            .b = registers[next->operands[1]],
            .c = registers[next->operands[2]],
            .result = next == last && dtype == self->state.dtype ? target : buffer,
            .count = (size_t)count,
        };
        execute(self, &run);
        registers[next->result] = (td_formula_operand){run.result, SIZE_MAX};
    }
    if (dtype != self->state.dtype)
        td_vector_convert(self->isa)->convert(target, dtype, registers[last->result].data,
                                              self->state.dtype, (size_t)count);
}

/* The most elements that a block at `at` may have. */
static int64_t block_length(const pass *self, int64_t at) {
    if (self->state.rows_per_block)
        return self->state.rows_per_block * self->state.row_length;
    return TD_MIN(BLOCK, self->state.row_length -
                             (at < self->state.row_length ? at : at % self->state.row_length));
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

static source_kind kind_of(const td_tensor *input, int64_t output_count) {
    if (!input)
        return ABSENT;
    int64_t count = td_tensor_count(input);
    if (count == 1)
        return SINGLE;
    return count == output_count ? WHOLE : STRIDED;
}

/* Cuts the output into the rows that its strided inputs need. */
static td_status find_rows(td_call *call, chain_state *state) {
    td_broadcast_walk *walk = td_arena_reserve(call->state_arena, sizeof *walk, call->error);
    if (!walk)
        return TD_RESOURCE_EXHAUSTED;
    td_broadcast_walk_of(call, walk);
    int last = walk->rank - 1;
    state->walk = walk;
    state->row_length = walk->sizes[last];
    state->rows_per_block = state->row_length > BLOCK / 4 ? 0 : BLOCK / state->row_length;
    for (size_t i = 0; i < call->input_count; i++)
        if (state->source_kinds[i] == STRIDED && walk->strides[i][last] == 1 &&
            td_tensor_count(td_input(call, i)) == state->row_length)
            state->source_kinds[i] = PERIODIC;
    return TD_OK;
}

static td_status prepare_in(td_call *call, td_dtype dtype, chain_state *state) {
    td_chain chain;
    td_chain_of(call, &chain);
    state->code = td_arena_copy(call->state_arena, chain.code, (size_t)chain.length,
                                sizeof *chain.code, call->error);
    if (!state->code)
        return TD_RESOURCE_EXHAUSTED;
    state->length = chain.length;
    state->dtype = dtype;
    state->width = (int64_t)td_dtype_size(dtype);
    int64_t count = td_tensor_count(td_output(call, 0));
    state->row_length = count;
    bool any_strided = false;
    for (size_t i = 0; i < call->input_count; i++) {
        state->source_kinds[i] = kind_of(td_input(call, i), count);
        any_strided |= state->source_kinds[i] == STRIDED;
    }
    return any_strided ? find_rows(call, state) : TD_OK;
}

static td_status prepare_tuned(td_call *call, void *state) {
    return prepare_in(call, td_chain_dtype(call), state);
}

static td_status prepare_reference(td_call *call, void *state) {
    td_dtype dtype = td_chain_dtype(call);
    return prepare_in(call, dtype == TD_FLOAT32 ? TD_FLOAT64 : dtype, state);
}

static source source_of(const td_tensor *input, source_kind kind) {
    if (!input)
        return (source){.kind = ABSENT};
    return (source){input->data, input->dtype, (int64_t)td_dtype_size(input->dtype), kind};
}

static td_status run_elementwise(td_call *call) {
    const chain_state *state = call->state;
    pass self; /* Clearing all of it would cost a small call more than its work. */
    self.state = *state;
    self.source_count = call->input_count;
    for (size_t i = 0; i < call->input_count; i++)
        self.sources[i] = source_of(td_input(call, i), state->source_kinds[i]);
    self.output = td_output(call, 0);
    self.isa = td_job_isa(call->job);
    atomic_init(&self.fault, TD_NO_FAULT);

    int64_t grain = state->rows_per_block ? TILE - (TILE % state->row_length) : TILE;
    TD_TRY(td_parallel_ranges(call->job, td_tensor_count(self.output), grain, run_tile, &self));
    if (self.fault == TD_DIVISION_BY_ZERO)
        return TD_REFUSE(call, "integer division by zero");
    if (self.fault == TD_QUOTIENT_OVERFLOWS)
        return TD_REFUSE(call, "dividing the least %s by -1 overflows",
                         td_dtype_name(self.output->dtype));
    return TD_OK;
}

// clang-format off
/* An op whose results involve no rounding needs no reference kernel. */
#define EXACT(op, dtypes) {op, dtypes, run_elementwise, TD_PREPARE(prepare_tuned, chain_state)}
#define MIXED(op, dtypes)                                                                          \
    EXACT(op, dtypes),                                                                             \
    {op, dtypes, run_elementwise, TD_REFERENCE, TD_PREPARE(prepare_reference, chain_state)}
#define REAL(op) MIXED(op, TD_FLOATS)

static const td_kernel kernels[] = {
    MIXED("Add", TD_NUMBERS), MIXED("Sub", TD_NUMBERS), MIXED("Mul", TD_NUMBERS),
    MIXED("Div", TD_NUMBERS), MIXED("Mod", TD_NUMBERS), MIXED("Pow", TD_FLOATS | TD_INDICES),
    MIXED("Maximum", TD_NUMBERS), MIXED("Minimum", TD_NUMBERS), MIXED("Clip", TD_NUMBERS),
    MIXED("Neg", TD_FLOATS | TD_SIGNED), MIXED("Abs", TD_NUMBERS), MIXED("Sign", TD_NUMBERS),
    REAL("Reciprocal"), REAL("Sqrt"), REAL("Floor"), REAL("Ceil"), REAL("Round"),
    REAL("RoundThrough"), EXACT("Quantize", TD_FLOATS), REAL("Dequantize"),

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
};
// clang-format on
TD_REGISTER_KERNELS(kernels);
