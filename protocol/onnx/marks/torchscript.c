/* PyTorch's older exporter, which traces with TorchScript, leaves no metadata. It keeps the names
 * of the tensors that it did not touch, and generates names such as "onnx::MatMul_74" for those
 * that it computed ahead of time. So the repairs go by names and by elements:
 *
 * - It stores equal tensors once. Each gets a variable of its own again.
 * - It stores a Linear's weight transposed. If that is the transpose of an embedding, the two were
 *   tied, and the copy becomes a Transpose node.
 * - Dropout and batch norm get the attributes that make them train.
 *
 * What it folded beyond recovery, such as a batch norm into a convolution, is marked as lost. */
#include "protocol/base/text.h"
#include "protocol/onnx/marks/marks.h"

#include <inttypes.h>
#include <string.h>

#define GENERATED_PREFIX "onnx::"
#define FOLDING_DAMAGE(what)                                                                       \
    "the exporter " what                                                                           \
    "; export with do_constant_folding=False, or with the default exporter and optimize=False"
#define SAME_OR_EQUAL FOLDING_DAMAGE("hid whether this is another layer's weight or only equals it")

static bool is_generated(const td_onnx_editor *editor, const char *name) {
    return td_starts_with(name, GENERATED_PREFIX) ||
           (editor->importer->is_from_pytorch && name[strspn(name, "0123456789")] == '\0');
}

static td_status mark_lost(td_onnx_editor *editor, const char *name, const char *cause) {
    return td_editor_add_mark(editor, (td_mark){name, TD_MARK_LOST, name, cause});
}

enum { SAMPLES = 16 };

/* A hash of the shape and of some elements, as those of the transpose if `transposed`. It is 0 if
 * those elements are all the same, as in the many tensors that start as zeros or ones. */
static uint64_t fingerprint(const td_literal *value, bool transposed) {
    size_t count = (size_t)td_shape_count(&value->shape), size = td_dtype_size(value->dtype);
    if (count == 0 || value->shape.rank < 2 || !td_dtype_in(value->dtype, TD_FLOATS))
        return 0;
    size_t rows = (size_t)value->shape.sizes[transposed ? 1 : 0], columns = count / rows;
    uint64_t hash = td_hash((size_t[]){rows, columns}, 2 * sizeof(size_t), 0);
    bool is_uniform = true;
    for (size_t i = 0; i < SAMPLES; i++) {
        size_t row = i * rows / SAMPLES, column = (SAMPLES - 1 - i) * columns / SAMPLES;
        size_t place = transposed ? (column * rows) + row : (row * columns) + column;
        const char *element = (const char *)value->data + (place * size);
        is_uniform &= memcmp(element, value->data, size) == 0;
        hash = td_hash(element, size, hash);
    }
    return is_uniform ? 0 : hash;
}

static bool names_a_tensor(const td_onnx_editor *editor, const char *name) {
    const char *dot = strrchr(name, '.');
    return editor->importer->is_from_pytorch
               ? *name != '/'
               : td_starts_with(name, GENERATED_PREFIX) ||
                     (dot && td_fx_is_among(dot + 1, "weight bias running_mean running_var"));
}

/* Of tensors that are equal, the exporter stores one and makes the others with Identity. */
static td_status split_identity(td_onnx_editor *editor, td_node_desc *node) {
    td_onnx_variable *source = td_editor_variable(editor, td_desc_input(node, 0)), *copy;
    const char *name = td_desc_output(node, 0);
    if (!source || !td_dtype_in(source->value.dtype, TD_FLOATS) || !names_a_tensor(editor, name) ||
        node->outputs.count != 1 || td_editor_producer(editor, name) != node)
        return TD_OK;
    if (is_generated(editor, name) && fingerprint(&source->value, false))
        return mark_lost(editor, name, SAME_OR_EQUAL);
    td_map_remove(&editor->producers, name);
    TD_TRY(td_editor_add_copy(editor, name, source, &copy));
    if (!copy)
        return mark_lost(editor, name, "the exporter merged it with an equal tensor");
    node->op = NULL;
    return TD_OK;
}

static bool is_constant_true(const td_onnx_editor *editor, const char *name) {
    const td_literal *value = td_editor_literal(editor, name);
    return value && value->bytes == 1 && *(const char *)value->data != 0;
}

