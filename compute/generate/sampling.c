/* Top-k and top-p each come down to a least probability that is kept, which a radix selection finds
 * without sorting. Tokens that tie with the least are all kept. */
#include "compute/generate/sampling.h"

#include "compute/core/random_key.h"
#include "compute/cpu/vector/row_reductions.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

td_status td_check_token_ids(td_ints ids, const char *name, int64_t vocabulary, td_error *error) {
    for (size_t i = 0; i < ids.count; i++)
        if (ids.items[i] < 0 || ids.items[i] >= vocabulary)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "%s[%zu] is %" PRId64 ", outside the model's vocabulary of %" PRId64
                           " tokens",
                           name, i, ids.items[i], vocabulary);
    return TD_OK;
}

td_status td_sampling_check(const td_sampling *sampling, int64_t vocabulary, td_error *error) {
    if (vocabulary > TD_MAX_VOCABULARY)
        return TD_FAIL(error, TD_UNSUPPORTED,
                       "the model has %" PRId64 " logits, past the limit of %" PRId64, vocabulary,
                       TD_MAX_VOCABULARY);
    if (!(sampling->temperature >= 0 && sampling->temperature <= FLT_MAX))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "temperature must be finite and 0 or more, not %g", sampling->temperature);
    if (sampling->top_k < 0)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "top_k must be 0 or more, not %" PRId64,
                       sampling->top_k);
    if (!(sampling->top_p > 0 && sampling->top_p <= 1))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "top_p must be above 0 and at most 1, not %g",
                       sampling->top_p);
    if (!(sampling->repetition_penalty >= FLT_MIN && sampling->repetition_penalty <= FLT_MAX))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "repetition_penalty must be finite and above 0, not %g",
                       sampling->repetition_penalty);
    TD_TRY(td_check_token_ids(sampling->suppress, "suppress", vocabulary, error));
    return td_check_token_ids(sampling->suppress_first, "suppress_first", vocabulary, error);
}

static void suppress(float *scores, td_ints ids) {
    for (size_t i = 0; i < ids.count; i++)
        scores[ids.items[i]] = -INFINITY;
}

/* The logits, or a copy in `scratch` with the penalty and the suppressions. */
static const float *adjusted(const td_choice *choice, float *scratch) {
    const td_sampling *sampling = choice->sampling;
    const td_ints first = choice->generated == 0 ? sampling->suppress_first : (td_ints){0};
    const float penalty = (float)sampling->repetition_penalty;
    if (penalty == 1 && sampling->suppress.count == 0 && first.count == 0)
        return choice->logits;
    memcpy(scratch, choice->logits, (size_t)choice->vocabulary * sizeof *scratch);
    for (size_t i = 0; penalty != 1 && i < choice->history.count; i++) {
        const float logit = choice->logits[choice->history.items[i]];
        scratch[choice->history.items[i]] = logit < 0 ? logit * penalty : logit / penalty;
    }
    suppress(scratch, sampling->suppress);
    suppress(scratch, first);
    return scratch;
}

/* The first of the greatest, or -1 unless that is finite. */
static int64_t likeliest(const td_row_routines *rows, const float *scores, int64_t count) {
    enum { RUN = 512 };
    float greatest = -INFINITY;
    int64_t at = 0;
    for (int64_t first = 0; first < count; first += RUN) {
        const float of_run =
            rows->reduce_line(TD_REDUCE_MAX, scores + first, TD_MIN(RUN, count - first));
        if (isnan(of_run))
            return -1;
        if (of_run > greatest) {
            greatest = of_run;
            at = first;
        }
    }
    if (!isfinite(greatest))
        return -1;
    while (scores[at] != greatest)
        at++;
    return at;
}

/* Probabilities, of which those below `least` are left out. */
typedef struct {
    const float *weights;
    int64_t count;
    float least;
} candidates;

static double total_weight(candidates from) {
    double total = 0;
    for (int64_t i = 0; i < from.count; i++)
        if (from.weights[i] >= from.least)
            total += from.weights[i];
    return total;
}

/* The greatest probability such that those at least as great come to `wanted`, in their number or
 * else in their sum. A probability has 30 bits, which are found 10 at a time. */
static float least_to_reach(candidates from, double wanted, bool by_number) {
    enum { DIGIT_BITS = 10, DIGITS = 1 << DIGIT_BITS };
    uint32_t found = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double amounts[DIGITS] = {0};
        for (int64_t i = 0; i < from.count; i++) {
            uint32_t bits = 0;
            memcpy(&bits, &from.weights[i], sizeof bits);
            const uint32_t digit = (bits >> shift) - (found >> shift);
            if (digit < DIGITS && from.weights[i] >= from.least)
                amounts[digit] += by_number ? 1 : from.weights[i];
        }
        uint32_t digit = DIGITS - 1;
        for (; digit > 0 && amounts[digit] < wanted; digit--)
            wanted -= amounts[digit];
        found |= digit << shift;
    }
    float least = 0;
    memcpy(&least, &found, sizeof least);
    return fmaxf(least, from.least);
}

static int64_t draw(const td_choice *choice, const float *weights, int64_t likeliest_token) {
    const td_sampling *sampling = choice->sampling;
    candidates kept = {weights, choice->vocabulary, FLT_MIN};
    if (sampling->top_k > 0 && sampling->top_k < kept.count)
        kept.least = least_to_reach(kept, (double)sampling->top_k, true);
    if (sampling->top_p < 1) {
        const double total = total_weight(kept);
        /* All that are less than this come to less than what top-p leaves out. */
        kept.least =
            fmaxf(kept.least, (float)((1 - sampling->top_p) * total / (double)kept.count / 2));
        kept.least = least_to_reach(kept, sampling->top_p * total, false);
    }
    const uint64_t bits = td_mix(td_mix(sampling->seed, 0), (uint64_t)choice->generated);
    double left = (double)(bits >> (64 - DBL_MANT_DIG)) * 0x1p-53 * total_weight(kept);
    for (int64_t i = 0; i < kept.count; i++) {
        if (weights[i] < kept.least)
            continue;
        left -= weights[i];
        if (left < 0)
            return i;
    }
    return likeliest_token; /* Rounding has left something over. */
}

void td_sample(td_isa isa, td_choice *choice, float *scratch) {
    const td_row_routines *rows = td_vector_rows(isa);
    const float *scores = adjusted(choice, scratch);
    choice->token = likeliest(rows, scores, choice->vocabulary);
    if (choice->token < 0)
        return;
    if (choice->sampling->temperature > 0) {
        const float greatest = scores[choice->token];
        const float factor = (float)fmin(fmax(1 / choice->sampling->temperature, FLT_MIN), FLT_MAX);
        for (int64_t i = 0; i < choice->vocabulary; i++)
            scratch[i] = (scores[i] - greatest) * factor;
        rows->softmax(scratch, scratch, choice->vocabulary, 1);
        choice->token = draw(choice, scratch, choice->token);
    }
    if (choice->sampling->wants_logprobs)
        choice->logprob = -rows->cross_entropy(choice->logits, choice->vocabulary, choice->token);
}
