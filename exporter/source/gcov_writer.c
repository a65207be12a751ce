/* GCC's AutoFDO profile. Each GCC release reads one file version and rejects all others. */
#include "common/util.h"
#include "exporter/profile/counting.h"
#include "exporter/profile/format.h"
#include "exporter/source/profile_builder.h"

#include <endian.h>

#define MAGIC 0x67636461U
#define TAG_SUMMARY 0xa8000000U
#define TAG_NAMES 0xaa000000U
#define TAG_FUNCTIONS 0xac000000U
#define TAG_MODULES 0xae000000U
#define TAG_WORKING_SETS 0xaf000000U
#define NO_FILE UINT32_MAX

constexpr int HIST_TYPE_CALL_TARGET = 7; /* the type of a value profile */
/* GCC's counts are signed, have at most 61 bits, and are summed and multiplied. */
constexpr int TOTAL_BITS = 50;
constexpr int CUTOFF_SCALE = 1000000;
constexpr int WORKING_SET_COUNT = 128;
/* The first GCC major versions with each behavior. */
constexpr int GCC_READS_VERSION_2 = 12;
constexpr int GCC_READS_DISCRIMINATORS = 13;
constexpr int GCC_READS_VERSION_3 = 16;
constexpr int GCC_KEEPS_DOTS = 16;

struct gcov_writer {
	struct bm_source_profile profile;
	unsigned gcc, version;
	BM_VEC(struct bm_row) functions; /* the top-level functions to write */
	struct bm_rows histogram;	 /* key[0] is a line count; count is the number of lines with it */
	uint64_t total;			 /* sum of the line counts */
	FILE *out;
};

/* The range of GCC major versions that reads each file version. */
static const struct {
	unsigned first, last;
} gcc_ranges[BM_GCOV_VERSION_MAX + 1] = {
	[1] = { BM_GCC_VERSION_MIN, GCC_READS_VERSION_2 - 1 },
	[2] = { GCC_READS_VERSION_2, GCC_READS_VERSION_3 - 1 },
	[3] = { GCC_READS_VERSION_3, UINT32_MAX },
};

static int select_version(struct gcov_writer *writer, const struct bm_binary_profile *binary,
			  struct bm_error *err)
{
	writer->gcc = binary->gcc_version ?: writer->profile.gcc;
	writer->version = binary->gcov_version;
	if (writer->version)
		writer->gcc = MIN(MAX(writer->gcc, gcc_ranges[writer->version].first),
				  gcc_ranges[writer->version].last);
	if (!writer->gcc)
		return bm_fail(
			err, -ENODATA,
			"%s: no sampled code was built by GCC; specify the GCC that will read the profile "
			"with --gcc VERSION (create_gcov: --gcov_version), or write -f llvm for clang",
			binary->file->path);
	for (writer->version = 1; writer->gcc > gcc_ranges[writer->version].last;)
		writer->version++;
	return 0;
}

/* Returns location with the line offset in bits 16-31 and the discriminator in bits 0-15. */
static uint32_t pack_location(uint64_t location)
{
	return bm_source_get_offset(location) << 16 | (uint16_t)location;
}

/* A GCC that ignores discriminators keeps the last count of a line, which may be its lowest. So merge them
 * into the maximum. */
static void fold_discriminators(struct bm_source_profile *profile, unsigned threads)
{
	struct bm_rows *lines = &profile->lines;
	size_t kept = 0;

	bm_vec_each(line, lines) {
		line->line.location &= ~(uint64_t)UINT32_MAX;
		if (kept && bm_row_has_same_key(&lines->items[kept - 1], line))
			lines->items[kept - 1].count = MAX(lines->items[kept - 1].count, line->count);
		else
			lines->items[kept++] = *line;
	}
	lines->count = kept;
	bm_vec_each(target, &profile->targets)
		target->line.location &= ~(uint64_t)UINT32_MAX;
	bm_rows_combine(&profile->targets, threads);
}

/* GCC before 16 truncates names at the first dot, and would apply one profile to both "f" and "f._omp_fn.0".
 * Without a profile it estimates each. */
