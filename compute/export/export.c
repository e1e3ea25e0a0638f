/* How a model becomes an ONNX file:
 *
 * 1. Its adapters are merged, in a draft. translate.c then copies the nodes into a graph of the
 * exporter's (exporter.h), and inlines calls. Each node that ONNX lacks, or has only in a very new
 * opset, is lowered to other nodes.
 * 2. prune.c drops the nodes that no output needs. opsets.c finds the lowest opset that has all the
 *    others, and refuses a node that none has.
 * 3. describe.c gives each value a unique name, and makes a description of the graph.
 * 4. protocol/onnx/write.c lays out the files, with a place for each weight.
 *
 * A read copies the weights that lie in its range. One that is packed or on a GPU is converted
 * first, and one that has an adapter is computed. That copy is kept until a read reaches its end or
 * needs another weight. */
#include "compute/export/export.h"

#include "compute/adapt/adapters.h"
#include "compute/export/exporter.h"
#include "protocol/onnx/write.h"

#include <string.h>

enum { MODEL, EXTERNAL_DATA };

struct td_export {
    td_arena arena;
    int opset;
    const char *names[TD_EXPORT_FILES];
    td_onnx_layout layouts[TD_EXPORT_FILES];
    td_merge *weights; /* by the pieces' `variable`; it holds references to their tensors */
    size_t weight_count;

    td_tensor *plain; /* the weight `plain_index` as the file has it, or NULL */
    size_t plain_index;
};

static void retain_weight(const td_merge *weight) {
    td_tensor_retain(weight->weight);
    td_tensor_retain(weight->a);
    td_tensor_retain(weight->b);
}

static void release_weight(td_merge *weight) {
    td_tensor_release(weight->weight);
    td_tensor_release(weight->a);
    td_tensor_release(weight->b);
    *weight = (td_merge){0};
}

/* ---- Making one ---- */

typedef struct {
    const td_binding *variables;
    td_map merges;
} source_weights;

typedef struct {
    td_exporter exporter;
    const td_loaded_graph *source;
    const source_weights *weights;
    td_export_description result;
} translation;

static void translate(td_builder *builder, void *context) {
    (void)builder;
    translation *work = context;
    td_exporter *x = &work->exporter;
    td_export_graph *graph =
        td_export_translate(x, work->source, work->weights->variables, &work->weights->merges);
    td_export_prune(x, graph);
    work->result.opset = td_export_choose_opset(x, graph);
    td_export_prune(x, graph); /* An old opset has attributes in place of some constants. */
    td_export_describe(x, work->source, graph, &work->result);
}

static td_status lay_out(td_job *job, const td_export_description *described,
                         const td_export_options *options, td_export *export) {
    td_arena *arena = &export->arena;
    td_error *error = &job->error;
    size_t count = described->desc.variable_count;
    export->opset = described->opset;
    export->names[MODEL] = td_arena_printf(arena, error, "%s", options->file_name);
    export->names[EXTERNAL_DATA] = td_arena_printf(arena, error, "%s.data", options->file_name);
    export->weights = td_arena_copy(arena, described->weights, count, sizeof(td_merge), error);
    if (!export->names[MODEL] || !export->names[EXTERNAL_DATA] || !export->weights)
        return TD_RESOURCE_EXHAUSTED;
    export->weight_count = count;
    for (size_t i = 0; i < count; i++)
        retain_weight(&export->weights[i]);

    td_onnx_write_options write_options = {described->opset, export->names[EXTERNAL_DATA],
                                           options->is_external};
    TD_TRY(td_onnx_write(&described->desc, &write_options, arena, &export->layouts[MODEL],
                         &export->layouts[EXTERNAL_DATA], error));
    if (export->layouts[EXTERNAL_DATA].bytes == 0)
        export->names[EXTERNAL_DATA] = NULL;
    return TD_OK;
}

static td_status export_graph(td_job *job, const td_loaded_graph *source,
                              const source_weights *weights, const td_export_options *options,
                              td_export *export) {
    translation work = {.source = source, .weights = weights};
    td_exporter_init(&work.exporter, job);
    td_status status = td_build(&work.exporter.builder, translate, &work);
    if (status == TD_OK)
        status = lay_out(job, &work.result, options, export);
    td_exporter_clear(&work.exporter);
    return status;
}

/* A draft's nodes do not show its edits, so the merged graph is loaded again, as another draft. */
static td_status merge_and_export(td_draft *draft, const td_export_options *options,
                                  td_export *export) {
    td_job *job = draft->job;
    source_weights weights = {.merges.account = job->account};
    const td_graph_desc *desc = NULL;
    td_draft merged = {0};
    td_status status = td_merge_adapters(draft, &weights.merges);
    if (status == TD_OK)
        status = td_draft_finish(draft, &desc);
    weights.variables = draft->variables;
    if (status == TD_OK)
        status = td_draft_open(job, desc, draft->variables, draft->variable_count, &merged);
    if (status == TD_OK)
        status = export_graph(job, &merged.root.graph, &weights, options, export);
    td_draft_clear(&merged);
    td_map_clear(&weights.merges);
    return status;
}

