/* Matching is best-first. The entries and rare tokens propose the first pairs, and each accepted pair
 * proposes its unmatched neighbors, whose scores it raises. */
#include "exporter/mapping/node_matcher.h"

#include "exporter/mapping/node_tokens.h"

constexpr size_t NEIGHBOR_PAIRS_MAX = 4096; /* that one pair proposes in each direction */
constexpr size_t NEARBY_COUNT_MAX = 12;
/* Beside the executed nodes, a round considers this many nodes, and this many more for each unmatched one. */
constexpr size_t RELEVANT_COUNT_MIN = 48;
constexpr size_t RELEVANT_COUNT_FACTOR = 6;
constexpr double UNMATCHED_FRACTION_MAX = 0.25; /* Above it, a round considers all nodes. */

constexpr float OTHER_KIND_FACTOR = 0.7f; /* of the similarity, if the last instructions differ in kind */
constexpr float SIMILARITY_MIN = 0.15f;

/* How much a pair of edges supports the pair of nodes at one end, if the other ends match. */
constexpr float INDIRECT_AGREEMENT = 0.5f;
constexpr float INVERTED_AGREEMENT = 0.3f;
constexpr float UNCLEAR_AGREEMENT = 0.7f;

/* The score of a pair is its similarity plus these terms. */
constexpr float PREDECESSOR_SCORE = 0.4f;
constexpr float SUCCESSOR_SCORE = 0.3f;
constexpr float UNIQUE_TOKEN_SCORE = 0.25f;
constexpr float ENTRY_SCORE = 0.6f;
constexpr float NEARBY_SCORE = 0.3f;
constexpr float NEARBY_DECAY = 0.15f;
constexpr float DISTANCE_PENALTY = 0.1f;

constexpr float SCORE_MIN = 0.68f;
/* Before any token is known to be rare, only a pair with this score is accepted. */
constexpr float INITIAL_SCORE = 1.15f;
/* Of equal nodes that follow equal nodes on the same outcome. It is above every other score. */
constexpr float EQUAL_SCORE = 4;

float bm_matcher_get_similarity(const struct bm_node_matcher *matcher, uint32_t profiled, uint32_t target)
{
	const struct bm_node *a = bm_matcher_get_node(matcher, BM_PROFILED, profiled),
			     *b = bm_matcher_get_node(matcher, BM_TARGET, target);
	float similarity = bm_tokens_compare(&matcher->graphs[BM_PROFILED].tokens, a->tokens,
					     &matcher->graphs[BM_TARGET].tokens, b->tokens);

	return a->kind == b->kind ? similarity : similarity * OTHER_KIND_FACTOR;
}

/* Returns how well two corresponding edges agree on the outcome of their sources' conditions, from 0 to 1. */
static float get_agreement(const struct bm_node_matcher *matcher, const struct bm_node_edge *a,
			   const struct bm_node_edge *b)
{
	const struct bm_node *a_source = bm_matcher_get_node(matcher, BM_PROFILED, a->ends[BM_BACKWARD]),
			     *b_source = bm_matcher_get_node(matcher, BM_TARGET, b->ends[BM_BACKWARD]);

	if (a_source->kind == BM_NODE_INDIRECT_JUMP)
		return INDIRECT_AGREEMENT;
	if (a_source->kind != BM_NODE_CONDITIONAL || b_source->kind != BM_NODE_CONDITIONAL ||
	    bm_node_edge_get_polarity(&matcher->graphs[BM_PROFILED], a) ==
		    bm_node_edge_get_polarity(&matcher->graphs[BM_TARGET], b))
		return 1;
	return a_source->condition >> 1 == b_source->condition >> 1 ? INVERTED_AGREEMENT : UNCLEAR_AGREEMENT;
}

/* Returns the evidence from the matched neighbors in direction, from 0 to 1.5. */
static float get_support(const struct bm_node_matcher *matcher, uint32_t profiled, uint32_t target,
			 enum bm_direction direction)
{
	float sum = 0;
	int a_count = 0;

	bm_node_each_edge(a, &matcher->graphs[BM_PROFILED], profiled, direction) {
		uint32_t neighbor = a->ends[direction];
		uint32_t match = neighbor == BM_FLOW_EXTERNAL
					 ? BM_NO_INDEX
					 : bm_matcher_get_node(matcher, BM_PROFILED, neighbor)->match;
		int b_count = 0;

		if (a_count++ == BM_EXAMINED_EDGES_MAX)
			break;
		if (match == BM_NO_INDEX)
			continue;
		bm_node_each_edge(b, &matcher->graphs[BM_TARGET], target, direction) {
			if (b_count++ == BM_EXAMINED_EDGES_MAX)
				break;
			if (b->ends[direction] == match)
				sum += get_agreement(matcher, a, b);
		}
	}
	return sum <= 1 ? sum : MIN((sum + 1) / 2, 1.5f);
}

