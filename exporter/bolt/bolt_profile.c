#include "exporter/bolt/bolt_profile.h"

#include "common/parallel.h"
#include "common/util.h"
#include "exporter/bolt/basic_blocks.h"
#include "exporter/disasm/jump_targets.h"
#include "exporter/profile/branch_counts.h"
#include "exporter/profile/counting.h"

constexpr size_t FUNCTIONS_PER_PART = 16;

/* The state of one thread while it collects the edges of one part. */
struct edge_collector {
	const struct bm_bolt_profile *profile;
	struct bm_bolt_part *part;
	struct bm_bolt_blocks blocks;
	struct bm_rows rows; /* of the current function, by address */
};

static const struct bm_function *find_function(const struct bm_bolt_profile *profile,
					       const struct bm_function *hint, uint64_t address)
{
	return bm_disasm_find_function(&profile->disasm, hint, address);
}

/* A label table that no instruction references, as for a computed goto, is visible only through sampled
 * jumps. */
static void label_sampled_targets(struct bm_bolt_profile *profile)
{
	const struct bm_function *function = nullptr;

	bm_vec_each(row, &profile->counts.branches) {
		function = find_function(profile, function, row->branch.source);

		const uint8_t *flags = bm_disasm_get_flags(&profile->disasm, function, row->branch.source);

		if (flags && *flags & BM_BYTE_EDGE_TO_NEXT &&
		    find_function(profile, function, row->branch.target) == function)
			*bm_disasm_get_flags(&profile->disasm, function, row->branch.target) |= BM_BYTE_LABEL;
	}
}

/* Appends the taken and not-taken branches of function to collector->rows. Returns are skipped. */
static void add_branches(struct edge_collector *collector, const struct bm_function *function)
{
	const struct bm_bolt_profile *profile = collector->profile;
	struct bm_rows taken = bm_function_get_rows(function, &profile->counts.branches),
		       not_taken = bm_function_get_rows(function, &profile->counts.not_taken);

	bm_vec_each(row, &taken) {
		struct bm_insn insn = bm_disasm_get_insn(&profile->disasm, function, row->branch.source);
		bool is_match = bm_insn_may_reach(&insn, row->branch.target);

		/* A system call or an interrupt can leave the binary from any instruction. */
		if ((is_match || row->branch.target) &&
		    bm_count_match(&collector->part->stats.branches, row, is_match) &&
		    insn.kind != BM_INSN_RETURN)
			collector->rows.items[collector->rows.count++] = *row;
	}
	if (!bm_disasm_get_body(&profile->disasm, function)->byte_flags)
		return;
	bm_vec_each(row, &not_taken) {
		struct bm_insn insn = bm_disasm_get_insn(&profile->disasm, function, row->branch.source);
		uint64_t next = row->branch.source + insn.size;

		if (bm_count_match(&collector->part->stats.branches, row, insn.kind == BM_INSN_CONDITIONAL) &&
		    next < function->end)
			bm_append_row(&collector->rows, .trace = { row->branch.source, next, 0 },
				      .count = row->count, .mispredictions = row->mispredictions);
	}
}

static enum bm_range_origin get_range_origin(const struct bm_bolt_profile *profile,
					     const struct bm_function *function, uint64_t source)
{
	const struct bm_function *source_function = find_function(profile, function, source);
	const uint8_t *flags = bm_disasm_get_flags(&profile->disasm, source_function, source);
	bool is_return = flags && (*flags & BM_BYTE_KIND_MASK) == BM_INSN_RETURN;

	/* Here a jump table can lead to another fragment, and perf2bolt also counts recursive returns. */
	if (flags && bm_bat_find_table(&profile->bat, function->start))
		return is_return ? BM_RANGE_FROM_RETURN : BM_RANGE_FROM_INTERNAL;
	if (source_function == function || source == BM_ORIGIN_NONE)
		return BM_RANGE_FROM_INTERNAL;
	return is_return ? BM_RANGE_FROM_RETURN : BM_RANGE_FROM_EXTERNAL;
}

