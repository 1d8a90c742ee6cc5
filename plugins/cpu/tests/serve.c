// Runs one instruction set's kernels for a test in another process, perhaps on another architecture.
// Both map one file at one address, so pointers mean the same in each.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../native/isa.h"

const Isa* usable_isa(int rank);

enum { DESCRIBE, TYPE_NAMED, PACKED_BYTES, PREPARED_BYTES, PACK, RUN };

static int64_t answer(const Isa* isa, Threads* threads, int64_t call, void* first, int64_t second, void* third) {
  switch (call) {
    case DESCRIBE: return strcpy(first, isa->name), isa->extensions << 16 | isa->lanes << 8 | isa->block_tokens;
    case TYPE_NAMED: return isa->type_named(first);
    case PACKED_BYTES: return isa->packed_bytes(first);
    case PREPARED_BYTES: return isa->prepared_bytes(first, second);
    case PACK: return isa->pack(threads, first), 0;
    default: return isa->run(threads, first, second, third), 0;
  }
}

int main(int count, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  void* address = (void*)atoll(arguments[2]);
  if (mmap(address, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != address) return 1;
  Threads* threads = threads_start(2, NULL, 0);
  for (int64_t request[4]; read(STDIN_FILENO, request, sizeof request) == sizeof request;) {
    const int64_t result = answer(usable_isa(0), threads, request[0], (void*)request[1], request[2], (void*)request[3]);
    if (write(STDOUT_FILENO, &result, sizeof result) < 0) return 1;
  }
  return 0;
}
