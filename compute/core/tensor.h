/* Tensors: counted references to contiguous elements. A tensor that more than one holder can reach
 * never changes, so any thread may read, retain and release it. */
#pragma once

#include "compute/core/format.h"
#include "compute/runtime/job.h"
#include "protocol/base/arena.h"
#include "protocol/literal.h"

/* Which memory a tensor's elements are in. Row-sparse tensors, arrays and ragged offsets are always
 * on the host. */
typedef enum {
    TD_ON_HOST,
    TD_ON_DEVICE, /* on the job's GPU, so host code must not follow `data` */
} td_placement;

/* Memory that tensors share. */
typedef struct td_storage {
    atomic_long references;
    void *block; /* from td_alloc, and freed with the storage; NULL when the data follows inline */
    size_t bytes;
    struct td_device_block *on_device; /* or NULL */
    /* Unless it is 0, no element has a larger magnitude than this. The kernel of CheckUpdate keeps
     * it for an optimizer's variables, so that it need not read them at each step. */
    _Atomic double magnitude_bound;
    _Atomic(struct td_digest_memo *) digests; /* see digest_memo.h */
} td_storage;

typedef struct td_tensor {
    atomic_long references;
    td_kind kind;
    td_dtype dtype;
    td_format format;
    td_placement placement;
    td_shape shape;
    void *data; /* aligned to the element; a bool is 0 or 1 */
    td_storage *storage;

    struct td_tensor *rows; /* TD_ROW_SPARSE: int64 ids in [0, height), one for each row */
    int64_t height;

    struct td_tensor *lod; /* TD_RAGGED: an array of int64 offsets, of which `levels` apply */
    int levels;

    struct td_tensor **items; /* TD_ARRAY */
    size_t item_count;
    struct td_shared_items *shared_items; /* what `items` lies in, or NULL; see array.h */
} td_tensor;

/* Each constructor charges the job's account, and gives the caller one reference. */

/* A dense tensor with uninitialised elements. It checks the shape. */
TD_MUST_USE td_status td_tensor_create(td_job *job, td_dtype dtype, const td_shape *shape,
                                       td_tensor **tensor);

/* The same, with the dtype, shape, format and placement of `type`. */
TD_MUST_USE td_status td_tensor_create_like(td_job *job, const td_tensor *type, td_tensor **tensor);

/* A dense tensor holding a copy of `data`. */
TD_MUST_USE td_status td_tensor_from_data(td_job *job, td_dtype dtype, const td_shape *shape,
                                          const void *data, td_tensor **tensor);

/* Checks the literal, and copies it. */
TD_MUST_USE td_status td_tensor_from_literal(td_job *job, const td_literal *literal,
                                             td_tensor **tensor);

/* A dense tensor over `data`, which is aligned and lies in `block`, from td_alloc. On success the
 * tensor owns the block. */
TD_MUST_USE td_status td_tensor_adopt(td_job *job, td_dtype dtype, const td_shape *shape,
                                      void *block, void *data, td_tensor **tensor);

/* A dense tensor over the elements of `source`, with as many of them in another shape. */
TD_MUST_USE td_status td_tensor_view(td_job *job, const td_tensor *source, const td_shape *shape,
                                     td_tensor **tensor);

/* A row-sparse view of `values`. The int64 `rows` are retained, and checked against `height`. */
TD_MUST_USE td_status td_tensor_row_sparse(td_job *job, td_tensor *rows, const td_tensor *values,
                                           int64_t height, td_tensor **tensor);

/* An array that retains `items`, which must be dense and of `dtype`. */
TD_MUST_USE td_status td_tensor_array(td_job *job, td_dtype dtype, td_tensor *const *items,
                                      size_t count, td_tensor **tensor);

/* A dense copy with storage of its own. */
TD_MUST_USE td_status td_tensor_copy(td_job *job, const td_tensor *source, td_tensor **tensor);

/* `source` in that format and placement: a copy, or one more reference if it is so already. A kind
 * of tensor that cannot move to a device stays on the host. */
TD_MUST_USE td_status td_tensor_convert(td_job *job, td_tensor *source, td_format format,
                                        td_placement placement, td_tensor **tensor);

/* The same, for the plain form on the host, which is the one that host code can read. */
TD_MUST_USE static inline td_status td_tensor_to_host(td_job *job, td_tensor *source,
                                                      td_tensor **tensor) {
    return td_tensor_convert(job, source, TD_PLAIN, TD_ON_HOST, tensor);
}

/* The same, for the plain form wherever `source` is. */
TD_MUST_USE static inline td_status td_tensor_unpack(td_job *job, td_tensor *source,
                                                     td_tensor **tensor) {
    return td_tensor_convert(job, source, TD_PLAIN, source->placement, tensor);
}

/* Whether `data` is row-major and in host memory. */
static inline bool td_host_can_read(const td_tensor *tensor) {
    return tensor->format == TD_PLAIN && tensor->placement == TD_ON_HOST;
}

/* Where a session keeps a tensor between requests: on the job's GPU, if it has one, unless the
 * tensor is so small that the host is likelier to read it. */
td_placement td_resting_placement(const td_job *job, const td_tensor *tensor);

static inline bool td_tensor_is_movable(const td_tensor *tensor) {
    return tensor->kind == TD_DENSE || tensor->kind == TD_RAGGED;
}

/* Describes a tensor for an encoder. `*held` is a reference to what the literal points into, which
 * is a plain copy if the tensor is not plain; lists go into the arena. */
TD_MUST_USE td_status td_tensor_to_literal(td_job *job, td_tensor *tensor, td_arena *arena,
                                           td_literal *literal, td_tensor **held);

/* Both accept NULL. */
td_tensor *td_tensor_retain(td_tensor *tensor);
void td_tensor_release(td_tensor *tensor);

/* Releases each tensor and sets it to NULL. */
void td_tensors_release(td_tensor **tensors, size_t count);

/* Gives a tensor that the caller has just made the outermost `levels` of the offsets of `source`.
 * With 0 levels it stays dense. */
void td_tensor_share_offsets(td_tensor *tensor, const td_tensor *source, int levels);

/* The offsets of one level of a ragged tensor. */
td_ints td_tensor_offsets(const td_tensor *tensor, int level);

static inline int64_t td_tensor_count(const td_tensor *tensor) {
    return td_shape_count(&tensor->shape);
}

/* Of the elements, with the format's padding. */
size_t td_tensor_bytes(const td_tensor *tensor);

/* One element of a plain tensor, converted. */
int64_t td_tensor_int(const td_tensor *tensor, int64_t index);
double td_tensor_double(const td_tensor *tensor, int64_t index);
