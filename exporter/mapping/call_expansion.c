#include "exporter/mapping/call_expansion.h"

#include "exporter/mapping/node_tokens.h"

constexpr uint64_t BYTES_PER_NODE = 16; /* typical */
/* A graph may grow to twice the nodes of both functions, and this many more. */
constexpr size_t EXTRA_NODE_COUNT_MAX = 512;
/* The largest callee of the target that is expanded: for each unmatched profiled node, and if it has no
 * counts. */
constexpr size_t NODES_PER_UNMATCHED_MAX = 4;
constexpr size_t NEW_NODE_COUNT_MAX = 64;
constexpr float GUARD_SIMILARITY = 0.5f;
constexpr size_t GUARD_COUNT_MAX = 4; /* of one promoted call */

static size_t get_node_count_max(const struct bm_node_matcher *matcher)
{
	return EXTRA_NODE_COUNT_MAX + 2 * ((size_t)matcher->graphs[BM_PROFILED].instances.items->node_count +
					   matcher->graphs[BM_TARGET].instances.items->node_count);
}

/* Returns whether node calls a function that its match, if it has one, does not call. */
static bool is_unmatched_call(const struct bm_node_matcher *matcher, enum bm_side side,
			      const struct bm_node *node)
{
	if (node->callee == BM_NO_INDEX || node->is_expanded || node->is_fatal)
		return false;

	uint32_t pair = bm_matcher_get_callee_pair(matcher, side, node);

	return node->match == BM_NO_INDEX || pair == BM_NO_INDEX ||
	       pair != bm_matcher_get_callee_pair(matcher, !side,
						  bm_matcher_get_node(matcher, !side, node->match));
}

static bool is_recursive(const struct bm_node_graph *graph, const struct bm_node *call)
{
	for (const struct bm_node *node = call;;
	     node = &graph->nodes.items[graph->instances.items[node->instance].call]) {
		if (graph->instances.items[node->instance].function == call->callee)
			return true;
		if (!node->instance)
			return false;
	}
}

/* Returns the share of the callee's counts that belongs to call, a node of the profiled graph. */
static double get_call_share(const struct bm_node_graph *graph, const struct bm_node *call)
{
	const struct bm_build *build = graph->scanner.build;

	if (!build->fragments[call->callee].is_selected)
		return 0;

	uint64_t entry_count = bm_build_count_entries(build, call->callee);

	return entry_count ? MIN((double)call->count / (double)entry_count, 1)
			   : graph->instances.items[call->instance].scale;
}

/* Returns the scale of the instance that call should get, or 0. Expanding a call of the target pays if
 * profiled nodes are left over for the callee to match, or if the callee has no counts of its own. */
static double get_expansion_scale(const struct bm_node_matcher *matcher, enum bm_side side,
				  const struct bm_node *call, const struct bm_hash_map *call_counts,
				  size_t unmatched_count)
{
	const struct bm_node_graph *graph = &matcher->graphs[side];
	const struct bm_build *build = graph->scanner.build;
	uint32_t pair = bm_matcher_get_callee_pair(matcher, side, call);

	if ((side == BM_TARGET && !call->is_relevant) || !bm_node_graph_accepts(build, call->callee) ||
	    graph->instances.items[call->instance].depth == BM_EXPANSION_DEPTH_MAX ||
	    is_recursive(graph, call) ||
	    (pair != BM_NO_INDEX &&
	     bm_hash_map_get(&call_counts[side], pair) <= bm_hash_map_get(&call_counts[!side], pair)))
		return 0;

	size_t node_count = howmany(bm_build_get_size(build, call->callee), BYTES_PER_NODE);

	if (graph->nodes.count + node_count > get_node_count_max(matcher))
		return 0;
	if (side == BM_PROFILED)
		return get_call_share(graph, call);
	return node_count <= NODES_PER_UNMATCHED_MAX * unmatched_count +
				     (build->fragments[call->callee].is_selected ? 0 : NEW_NODE_COUNT_MAX);
}

