/* Reduce. A long line is cut into parts, each part is folded into one value, and further rounds
 * fold those values in the same way. So the tiles depend only on the shape, and rounding errors
 * grow slowly. */
#include "compute/core/kernel.h"
#include "compute/core/rounding.h"
#include "compute/cpu/vector/row_reductions.h"

enum { TILE = 16384, MIN_PART_ROWS = 64, MAX_PART_ROWS = 256 };

/* One round: [outer, length, inner] into [outer, parts, inner]. */
typedef struct {
    td_reduction kind;
    td_dtype dtype;
    const td_row_routines *routines;
    td_lines lines;
    int64_t part_length, parts;
    int64_t strips;  /* of TD_REDUCE_COLUMNS columns */
    int64_t divisor; /* for the last round of a mean; otherwise negative */
    const char *from;
    char *to;
} stage;

static void split(stage *self) {
    int64_t columns = TD_MIN(self->lines.inner, TD_REDUCE_COLUMNS);
    self->part_length =
        columns <= 1 ? TILE : TD_MIN(MAX_PART_ROWS, TD_MAX(MIN_PART_ROWS, TILE / columns));
    self->parts = TD_MAX(1, td_divide_up(self->lines.length, self->part_length));
    self->strips = td_divide_up(self->lines.inner, TD_REDUCE_COLUMNS);
}

static void fold_floats(const stage *self, float *y, const float *x, int64_t rows,
                        int64_t columns) {
    if (self->lines.inner == 1)
        *y = self->routines->reduce_line(self->kind, x, rows);
    else
        self->routines->reduce_rows(self->kind, y, x, rows, columns, self->lines.inner);
    for (int64_t i = 0; self->divisor >= 0 && i < columns; i++)
        y[i] /= (float)self->divisor;
}

/* The result of a reduction of no elements. */
static double real_identity(td_reduction kind) {
    if (kind == TD_REDUCE_MAX)
        return -INFINITY;
    if (kind == TD_REDUCE_MIN)
        return INFINITY;
    return kind == TD_REDUCE_PRODUCT ? 1 : 0;
}

static int64_t integer_identity(td_reduction kind, bool is_unsigned) {
    int64_t lowest = is_unsigned ? 0 : INT64_MIN;
    if (kind == TD_REDUCE_MAX)
        return lowest;
    if (kind == TD_REDUCE_MIN)
        return ~lowest;
    return kind == TD_REDUCE_PRODUCT ? 1 : 0;
}

static void fold_doubles(const stage *self, double *y, const double *x, int64_t rows,
                         int64_t columns) {
    td_reduction kind = self->kind;
    double start = real_identity(kind);
    for (int64_t column = 0; column < columns; column++) {
        double a = start;
        for (int64_t row = 0; row < rows; row++) {
            double b = x[(row * self->lines.inner) + column];
            if (kind == TD_REDUCE_MAX)
                a = TD_LARGER(a, b);
            else if (kind == TD_REDUCE_MIN)
                a = TD_SMALLER(a, b);
            else
                a = kind == TD_REDUCE_PRODUCT ? a * b : a + b;
        }
        y[column] = self->divisor >= 0 ? a / (double)self->divisor : a;
    }
}

static void fold_integers(const stage *self, int64_t *y, const int64_t *x, int64_t rows,
                          int64_t columns) {
    td_reduction kind = self->kind;
    bool is_unsigned = self->dtype == TD_UINT64;
    int64_t start = integer_identity(kind, is_unsigned);
    for (int64_t column = 0; column < columns; column++) {
        int64_t a = start;
        for (int64_t row = 0; row < rows; row++) {
            int64_t b = x[(row * self->lines.inner) + column];
            if (kind == TD_REDUCE_MAX || kind == TD_REDUCE_MIN)
                a = TD_BELOW(a, b) == (kind == TD_REDUCE_MAX) ? b : a;
            else
                a = kind == TD_REDUCE_PRODUCT ? TD_WRAPPING(a, *, b) : TD_WRAPPING(a, +, b);
        }
        y[column] = a;
    }
}

