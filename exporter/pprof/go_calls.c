#include "exporter/pprof/go_calls.h"

#include <math.h>

constexpr int WRAPPER_DEPTH_MAX = 4;
constexpr double HOTTEST_CALL_WEIGHT = 1e9;
constexpr double COUNT_TOLERANCE = 0.1;
constexpr double DOMINANT_SHARE_MIN = 0.4; /* of the indirect calls on a line */

/* What is known about the function with a given ID in the encoder. */
struct go_call_node {
	bool is_wrapper;
	uint64_t wrapped_id, wrapped_count; /* of a wrapper: its most frequent direct or inlined callee */
};

struct go_call_graph {
	const struct bm_address_counts *counts;
	struct bm_go_symbolizer *symbolizer;
	struct bm_pprof_encoder *encoder;
	struct bm_rows steps;
	struct bm_rows calls;		   /* view call, by function ID */
	BM_VEC(struct go_call_node) nodes; /* indexed by function ID */
	struct bm_rows entries; /* view site: the function entries that are called; extra is the ID */
};

/* Sets *id to that of the function of frame. Returns false if out of memory. */
static bool add_node(struct go_call_graph *graph, const struct bm_pprof_frame *frame, uint64_t *id)
{
	*id = bm_pprof_add_function(graph->encoder, frame);
	while (graph->nodes.count <= *id)
		if (!bm_vec_push(&graph->nodes, (struct go_call_node){}))
			return false;
	graph->nodes.items[*id].is_wrapper = frame->is_wrapper;
	return true;
}

/* Adds count calls from address, in the current function of the symbolizer, to the function callee_id. */
static int add_call(struct go_call_graph *graph, uint64_t address, uint64_t callee_id, uint64_t count,
		    bool is_indirect, struct bm_error *err)
{
	struct bm_pprof_frame caller;
	uint64_t caller_id, outer_address;
	int rc = bm_go_symbolizer_get_frame(graph->symbolizer, address, &caller, &outer_address, err);

	if (rc)
		return rc;
	if (!add_node(graph, &caller, &caller_id) || !bm_rows_reserve(&graph->calls, 1))
		return bm_fail_memory(err);
	bm_append_row(&graph->calls, .call = { caller_id, caller.line, callee_id }, .count = count,
		      .indirect_count = is_indirect ? count : 0);
	return 0;
}

/* Fills graph->entries. */
static int add_callees(struct go_call_graph *graph, struct bm_error *err)
{
	struct bm_go_function function;

	if (!bm_rows_init(&graph->entries, graph->counts->branches.count))
		return bm_fail_memory(err);
	bm_vec_each(row, &graph->counts->branches)
		if (bm_go_table_find_function(graph->symbolizer->table, row->branch.target, &function) &&
		    function.start == row->branch.target)
			bm_append_row(&graph->entries, .key = { function.start });
	bm_rows_combine(&graph->entries, 1);
	bm_vec_each(entry, &graph->entries) {
		struct bm_pprof_frame frame;
		int rc = bm_go_symbolizer_seek(graph->symbolizer, entry->site.address, err);

		if (rc)
			return rc;
		frame = bm_go_symbolizer_get_entry_frame(graph->symbolizer);
		if (!add_node(graph, &frame, &entry->extra))
			return bm_fail_memory(err);
	}
	return 0;
}

/* A jump to the entry of another function is a tail call. A jump to the function's own entry follows the
 * growth of its stack. */
static int add_branch(struct go_call_graph *graph, const struct bm_row *row, struct bm_error *err)
{
	const struct bm_disasm *disasm = &graph->counts->disasm;
	uint64_t source = row->branch.source, target = row->branch.target;
	struct bm_rows entry = bm_rows_find_range(&graph->entries, target, target + 1);
	const struct bm_function *function =
		entry.count ? bm_disasm_find_function(disasm, nullptr, source) : nullptr;

	if (!function)
		return 0;

	struct bm_insn insn = bm_disasm_get_insn(disasm, function, source);

	if (insn.kind == BM_INSN_RETURN || (insn.kind != BM_INSN_CALL && function->start == target))
		return 0;

	int rc = bm_go_symbolizer_seek(graph->symbolizer, source, err);

	rc = rc ?: add_call(graph, source, entry.items->extra, row->count, !insn.is_direct, err);
	return rc == -ENOENT ? 0 : rc;
}