static bool has_ambiguous_base_name(const struct bm_source_profile *profile, size_t index)
{
	const char *name = profile->names.items[index].text,
		   *next = index + 1 < profile->names.count ? profile->names.items[index + 1].text : "";

	return strchr(name, '.') || (bm_starts_with(next, name) && next[strlen(name)] == '.');
}

static int select_functions(struct gcov_writer *writer, const struct bm_binary_profile *binary,
			    struct bm_error *err)
{
	struct bm_rows functions = bm_source_get_functions(&writer->profile);

	bm_vec_each(function, &functions)
		if ((writer->gcc >= GCC_KEEPS_DOTS ||
		     !has_ambiguous_base_name(&writer->profile, function->instance.name)) &&
		    !bm_vec_push(&writer->functions, *function))
			return bm_fail_memory(err);
	if (!writer->functions.count)
		return bm_fail(
			err, -ENODATA,
			"%s: the profile would be empty: only outlined functions, such as OpenMP regions, were sampled, which need GCC %d",
			binary->file->path, GCC_KEEPS_DOTS);
	if (writer->functions.count < functions.count)
		bm_warn(binary->logger,
			"%s: skipped %zu functions: GCC before %d truncates names at a dot, and so confuses outlined functions, such as OpenMP regions, with their enclosing functions",
			binary->file->path, functions.count - writer->functions.count, GCC_KEEPS_DOTS);
	return 0;
}

/* Returns the count of the first location of instance, descending into a call inlined there. */
static uint64_t get_first_count(const struct bm_source_profile *profile, const struct bm_row *instance)
{
	uint64_t id = bm_source_get_id(profile, instance);
	struct bm_rows lines = bm_source_get_rows(&profile->lines, id),
		       calls = bm_source_get_rows(&profile->instances, id);

	if (calls.count && (!lines.count || calls.items->instance.location < lines.items->line.location))
		return get_first_count(profile, calls.items);
	return lines.count ? lines.items->count : 0;
}

/* GCC treats a function with entry count 0 as never executed, regardless of its line counts. */
static void estimate_entry_counts(struct bm_source_profile *profile)
{
	struct bm_rows functions = bm_source_get_functions(profile);

	bm_vec_each(function, &functions)
		if (!function->entry_count)
			function->entry_count =
				profile->has_ranges ? 1 : MAX(get_first_count(profile, function), 1);
}

static uint64_t scale_count(uint64_t count, unsigned shift)
{
	return count ? MAX(count >> shift, 1) : 0;
}

/* Shifts all counts right until their sum fits in TOTAL_BITS bits. */
static void scale_counts(struct bm_source_profile *profile)
{
	unsigned __int128 total = 0;
	unsigned shift = 0;

	bm_vec_each(line, &profile->lines)
		total += line->count;
	bm_vec_each(target, &profile->targets)
		total += target->count;
	bm_vec_each(instance, &profile->instances)
		total += instance->entry_count;
	while (total >> shift >> TOTAL_BITS)
		shift++;
	bm_vec_each(line, &profile->lines)
		line->count = scale_count(line->count, shift);
	bm_vec_each(target, &profile->targets)
		target->count = scale_count(target->count, shift);
	bm_vec_each(instance, &profile->instances)
		instance->entry_count = scale_count(instance->entry_count, shift);
}

/* Writes the low size bytes of value in little-endian order. */
static inline void write_uint(const struct gcov_writer *writer, uint64_t value, size_t size)
{
	fwrite_unlocked(&(uint64_t){ htole64(value) }, size, 1, writer->out);
}

#define write_u32(writer, value) write_uint(writer, value, sizeof(uint32_t))
#define write_u64(writer, value) write_uint(writer, value, sizeof(uint64_t))

static void write_string(const struct gcov_writer *writer, const char *text)
{
	static const char zeros[4];
	size_t length = strlen(text), padding = writer->version == 1 ? 4 - length % 4 : 1;

	write_u32(writer, writer->version == 1 ? (length + padding) / 4 : length + padding);
	fwrite_unlocked(text, 1, length, writer->out);
	fwrite_unlocked(zeros, 1, padding, writer->out);
}