static float get_position(const struct bm_node_graph *graph, uint32_t index)
{
	const struct bm_instance *instance = &graph->instances.items[graph->nodes.items[index].instance];

	return (float)(index - instance->first_node) / (float)instance->node_count;
}

bool bm_matcher_propose(struct bm_node_matcher *matcher, uint32_t profiled, uint32_t target, float bonus)
{
	if (!bm_node_tokens_compute(&matcher->graphs[BM_PROFILED], profiled) ||
	    !bm_node_tokens_compute(&matcher->graphs[BM_TARGET], target))
		return false;

	float similarity = bm_matcher_get_similarity(matcher, profiled, target);

	if (similarity < SIMILARITY_MIN)
		return true;

	float score = similarity + bonus +
		      PREDECESSOR_SCORE * get_support(matcher, profiled, target, BM_BACKWARD) +
		      SUCCESSOR_SCORE * get_support(matcher, profiled, target, BM_FORWARD) -
		      DISTANCE_PENALTY * fabsf(get_position(&matcher->graphs[BM_PROFILED], profiled) -
					       get_position(&matcher->graphs[BM_TARGET], target));

	return score < SCORE_MIN ||
	       bm_candidates_push(&matcher->queue, (struct bm_candidate){ score, { profiled, target } });
}

static bool push_proposal(void *context, uint32_t profiled, uint32_t target, bool is_unique)
{
	return bm_matcher_propose(context, profiled, target, is_unique ? UNIQUE_TOKEN_SCORE : 0);
}

static bool push_rare_tokens(struct bm_node_matcher *matcher, uint32_t count_max)
{
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++) {
		struct bm_node_graph *graph = &matcher->graphs[side];

		for (uint32_t n = 0; n < graph->nodes.count; n++)
			if (graph->nodes.items[n].match == BM_NO_INDEX && graph->nodes.items[n].is_relevant &&
			    !(bm_node_tokens_compute(graph, n) &&
			      bm_token_index_add(&matcher->index, side, n, &graph->tokens,
						 graph->nodes.items[n].tokens)))
				return false;
	}
	return bm_token_index_propose(&matcher->index, count_max, push_proposal, matcher);
}

/* Lists the unmatched neighbors of the node start in direction. If is_transitive, continues through them,
 * until the list has NEARBY_COUNT_MAX nodes. */
static bool list_unmatched(const struct bm_node_matcher *matcher, enum bm_side side, uint32_t start,
			   enum bm_direction direction, bool is_transitive, bm_indexes *list)
{
	const struct bm_node_graph *graph = &matcher->graphs[side];

	list->count = 0;
	for (size_t next = 0; next <= (is_transitive ? list->count : 0); next++) {
		bm_node_each_edge(edge, graph, next ? list->items[next - 1] : start, direction) {
			uint32_t neighbor = edge->ends[direction];
			bool is_skipped = neighbor == BM_FLOW_EXTERNAL ||
					  graph->nodes.items[neighbor].match != BM_NO_INDEX ||
					  (side == BM_PROFILED && !graph->nodes.items[neighbor].is_relevant &&
					   !graph->nodes.items[neighbor].count &&
					   (is_transitive || direction == BM_BACKWARD ||
					    !graph->nodes.items[start].count));

			if (is_transitive && list->count == NEARBY_COUNT_MAX)
				return true;
			for (size_t i = 0; is_transitive && i < list->count; i++)
				is_skipped |= list->items[i] == neighbor;
			if (!is_skipped && !bm_vec_push(list, neighbor))
				return false;
		}
	}
	return true;
}

/* Proposes the unmatched nodes next to, or with is_transitive near, the matched node profiled and its match.
 */
static bool push_neighbors(struct bm_node_matcher *matcher, uint32_t profiled, bool is_transitive)
{
	uint32_t target = bm_matcher_get_node(matcher, BM_PROFILED, profiled)->match;
	bm_indexes *a = &matcher->nearby[BM_PROFILED], *b = &matcher->nearby[BM_TARGET];

	for (enum bm_direction direction = BM_BACKWARD; direction <= BM_FORWARD; direction++) {
		if (!list_unmatched(matcher, BM_PROFILED, profiled, direction, is_transitive, a) ||
		    (a->count && !list_unmatched(matcher, BM_TARGET, target, direction, is_transitive, b)))
			return false;
		for (size_t i = 0; a->count * b->count <= NEIGHBOR_PAIRS_MAX && i < a->count; i++)
			for (size_t j = 0; j < b->count; j++)
				if (!bm_matcher_propose(
					    matcher, a->items[i], b->items[j],
					    is_transitive ? NEARBY_SCORE / (1 + NEARBY_DECAY * (float)(i + j))
							  : 0))
					return false;
	}
	return true;
}