/* In eval mode the exporter writes no Dropout at all, and attention's lacks `training_mode`. */
static td_status repair_dropout(td_onnx_editor *editor, td_node_desc *node) {
    const char *training_mode = td_desc_input(node, 2);
    if (*training_mode && !is_constant_true(editor, training_mode))
        return TD_OK;
    return td_editor_set_attr(editor, node, (td_attr)TD_INT("trains", 1));
}

static td_status repair_batch_norm(td_onnx_editor *editor, td_node_desc *node) {
    const char *running_mean = td_desc_input(node, 3);
    if (!td_desc_int(node, "training_mode", 0) || !td_editor_variable(editor, running_mean))
        return TD_OK;
    while (node->outputs.count > 1 &&
           !td_map_get(&editor->read, node->outputs.names[node->outputs.count - 1]))
        node->outputs.count--;
    const td_attr *momentum = td_attr_find(node->attrs, "momentum");
    if (momentum && momentum->type == TD_ATTR_FLOAT && momentum->real == 0)
        TD_TRY(
            mark_lost(editor, running_mean,
                      "the exporter does not tell momentum=None from 1; load the module itself"));
    TD_TRY(td_editor_set_attr(editor, node, (td_attr)TD_INT("trains", 1)));
    return td_editor_set_attr(editor, node, (td_attr)TD_INT("unbiased", 1));
}

static td_status repair_node(td_onnx_editor *editor, td_node_desc *node) {
    if (td_desc_is(node, "Conv") || td_desc_is(node, "ConvTranspose")) {
        const char *weight = td_desc_input(node, 1);
        if (td_editor_variable(editor, weight) && is_generated(editor, weight))
            return mark_lost(editor, weight,
                             FOLDING_DAMAGE("folded a batch norm or the like into it"));
    }
    if (editor->importer->is_from_pytorch && td_desc_is(node, "Dropout"))
        return repair_dropout(editor, node);
    if (editor->importer->is_from_pytorch && td_desc_is(node, "BatchNormalization"))
        return repair_batch_norm(editor, node);
    return TD_OK;
}

/* All are zero if the first is, and each equals the next. */
static bool is_zero(const char *bytes, size_t count) {
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, count - 1) == 0;
}

/* Whether some rows are zeros, as an embedding's padding row is, and others are not. */
static bool may_have_padding(const td_literal *table) {
    if (table->shape.rank != 2 || table->bytes == 0 || !td_dtype_in(table->dtype, TD_FLOATS))
        return false;
    size_t row_bytes = table->bytes / (size_t)table->shape.sizes[0], zero_rows = 0;
    for (size_t at = 0; at < table->bytes; at += row_bytes)
        zero_rows += is_zero((const char *)table->data + at, row_bytes);
    return zero_rows > 0 && zero_rows < (size_t)table->shape.sizes[0];
}

/* `tables` is the set of variables that a Gather reads rows of. */
static td_status note_table(td_onnx_editor *editor, const td_node_desc *node, td_map *tables) {
    td_onnx_importer *importer = editor->importer;
    td_onnx_variable *table = td_editor_variable(editor, td_desc_input(node, 0));
    if (!table || td_desc_int(node, "axis", 0) != 0 || td_map_get(tables, table->name))
        return TD_OK;
    bool is_embedding = importer->is_from_pytorch && strstr(table->name, "weight");
    if (is_embedding && may_have_padding(&table->value))
        TD_TRY(
            mark_lost(editor, table->name,
                      "the exporter hid whether a row of zeros is its padding_idx; load the module "
                      "itself, or export with the default exporter and optimize=False"));
    return td_map_put(tables, table->name, table, importer->error);
}

/* Each use of a Linear's weight may be a transposed copy of its own. Such copies are found by their
 * elements. */
typedef struct {
    td_onnx_editor *editor;
    td_map originals; /* by fingerprint, to the first variable that has it */
    const td_map *tables;
    td_map tied; /* from a copy to the table that it is the transpose of */
} copy_search;

static td_status find_original(copy_search *search, td_onnx_variable *variable, bool transposed,
                               const td_onnx_variable **original) {
    td_onnx_importer *importer = search->editor->importer;
    uint64_t hash = fingerprint(&variable->value, transposed);
    *original = NULL;
    if (hash == 0)
        return TD_OK;
    const char *key = td_arena_printf(importer->arena, importer->error, "%" PRIx64, hash);
    if (!key)
        return TD_RESOURCE_EXHAUSTED;
    *original = td_map_get(&search->originals, key);
    return *original ? TD_OK : td_map_put(&search->originals, key, variable, importer->error);
}