static uint64_t get_execution_count(const struct bm_rows *steps, uint64_t address)
{
	size_t end = bm_vec_rank(steps, site.address, address + 1);

	return end ? steps->items[end - 1].count : 0;
}

/* Adds each inlined call that contains start and is not in visited, whose first instruction is therefore at
 * start. The compiler may have moved either that instruction or the one that marks the call into a
 * conditional block, so the call gets the greater of their counts. */
static int add_calls_inlined_at(struct go_call_graph *graph, uint64_t start, struct bm_hash_map *visited,
				struct bm_error *err)
{
	uint64_t address = start, start_count = get_execution_count(&graph->steps, start);
	int rc = 0;

	for (int32_t index; !rc &&
			    (index = bm_go_symbolizer_get_inline_index(graph->symbolizer, address)) >= 0 &&
			    !bm_hash_map_get(visited, (uint64_t)index);) {
		struct bm_pprof_frame callee;
		uint64_t callee_id;

		if (!bm_hash_map_put(visited, (uint64_t)index, 1))
			return bm_fail_memory(err);
		rc = bm_go_symbolizer_get_frame(graph->symbolizer, address, &callee, &address, err);

		uint64_t count = MAX(start_count, get_execution_count(&graph->steps, address));

		if (!rc && count)
			rc = add_node(graph, &callee, &callee_id)
				     ? add_call(graph, address, callee_id, count, false, err)
				     : bm_fail_memory(err);
	}
	return rc;
}

/* Adds the calls that were inlined into the current function of the symbolizer. */
static int add_inlined_calls(struct go_call_graph *graph, struct bm_error *err)
{
	struct bm_hash_map visited = {};
	uint64_t start = graph->symbolizer->function.start;
	int rc = 0;

	bm_vec_each(range, &graph->symbolizer->inline_indices) {
		rc = rc ?: add_calls_inlined_at(graph, start, &visited, err);
		start = range->end;
	}
	bm_hash_map_free(&visited);
	return rc;
}

static int add_calls(struct go_call_graph *graph, struct bm_error *err)
{
	const struct bm_address_counts *counts = graph->counts;
	uint64_t visited_end = 0;
	int rc = add_callees(graph, err);

	bm_vec_each(row, &counts->branches)
		rc = rc ?: add_branch(graph, row, err);
	bm_vec_each(row, &counts->ranges) {
		if (rc || row->range.start < visited_end)
			continue;
		rc = bm_go_symbolizer_seek(graph->symbolizer, row->range.start, err)
			     ?: add_inlined_calls(graph, err);
		visited_end = rc ? 0 : graph->symbolizer->function.end;
		rc = rc == -ENOENT ? 0 : rc;
	}
	return rc;
}

/* The compiler devirtualizes a call to the method, not to the wrapper that adapts its receiver. So this
 * redirects each call of a wrapper to the wrapped function, and removes the calls from wrappers. */
static void remove_wrappers(struct go_call_graph *graph)
{
	struct go_call_node *nodes = graph->nodes.items;
	size_t kept_count = 0;

	bm_vec_each(row, &graph->calls) {
		struct go_call_node *caller = &nodes[row->call.caller];

		if (caller->is_wrapper && !row->indirect_count && row->count > caller->wrapped_count) {
			caller->wrapped_id = row->call.callee;
			caller->wrapped_count = row->count;
		}
	}
	bm_vec_each(row, &graph->calls) {
		for (int depth = 0; depth < WRAPPER_DEPTH_MAX && nodes[row->call.callee].wrapped_id; depth++)
			row->call.callee = nodes[row->call.callee].wrapped_id;
		if (!nodes[row->call.caller].is_wrapper)
			graph->calls.items[kept_count++] = *row;
	}
	graph->calls.count = kept_count;
}

