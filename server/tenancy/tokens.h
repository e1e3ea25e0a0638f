/* The tokens of --token-file. Only their digests are kept. Loop thread only. */
#pragma once

#include "server/server.h"

typedef struct {
    unsigned char bytes[32];
} td_token_digest;

typedef struct {
    td_token_digest digest;
    td_tenant *tenant;
    bool is_admin;
} td_grant;

typedef struct td_tokens td_tokens;

/* Reads the server's token file, and makes the tenants that are new. */
TD_MUST_USE td_status td_tokens_read(td_server *server, td_tokens **tokens, td_error *error);
void td_tokens_destroy(td_tokens *tokens);

TD_MUST_USE td_status td_token_hash(const char *token, size_t length, td_token_digest *digest,
                                    td_error *error);

/* NULL for an unknown token. The time it takes does not depend on the token. */
const td_grant *td_tokens_find(const td_tokens *tokens, const td_token_digest *digest);