/* An item is one strip of one part of one outer index. */
static void fold_items(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const stage *self = context;
    const td_lines lines = self->lines;
    int64_t width = (int64_t)td_dtype_size(self->dtype);
    int64_t strip = first % self->strips, part = first / self->strips % self->parts;
    int64_t outer = first / self->strips / self->parts;
    for (int64_t item = first; item < end; item++) {
        int64_t row = part * self->part_length, column = strip * TD_REDUCE_COLUMNS;
        int64_t rows = TD_MIN(self->part_length, lines.length - row);
        int64_t columns = TD_MIN(TD_REDUCE_COLUMNS, lines.inner - column);
        int64_t read_at = rows ? (((outer * lines.length) + row) * lines.inner) + column : 0;
        const void *x = self->from + (read_at * width);
        void *y = self->to + (((((outer * self->parts) + part) * lines.inner) + column) * width);
        if (self->dtype == TD_FLOAT32)
            fold_floats(self, y, x, rows, columns);
        else if (self->dtype == TD_FLOAT64)
            fold_doubles(self, y, x, rows, columns);
        else
            fold_integers(self, y, x, rows, columns);
        if (++strip < self->strips)
            continue;
        strip = 0;
        if (++part == self->parts) {
            part = 0;
            outer++;
        }
    }
}

typedef struct {
    td_reduction kind;
    td_lines lines;
} reduce_state;

static td_status prepare_reduce(td_call *call, void *memory) {
    reduce_state *state = memory;
    state->kind = td_reduction_of(call->attrs);
    state->lines = td_lines_of(&td_input(call, 0)->shape, (int)td_attr_int(call->attrs, "first"),
                               (int)td_attr_int(call->attrs, "end"));
    return TD_OK;
}

/* Room for every round's parts, in the widest dtype. */
static size_t reduce_workspace(td_call *call) {
    const reduce_state *state = call->state;
    stage next = {.lines = state->lines};
    size_t bytes = 0;
    for (split(&next); next.parts > 1; split(&next)) {
        bytes += (size_t)(next.lines.outer * next.parts * next.lines.inner) * sizeof(double);
        next.lines.length = next.parts;
    }
    return bytes;
}

static td_status run_reduce(td_call *call) {
    const reduce_state *state = call->state;
    stage next = {
        .kind = state->kind,
        .dtype = td_input(call, 0)->dtype,
        .routines = td_vector_rows(td_job_isa(call->job)),
        .lines = state->lines,
        .from = td_input(call, 0)->data,
    };
    int64_t length = next.lines.length;
    for (char *spare = call->workspace;;) {
        split(&next);
        bool is_last = next.parts == 1;
        next.to = is_last ? td_output(call, 0)->data : spare;
        next.divisor = is_last && next.kind == TD_REDUCE_MEAN ? length : -1;
        int64_t item_size = TD_MIN(next.lines.length, next.part_length) *
                            TD_MIN(next.lines.inner, TD_REDUCE_COLUMNS);
        TD_TRY(td_parallel_ranges(call->job, next.lines.outer * next.parts * next.strips,
                                  TD_MAX(1, TILE / (item_size + TD_MAX_LANES)), fold_items, &next));
        if (is_last)
            return TD_OK;
        spare += (size_t)(next.lines.outer * next.parts * next.lines.inner) * sizeof(double);
        next.from = next.to;
        next.lines.length = next.parts;
    }
}

#define HOOKS TD_PREPARE(prepare_reduce, reduce_state), .workspace = reduce_workspace

static const td_kernel kernels[] = {
    {"Reduce", TD_HALVES | TD_ONLY(TD_FLOAT32), run_reduce, .computes_in = TD_FLOAT32, HOOKS},
    {"Reduce", TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64), run_reduce, HOOKS},
    {"Reduce", TD_FLOATS, run_reduce, TD_REFERENCE, .computes_in = TD_FLOAT64, HOOKS},
};
TD_REGISTER_KERNELS(kernels);
