/* The collectives on tensors: how each lays its elements out in a transfer's buffer. */
#include "compute/collective/group.h"

#include <assert.h>
#include <string.h>
#include <xxhash.h>

/* Of a broadcast, which may be of a table that is far larger than any gradient. */
#define LARGEST_PIECE ((size_t)4 << 20)

/* With a buffer that holds the tensors one after another. */
static td_transfer transfer_of(td_collective collective, int64_t option, td_tensor *const *tensors,
                               size_t count) {
    td_transfer transfer = {.terms = {.collective = collective,
                                      .dtype = tensors[count - 1]->dtype,
                                      .option = option,
                                      .on_device = tensors[0]->placement == TD_ON_DEVICE}};
    for (size_t i = 0; i < count; i++) {
        const td_shape *shape = &tensors[i]->shape;
        transfer.terms.count += td_shape_count(shape);
        transfer.terms.shapes = XXH3_64bits_withSeed(
            shape->sizes, (size_t)shape->rank * sizeof(int64_t), transfer.terms.shapes);
        transfer.bytes += td_tensor_bytes(tensors[i]);
    }
    transfer.room = transfer.bytes;
    return transfer;
}

static td_status start(td_job *job, td_transfer *transfer, td_tensor *const *inputs, size_t count) {
    TD_TRY(td_transfer_open(job, transfer));
    for (size_t i = 0, offset = 0; i < count; offset += td_tensor_bytes(inputs[i++]))
        TD_TRY(transfer->mover->put(job, transfer, offset, inputs[i]->data,
                                    td_tensor_bytes(inputs[i])));
    return td_transfer_start(job, transfer);
}

static td_status finish(td_job *job, td_transfer *transfer, td_status status,
                        td_tensor *const *outputs, size_t count) {
    if (status == TD_OK)
        status = td_transfer_await(job, transfer);
    for (size_t i = 0, offset = 0; i < count && status == TD_OK;
         offset += td_tensor_bytes(outputs[i++]))
        status = transfer->mover->get(job, transfer, offset, outputs[i]->data,
                                      td_tensor_bytes(outputs[i]));
    td_transfer_close(transfer);
    return status;
}

td_status td_group_all_reduce(td_job *job, td_reduction reduction, td_tensor *const *inputs,
                              td_tensor *const *outputs, size_t count) {
    td_transfer transfer = transfer_of(TD_ALL_REDUCE, reduction, inputs, count);
    return finish(job, &transfer, start(job, &transfer, inputs, count), outputs, count);
}

td_status td_group_start_sum(td_job *job, size_t bucket, td_tensor *const *inputs, size_t count) {
    td_transfer *transfer = &job->group->buckets[bucket];
    assert(!transfer->mover);
    *transfer = transfer_of(TD_ALL_REDUCE, TD_SUM, inputs, count);
    return start(job, transfer, inputs, count);
}

td_status td_group_await_sum(td_job *job, size_t bucket, td_tensor *const *outputs, size_t count) {
    td_transfer *transfer = &job->group->buckets[bucket];
    assert(transfer->mover);
    return finish(job, transfer, TD_OK, outputs, count);
}

static td_status broadcast_piece(td_job *job, td_transfer *piece, size_t offset,
                                 const td_tensor *input, const td_tensor *output) {
    TD_TRY(td_transfer_open(job, piece));
    bool is_root = job->group->rank == piece->terms.option;
    if (is_root)
        TD_TRY(piece->mover->put(job, piece, 0, (char *)input->data + offset, piece->bytes));
    TD_TRY(td_transfer_start(job, piece));
    TD_TRY(td_transfer_await(job, piece));
    if (is_root && input == output)
        return TD_OK;
    return piece->mover->get(job, piece, 0, (char *)output->data + offset, piece->bytes);
}

td_status td_group_broadcast(td_job *job, int root, td_tensor *input, td_tensor *output) {
    const td_transfer whole = transfer_of(TD_BROADCAST, root, &output, 1);
    td_status status = TD_OK;
    size_t done = 0;
    do {
        td_transfer piece = whole;
        piece.room = piece.bytes = TD_MIN(whole.bytes - done, LARGEST_PIECE);
        status = broadcast_piece(job, &piece, done, input, output);
        td_transfer_close(&piece);
        done += piece.bytes;
    } while (status == TD_OK && done < whole.bytes);
    return status;
}

/* Members' shares of the buffer are equal, so each has room for the most rows that any has. */
typedef struct {
    td_tensor *const *inputs, *const *outputs;
    size_t count;
    const int64_t *rows; /* by rank */
    size_t total_rows, most_rows;
} gathering;

