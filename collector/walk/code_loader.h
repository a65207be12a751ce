/* code_loader.h: the parts of a walk that need the process's mappings. It translates missing instructions
 * from the mapped files or from moved text, and truncates walks at JIT code. Not thread-safe. */
#pragma once
#include "bpf/walk/machine/path.h"
#include "collector/walk/decode_trie_builder.h"
#include "common/hash_map.h"

struct bm_error;

struct bm_code_loader {
	/* The caller initializes builder, the callbacks and context, and zeroes the other members. */
	struct bm_trie_builder builder;
	/* No walk may run between a call with true and one with false. NULL if walks are synchronous with the
	 * loader; otherwise the loader also rate-limits its reads of each process's mappings. */
	void (*set_paused)(void *context, bool is_paused);
	/* If not NULL, called between the parts of a long translation. It must not use the loader. */
	void (*on_progress)(void *context);
	void *context;

	struct bm_hash_map processes; /* PID to its cached mappings */
	struct bm_hash_map segments;  /* the set of code segments that have been translated */
};

/* Frees the caches of loader, but not its trie. */
void bm_loader_free(struct bm_code_loader *loader);

/* Translates the instruction at address in process pid, and the surrounding code. Returns 1 if the trie now
 * has that instruction, 0 if not, or -errno. */
[[nodiscard]] int bm_loader_load_code(struct bm_code_loader *loader, uint32_t pid, uint64_t address,
				      struct bm_error *err);

/* Truncates path, which starts at ip in process pid, where it first enters JIT code. Returns 0 or -ENOMEM. */
[[nodiscard]] int bm_loader_truncate_at_jit(struct bm_code_loader *loader, uint32_t pid, uint64_t ip,
					    struct bm_walk_path *path, struct bm_error *err);

/* Returns the address of the vDSO in process pid, or 0. */
uint64_t bm_loader_find_vdso(struct bm_code_loader *loader, uint32_t pid);

/* Marks the cached mappings of process pid as stale. */
void bm_loader_invalidate_maps(struct bm_code_loader *loader, uint32_t pid);
/* Evicts the cached mappings of process pid. */
void bm_loader_evict_process(struct bm_code_loader *loader, uint32_t pid);
/* Evicts the processes that have not been looked up since the previous call. */
void bm_loader_evict_idle(struct bm_code_loader *loader);