/* A transposed copy of an embedding is taken for a tied output layer. Any other copy may be either
 * a shared weight or that of a cloned layer, and the file does not say which. */
static td_status classify_copy(copy_search *search, td_onnx_variable *variable) {
    bool transposed = variable->value.shape.rank == 2;
    const td_onnx_variable *original;
    TD_TRY(find_original(search, variable, transposed, &original));
    if (!original)
        return TD_OK;
    bool is_transpose = td_literal_equals_transposed(&variable->value, &original->value);
    if (is_transpose && td_map_get(search->tables, original->name))
        return td_map_put(&search->tied, variable->name, (void *)original,
                          search->editor->importer->error);
    if (is_transpose || td_literal_equals(&variable->value, &original->value))
        return mark_lost(search->editor, variable->name, SAME_OR_EQUAL);
    return TD_OK;
}

static td_status tie_inputs(copy_search *search, td_node_desc *node) {
    for (size_t position = 0; node->op && position < node->inputs.count; position++) {
        const char *name = node->inputs.names[position];
        const td_onnx_variable *table = td_map_get(&search->tied, name);
        if (table)
            TD_TRY(td_editor_insert_transpose(search->editor, node, position, table));
    }
    return TD_OK;
}

static td_status find_copies(copy_search *search) {
    td_onnx_editor *editor = search->editor;
    for (size_t i = 0; i < editor->variables.count; i++) {
        td_onnx_variable *variable = td_editor_variable_at(editor, i);
        const td_onnx_variable *original;
        if (!is_generated(editor, variable->name))
            TD_TRY(find_original(search, variable, false, &original));
    }
    for (size_t i = 0; i < editor->variables.count; i++)
        if (is_generated(editor, td_editor_variable_at(editor, i)->name))
            TD_TRY(classify_copy(search, td_editor_variable_at(editor, i)));
    for (size_t i = 0; search->tied.count > 0 && i < editor->node_count; i++)
        TD_TRY(tie_inputs(search, &editor->nodes[i]));
    return TD_OK;
}

static td_status repair_nodes(td_onnx_editor *editor, td_map *tables) {
    for (size_t i = 0; i < editor->node_count; i++)
        if (td_desc_is(&editor->nodes[i], "Identity"))
            TD_TRY(split_identity(editor, &editor->nodes[i]));
    for (size_t i = 0; i < editor->node_count; i++) {
        td_node_desc *node = &editor->nodes[i];
        TD_TRY(td_desc_is(node, "Gather") ? note_table(editor, node, tables)
                                          : repair_node(editor, node));
    }
    return TD_OK;
}

td_status td_repair_torchscript(td_onnx_editor *editor) {
    const td_map empty = {.account = editor->importer->arena->account};
    td_map tables = empty;
    copy_search search = {editor, .originals = empty, .tables = &tables, .tied = empty};
    td_status status = repair_nodes(editor, &tables);
    if (status == TD_OK)
        status = find_copies(&search);
    td_map_clear(&tables);
    td_map_clear(&search.originals);
    td_map_clear(&search.tied);
    return status;
}

/* The exporter transposes a weight for MatMul, reorders those of a recurrent layer, and gives the
 * vectors of a GroupNorm or PReLU more axes. Those can be trained in the parameter's place. No
 * other layer's parameter loses its name, unless a formula was folded into it. */
static bool hides_formula(const td_onnx_editor *editor, const td_node_desc *node,
                          const td_onnx_variable *variable) {
    if (!variable || !variable->mark.name || variable->mark.kind != TD_MARK_PARAMETER ||
        !is_generated(editor, variable->name))
        return false;
    if (td_fx_is_among(node->op, "Add Sub Mul"))
        return variable->value.shape.rank == 1;
    return td_fx_is_among(node->op, "Gemm Einsum Gather LayerNormalization BatchNormalization");
}

td_status td_find_folded_formulas(td_onnx_editor *editor) {
    for (size_t i = 0; i < editor->node_count; i++) {
        const td_node_desc *node = &editor->nodes[i];
        for (size_t position = 0; node->op && position < node->inputs.count; position++) {
            const char *name = node->inputs.names[position];
            if (hides_formula(editor, node, td_editor_variable(editor, name)))
                TD_TRY(mark_lost(editor, name,
                                 FOLDING_DAMAGE("computed it ahead from other tensors")));
        }
    }
    return TD_OK;
}
