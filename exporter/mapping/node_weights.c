#include "exporter/mapping/node_weights.h"

/* The similarities from which a match passes on its count. Wrongly cold code costs much more than wrongly hot
 * code. */
constexpr float HOT_SIMILARITY_MIN = 0.25f;
constexpr float COLD_SIMILARITY_MIN = 0.55f;
/* From this similarity, a branch whose successors are unmatched is assumed to test the same condition. */
constexpr float CONDITION_SIMILARITY_MIN = 0.6f;

struct weigher {
	struct bm_node_weights *weights;
	const struct bm_node_graph *profiled, *target;
};

static void add_weight(struct bm_flow_weight *weight, uint64_t count)
{
	*weight = bm_make_weight(bm_add_sat(weight->count, count));
}

/* Sums the outgoing edges of the profiled node index by the target's node that they lead to. */
static void sum_edges(const struct weigher *weigher, uint32_t index)
{
	bm_node_each_edge(edge, weigher->profiled, index, BM_FORWARD) {
		uint32_t end = edge->ends[BM_FORWARD];
		size_t match = end == BM_FLOW_EXTERNAL ? weigher->target->nodes.count
						       : weigher->profiled->nodes.items[end].match;

		if (match == BM_NO_INDEX)
			continue;

		struct bm_edge_count *sum = &weigher->weights->edge_counts.items[match];

		*sum = (struct bm_edge_count){
			index + 1, bm_add_sat(sum->source == index + 1 ? sum->count : 0, edge->count)
		};
	}
}

/* Moves to *count the sum of the edges of the profiled node index that correspond to edge. Returns false if
 * there are none. */
static bool take_edge_count(const struct weigher *weigher, uint32_t index, const struct bm_node_edge *edge,
			    uint64_t *count)
{
	struct bm_edge_count *sum =
		&weigher->weights->edge_counts
			 .items[MIN(edge->ends[BM_FORWARD], weigher->target->nodes.count)];

	if (sum->source != index + 1)
		return false;
	*count = sum->count;
	sum->count = 0;
	return true;
}

static bool has_two_outcomes(const struct bm_node_graph *graph, const struct bm_node *node)
{
	return node->kind == BM_NODE_CONDITIONAL &&
	       graph->edges.items[node->first_edges[BM_FORWARD]].next[BM_FORWARD] != BM_NO_INDEX;
}

/* One matched successor, or else the condition, tells which outcomes of two conditional branches correspond.
 */
static void weigh_outcomes(const struct weigher *weigher, uint32_t index)
{
	const struct bm_node *node = &weigher->profiled->nodes.items[index],
			     *match = &weigher->target->nodes.items[node->match];
	const struct bm_node_edge *a = &weigher->profiled->edges.items[node->first_edges[BM_FORWARD]],
				  *b = &weigher->target->edges.items[match->first_edges[BM_FORWARD]];
	uint64_t total = bm_add_sat(a[0].count, a[1].count), count;

	if (take_edge_count(weigher, index, &b[1], &count)) {
		count = total - count;
	} else if (!take_edge_count(weigher, index, &b[0], &count)) {
		if (node->condition >> 1 != match->condition >> 1 ||
		    node->similarity < CONDITION_SIMILARITY_MIN)
			return;
		count = a[bm_node_edge_get_polarity(weigher->profiled, a) !=
			  bm_node_edge_get_polarity(weigher->target, b)]
				.count;
	}

	struct bm_flow_edge *flows = &weigher->weights->flow.edges.items[match->first_edges[BM_FORWARD]];

	add_weight(&flows[0].weight, count);
	add_weight(&flows[1].weight, total - count);
}

static void weigh_edges(const struct weigher *weigher, uint32_t index)
{
	const struct bm_node_graph *target = weigher->target;
	const struct bm_node *node = &weigher->profiled->nodes.items[index];
	uint64_t count;

	sum_edges(weigher, index);
	if (has_two_outcomes(weigher->profiled, node) &&
	    has_two_outcomes(target, &target->nodes.items[node->match])) {
		weigh_outcomes(weigher, index);
		return;
	}
	bm_node_each_edge(edge, target, node->match, BM_FORWARD)
		if (take_edge_count(weigher, index, edge, &count))
			add_weight(&weigher->weights->flow.edges.items[edge - target->edges.items].weight,
				   count);
}

/* A node cannot be cold if an executed edge leads to it, so its match is a copy that did not run, or wrong.
 */
static void drop_contradictions(const struct weigher *weigher)
{
	struct bm_flow_graph *flow = &weigher->weights->flow;

	bm_vec_each(edge, &flow->edges) {
		if (!edge->weight.count || edge->target == BM_FLOW_EXTERNAL ||
		    flow->blocks.items[edge->target].count ||
		    flow->blocks.items[edge->target].kind == BM_WEIGHT_UNKNOWN)
			continue;
		flow->blocks.items[edge->target] = (struct bm_flow_weight){};
		bm_node_each_edge(outgoing, weigher->target, edge->target, BM_FORWARD)
			flow->edges.items[outgoing - weigher->target->edges.items].weight =
				(struct bm_flow_weight){};
	}
}

static bool reset_weights(struct bm_node_weights *weights, const struct bm_node_graph *graph)
{
	struct bm_flow_graph *flow = &weights->flow;
	size_t node_count = graph->nodes.count;

	flow->blocks.count = flow->edges.count = 0;
	if (!bm_vec_reserve(&flow->blocks, node_count) ||
	    !bm_vec_reserve(&flow->edges, graph->edges.count + 1) ||
	    !bm_vec_reserve(&weights->edge_counts, node_count + 1))
		return false;
	flow->blocks.count = node_count;
	memset(flow->blocks.items, 0, node_count * sizeof(*flow->blocks.items));
	memset(weights->edge_counts.items, 0, (node_count + 1) * sizeof(*weights->edge_counts.items));
	bm_vec_each(edge, &graph->edges)
		flow->edges.items[flow->edges.count++] =
			(struct bm_flow_edge){ .source = edge->ends[BM_BACKWARD],
					       .target = edge->ends[BM_FORWARD] };
	flow->edges.items[flow->edges.count++] = (struct bm_flow_edge){ .source = BM_FLOW_EXTERNAL };
	return true;
}

bool bm_node_weights_set(struct bm_node_weights *weights, const struct bm_node_graph *profiled,
			 const struct bm_node_graph *target)
{
	struct weigher weigher = { weights, profiled, target };

	if (!reset_weights(weights, target))
		return false;
	for (uint32_t n = 0; n < profiled->nodes.count; n++) {
		const struct bm_node *node = &profiled->nodes.items[n];

		if (node->match == BM_NO_INDEX ||
		    node->similarity < (node->count ? HOT_SIMILARITY_MIN : COLD_SIMILARITY_MIN))
			continue;
		add_weight(&weights->flow.blocks.items[node->match], node->count);
		if (!profiled->uses_samples)
			weigh_edges(&weigher, n);
	}
	add_weight(&weights->flow.edges.items[target->edges.count].weight,
		   profiled->instances.items->entry_count);
	drop_contradictions(&weigher);
	return true;
}

void bm_node_weights_free(struct bm_node_weights *weights)
{
	bm_vec_free(&weights->flow.blocks);
	bm_vec_free(&weights->flow.edges);
	bm_vec_free(&weights->edge_counts);
}
