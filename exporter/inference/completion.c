#include "exporter/inference/completion.h"

#include "common/parallel.h"
#include "common/perf_records.h"
#include "exporter/disasm/jump_targets.h"
#include "exporter/inference/branch_model.h"
#include "exporter/inference/selection.h"
#include "exporter/inference/traces.h"
#include "exporter/inference/walk_model.h"
#include "exporter/profile/branch_counts.h"

#include <inttypes.h>

constexpr size_t FUNCTIONS_PER_JOB = 32;
/* A callee without counts is completed if it has at least this many inferred calls. It receives half of them,
 * and at most half the weight of one IP sample, so that estimates decay with call depth. */
constexpr uint64_t CALLEE_CALL_COUNT_MIN = 4;
constexpr int CALLEE_DEPTH_MAX = 8;

/* Above this mismatch fraction nothing is inferred, so that the writers can still detect the wrong binary. */
constexpr double MISMATCH_FRACTION_MAX = 0.05;

struct completion_job {
	bm_inferred_rows rows;
	bm_inferred_rows entries; /* by function start: its entry count minus the measured calls */
	double match_count, mismatch_count;
};

struct completion_state {
	const struct bm_binary_profile *binary;
	bool uses_branch_model; /* instead of the walk model */
	struct bm_branch_counts counts;
	struct bm_measurements measurements;
	struct bm_rows ends;	/* view walk_end, with reason 0 */
	struct bm_rows targets; /* view site: branch targets that no range follows */
	struct bm_disasm disasm;
	double missing_fraction;

	/* of the current round */
	BM_VEC(const struct bm_function *) functions;
	struct bm_rows calls; /* view site: call targets */
	struct completion_job *jobs;

	struct completion_job sum;
	uint64_t branch_count; /* inferred within the graphs of functions */
};

static bool has_early_ends(const struct bm_profile *profile)
{
	const uint64_t *totals = profile->stats.values;

	/* The windows of one binary in a store have no totals of walks. */
	return profile->sources & 1u << BM_SOURCE_WALK &&
	       (!totals[BM_STAT_WALKS] || totals[BM_STAT_WALKS] > totals[BM_STAT_END_FULL_DEPTH]);
}

static bool drop_reason(struct bm_row *row, const void *)
{
	*row = (struct bm_row){ .walk_end = { row->walk_end.address, 0, row->walk_end.range_start },
				.count = row->count };
	return true;
}

static bool keep_last_target(struct bm_row *row, const void *)
{
	bool is_last = bm_is_internal(row->trace.target) && !bm_is_internal(row->trace.range_end);

	*row = (struct bm_row){ .key = { row->trace.target }, .count = row->count };
	return is_last;
}

/* Returns whether the code at address in function has measured or inferred counts, or needs none. */
static bool has_counts(const struct completion_state *state, const struct bm_function *function,
		       uint64_t address)
{
	return function->is_stub || bm_disasm_get_body(&state->disasm, function)->is_completed ||
	       bm_rows_find_range(&state->measurements.ranges, address, address + 1).count;
}

/* Indexes the branches between functions by target. Computes missing_fraction from the binary's own rows, so
 * that a store's windows give the same result as the whole profile. */
static bool index_incoming_branches(struct completion_state *state)
{
	struct bm_measurements *rows = &state->measurements;
	double taken_count = 0, end_count = 0;

	if (!bm_measurements_index_incoming(rows, &state->disasm, state->binary->threads))
		return false;
	bm_vec_each(row, &rows->branches) {
		taken_count += row->branch.source ? (double)row->count : 0;
		end_count += row->branch.target ? (double)row->count : 0;
	}
	bm_vec_each(sample, &rows->samples)
		end_count += (double)sample->count;
	end_count -= taken_count;
	if (end_count > 0 && !state->uses_branch_model)
		state->missing_fraction = MAX(1 - taken_count / (end_count * BM_FULL_WALK_DEPTH), 0);
	return true;
}