/* Adds the ranges of function to collector->blocks. Returns the number of bytes executed. */
static double add_ranges(struct edge_collector *collector, const struct bm_function *function)
{
	const struct bm_bolt_profile *profile = collector->profile;
	struct bm_rows ranges = bm_function_get_rows(function, &profile->counts.ranges);
	bool is_decoded = bm_disasm_get_body(&profile->disasm, function)->byte_flags;
	double bytes = 0;

	bm_vec_each(row, &ranges) {
		uint64_t start = row->range.start, end = row->range.end;

		if (!find_function(profile, function, end))
			continue;

		enum bm_range_origin origin = get_range_origin(profile, function, row->range.source);
		bool is_match = is_decoded ? bm_bolt_blocks_add_range(&collector->blocks, start, end, origin,
								      row->count)
					   : start <= end && end < function->end;

		if (bm_count_match(&collector->part->stats.traces, row, is_match))
			bytes += (double)row->count * (double)(end - start);
	}
	return bytes;
}

/* Appends the IP samples of function to collector->rows. Returns the estimated number of bytes executed. */
static double add_samples(struct edge_collector *collector, const struct bm_function *function)
{
	const struct bm_bolt_profile *profile = collector->profile;
	struct bm_rows samples = bm_function_get_rows(function, &profile->counts.samples);
	double bytes = 0;

	bm_vec_each(sample, &samples) {
		const uint8_t *flags = bm_disasm_get_flags(&profile->disasm, function, sample->site.address);

		if (bm_count_match(&collector->part->stats.samples, sample, !flags || *flags & BM_BYTE_INSN))
			collector->rows.items[collector->rows.count++] = *sample;
		if (flags)
			bytes += (double)sample->count *
				 (double)bm_bolt_blocks_get_size(&collector->blocks, sample->site.address);
	}
	return bytes;
}

/* Combines collector->rows, whose sources are in function or, if it is NULL, unknown, and moves them to the
 * part's edges. Returns false if out of memory. */
static bool flush_rows(struct edge_collector *collector, const struct bm_function *function,
		       bool is_fall_through)
{
	const struct bm_bolt_profile *profile = collector->profile;
	bm_bolt_edges *edges = &collector->part->edges;
	bool ok = true;

	bm_rows_combine(&collector->rows, 1);
	bm_vec_each(row, &collector->rows)
		ok = ok && (is_fall_through ? bm_bolt_add_fall_through : bm_bolt_add_branch)(
				   &profile->disasm, &profile->bat, function, row, edges);
	collector->rows.count = 0;
	return ok;
}

static bool collect_function(struct edge_collector *collector, const struct bm_function *function)
{
	const struct bm_bolt_profile *profile = collector->profile;
	struct bm_bolt_part *part = collector->part;
	const uint8_t *byte_flags = bm_disasm_get_body(&profile->disasm, function)->byte_flags;
	struct bm_function_density density = {};
	size_t first_edge = part->edges.count;

	if ((byte_flags && !bm_bolt_blocks_build(&collector->blocks, &profile->disasm, function)) ||
	    !bm_rows_reserve(&collector->rows,
			     collector->blocks.count +
				     bm_function_get_rows(function, &profile->counts.branches).count +
				     bm_function_get_rows(function, &profile->counts.not_taken).count +
				     bm_function_get_rows(function, &profile->counts.samples).count))
		return false;
	add_branches(collector, function);
	density.density = (add_ranges(collector, function) + add_samples(collector, function)) /
			  (double)(function->end - function->start);

	/* With a table, fall-throughs are translated differently from branches, so they are not combined. */
	bool has_table = bm_bat_find_table(&profile->bat, function->start);

	if (has_table && !flush_rows(collector, function, false))
		return false;
	if (byte_flags)
		bm_bolt_blocks_append_edges(&collector->blocks, &collector->rows);
	if (!flush_rows(collector, function, has_table))
		return false;
	for (size_t i = first_edge; i < part->edges.count; i++)
		density.weight += (double)part->edges.items[i].count;
	return function->is_stub || !(density.weight || density.density) ||
	       bm_vec_push(&part->stats.functions, density);
}

