#include "exporter/source/profile_builder.h"

#include "common/parallel.h"
#include "exporter/source/thunks.h"
#include "exporter/source/unit_reader.h"

#include <inttypes.h>
#include <stdatomic.h>

/* To look up files, libdw retains 56 bytes for each line row until the handle is closed. */
constexpr int LINE_ROWS_PER_HANDLE = 100000;
constexpr int UNIT_WARNINGS_MAX = 5;
constexpr int GCC_VERSION_COUNT = 100;

#define DEBUG_FLAGS "-g (clang: -g -fdebug-info-for-profiling)"

struct profile_builder {
	struct bm_source_input input;
	BM_VEC(struct bm_unit_stats) units; /* of the units that have counts, sorted by offset */
	struct bm_thread_result *results;   /* one for each thread, and one for thunks */
	atomic_size_t next_unit;
	atomic_bool failed;
};

bool bm_source_is_flow_sensitive(const struct bm_elf *file)
{
	uint64_t address;

	return bm_symbols_find_address(file, "__llvm_fs_discriminator__", &address);
}

enum bm_source_encoding bm_source_detect_encoding(const struct bm_elf *file)
{
	if (bm_elf_has_section(file, ".pseudo_probe_desc") ||
	    (file->debug && bm_elf_has_section(file->debug, ".pseudo_probe_desc")))
		return BM_ENCODING_PROBES;
	return bm_source_is_flow_sensitive(file) ? BM_ENCODING_FLOW_SENSITIVE : BM_ENCODING_BASE;
}

static int check_binary(const struct bm_source_input *input, struct bm_error *err)
{
	const struct bm_elf *file = input->binary->file;

	if (input->dialect == BM_SOURCE_FOR_GCC && input->encoding != BM_ENCODING_BASE)
		return bm_fail(err, -ENODATA,
			       "%s: it was built with %s, which only LLVM can read; write -f llvm",
			       file->path,
			       input->encoding == BM_ENCODING_PROBES ? "pseudo probes"
								     : "flow-sensitive discriminators");
	if (!bm_dwarf_find_file(file))
		return bm_fail(
			err, -ENODATA,
			"%s: it has no debug information, and no debug file was found; install that, or build it with " DEBUG_FLAGS,
			file->path);
	return 0;
}

static bool select_units(struct profile_builder *builder)
{
	const struct bm_source_input *input = &builder->input;
	struct bm_rows weights;
	bool ok = bm_rows_init(&weights, input->units.ranges.count);

	bm_vec_each(range, &input->units.ranges)
		if (ok && bm_source_has_counts(input, range->start, range->end))
			bm_append_row(&weights, .key = { range->unit },
				      .count = bm_source_get_weight(input, range->start, range->end));
	bm_rows_combine(&weights, 1);
	bm_vec_each(unit, &weights)
		ok = ok && bm_vec_push(&builder->units,
				       (struct bm_unit_stats){ unit->key[0], .weight = unit->count });
	bm_rows_free(&weights);
	return ok;
}

static void run_unit_worker(void *context, size_t thread)
{
	struct profile_builder *builder = context;
	Dwarf *dwarf = nullptr;
	size_t line_row_count = 0;
	struct bm_error err;

	for (size_t i; !builder->failed && (i = builder->next_unit++) < builder->units.count;) {
		struct bm_unit_stats *stats = &builder->units.items[i];

		dwarf = dwarf ?: bm_dwarf_open(&builder->input.units.sections);

		int rc = dwarf ? bm_source_read_unit(&builder->results[thread], &builder->input, dwarf, stats,
						     &err)
			       : -ENOMEM;

		if (rc == -ENOMEM || (rc && !(stats->error = strdup(err.message))))
			builder->failed = true;
		if ((line_row_count += stats->line_row_count) > LINE_ROWS_PER_HANDLE) {
			bm_dwarf_close(dwarf);
			dwarf = nullptr;
			line_row_count = 0;
		}
	}
	bm_dwarf_close(dwarf);
}

static int read_units(struct profile_builder *builder, struct bm_source_profile *profile,
		      struct bm_error *err)
{
	unsigned threads = builder->input.binary->threads;

	if (!select_units(builder))
		return bm_fail_memory(err);

	size_t count = MIN(bm_get_thread_count(threads), builder->units.count);

