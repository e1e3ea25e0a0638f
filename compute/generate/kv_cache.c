#include "compute/generate/kv_cache.h"

#include "protocol/base/account.h"
#include "protocol/base/map.h"

#include <string.h>

typedef struct {
    td_prefix prefix;
    int64_t tokens[TD_BLOCK_TOKENS];
    alignas(TD_ALIGNMENT) float data[];
} block;

/* Accepts NULL. */
static block *block_of(float *data) {
    return data ? (block *)((char *)data - offsetof(block, data)) : NULL;
}

size_t td_kv_block_bytes(const td_decoder *decoder) {
    return sizeof(block) + ((size_t)decoder->layout.block_floats * sizeof(float));
}

static size_t encoder_bytes(const td_decoder *decoder, int64_t keys) {
    return (size_t)(td_divide_up(keys, TD_BLOCK_TOKENS) * decoder->layout.encoder_block_floats) *
           sizeof(float);
}

size_t td_kv_cache_bytes(const td_decoder *decoder, td_tensor *const *feeds, int64_t tokens) {
    return ((size_t)td_divide_up(tokens, TD_BLOCK_TOKENS) * td_kv_block_bytes(decoder)) +
           encoder_bytes(decoder, td_encoded_length(&decoder->signature, feeds));
}

static td_account *tenant_of(const td_kv_cache *cache) {
    return cache->conditioning->prefix.cache->account;
}

static td_status charge(td_kv_cache *cache, size_t bytes, td_error *error) {
    TD_TRY(td_account_add(cache->session, tenant_of(cache), bytes, error));
    cache->charged += bytes;
    return TD_OK;
}

td_status td_kv_cache_open(td_job *job, const td_decoder *decoder, td_prefix *top,
                           td_tensor *const *feeds, td_account *session, td_kv_cache *cache) {
    cache->session = session;
    TD_TRY(td_conditioning_get(job, decoder, top, feeds, &cache->conditioning,
                               &cache->is_conditioning_new));
    return charge(cache, encoder_bytes(decoder, cache->conditioning->encoder_keys), &job->error);
}

/* ---- Sharing ---- */

static td_prefix *last_shared(const td_kv_cache *cache) {
    if (cache->shared_count == 0)
        return &cache->conditioning->prefix;
    return &block_of(cache->blocks[cache->shared_count - 1])->prefix;
}

static uint64_t hash_of(const int64_t *tokens) {
    return td_hash(tokens, TD_BLOCK_TOKENS * sizeof *tokens, 0);
}

static bool has_tokens(const td_prefix *prefix, const void *tokens) {
    const block *candidate = (const block *)prefix;
    return memcmp(candidate->tokens, tokens, sizeof candidate->tokens) == 0;
}

/* Exchanges the first block that is not shared for the prefix cache's, if that has one. */
static bool share_found(td_kv_cache *cache, const int64_t *tokens) {
    const int64_t index = cache->shared_count;
    const int64_t *key = tokens + (index * TD_BLOCK_TOKENS);
    block *found = (block *)td_prefix_find(last_shared(cache), hash_of(key), has_tokens, key);
    if (!found)
        return false;
    td_free(block_of(cache->blocks[index]));
    cache->blocks[index] = found->data;
    cache->found_count = ++cache->shared_count;
    cache->length = TD_MAX(cache->length, cache->shared_count * TD_BLOCK_TOKENS);
    return true;
}

static void destroy_block(td_prefix *prefix) {
    td_free(prefix);
}

void td_kv_cache_commit(td_kv_cache *cache, const int64_t *tokens, int64_t length) {
    cache->length = length;
    while (cache->shared_count < length / TD_BLOCK_TOKENS) {
        if (share_found(cache, tokens))
            continue;
        block *full = block_of(cache->blocks[cache->shared_count]);
        full->prefix = (td_prefix){destroy_block, td_kv_block_bytes(cache->conditioning->decoder)};
        memcpy(full->tokens, tokens + (cache->shared_count * TD_BLOCK_TOKENS), sizeof full->tokens);
        td_prefix_add(last_shared(cache), hash_of(full->tokens), &full->prefix);
        cache->shared_count++;
    }
}

/* ---- Growing ---- */

static td_status grow_table(td_kv_cache *cache, int64_t needed, td_error *error) {
    float **larger = td_alloc_zeroed(cache->session, 2 * (size_t)needed, sizeof(float *), error);
    if (!larger)
        return TD_RESOURCE_EXHAUSTED;
    for (int64_t i = 0; i < cache->block_count; i++)
        larger[i] = cache->blocks[i];
    td_free((void *)cache->blocks);
    cache->blocks = larger;
    cache->table_room = 2 * needed;
    return TD_OK;
}

td_status td_kv_cache_extend(td_kv_cache *cache, const int64_t *tokens, int64_t count,
                             td_kv_need *need, td_error *error) {
    const int64_t needed = td_divide_up(count, TD_BLOCK_TOKENS);
    const size_t bytes = td_kv_block_bytes(cache->conditioning->decoder);
    if (needed > cache->table_room)
        TD_TRY(grow_table(cache, needed, error));
    cache->block_count = needed;
    while (cache->shared_count < needed - 1 && share_found(cache, tokens))
        continue;
    *need = (td_kv_need){.of_session = (size_t)(needed - cache->charged_count) * bytes};
    for (int64_t i = cache->shared_count; i < needed; i++)
        need->of_tenant += cache->blocks[i] ? 0 : bytes;
    return TD_OK;
}

td_status td_kv_cache_allocate(td_kv_cache *cache, td_error *error) {
    const size_t bytes = td_kv_block_bytes(cache->conditioning->decoder);
    TD_TRY(charge(cache, (size_t)(cache->block_count - cache->charged_count) * bytes, error));
    cache->charged_count = cache->block_count;
    for (int64_t i = cache->shared_count; i < cache->block_count; i++) {
        block *made = cache->blocks[i] ? block_of(cache->blocks[i])
                                       : td_alloc(tenant_of(cache), bytes, error);
        if (!made)
            return TD_RESOURCE_EXHAUSTED;
        cache->blocks[i] = made->data;
    }
    return TD_OK;
}

void td_kv_cache_close(td_kv_cache *cache, bool keeps) {
    if (!cache->conditioning)
        return;
    td_account_subtract(cache->session, tenant_of(cache), cache->charged);
    for (int64_t i = cache->block_count; i-- > 0;)
        if (i < cache->shared_count)
            td_prefix_release(&block_of(cache->blocks[i])->prefix, keeps || i < cache->found_count);
        else
            td_free(block_of(cache->blocks[i]));
    td_prefix_release(&cache->conditioning->prefix, keeps || !cache->is_conditioning_new);
    td_free((void *)cache->blocks);
    *cache = (td_kv_cache){0};
}
