#include "exporter/mapping/jump_edges.h"

static bool has_incoming_edges(const struct bm_node_graph *graph, uint32_t index)
{
	return graph->nodes.items[index].first_edges[BM_BACKWARD] != BM_NO_INDEX ||
	       index == graph->instances.items[graph->nodes.items[index].instance].first_node;
}

static bool has_table(const struct bm_node_graph *graph, const struct bm_node *jump)
{
	return graph->block_edges.items[graph->edges.items[jump->first_edges[BM_FORWARD]].block_edge]
		.is_branch;
}

static bool add_jump_edge(struct bm_node_graph *graph, uint32_t jump, uint32_t target)
{
	return bm_vec_push(&graph->edges,
			   (struct bm_node_edge){ { jump, target }, .block_edge = BM_NO_INDEX });
}

/* Adds the executed edges of matched indirect jumps that no jump table of the target accounts for. */
static bool add_profiled_jump_edges(const struct bm_node_graph *profiled, struct bm_node_graph *target)
{
	for (uint32_t n = 0; n < target->nodes.count; n++) {
		const struct bm_node *jump = &target->nodes.items[n];

		if (jump->kind != BM_NODE_INDIRECT_JUMP || jump->match == BM_NO_INDEX ||
		    profiled->nodes.items[jump->match].kind != BM_NODE_INDIRECT_JUMP)
			continue;
		bm_node_each_edge(edge, profiled, jump->match, BM_FORWARD) {
			uint32_t end = edge->ends[BM_FORWARD];
			uint32_t match = end == BM_FLOW_EXTERNAL || !edge->count
						 ? BM_NO_INDEX
						 : profiled->nodes.items[end].match;

			if (match != BM_NO_INDEX && target->nodes.items[match].instance == jump->instance &&
			    profiled->nodes.items[end].instance ==
				    profiled->nodes.items[jump->match].instance &&
			    !(has_table(target, jump) && has_incoming_edges(target, match)) &&
			    !add_jump_edge(target, n, match))
				return false;
		}
	}
	return true;
}

/* Connects the code that nothing reaches, except padding and landing pads, to the indirect jump before it. */
static bool add_guessed_jump_edges(struct bm_node_graph *graph)
{
	uint32_t jump = BM_NO_INDEX;

	for (uint32_t n = 0; n < graph->nodes.count; n++) {
		const struct bm_node *node = &graph->nodes.items[n];
		uint64_t start = graph->blocks.items[node->first_block].start;

		if (jump != BM_NO_INDEX && graph->nodes.items[jump].instance == node->instance &&
		    !has_incoming_edges(graph, n)) {
			uint8_t flags = *bm_disasm_find_flags(&graph->scanner.build->disasm, start);

			if (!(flags & BM_BYTE_ENTRY) && (flags & BM_BYTE_KIND_MASK) != BM_INSN_NOP &&
			    !add_jump_edge(graph, jump, n))
				return false;
		}
		if (node->kind == BM_NODE_INDIRECT_JUMP && !has_table(graph, node))
			jump = n;
	}
	return true;
}

bool bm_jump_edges_add(const struct bm_node_graph *profiled, struct bm_node_graph *target)
{
	size_t edge_count = target->edges.count;

	if (!add_profiled_jump_edges(profiled, target))
		return false;
	if (target->edges.count > edge_count)
		bm_node_graph_link(target);
	edge_count = target->edges.count;
	if (!add_guessed_jump_edges(target))
		return false;
	if (target->edges.count > edge_count)
		bm_node_graph_link(target);
	return true;
}