static void write_call(struct bm_pprof_encoder *encoder, const struct bm_row *row, uint64_t weight)
{
	/* With line 0, the callee differs from the caller even in a recursive call. */
	uint64_t callee = bm_pprof_add_line(encoder, row->call.callee, 0);
	uint64_t caller = bm_pprof_add_line(encoder, row->call.caller, (uint32_t)row->call.line);

	bm_pprof_add_sample(encoder, (uint64_t[]){ callee, caller }, 2,
			    (struct bm_pprof_values){ .call_weight = weight });
}

/* The compiler inlines the calls that make up 99% of the weight. By plain counts that is too many, so this
 * raises them to the power of 1.5. */
static uint64_t compute_weight(uint64_t count, uint64_t max_count)
{
	double ratio = (double)count / (double)max_count;

	return (uint64_t)ceil(HOTTEST_CALL_WEIGHT * ratio * sqrt(ratio));
}

/* Writes calls, which are on one line. The compiler devirtualizes to the heaviest callee on the line, however
 * small its share is, and gives up if that is an unrelated direct call. So the dominant target of the
 * indirect calls is made the heaviest; without one, they are omitted. */
static void write_line(struct bm_pprof_encoder *encoder, const struct bm_rows *calls, uint64_t max_count)
{
	const struct bm_row *top_target = calls->items;
	uint64_t indirect_count = 0, line_max_count = 0;

	bm_vec_each(row, calls) {
		top_target = row->indirect_count > top_target->indirect_count ? row : top_target;
		line_max_count = MAX(line_max_count, row->count);
		bm_add_count(&indirect_count, row->indirect_count);
	}

	bool is_dominant = (double)top_target->indirect_count >= DOMINANT_SHARE_MIN * (double)indirect_count;

	/* An unrelated call runs as often as all indirect calls together. A direct call with another count
	 * may be the target that the profiled build has devirtualized, which must stay the heaviest. */
	bool has_unrelated_call = fabs((double)line_max_count - (double)indirect_count) <=
				  COUNT_TOLERANCE * (double)indirect_count;

	bm_vec_each(row, calls) {
		if (row == top_target && is_dominant && has_unrelated_call)
			write_call(encoder, row, compute_weight(line_max_count, max_count) + 1);
		else if (is_dominant || !row->indirect_count)
			write_call(encoder, row, compute_weight(row->count, max_count));
	}
}

static void write_calls(struct bm_pprof_encoder *encoder, const struct bm_rows *calls)
{
	uint64_t max_count = 0;

	bm_vec_each(row, calls)
		max_count = MAX(max_count, row->count);
	for (size_t start = 0, end = 0; start < calls->count; start = end) {
		struct bm_row *first = &calls->items[start];

		while (end < calls->count && calls->items[end].call.caller == first->call.caller &&
		       calls->items[end].call.line == first->call.line)
			end++;
		write_line(encoder, &(struct bm_rows){ first, .count = end - start }, max_count);
	}
}

int bm_go_calls_write(const struct bm_address_counts *counts, unsigned threads,
		      struct bm_go_symbolizer *symbolizer, struct bm_pprof_encoder *encoder,
		      struct bm_error *err)
{
	struct go_call_graph graph = { counts, symbolizer, .encoder = encoder };
	int rc = bm_address_counts_build_steps(counts, threads, &graph.steps, err) ?: add_calls(&graph, err);

	if (!rc) {
		bm_rows_combine(&graph.calls, threads);
		remove_wrappers(&graph);
		bm_rows_combine(&graph.calls, threads);
		write_calls(encoder, &graph.calls);
	}
	bm_rows_free(&graph.steps);
	bm_rows_free(&graph.calls);
	bm_rows_free(&graph.entries);
	bm_vec_free(&graph.nodes);
	return rc;
}