static bool expand_side(struct bm_node_matcher *matcher, enum bm_side side,
			const struct bm_hash_map *call_counts, bool *has_expanded)
{
	struct bm_node_graph *graph = &matcher->graphs[side];
	size_t unmatched_count = bm_matcher_count_unmatched(matcher), end = graph->nodes.count;

	for (uint32_t n = 0; n < end; n++) {
		const struct bm_node *node = &graph->nodes.items[n];
		double scale =
			is_unmatched_call(matcher, side, node)
				? get_expansion_scale(matcher, side, node, call_counts, unmatched_count)
				: 0;

		if (scale && !bm_node_graph_expand(graph, n, node->callee, scale))
			return false;
	}
	if (graph->nodes.count > end) {
		*has_expanded = true;
		bm_node_graph_link(graph);
	}
	return true;
}

static bool is_indirect_call(const struct bm_node_graph *graph, uint32_t index)
{
	const struct bm_node *node = index == BM_NO_INDEX ? nullptr : &graph->nodes.items[index];

	return node && node->callee == BM_NO_INDEX && !node->is_expanded &&
	       (node->kind == BM_NODE_CALL ||
		(node->kind == BM_NODE_INDIRECT_JUMP &&
		 graph->edges.items[node->first_edges[BM_FORWARD]].ends[BM_FORWARD] == BM_FLOW_EXTERNAL));
}

/* An indirect call that PGO has promoted: guards compare its pointer with the addresses of likely callees. */
struct promoted_call {
	uint32_t guards[GUARD_COUNT_MAX];
	size_t guard_count;
	uint32_t fallback; /* the indirect call, or BM_NO_INDEX if the nodes are no such sequence */
};

/* Fills call from the profiled nodes that start at index. */
static bool read_promoted_call(struct bm_node_graph *graph, uint32_t index, struct promoted_call *call)
{
	*call = (struct promoted_call){ .fallback = BM_NO_INDEX };
	while (index != BM_FLOW_EXTERNAL && graph->nodes.items[index].kind == BM_NODE_CONDITIONAL &&
	       call->guard_count < GUARD_COUNT_MAX) {
		struct bm_node *guard = &graph->nodes.items[index];

		if (!bm_node_scan(graph, guard))
			return false;
		if (!guard->referenced)
			return true;
		call->guards[call->guard_count++] = index;
		/* "Not equal" is an odd condition on both architectures. */
		bm_node_each_edge(edge, graph, call->guards[call->guard_count - 1], BM_FORWARD)
			index = bm_node_edge_get_polarity(graph, edge) ? index : edge->ends[BM_FORWARD];
	}
	call->fallback = call->guard_count && is_indirect_call(graph, index) ? index : BM_NO_INDEX;
	return true;
}

/* Returns the target's indirect call that matches the profiled node index, or that is next to the match of
 * one of its neighbors in direction; BM_NO_INDEX if there is none. */
static uint32_t find_indirect_call(const struct bm_node_matcher *matcher, uint32_t index,
				   enum bm_direction direction)
{
	const struct bm_node_graph *profiled = &matcher->graphs[BM_PROFILED],
				   *target = &matcher->graphs[BM_TARGET];

	if (is_indirect_call(target, profiled->nodes.items[index].match))
		return profiled->nodes.items[index].match;
	if (!index && is_indirect_call(target, 0))
		return 0;
	bm_node_each_edge(a, profiled, index, direction) {
		uint32_t match = a->ends[direction] == BM_FLOW_EXTERNAL
					 ? BM_NO_INDEX
					 : profiled->nodes.items[a->ends[direction]].match;
		int edge_count = 0;

		if (match == BM_NO_INDEX)
			continue;
		bm_node_each_edge(b, target, match, !direction) {
			if (edge_count++ == BM_EXAMINED_EDGES_MAX)
				break;
			if (is_indirect_call(target, b->ends[!direction]) &&
			    target->nodes.items[b->ends[!direction]].match == BM_NO_INDEX)
				return b->ends[!direction];
		}
	}
	return BM_NO_INDEX;
}

static void remove_match(struct bm_node_matcher *matcher, enum bm_side side, uint32_t index)
{
	struct bm_node *node = bm_matcher_get_node(matcher, side, index);

	if (node->match != BM_NO_INDEX)
		bm_matcher_get_node(matcher, !side, node->match)->match = BM_NO_INDEX;
	node->match = BM_NO_INDEX;
}

/* Matches the target's indirect call with the first guard, which has its count, and expands the guards'
 * callees. */
