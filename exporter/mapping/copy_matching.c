#include "exporter/mapping/copy_matching.h"

#include "exporter/mapping/node_tokens.h"

constexpr float SCORE_MIN = 0.8f;
constexpr float SIMILARITY_MIN = 0.5f; /* Also the similarity of a match by lines. */
constexpr float SHARED_LINE_FRACTION_MIN = 0.3f;
constexpr uint64_t AMBIGUOUS = UINT64_MAX;

static void accept_copy(struct bm_node_matcher *matcher, uint32_t profiled, uint32_t target, float similarity)
{
	struct bm_node *a = bm_matcher_get_node(matcher, BM_PROFILED, profiled),
		       *b = bm_matcher_get_node(matcher, BM_TARGET, target);

	a->match = target;
	a->similarity = similarity;
	matcher->graphs[BM_TARGET].instances.items[b->instance].match_count += b->match == BM_NO_INDEX;
	if (b->match == BM_NO_INDEX || bm_matcher_get_node(matcher, BM_PROFILED, b->match)->count < a->count)
		b->match = profiled;
}

static bool push_copy(struct bm_node_matcher *matcher, uint32_t profiled, uint32_t target)
{
	const struct bm_node *a = bm_matcher_get_node(matcher, BM_PROFILED, profiled),
			     *b = bm_matcher_get_node(matcher, BM_TARGET, target);

	return a->kind != b->kind ||
	       bm_matcher_get_callee_pair(matcher, BM_PROFILED, a) !=
		       bm_matcher_get_callee_pair(matcher, BM_TARGET, b) ||
	       a->is_expanded != b->is_expanded || bm_matcher_propose(matcher, profiled, target, 0);
}

/* Proposes, for each executed and unmatched neighbor of the matched node profiled, the corresponding
 * neighbors of its match, even if those are matched. */
static bool push_copies(struct bm_node_matcher *matcher, uint32_t profiled)
{
	uint32_t target = bm_matcher_get_node(matcher, BM_PROFILED, profiled)->match;
	bool ok = true;

	for (enum bm_direction direction = BM_BACKWARD; direction <= BM_FORWARD; direction++) {
		bm_node_each_edge(a, &matcher->graphs[BM_PROFILED], profiled, direction) {
			uint32_t neighbor = a->ends[direction];
			int edge_count = 0;

			if (neighbor == BM_FLOW_EXTERNAL || !a->count ||
			    bm_matcher_get_node(matcher, BM_PROFILED, neighbor)->match != BM_NO_INDEX)
				continue;
			bm_node_each_edge(b, &matcher->graphs[BM_TARGET], target, direction) {
				if (edge_count++ == BM_EXAMINED_EDGES_MAX)
					break;
				ok = ok && (b->ends[direction] == BM_FLOW_EXTERNAL ||
					    push_copy(matcher, neighbor, b->ends[direction]));
			}
		}
	}
	return ok;
}

/* Unrolling, peeling and tail duplication copy nodes. Matches the copies that ran with one node of the
 * target. */
static bool match_by_neighbors(struct bm_node_matcher *matcher)
{
	struct bm_candidate best;
	bool ok = true;

	matcher->queue.count = 0;
	for (uint32_t n = 0; ok && n < matcher->graphs[BM_PROFILED].nodes.count; n++)
		ok = bm_matcher_get_node(matcher, BM_PROFILED, n)->match == BM_NO_INDEX ||
		     push_copies(matcher, n);
	while (ok && bm_candidates_pop(&matcher->queue, SCORE_MIN, &best)) {
		uint32_t profiled = best.indexes[BM_PROFILED], target = best.indexes[BM_TARGET];
		float similarity = bm_matcher_get_similarity(matcher, profiled, target);

		if (bm_matcher_get_node(matcher, BM_PROFILED, profiled)->match != BM_NO_INDEX ||
		    similarity < SIMILARITY_MIN)
			continue;
		accept_copy(matcher, profiled, target, similarity);
		ok = push_copies(matcher, profiled);
	}
	return ok;
}

static bool is_line(uint32_t token)
{
	return (token & BM_TOKEN_KIND_MASK) == BM_TOKEN_LINE;
}

/* Maps each line token of the target to the position of the node that has it, or to AMBIGUOUS. */
static bool index_lines(struct bm_node_graph *graph, struct bm_hash_map *positions)
{
	for (uint32_t n = 0; n < graph->nodes.count; n++) {
		if (!bm_node_tokens_compute(graph, n))
			return false;

		struct bm_token_set set = graph->nodes.items[n].tokens;

		for (const uint32_t *token = &graph->tokens.items[set.first]; set.count--; token++)
			if (is_line(*token) &&
			    !bm_hash_map_put(positions, *token,
					     bm_hash_map_get(positions, *token) ? AMBIGUOUS : n + 1))
				return false;
	}
	return true;
}

/* Matches each remaining node that ran with the node that has most of its source lines, whatever its shape.
 */
static bool match_by_lines(struct bm_node_matcher *matcher)
{
	struct bm_node_graph *profiled = &matcher->graphs[BM_PROFILED];
	struct bm_hash_map positions = {};

	if (!profiled->scanner.build->lines.count || !bm_matcher_count_unmatched(matcher))
		return true;

	bool ok = index_lines(&matcher->graphs[BM_TARGET], &positions);

	for (uint32_t n = 0; ok && n < profiled->nodes.count; n++) {
		struct bm_node *node = &profiled->nodes.items[n];
		uint64_t leader = 0;
		int lead = 0, line_count = 0;

		if (node->match != BM_NO_INDEX || !node->count || !(ok = bm_node_tokens_compute(profiled, n)))
			continue;
		/* Boyer and Moore's majority vote */
		for (uint32_t i = node->tokens.first; i < node->tokens.first + node->tokens.count; i++) {
			uint64_t position = is_line(profiled->tokens.items[i])
						    ? bm_hash_map_get(&positions, profiled->tokens.items[i])
						    : 0;

			line_count += is_line(profiled->tokens.items[i]);
			if (position && position != AMBIGUOUS) {
				leader = lead ? leader : position;
				lead += position == leader ? 1 : -1;
			}
		}
		if (lead && (float)lead >= SHARED_LINE_FRACTION_MIN * (float)line_count)
			accept_copy(matcher, n, (uint32_t)leader - 1, SIMILARITY_MIN);
	}
	bm_hash_map_free(&positions);
	return ok;
}

bool bm_copies_match(struct bm_node_matcher *matcher)
{
	return !bm_matcher_count_unmatched(matcher) ||
	       (match_by_neighbors(matcher) && match_by_lines(matcher));
}
