#include "compute/ops/common/loops.h"

#include <assert.h>
#include <string.h>

static int read_list(const td_attr *attrs, const char *name, int64_t *items, size_t room) {
    td_ints list = td_attr_ints(attrs, name);
    assert(list.count <= room);
    for (size_t i = 0; i < list.count; i++)
        items[i] = list.items[i];
    return (int)list.count;
}

td_loops td_loops_read(const td_attr *attrs, const td_loop_names *names) {
    td_loops loops = {.fixed = names->fixed};
    int64_t offsets[TD_LOOP_OPERANDS] = {0};
    loops.count = read_list(attrs, "sizes", loops.sizes, TD_MAX_LOOPS);
    read_list(attrs, "offsets", offsets, TD_LOOP_OPERANDS);
    for (int i = 0; names->strides[i]; i++) {
        loops.operands[i].offset = offsets[i];
        read_list(attrs, names->strides[i], loops.operands[i].strides, TD_MAX_LOOPS);
    }
    return loops;
}

td_shape td_loops_read_shape(const td_attr *attrs) {
    td_shape shape = {0};
    shape.rank = read_list(attrs, "shape", shape.sizes, TD_MAX_RANK);
    return shape;
}

void td_loops_write(td_loop_attrs *to, const td_loops *loops, const td_loop_names *names,
                    const td_shape *shape) {
    to->attrs[to->count++] = (td_attr)TD_INTS("sizes", loops->sizes, loops->count);
    to->attrs[to->count++] = (td_attr)TD_INTS("shape", shape->sizes, shape->rank);
    bool has_offsets = false;
    int i = 0;
    for (; names->strides[i]; i++) {
        const td_access *access = &loops->operands[i];
        to->attrs[to->count++] = (td_attr)TD_INTS(names->strides[i], access->strides, loops->count);
        to->offsets[i] = access->offset;
        has_offsets |= access->offset != 0;
    }
    if (has_offsets)
        to->attrs[to->count++] = (td_attr)TD_INTS("offsets", to->offsets, i);
}

void td_loops_add_batch(td_loops *loops, const td_shape *batch, int rank,
                        const td_shape *const shapes[TD_LOOP_OPERANDS]) {
    int64_t strides[TD_LOOP_OPERANDS][TD_MAX_RANK] = {0};
    for (int i = 0; i < TD_LOOP_OPERANDS; i++)
        if (shapes[i])
            td_shape_strides(shapes[i], rank + 2, strides[i]);
    for (int axis = 0; axis < rank; axis++) {
        if (batch->sizes[axis] == 1)
            continue;
        for (int i = 0; i < TD_LOOP_OPERANDS; i++)
            loops->operands[i].strides[loops->count] = strides[i][axis];
        loops->sizes[loops->count++] = batch->sizes[axis];
    }
}

static void move_loops(td_loops *loops, int to, int from) {
    size_t bytes = (size_t)(loops->count - from) * sizeof(int64_t);
    memmove(loops->sizes + to, loops->sizes + from, bytes);
    for (int i = 0; i < TD_LOOP_OPERANDS; i++)
        memmove(loops->operands[i].strides + to, loops->operands[i].strides + from, bytes);
    loops->count += to - from;
}

void td_loops_remove(td_loops *loops, int loop) {
    move_loops(loops, loop, loop + 1);
}

bool td_loops_split(td_loops *loops, int loop, int64_t inner_size) {
    if (loops->count == TD_MAX_LOOPS)
        return false;
    move_loops(loops, loop + 1, loop);
    loops->sizes[loop] /= inner_size;
    loops->sizes[loop + 1] = inner_size;
    for (int i = 0; i < TD_LOOP_OPERANDS; i++)
        loops->operands[i].strides[loop] *= inner_size;
    return true;
}

int64_t td_loops_batch_count(const td_loops *loops) {
    int64_t count = 1;
    for (int loop = loops->fixed; loop < loops->count; loop++)
        count *= loops->sizes[loop];
    return count;
}

void td_loops_locate(const td_loops *loops, int64_t index, int64_t offsets[TD_LOOP_OPERANDS]) {
    for (int i = 0; i < TD_LOOP_OPERANDS; i++)
        offsets[i] = loops->operands[i].offset;
    for (int loop = loops->count - 1; loop >= loops->fixed; loop--) {
        int64_t step = index % loops->sizes[loop];
        index /= loops->sizes[loop];
        for (int i = 0; i < TD_LOOP_OPERANDS; i++)
            offsets[i] += step * loops->operands[i].strides[loop];
    }
}

bool td_loops_are_empty(const td_loops *loops) {
    for (int loop = 0; loop < loops->count; loop++)
        if (loops->sizes[loop] == 0)
            return true;
    return false;
}
