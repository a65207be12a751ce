#include "exporter/mapping/node_graph.h"

constexpr int FORWARDER_CHAIN_MAX = 8;

void bm_node_graph_init(struct bm_node_graph *graph, const struct bm_build *build, bool uses_samples)
{
	memset(graph, 0, sizeof(*graph));
	bm_code_scanner_init(&graph->scanner, build);
	graph->uses_samples = uses_samples;
}

void bm_node_graph_free(struct bm_node_graph *graph)
{
	bm_vec_free(&graph->instances);
	bm_vec_free(&graph->nodes);
	bm_vec_free(&graph->edges);
	bm_vec_free(&graph->tokens);
	bm_vec_free(&graph->parts);
	bm_vec_free(&graph->blocks);
	bm_vec_free(&graph->links);
	bm_vec_free(&graph->block_edges);
	bm_vec_free(&graph->block_targets);
	bm_graph_free(&graph->scratch_graph);
	bm_vec_free(&graph->insn_tokens);
}

bool bm_node_graph_accepts(const struct bm_build *build, uint32_t function)
{
	const uint8_t *byte_flags = build->disasm.bodies[function].byte_flags;

	return byte_flags && *byte_flags & BM_BYTE_INSN;
}

static bool add_part(struct bm_node_graph *graph, uint32_t fragment)
{
	const struct bm_build *build = graph->scanner.build;
	struct bm_function_graph *source = &graph->scratch_graph;

	if (!bm_graph_build(source, &build->disasm, bm_build_get_fragment(build, fragment), &build->measured,
			    &(struct bm_rows){}))
		return false;

	struct bm_graph_part part = { fragment,
				      (uint32_t)graph->instances.count - 1,
				      (uint32_t)graph->blocks.count,
				      (uint32_t)source->blocks.count,
				      (uint32_t)graph->block_edges.count,
				      source->first_entry };

	if (!bm_vec_reserve(&graph->links, part.block_count) ||
	    !bm_vec_reserve(&graph->block_targets, part.edge_count))
		return false;
	for (uint32_t b = 0; b < part.block_count; b++)
		graph->links.items[graph->links.count++] =
			(struct bm_block_link){ (uint32_t)graph->parts.count, BM_NO_INDEX, BM_NO_INDEX,
						.destination = part.first_block + b };
	graph->block_targets.count += part.edge_count;
	if (!build->fragments[fragment].ordinal)
		graph->instances.items[part.instance].entry_count =
			source->edges.items[source->first_entry].count;
	return bm_vec_append(&graph->blocks, source->blocks.items, part.block_count) &&
	       bm_vec_append(&graph->block_edges, source->edges.items, part.edge_count) &&
	       bm_vec_push(&graph->parts, part);
}

/* Returns the block that starts at address in a part from first_part on, or BM_FLOW_EXTERNAL. */
static uint32_t find_block(const struct bm_node_graph *graph, size_t first_part, uint64_t address)
{
	const struct bm_build *build = graph->scanner.build;
	uint32_t fragment = bm_build_find_fragment(build, address);

	if (fragment == BM_NO_INDEX ||
	    build->fragments[fragment].function != graph->parts.items[first_part].fragment)
		return BM_FLOW_EXTERNAL;

	const struct bm_graph_part *part =
		&graph->parts.items[first_part + build->fragments[fragment].ordinal];
	const struct bm_graph_block *blocks = &graph->blocks.items[part->first_block];
	size_t rank = bm_find_lower_bound(&blocks->start, part->block_count, sizeof(*blocks), address);

	return rank < part->block_count && blocks[rank].start == address ? part->first_block + (uint32_t)rank
									 : BM_FLOW_EXTERNAL;
}

