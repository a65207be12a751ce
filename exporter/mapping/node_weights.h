/* node_weights.h: gives the nodes and edges of a target function the counts of their matches. */
#pragma once
#include "exporter/mapping/node_graph.h"

/* The state of one thread. Initialize to zero. */
struct bm_node_weights {
	/* The nodes and edges of the target graph in the same order, and then its entry edge. */
	struct bm_flow_graph flow;
	/* For each node of the target, and then for its exit: the count of the edge to it from one profiled
	 * node. */
	BM_VEC(struct bm_edge_count {
		uint32_t source; /* 1 + that node */
		uint64_t count;
	})
	edge_counts;
};

/* Returns a weight for a count that was measured in another build. */
static inline struct bm_flow_weight bm_make_weight(uint64_t count)
{
	return (struct bm_flow_weight){ BM_WEIGHT_NOISY, .estimate = MIN((double)count, 0x1p63),
					.count = count };
}

/* Fills weights->flow from the matched graphs. What has no reliable match is BM_WEIGHT_UNKNOWN. Returns false
 * if out of memory. */
[[nodiscard]] bool bm_node_weights_set(struct bm_node_weights *weights, const struct bm_node_graph *profiled,
				       const struct bm_node_graph *target);
/* Frees the arrays of weights. */
void bm_node_weights_free(struct bm_node_weights *weights);
