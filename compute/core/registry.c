/* Indexes the ops and kernels that the linker has collected. The index is built before main, and a
 * GPU's module adds its kernels at start-up. After that it is only read, by any thread. */
#include "compute/core/kernel.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#define MOST_OPS 512
#define MOST_KERNELS 2048
#define BUCKETS (4 * MOST_OPS)

TD_DECLARE_TABLE(td_op_tables);
TD_DECLARE_TABLE(td_kernel_tables);

static const td_op *ops[MOST_OPS];
static size_t op_count;

/* Open addressing, by name and by address. An entry is an op's index plus one. */
static uint16_t by_name[BUCKETS], by_address[BUCKETS];

/* Sorted by op; those of op i are [first_kernel[i], first_kernel[i + 1]). */
static const td_kernel *kernels[MOST_KERNELS];
static size_t first_kernel[MOST_OPS + 1];

/* The entry that has the name, or the empty one where it would go. Clients cannot add entries, so a
 * hash without a seed will do. */
static uint16_t *locate_name(const char *name) {
    size_t at = 0;
    for (const char *letter = name; *letter; letter++)
        at = (at * 31) + (unsigned char)*letter;
    while (by_name[at % BUCKETS] && strcmp(ops[by_name[at % BUCKETS] - 1]->name, name) != 0)
        at++;
    return &by_name[at % BUCKETS];
}

static uint16_t *locate_address(const td_op *op) {
    size_t at = (uintptr_t)op / sizeof *op;
    while (by_address[at % BUCKETS] && ops[by_address[at % BUCKETS] - 1] != op)
        at++;
    return &by_address[at % BUCKETS];
}

static int compare_ops(const void *a, const void *b) {
    return strcmp((*(const td_op *const *)a)->name, (*(const td_op *const *)b)->name);
}

static int compare_kernels(const void *a, const void *b) {
    const td_kernel *left = *(const td_kernel *const *)a, *right = *(const td_kernel *const *)b;
    int order = strcmp(left->op, right->op);
    return order ? order : (left > right) - (left < right);
}

void td_kernels_add(const td_table *begin, const td_table *end) {
    size_t count = first_kernel[op_count];
    for (const td_table *table = begin; table < end; table++)
        for (size_t i = 0; i < table->count; i++) {
            assert(count < MOST_KERNELS);
            kernels[count++] = (const td_kernel *)table->rows + i;
        }
    qsort(kernels, count, sizeof(const td_kernel *), compare_kernels);
    size_t at = 0;
    for (size_t i = 0; i < op_count; i++) {
        while (at < count && strcmp(kernels[at]->op, ops[i]->name) == 0)
            at++;
        first_kernel[i + 1] = at;
    }
    assert(at == count && "a kernel names an op that is not registered");
}

__attribute__((constructor(101))) static void build_index(void) {
    for (const td_table *table = td_op_tables_begin; table < td_op_tables_end; table++)
        for (size_t i = 0; i < table->count; i++) {
            assert(op_count < MOST_OPS);
            ops[op_count++] = (const td_op *)table->rows + i;
        }
    qsort(ops, op_count, sizeof(const td_op *), compare_ops);
    for (size_t i = 0; i < op_count; i++) {
        assert(!*locate_name(ops[i]->name) && "two ops have one name");
        *locate_name(ops[i]->name) = (uint16_t)(i + 1);
        *locate_address(ops[i]) = (uint16_t)(i + 1);
    }
    td_kernels_add(td_kernel_tables_begin, td_kernel_tables_end);
}

const td_op *td_op_find(const char *name) {
    size_t entry = *locate_name(name);
    return entry ? ops[entry - 1] : NULL;
}

const td_op *const *td_op_list(size_t *count) {
    *count = op_count;
    return ops;
}

size_t td_op_index(const td_op *op) {
    return (size_t)*locate_address(op) - 1;
}

const td_kernel *const *td_kernel_list(const td_op *op, size_t *count) {
    size_t index = td_op_index(op);
    *count = first_kernel[index + 1] - first_kernel[index];
    return &kernels[first_kernel[index]];
}

bool td_op_has_kernels(const td_op *op) {
    size_t count = 0;
    td_kernel_list(op, &count);
    return count > 0;
}

td_dtype td_kernel_dtype(const td_call *call) {
    const td_op *op = call->op;
    const td_tensor *tensor = td_output(call, 0);
    if (op->inputs[op->dtype_slot].name) {
        td_span span = td_slot_span(op->inputs, call->input_count, op->dtype_slot);
        tensor = span.count ? call->inputs[span.first] : NULL;
    }
    return tensor ? tensor->dtype : TD_NO_DTYPE;
}
