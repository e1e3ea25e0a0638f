extern "C" {
#include "compute/collective/gloo/mesh.h"
#include "protocol/base/status.h"
#include "protocol/dtype.h"
}

#include <cstdio>
#include <cstring>
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>
#include <stdexcept>
#include <string>
#include <sys/mman.h>
#include <system_error>

namespace {

using gloo::transport::tcp::Address;
using clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

/* Gloo's own collectives keep their slots above this. */
constexpr uint64_t header_slot = 1;

/* Halving takes fewer messages than the ring, which in turn overlaps them with its sums. */
constexpr size_t most_halved_bytes = 4 << 20;

struct Mesh : gloo::Context {
    explicit Mesh(const td_join_command &join) : Context(join.rank, join.size) {
        /* Gloo's I/O thread inherits SCHED_BATCH. Without it, it preempts the thread that has just
         * woken it, and spins for a whole time slice on a lock which that one holds. */
        sched_param priority{};
        sched_setscheduler(0, SCHED_BATCH, &priority);
        device_ = gloo::transport::tcp::CreateDevice(join.host);
        sched_setscheduler(0, SCHED_OTHER, &priority);
        setTimeout(milliseconds(join.timeout_ms));
        transportContext_ = device_->createContext(rank, size);
        transportContext_->setTimeout(getTimeout());
    }

    void listen(int peer) {
        transportContext_->createPair(peer);
    }

    const Address &address_for(int peer) {
        return dynamic_cast<const Address &>(getPair(peer)->address());
    }
};

Mesh *mesh;       /* never destroyed, since that could wait for a member that is gone */
std::string lost; /* the members that a failure was due to, where that is known */

/* Turns an exception into a failed reply, without the "[file:line] " that Gloo puts first. */
template <typename Action> bool attempt(td_gloo_reply *reply, Action action) {
    try {
        action();
        return true;
    } catch (const std::exception &failure) {
        const char *after_place = std::strstr(failure.what(), "] ");
        reply->status = TD_UNAVAILABLE;
        std::snprintf(reply->message, sizeof reply->message, "lost %.200s: %.280s",
                      lost.empty() ? "a member" : lost.c_str(),
                      after_place ? after_place + 2 : failure.what());
        return false;
    }
}

void note_lost(int rank) {
    lost += (lost.empty() ? "rank " : ", rank ") + std::to_string(rank);
}

void *map_shared(size_t bytes, off_t from) {
    void *memory =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, TD_SHARED_MEMORY_FD, from);
    if (memory == MAP_FAILED)
        throw std::system_error(errno, std::generic_category());
    return memory;
}

/* Maps the shared memory again if the server has resized it. */
char *elements_of(const td_gloo_command &command) {
    static void *elements;
    static size_t mapped;
    if (mapped != command.shared_bytes) {
        if (elements)
            munmap(elements, mapped);
        mapped = command.shared_bytes;
        elements = map_shared(mapped, TD_HEADERS_BYTES);
    }
    return static_cast<char *>(elements) + command.offset;
}

/* Goes on after a failure, so that the members that are left still get this one's header. */
template <typename Action> void for_each_other(Action action) {
    std::exception_ptr failure;
    for (int peer = 0; peer < mesh->size; peer++)
        try {
            if (peer != mesh->rank)
                action(peer);
        } catch (const std::exception &) {
            note_lost(peer);
            if (!failure)
                failure = std::current_exception();
        }
    if (failure)
        std::rethrow_exception(failure);
}

/* Member by member, rather than by an all-gather, to know which one is missing. */
const td_collective_header *swap_headers(const td_collective_header &own) {
    static auto *headers = static_cast<td_collective_header *>(map_shared(TD_HEADERS_BYTES, 0));
    static std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> sent, received;
    for (int peer = (int)sent.size(); peer < mesh->size; peer++) {
        sent.push_back(mesh->createUnboundBuffer(&headers[mesh->rank], sizeof *headers));
        received.push_back(mesh->createUnboundBuffer(&headers[peer], sizeof *headers));
    }
    headers[mesh->rank] = own;
    for_each_other([](int peer) {
        received[peer]->recv(peer, header_slot);
        sent[peer]->send(peer, header_slot);
    });
    auto deadline = clock::now() + mesh->getTimeout();
    auto left = [&] {
        return std::max(std::chrono::ceil<milliseconds>(deadline - clock::now()), milliseconds(1));
    };
    for_each_other([&](int peer) {
        received[peer]->waitRecv(left());
        sent[peer]->waitSend(left());
    });
    return headers;
}

bool is_mismatch(const td_collective_header *headers) {
    return std::any_of(headers, headers + mesh->size, [&](const td_collective_header &header) {
        return header.status != TD_OK ||
               std::memcmp(&header.terms, &headers->terms, sizeof header.terms) != 0;
    });
}

