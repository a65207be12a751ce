#include "exporter/mapping/function_mapping.h"

#include "exporter/mapping/call_expansion.h"
#include "exporter/mapping/copy_matching.h"
#include "exporter/mapping/jump_edges.h"
#include "exporter/profile/binary_profile.h"

/* Below this similarity a match rests on the shape of the graph alone, and is not reported as a match. */
constexpr float SIMILARITY_MIN = 0.3f;

/* The minimum scores of the rounds of matching. Calls are expanded before any weak match takes a node. */
constexpr float STRONG_SCORE = 0.9f;
constexpr float WEAK_SCORE = 0.68f;

void bm_function_mapper_init(struct bm_function_mapper *mapper, struct bm_build *const builds[BM_SIDE_COUNT],
			     bool uses_samples)
{
	memset(mapper, 0, sizeof(*mapper));
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++)
		bm_node_graph_init(&mapper->matcher.graphs[side], builds[side], uses_samples);
}

void bm_function_mapper_free(struct bm_function_mapper *mapper)
{
	bm_matcher_free(&mapper->matcher);
	bm_node_weights_free(&mapper->weights);
	bm_flow_model_free(&mapper->model);
	bm_vec_free(&mapper->block_flow.blocks);
	bm_vec_free(&mapper->block_flow.edges);
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++)
		bm_vec_free(&mapper->insns[side]);
}

void bm_function_mapping_free(struct bm_function_mapping *mapping)
{
	bm_vec_free(&mapping->traces);
	bm_vec_free(&mapping->sites);
	bm_vec_free(&mapping->contributions);
	bm_vec_free(&mapping->calls.calls);
	bm_vec_free(&mapping->calls.callees);
}

static bool add_contributions(const struct bm_node_matcher *matcher, struct bm_function_mapping *mapping)
{
	const struct bm_node_graph *graph = &matcher->graphs[BM_PROFILED];

	bm_vec_each(instance, &graph->instances)
		if (!bm_vec_push(&mapping->contributions,
				 (struct bm_contribution){ instance->function, .scale = instance->scale }))
			return false;
	bm_vec_each(node, &graph->nodes) {
		struct bm_contribution *contribution = &mapping->contributions.items[node->instance];
		bool is_matched = node->match != BM_NO_INDEX;
		uint32_t next = graph->edges.items[node->first_edges[BM_FORWARD]].ends[BM_FORWARD];
		/* A jump decides nothing, so nothing is lost if its target is matched. */
		bool is_implied = node->kind == BM_NODE_PLAIN && next != BM_FLOW_EXTERNAL &&
				  graph->nodes.items[next].match != BM_NO_INDEX;

		if (is_matched &&
		    node->content == matcher->graphs[BM_TARGET].nodes.items[node->match].content)
			contribution->exact += (double)node->weight;
		else if (is_implied || (is_matched && node->similarity >= SIMILARITY_MIN))
			contribution->approximate += (double)node->weight;
	}
	return true;
}

/* Lists the instructions of node. */
static bool list_insns(const struct bm_node_graph *graph, const struct bm_node *node, bm_addresses *insns)
{
	insns->count = 0;
	for (uint32_t b = node->first_block; b != BM_NO_INDEX; b = bm_node_get_next_block(graph, node, b)) {
		const struct bm_graph_block *block = &graph->blocks.items[b];
		const uint8_t *flags = bm_disasm_find_flags(&graph->scanner.build->disasm, block->start);

		for (uint64_t address = block->start; address <= block->last; address++)
			if (flags[address - block->start] & BM_BYTE_INSN && !bm_vec_push(insns, address))
				return false;
	}
	return true;
}

/* Maps each sampled instruction of node to the one at the same relative position in its match. */
static bool add_sites(struct bm_function_mapper *mapper, const struct bm_node *node,
		      struct bm_function_mapping *mapping)
{
	const struct bm_node_graph *profiled = &mapper->matcher.graphs[BM_PROFILED],
				   *target = &mapper->matcher.graphs[BM_TARGET];
	bm_addresses *a = &mapper->insns[BM_PROFILED], *b = &mapper->insns[BM_TARGET];

	const struct bm_build *build = profiled->scanner.build;
	struct bm_rows sites = build->measured.samples;
	bool has_sites = false;

