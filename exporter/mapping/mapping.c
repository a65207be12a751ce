#include "exporter/mapping/mapping.h"

#include "common/parallel.h"
#include "common/perf_records.h"
#include "exporter/dwarf/sections.h"
#include "exporter/mapping/context_translation.h"
#include "exporter/mapping/function_selection.h"
#include "exporter/mapping/pairing.h"
#include "exporter/mapping/row_translation.h"
#include "exporter/profile/branch_counts.h"
#include "exporter/profile/call_contexts.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

/* A build is the target's program if this share of its counts is matched, or this share is in functions,
 * other than main, whose names the target has. */
constexpr double MATCHED_SHARE_MIN = 0.4;
constexpr double NAMED_SHARE_MIN = 0.5;

constexpr int SHARE_ITERATION_COUNT = 4;
/* What a function keeps of its counts if the target has inlined all its profiled calls. */
constexpr double SHARE_MIN = 0.001;

struct build_mapper {
	const struct bm_binary_profile *profiled;
	struct bm_branch_counts rows;
	struct bm_build build;
	struct bm_build *builds[BM_SIDE_COUNT];
	bool uses_samples, has_contexts;

	/* One for each fragment of build. */
	struct bm_match_counts *counts;
	double *shares;

	BM_VEC(struct bm_function_mapping) mappings;
	atomic_size_t next_mapping;
};

void bm_mapping_result_free(struct bm_mapping_result *result)
{
	bm_vec_each(function, &result->functions)
		free(function->name);
	bm_vec_free(&result->functions);
	*result = (struct bm_mapping_result){};
}

static int open_target(void *context, size_t task, struct bm_error *err)
{
	struct bm_build_mapping *mapping = context;
	const struct bm_elf *file = mapping->binary.file;

	if (task) {
		mapping->profile->binaries.items[1].code_id = bm_elf_compute_code_id(file);
		return 0;
	}
	return bm_functions_read(file, &mapping->functions, err)
		       ?: bm_build_open(&mapping->build, file, &mapping->functions, mapping->binary.threads,
					err);
}

int bm_mapping_open(struct bm_build_mapping *mapping, const struct bm_elf *file, unsigned threads,
		    struct bm_error *err)
{
	struct bm_binary_stats stats = {};
	char path[PATH_MAX];

	*mapping =
		(struct bm_build_mapping){ bm_profile_new(), .binary = { .file = file, .threads = threads } };
	if (!mapping->profile)
		return bm_fail_memory(err);
	mapping->binary.profile = mapping->profile;
	/* The counts are complete and aggregated, whatever produced them. */
	mapping->profile->sources = 1u << BM_SOURCE_TEXT;

	struct bm_binary binary = { realpath(file->path, path) ?: file->path, .build_id = file->build_id };
	int rc = bm_profile_add_binary(mapping->profile, &binary, &stats.number, err);

	stats.binary = &mapping->profile->binaries.items[stats.number];
	if (!rc && !bm_vec_push(&mapping->matches, stats))
		rc = bm_fail_memory(err);
	rc = rc ?: bm_binary_profile_bind(&mapping->binary, &mapping->matches, err);
	rc = rc ?: bm_parallel_try_for(threads, 2, open_target, mapping, err);
	if (rc)
		bm_mapping_close(mapping);
	return rc;
}

void bm_mapping_close(struct bm_build_mapping *mapping)
{
	bm_build_close(&mapping->build);
	bm_functions_free(&mapping->functions);
	bm_binary_profile_free(&mapping->binary);
	bm_vec_free(&mapping->matches);
	bm_profile_free(mapping->profile);
	*mapping = (struct bm_build_mapping){};
}

