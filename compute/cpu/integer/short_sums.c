#include "compute/cpu/integer/short_sums.h"

#include "compute/core/rounding.h"
#include "compute/cpu/integer/bytes.h"

#if defined(TD_SUMS_IN_16_BITS)

enum {
    STRIP_ROWS = 6,
    VECTORS = TD_PANEL_WIDTH / TD_LANES,
    SPAN_QUADS = TD_SPAN_DEPTH / TD_QUAD_DEPTH,
    TWO_SPANS = 2 * TD_SPAN_DEPTH,
    LARGEST_MEAN = 48, /* of the bytes; above it, too many spans of usual weights are widened */
};

/* ---- Measuring rows ---- */

/* For each span, the largest squared norm in the strip that holds this row. */
static int32_t *norms_of(const td_byte_rows *a, int64_t row) {
    uint8_t *first_row = a->data + ((row - (row % STRIP_ROWS)) * a->stride);
    return (void *)(first_row + td_round_up(a->depth, TD_BYTE_ROW_UNIT));
}

static int64_t mean_of(const uint8_t *row, int64_t depth) {
    __m256i sums = _mm256_setzero_si256();
    for (int64_t k = 0; k < depth; k += TD_VECTOR_BYTES)
        sums += _mm256_sad_epu8((__m256i)td_ivec_load(row + k), _mm256_setzero_si256());
    return (sums[0] + sums[1] + sums[2] + sums[3]) / depth;
}

/* Each half of the vector is a span. Its lanes get, in turn, the squared norm of the first two
 * bytes of all its quads, and that of the last two. */
TD_INLINE __m256i squared_norms(const uint8_t *two_spans) {
    const __m256i bytes = (__m256i)td_ivec_load(two_spans), zero = _mm256_setzero_si256();
    const __m256i low = _mm256_unpacklo_epi8(bytes, zero), high = _mm256_unpackhi_epi8(bytes, zero);
    const __m256i sums =
        _mm256_add_epi32(_mm256_madd_epi16(low, low), _mm256_madd_epi16(high, high));
    return _mm256_add_epi32(sums, _mm256_shuffle_epi32(sums, _MM_SHUFFLE(1, 0, 3, 2)));
}

TD_INLINE void measure_strip(const td_byte_rows *a, int64_t top, int64_t rows) {
    const uint8_t *first = a->data + (top * a->stride);
    const int64_t depth = a->depth, stride = a->stride;
    int32_t *norms = norms_of(a, top);
    for (int64_t k = 0; k < depth; k += TWO_SPANS) {
        __m256i most = squared_norms(first + k);
        TD_UNROLL
        for (int64_t i = 1; i < STRIP_ROWS; i++)
            if (i < rows)
                most = _mm256_max_epi32(most, squared_norms(first + (i * stride) + k));
        most = _mm256_max_epi32(most, _mm256_srli_epi64(most, 32));
        *norms++ = _mm256_extract_epi32(most, 0);
        *norms++ = _mm256_extract_epi32(most, 4);
    }
}

bool td_short_sums_measure(const td_byte_rows *a) {
    if (a->depth <= TD_SPAN_DEPTH ||
        mean_of(a->data + (a->count / 2 * a->stride), a->depth) > LARGEST_MEAN)
        return false;
    int64_t top = 0;
    for (; top + STRIP_ROWS <= a->count; top += STRIP_ROWS)
        measure_strip(a, top, STRIP_ROWS);
    if (top < a->count)
        measure_strip(a, top, a->count - top);
    return true;
}

/* ---- Spans. In what follows, `rows` and `spans` are constants. ---- */

/* A few rows by one panel. The last span may go past the end of the panel, where it meets the zeros
 * that pad the rows. */
typedef struct {
    const uint8_t *a[STRIP_ROWS];
    const int8_t *b;
    int32_t *sums;
} strip;

typedef td_ivec strip_sums[STRIP_ROWS][VECTORS];

TD_INLINE td_ivec load_weights(const strip *s, int64_t k, int vector) {
    const int8_t *at = s->b + (k * TD_PANEL_WIDTH);
    if (vector == 0)
        __builtin_prefetch(at + TD_BYTE_FETCH_AHEAD);
    return td_ivec_load(at + (vector * TD_VECTOR_BYTES));
}

TD_INLINE int32_t *sums_at(const strip *s, int64_t row, int64_t vector) {
    return s->sums + (row * TD_BYTE_BLOCK_COLUMNS) + (vector * TD_LANES);
}

