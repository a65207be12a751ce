/* BOLT's pre-aggregated text, in the B, F and f records that every version from 16 on reads. */
#include "common/util.h"
#include "exporter/bolt/bolt_profile.h"
#include "exporter/elf/functions.h"
#include "exporter/profile/branch_counts.h"
#include "exporter/profile/counting.h"
#include "exporter/profile/format.h"
#include "exporter/profile/parallel_writer.h"

/* Combines ranges with equal start and end. count gets those entered from the same function, and extra those
 * entered from another. */
static void classify_ranges(struct bm_rows *ranges, const bm_functions *functions)
{
	const struct bm_function *function = nullptr;
	struct bm_row *last = nullptr;
	size_t kept_count = 0;

	bm_vec_each(item, ranges) {
		const struct bm_row row = *item;

		function = bm_functions_find(functions, function, row.range.start);
		if (!last || last->range.start != row.range.start || last->range.end != row.range.end) {
			last = &ranges->items[kept_count++];
			*last = (struct bm_row){ .range = { row.range.start, row.range.end, 0 } };
		}

		bool is_internal = row.range.source == BM_ORIGIN_NONE ||
				   bm_function_contains(function, row.range.source);

		bm_add_count(is_internal ? &last->count : &last->extra, row.count);
	}
	ranges->count = kept_count;
}

/* BOLT reads counts as signed. */
static char *format_record(char *buffer, char type, const struct bm_row *row, size_t key_count,
			   uint64_t count, char separator)
{
	*buffer++ = type;
	*buffer++ = ' ';
	for (size_t i = 0; i < key_count; i++)
		buffer = bm_emit_hex(buffer, row->key[i], ' ');
	return bm_emit_decimal(buffer, MIN(count, INT64_MAX), separator);
}

static char *encode_branches(const struct bm_row *rows, size_t count, char *buffer)
{
	for (const struct bm_row *row = rows; row < rows + count; row++)
		buffer = bm_emit_decimal(format_record(buffer, 'B', row, 2, row->count, ' '),
					 MIN(row->mispredictions, INT64_MAX), '\n');
	return buffer;
}

static char *encode_ranges(const struct bm_row *rows, size_t count, char *buffer)
{
	for (const struct bm_row *row = rows; row < rows + count; row++) {
		if (row->count)
			buffer = format_record(buffer, 'F', row, 2, row->count, '\n');
		if (row->extra)
			buffer = format_record(buffer, 'f', row, 2, row->extra, '\n');
	}
	return buffer;
}

static char *encode_samples(const struct bm_row *rows, size_t count, char *buffer)
{
	for (const struct bm_row *row = rows; row < rows + count; row++)
		buffer = format_record(buffer, 'S', row, 1, row->count, '\n');
	return buffer;
}

static int write_branches(const struct bm_binary_profile *binary, struct bm_branch_counts *counts, FILE *out,
			  struct bm_error *err)
{
	if (bm_elf_is_stripped(binary->file))
		bm_warn(binary->logger, "%s is stripped, and BOLT requires its symbols", binary->file->path);
	/* BOLT reads a branch to the next instruction as a fall-through. That address is known without
	 * decoding only on AArch64. */
	if (binary->file->header.e_machine != EM_AARCH64)
		counts->not_taken.count = 0;
	bm_vec_each(row, &counts->not_taken)
		row->branch.target = row->branch.source + 4;
	if (!counts->branches.count && !counts->not_taken.count && !counts->ranges.count)
		return bm_fail(err, -ENODATA, "%s: no samples that BOLT can use", binary->file->path);
	classify_ranges(&counts->ranges, &counts->functions);

	int rc = bm_emit_rows(&counts->branches, encode_branches, binary->threads, out, err);

	rc = rc ?: bm_emit_rows(&counts->not_taken, encode_branches, binary->threads, out, err);
	return rc ?: bm_emit_rows(&counts->ranges, encode_ranges, binary->threads, out, err);
}

/* In a function with an address translation table, perf2bolt does not recognize an f record as a return, and
 * loses the fall-through from the call. Such ranges are therefore extended to the call. That is an
 * improvement only: this format must also work for a note or an architecture that only BOLT can decode. */
static int read_counts(struct bm_bolt_profile *profile, const struct bm_binary_profile *binary,
		       struct bm_error *err)
{
	if (bm_elf_has_section(binary->file, BM_BAT_SECTION)) {
		int rc = bm_bolt_profile_decode(profile, binary, err);

		if (!rc)
			bm_bolt_profile_extend_ranges(profile);
		if (rc != -EBADMSG && rc != -ENODATA)
			return rc;
	}
	return bm_branch_counts_read(binary, false, &profile->counts, err);
}

int bm_bolt_preagg_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct bm_bolt_profile profile = {};
	int rc = read_counts(&profile, binary, err);

	if (!rc && profile.counts.samples.count) {
		bm_warn(binary->logger,
			"%s has only IP samples, which need BOLT 22 and its -ba option; -f bolt-fdata works with every version",
			binary->file->path);
		bm_bolt_write_event(binary->profile->event, "E", *out);
		rc = bm_emit_rows(&profile.counts.samples, encode_samples, binary->threads, *out, err);
	} else if (!rc) {
		rc = write_branches(binary, &profile.counts, *out, err);
	}
	bm_bolt_profile_free(&profile);
	return rc;
}