static int run_read_task(void *context, size_t task, struct bm_error *err)
{
	struct completion_state *state = context;
	const struct bm_binary_profile *binary = state->binary;
	struct bm_branch_counts *counts = &state->counts;

	if (!task)
		return bm_branch_counts_read(binary, false, counts, err)
			       ?: bm_disasm_open(&state->disasm, binary->file, &counts->functions, err);

	struct bm_measurements *rows = &state->measurements;
	int rc = bm_binary_read_rows(binary, BM_IPS, nullptr, nullptr, &rows->samples, err);

	if (!rc && state->uses_branch_model)
		return bm_binary_read_rows(binary, BM_NOT_TAKEN, nullptr, nullptr, &rows->not_taken, err);
	rc = rc ?: bm_binary_read_rows(binary, BM_WALK_ENDS, drop_reason, nullptr, &state->ends, err);
	return rc ?: bm_binary_read_rows(binary, BM_TRACES, keep_last_target, nullptr, &state->targets, err);
}

static int read_inputs(struct completion_state *state, struct bm_error *err)
{
	const struct bm_binary_profile *binary = state->binary;
	struct bm_measurements *rows = &state->measurements;
	struct bm_disasm *disasm = &state->disasm;
	int rc = bm_parallel_try_for(binary->threads, 2, run_read_task, state, err);

	if (rc)
		return rc;
	rows->branches = state->counts.branches;
	rows->ranges = state->counts.ranges;
	if (!index_incoming_branches(state))
		return bm_fail_memory(err);
	if (state->uses_branch_model)
		bm_selection_request_sampled(disasm, rows);
	else
		bm_selection_request_incomplete(disasm, rows, &state->targets, &state->ends,
						state->missing_fraction);
	bm_vec_each(function, &disasm->functions)
		if (bm_disasm_get_body(disasm, function)->is_requested &&
		    !bm_vec_push(&state->functions, function))
			return bm_fail_memory(err);
	return bm_disasm_find_jump_targets(disasm, binary->threads, err);
}

/* An undecodable function has no graph. Its IP samples still give it a weight, and its sampled lines a
 * count. */
static bool complete_undecoded(const struct completion_state *state, const struct bm_function *function,
			       struct completion_job *job)
{
	struct bm_rows samples = bm_function_get_rows(function, &state->measurements.samples);
	uint64_t weight = 1 + (uint64_t)(state->missing_fraction * BM_FULL_WALK_DEPTH);

	if (function->is_stub || !samples.count)
		return true;
	bm_vec_each(sample, &samples)
		if (!bm_push_row(&job->rows,
				 .trace = { BM_ORIGIN_NONE, sample->site.address, sample->site.address },
				 .count = bm_multiply_sat(sample->count, weight)))
			return false;
	bm_disasm_get_body(&state->disasm, function)->is_completed = true;
	return bm_push_row(&job->entries, .key = { function->start }, .count = 1);
}

/* Memory that one thread reuses from function to function. */
struct completion_workspace {
	struct bm_function_graph graph;
	bm_walk_blocks walks;
	struct bm_flow_graph flow;
};

static bool complete_function(const struct completion_state *state, const struct bm_function *function,
			      struct completion_workspace *workspace, struct completion_job *job)
{
	struct bm_function_graph *graph = &workspace->graph;
	struct bm_rows calls = bm_function_get_rows(function, &state->calls);
	struct bm_rows ends = bm_function_get_rows(function, &state->ends);
	struct bm_flow_graph *flow = &workspace->flow;

	if (!bm_disasm_get_body(&state->disasm, function)->byte_flags)
		return complete_undecoded(state, function, job);
	if (!bm_graph_build(graph, &state->disasm, function, &state->measurements, &calls))
		return false;
	job->match_count += graph->match_count;
	job->mismatch_count += graph->mismatch_count;
	if (!graph->blocks.count || graph->mismatch_count > graph->match_count)
		return true;
	bm_disasm_get_body(&state->disasm, function)->is_completed = true;
	if (state->uses_branch_model ? !bm_branch_model_solve(graph, flow)
				     : !bm_walk_blocks_count(&workspace->walks, graph, &ends) ||
					       !bm_walk_model_solve(graph, &workspace->walks,
								    state->missing_fraction, &calls, flow))
		return false;