	builder->results = calloc(count + 1, sizeof(*builder->results));
	if (!builder->results)
		return bm_fail_memory(err);
	bm_parallel_for(threads, count, run_unit_worker, builder);

	bool ok = !builder->failed &&
		  (builder->input.dialect != BM_SOURCE_FOR_GCC ||
		   bm_source_add_thunks(&builder->input, builder->results, count)) &&
		  bm_thread_results_merge(builder->results, count + 1, threads, profile);

	for (size_t i = 0; i <= count; i++)
		bm_thread_result_free(&builder->results[i]);
	free(builder->results);
	return ok ? 0 : bm_fail_memory(err);
}

/* Warns about the skipped units and returns their number. */
static size_t report_failures(const struct profile_builder *builder)
{
	const char *path = builder->input.binary->file->path;
	size_t failure_count = 0, unlisted_count = builder->input.units.unreadable_count;

	bm_vec_each(stats, &builder->units) {
		if (stats->error && failure_count++ >= UNIT_WARNINGS_MAX)
			unlisted_count++;
		else if (stats->error)
			bm_warn(builder->input.binary->logger,
				"%s: skipped the compile unit at offset 0x%" PRIx64 ": %s", path,
				stats->offset, stats->error);
	}
	if (unlisted_count)
		bm_warn(builder->input.binary->logger, "%s: skipped %zu%s unreadable compile units", path,
			unlisted_count, failure_count ? " more" : "");
	if (builder->input.units.skipped_bytes)
		bm_warn(builder->input.binary->logger,
			"%s: skipped the last %zu bytes of .debug_info: the length of a compile unit is corrupt",
			path, builder->input.units.skipped_bytes);
	return failure_count + builder->input.units.unreadable_count + !!builder->input.units.skipped_bytes;
}

static unsigned find_dominant_gcc(const struct profile_builder *builder)
{
	double weights[GCC_VERSION_COUNT] = {};
	unsigned best = 0;

	bm_vec_each(stats, &builder->units) {
		unsigned version = MIN(stats->gcc, GCC_VERSION_COUNT - 1);

		weights[version] += version ? (double)stats->attributed : 0;
		best = weights[version] > weights[best] ? version : best;
	}
	return best;
}

static int validate_profile(const struct profile_builder *builder, const struct bm_source_profile *profile,
			    struct bm_error *err)
{
	const struct bm_binary_profile *binary = builder->input.binary;
	const char *path = binary->file->path;
	double total = (double)bm_source_get_weight(&builder->input, 0, UINT64_MAX), attributed = 0,
	       without_line = 0;
	size_t failure_count = report_failures(builder);
	bool has_counts = profile->positions.count;

	bm_vec_each(stats, &builder->units) {
		attributed += (double)stats->attributed;
		without_line += (double)stats->without_line;
	}
	bm_vec_each(line, &profile->lines)
		has_counts |= line->count > 0;

	const char *cause =
		failure_count
			? "its debug information cannot be read; see the warnings above"
			: "no sample lies in a function with debug information; build the code that runs with " DEBUG_FLAGS;

	if (!has_counts)
		return bm_fail(err, -ENODATA, "%s: the profile would be empty: %s", path, cause);
	if (without_line > attributed / 2)
		return bm_fail(
			err, -ENODATA,
			"%s: its debug information has no declaration lines for functions; build it with " DEBUG_FLAGS,
			path);
	if (attributed < total / 2)
		bm_warn(binary->logger, "%s: %.0f%% of the counts have no debug information and are skipped",
			path, 100 * (1 - attributed / total));
	bm_warn(binary->info_logger,
		"%zu functions from %zu compile units hold %.1f%% of the binary's counts",
		bm_source_get_functions(profile).count, builder->units.count, 100 * attributed / total);
	return 0;
}

static void free_units(struct profile_builder *builder)
{
	bm_vec_each(stats, &builder->units)
		free(stats->error);
	bm_vec_free(&builder->units);
}

