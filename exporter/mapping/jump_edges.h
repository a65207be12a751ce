/* jump_edges.h: the edges of the target's indirect jumps whose tables are unknown. */
#pragma once
#include "exporter/mapping/node_graph.h"

/* Adds to target the executed edges of the matching jumps in profiled, and connects the code that is still
 * unreachable to the nearest jump. Returns false if out of memory. */
[[nodiscard]] bool bm_jump_edges_add(const struct bm_node_graph *profiled, struct bm_node_graph *target);