/* Collects the branches into a function whose source is in no function. */
static bool collect_unknown_sources(struct edge_collector *collector)
{
	const struct bm_bolt_profile *profile = collector->profile;
	const struct bm_function *function = nullptr;

	bm_vec_each(row, &profile->counts.branches) {
		if ((function = find_function(profile, function, row->branch.source)) ||
		    !find_function(profile, nullptr, row->branch.target))
			continue;
		if (!bm_rows_reserve(&collector->rows, 1))
			return false;
		bm_append_row(&collector->rows, .trace = { 0, row->branch.target, 0 }, .count = row->count,
			      .mispredictions = row->mispredictions);
	}
	return flush_rows(collector, nullptr, false);
}

static int collect_part(void *context, size_t index, struct bm_error *err)
{
	const struct bm_bolt_profile *profile = context;
	struct bm_bolt_part part = {};
	struct edge_collector collector = { .profile = profile, .part = &part };
	size_t first = index * FUNCTIONS_PER_PART;
	bool ok = first < profile->functions.count || collect_unknown_sources(&collector);

	for (size_t i = first; ok && i < MIN(first + FUNCTIONS_PER_PART, profile->functions.count); i++)
		ok = collect_function(&collector, profile->functions.items[i]);
	part.stats.line_count = part.edges.count;
	profile->parts[index] = part;
	bm_vec_free(&collector.blocks);
	bm_rows_free(&collector.rows);
	return ok ? 0 : bm_fail_memory(err);
}

static int collect_parts(struct bm_bolt_profile *profile, struct bm_error *err)
{
	size_t count = howmany(profile->functions.count, FUNCTIONS_PER_PART) + 1;

	profile->parts = calloc(count, sizeof(*profile->parts));
	if (!profile->parts)
		return bm_fail_memory(err);
	profile->part_count = count;

	int rc = bm_parallel_try_for(profile->binary->threads, count, collect_part, profile, err);

	for (size_t i = 0; !rc && i < count; i++)
		if (!bm_mismatch_merge_stats(&profile->stats, &profile->parts[i].stats))
			rc = bm_fail_memory(err);
	return rc;
}

/* An inferred jump to a fragment without counts has an external target. In BOLT's input, that jump is an edge
 * within one function, so it needs its real target. */
static void resolve_fragment_jumps(struct bm_bolt_profile *profile)
{
	const struct bm_function *function = nullptr;

	bm_vec_each(row, &profile->counts.branches) {
		if (row->branch.target || !(function = find_function(profile, function, row->branch.source)))
			continue;

		const struct bm_bat_table *table = bm_bat_find_table(&profile->bat, function->start);

		if (!table)
			continue;

		struct bm_insn insn = bm_disasm_get_insn(&profile->disasm, function, row->branch.source);
		const struct bm_function *fragment =
			insn.is_direct ? find_function(profile, function, insn.operand) : nullptr;
		const struct bm_bat_table *other =
			fragment ? bm_bat_find_table(&profile->bat, fragment->start) : nullptr;

		if (other && other != table && other->hot_address == table->hot_address)
			row->branch.target = insn.operand;
	}
}

/* Task 0 decodes the code; task 1 numbers the local symbols. */
static int run_prepare_task(void *context, size_t task, struct bm_error *err)
{
	struct bm_bolt_profile *profile = context;

	if (task)
		return bm_bolt_names_init(&profile->names, &profile->disasm, &profile->bat)
			       ? 0
			       : bm_fail_memory(err);
	bm_disasm_request_rows(&profile->disasm, &profile->counts.branches);
	bm_disasm_request_rows(&profile->disasm, &profile->counts.not_taken);
	bm_disasm_request_rows(&profile->disasm, &profile->counts.ranges);
	bm_disasm_request_rows(&profile->disasm, &profile->counts.samples);
	return bm_disasm_find_jump_targets(&profile->disasm, profile->binary->threads, err);
}

static int prepare_functions(struct bm_bolt_profile *profile, struct bm_error *err)
{
	int rc = bm_disasm_open(&profile->disasm, profile->binary->file, &profile->counts.functions, err);

	rc = rc ?: bm_parallel_try_for(profile->binary->threads, 2, run_prepare_task, profile, err);

	if (rc)
		return rc;
	label_sampled_targets(profile);
	resolve_fragment_jumps(profile);
	bm_bolt_label_input_blocks(&profile->disasm, &profile->bat);
	bm_vec_each(function, &profile->disasm.functions) {
		profile->stats.function_count += !function->is_stub;
		if (bm_disasm_get_body(&profile->disasm, function)->is_requested &&
		    !bm_vec_push(&profile->functions, function))
			return bm_fail_memory(err);
	}
	return 0;
}