static bool expand_promoted_call(struct bm_node_matcher *matcher, const struct promoted_call *call,
				 bool *has_expanded)
{
	struct bm_node_graph *profiled = &matcher->graphs[BM_PROFILED], *target = &matcher->graphs[BM_TARGET];
	struct bm_node *first = &profiled->nodes.items[*call->guards];
	uint32_t index = find_indirect_call(matcher, *call->guards, BM_BACKWARD);

	if (index == BM_NO_INDEX)
		index = find_indirect_call(matcher, call->fallback, BM_FORWARD);
	if (index == BM_NO_INDEX)
		return true;
	remove_match(matcher, BM_PROFILED, *call->guards);
	remove_match(matcher, BM_TARGET, index);
	first->match = index;
	first->similarity = GUARD_SIMILARITY;
	target->nodes.items[index].match = *call->guards;
	*has_expanded = true;
	for (size_t i = 0; i < call->guard_count; i++) {
		const struct bm_node *guard = &profiled->nodes.items[call->guards[i]];
		uint32_t callee = profiled->scanner.build->fragments[guard->referenced - 1].pair;

		if (guard->count && callee != BM_NO_INDEX &&
		    bm_node_graph_accepts(target->scanner.build, callee) &&
		    target->nodes.count + bm_build_get_size(target->scanner.build, callee) / BYTES_PER_NODE <=
			    get_node_count_max(matcher) &&
		    !bm_node_graph_expand(target, index, callee, 1))
			return false;
	}
	return bm_node_scan(target, &target->nodes.items[index]);
}

static bool expand_promoted_calls(struct bm_node_matcher *matcher, bool *has_expanded)
{
	struct bm_node_graph *profiled = &matcher->graphs[BM_PROFILED];
	bool is_changed = false;

	for (uint32_t n = 0; n < profiled->nodes.count; n++) {
		const struct bm_node *node = &profiled->nodes.items[n];
		struct promoted_call call;

		/* A guard that has its match was promoted in the target too. */
		if (!node->count || (node->match != BM_NO_INDEX &&
				     !is_indirect_call(&matcher->graphs[BM_TARGET], node->match)))
			continue;
		if (!read_promoted_call(profiled, n, &call) ||
		    (call.fallback != BM_NO_INDEX && !expand_promoted_call(matcher, &call, &is_changed)))
			return false;
	}
	if (is_changed)
		bm_node_graph_link(&matcher->graphs[BM_TARGET]);
	*has_expanded |= is_changed;
	return true;
}

bool bm_calls_expand(struct bm_node_matcher *matcher, bool *has_expanded)
{
	struct bm_hash_map
		call_counts[BM_SIDE_COUNT] = {}; /* of the unmatched calls, by the pair of the callee */
	bool has_unmatched, ok = true;

	*has_expanded = false;
	if (!expand_promoted_calls(matcher, has_expanded))
		return false;
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++) {
		struct bm_hash_map *counts = &call_counts[side];

		bm_vec_each(node, &matcher->graphs[side].nodes) {
			uint32_t pair = bm_matcher_get_callee_pair(matcher, side, node);

			if (pair != BM_NO_INDEX && is_unmatched_call(matcher, side, node))
				ok = ok && bm_hash_map_put(counts, pair, bm_hash_map_get(counts, pair) + 1);
		}
	}
	ok = ok && expand_side(matcher, BM_PROFILED, call_counts, has_expanded) &&
	     bm_matcher_select_nodes(matcher, &has_unmatched) &&
	     expand_side(matcher, BM_TARGET, call_counts, has_expanded);
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++)
		bm_hash_map_free(&call_counts[side]);
	return ok;
}

void bm_calls_collapse(struct bm_node_matcher *matcher)
{
	struct bm_node_graph *graph = &matcher->graphs[BM_PROFILED];

	for (uint32_t i = 1; i < graph->instances.count; i++) {
		const struct bm_node *call = &graph->nodes.items[graph->instances.items[i].call];
		const struct bm_node *match = call->match == BM_NO_INDEX
						      ? nullptr
						      : bm_matcher_get_node(matcher, BM_TARGET, call->match);
		uint32_t pair = bm_matcher_get_callee_pair(matcher, BM_PROFILED, call);

		if (!graph->instances.items[call->instance].scale ||
		    (match && !match->is_expanded && pair != BM_NO_INDEX && pair == match->callee))
			bm_node_graph_collapse(graph, i);
	}
	bm_vec_each(node, &matcher->graphs[BM_TARGET].nodes)
		if (node->match != BM_NO_INDEX && graph->nodes.items[node->match].match == BM_NO_INDEX)
			node->match = BM_NO_INDEX;
}