static int read_counts(struct build_mapper *mapper, struct bm_error *err)
{
	const struct bm_binary_profile *profiled = mapper->profiled;
	struct bm_measurements *measured = &mapper->build.measured;
	struct bm_rows accesses = {};
	int rc = bm_branch_counts_read(profiled, profiled->uses_ip_samples, &mapper->rows, err);

	rc = rc
		     ?: bm_build_open(&mapper->build, profiled->file, &mapper->rows.functions,
				      profiled->threads, err);
	rc = rc ?: bm_binary_read_rows(profiled, BM_IPS, nullptr, nullptr, &measured->samples, err);
	rc = rc ?: bm_binary_read_rows(profiled, BM_ACCESSES, nullptr, nullptr, &accesses, err);
	if (rc)
		return rc;
	measured->branches = mapper->rows.branches;
	measured->ranges = mapper->rows.ranges;
	mapper->uses_samples = mapper->rows.samples.count;
	mapper->has_contexts = bm_binary_has_contexts(profiled);
	mapper->counts = calloc(mapper->build.disasm.functions.count + 1, sizeof(*mapper->counts));
	mapper->shares = calloc(mapper->build.disasm.functions.count + 1, sizeof(*mapper->shares));
	if (!mapper->counts || !mapper->shares || !bm_rows_merge(&measured->samples, &accesses, false) ||
	    !bm_measurements_index_incoming(measured, &mapper->build.disasm, profiled->threads))
		rc = bm_fail_memory(err);
	bm_rows_free(&accesses);
	return rc;
}

static int read_lines(struct build_mapper *mapper, struct bm_error *err)
{
	int rc = 0;

	bm_rows_free(&mapper->builds[BM_TARGET]->lines);
	if (bm_dwarf_find_file(mapper->profiled->file) &&
	    bm_dwarf_find_file(mapper->builds[BM_TARGET]->disasm.file))
		for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++)
			rc = rc ?: bm_build_read_lines(mapper->builds[side], mapper->profiled->threads, err);
	return rc;
}

static int run_worker(void *context, size_t, struct bm_error *err)
{
	struct build_mapper *mapper = context;
	struct bm_function_mapper function_mapper;
	bool ok = true;

	bm_function_mapper_init(&function_mapper, mapper->builds, mapper->uses_samples);
	function_mapper.maps_calls = mapper->has_contexts;
	for (size_t i; ok && (i = mapper->next_mapping++) < mapper->mappings.count;)
		ok = bm_function_mapper_run(&function_mapper, &mapper->mappings.items[i]);
	bm_function_mapper_free(&function_mapper);
	return ok ? 0 : bm_fail_memory(err);
}

static int map_changed_functions(struct build_mapper *mapper, struct bm_error *err)
{
	const struct bm_build *build = &mapper->build;
	unsigned threads = mapper->profiled->threads;

	for (uint32_t i = 0; i < build->disasm.functions.count; i++) {
		const struct bm_fragment *function = &build->fragments[i];

		if (function->is_selected && function->pair != BM_NO_INDEX && !function->is_identical &&
		    bm_node_graph_accepts(build, i) &&
		    bm_node_graph_accepts(mapper->builds[BM_TARGET], function->pair) &&
		    !bm_vec_push(&mapper->mappings, (struct bm_function_mapping){ .root = i }))
			return bm_fail_memory(err);
	}
	return bm_parallel_try_for(threads, MIN(bm_get_thread_count(threads), mapper->mappings.count),
				   run_worker, mapper, err);
}

/* A function loses the counts of the calls that were expanded in other functions. Those functions may in turn
 * have lost some of theirs, so the shares are a fixed point. */
static bool compute_shares(struct build_mapper *mapper)
{
	size_t count = mapper->build.disasm.functions.count;
	double *losses = calloc(count + 1, sizeof(*losses));

	if (!losses)
		return false;
	for (int iteration = 0; iteration <= SHARE_ITERATION_COUNT; iteration++) {
		for (size_t i = 0; i < count; i++) {
			mapper->shares[i] = MAX(1 - losses[i], SHARE_MIN);
			losses[i] = 0;
		}
		bm_vec_each(mapping, &mapper->mappings)
			for (size_t c = 1; c < mapping->contributions.count; c++)
				losses[mapping->contributions.items[c].function] +=
					mapping->contributions.items[c].scale * mapper->shares[mapping->root];
	}
	free(losses);
	return true;
}

static void count_matches(struct build_mapper *mapper, struct bm_match_counts *sum)
{
	bm_vec_each(mapping, &mapper->mappings) {
		bm_vec_each(contribution, &mapping->contributions) {
			double scale = contribution->scale * mapper->shares[mapping->root];

			mapper->counts[contribution->function].exact += contribution->exact * scale;
			mapper->counts[contribution->function].approximate +=
				contribution->approximate * scale;
		}
	}
	for (size_t i = 0; i < mapper->build.disasm.functions.count; i++) {
		struct bm_match_counts *counts = &mapper->counts[i];

		counts->exact +=
			mapper->build.fragments[i].is_identical ? counts->total * mapper->shares[i] : 0;
		counts->exact = MIN(counts->exact, counts->total);
		counts->approximate = MIN(counts->approximate, counts->total - counts->exact);
		sum->exact += counts->exact;
		sum->approximate += counts->approximate;
	}
}

