/* The keys and values of one sequence, in blocks (compute/ops/nn/cached_attention.h).
 *
 *     | shared | shared | shared | its own | reserved |
 *     0                            ^ length
 *
 * A step writes past the length, and td_kv_cache_commit then advances that. A block that is full
 * goes into the prefix cache, and never changes again. Blocks are allocated on the tenant's
 * account, since they may outlive the session. The session is charged too, for all that it holds,
 * shared or not.
 *
 * Only the job of the decoder's generator uses one. */
#pragma once

#include "compute/generate/conditioning.h"

/* Zeroed, it is closed. */
typedef struct {
    td_account *session; /* borrowed */
    td_conditioning *conditioning;
    float **blocks;
    int64_t length; /* in tokens */
    int64_t block_count, shared_count, charged_count, table_room;
    int64_t found_count; /* it computed the blocks from this one on itself */
    bool is_conditioning_new;
    size_t charged;
} td_kv_cache;

size_t td_kv_block_bytes(const td_decoder *decoder);

/* About what a cache of so many tokens will take, for feeds that td_can_condition accepts. */
size_t td_kv_cache_bytes(const td_decoder *decoder, td_tensor *const *feeds, int64_t tokens);

/* Whatever the status, td_kv_cache_close follows. */
TD_MUST_USE td_status td_kv_cache_open(td_job *job, const td_decoder *decoder, td_prefix *top,
                                       td_tensor *const *feeds, td_account *session,
                                       td_kv_cache *cache);

/* Bytes that a cache has yet to take. */
typedef struct {
    size_t of_session, of_tenant;
} td_kv_need;

/* The two halves of making room for a sequence of these tokens. The first takes from the prefix
 * cache what that has of all but the last token, and tells what the second will take. */
TD_MUST_USE td_status td_kv_cache_extend(td_kv_cache *cache, const int64_t *tokens, int64_t count,
                                         td_kv_need *need, td_error *error);
TD_MUST_USE td_status td_kv_cache_allocate(td_kv_cache *cache, td_error *error);

/* A step has written the tokens up to this length. */
void td_kv_cache_commit(td_kv_cache *cache, const int64_t *tokens, int64_t length);

/* Unless it `keeps` them, what it has added to the prefix cache is freed too. Accepts a closed one.
 */
void td_kv_cache_close(td_kv_cache *cache, bool keeps);
