#include "server/models/digest.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <string.h>

#define HEX_DIGITS "0123456789abcdef"
#define BYTES_PER_POLL ((size_t)512 << 10)

td_digest_string td_digest_text(const td_digest *digest) {
    td_digest_string string = {0};
    for (size_t i = 0; i < sizeof digest->bytes; i++) {
        string.text[2 * i] = HEX_DIGITS[digest->bytes[i] >> 4];
        string.text[(2 * i) + 1] = HEX_DIGITS[digest->bytes[i] & 0xF];
    }
    return string;
}

bool td_digest_parse(const char *text, td_digest *digest) {
    size_t digits = strspn(text, HEX_DIGITS);
    return digits == 2 * sizeof digest->bytes && !text[digits] &&
           OPENSSL_hexstr2buf_ex(digest->bytes, sizeof digest->bytes, NULL, text, '\0');
}

static td_status check(int openssl_result, td_error *error) {
    return openssl_result == 1 ? TD_OK : TD_FAIL(error, TD_INTERNAL, "SHA-256 is not available");
}

td_status td_digest_of_bytes(const void *data, size_t bytes, td_digest *digest, td_error *error) {
    return check(EVP_Digest(data, bytes, digest->bytes, NULL, EVP_sha256(), NULL), error);
}

static td_status hash_in_pieces(td_job *job, EVP_MD_CTX *hash, const td_tensor *plain,
                                td_digest *digest) {
    const char *data = plain->data;
    size_t bytes = td_tensor_bytes(plain);
    TD_TRY(check(hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL), &job->error));
    for (size_t done = 0; done < bytes; done += BYTES_PER_POLL) {
        size_t piece = TD_MIN(BYTES_PER_POLL, bytes - done);
        TD_TRY(check(EVP_DigestUpdate(hash, data + done, piece), &job->error));
        TD_TRY(td_job_poll(job));
    }
    return check(EVP_DigestFinal_ex(hash, digest->bytes, NULL), &job->error);
}

td_status td_digest_of_tensor(td_job *job, td_tensor *tensor, td_digest *digest) {
    if (td_digest_recall(job, tensor, digest))
        return TD_OK;
    td_tensor *plain = NULL;
    TD_TRY(td_tensor_to_host(job, tensor, &plain));
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    td_status status = hash_in_pieces(job, hash, plain, digest);
    EVP_MD_CTX_free(hash);
    td_tensor_release(plain);
    if (status == TD_OK)
        td_digest_remember(job, tensor, digest);
    return status;
}