static void warn_if_undecoded(const struct bm_bolt_profile *profile)
{
	const struct bm_function *example = nullptr;
	size_t count = 0;

	bm_vec_each(function, &profile->functions)
		if (!(*function)->is_stub && !bm_disasm_get_body(&profile->disasm, *function)->byte_flags &&
		    bm_function_get_rows(*function, &profile->counts.ranges).count && !count++)
			example = *function;
	if (example)
		bm_warn(profile->binary->logger,
			"%s: %zu functions, such as %s, contain undecodable instructions, so their fall-throughs are skipped; "
			"with -f bolt-preagg, LLVM's perf2bolt --pa decodes them itself",
			profile->binary->file->path, count, example->name ?: "one without a symbol");
}

static void warn_if_unnamed(const struct bm_bolt_profile *profile)
{
	size_t count = 0;

	bm_vec_each(function, &profile->functions)
		count += bm_bolt_has_lost_name(&profile->bat, *function);
	if (count)
		bm_warn(profile->binary->logger,
			"%s: %zu sampled functions that BOLT moved have no symbol, so their counts are skipped; "
			"link the original binary without discarding local symbols",
			profile->binary->file->path, count);
}

int bm_bolt_profile_decode(struct bm_bolt_profile *profile, const struct bm_binary_profile *binary,
			   struct bm_error *err)
{
	const struct bm_elf *file = binary->file;

	*profile = (struct bm_bolt_profile){ .binary = binary };
	if (bm_elf_is_stripped(file->debug ?: file))
		return bm_fail(
			err, -ENODATA,
			"%s: it is stripped, and BOLT's profiles name functions by their symbols; specify the unstripped binary",
			file->path);

	int rc = bm_bat_read(&profile->bat, file, err);

	rc = rc ?: bm_branch_counts_read(binary, binary->uses_ip_samples, &profile->counts, err);
	rc = rc ?: prepare_functions(profile, err);
	if (rc)
		bm_bolt_profile_free(profile);
	return rc;
}

void bm_bolt_profile_extend_ranges(struct bm_bolt_profile *profile)
{
	const struct bm_function *function = nullptr;

	bm_vec_each(row, &profile->counts.ranges) {
		function = find_function(profile, function, row->range.start);

		const uint8_t *flags = bm_disasm_get_flags(&profile->disasm, function, row->range.start);

		if (flags && *flags & BM_BYTE_LABEL && bm_bat_find_table(&profile->bat, function->start))
			row->range.start = bm_bolt_extend_range(
				function, bm_disasm_get_body(&profile->disasm, function)->byte_flags,
				row->range.start, get_range_origin(profile, function, row->range.source));
	}
}

int bm_bolt_profile_read(struct bm_bolt_profile *profile, const struct bm_binary_profile *binary,
			 struct bm_error *err)
{
	int rc = bm_bolt_profile_decode(profile, binary, err) ?: collect_parts(profile, err);

	rc = rc ?: bm_mismatch_check_stats(&profile->stats, binary, err);
	if (!rc && !profile->stats.line_count)
		rc = bm_fail(err, -ENODATA, "%s: none of its samples is in a function", binary->file->path);
	if (rc) {
		bm_bolt_profile_free(profile);
		return rc;
	}
	warn_if_undecoded(profile);
	warn_if_unnamed(profile);
	return 0;
}

void bm_bolt_profile_free(struct bm_bolt_profile *profile)
{
	for (size_t i = 0; i < profile->part_count; i++) {
		bm_vec_free(&profile->parts[i].edges);
		bm_vec_free(&profile->parts[i].stats.functions);
	}
	free(profile->parts);
	bm_vec_free(&profile->stats.functions);
	bm_vec_free(&profile->functions);
	bm_bolt_names_free(&profile->names);
	bm_disasm_close(&profile->disasm);
	bm_branch_counts_free(&profile->counts);
	bm_bat_free(&profile->bat);
	*profile = (struct bm_bolt_profile){};
}
