#include "exporter/profile/binary_profile.h"

#include "common/perf_records.h"
#include "common/profile/binary_name.h"
#include "common/profile/period_weights.h"
#include "exporter/elf/insn_decoder.h"

/* Branch stacks have a few addresses outside the code; a larger fraction indicates the wrong binary. */
constexpr double OUTLIER_FRACTION_MAX = 0.1;

/* An address from a text input that is this far from the binary is a run-time address in another object. */
constexpr uint64_t FOREIGN_DISTANCE = UINT64_C(1) << 30;

constexpr uint64_t AARCH64_INSN_SIZE = 4;

static bool add_mapping(bm_address_mappings *mappings, uint32_t number, uint64_t offset, uint64_t address,
			uint64_t size)
{
	return offset > BM_OFFSET_MASK || !size ||
	       bm_vec_push(mappings, (struct bm_address_mapping){ bm_make_location(number, offset), address,
								  MIN(size, BM_OFFSET_MASK - offset) });
}

/* base_address is the address that a kernel's offsets are relative to. */
static bool add_segment(bm_address_mappings *mappings, const struct bm_binary_stats *stats,
			const struct bm_segment *segment, uint64_t size, uint64_t base_address)
{
	uint64_t start = MAX(segment->address, base_address), end = bm_add_sat(segment->address, size);
	uint64_t offset = segment->offset;

	if (stats->binary->kind == BM_BINARY_KERNEL)
		offset = start - base_address;
	else if (stats->binary->kind == BM_BINARY_ADDRESSES)
		offset = bm_location_get_offset(start);
	return start >= end || add_mapping(mappings, stats->number, offset, start, end - start);
}

static int add_mappings(struct bm_binary_profile *binary, const struct bm_binary_stats *stats,
			struct bm_error *err)
{
	const struct bm_elf *file = binary->file;
	uint64_t base_address = 0;
	bool ok = true;
	GElf_Shdr text;
	const char *bracket = strchr(stats->binary->path, ']');
	const char *base_symbol = bracket && bracket[1] ? bracket + 1 : "_text";

	if (stats->binary->kind == BM_BINARY_KERNEL &&
	    !bm_symbols_find_address(file, base_symbol, &base_address))
		return bm_fail(err, -ESTALE,
			       "%s: kernel base symbol %s not found; specify a vmlinux with symbols",
			       file->path, base_symbol);
	/* AutoFDO text has file offsets for a module too. */
	if (file->header.e_type == ET_REL && bm_elf_find_section(file, 0, ".text", &text))
		ok = add_mapping(&binary->code_mappings, stats->number,
				 stats->binary->kind == BM_BINARY_USER ? text.sh_offset : 0, text.sh_addr,
				 text.sh_size);
	bm_vec_each(segment, &file->segments) {
		if (segment->is_code)
			ok &= add_segment(&binary->code_mappings, stats, segment, segment->size,
					  base_address);
		ok &= add_segment(&binary->load_mappings, stats, segment, segment->file_size, base_address);
	}
	/* Zero-filled ranges (.bss) are added last, because their offsets may overlap another segment's
	 * contents. */
	bm_vec_each(segment, &file->segments)
		if (segment->size > segment->file_size)
			ok &= add_segment(&binary->load_mappings, stats, segment, segment->size,
					  base_address);
	return ok ? 0 : bm_fail_memory(err);
}

static bool is_fall_through(const struct bm_binary_profile *binary, const struct bm_decoder *decoder,
			    const struct bm_row *row)
{
	if (row->trace.target != row->trace.source + AARCH64_INSN_SIZE ||
	    row->trace.range_end != BM_LOCATION_NONE)
		return false;

	uint64_t address = bm_binary_get_address(binary, row->trace.source);
	struct bm_insn insn;

	return bm_is_internal(address) && bm_insn_decode_at(decoder, binary->file, address, &insn) &&
	       insn.kind == BM_INSN_CONDITIONAL && insn.operand != address + AARCH64_INSN_SIZE;
}

/* BOLT's text formats encode a not-taken branch as a branch to the next instruction. If binary is AArch64 and
 * has a text input, moves those rows from BM_TRACES to BM_NOT_TAKEN and corrects binary->total. */
