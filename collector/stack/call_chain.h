/* call_chain.h: computes the call chain of a sample from its stack snapshot. A caller is included only if an
 * unwind rule locates its return address, or if the walk has passed its call. */
#pragma once
#include "bpf/sampler.h"
#include "bpf/walk/machine/stack_snapshot.h"

#include <stdint.h>

struct bm_code_maps;

/* The call stack after the newest branch of a sample, or its innermost part. */
struct bm_sample_chain {
	/* 0 if the stacks at the older branches cannot be derived by undoing calls and returns, as after a
	 * longjmp(). */
	uint32_t count;
	uint64_t addresses[PERF_MAX_STACK_DEPTH]; /* the leaf, then the return addresses */
	uint8_t branch_types[BM_WALK_DEPTH];	  /* of a walk: PERF_BR_*, oldest first */
};

/* Fills *chain for the walk of sample, which has the result path and stack. */
void bm_call_chain_compute_for_walk(const struct bm_code_maps *maps, const struct bm_sample_record *sample,
				    const struct bm_walk_path *path, const struct bm_walk_stack *stack,
				    struct bm_sample_chain *chain);
/* Fills *chain for an IP sample, or for a hardware sample with entry_count entries, newest first. */
void bm_call_chain_compute_for_sample(const struct bm_code_maps *maps, const struct bm_sample_record *sample,
				      const struct perf_branch_entry *entries, uint64_t entry_count,
				      const struct bm_stack_snapshot *snapshot,
				      struct bm_sample_chain *chain);