/* Proposes the successors of the node profiled and its equal match, if they are equal too. Most nodes are
 * matched this way, which needs no tokens. Sets *is_done unless other successors remain. */
static bool push_equal_successors(struct bm_node_matcher *matcher, uint32_t profiled, bool *is_done)
{
	struct bm_node_graph *a_graph = &matcher->graphs[BM_PROFILED], *b_graph = &matcher->graphs[BM_TARGET];
	const struct bm_node *node = &a_graph->nodes.items[profiled];

	*is_done = node->kind != BM_NODE_INDIRECT_JUMP &&
		   node->content == b_graph->nodes.items[node->match].content;
	if (!*is_done)
		return true;
	bm_node_each_edge(a, a_graph, profiled, BM_FORWARD) {
		bm_node_each_edge(b, b_graph, node->match, BM_FORWARD) {
			if (a->ends[BM_FORWARD] == BM_FLOW_EXTERNAL ||
			    b->ends[BM_FORWARD] == BM_FLOW_EXTERNAL ||
			    bm_node_edge_get_polarity(a_graph, a) != bm_node_edge_get_polarity(b_graph, b))
				continue;

			struct bm_node *a_next = &a_graph->nodes.items[a->ends[BM_FORWARD]],
				       *b_next = &b_graph->nodes.items[b->ends[BM_FORWARD]];

			if (a_next->match == b->ends[BM_FORWARD] || (!node->count && !a_next->count))
				continue;
			if (!bm_node_scan(a_graph, a_next) || !bm_node_scan(b_graph, b_next))
				return false;
			if (a_next->match != BM_NO_INDEX || b_next->match != BM_NO_INDEX ||
			    a_next->content != b_next->content)
				*is_done = false;
			else if (!bm_candidates_push(
					 &matcher->queue,
					 (struct bm_candidate){
						 EQUAL_SCORE, { a->ends[BM_FORWARD], b->ends[BM_FORWARD] } }))
				return false;
		}
	}
	return true;
}

bool bm_matcher_accept(struct bm_node_matcher *matcher, float min_score)
{
	struct bm_candidate best;

	while (bm_candidates_pop(&matcher->queue, min_score, &best)) {
		uint32_t profiled = best.indexes[BM_PROFILED], target = best.indexes[BM_TARGET];
		struct bm_node *a = bm_matcher_get_node(matcher, BM_PROFILED, profiled),
			       *b = bm_matcher_get_node(matcher, BM_TARGET, target);
		bool is_equal = best.score == EQUAL_SCORE, is_done = false;

		if (a->match != BM_NO_INDEX || b->match != BM_NO_INDEX)
			continue;
		a->match = target;
		b->match = profiled;
		matcher->graphs[BM_TARGET].instances.items[b->instance].match_count++;
		a->similarity = is_equal ? 1 : bm_matcher_get_similarity(matcher, profiled, target);
		if ((best.score >= INITIAL_SCORE && !push_equal_successors(matcher, profiled, &is_done)) ||
		    (!(is_equal && is_done) && !push_neighbors(matcher, profiled, false)))
			return false;
	}
	return true;
}

size_t bm_matcher_count_unmatched(const struct bm_node_matcher *matcher)
{
	size_t count = 0;

	bm_vec_each(node, &matcher->graphs[BM_PROFILED].nodes)
		count += node->match == BM_NO_INDEX && node->count;
	return count;
}

/* Returns whether the unmatched nodes hold so much of the counts that their code may have moved anywhere. */
static bool is_mostly_unmatched(const struct bm_node_matcher *matcher)
{
	double total = 0, unmatched = 0;

	bm_vec_each(node, &matcher->graphs[BM_PROFILED].nodes) {
		total += (double)node->count;
		unmatched += node->match == BM_NO_INDEX ? (double)node->count : 0;
	}
	return unmatched > UNMATCHED_FRACTION_MAX * total;
}

static bool is_executed(const struct bm_node_matcher *matcher, enum bm_side side, uint32_t index)
{
	const struct bm_node *node = bm_matcher_get_node(matcher, side, index);

	if (side == BM_PROFILED)
		return node->count || node->is_expanded;
	return node->match == BM_NO_INDEX ? !index : is_executed(matcher, BM_PROFILED, node->match);
}

/* Sets is_relevant for the executed nodes of side, and for the first budget unmatched nodes that a
 * breadth-first search from those finds. Sets *has_unmatched if any relevant node is unmatched. */
