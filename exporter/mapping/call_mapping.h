/* call_mapping.h: the calls of a changed function, and the calls of the target that correspond to them. */
#pragma once
#include "exporter/inference/solver.h"
#include "exporter/mapping/call_expansion.h"

/* Call sites of the target, outermost first. There are several where the target calls a function that the
 * profiled build had inlined. */
struct bm_call_chain {
	uint64_t sites[BM_EXPANSION_DEPTH_MAX + 1];
	uint32_t count;
};

/* Returns the path that consists of path followed by the profiled call at address. The empty path is 0. */
static inline uint64_t bm_call_path_extend(uint64_t path, uint64_t address)
{
	return bm_hash_u64(path + address) | 1;
}

struct bm_call_mappings {
	BM_VEC(struct bm_call_mapping {
		/* The profiled calls from the root to this one. The target has inlined all before the last.
		 */
		uint64_t path;
		struct bm_call_chain target; /* empty if the target has inlined the last call too */
	})
	calls;
	/* The root's pair, and its callees that were matched with inlined code. */
	BM_VEC(struct bm_callee_mapping {
		struct bm_call_chain chain; /* from the root's pair to it */
		uint32_t function;
		double share; /* of the root's counts */
	})
	callees;
};

/* Fills the zeroed mappings from the matched graphs of matcher. flow has the counts of the target's nodes.
 * The caller frees the arrays, also after a failure. Returns false if out of memory. */
[[nodiscard]] bool bm_calls_map(const struct bm_node_matcher *matcher, const struct bm_flow_graph *flow,
				struct bm_call_mappings *mappings);