static void resolve_targets(struct bm_node_graph *graph, size_t first_part)
{
	for (const struct bm_graph_part *part = &graph->parts.items[first_part];
	     part < graph->parts.items + graph->parts.count; part++) {
		for (uint32_t e = part->first_edge; e < part->first_edge + part->edge_count; e++) {
			const struct bm_graph_edge *edge = &graph->block_edges.items[e];

			graph->block_targets.items[e] =
				edge->target != BM_FLOW_EXTERNAL ? part->first_block + edge->target
				: edge->address ? find_block(graph, first_part, edge->address)
						: BM_FLOW_EXTERNAL;
		}
	}
}

/* Returns whether the block at index has an instruction that is neither padding nor a jump. */
static bool has_effect(const struct bm_node_graph *graph, uint32_t index)
{
	const struct bm_build *build = graph->scanner.build;
	const struct bm_graph_block *block = &graph->blocks.items[index];
	const uint8_t *flags = bm_disasm_get_flags(
		&build->disasm,
		bm_build_get_fragment(build, graph->parts.items[graph->links.items[index].part].fragment),
		block->start);

	for (uint64_t offset = 0; offset <= block->last - block->start; offset++) {
		enum bm_insn_kind kind = flags[offset] & BM_BYTE_KIND_MASK;

		if (flags[offset] & BM_BYTE_INSN && kind != BM_INSN_NOP && kind != BM_INSN_JUMP)
			return true;
	}
	return false;
}

static uint32_t get_only_successor(const struct bm_node_graph *graph, uint32_t index)
{
	const struct bm_graph_block *block = &graph->blocks.items[index];

	static_assert(BM_FLOW_EXTERNAL == BM_NO_INDEX);
	return block->kind <= BM_INSN_NOP || (block->kind == BM_INSN_JUMP && block->direct_target)
		       ? graph->block_targets.items[bm_node_graph_get_block_edge(graph, index)]
		       : BM_NO_INDEX;
}

/* Sets next, destination and incoming_count for the blocks from entry on. */
static void link_blocks(struct bm_node_graph *graph, uint32_t entry)
{
	struct bm_block_link *links = graph->links.items;
	uint32_t end = (uint32_t)graph->blocks.count;

	for (uint32_t b = entry; b < end; b++)
		links[b].next = get_only_successor(graph, b);
	for (uint32_t b = entry + 1; b < end; b++) {
		uint32_t destination = b;
		int length = 0;

		for (; length < FORWARDER_CHAIN_MAX && destination != entry &&
		       links[destination].next != BM_NO_INDEX && !has_effect(graph, destination);
		     length++)
			destination = links[destination].next;
		links[b].destination = length < FORWARDER_CHAIN_MAX ? destination : b;
	}
	links[entry].incoming_count = 2; /* It always starts a node. */
	for (uint32_t b = entry; b < end; b++) {
		for (uint32_t i = 0; links[b].destination == b && i < graph->blocks.items[b].edge_count;
		     i++) {
			uint32_t target =
				graph->block_targets.items[bm_node_graph_get_block_edge(graph, b) + i];

			/* Only an only successor can continue a chain. */
			if (target != BM_FLOW_EXTERNAL)
				links[links[target].destination].incoming_count +=
					links[b].next == BM_NO_INDEX ? 2 : 1;
		}
	}
}

/* Sets the kind and the callee of node from its last instruction. */
static void classify_node(const struct bm_node_graph *graph, struct bm_node *node)
{
	static const enum bm_node_kind kinds[] = {
		[BM_INSN_CALL] = BM_NODE_CALL,		[BM_INSN_CONDITIONAL] = BM_NODE_CONDITIONAL,
		[BM_INSN_JUMP] = BM_NODE_INDIRECT_JUMP, [BM_INSN_RETURN] = BM_NODE_RETURN,
		[BM_INSN_TRAP] = BM_NODE_TRAP,
	};
	const struct bm_build *build = graph->scanner.build;
	const struct bm_graph_block *last = &graph->blocks.items[node->last_block];

	node->is_fatal = last->is_fatal;
	node->kind =
		graph->links.items[node->last_block].next == BM_NO_INDEX ? kinds[last->kind] : BM_NODE_PLAIN;
	node->callee = BM_NO_INDEX;
	if (last->direct_target && (node->kind == BM_NODE_CALL || node->kind == BM_NODE_INDIRECT_JUMP)) {
		node->kind = BM_NODE_CALL;
		node->callee = bm_build_find_function(build, last->direct_target);
	}
}

