/* node_tokens.h: the tokens of a node. They are computed on first use, because most cold nodes are never
 * compared. */
#pragma once
#include "exporter/mapping/node_graph.h"

/* Sets the condition, shapes and content of node, unless they are set. Returns false if out of memory. */
[[nodiscard]] bool bm_node_scan(struct bm_node_graph *graph, struct bm_node *node);
/* Sets the tokens and the content of the node at index, unless they are set. Returns false if out of memory.
 */
[[nodiscard]] bool bm_node_tokens_compute(struct bm_node_graph *graph, uint32_t index);
