/* The terms are summed into a bias. Most often that only hides the oldest keys, or none, and then
 * it is not kept. */
#include "compute/generate/decoder/mask_rule.h"

#include <inttypes.h>

bool td_mask_rules_equal(const td_mask_rule *a, const td_mask_rule *b) {
    if (a->is_encoders != b->is_encoders || a->kept != b->kept || a->window != b->window ||
        a->term_count != b->term_count)
        return false;
    for (size_t i = 0; i < a->term_count; i++) {
        const td_mask_term *left = &a->terms[i], *right = &b->terms[i];
        if (left->slot != right->slot || left->kind != right->kind || left->number != right->number)
            return false;
    }
    return true;
}

/* `sums` is [heads, keys], and is followed by room for as many more floats. */
static td_status add_term(td_job *job, const td_mask_term *term, const td_tensor *value,
                          float *sums, int64_t heads, int64_t keys) {
    if (!td_host_can_read(value) || td_tensor_count(value) != term->heads * keys)
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT,
                       "a mask has the shape %s, for %" PRId64 " keys",
                       td_shape_text(&value->shape).text, keys);
    float *elements = sums + (heads * keys);
    td_convert(elements, TD_FLOAT32, value->data, value->dtype, (size_t)(term->heads * keys));
    for (int64_t head = 0; head < heads; head++) {
        const float *from = elements + (term->heads == 1 ? 0 : head * keys);
        float *to = sums + (head * keys);
        for (int64_t key = 0; key < keys; key++)
            if (term->kind == TD_ADDS)
                to[key] += from[key] * term->number;
            else if ((from[key] != 0) == (term->kind == TD_HIDES_IF_TRUE))
                to[key] += term->number;
    }
    return TD_OK;
}

/* The first key from `first` on that is not hidden, if each one after it has no bias; else -1. */
static int64_t start_of_window(const float *sums, int64_t heads, int64_t keys, int64_t first) {
    int64_t start = first;
    while (start < keys - 1 && sums[start] <= TD_HIDING_BIAS)
        start++;
    for (int64_t head = 0; head < heads; head++)
        for (int64_t key = first; key < keys; key++) {
            const float bias = sums[(head * keys) + key];
            if (key < start ? !(bias <= TD_HIDING_BIAS) : bias != 0)
                return -1;
        }
    return start;
}

td_status td_mask_rule_apply(td_job *job, const td_mask_rule *rule, td_tensor *const *slots,
                             int64_t key_count, td_key_mask *mask, float **bias) {
    const int64_t keys = rule->kept > 0 ? TD_MIN(key_count, rule->kept + 1) : key_count;
    const int64_t dropped = key_count - keys;
    const int64_t first = rule->window > 0 ? TD_MAX(0, keys - rule->window) : 0;
    *mask = (td_key_mask){.first = dropped + first};
    if (rule->term_count == 0)
        return TD_OK;

    int64_t heads = 1;
    for (size_t i = 0; i < rule->term_count; i++)
        heads = TD_MAX(heads, rule->terms[i].heads);
    float *sums =
        td_alloc_zeroed(job->account, (size_t)keys, 2 * (size_t)heads * sizeof(float), &job->error);
    td_status status = sums ? TD_OK : TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < rule->term_count && status == TD_OK; i++)
        status = add_term(job, &rule->terms[i], slots[rule->terms[i].slot], sums, heads, keys);
    const int64_t start = status == TD_OK ? start_of_window(sums, heads, keys, first) : 0;
    if (start >= 0) {
        mask->first = dropped + start;
        td_free(sums);
        return status;
    }
    *bias = sums;
    mask->bias = sums + first;
    mask->head_stride = heads == 1 ? 0 : keys;
    return TD_OK;
}
