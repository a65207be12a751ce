/* flow_model.h: infers the counts of the nodes and edges of a target function that have no match. */
#pragma once
#include "exporter/mapping/node_graph.h"

/* The state of one thread. Initialize to zero. */
struct bm_flow_model {
	BM_VEC(struct bm_node_state {
		bool is_reached[2]; /* by enum bm_direction: from executed code, through unknown nodes */
		bool is_visited;
		uint32_t depth;	   /* 1 + its index in path, or 0 */
		uint32_t position; /* 1 + its index in unknown_flow, or 0 */
	})
	states;
	bm_indexes stack;
	bm_indexes path;		   /* of edges */
	struct bm_flow_graph unknown_flow; /* the unknown nodes and edges, and the nodes that they touch */
};

/* Sets the counts of the unknown weights in flow, which has the nodes and edges of graph and then its entry
 * edge. An unknown node on a path between executed nodes gets a minimum of 1, and with is_executed the entry
 * and the exits count as executed. If graph->uses_samples, it sets only those minimums. Returns false if out
 * of memory. */
[[nodiscard]] bool bm_flow_model_solve(struct bm_flow_model *model, const struct bm_node_graph *graph,
				       struct bm_flow_graph *flow, bool is_executed);
/* Frees the arrays of model. */
void bm_flow_model_free(struct bm_flow_model *model);