static bool mark_relevant(struct bm_node_matcher *matcher, enum bm_side side, size_t budget,
			  bool *has_unmatched)
{
	struct bm_node_graph *graph = &matcher->graphs[side];
	bm_indexes *queue = &matcher->nearby[side];

	queue->count = 0;
	if (!bm_vec_reserve(queue, graph->nodes.count))
		return false;
	for (uint32_t n = 0; n < graph->nodes.count; n++) {
		struct bm_node *node = &graph->nodes.items[n];

		node->is_relevant = budget == SIZE_MAX || is_executed(matcher, side, n);
		*has_unmatched |= node->is_relevant && node->match == BM_NO_INDEX;
		if (node->is_relevant && budget != SIZE_MAX)
			queue->items[queue->count++] = n;
	}
	for (size_t i = 0; i < queue->count; i++) {
		bm_node_each_edge(edge, graph, queue->items[i], BM_FORWARD) {
			uint32_t next = edge->ends[BM_FORWARD];

			if (next == BM_FLOW_EXTERNAL || graph->nodes.items[next].is_relevant ||
			    graph->nodes.items[next].match != BM_NO_INDEX)
				continue;
			if (!budget--)
				return true;
			*has_unmatched = graph->nodes.items[next].is_relevant = true;
			queue->items[queue->count++] = next;
		}
	}
	return true;
}

bool bm_matcher_select_nodes(struct bm_node_matcher *matcher, bool *has_unmatched)
{
	size_t budget =
		matcher->graphs[BM_PROFILED].uses_samples || is_mostly_unmatched(matcher)
			? SIZE_MAX
			: RELEVANT_COUNT_MIN + RELEVANT_COUNT_FACTOR * bm_matcher_count_unmatched(matcher);

	*has_unmatched = false;
	return mark_relevant(matcher, BM_PROFILED, budget, has_unmatched) &&
	       mark_relevant(matcher, BM_TARGET, budget, has_unmatched);
}

bool bm_matcher_run_round(struct bm_node_matcher *matcher, uint32_t rare_count_max, float min_score)
{
	bool has_unmatched, ok = bm_matcher_select_nodes(matcher, &has_unmatched);

	if (!ok || !has_unmatched)
		return ok;
	for (uint32_t n = 0; ok && rare_count_max > 1 && n < matcher->graphs[BM_PROFILED].nodes.count; n++)
		if (bm_matcher_get_node(matcher, BM_PROFILED, n)->match != BM_NO_INDEX)
			ok = push_neighbors(matcher, n, true);
	return ok && push_rare_tokens(matcher, rare_count_max) && bm_matcher_accept(matcher, min_score);
}

static bool push_executed_proposal(void *context, uint32_t profiled, uint32_t target, bool is_unique)
{
	return !bm_matcher_get_node(context, BM_PROFILED, profiled)->count ||
	       push_proposal(context, profiled, target, is_unique);
}

/* Proposes the calls to functions that are called once. Unlike other tokens, a callee is known without a
 * scan. */
static bool push_unique_calls(struct bm_node_matcher *matcher)
{
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++) {
		for (uint32_t n = 0; n < matcher->graphs[side].nodes.count; n++) {
			uint32_t pair = bm_matcher_get_callee_pair(matcher, side,
								   bm_matcher_get_node(matcher, side, n));
			uint32_t token = bm_make_token(BM_TOKEN_CALLEE, pair);

			if (pair != BM_NO_INDEX &&
			    !bm_token_index_add(&matcher->index, side, n, &(bm_tokens){ .items = &token },
						(struct bm_token_set){ .count = 1 }))
				return false;
		}
	}
	return bm_token_index_propose(&matcher->index, 1, push_executed_proposal, matcher);
}

bool bm_matcher_start(struct bm_node_matcher *matcher, uint32_t function)
{
	struct bm_node_graph *profiled = &matcher->graphs[BM_PROFILED];

	matcher->queue.count = 0;
	return bm_node_graph_load(profiled, function) &&
	       bm_node_graph_load(&matcher->graphs[BM_TARGET],
				  profiled->scanner.build->fragments[function].pair) &&
	       bm_matcher_propose(matcher, 0, 0, ENTRY_SCORE) && push_unique_calls(matcher) &&
	       bm_matcher_accept(matcher, INITIAL_SCORE);
}

void bm_matcher_free(struct bm_node_matcher *matcher)
{
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++) {
		bm_node_graph_free(&matcher->graphs[side]);
		bm_vec_free(&matcher->nearby[side]);
	}
	bm_vec_free(&matcher->queue);
	bm_token_index_free(&matcher->index);
}
