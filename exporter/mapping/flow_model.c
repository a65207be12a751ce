#include "exporter/mapping/flow_model.h"

#include "exporter/mapping/node_weights.h"

/* The solver may lower a matched count to this fraction while it computes the unknown counts next to it. */
constexpr double MATCHED_FRACTION_MIN = 0.25;
/* A new loop is assumed to repeat this many times. */
constexpr uint64_t LOOP_REPEAT_COUNT = 4;
constexpr size_t LOOP_LENGTH_MAX = 32;

struct inference {
	struct bm_flow_model *model;
	const struct bm_node_graph *graph;
	struct bm_flow_graph *flow;
};

static bool is_unknown(const struct bm_flow_weight *weight)
{
	return weight->kind == BM_WEIGHT_UNKNOWN;
}

static bool is_cold(const struct bm_flow_weight *weight)
{
	return !is_unknown(weight) && !weight->count;
}

static bool is_cold_node(const struct inference *inference, uint32_t index)
{
	return index != BM_FLOW_EXTERNAL && is_cold(&inference->flow->blocks.items[index]);
}

static struct bm_flow_weight *get_weight(const struct inference *inference, const struct bm_node_edge *edge)
{
	return &inference->flow->edges.items[edge - inference->graph->edges.items].weight;
}

static void reach_node(const struct inference *inference, uint32_t index, enum bm_direction direction)
{
	struct bm_flow_model *model = inference->model;

	if (index == BM_FLOW_EXTERNAL || model->states.items[index].is_reached[direction] ||
	    is_cold_node(inference, index) ||
	    (inference->graph->nodes.items[index].is_fatal && !inference->flow->blocks.items[index].count))
		return;
	model->states.items[index].is_reached[direction] = true;
	model->stack.items[model->stack.count++] = index;
}

/* Marks the nodes that executed code reaches in direction without passing code that is known to be cold. */
static void mark_reached(const struct inference *inference, enum bm_direction direction, bool is_executed)
{
	bm_indexes *stack = &inference->model->stack;

	for (uint32_t n = 0; n < inference->flow->blocks.count; n++)
		if (inference->flow->blocks.items[n].count)
			reach_node(inference, n, direction);
	bm_vec_each(edge, &inference->flow->edges) {
		uint32_t ends[] = { [BM_BACKWARD] = edge->source, [BM_FORWARD] = edge->target };

		if (edge->weight.count || (is_executed && ends[!direction] == BM_FLOW_EXTERNAL)) {
			reach_node(inference, ends[direction], direction);
			reach_node(inference, edge->weight.count ? ends[!direction] : BM_FLOW_EXTERNAL,
				   direction);
		}
	}
	while (stack->count) {
		uint32_t index = stack->items[--stack->count];

		bm_node_each_edge(edge, inference->graph, index, direction)
			if (!is_cold(get_weight(inference, edge)))
				reach_node(inference, edge->ends[direction], direction);
	}
}

/* An unknown node stays executed if it lies between executed nodes. Any other one cannot have run. */
static void classify_unknown_code(const struct inference *inference, bool is_executed)
{
	struct bm_flow_graph *flow = inference->flow;

	mark_reached(inference, BM_FORWARD, is_executed);
	mark_reached(inference, BM_BACKWARD, is_executed);
	for (size_t n = 0; n < flow->blocks.count; n++) {
		const bool *is_reached = inference->model->states.items[n].is_reached;

		if (is_unknown(&flow->blocks.items[n]) && is_reached[BM_FORWARD] && is_reached[BM_BACKWARD])
			flow->blocks.items[n].minimum = 1;
		else if (is_unknown(&flow->blocks.items[n]))
			flow->blocks.items[n] = bm_make_weight(0);
	}
	bm_vec_each(edge, &flow->edges)
		if (is_unknown(&edge->weight) &&
		    (is_cold_node(inference, edge->source) || is_cold_node(inference, edge->target)))
			edge->weight = bm_make_weight(0);
}

/* Returns whether the node at index is a new call to a function that existed but never ran. */
static bool is_unlikely_call(const struct inference *inference, uint32_t index)
{
	const struct bm_node_graph *graph = inference->graph;
	const struct bm_node *node = index == BM_FLOW_EXTERNAL ? nullptr : &graph->nodes.items[index];

	if (!node || node->callee == BM_NO_INDEX || !is_unknown(&inference->flow->blocks.items[index]))
		return false;

	const struct bm_fragment *callee = &graph->scanner.build->fragments[node->callee];

	if (callee->pair == BM_NO_INDEX || callee->is_selected)
		return false;
	if (!node->is_expanded)
		return true;

	uint32_t entry = graph->edges.items[node->first_edges[BM_FORWARD]].ends[BM_FORWARD];

	return !graph->instances.items[graph->nodes.items[entry].instance].match_count;
}

