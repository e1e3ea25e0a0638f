/* A sharded model: several safetensors files, and an index such as model.safetensors.index.json,
 * whose "weight_map" says which file holds each tensor. Any thread, with its whole stack. */
#pragma once

#include "protocol/safetensors/safetensors.h"

typedef struct {
    const char *tensor;
    size_t shard; /* among the index's `shards` */
} td_shard_entry;

typedef struct {
    td_strings shards; /* the files, each once, as relative paths that stay inside a folder */
    const td_shard_entry *entries;
    size_t entry_count;
} td_shard_index;

/* Whether a file starts as an index does, and so cannot be safetensors itself. */
bool td_is_shard_index(td_chunk file);

/* The index is copied into the arena. */
TD_MUST_USE td_status td_shard_index_parse(td_chunk file, td_arena *arena, td_shard_index *index,
                                           td_error *error);

/* Parses and verifies a file for each of the index's shards, and gives their contents as one.
 * Tensors stay in the files. Where the shards' metadata differs, the first shard's stands. */
TD_MUST_USE td_status td_shards_join(const td_shard_index *index, const td_chunk *files,
                                     td_arena *arena, td_safetensors *contents, td_error *error);