static int reclassify_fall_throughs(struct bm_binary_profile *binary, struct bm_error *err)
{
	struct bm_row_spans *traces = &binary->tables[BM_TRACES], *not_taken = &binary->tables[BM_NOT_TAKEN];
	struct bm_decoder decoder;
	size_t row_count = bm_spans_count_rows(traces), kept_count = 0, moved_count = 0;

	if (binary->file->header.e_machine != EM_AARCH64 ||
	    !(binary->profile->sources & 1u << BM_SOURCE_TEXT) || !bm_decoder_init(&decoder, binary->file))
		return 0;
	if (!bm_rows_init(&binary->reclassified, row_count))
		return bm_fail_memory(err);

	/* Traces fill rows from the start, and not-taken branches from the end. */
	struct bm_row *rows = binary->reclassified.items;

	for (const struct bm_row_span *span = traces->items; span < traces->items + traces->count; span++) {
		for (const struct bm_row *row = span->rows; row < span->rows + span->count; row++) {
			if (!is_fall_through(binary, &decoder, row)) {
				rows[kept_count++] = *row;
				continue;
			}
			rows[row_count - ++moved_count] = *row;
			rows[row_count - moved_count].trace.target = 0;
			binary->total.taken_branches -= MIN(binary->total.taken_branches, row->count);
			bm_add_count(&binary->total.not_taken_branches, row->count);
		}
	}
	*traces = (struct bm_row_spans){ { { rows, kept_count } }, 1 };
	not_taken->items[not_taken->count++] = (struct bm_row_span){ rows + kept_count, moved_count };
	return 0;
}

int bm_binary_profile_bind(struct bm_binary_profile *binary, const bm_binary_stats_vec *matches,
			   struct bm_error *err)
{
	int rc = 0;

	binary->matches = matches;
	bm_vec_each(stats, matches) {
		bm_binary_stats_add(&binary->total, stats);
		binary->in_kernel |= bm_is_kernel_kind(stats->binary->kind) ||
				     binary->file->header.e_type == ET_REL ||
				     bm_name_is_kernel(binary->file->path);
		rc = rc ?: add_mappings(binary, stats, err);
	}
	rc = rc ?: reclassify_fall_throughs(binary, err);
	if (rc)
		bm_binary_profile_free(binary);
	return rc;
}

double bm_binary_get_measured_fraction(const struct bm_binary_profile *binary)
{
	const struct bm_binary_stats *total = &binary->total;
	double branch_count = (double)total->taken_branches + (double)binary->inferred.branch_count;

	if (branch_count)
		return (double)bm_get_measured_branches(total) / branch_count;
	return total->ip_samples ? (double)bm_get_measured_samples(total) / (double)total->ip_samples : 1;
}

void bm_binary_profile_free(struct bm_binary_profile *binary)
{
	bm_vec_free(&binary->code_mappings);
	bm_vec_free(&binary->load_mappings);
	bm_rows_free(&binary->reclassified);
	free(binary->inferred.rows);
	if (binary->inferred.measured)
		bm_branch_counts_free(binary->inferred.measured);
	free(binary->inferred.measured);
	binary->inferred = (struct bm_inferred){};
}

uint64_t bm_get_location(const bm_address_mappings *mappings, uint64_t address)
{
	bm_vec_each(mapping, mappings)
		if (address - mapping->address < mapping->size)
			return mapping->location + (address - mapping->address);
	if (address == BM_ORIGIN_NONE)
		return BM_LOCATION_NONE;
	if (address == BM_ADDRESS_KERNEL)
		return BM_UNMAPPED_KERNEL;
	return address == BM_ORIGIN_EXTERNAL ? BM_LOCATION_EXTERNAL : BM_UNMAPPED;
}

void bm_binary_add_inferred(struct bm_binary_profile *binary, struct bm_row *rows, size_t row_count)
{
	struct bm_row_spans *spans = &binary->tables[BM_TRACES];

	for (struct bm_row *row = rows; row < rows + row_count; row++) {
		bool is_range = bm_is_internal(row->trace.range_end);

		bm_add_count(&binary->inferred.range_count, is_range ? row->count : 0);
		row->trace.source = bm_get_location(&binary->code_mappings, row->trace.source);
		row->trace.target = bm_get_location(&binary->code_mappings, row->trace.target);
		row->trace.range_end = is_range
					       ? bm_get_location(&binary->code_mappings, row->trace.range_end)
					       : BM_LOCATION_NONE;
	}
	spans->items[spans->count++] = (struct bm_row_span){ rows, row_count };
	binary->inferred.rows = rows;
}

/* The counts of the rows whose first key is in a matched binary, classified by the address of that key. */
struct address_stats {
	uint64_t internal_count, outlier_count, foreign_count;
	bool has_internal; /* at either end of a row */
};

static bool is_foreign(const struct bm_binary_profile *binary, uint64_t location)
{
	bm_vec_each(mapping, &binary->code_mappings)
		if (bm_location_get_binary(mapping->location) == bm_location_get_binary(location) &&
		    location + FOREIGN_DISTANCE - mapping->location < mapping->size + 2 * FOREIGN_DISTANCE)
			return false;
	return true;
}