/* Gives the minimum count to the outcome of a new branch that leads to an unlikely call. */
static void predict_branches(const struct inference *inference)
{
	bm_vec_each(node, &inference->graph->nodes) {
		struct bm_flow_edge *edges = &inference->flow->edges.items[node->first_edges[BM_FORWARD]];

		if (node->kind != BM_NODE_CONDITIONAL || edges[1].source != edges[0].source ||
		    !is_unknown(&edges[0].weight) || !is_unknown(&edges[1].weight))
			continue;

		bool is_unlikely[] = { is_unlikely_call(inference, edges[0].target),
				       is_unlikely_call(inference, edges[1].target) };

		if (is_unlikely[0] != is_unlikely[1])
			edges[is_unlikely[1]].weight = bm_make_weight(1);
	}
}

static uint32_t get_position(const struct bm_flow_model *model, uint32_t index)
{
	return index == BM_FLOW_EXTERNAL ? index : model->states.items[index].position - 1;
}

/* Returns whether unknown_flow needs edge. A cold edge cannot affect the result. */
static bool is_included(const struct bm_flow_model *model, const struct bm_flow_edge *edge)
{
	return (get_position(model, edge->source) != BM_FLOW_EXTERNAL ||
		get_position(model, edge->target) != BM_FLOW_EXTERNAL) &&
	       !is_cold(&edge->weight);
}

/* Fills unknown_flow. Leaving out the rest of the function keeps a wrong match there from changing the
 * result. */
static bool extract_unknown_flow(const struct inference *inference)
{
	struct bm_flow_model *model = inference->model;
	struct bm_flow_graph *part = &model->unknown_flow;
	bool ok = true;

	part->blocks.count = part->edges.count = 0;
	bm_vec_each(edge, &inference->flow->edges) {
		if (is_unknown(&edge->weight) && edge->source != BM_FLOW_EXTERNAL)
			model->states.items[edge->source].position = 1;
		if (is_unknown(&edge->weight) && edge->target != BM_FLOW_EXTERNAL)
			model->states.items[edge->target].position = 1;
	}
	for (size_t n = 0; ok && n < inference->flow->blocks.count; n++) {
		struct bm_flow_weight weight = inference->flow->blocks.items[n];

		if (!model->states.items[n].position && !is_unknown(&weight))
			continue;
		weight.minimum = MAX(weight.minimum, bm_scale_count(weight.count, MATCHED_FRACTION_MIN));
		ok = bm_vec_push(&part->blocks, weight);
		model->states.items[n].position = (uint32_t)part->blocks.count;
	}
	bm_vec_each(edge, &inference->flow->edges)
		ok = ok &&
		     (!is_included(model, edge) ||
		      bm_vec_push(&part->edges,
				  (struct bm_flow_edge){ get_position(model, edge->source),
							 get_position(model, edge->target), edge->weight }));
	return ok;
}

static void copy_unknown_counts(const struct inference *inference)
{
	const struct bm_flow_model *model = inference->model;
	size_t next_edge = 0;

	for (uint32_t n = 0; n < inference->flow->blocks.count; n++)
		if (is_unknown(&inference->flow->blocks.items[n]))
			inference->flow->blocks.items[n].count =
				model->unknown_flow.blocks.items[get_position(model, n)].count;
	bm_vec_each(edge, &inference->flow->edges) {
		if (is_unknown(&edge->weight))
			edge->weight.count = model->unknown_flow.edges.items[next_edge].weight.count;
		next_edge += is_included(model, edge);
	}
}

/* Adds iterations to the cycle that the edges of path form from index first on. */
static void repeat_cycle(const struct inference *inference, size_t first)
{
	const bm_indexes *path = &inference->model->path;
	struct bm_flow_graph *flow = inference->flow;
	uint64_t count = UINT64_MAX;

	for (size_t i = first; i < path->count; i++)
		count = MIN(count, flow->blocks.items[flow->edges.items[path->items[i]].source].count);
	count = bm_multiply_sat(count, LOOP_REPEAT_COUNT);
	for (size_t i = first; i < path->count; i++) {
		struct bm_flow_edge *edge = &flow->edges.items[path->items[i]];

		bm_add_count(&edge->weight.count, count);
		bm_add_count(&flow->blocks.items[edge->source].count, count);
	}
}

/* Flow conservation says nothing about the trip count of a loop that is entirely new. A depth-first search
 * from the node at index finds those loops. */