/* Readers ignore the length that follows tag. */
static void write_section_header(const struct gcov_writer *writer, uint32_t tag)
{
	write_u32(writer, tag);
	write_u32(writer, 0);
}

/* Index 0 of the file's name table is the empty name. */
static uint64_t get_name_index(uint64_t name)
{
	return name + 1;
}

static bool build_histogram(struct gcov_writer *writer, unsigned threads)
{
	if (!bm_rows_init(&writer->histogram, writer->profile.lines.count))
		return false;
	bm_vec_each(line, &writer->profile.lines) {
		bm_append_row(&writer->histogram, .key = { line->count }, .count = 1);
		writer->total += line->count;
	}
	bm_rows_combine(&writer->histogram, threads);
	return true;
}

/* The lines with the highest counts. */
struct hottest_lines {
	size_t bin_count;
	uint64_t sum, line_count, min_count;
};

/* Adds histogram bins, highest count first, until set has numerator / denominator of the total. */
static void extend_hottest(const struct gcov_writer *writer, struct hottest_lines *set, uint64_t numerator,
			   uint64_t denominator)
{
	while (!set->line_count || set->sum < (unsigned __int128)writer->total * numerator / denominator) {
		const struct bm_row *bin =
			&writer->histogram.items[writer->histogram.count - ++set->bin_count];

		set->min_count = bin->key[0];
		set->sum += bin->key[0] * bin->count;
		set->line_count += bin->count;
	}
}

/* GCC 16 derives its hotness threshold from the summary. */
static void write_summary(const struct gcov_writer *writer)
{
	static const uint32_t cutoffs[] = { 10000,  100000, 200000, 300000, 400000, 500000, 600000, 700000,
					    800000, 900000, 950000, 990000, 999000, 999900, 999990, 999999 };
	struct hottest_lines set = {};
	uint64_t max_entry_count = 0;

	bm_vec_each(function, &writer->functions)
		max_entry_count = MAX(max_entry_count, function->entry_count);
	write_u32(writer, TAG_SUMMARY);
	write_u64(writer, writer->total);
	write_u64(writer, writer->histogram.items[writer->histogram.count - 1].key[0]);
	write_u64(writer, max_entry_count);
	write_u64(writer, writer->profile.lines.count);
	write_u64(writer, writer->functions.count);
	write_u64(writer, BM_COUNT(cutoffs));
	for (size_t i = 0; i < BM_COUNT(cutoffs); i++) {
		extend_hottest(writer, &set, cutoffs[i], CUTOFF_SCALE);
		write_u32(writer, cutoffs[i]);
		write_u64(writer, set.min_count);
		write_u64(writer, set.line_count);
	}
}

/* AutoFDO's tools reject a file without working sets. */
static void write_working_sets(const struct gcov_writer *writer)
{
	struct hottest_lines set = {};

	write_section_header(writer, TAG_WORKING_SETS);
	for (uint64_t i = 1; i <= WORKING_SET_COUNT; i++) {
		extend_hottest(writer, &set, i, WORKING_SET_COUNT);
		write_u32(writer, set.line_count);
		write_u64(writer, set.min_count);
	}
}