/* Assembly keeps the compiler from reordering the additions, for which there are no registers. */
TD_INLINE void add_short_spans(const strip *s, int64_t first, int spans, int rows) {
    strip_sums part;
    TD_UNROLL
    for (int64_t quad = 0; quad < (int64_t)spans * SPAN_QUADS; quad++) {
        const int64_t k = first + (quad * TD_QUAD_DEPTH);
        const td_ivec b[VECTORS] = {load_weights(s, k, 0), load_weights(s, k, 1)};
        TD_UNROLL
        for (int i = 0; i < rows * VECTORS; i++) {
            td_ivec *sum = &part[i / VECTORS][i % VECTORS];
            const __m256i a = (__m256i)td_ivec_broadcast(s->a[i / VECTORS] + k);
            const td_ivec pairs = (td_ivec)_mm256_maddubs_epi16(a, (__m256i)b[i % VECTORS]);
            if (quad == 0)
                __asm__ volatile("" : "=x"(*sum) : "0"(pairs));
            else
                __asm__ volatile("vpaddw %1, %0, %0" : "+x"(*sum) : "x"(pairs));
        }
    }
    const td_ivec ones = (td_ivec)((td_shorts){0} + 1);
    TD_UNROLL
    for (int i = 0; i < rows * VECTORS; i++) {
        int32_t *at = sums_at(s, i / VECTORS, i % VECTORS);
        const __m256i halves = (__m256i)part[i / VECTORS][i % VECTORS];
        td_ivec_store(at, td_ivec_load(at) + (td_ivec)_mm256_madd_epi16(halves, (__m256i)ones));
    }
}

TD_INLINE void add_widened_span(const strip *s, int64_t first, int rows) {
    strip_sums part;
    TD_UNROLL
    for (int i = 0; i < rows * VECTORS; i++)
        part[i / VECTORS][i % VECTORS] = td_ivec_load(sums_at(s, i / VECTORS, i % VECTORS));
    for (int64_t k = first; k < first + TD_SPAN_DEPTH; k += TD_QUAD_DEPTH) {
        TD_UNROLL
        for (int odd = 0; odd < 2; odd++) {
            td_ivec b[VECTORS];
            TD_UNROLL
            for (int v = 0; v < VECTORS; v++)
                b[v] = odd ? td_odd_signed_bytes(load_weights(s, k, v))
                           : td_even_signed_bytes(load_weights(s, k, v));
            TD_UNROLL
            for (int i = 0; i < rows; i++) {
                td_ivec a = td_ivec_broadcast(s->a[i] + k);
                a = odd ? td_odd_unsigned_bytes(a) : td_even_unsigned_bytes(a);
                part[i][0] = td_add_pair_products(part[i][0], a, b[0]);
                part[i][1] = td_add_pair_products(part[i][1], a, b[1]);
            }
            __asm__("" ::: "memory"); /* to load again, rather than to spill */
        }
    }
    TD_UNROLL
    for (int i = 0; i < rows * VECTORS; i++)
        td_ivec_store(sums_at(s, i / VECTORS, i % VECTORS), part[i / VECTORS][i % VECTORS]);
}

/* ---- Strips ---- */

TD_INLINE void multiply_strip(strip s, const td_byte_rows *a, int64_t top,
                              const td_span_limits *limits, int rows) {
    const int32_t *norms = norms_of(a, top);
    TD_UNROLL
    for (int64_t i = 0; i < rows; i++) {
        s.a[i] = a->data + ((top + i) * a->stride);
        __asm__("" : "+r"(s.a[i])); /* or the compiler works it out again for each span */
        td_ivec_store(sums_at(&s, i, 0), (td_ivec){0});
        td_ivec_store(sums_at(&s, i, 1), (td_ivec){0});
    }
    for (int64_t k = 0, depth = a->depth; k < depth; k += TWO_SPANS, norms += 2, limits++) {
        if (__builtin_expect(norms[0] + norms[1] <= limits->both, true)) {
            add_short_spans(&s, k, 2, rows);
            continue;
        }
        for (int64_t i = 0, first = k; i < 2 && first < depth; i++, first += TD_SPAN_DEPTH) {
            if (norms[i] <= limits->each[i])
                add_short_spans(&s, first, 1, rows);
            else
                add_widened_span(&s, first, rows);
        }
    }
}

void td_short_sums_multiply(const td_byte_rows *a, const td_byte_panels *b, int64_t panel,
                            int32_t *sums) {
    const td_span_limits *limits = td_limits_of(b, panel);
    strip s = {.b = b->panels + (panel * b->panel_bytes)};
    for (int64_t top = 0, left; (left = a->count - top) > 0;) {
        s.sums = sums + (top * TD_BYTE_BLOCK_COLUMNS);
        if (left >= STRIP_ROWS) {
            multiply_strip(s, a, top, limits, STRIP_ROWS);
            top += STRIP_ROWS;
        } else if (left >= 4) {
            multiply_strip(s, a, top, limits, 4);
            top += 4;
        } else if (left >= 2) {
            multiply_strip(s, a, top, limits, 2);
            top += 2;
        } else {
            multiply_strip(s, a, top, limits, 1);
            top += 1;
        }
    }
}

#endif