	if (node->match == BM_NO_INDEX || !node->count)
		return true;
	for (uint32_t index = node->first_block; index != BM_NO_INDEX;
	     index = bm_node_get_next_block(profiled, node, index))
		has_sites |= profiled->blocks.items[index].sample_count > 0;
	if (!has_sites)
		return true;
	if (!list_insns(profiled, node, a) || !list_insns(target, &target->nodes.items[node->match], b))
		return false;
	for (size_t i = 0; i < a->count; i++) {
		struct bm_site_mapping site = { a->items[i], b->items[i * b->count / a->count],
						profiled->instances.items[node->instance].scale };

		if (bm_rows_find_range(&sites, site.profiled, site.profiled + 1).count &&
		    !bm_vec_push(&mapping->sites, site))
			return false;
	}
	return true;
}

static bool add_unknown_sites(const struct bm_function_mapper *mapper, struct bm_function_mapping *mapping)
{
	const struct bm_node_graph *graph = &mapper->matcher.graphs[BM_TARGET];

	for (size_t n = 0; n < graph->nodes.count; n++) {
		const struct bm_flow_weight *weight = &mapper->weights.flow.blocks.items[n];

		if (weight->kind == BM_WEIGHT_UNKNOWN && weight->minimum &&
		    !bm_vec_push(
			    &mapping->sites,
			    (struct bm_site_mapping){
				    0, graph->blocks.items[graph->nodes.items[n].first_block].start, 1 }))
			return false;
	}
	return true;
}

/* Adds count to the block edge at index, and to the forwarders that follow it. */
static void add_path_count(struct bm_function_mapper *mapper, uint32_t index, uint64_t count)
{
	const struct bm_node_graph *graph = &mapper->matcher.graphs[BM_TARGET];

	for (;;) {
		uint32_t block = graph->block_targets.items[index];

		bm_add_count(&mapper->block_flow.edges.items[index].weight.count, count);
		if (block == BM_FLOW_EXTERNAL || graph->links.items[block].destination == block)
			return;
		bm_add_count(&mapper->block_flow.blocks.items[block].count, count);
		index = bm_node_graph_get_block_edge(graph, block);
	}
}

/* Sets mapper->block_flow from the counts of the nodes and their edges. */
static bool count_blocks(struct bm_function_mapper *mapper)
{
	const struct bm_node_graph *graph = &mapper->matcher.graphs[BM_TARGET];
	struct bm_flow_graph *flow = &mapper->block_flow;

	if (!bm_vec_reserve(&flow->blocks, graph->blocks.count) ||
	    !bm_vec_reserve(&flow->edges, graph->block_edges.count))
		return false;
	memset(flow->blocks.items, 0, graph->blocks.count * sizeof(*flow->blocks.items));
	memset(flow->edges.items, 0, graph->block_edges.count * sizeof(*flow->edges.items));
	for (size_t n = 0; n < graph->nodes.count; n++) {
		const struct bm_node *node = &graph->nodes.items[n];
		uint64_t count = mapper->weights.flow.blocks.items[n].count;

		for (uint32_t b = node->first_block; count && b != BM_NO_INDEX;
		     b = bm_node_get_next_block(graph, node, b)) {
			flow->blocks.items[b].count = count;
			if (b != node->last_block)
				add_path_count(mapper, bm_node_graph_get_block_edge(graph, b), count);
		}
	}
	for (size_t e = 0; e < graph->edges.count; e++) {
		const struct bm_node_edge *edge = &graph->edges.items[e];
		uint32_t source = edge->ends[BM_BACKWARD];

		/* All edges of an expanded call lead back to the block after it. */
		if (edge->block_edge != BM_NO_INDEX)
			add_path_count(mapper, edge->block_edge,
				       graph->nodes.items[source].is_expanded
					       ? mapper->weights.flow.blocks.items[source].count
					       : mapper->weights.flow.edges.items[e].weight.count);
	}
	return true;
}

/* Adds the calls or tail calls of the indirect branch that ends the node index, in the proportions of its
 * match. */