static size_t row_bytes(const gathering *g, size_t tensor) {
    return g->total_rows ? td_tensor_bytes(g->outputs[tensor]) / g->total_rows : 0;
}

static td_status gather_through(td_job *job, const gathering *g, td_transfer *transfer) {
    TD_TRY(td_transfer_open(job, transfer));
    size_t offset = (size_t)job->group->rank * transfer->bytes;
    for (size_t i = 0; i < g->count; offset += g->most_rows * row_bytes(g, i++))
        TD_TRY(transfer->mover->put(job, transfer, offset, g->inputs[i]->data,
                                    td_tensor_bytes(g->inputs[i])));
    TD_TRY(td_transfer_start(job, transfer));
    TD_TRY(td_transfer_await(job, transfer));
    offset = 0;
    for (size_t rank = 0, before = 0; rank < (size_t)job->group->size; before += g->rows[rank++])
        for (size_t i = 0; i < g->count; offset += g->most_rows * row_bytes(g, i++))
            TD_TRY(transfer->mover->get(job, transfer, offset,
                                        (char *)g->outputs[i]->data + (before * row_bytes(g, i)),
                                        (size_t)g->rows[rank] * row_bytes(g, i)));
    return TD_OK;
}

static td_status gather(td_job *job, gathering g, td_transfer transfer) {
    for (int rank = 0; rank < job->group->size; rank++) {
        g.total_rows += (size_t)g.rows[rank];
        g.most_rows = TD_MAX(g.most_rows, (size_t)g.rows[rank]);
    }
    transfer.bytes = 0;
    for (size_t i = 0; i < g.count; i++)
        transfer.bytes += g.most_rows * row_bytes(&g, i);
    transfer.room = transfer.bytes * (size_t)job->group->size;
    td_status status = gather_through(job, &g, &transfer);
    td_transfer_close(&transfer);
    return status;
}

td_status td_group_all_gather(td_job *job, td_tensor *input, td_tensor *output) {
    if (!job->group || td_tensor_bytes(output) != td_tensor_bytes(input) * (size_t)job->group->size)
        return TD_FAIL(&job->error, TD_FAILED_PRECONDITION, "it was sized for another group");
    int64_t ones[TD_MAX_REPLICAS];
    for (size_t rank = 0; rank < TD_MAX_REPLICAS; rank++)
        ones[rank] = 1;
    return gather(job, (gathering){&input, &output, 1, ones},
                  transfer_of(TD_ALL_GATHER, 0, &input, 1));
}

td_status td_group_gather_rows(td_job *job, const int64_t *rows, td_tensor *const *inputs,
                               td_tensor *const *outputs, size_t count) {
    return gather(job, (gathering){inputs, outputs, count, rows},
                  transfer_of(TD_ALL_GATHER, 0, outputs, count));
}

static td_status share_plain(td_job *job, int root, td_tensor *plain, td_tensor **copy) {
    enum { DTYPE, RANK, SIZES };
    int64_t type[SIZES + TD_MAX_RANK] = {plain->dtype, plain->shape.rank};
    memcpy(type + SIZES, plain->shape.sizes, (size_t)plain->shape.rank * sizeof(int64_t));
    TD_TRY(td_group_compare(job, type, TD_COUNT_OF(type)));
    memcpy(type, td_group_words(job->group, root), sizeof type);
    if (type[DTYPE] <= TD_NO_DTYPE || type[DTYPE] >= TD_DTYPE_COUNT ||
        (uint64_t)type[RANK] > TD_MAX_RANK)
        return TD_FAIL(&job->error, TD_DATA_LOSS, "rank %d sent a malformed type", root);
    td_shape shape = {.rank = (int)type[RANK]};
    memcpy(shape.sizes, type + SIZES, sizeof shape.sizes);
    if (job->group->rank == root)
        *copy = td_tensor_retain(plain);
    else
        TD_TRY(td_tensor_create(job, (td_dtype)type[DTYPE], &shape, copy));
    return td_group_broadcast(job, root, plain, *copy);
}

td_status td_group_share(td_job *job, int root, td_tensor *tensor, td_tensor **copy) {
    if (tensor->kind != TD_DENSE)
        return TD_FAIL(&job->error, TD_UNSUPPORTED, "replicas can share only dense values");
    td_tensor *plain = NULL;
    *copy = NULL;
    TD_TRY(td_tensor_to_host(job, tensor, &plain));
    td_status status = share_plain(job, root, plain, copy);
    td_tensor_release(plain);
    if (status != TD_OK)
        td_tensors_release(copy, 1);
    return status;
}