static td_status fill(td_job *job, const td_graph_desc *desc, const td_binding *variables,
                      size_t count, const td_export_options *options, td_export *export) {
    td_draft draft;
    td_status status = td_draft_open(job, desc, variables, count, &draft);
    if (status == TD_OK && options->merges && td_has_adapters(&draft.root.graph))
        status = merge_and_export(&draft, options, export);
    else if (status == TD_OK)
        status =
            export_graph(job, &draft.root.graph, &(source_weights){variables}, options, export);
    td_draft_clear(&draft);
    return status;
}

td_status td_export_create(td_job *job, const td_graph_desc *desc, const td_binding *variables,
                           size_t variable_count, const td_export_options *options,
                           td_export **export) {
    td_export *made = td_alloc_zeroed(job->account, 1, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    made->arena.account = job->account;
    td_status status = fill(job, desc, variables, variable_count, options, made);
    if (status == TD_OK)
        *export = made;
    else
        td_export_destroy(made);
    return status;
}

void td_export_destroy(td_export *export) {
    if (!export)
        return;
    td_tensor_release(export->plain);
    for (size_t i = 0; i < export->weight_count; i++)
        release_weight(&export->weights[i]);
    td_arena_clear(&export->arena);
    td_free(export);
}

int td_export_opset(const td_export *export) {
    return export->opset;
}

const char *td_export_file_name(const td_export *export, int file) {
    return export->names[file];
}

size_t td_export_file_bytes(const td_export *export, int file) {
    return export->layouts[file].bytes;
}

void td_export_drop_file(td_export *export, int file) {
    const td_onnx_layout *layout = &export->layouts[file];
    for (size_t i = 0; i < layout->piece_count; i++)
        if (!layout->pieces[i].data)
            release_weight(&export->weights[layout->pieces[i].variable]);
    td_tensors_release(&export->plain, 1);
    export->names[file] = NULL;
}

/* ---- Reading ---- */

/* The first piece that ends after `offset`. */
static size_t first_piece_after(const td_onnx_layout *layout, size_t offset) {
    size_t low = 0, high = layout->piece_count;
    while (low < high) {
        size_t middle = low + ((high - low) / 2);
        if (layout->pieces[middle].offset + layout->pieces[middle].bytes <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static td_status make_plain(td_job *job, const td_merge *weight, td_tensor **plain) {
    if (!weight->a)
        return td_tensor_to_host(job, weight->weight, plain);
    td_tensor *merged = NULL;
    TD_TRY(td_merge_compute(job, weight, &merged));
    /* A client may have given the adapter another shape, to which the weight broadcasts. */
    td_status status = td_tensor_count(merged) == td_tensor_count(weight->weight)
                           ? td_tensor_to_host(job, merged, plain)
                           : TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                                     "an adapter does not have the shape of its weight");
    td_tensor_release(merged);
    return status;
}

static td_status read_piece(td_job *job, td_export *export, const td_onnx_piece *piece,
                            size_t start, size_t bytes, void *to) {
    if (piece->data)
        return td_parallel_copy(job, to, (const char *)piece->data + start, bytes);
    if (!export->plain || export->plain_index != piece->variable) {
        td_tensors_release(&export->plain, 1);
        TD_TRY(make_plain(job, &export->weights[piece->variable], &export->plain));
        export->plain_index = piece->variable;
    }
    TD_TRY(td_parallel_copy(job, to, (const char *)export->plain->data + start, bytes));
    if (start + bytes == piece->bytes)
        td_tensors_release(&export->plain, 1);
    return TD_OK;
}

td_status td_export_read(td_job *job, td_export *export, int file, size_t offset, size_t bytes,
                         void *to) {
    const td_onnx_layout *layout = &export->layouts[file];
    const size_t end = offset + bytes;
    const td_onnx_piece *piece = &layout->pieces[first_piece_after(layout, offset)];
    for (size_t at = offset; at < end; piece++) {
        size_t gap_end = TD_MIN(TD_MAX(piece->offset, at), end);
        memset((char *)to + (at - offset), 0, gap_end - at);
        at = TD_MIN(piece->offset + piece->bytes, end);
        if (gap_end < at)
            TD_TRY(read_piece(job, export, piece, gap_end - piece->offset, at - gap_end,
                              (char *)to + (gap_end - offset)));
        TD_TRY(td_job_poll(job));
    }
    return TD_OK;
}