	uint64_t entry_count = flow->edges.items[graph->first_entry].weight.count;

	entry_count -= MIN(entry_count, graph->edges.items[graph->first_entry].count);
	return bm_push_row(&job->entries, .key = { function->start }, .count = entry_count) &&
	       bm_inferred_append_traces(&job->rows, &state->disasm, function, graph, flow,
					 &state->measurements.branches);
}

static int run_job(void *context, size_t index, struct bm_error *err)
{
	const struct completion_state *state = context;
	size_t end = MIN((index + 1) * FUNCTIONS_PER_JOB, state->functions.count);
	struct completion_workspace workspace = {};
	bool ok = true;

	for (size_t i = index * FUNCTIONS_PER_JOB; ok && i < end; i++)
		ok = complete_function(state, state->functions.items[i], &workspace, &state->jobs[index]);
	bm_graph_free(&workspace.graph);
	bm_vec_free(&workspace.walks);
	bm_vec_free(&workspace.flow.blocks);
	bm_vec_free(&workspace.flow.edges);
	return ok ? 0 : bm_fail_memory(err);
}

/* Completes state->functions, and appends the results to state->sum in their order. */
static int run_round(struct completion_state *state, struct bm_error *err)
{
	size_t job_count = howmany(state->functions.count, FUNCTIONS_PER_JOB);
	struct completion_job *jobs = calloc(job_count, sizeof(*jobs)), *sum = &state->sum;

	if (!jobs)
		return bm_fail_memory(err);
	state->jobs = jobs;

	int rc = bm_parallel_try_for(state->binary->threads, job_count, run_job, state, err);

	for (struct completion_job *job = jobs; job < jobs + job_count; job++) {
		if (!bm_vec_append(&sum->rows, job->rows.items, job->rows.count) ||
		    !bm_vec_append(&sum->entries, job->entries.items, job->entries.count))
			rc = bm_fail_memory(err);
		sum->match_count += job->match_count;
		sum->mismatch_count += job->mismatch_count;
		bm_vec_free(&job->rows);
		bm_vec_free(&job->entries);
	}
	free(jobs);
	return rc;
}

/* Returns the function that the inferred row branches to, or NULL. */
static const struct bm_function *find_target(const struct completion_state *state, const struct bm_row *row)
{
	return bm_is_internal(row->trace.source)
		       ? bm_disasm_find_function(&state->disasm, nullptr, row->trace.target)
		       : nullptr;
}

/* Selects for the next round the functions that the inferred rows from index first_row call. */
static int select_callees(struct completion_state *state, size_t first_row, struct bm_error *err)
{
	const bm_inferred_rows *rows = &state->sum.rows;
	struct bm_rows *calls = &state->calls;
	size_t kept_count = 0;

	state->functions.count = calls->count = 0;
	/* A callee without a sampled branch is too cold to need counts. */
	if (state->uses_branch_model)
		return 0;
	if (!bm_rows_reserve(calls, rows->count - first_row))
		return bm_fail_memory(err);
	for (size_t i = first_row; i < rows->count; i++) {
		const struct bm_row *row = &rows->items[i];
		const struct bm_function *callee = find_target(state, row);

		if (callee && !has_counts(state, callee, row->trace.target))
			bm_append_row(calls, .key = { row->trace.target }, .count = row->count);
	}
	bm_rows_combine(calls, state->binary->threads);
	bm_vec_each(call, calls) {
		const struct bm_function *callee =
			bm_disasm_find_function(&state->disasm, nullptr, call->site.address);
		size_t function_count = state->functions.count;

		if (call->count < CALLEE_CALL_COUNT_MIN)
			continue;
		call->count = MIN(call->count, BM_FULL_WALK_DEPTH) / 2;
		calls->items[kept_count++] = *call;
		bm_disasm_get_body(&state->disasm, callee)->is_requested = true;
		if ((!function_count || state->functions.items[function_count - 1] != callee) &&
		    !bm_vec_push(&state->functions, callee))
			return bm_fail_memory(err);
	}
	calls->count = kept_count;
	return kept_count ? bm_disasm_decode(&state->disasm, state->binary->threads, err) : 0;
}

