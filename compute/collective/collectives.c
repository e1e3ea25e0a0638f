/* The collectives on tensors: how each lays its elements out in a transfer's buffer. */
#include "compute/collective/group.h"

#include <assert.h>
#include <string.h>
#include <xxhash.h>

/* A broadcast goes in pieces, since it may be of a table that is far larger than any gradient. */
#define LARGEST_PIECE ((size_t)4 << 20)

/* A transfer whose buffer holds the tensors one after another. */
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
    size_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        size_t bytes = td_tensor_bytes(inputs[i]);
        TD_TRY(transfer->transport->put(job, transfer, offset, inputs[i]->data, bytes));
        offset += bytes;
    }
    return td_transfer_start(job, transfer);
}

/* Closes the transfer, whatever `status` its start had. */
static td_status finish(td_job *job, td_transfer *transfer, td_status status,
                        td_tensor *const *outputs, size_t count) {
    if (status == TD_OK)
        status = td_transfer_await(job, transfer);
    size_t offset = 0;
    for (size_t i = 0; i < count && status == TD_OK; i++) {
        size_t bytes = td_tensor_bytes(outputs[i]);
        status = transfer->transport->get(job, transfer, offset, outputs[i]->data, bytes);
        offset += bytes;
    }
    td_transfer_close(transfer);
    return status;
}

td_status td_group_all_reduce(td_job *job, td_group_reduction reduction, td_tensor *const *inputs,
                              td_tensor *const *outputs, size_t count) {
    td_transfer transfer = transfer_of(TD_ALL_REDUCE, reduction, inputs, count);
    return finish(job, &transfer, start(job, &transfer, inputs, count), outputs, count);
}

td_status td_group_start_sum(td_job *job, size_t bucket, td_tensor *const *inputs, size_t count) {
    td_transfer *transfer = &job->group->buckets[bucket];
    assert(!transfer->transport);
    *transfer = transfer_of(TD_ALL_REDUCE, TD_SUM, inputs, count);
    return start(job, transfer, inputs, count);
}

td_status td_group_await_sum(td_job *job, size_t bucket, td_tensor *const *outputs, size_t count) {
    td_transfer *transfer = &job->group->buckets[bucket];
    assert(transfer->transport);
    return finish(job, transfer, TD_OK, outputs, count);
}

static td_status broadcast_piece(td_job *job, td_transfer *piece, size_t offset,
                                 const td_tensor *input, const td_tensor *output) {
    TD_TRY(td_transfer_open(job, piece));
    bool is_root = job->group->rank == piece->terms.option;
    if (is_root)
        TD_TRY(piece->transport->put(job, piece, 0, (char *)input->data + offset, piece->bytes));
    TD_TRY(td_transfer_start(job, piece));
    TD_TRY(td_transfer_await(job, piece));
    if (is_root && input == output)
        return TD_OK;
    return piece->transport->get(job, piece, 0, (char *)output->data + offset, piece->bytes);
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

static size_t row_bytes(const gathering *gather, size_t tensor) {
    return gather->total_rows ? td_tensor_bytes(gather->outputs[tensor]) / gather->total_rows : 0;
}

static td_status put_share(td_job *job, const gathering *gather, const td_transfer *transfer) {
    size_t offset = (size_t)job->group->rank * transfer->bytes;
    for (size_t i = 0; i < gather->count; i++) {
        const td_tensor *input = gather->inputs[i];
        TD_TRY(
            transfer->transport->put(job, transfer, offset, input->data, td_tensor_bytes(input)));
        offset += gather->most_rows * row_bytes(gather, i);
    }
    return TD_OK;
}

static td_status get_shares(td_job *job, const gathering *gather, const td_transfer *transfer) {
    size_t offset = 0, rows_before = 0;
    for (int rank = 0; rank < job->group->size; rank++) {
        size_t rows = (size_t)gather->rows[rank];
        for (size_t i = 0; i < gather->count; i++) {
            size_t bytes_each = row_bytes(gather, i);
            char *to = (char *)gather->outputs[i]->data + (rows_before * bytes_each);
            TD_TRY(transfer->transport->get(job, transfer, offset, to, rows * bytes_each));
            offset += gather->most_rows * bytes_each;
        }
        rows_before += rows;
    }
    return TD_OK;
}

static td_status gather_through(td_job *job, const gathering *gather, td_transfer *transfer) {
    TD_TRY(td_transfer_open(job, transfer));
    TD_TRY(put_share(job, gather, transfer));
    TD_TRY(td_transfer_start(job, transfer));
    TD_TRY(td_transfer_await(job, transfer));
    return get_shares(job, gather, transfer);
}

static td_status run_gather(td_job *job, gathering gather, td_transfer transfer) {
    for (int rank = 0; rank < job->group->size; rank++) {
        gather.total_rows += (size_t)gather.rows[rank];
        gather.most_rows = TD_MAX(gather.most_rows, (size_t)gather.rows[rank]);
    }
    transfer.bytes = 0;
    for (size_t i = 0; i < gather.count; i++)
        transfer.bytes += gather.most_rows * row_bytes(&gather, i);
    transfer.room = transfer.bytes * (size_t)job->group->size;
    td_status status = gather_through(job, &gather, &transfer);
    td_transfer_close(&transfer);
    return status;
}

td_status td_group_all_gather(td_job *job, td_tensor *input, td_tensor *output) {
    if (!job->group || td_tensor_bytes(output) != td_tensor_bytes(input) * (size_t)job->group->size)
        return TD_FAIL(&job->error, TD_FAILED_PRECONDITION, "it was sized for another group");
    int64_t ones[TD_MAX_REPLICAS];
    for (size_t rank = 0; rank < TD_MAX_REPLICAS; rank++)
        ones[rank] = 1;
    return run_gather(job, (gathering){&input, &output, 1, ones},
                      transfer_of(TD_ALL_GATHER, 0, &input, 1));
}

td_status td_group_gather_rows(td_job *job, const int64_t *rows, td_tensor *const *inputs,
                               td_tensor *const *outputs, size_t count) {
    return run_gather(job, (gathering){inputs, outputs, count, rows},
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