static int compare_by_text(const void *left, const void *right)
{
	return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* Writes files by base name, so that the next build can run in a different directory. */
static bool write_names(const struct gcov_writer *writer)
{
	BM_VEC(const char *) files = {};
	size_t count = 0;

	if (!bm_vec_reserve(&files, writer->profile.names.count))
		return false;
	bm_vec_each(name, &writer->profile.names)
		if (writer->version >= 3 && name->file)
			files.items[files.count++] = basename(name->file);
	bm_vec_sort(&files, compare_by_text);
	bm_vec_each(file, &files)
		if (!count || compare_by_text(file, &files.items[count - 1]))
			files.items[count++] = *file;
	write_section_header(writer, TAG_NAMES);
	if (writer->version >= 3)
		write_u32(writer, count);
	for (size_t i = 0; i < count; i++)
		write_string(writer, files.items[i]);
	write_u32(writer, writer->profile.names.count + 1);
	write_string(writer, "");
	if (writer->version >= 3)
		write_u32(writer, NO_FILE);
	bm_vec_each(name, &writer->profile.names) {
		const char *file = count && name->file ? basename(name->file) : nullptr;
		const char **match =
			file ? bsearch(&file, files.items, count, sizeof(file), compare_by_text) : nullptr;

		write_string(writer, name->text);
		if (writer->version >= 3)
			write_u32(writer, match ? (uint64_t)(match - files.items) : NO_FILE);
	}
	bm_vec_free(&files);
	return true;
}

static void write_instance(const struct gcov_writer *writer, const struct bm_source_profile *profile,
			   const struct bm_row *instance)
{
	uint64_t id = bm_source_get_id(profile, instance);
	struct bm_rows lines = bm_source_get_rows(&profile->lines, id),
		       targets = bm_source_get_rows(&profile->targets, id),
		       calls = bm_source_get_rows(&profile->instances, id);
	size_t next = 0;

	write_u32(writer, get_name_index(instance->instance.name));
	write_u32(writer, lines.count);
	write_u32(writer, calls.count);
	bm_vec_each(line, &lines) {
		size_t end = next;

		while (end < targets.count && targets.items[end].line.location == line->line.location)
			end++;
		write_u32(writer, pack_location(line->line.location));
		write_u32(writer, end - next);
		write_u64(writer, line->count);
		for (; next < end; next++) {
			write_u32(writer, HIST_TYPE_CALL_TARGET);
			write_u64(writer, get_name_index(targets.items[next].line.callee));
			write_u64(writer, targets.items[next].count);
		}
	}
	bm_vec_each(call, &calls) {
		write_u32(writer, pack_location(call->instance.location));
		write_instance(writer, profile, call);
	}
}

static bool write_profile(const struct gcov_writer *writer)
{
	write_u32(writer, MAGIC);
	write_u32(writer, writer->version);
	write_u32(writer, 0);
	if (writer->version >= 3)
		write_summary(writer);
	if (!write_names(writer))
		return false;
	write_section_header(writer, TAG_FUNCTIONS);
	write_u32(writer, writer->functions.count);
	bm_vec_each(function, &writer->functions) {
		struct bm_source_profile slice = bm_source_slice(&writer->profile, function);

		write_u64(writer, function->entry_count);
		if (writer->version >= 3)
			write_u64(writer, MIN(writer->profile.names.items[function->instance.name].first_time,
					      INT64_MAX));
		write_instance(writer, &slice, function);
	}
	write_section_header(writer, TAG_MODULES);
	write_u32(writer, 0);
	write_working_sets(writer);
	return true;
}

/* Only file version 3 has file names. Unless the user selects a version, it follows the GCC that built the
 * units. */
static unsigned get_min_file_gcc(const struct bm_binary_profile *binary)
{
	if (!binary->gcc_version && !binary->gcov_version)
		return GCC_READS_VERSION_3;
	return binary->gcc_version >= GCC_READS_VERSION_3 || binary->gcov_version >= 3 ? 0
										       : BM_SOURCE_NO_FILES;
}

int bm_gcov_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct gcov_writer writer = { .out = *out };
	int rc = bm_source_build(binary, BM_SOURCE_FOR_GCC, get_min_file_gcc(binary), &writer.profile, err)
			 ?: select_version(&writer, binary, err);

	if (!rc) {
		if (writer.gcc < GCC_READS_DISCRIMINATORS)
			fold_discriminators(&writer.profile, binary->threads);
		estimate_entry_counts(&writer.profile);
		scale_counts(&writer.profile);
		rc = select_functions(&writer, binary, err);
	}
	if (!rc && !(build_histogram(&writer, binary->threads) && write_profile(&writer)))
		rc = bm_fail_memory(err);
	if (!rc)
		bm_warn(binary->info_logger, "the profile has version %u, for GCC %u", writer.version,
			writer.gcc);
	bm_vec_free(&writer.functions);
	bm_rows_free(&writer.histogram);
	bm_source_free(&writer.profile);
	return rc;
}