int bm_source_build(const struct bm_binary_profile *binary, enum bm_source_dialect dialect,
		    unsigned min_file_gcc, struct bm_source_profile *profile, struct bm_error *err)
{
	struct profile_builder builder = { .input = { .binary = binary,
						      .dialect = dialect,
						      .encoding = bm_source_detect_encoding(binary->file),
						      .min_file_gcc = min_file_gcc } };

	*profile = (struct bm_source_profile){};

	int rc = check_binary(&builder.input, err) ?: bm_source_input_read(&builder.input, err);

	rc = rc ?: read_units(&builder, profile, err);
	rc = rc ?: validate_profile(&builder, profile, err);
	profile->has_ranges = builder.input.counts.ranges.count;
	profile->gcc = find_dominant_gcc(&builder);
	free_units(&builder);
	bm_source_input_free(&builder.input);
	if (rc)
		bm_source_free(profile);
	return rc;
}

int bm_source_map_code(const struct bm_binary_profile *binary, const bm_functions *functions,
		       const struct bm_rows *ranges, struct bm_source_profile *profile, struct bm_error *err)
{
	struct profile_builder builder = { .input = { .binary = binary,
						      .encoding = bm_source_detect_encoding(binary->file),
						      .min_file_gcc = BM_SOURCE_NO_FILES,
						      .maps_code = true,
						      .counts.traces.functions = *functions,
						      .entries = *ranges } };
	struct bm_rows *steps = &builder.input.steps;

	*profile = (struct bm_source_profile){};
	if (!bm_rows_init(steps, 2 * ranges->count))
		return bm_fail_memory(err);
	bm_vec_each(range, ranges) {
		bm_append_row(steps, .key = { range->range.start }, .count = 1);
		bm_append_row(steps, .key = { range->range.end });
	}
	bm_rows_combine(steps, binary->threads);

	int rc = check_binary(&builder.input, err);

	rc = rc ?: bm_units_read(binary->file, binary->threads, &builder.input.units, err);
	rc = rc ?: read_units(&builder, profile, err);
	rc = rc ?: validate_profile(&builder, profile, err);
	free_units(&builder);
	bm_units_free(&builder.input.units);
	bm_rows_free(steps);
	if (rc)
		bm_source_free(profile);
	return rc;
}

/* Fills profile->frames if finds_frames, and otherwise profile->positions. Leaves profile empty if the debug
 * information is unreadable. Fails only with -ENOMEM. */
static int locate_steps(const struct bm_binary_profile *binary, const bm_functions *functions,
			const struct bm_rows *steps, bool finds_frames, struct bm_source_profile *profile,
			struct bm_error *err)
{
	struct profile_builder builder = { .input = { .binary = binary,
						      .min_file_gcc = finds_frames ? 0 : BM_SOURCE_NO_FILES,
						      .locates_code = true,
						      .finds_frames = finds_frames,
						      .counts.traces.functions = *functions,
						      .steps = *steps } };

	*profile = (struct bm_source_profile){};

	int rc = bm_units_read(binary->file, binary->threads, &builder.input.units, err)
			 ?: read_units(&builder, profile, err);

	if (!rc)
		report_failures(&builder);
	else if (rc != -ENOMEM)
		bm_warn(binary->logger, "skipped the debug information: %s", err->message);
	if (rc)
		bm_source_free(profile);
	free_units(&builder);
	bm_units_free(&builder.input.units);
	return rc == -ENOMEM ? rc : 0;
}

int bm_source_locate_code(const struct bm_elf *file, const bm_functions *functions,
			  const struct bm_rows *steps, unsigned threads, struct bm_rows *positions,
			  struct bm_error *err)
{
	struct bm_binary_profile binary = { .file = file, .threads = threads };
	struct bm_source_profile profile;
	int rc = locate_steps(&binary, functions, steps, false, &profile, err);

	*positions = profile.positions;
	profile.positions = (struct bm_rows){};
	bm_source_free(&profile);
	return rc;
}

int bm_source_find_frames(const struct bm_binary_profile *binary, const bm_functions *functions,
			  const struct bm_rows *addresses, struct bm_source_profile *profile,
			  struct bm_error *err)
{
	struct bm_rows steps;

	*profile = (struct bm_source_profile){};
	if (!bm_rows_init(&steps, 2 * addresses->count))
		return bm_fail_memory(err);
	bm_vec_each(row, addresses) {
		bm_append_row(&steps, .key = { row->site.address }, .count = 1);
		bm_append_row(&steps, .key = { row->site.address + 1 });
	}
	bm_rows_combine(&steps, binary->threads);

	int rc = locate_steps(binary, functions, &steps, true, profile, err);

	bm_rows_free(&steps);
	return rc;
}
