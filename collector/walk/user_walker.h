/* user_walker.h: walks a stopped thread from user space, with the interpreter that BPF also runs.
 * x86-64 only. A walker belongs to one thread at a time, and serves any number of processes. */
#pragma once
#include "bpf/walk/machine/path.h"

#include <stdint.h>

struct bm_error;
struct bm_walk_stack;
struct bm_walker;
struct user_regs_struct;

/* Creates a walker that the caller owns, and stores it in *out. Returns 0 or -ENOMEM. */
[[nodiscard]] int bm_walker_new(struct bm_walker **out, struct bm_error *err);
/* Frees walker. Accepts NULL. */
void bm_walker_free(struct bm_walker *walker);

/* Walks thread tid of process pid from regs, and fills *path. The thread must be in a ptrace stop of the
 * caller; its vector registers and memory are read, never written. Code is translated on demand. The
 * instruction count is bounded, but not the time. Returns 0 or -ENOMEM. */
[[nodiscard]] int bm_walker_walk_thread(struct bm_walker *walker, uint32_t pid, uint32_t tid,
					const struct user_regs_struct *regs, struct bm_walk_path *path,
					struct bm_error *err);

/* Copies the stack of the last walk's thread, which must not have run since. Returns the data for that walk's
 * call chain, which is valid until the next walk. */
const struct bm_walk_stack *bm_walker_copy_stack(struct bm_walker *walker);

/* Returns the value that RDTSC had in the last walk. */
uint64_t bm_walker_get_timestamp_counter(const struct bm_walker *walker);

/* Evicts the cached mappings of process pid. Call when it has exited or its executable mappings may have
 * changed, before walking it again. */
void bm_walker_evict_process(struct bm_walker *walker, uint32_t pid);