/* Adds the node that starts at the block first. */
static bool add_node(struct bm_node_graph *graph, uint32_t first, double scale)
{
	struct bm_node node = { .first_block = first,
				.instance = (uint32_t)graph->instances.count - 1,
				.match = BM_NO_INDEX };
	struct bm_block_link *links = graph->links.items;
	uint32_t b = first;

	do {
		const struct bm_graph_block *block = &graph->blocks.items[b];

		links[b].node = (uint32_t)graph->nodes.count;
		node.last_block = b;
		node.count = MAX(MAX(node.count, block->range_count),
				 MAX(block->incoming_count, block->taken_count));
		bm_add_count(&node.weight, graph->uses_samples ? block->sample_count : block->taken_count);
		b = links[b].next == BM_NO_INDEX ? BM_NO_INDEX : links[links[b].next].destination;
	} while (b != BM_NO_INDEX && links[b].incoming_count == 1 && links[b].node == BM_NO_INDEX);
	node.count = bm_scale_count(graph->uses_samples ? node.weight : node.count, scale);
	classify_node(graph, &node);
	return bm_vec_push(&graph->nodes, node);
}

static bool add_nodes(struct bm_node_graph *graph, uint32_t entry, double scale)
{
	/* The second pass finds cycles that nothing enters. */
	for (int pass = 0; pass < 2; pass++) {
		for (uint32_t b = entry; b < graph->blocks.count; b++) {
			const struct bm_block_link *link = &graph->links.items[b];

			if (link->destination == b && link->node == BM_NO_INDEX &&
			    (pass || link->incoming_count != 1) && !add_node(graph, b, scale))
				return false;
		}
	}
	for (uint32_t b = entry; b < graph->blocks.count; b++) {
		const struct bm_graph_block *block = &graph->blocks.items[b];
		uint32_t destination = graph->links.items[b].destination;

		if (destination != b)
			bm_add_count(&graph->nodes.items[graph->links.items[destination].node].weight,
				     graph->uses_samples ? block->sample_count : block->taken_count);
	}
	return true;
}

static bool add_edges(struct bm_node_graph *graph, uint32_t first_node, double scale)
{
	for (uint32_t n = first_node; n < graph->nodes.count; n++) {
		const struct bm_node *node = &graph->nodes.items[n];
		uint32_t first = bm_node_graph_get_block_edge(graph, node->last_block);

		for (uint32_t e = first; e < first + graph->blocks.items[node->last_block].edge_count; e++) {
			uint32_t target = graph->block_targets.items[e];
			struct bm_node_edge edge = {
				.ends = { n,
					  target == BM_FLOW_EXTERNAL
						  ? target
						  : graph->links.items[graph->links.items[target].destination]
							    .node },
				.block_edge = e,
				.is_taken = graph->block_edges.items[e].is_branch,
				.count = bm_scale_count(graph->block_edges.items[e].count, scale),
			};

			if (!bm_vec_push(&graph->edges, edge))
				return false;
		}
	}
	return true;
}

static void link_edges(struct bm_node_graph *graph, size_t first_node, size_t first_edge)
{
	for (size_t n = first_node; n < graph->nodes.count; n++)
		graph->nodes.items[n].first_edges[BM_BACKWARD] =
			graph->nodes.items[n].first_edges[BM_FORWARD] = BM_NO_INDEX;
	for (size_t e = graph->edges.count; e-- > first_edge;) {
		struct bm_node_edge *edge = &graph->edges.items[e];

		for (enum bm_direction direction = BM_BACKWARD; direction <= BM_FORWARD; direction++) {
			if (edge->ends[!direction] == BM_FLOW_EXTERNAL)
				continue;

			uint32_t *first = &graph->nodes.items[edge->ends[!direction]].first_edges[direction];

			edge->next[direction] = *first;
			*first = (uint32_t)e;
		}
	}
}

