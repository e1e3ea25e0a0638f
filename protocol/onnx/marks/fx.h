/* The text that PyTorch's default exporter leaves in a file's metadata, which describes the FX
 * graph (PyTorch's own IR, whose ops are ATen's) that the ONNX nodes were made from. It is
 * untrusted: each function reads its text once, and passes over what it does not understand. All
 * results are in the importer's arena. */
#pragma once

#include "protocol/onnx/importer.h"

#define TD_FX_MAX_ARGUMENTS 16 /* later ones are ignored */

/* One call of an ATen op, which became one or more ONNX nodes. Its text is such as
 *
 *   %linear_1 : [num_users=1] = call_function[target=torch.ops.aten.linear.default](args =
 *   (%relu, %p_out_weight, None), kwargs = {}) */
typedef struct td_fx_call {
    const char *name;     /* "linear_1"; NULL if the text is not of that form */
    const char *op;       /* "linear", or the whole target if that is not ATen's */
    td_strings arguments; /* as they are written: "%relu", "None", "[2, 3]" */
    td_strings keywords;  /* as they are written: "scale: 0.5" */
    td_strings operands;  /* every name that follows a %, in lists too */

    td_onnx_bytes scopes; /* the modules that it was made in, as a list of quoted names */
    bool is_rewritten;    /* the exporter's optimizer replaced one of its nodes */
    td_onnx_list nodes;   /* of td_node_desc *: those of the outermost graph, in order */
} td_fx_call;

TD_MUST_USE td_status td_fx_parse_call(td_onnx_importer *importer, const char *text,
                                       td_fx_call *call);

/* The argument that was given at that position or, unless it is NULL, by that keyword; or "None".
 */
const char *td_fx_argument(const td_fx_call *call, size_t position, const char *keyword);

/* The name in an argument such as "%relu", or NULL. */
const char *td_fx_operand(const char *argument);

bool td_fx_is_batch_norm(const td_fx_call *call);

/* The dropout rate that a call of attention was given; 0 for any other call. */
double td_fx_attention_dropout(const td_fx_call *call);

/* What a tensor is called within its module: the "weight" of "layers.0.weight". */
const char *td_fx_last_part(const char *name);

/* Whether `word` is among `words`, which are separated by spaces. */
bool td_fx_is_among(const char *word, const char *words);

/* Whether FX would give that name to a call of one of `ops`, as "detach" and "detach_3" are given
 * to those of "detach". */
bool td_fx_is_named_after(const char *name, const char *ops);

/* The items of a Python list of strings, such as "['a.weight', 'val_3']". */
TD_MUST_USE td_status td_fx_parse_names(td_onnx_importer *importer, td_onnx_bytes text,
                                        td_strings *names);

/* The lines that are not empty, as strings that the caller may change. */
TD_MUST_USE td_status td_fx_split_lines(td_onnx_importer *importer, td_onnx_bytes text,
                                        td_onnx_list *lines);

/* A line of the graph's signature, such as "b_mean: BUFFER target='mean' persistent=True". */
typedef struct {
    const char *name, *kind;
    const char *target; /* or NULL */
    bool is_persistent;
} td_fx_spec;

/* Cuts the line into its parts. False if it is not of that form. */
bool td_fx_parse_spec(char *line, td_fx_spec *spec);

/* The value under a key of a message's metadata, which is empty if there is none. */
td_onnx_bytes td_onnx_metadata(Td__Onnx__Entry *const *entries, size_t count, const char *key);