static bool add_indirect_calls(struct bm_function_mapper *mapper, uint32_t index, bm_inferred_rows *rows)
{
	const struct bm_node_graph *profiled = &mapper->matcher.graphs[BM_PROFILED],
				   *target = &mapper->matcher.graphs[BM_TARGET];
	const struct bm_build *build = profiled->scanner.build;
	const struct bm_node *node = &target->nodes.items[index],
			     *match = &profiled->nodes.items[node->match];
	const struct bm_graph_block *source = &profiled->blocks.items[match->last_block];
	struct bm_graph_block *block = &target->blocks.items[node->last_block];
	struct bm_rows calls = bm_rows_find_range(&build->measured.branches, source->last, source->last + 1);
	double scale = (double)mapper->weights.flow.blocks.items[index].count /
		       (double)MAX(MAX(source->taken_count, source->range_count), 1);

	if (match->kind != BM_NODE_CALL && match->kind != BM_NODE_INDIRECT_JUMP)
		return true;
	bm_vec_each(call, &calls) {
		uint32_t callee = bm_build_find_fragment(build, call->branch.target);
		uint64_t address = BM_ADDRESS_EXTERNAL;

		if (callee != BM_NO_INDEX && source->kind == BM_INSN_JUMP &&
		    build->fragments[callee].function == profiled->instances.items[match->instance].function)
			continue;
		if (callee != BM_NO_INDEX && build->fragments[callee].pair != BM_NO_INDEX)
			address = bm_build_get_fragment(target->scanner.build, build->fragments[callee].pair)
					  ->start;
		/* This keeps bm_inferred_append_traces() from adding calls. */
		block->taken_count = UINT64_MAX;
		if (!bm_push_row(rows, .trace = { block->last, address, BM_ADDRESS_EXTERNAL },
				 .count = (uint64_t)MIN(ceil((double)call->count * scale), 0x1p63),
				 .mispredictions = bm_scale_count(call->mispredictions, scale)))
			return false;
	}
	return true;
}

static bool add_indirect_branches(struct bm_function_mapper *mapper, uint32_t index, bm_inferred_rows *rows)
{
	const struct bm_node_graph *graph = &mapper->matcher.graphs[BM_TARGET];
	const struct bm_node *node = &graph->nodes.items[index];
	struct bm_graph_block *block = &graph->blocks.items[node->last_block];

	if (!mapper->weights.flow.blocks.items[index].count ||
	    (node->kind != BM_NODE_INDIRECT_JUMP &&
	     (node->kind != BM_NODE_CALL || node->callee != BM_NO_INDEX)))
		return true;
	bm_node_each_edge(edge, graph, index, BM_FORWARD) {
		if (edge->block_edge != BM_NO_INDEX)
			continue;

		uint64_t count = mapper->weights.flow.edges.items[edge - graph->edges.items].weight.count;
		uint64_t target =
			graph->blocks.items[graph->nodes.items[edge->ends[BM_FORWARD]].first_block].start;

		bm_add_count(&block->taken_count, count);
		if (count &&
		    !bm_push_row(rows, .trace = { block->last, target, BM_ADDRESS_EXTERNAL }, .count = count))
			return false;
	}
	return node->match == BM_NO_INDEX || add_indirect_calls(mapper, index, rows);
}

/* Gives the conditional branch that ends the node index the mispredictions of its match. */
static bool add_mispredictions(const struct bm_function_mapper *mapper, uint32_t index,
			       bm_inferred_rows *rows)
{
	const struct bm_node_graph *profiled = &mapper->matcher.graphs[BM_PROFILED],
				   *target = &mapper->matcher.graphs[BM_TARGET];
	const struct bm_node *node = &target->nodes.items[index];

	if (node->kind != BM_NODE_CONDITIONAL || node->match == BM_NO_INDEX)
		return true;

	const struct bm_node *match = &profiled->nodes.items[node->match];
	const struct bm_graph_block *block = &target->blocks.items[node->last_block];
	uint32_t taken = bm_node_graph_get_block_edge(target, node->last_block) + block->edge_count - 1;
	uint64_t count = MIN(bm_scale_count(profiled->blocks.items[match->last_block].mispredictions,
					    profiled->instances.items[match->instance].scale),
			     mapper->block_flow.edges.items[taken].weight.count);

	return !count || match->kind != BM_NODE_CONDITIONAL ||
	       bm_push_row(rows, .trace = { block->last, block->direct_target, BM_ADDRESS_EXTERNAL },
			   .mispredictions = count);
}