void bm_node_graph_link(struct bm_node_graph *graph)
{
	link_edges(graph, 0, 0);
}

static bool add_instance(struct bm_node_graph *graph, struct bm_instance instance)
{
	const struct bm_build *build = graph->scanner.build;
	size_t first_part = graph->parts.count, first_edge = graph->edges.count;
	uint32_t entry = (uint32_t)graph->blocks.count;

	instance.first_node = (uint32_t)graph->nodes.count;

	bool ok = bm_vec_push(&graph->instances, instance);

	bm_build_each_fragment(index, build, instance.function)
		ok = ok &&
		     (build->disasm.bodies[index].byte_flags
			      ? add_part(graph, index)
			      : bm_vec_push(
					&graph->parts,
					(struct bm_graph_part){
						index, .instance = (uint32_t)graph->instances.count - 1 }));
	if (!ok)
		return false;
	resolve_targets(graph, first_part);
	link_blocks(graph, entry);
	if (!add_nodes(graph, entry, instance.scale) ||
	    !add_edges(graph, instance.first_node, instance.scale))
		return false;
	graph->instances.items[graph->instances.count - 1].node_count =
		(uint32_t)graph->nodes.count - instance.first_node;
	link_edges(graph, instance.first_node, first_edge);
	return true;
}

bool bm_node_graph_load(struct bm_node_graph *graph, uint32_t function)
{
	graph->instances.count = graph->nodes.count = graph->edges.count = graph->tokens.count = 0;
	graph->insn_tokens.count = graph->parts.count = graph->blocks.count = graph->links.count = 0;
	graph->block_edges.count = graph->block_targets.count = 0;
	return add_instance(graph, (struct bm_instance){ function, BM_NO_INDEX, .scale = 1 });
}

bool bm_node_graph_expand(struct bm_node_graph *graph, uint32_t call, uint32_t callee, double scale)
{
	struct bm_node node = graph->nodes.items[call];
	uint32_t first_edge = (uint32_t)graph->edges.count, entry = (uint32_t)graph->nodes.count;
	uint32_t continuation = graph->edges.items[node.first_edges[BM_FORWARD]].ends[BM_FORWARD];

	graph->nodes.items[call].is_expanded = true;
	if (!add_instance(graph, (struct bm_instance){ callee, call, continuation,
						       graph->instances.items[node.instance].depth + 1,
						       .scale = scale }))
		return false;
	for (struct bm_node_edge *edge = &graph->edges.items[first_edge];
	     edge < graph->edges.items + graph->edges.count; edge++)
		if (edge->ends[BM_FORWARD] == BM_FLOW_EXTERNAL &&
		    !graph->nodes.items[edge->ends[BM_BACKWARD]].is_fatal)
			edge->ends[BM_FORWARD] = continuation;
	if (callee != node.callee)
		return bm_vec_push(&graph->edges,
				   (struct bm_node_edge){ { call, entry }, .block_edge = BM_NO_INDEX });
	graph->edges.items[node.first_edges[BM_FORWARD]].ends[BM_FORWARD] = entry;
	graph->edges.items[node.first_edges[BM_FORWARD]].count = node.count;
	return true;
}

void bm_node_graph_collapse(struct bm_node_graph *graph, uint32_t index)
{
	struct bm_instance *instance = &graph->instances.items[index];
	struct bm_node *call = &graph->nodes.items[instance->call];

	instance->scale = 0;
	call->is_expanded = false;
	graph->edges.items[call->first_edges[BM_FORWARD]].ends[BM_FORWARD] = instance->continuation;
	for (uint32_t n = instance->first_node; n < instance->first_node + instance->node_count; n++) {
		graph->nodes.items[n].count = 0;
		graph->nodes.items[n].match = BM_NO_INDEX;
	}
}
