/* PyTorch writes `split`, `chunk` and `unbind` as a sequence, from which each part is then taken.
 * A sequence has no gradient and no size until it runs, so each part becomes a slice of the whole.
 */
#include "protocol/onnx/marks/marks.h"

#include <string.h>

/* Finding a part's bounds takes time in proportion to its index. */
#define MOST_PARTS 1024

/* The first failure sticks, and what follows it does nothing, so that the rule reads like a
 * formula. */
typedef struct {
    td_onnx_editor *editor;
    const td_node_desc *origin;
    td_status status;
} emitter;

static const char *emit(emitter *e, const char *op, const td_attr *attrs, td_strings inputs) {
    const char *output = "";
    if (e->status == TD_OK)
        e->status = td_editor_emit(e->editor, e->origin, op, inputs, attrs, &output);
    return output;
}

#define NAMES(...)                                                                                 \
    ((td_strings){(const char *[]){__VA_ARGS__}, TD_COUNT_OF(((const char *[]){__VA_ARGS__}))})

static const char *list_of(emitter *e, const int64_t *items, size_t count) {
    td_onnx_importer *importer = e->editor->importer;
    items = td_arena_copy(importer->arena, items, count, sizeof *items, importer->error);
    if (!items)
        e->status = TD_RESOURCE_EXHAUSTED;
    return emit(e, "Constant", TD_ATTRS(TD_INTS("value_ints", items, count)), (td_strings){0});
}

static const char *list_of_one(emitter *e, int64_t item) {
    return list_of(e, &item, 1);
}

/* Negative unless the value is a known int64. */
static int64_t known_index(const td_onnx_editor *editor, const char *name) {
    const td_literal *literal = td_editor_literal(editor, name);
    const td_node_desc *producer = td_editor_producer(editor, name);
    int64_t index = td_desc_is(producer, "Constant") ? td_desc_int(producer, "value_int", -1) : -1;
    if (literal && literal->dtype == TD_INT64 && literal->bytes == sizeof index)
        memcpy(&index, literal->data, sizeof index);
    return index;
}

/* Emits the sum of the first `index` parts' sizes. `split` is either one size for every part or a
 * list of sizes. Padding it with its last element makes a long enough list of either. */
static const char *offset_of(emitter *e, const char *split, int64_t index) {
    const char *sizes = emit(e, "Reshape", NULL, NAMES(split, list_of_one(e, -1)));
    sizes = emit(e, "Pad", TD_ATTRS(TD_STRING("mode", "edge")),
                 NAMES(sizes, list_of(e, (int64_t[]){0, index}, 2)));
    sizes = emit(e, "Slice", NULL, NAMES(sizes, list_of_one(e, 0), list_of_one(e, index)));
    sizes = emit(e, "Cast", TD_ATTRS(TD_INT("to", td_dtype_to_onnx(TD_INT64))), NAMES(sizes));
    return emit(e, "ReduceSum", NULL, NAMES(sizes));
}

static td_status take_part(td_onnx_editor *editor, td_node_desc *node) {
    const td_node_desc *sequence = td_editor_producer(editor, td_desc_input(node, 0));
    int64_t index = known_index(editor, td_desc_input(node, 1));
    if (!td_desc_is(sequence, "SplitToSequence") || index < 0)
        return TD_OK;
    const char *whole = td_desc_input(sequence, 0), *split = td_desc_input(sequence, 1);
    int64_t axis = td_desc_int(sequence, "axis", 0);
    bool keeps_axis = td_desc_int(sequence, "keepdims", 1) != 0;
    emitter e = {editor, node};
    const char *part;
    if (!*split) {
        const char *place = keeps_axis ? list_of_one(&e, index)
                                       : emit(&e, "Constant", TD_ATTRS(TD_INT("value_int", index)),
                                              (td_strings){0});
        part = emit(&e, "Gather", TD_ATTRS(TD_INT("axis", axis)), NAMES(whole, place));
    } else if (keeps_axis && index < MOST_PARTS) {
        const char *start = offset_of(&e, split, index), *end = offset_of(&e, split, index + 1);
        part = emit(&e, "Slice", NULL, NAMES(whole, start, end, list_of_one(&e, axis)));
    } else {
        return TD_OK;
    }
    TD_TRY(e.status);
    node->op = "Identity";
    node->inputs.count = 1;
    return td_editor_set_input(editor, node, 0, part);
}

td_status td_slice_splits(td_onnx_editor *editor) {
    for (size_t i = 0; i < editor->node_count; i++)
        if (td_desc_is(&editor->nodes[i], "SequenceAt"))
            TD_TRY(take_part(editor, &editor->nodes[i]));
    return TD_OK;
}
