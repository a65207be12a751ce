#include "exporter/mapping/node_tokens.h"

/* The order of many edges depends on the layout, so above this number none of them counts. */
constexpr size_t NEIGHBOR_COUNT_MAX = 3;
constexpr size_t SUMMARY_TOKEN_COUNT = 4;

static uint64_t get_terminator(const struct bm_node *node)
{
	return node->condition >> 1 << 3 | node->kind;
}

bool bm_node_scan(struct bm_node_graph *graph, struct bm_node *node)
{
	if (node->is_scanned)
		return true;

	struct bm_scan scan = { .tokens = &graph->insn_tokens };

	node->is_scanned = true;
	node->tokens.first = (uint32_t)scan.tokens->count;
	for (uint32_t b = node->first_block; b != BM_NO_INDEX; b = bm_node_get_next_block(graph, node, b))
		if (!bm_code_scanner_run(
			    &graph->scanner, graph->parts.items[graph->links.items[b].part].fragment,
			    graph->blocks.items[b].start, graph->blocks.items[b].last + 1, &scan))
			return false;
	node->tokens.count = (uint32_t)scan.tokens->count - node->tokens.first;
	node->condition = node->kind == BM_NODE_CONDITIONAL ? scan.condition : 0;
	node->referenced = scan.referenced;
	node->shapes = bm_hash_combine(scan.shapes, get_terminator(node));
	node->content = bm_hash_combine(scan.content, get_terminator(node));
	return true;
}

/* Appends a token for each neighbor in direction, and adds their contents to *surroundings. */
static bool add_neighbor_tokens(struct bm_node_graph *graph, uint32_t index, enum bm_direction direction,
				uint64_t *surroundings)
{
	const struct bm_node_edge *edges[NEIGHBOR_COUNT_MAX];
	size_t edge_count = 0;

	bm_node_each_edge(edge, graph, index, direction) {
		if (edge_count == NEIGHBOR_COUNT_MAX)
			return true;
		if (edge->ends[direction] != BM_FLOW_EXTERNAL)
			edges[edge_count++] = edge;
	}
	for (size_t i = 0; i < edge_count; i++) {
		struct bm_node *neighbor = &graph->nodes.items[edges[i]->ends[direction]];

		if (!bm_node_scan(graph, neighbor))
			return false;

		uint64_t role = direction << 1 | bm_node_edge_get_polarity(graph, edges[i]);

		graph->tokens.items[graph->tokens.count++] =
			bm_make_token(BM_TOKEN_NEIGHBOR, neighbor->shapes + role);
		*surroundings += bm_hash_combine(neighbor->content, role);
	}
	return true;
}

bool bm_node_tokens_compute(struct bm_node_graph *graph, uint32_t index)
{
	struct bm_node *node = &graph->nodes.items[index];
	bm_tokens *tokens = &graph->tokens;
	size_t first = tokens->count;
	uint64_t surroundings = 0;

	if (node->tokens.weight)
		return true;
	if (!bm_node_scan(graph, node) ||
	    !bm_vec_append(tokens, &graph->insn_tokens.items[node->tokens.first], node->tokens.count) ||
	    !bm_vec_reserve(tokens, 2 * NEIGHBOR_COUNT_MAX + SUMMARY_TOKEN_COUNT) ||
	    !add_neighbor_tokens(graph, index, BM_BACKWARD, &surroundings) ||
	    !add_neighbor_tokens(graph, index, BM_FORWARD, &surroundings))
		return false;
	tokens->items[tokens->count++] = bm_make_token(BM_TOKEN_TERMINATOR, get_terminator(node));
	tokens->items[tokens->count++] = bm_make_token(BM_TOKEN_SEQUENCE, node->shapes);
	tokens->items[tokens->count++] = bm_make_token(BM_TOKEN_SEQUENCE, ~node->content);
	tokens->items[tokens->count++] =
		bm_make_token(BM_TOKEN_SEQUENCE, bm_hash_combine(node->content, surroundings));
	node->tokens = bm_tokens_close_set(tokens, first);
	return true;
}
