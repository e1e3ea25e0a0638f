/* The safetensors format: eight bytes of length, a JSON header, and the elements of dense tensors.
 * Any thread. Parsing recurses as deep as the header nests, so give it a thread's whole stack. */
#pragma once

#include "protocol/base/file.h"
#include "protocol/graph_desc.h"

#define TD_MAX_SAFETENSORS_HEADER ((size_t)64 << 20)

typedef struct {
    const char *key, *value;
    size_t value_bytes; /* set by parsing, since a file's value may hold NULs; one more ends it */
} td_metadata;

/* A file's contents. It owns nothing. */
typedef struct {
    const td_variable_desc *tensors;
    size_t tensor_count;
    const td_metadata *metadata;
    size_t metadata_count;
} td_safetensors;

/* The tensors' elements stay in `file`, and the rest goes into the arena. Tensors come in the order
 * of their elements. A file that breaks the format's rules is TD_DATA_LOSS. */
TD_MUST_USE td_status td_safetensors_parse(const void *file, size_t bytes, td_arena *arena,
                                           td_safetensors *contents, td_error *error);

/* Reads one tensor's elements from a file on the disk, into the arena. It reads nothing else but
 * the header, and so checks no seal. A file without that tensor is TD_DATA_LOSS. */
TD_MUST_USE td_status td_safetensors_read_one(int folder, const char *file, const char *tensor,
                                              td_arena *arena, td_chunk *elements, td_error *error);

/* The file as chunks for td_file_write: a header in the arena, and the tensors' own elements. */
TD_MUST_USE td_status td_safetensors_encode(const td_safetensors *contents, td_arena *arena,
                                            td_chunk **chunks, size_t *count, td_error *error);

/* NULL when the key is absent. */
const char *td_safetensors_metadata(const td_safetensors *contents, const char *key);

/* A seal is two keys of metadata: the version of our use of the format, and a checksum of all else
 * that the file holds. Keys with this prefix are ours. */
#define TD_METADATA_PREFIX "tensord."

/* Starts the key for a weight that a checkpoint leaves out. */
#define TD_FROZEN_PREFIX TD_METADATA_PREFIX "frozen."

/* A dtype and sizes as our metadata has them, such as "int4 2 3". NULL when the arena is full. */
TD_MUST_USE const char *td_safetensors_type_text(td_dtype dtype, const td_shape *shape,
                                                 td_arena *arena, td_error *error);

/* Adds a seal, moving the lists into the arena. int4 and uint4 tensors, which only a sealed file
 * can hold, become their bytes. */
TD_MUST_USE td_status td_safetensors_seal(td_safetensors *contents, td_arena *arena,
                                          td_error *error);

/* TD_DATA_LOSS if the contents do not match their seal, and TD_UNSUPPORTED if its version is newer
 * than ours. Contents without any seal pass. int4 and uint4 tensors get their types back. */
TD_MUST_USE td_status td_safetensors_unseal(td_safetensors *contents, td_arena *arena,
                                            td_error *error);