static void count_external(const struct bm_binary_profile *binary, const struct bm_row *row,
			   struct address_stats *counts)
{
	bm_vec_each(stats, binary->matches) {
		if (stats->number != bm_location_get_binary(row->site.address))
			continue;
		if (stats->binary->kind == BM_BINARY_ADDRESSES && is_foreign(binary, row->site.address))
			bm_add_count(&counts->foreign_count, row->count);
		else
			bm_add_count(&counts->outlier_count, row->count);
	}
}

static int check_address_stats(const struct bm_binary_profile *binary, const struct address_stats *counts,
			       struct bm_error *err)
{
	double outlier_count = (double)counts->outlier_count;
	double outlier_fraction = outlier_count / MAX(outlier_count + (double)counts->internal_count, 1);

	if (counts->foreign_count && !counts->has_internal)
		return bm_fail(
			err, -ESTALE,
			"%s: wrong binary, or the input has run-time addresses: all are outside its executable segments",
			binary->file->path);
	/* A module's other sections and the kernel's generated code are legitimately outside the file's
	 * text. */
	if (outlier_fraction <= OUTLIER_FRACTION_MAX || (binary->in_kernel && counts->internal_count))
		return 0;
	return bm_fail(
		err, -ESTALE,
		"%s: wrong binary: %.0f%% of its samples are outside its executable segments; specify the profiled build",
		binary->file->path, 100 * outlier_fraction);
}

/* Sets *row to input with its locations translated to addresses. Returns whether it has an address in
 * binary. */
static bool translate_row(const struct bm_binary_profile *binary, enum bm_table table,
			  const struct bm_row *input, struct bm_row *row, struct address_stats *counts)
{
	*row = *input;
	for (size_t k = 0; k < BM_ROW_KEYS; k++)
		row->key[k] = bm_binary_get_address(binary, input->key[k]);
	if (table == BM_ACCESSES || table == BM_ACCESS_PERIODS)
		row->access.data = bm_binary_map_location(binary, &binary->load_mappings, input->access.data);
	if (table == BM_WALK_ENDS) {
		row->walk_end.reason = input->walk_end.reason;
		return bm_is_internal(row->walk_end.address);
	}
	if (bm_is_internal(row->site.address))
		bm_add_count(&counts->internal_count, row->count);
	else if (table == BM_TRACES && !bm_trace_has_branch(input))
		row->trace.source =
			input->trace.source == BM_LOCATION_NONE ? BM_ORIGIN_NONE : BM_ORIGIN_EXTERNAL;
	else
		count_external(binary, input, counts);

	bool is_relevant = bm_is_internal(MIN(row->key[0], row->key[1]));

	counts->has_internal |= is_relevant;
	return is_relevant;
}

int bm_binary_read_rows(const struct bm_binary_profile *binary, enum bm_table table, bm_row_filter *filter,
			const void *context, struct bm_rows *rows, struct bm_error *err)
{
	const struct bm_row_spans *spans = &binary->tables[table];
	struct address_stats counts = {};

	if (!bm_rows_init(rows, bm_spans_count_rows(spans)))
		return bm_fail_memory(err);
	for (const struct bm_row_span *span = spans->items; span < spans->items + spans->count; span++) {
		for (size_t i = 0; i < span->count; i++) {
			struct bm_row *row = &rows->items[rows->count];

			rows->count += translate_row(binary, table, &span->rows[i], row, &counts) &&
				       (!filter || filter(row, context));
		}
	}
	bm_rows_combine(rows, binary->threads);
	if (table == BM_IP_PERIODS || table == BM_ACCESS_PERIODS)
		return 0;

	struct bm_rows periods = {};
	int rc = check_address_stats(binary, &counts, err);

	if (!rc && (table == BM_IPS || table == BM_ACCESSES))
		rc = bm_binary_read_rows(binary, table == BM_IPS ? BM_IP_PERIODS : BM_ACCESS_PERIODS, filter,
					 context, &periods, err);
	if (rc)
		bm_rows_free(rows);
	else
		bm_periods_apply(rows, &periods);
	bm_rows_free(&periods);
	return rc;
}

void bm_branch_counts_free(struct bm_branch_counts *counts)
{
	bm_rows_free(&counts->branches);
	bm_rows_free(&counts->not_taken);
	bm_rows_free(&counts->ranges);
	bm_rows_free(&counts->samples);
	bm_functions_free(&counts->functions);
}
