#include "exporter/llvm/call_order.h"

#include "common/vec.h"
#include "exporter/profile/counting.h"

struct graph_vertex {
	size_t first_edge, next_edge; /* its edges end at the first_edge of the next vertex */
	/* For Tarjan's algorithm. The numbers start at 1, and a callee's component is not above its caller's.
	 */
	uint32_t visit_number, low_link, component;
	uint32_t set_parent;	 /* for union-find */
	uint32_t incoming_count; /* of the spanning tree's edges */
	uint32_t rank;		 /* from 1, in the topological order of the spanning tree */
};

struct call_graph {
	const struct bm_rows *edges;
	struct graph_vertex *vertices;
	bool *is_in_tree; /* for each edge */
	uint32_t *path, *stack;
	uint32_t visit_count, component_count;
};

/* Finds the strongly connected components that are reachable from start, without recursion. */
static void find_components(struct call_graph *graph, uint32_t start)
{
	size_t path_length = 1, stack_size = 0;

	for (graph->path[0] = start; path_length;) {
		uint32_t index = graph->path[path_length - 1];
		struct graph_vertex *vertex = &graph->vertices[index];

		if (!vertex->visit_number) {
			vertex->visit_number = vertex->low_link = ++graph->visit_count;
			graph->stack[stack_size++] = index;
		}
		if (vertex->next_edge < vertex[1].first_edge) {
			uint32_t callee = (uint32_t)graph->edges->items[vertex->next_edge].edge.to;

			/* The edge is examined again after the callee has been visited. */
			if (!graph->vertices[callee].visit_number) {
				graph->path[path_length++] = callee;
				continue;
			}
			if (!graph->vertices[callee].component)
				vertex->low_link = MIN(vertex->low_link, graph->vertices[callee].low_link);
			vertex->next_edge++;
			continue;
		}
		path_length--;
		graph->component_count += vertex->low_link == vertex->visit_number;
		while (vertex->low_link == vertex->visit_number && !vertex->component)
			graph->vertices[graph->stack[--stack_size]].component = graph->component_count;
	}
}

static uint32_t find_set(struct graph_vertex *vertices, uint64_t index)
{
	while (vertices[index].set_parent != index)
		index = vertices[index].set_parent = vertices[vertices[index].set_parent].set_parent;
	return (uint32_t)index;
}

/* Kruskal's algorithm. Fills sorted_edges with the edges within components, heaviest first, in the view
 * order. */
static void build_spanning_trees(struct call_graph *graph, struct bm_rows *sorted_edges)
{
	struct graph_vertex *vertices = graph->vertices;

	bm_vec_each(edge, graph->edges)
		if (vertices[edge->edge.from].component == vertices[edge->edge.to].component)
			bm_append_row(sorted_edges,
				      .order = { ~edge->count, 0, (uint64_t)(edge - graph->edges->items) });
	bm_rows_combine(sorted_edges, 1);
	bm_vec_each(sorted, sorted_edges) {
		const struct bm_row *edge = &graph->edges->items[sorted->order.index];
		uint32_t caller_set = find_set(vertices, edge->edge.from),
			 callee_set = find_set(vertices, edge->edge.to);

		if (caller_set == callee_set)
			continue;
		vertices[callee_set].set_parent = caller_set;
		vertices[edge->edge.to].incoming_count++;
		graph->is_in_tree[sorted->order.index] = true;
	}
}

/* Kahn's algorithm on the spanning trees. */
static void rank_vertices(struct call_graph *graph, const struct bm_rows *sorted_edges)
{
	uint32_t *queue = graph->stack, queued_count = 0;

	bm_vec_each(sorted, sorted_edges) {
		uint32_t caller = (uint32_t)graph->edges->items[sorted->order.index].edge.from;

		if (!graph->vertices[caller].incoming_count && !graph->vertices[caller].rank) {
			queue[queued_count++] = caller;
			graph->vertices[caller].rank = queued_count;
		}
	}
	for (size_t next = 0; next < queued_count; next++) {
		const struct graph_vertex *vertex = &graph->vertices[queue[next]];

		for (size_t i = vertex->first_edge; i < vertex[1].first_edge; i++) {
			uint32_t callee = (uint32_t)graph->edges->items[i].edge.to;

			if (graph->is_in_tree[i] && !--graph->vertices[callee].incoming_count) {
				queue[queued_count++] = callee;
				graph->vertices[callee].rank = queued_count;
			}
		}
	}
}

/* rows is empty, and has capacity for a row for each function and for each edge. */
static void sort_functions(struct call_graph *graph, size_t function_count, struct bm_rows *rows,
			   uint32_t *order)
{
	for (uint32_t i = 0; i <= function_count; i++) {
		size_t first_edge = bm_vec_rank(graph->edges, edge.from, i);

		graph->vertices[i] = (struct graph_vertex){ first_edge, first_edge, .set_parent = i };
	}
	for (uint32_t i = 0; i < function_count; i++)
		if (!graph->vertices[i].visit_number)
			find_components(graph, i);
	build_spanning_trees(graph, rows);
	rank_vertices(graph, rows);
	rows->count = 0;
	for (size_t i = 0; i < function_count; i++)
		bm_append_row(rows, .order = { ~graph->vertices[i].component, graph->vertices[i].rank, i });
	bm_rows_combine(rows, 1);
	for (size_t i = 0; i < function_count; i++)
		order[i] = (uint32_t)rows->items[i].order.index;
}

bool bm_call_order_compute(const struct bm_rows *edges, size_t function_count, uint32_t *order)
{
	struct call_graph graph = { edges, calloc(function_count + 1, sizeof(*graph.vertices)),
				    calloc(edges->count + 1, sizeof(*graph.is_in_tree)),
				    calloc(function_count + 1, sizeof(*graph.path)),
				    .stack = calloc(function_count + 1, sizeof(*graph.stack)) };
	struct bm_rows rows = {};
	bool ok = graph.vertices && graph.is_in_tree && graph.path && graph.stack &&
		  bm_rows_init(&rows, MAX(edges->count, function_count));

	if (ok)
		sort_functions(&graph, function_count, &rows, order);
	bm_rows_free(&rows);
	free(graph.vertices);
	free(graph.is_in_tree);
	free(graph.path);
	free(graph.stack);
	return ok;
}