static int check_relation(const struct build_mapper *mapper, const struct bm_match_counts *sum,
			  struct bm_error *err)
{
	double named_count = 0;

	for (uint32_t i = 0; i < mapper->build.disasm.functions.count; i++) {
		const struct bm_function *entry = bm_build_get_fragment(&mapper->build, i);
		const struct bm_fragment *function = &mapper->build.fragments[i];

		if (function->pair != BM_NO_INDEX &&
		    function->short_name == mapper->builds[BM_TARGET]->fragments[function->pair].short_name &&
		    entry->name && !entry->is_stub && strcmp(entry->name, "main") != 0)
			named_count += mapper->counts[i].total;
	}
	if (sum->exact + sum->approximate >= MATCHED_SHARE_MIN * sum->total ||
	    named_count >= NAMED_SHARE_MIN * sum->total)
		return 0;
	return bm_fail(
		err, -ESTALE,
		"%s is not a build of the same program as %s: only %.0f%% of the counts match its code",
		mapper->builds[BM_TARGET]->disasm.file->path, mapper->profiled->file->path,
		floor(100 * (sum->exact + sum->approximate) / sum->total));
}

static bool list_unmatched(const struct build_mapper *mapper, struct bm_mapping_result *result)
{
	for (uint32_t i = 0; i < mapper->build.disasm.functions.count; i++) {
		const struct bm_function *entry = bm_build_get_fragment(&mapper->build, i);
		struct bm_unmatched_function function = { nullptr,
							  bm_match_counts_get_unmatched(&mapper->counts[i]),
							  mapper->build.fragments[i].pair != BM_NO_INDEX };

		if (function.unmatched_count < 0.5)
			continue;
		if (!bm_vec_reserve(&result->functions, 1) ||
		    (entry->name ? !(function.name = strdup(entry->name))
				 : asprintf(&function.name, "0x%" PRIx64, entry->start) < 0))
			return false;
		result->functions.items[result->functions.count++] = function;
	}
	return true;
}

static int run_mapper(struct build_mapper *mapper, struct bm_build_mapping *mapping,
		      struct bm_mapping_result *result, struct bm_error *err)
{
	unsigned threads = mapper->profiled->threads;
	int rc = read_counts(mapper, err);

	if (rc)
		return rc;
	result->uses_samples = mapper->uses_samples;
	result->counts.total =
		bm_mapping_select_functions(&mapper->build, mapper->uses_samples, mapper->counts, threads);
	rc = bm_pairing_run(mapper->builds, threads, err);
	rc = rc ?: read_lines(mapper, err) ?: map_changed_functions(mapper, err);
	if (rc || !compute_shares(mapper))
		return rc ?: bm_fail_memory(err);
	count_matches(mapper, &result->counts);
	if (!list_unmatched(mapper, result))
		return bm_fail_memory(err);

	struct bm_row_translation translation = { mapper->profiled,	  mapper->builds,
						  mapper->mappings.items, mapper->mappings.count,
						  mapper->shares,	  &mapping->binary,
						  mapping->profile };

	rc = check_relation(mapper, &result->counts, err) ?: bm_rows_translate(&translation, err);
	return rc || !mapper->has_contexts ? rc : bm_contexts_translate(&translation, err);
}

int bm_mapping_add(struct bm_build_mapping *mapping, const struct bm_binary_profile *profiled,
		   struct bm_mapping_result *result, struct bm_error *err)
{
	struct build_mapper mapper = { .profiled = profiled, .builds = { &mapper.build, &mapping->build } };

	if (profiled->file->header.e_machine != mapping->binary.file->header.e_machine)
		return bm_fail(err, -ESTALE, "%s is for another architecture than %s",
			       mapping->binary.file->path, profiled->file->path);

	int rc = run_mapper(&mapper, mapping, result, err);

	bm_vec_each(function, &mapper.mappings)
		bm_function_mapping_free(function);
	bm_vec_free(&mapper.mappings);
	free(mapper.counts);
	free(mapper.shares);
	bm_rows_free(&mapper.build.measured.incoming);
	bm_rows_free(&mapper.build.measured.samples);
	bm_build_close(&mapper.build);
	bm_branch_counts_free(&mapper.rows);
	return rc;
}
