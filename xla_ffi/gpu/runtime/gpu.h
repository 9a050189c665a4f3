// One of this process's GPUs, with our kernels loaded. It lasts until the process ends, because a
// queued kernel may use its code and its words at any time.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "gpu/runtime/compiler.h"
#include "gpu/runtime/driver.h"
#include "gpu/runtime/upload_pool.h"

namespace jaxcoll::cuda {

// A u64 of the host's memory that kernels can reach too.
class SharedWord {
 public:
  SharedWord() = default;
  SharedWord(u64* host, Address address) : host_(host), address_(address) {}

  u64 Load() const { return std::atomic_ref(*host_).load(); }
  void Store(u64 value) const { std::atomic_ref(*host_).store(value); }
  Address address() const { return address_; }

 private:
  u64* host_ = nullptr;
  Address address_ = 0;
};

// The rows of a Table, in any number.
template <typename Row>
struct Rows {
  std::vector<Row> rows;
  u64 tiles = 0;

  void Add(Row row) {
    if (row.Tiles() == 0) return;
    row.first_tile = tiles;
    tiles += row.Tiles();
    rows.push_back(row);
  }

  void Clear() {
    rows.clear();
    tiles = 0;
  }

  void Assign(std::span<const Row> from, size_t limit) {
    Clear();
    for (const Row& row : from.first(std::min(from.size(), limit))) Add(row);
  }
};

// Where kernels go, and what they are told.
struct Launch {
  Stream stream;
  Context context;
  Address table_buffer;  // For rows that do not fit a kernel's parameter.
};

class Gpu {
 public:
  // `ordinals` are CUDA's. A GPU is prepared when it is first opened, with kernels from
  // `cache_directory` if they are there.
  static Status Open(std::span<const int> ordinals, std::vector<Gpu*>* gpus,
                     const std::string& cache_directory = "");

  // One text for each GPU that CUDA shows this process, equal in all processes that see that GPU.
  static Status Identify(std::vector<std::string>* identities);

  // Makes the GPU current on this thread, as every other method needs.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    ~Scope();
    Scope(const Scope&) = delete;

   private:
    const Driver& driver_;
  };

  const Driver& driver() const { return driver_; }
  bool Owns(Stream stream) const;

  // A new word is 0. Free one only when no queued kernel uses it. Neither needs a Scope.
  Status NewWord(SharedWord* word);
  void FreeWord(SharedWord word);

  // Keep this GPU's calls in the host's order, even if XLA gives them different streams: the first
  // comes before a call's kernels, and the second after them.
  Status FollowLastCall(Stream stream) const;
  Status MarkLastCall(Stream stream) const;

  // Does nothing if there is no row and no progress to report. It never waits for the GPU.
  //
  // Rows that do not fit the kernel's parameter are uploaded. If they do not fit a slot of the pool
  // either, or none is free, the kernel is launched several times, each with some of the rows.
  template <typename Row>
  Status Run(Kernel kernel, const Rows<Row>& rows, const Launch& launch) const {
    if (rows.tiles == 0 && launch.context.progress == 0) return {};
    thread_local Rows<Row> batch;
    std::span<const Row> rest = rows.rows;
    do {
      batch.Assign(rest, UploadPool::kSlotBytes / sizeof(Row));
      bool uploaded = false;
      if (batch.rows.size() > Table<Row>::kMaxInline) {
        JAXCOLL_TRY(uploads_.TryUpload(launch.table_buffer, std::as_bytes(std::span(batch.rows)),
                                       launch.stream, &uploaded));
        if (!uploaded) batch.Assign(rest, Table<Row>::kMaxInline);
      }
      Table<Row> table{
          launch.context, batch.rows.size(), batch.tiles, uploaded ? launch.table_buffer : 0, {}};
      static_assert(sizeof(table) <= 4096);
      if (!uploaded) std::ranges::copy(batch.rows, table.rows);
      JAXCOLL_TRY(Enqueue(kernel, &table, table.tiles, launch.stream));
      rest = rest.subspan(table.count);
    } while (!rest.empty());
    return {};
  }

  Status Download(std::span<std::byte> bytes, Address from, Stream stream,
                  const UploadPool::Await& await) const {
    return uploads_.Download(bytes, from, stream, await);
  }

  // Sets `idle` to whether all the stream's work is done.
  Status Poll(Stream stream, bool* idle) const;

 private:
  explicit Gpu(const Driver& driver) : driver_(driver), uploads_(driver) {}

  Status Prepare(Device device, const Binaries& binaries);
  Status Enqueue(Kernel kernel, void* table, u64 tiles, Stream stream) const;

  const Driver& driver_;
  ContextHandle context_ = nullptr;
  int multiprocessors_ = 0;
  std::array<Function, kKernelNames.size()> functions_ = {};
  mutable UploadPool uploads_;
  Event last_call_ = nullptr;
  std::mutex mutex_;
  std::vector<SharedWord> free_words_;
};

}  // namespace jaxcoll::cuda