template <typename T, typename Combine> gloo::AllreduceOptions::Func combining(Combine combine) {
    return [combine](void *to, const void *left, const void *right, size_t count) {
        for (size_t i = 0; i < count; i++)
            static_cast<T *>(to)[i] =
                combine(static_cast<const T *>(left)[i], static_cast<const T *>(right)[i]);
    };
}

/* A NaN wins, whichever side it is on. */
template <typename T> void all_reduce(const td_gloo_command &command, char *elements) {
    gloo::AllreduceOptions options({std::shared_ptr<void>(), mesh});
    options.setOutput(reinterpret_cast<T *>(elements), command.bytes / sizeof(T));
    if (command.bytes <= most_halved_bytes && (mesh->size & (mesh->size - 1)) == 0)
        options.setAlgorithm(gloo::AllreduceOptions::Algorithm::BCUBE);
    int64_t reduction = command.header.terms.option;
    if (reduction == TD_SUM)
        options.setReduceFunction(combining<T>([](T a, T b) { return a + b; }));
    else if (reduction == TD_LEAST)
        options.setReduceFunction(combining<T>([](T a, T b) { return a < b || a != a ? a : b; }));
    else
        options.setReduceFunction(combining<T>([](T a, T b) { return a > b || a != a ? a : b; }));
    gloo::allreduce(options);
}

void move_elements(const td_gloo_command &command, char *elements) {
    const td_terms &terms = command.header.terms;
    std::shared_ptr<gloo::Context> context(std::shared_ptr<void>(), mesh);
    if (terms.collective == TD_ALL_GATHER) {
        gloo::AllgatherOptions options(context);
        options.setOutput(elements, command.bytes * mesh->size);
        gloo::allgather(options);
    } else if (terms.collective == TD_BROADCAST) {
        gloo::BroadcastOptions options(context);
        options.setOutput(elements, command.bytes);
        options.setRoot((int)terms.option);
        gloo::broadcast(options);
    } else if (terms.dtype == TD_FLOAT32) {
        all_reduce<float>(command, elements);
    } else if (terms.dtype == TD_FLOAT64) {
        all_reduce<double>(command, elements);
    } else if (terms.dtype == TD_INT64 && terms.option != TD_SUM) {
        all_reduce<int64_t>(command, elements);
    } else {
        all_reduce<uint64_t>(command, elements); /* Sums of either sign wrap. */
    }
}

std::vector<char> bytes_of(const td_mesh_address &address) {
    return {address.bytes, address.bytes + address.size};
}

/* Since May 2023, Gloo listens on one port for all pairs, and a connection begins with its pair's
 * sequence number. Before that, each pair had a port and no number. The two cannot connect. */
bool is_numbered(const Address &address) {
    return address.getSeq() != Address::kSequenceNumberUnset;
}

} // namespace

bool td_mesh_open(const td_join_command *join, td_gloo_reply *reply) {
    return attempt(reply, [&] { mesh = new Mesh(*join); });
}

bool td_mesh_listen(int rank, td_mesh_address *address, td_gloo_reply *reply) {
    return attempt(reply, [&] {
        mesh->listen(rank);
        std::vector<char> bytes = mesh->address_for(rank).bytes();
        if (bytes.size() > sizeof address->bytes)
            throw std::length_error("Gloo's address is too long");
        address->size = bytes.size();
        std::memcpy(address->bytes, bytes.data(), bytes.size());
    });
}

bool td_mesh_read_address(int rank, const td_mesh_address *address,
                          sockaddr_storage *socket_address) {
    const Address &own = mesh->address_for(rank);
    if (address->size != own.bytes().size())
        return false;
    Address theirs(bytes_of(*address));
    *socket_address = theirs.getSockaddr();
    return is_numbered(theirs) == is_numbered(own);
}

bool td_mesh_connect(int rank, const td_mesh_address *address, td_gloo_reply *reply) {
    return attempt(reply, [&] {
        try {
            mesh->getPair(rank)->connect(bytes_of(*address));
        } catch (const std::exception &) {
            note_lost(rank);
            throw;
        }
    });
}

bool td_mesh_execute(const td_gloo_command *command, td_gloo_reply *reply) {
    if (command->mismatches != reply->mismatches)
        return true;
    return attempt(reply, [&] {
        if (is_mismatch(swap_headers(command->header)))
            reply->mismatches++;
        else if (command->bytes > 0 && mesh->size > 1)
            move_elements(*command, elements_of(*command));
    });
}

bool td_mesh_knows_who_is_lost(void) {
    return !lost.empty();
}
