/* node_matcher.h: matches the nodes of a profiled function with those of its pair in the target, one to one.
 * The functions that return bool return false if out of memory. */
#pragma once
#include "exporter/mapping/node_graph.h"
#include "exporter/mapping/similarity/token_index.h"

constexpr int BM_EXAMINED_EDGES_MAX = 8; /* for each node and direction, where all pairs would be quadratic */

/* The state of one thread. Initialize to zero, and then initialize the graphs. */
struct bm_node_matcher {
	struct bm_node_graph graphs[BM_SIDE_COUNT];
	bm_candidate_queue queue;
	struct bm_token_index index;
	bm_indexes nearby[BM_SIDE_COUNT];
};

/* Returns the node at index in the graph of side. */
static inline struct bm_node *bm_matcher_get_node(const struct bm_node_matcher *matcher, enum bm_side side,
						  uint32_t index)
{
	return &matcher->graphs[side].nodes.items[index];
}

/* Returns the target's function for the callee of node, which belongs to side, or BM_NO_INDEX. */
static inline uint32_t bm_matcher_get_callee_pair(const struct bm_node_matcher *matcher, enum bm_side side,
						  const struct bm_node *node)
{
	return node->callee == BM_NO_INDEX
		       ? BM_NO_INDEX
		       : matcher->graphs[side].scanner.build->fragments[node->callee].pair;
}

/* Loads function, of the profiled build, and its pair, and matches the nodes that clearly follow from their
 * entries and from unique calls. */
[[nodiscard]] bool bm_matcher_start(struct bm_node_matcher *matcher, uint32_t function);
/* Proposes the unmatched nodes that share a token with at most rare_count_max nodes and, unless that is 1,
 * those near matched nodes. Then accepts the pairs with min_score. */
[[nodiscard]] bool bm_matcher_run_round(struct bm_node_matcher *matcher, uint32_t rare_count_max,
					float min_score);
/* Frees the arrays and the graphs of matcher. */
void bm_matcher_free(struct bm_node_matcher *matcher);

/* Scores a pair of nodes, adds bonus, and queues the pair unless the score is too low to be ever accepted. */
[[nodiscard]] bool bm_matcher_propose(struct bm_node_matcher *matcher, uint32_t profiled, uint32_t target,
				      float bonus);
/* Accepts the queued pairs with min_score, and those that follow from them. */
[[nodiscard]] bool bm_matcher_accept(struct bm_node_matcher *matcher, float min_score);
/* Sets is_relevant in both graphs, to limit matching to the surroundings of executed code. Sets
 * *has_unmatched to whether a relevant node is unmatched. */
[[nodiscard]] bool bm_matcher_select_nodes(struct bm_node_matcher *matcher, bool *has_unmatched);

/* Returns the similarity of a pair that bm_matcher_propose() has scored, from 0 to 1. */
float bm_matcher_get_similarity(const struct bm_node_matcher *matcher, uint32_t profiled, uint32_t target);
/* Returns the number of unmatched profiled nodes that ran. */
size_t bm_matcher_count_unmatched(const struct bm_node_matcher *matcher);