static bool add_part_traces(struct bm_function_mapper *mapper, const struct bm_graph_part *part,
			    bm_inferred_rows *rows)
{
	const struct bm_node_graph *graph = &mapper->matcher.graphs[BM_TARGET];
	const struct bm_build *build = graph->scanner.build;
	struct bm_function_graph blocks = {
		.blocks = { &graph->blocks.items[part->first_block], .count = part->block_count },
		.edges = { &graph->block_edges.items[part->first_edge], .count = part->edge_count },
		.first_entry = part->edge_count
	};
	struct bm_flow_graph flow = {
		{ &mapper->block_flow.blocks.items[part->first_block], .count = part->block_count },
		{ &mapper->block_flow.edges.items[part->first_edge], .count = part->edge_count }
	};

	return bm_inferred_append_traces(rows, &build->disasm, bm_build_get_fragment(build, part->fragment),
					 &blocks, &flow, &(struct bm_rows){});
}

static bool add_traces(struct bm_function_mapper *mapper, bm_inferred_rows *rows)
{
	const struct bm_node_graph *graph = &mapper->matcher.graphs[BM_TARGET];
	bool ok = count_blocks(mapper), is_used = false;

	bm_vec_each(part, &graph->parts) {
		const struct bm_instance *instance = &graph->instances.items[part->instance];

		if (part->fragment == instance->function) {
			is_used = bm_instance_is_informative(graph, instance);
			for (uint32_t n = 0; is_used && n < instance->node_count; n++)
				ok = ok && add_indirect_branches(mapper, instance->first_node + n, rows) &&
				     add_mispredictions(mapper, instance->first_node + n, rows);
		}
		ok = ok && (!is_used || add_part_traces(mapper, part, rows));
	}
	return ok;
}

static bool match_nodes(struct bm_node_matcher *matcher, uint32_t function)
{
	bool has_expanded = true, ok = bm_matcher_start(matcher, function) &&
				       bm_matcher_run_round(matcher, 1, STRONG_SCORE) &&
				       bm_matcher_run_round(matcher, BM_RARE_COUNT_MAX, STRONG_SCORE);

	for (uint32_t depth = 0; ok && has_expanded && depth < BM_EXPANSION_DEPTH_MAX; depth++)
		ok = bm_calls_expand(matcher, &has_expanded) &&
		     (!has_expanded || bm_matcher_run_round(matcher, BM_RARE_COUNT_MAX, STRONG_SCORE));
	ok = ok && bm_matcher_accept(matcher, WEAK_SCORE) &&
	     bm_matcher_run_round(matcher, BM_RARE_COUNT_MAX, WEAK_SCORE) && bm_copies_match(matcher);
	if (ok)
		bm_calls_collapse(matcher);
	return ok;
}

static bool count_nodes(struct bm_function_mapper *mapper)
{
	struct bm_node_graph *profiled = &mapper->matcher.graphs[BM_PROFILED],
			     *target = &mapper->matcher.graphs[BM_TARGET];
	bool is_executed = false;

	bm_vec_each(node, &profiled->nodes)
		is_executed |= node->count > 0;
	return bm_jump_edges_add(profiled, target) &&
	       bm_node_weights_set(&mapper->weights, profiled, target) &&
	       bm_flow_model_solve(&mapper->model, target, &mapper->weights.flow, is_executed);
}

bool bm_function_mapper_run(struct bm_function_mapper *mapper, struct bm_function_mapping *mapping)
{
	const struct bm_node_graph *profiled = &mapper->matcher.graphs[BM_PROFILED];
	const struct bm_flow_graph *flow = &mapper->weights.flow;

	if (!match_nodes(&mapper->matcher, mapping->root) || !count_nodes(mapper) ||
	    !add_contributions(&mapper->matcher, mapping) ||
	    (mapper->maps_calls && !bm_calls_map(&mapper->matcher, flow, &mapping->calls)))
		return false;
	bm_vec_each(node, &profiled->nodes)
		if (!add_sites(mapper, node, mapping))
			return false;
	if (profiled->uses_samples)
		return add_unknown_sites(mapper, mapping);
	mapping->entry_count = flow->edges.items[flow->edges.count - 1].weight.count;
	return add_traces(mapper, &mapping->traces);
}