static void repeat_loops(const struct inference *inference, uint32_t index)
{
	struct bm_flow_model *model = inference->model;
	struct bm_node_state *state = &model->states.items[index];

	state->is_visited = true;
	state->depth = (uint32_t)model->path.count + 1;
	bm_node_each_edge(edge, inference->graph, index, BM_FORWARD) {
		uint32_t next = edge->ends[BM_FORWARD];

		if (next == BM_FLOW_EXTERNAL || !is_unknown(&inference->flow->blocks.items[next]) ||
		    model->path.count == LOOP_LENGTH_MAX)
			continue;
		model->path.items[model->path.count++] = (uint32_t)(edge - inference->graph->edges.items);
		if (model->states.items[next].depth) {
			repeat_cycle(inference, model->states.items[next].depth - 1);
			/* One cycle suffices for each loop header. */
			model->states.items[next].depth = 0;
		} else if (!model->states.items[next].is_visited) {
			repeat_loops(inference, next);
		}
		model->path.count--;
	}
	state->depth = 0;
}

/* Returns whether the edges of the node at index in direction carry less than half of its count. */
static bool is_dead_end(const struct inference *inference, uint32_t index, enum bm_direction direction)
{
	const struct bm_node *node = &inference->graph->nodes.items[index];
	uint64_t count = index || direction == BM_FORWARD
				 ? 0
				 : inference->flow->edges.items[inference->graph->edges.count].weight.count;

	bm_node_each_edge(edge, inference->graph, index, direction)
		bm_add_count(&count, get_weight(inference, edge)->count);
	return node->first_edges[direction] != BM_NO_INDEX &&
	       inference->flow->blocks.items[index].count > bm_add_sat(count, count);
}

/* Where flow vanishes or appears, a cold match was wrong, or the code has changed. Finds the paths that it
 * takes through cold code, without changing any other count. */
static bool bridge_gaps(const struct inference *inference)
{
	struct bm_flow_graph *flow = inference->flow, *copy = &inference->model->unknown_flow;
	bool has_gap = false;

	for (uint32_t n = 0; !has_gap && n < flow->blocks.count; n++)
		has_gap = flow->blocks.items[n].count &&
			  (is_dead_end(inference, n, BM_BACKWARD) || is_dead_end(inference, n, BM_FORWARD));
	if (!has_gap)
		return true;
	copy->blocks.count = copy->edges.count = 0;
	if (!bm_vec_append(&copy->blocks, flow->blocks.items, flow->blocks.count) ||
	    !bm_vec_append(&copy->edges, flow->edges.items, flow->edges.count))
		return false;
	bm_vec_each(block, &copy->blocks) {
		*block = bm_make_weight(block->count);
		block->minimum = bm_scale_count(block->count, MATCHED_FRACTION_MIN);
	}
	bm_vec_each(edge, &copy->edges)
		edge->weight = bm_make_weight(edge->weight.count);
	if (!bm_flow_graph_solve(copy))
		return false;
	for (size_t n = 0; n < flow->blocks.count; n++)
		flow->blocks.items[n].count = flow->blocks.items[n].count ?: copy->blocks.items[n].count;
	for (size_t e = 0; e < flow->edges.count; e++)
		flow->edges.items[e].weight.count =
			flow->edges.items[e].weight.count ?: copy->edges.items[e].weight.count;
	return true;
}

bool bm_flow_model_solve(struct bm_flow_model *model, const struct bm_node_graph *graph,
			 struct bm_flow_graph *flow, bool is_executed)
{
	struct inference inference = { model, graph, flow };
	size_t node_count = graph->nodes.count;

	if (!bm_vec_reserve(&model->states, node_count) || !bm_vec_reserve(&model->stack, node_count) ||
	    !bm_vec_reserve(&model->path, LOOP_LENGTH_MAX))
		return false;
	memset(model->states.items, 0, node_count * sizeof(*model->states.items));
	classify_unknown_code(&inference, is_executed);
	if (graph->uses_samples)
		return true;
	predict_branches(&inference);
	if (!extract_unknown_flow(&inference) || !bm_flow_graph_solve(&model->unknown_flow))
		return false;

	bool is_unchanged = !model->unknown_flow.blocks.count;

	copy_unknown_counts(&inference);
	for (uint32_t n = 0; n < node_count; n++)
		if (is_unknown(&flow->blocks.items[n]) && !model->states.items[n].is_visited)
			repeat_loops(&inference, n);
	return is_unchanged || bridge_gaps(&inference);
}

void bm_flow_model_free(struct bm_flow_model *model)
{
	bm_vec_free(&model->states);
	bm_vec_free(&model->stack);
	bm_vec_free(&model->path);
	bm_vec_free(&model->unknown_flow.blocks);
	bm_vec_free(&model->unknown_flow.edges);
}
