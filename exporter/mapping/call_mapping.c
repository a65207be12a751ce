#include "exporter/mapping/call_mapping.h"

/* Returns the calls from the root of graph through the expanded ones to the node at index, which may be
 * BM_NO_INDEX. */
static struct bm_call_chain get_chain(const struct bm_node_graph *graph, uint32_t index)
{
	struct bm_call_chain chain = {};

	if (index == BM_NO_INDEX)
		return chain;
	chain.count = graph->instances.items[graph->nodes.items[index].instance].depth + 1;
	for (uint32_t i = chain.count; i-- > 0;) {
		const struct bm_node *node = &graph->nodes.items[index];

		chain.sites[i] = graph->blocks.items[node->last_block].last;
		index = graph->instances.items[node->instance].call;
	}
	return chain;
}

static bool add_calls(const struct bm_node_matcher *matcher, struct bm_call_mappings *mappings)
{
	const struct bm_node_graph *profiled = &matcher->graphs[BM_PROFILED];

	for (uint32_t index = 0; index < profiled->nodes.count; index++) {
		const struct bm_node *node = &profiled->nodes.items[index];
		bool is_matched = node->match != BM_NO_INDEX &&
				  bm_matcher_get_node(matcher, BM_TARGET, node->match)->kind == BM_NODE_CALL;

		if (node->kind != BM_NODE_CALL || !(is_matched || node->is_expanded))
			continue;

		const struct bm_call_chain chain = get_chain(profiled, index);
		struct bm_call_mapping call = {
			.target = get_chain(&matcher->graphs[BM_TARGET],
					    is_matched && !node->is_expanded ? node->match : BM_NO_INDEX)
		};

		for (uint32_t i = 0; i < chain.count; i++)
			call.path = bm_call_path_extend(call.path, chain.sites[i]);
		if (!bm_vec_push(&mappings->calls, call))
			return false;
	}
	return true;
}

static double sum_node_counts(const struct bm_flow_graph *flow, size_t first, size_t count)
{
	double sum = 0;

	for (size_t i = first; i < first + count; i++)
		sum += (double)flow->blocks.items[i].count;
	return sum;
}

bool bm_calls_map(const struct bm_node_matcher *matcher, const struct bm_flow_graph *flow,
		  struct bm_call_mappings *mappings)
{
	const struct bm_node_graph *target = &matcher->graphs[BM_TARGET];
	double total = sum_node_counts(flow, 0, target->nodes.count);

	bm_vec_each(instance, &target->instances) {
		double count = sum_node_counts(flow, instance->first_node, instance->node_count);

		if (count && bm_instance_is_informative(target, instance) &&
		    !bm_vec_push(&mappings->callees,
				 (struct bm_callee_mapping){ get_chain(target, instance->call),
							     instance->function, count / total }))
			return false;
	}
	return add_calls(matcher, mappings);
}