/* An entry count alone would mark the rest of a function cold, so calls to a function without counts get an
 * external target. Entry counts that no inferred call explains are attributed to the measured callers. */
static bool connect_calls(struct completion_state *state)
{
	struct completion_job *sum = &state->sum;
	struct bm_rows entries = { sum->entries.items, sum->entries.count, sum->entries.count };

	bm_rows_combine(&entries, 1);
	bm_vec_each(row, &sum->rows) {
		const struct bm_function *callee = find_target(state, row);

		if (callee && !has_counts(state, callee, row->trace.target))
			row->trace.target = BM_ADDRESS_EXTERNAL;
		if (!callee || row->trace.target != callee->start)
			continue;

		struct bm_rows entry = bm_rows_find_range(&entries, callee->start, callee->start + 1);

		if (entry.count)
			entry.items->count -= MIN(entry.items->count, row->count);
	}
	bm_vec_each(entry, &entries)
		if (entry->count &&
		    !bm_inferred_append_entries(&sum->rows, &state->disasm, &state->measurements.incoming,
						entry->site.address, entry->count))
			return false;
	return true;
}

static int infer_rows(struct completion_state *state, struct bm_error *err)
{
	struct completion_job *sum = &state->sum;
	int rc = read_inputs(state, err);

	for (int depth = 0; !rc && state->functions.count && depth <= CALLEE_DEPTH_MAX; depth++) {
		size_t first_row = sum->rows.count;

		rc = run_round(state, err) ?: select_callees(state, first_row, err);
		/* The kernel rewrites its own code. */
		if (!rc && !state->binary->in_kernel &&
		    sum->mismatch_count > MISMATCH_FRACTION_MAX * (sum->match_count + sum->mismatch_count))
			return -ESTALE;
	}
	if (!rc && !bm_branch_model_add_ranges(&sum->rows, &state->disasm, &state->measurements.not_taken))
		return bm_fail_memory(err);
	bm_vec_each(row, &sum->rows)
		if (bm_is_internal(row->trace.source))
			bm_add_count(&state->branch_count, row->count);
	return rc || connect_calls(state) ? rc : bm_fail_memory(err);
}

int bm_completion_apply(struct bm_binary_profile *binary, struct bm_error *err)
{
	if (binary->is_plain || binary->uses_ip_samples)
		return 0;

	struct completion_state state = { .binary = binary,
					  .uses_branch_model = bm_branch_model_is_needed(binary) };

	if (!state.uses_branch_model && (binary->in_kernel || !has_early_ends(binary->profile)))
		return 0;

	int rc = infer_rows(&state, err);

	if (!rc && state.sum.rows.count) {
		for (size_t f = 0; f < state.disasm.functions.count; f++)
			binary->inferred.function_count += state.disasm.bodies[f].is_completed;
		binary->inferred.branch_count = state.branch_count;
		bm_binary_add_inferred(binary, state.sum.rows.items, state.sum.rows.count);
	} else {
		bm_vec_free(&state.sum.rows);
	}
	bm_vec_free(&state.sum.entries);
	bm_vec_free(&state.functions);
	bm_rows_free(&state.calls);
	bm_disasm_close(&state.disasm);
	bm_rows_free(&state.ends);
	bm_rows_free(&state.targets);
	bm_rows_free(&state.measurements.incoming);
	bm_rows_free(&state.measurements.samples);
	bm_rows_free(&state.measurements.not_taken);
	if (!rc && (binary->inferred.measured = malloc(sizeof(state.counts))))
		*binary->inferred.measured = state.counts;
	else
		bm_branch_counts_free(&state.counts);
	return rc == -ENOMEM ? rc : 0;
}

void bm_completion_log_summary(const struct bm_binary_profile *binary)
{
	if (binary->inferred.rows)
		bm_warn(binary->info_logger,
			"%s: inferred %" PRIu64 " taken branches (%.1f%% of all) in %zu functions",
			has_early_ends(binary->profile) ? "walks ended early"
							: "branch samples have no ranges",
			binary->inferred.branch_count, 100 * bm_binary_get_inferred_fraction(binary),
			binary->inferred.function_count);
}
