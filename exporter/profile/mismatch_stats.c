#include "exporter/profile/mismatch_stats.h"

#include "exporter/elf/insn_decoder.h"
#include "exporter/elf/x86_extensions.h"

/* BOLT's own thresholds. */
constexpr double MISMATCH_WARNING_PERCENT = 5;
constexpr double MISMATCH_PERCENT_MAX = 10;
constexpr double DENSITY_MIN = 60;
constexpr double DENSITY_COVERAGE = 0.99;

constexpr uint64_t CHECKED_ROW_COUNT = 4096; /* expected, for each binary */
/* The bytes within which x86 decoding finds the true instruction boundaries. */
constexpr uint64_t RESYNC_DISTANCE = 64;

static double get_percentage(double part, double total)
{
	return total ? 100 * part / total : 0;
}

static void merge_counter(struct bm_mismatch_counter *sum, const struct bm_mismatch_counter *counter)
{
	sum->total += counter->total;
	sum->mismatched += counter->mismatched;
}

bool bm_mismatch_merge_stats(struct bm_mismatch_stats *sum, const struct bm_mismatch_stats *part)
{
	merge_counter(&sum->traces, &part->traces);
	merge_counter(&sum->branches, &part->branches);
	merge_counter(&sum->samples, &part->samples);
	sum->line_count += part->line_count;
	return bm_vec_append(&sum->functions, part->functions.items, part->functions.count);
}

static int check_counter(const struct bm_mismatch_counter *counter, const char *name,
			 const struct bm_binary_profile *binary, struct bm_error *err)
{
	double percentage = get_percentage(counter->mismatched, counter->total);

	/* The kernel rewrites its own code. */
	if (percentage > MISMATCH_PERCENT_MAX && !binary->in_kernel)
		return bm_fail(
			err, -ESTALE,
			"%s: wrong binary: %.0f%% of the %s do not match its instructions; specify the profiled build with -b, and another build with --target",
			binary->file->path, percentage, name);
	if (percentage > MISMATCH_WARNING_PERCENT)
		bm_warn(binary->logger, "%s: %.1f%% of the %s do not match its instructions and are skipped",
			binary->file->path, percentage, name);
	return 0;
}

int bm_mismatch_check_stats(const struct bm_mismatch_stats *stats, const struct bm_binary_profile *binary,
			    struct bm_error *err)
{
	int rc = check_counter(&stats->traces, "traces", binary, err);

	rc = rc ?: check_counter(&stats->branches, "branches", binary, err);
	return rc ?: check_counter(&stats->samples, "samples", binary, err);
}

static void check_branch(const struct bm_binary_profile *binary, const struct bm_decoder *decoder,
			 const struct bm_row *row, struct bm_mismatch_stats *stats)
{
	uint64_t source = bm_binary_get_address(binary, row->trace.source),
		 target = bm_binary_get_address(binary, row->trace.target);
	struct bm_insn insn;

	/* An interrupt leaves the binary from any instruction. */
	if (!bm_is_internal(source) || !bm_is_internal(target))
		return;

	bool is_decoded = bm_insn_decode_at(decoder, binary->file, source, &insn);

	/* Tracers patch branches over no-ops at run time. */
	if (is_decoded && insn.kind == BM_INSN_NOP)
		return;
	/* AMD's branch records can give the comparison that was fused with a branch. */
	if (is_decoded && insn.kind == BM_INSN_OTHER)
		is_decoded = bm_insn_decode_at(decoder, binary->file, source + insn.size, &insn) &&
			     insn.kind == BM_INSN_CONDITIONAL;
	bm_count_match(&stats->branches, row, is_decoded && bm_insn_may_reach(&insn, target));
}

/* One of BM_X86_INSN_MAX consecutive bytes starts an instruction, so decoding from one of them reaches
 * every later instruction. Where that cannot be decided, address counts as a start. */
static bool is_instruction_start(const struct bm_decoder *decoder, const struct bm_elf *file,
				 uint64_t address)
{
	uint64_t first = address - RESYNC_DISTANCE;
	struct bm_insn insn;

	if (bm_elf_get_bytes(file, first, RESYNC_DISTANCE).remaining < RESYNC_DISTANCE)
		return true;
	for (uint64_t start = first; start < first + BM_X86_INSN_MAX; start++) {
		uint64_t position = start;

		while (position < address && bm_insn_decode_at(decoder, file, position, &insn))
			position += insn.size;
		if (position == address || (position < address && position >= first + RESYNC_DISTANCE / 2))
			return true;
	}
	return false;
}

static void check_sample(const struct bm_binary_profile *binary, const struct bm_decoder *decoder,
			 const struct bm_row *sample, struct bm_mismatch_stats *stats)
{
	uint64_t address = bm_binary_get_address(binary, sample->site.address);

	if (decoder->is_x86 && bm_is_internal(address))
		bm_count_match(&stats->samples, sample, is_instruction_start(decoder, binary->file, address));
}

/* Checks the branches of matched or, if it has none, its IP samples. Uses threshold sampling: a row whose
 * count is below threshold is selected with probability count / threshold, by a hash of its offsets. */
static void check_rows(const struct bm_binary_profile *binary, const struct bm_decoder *decoder,
		       const struct bm_binary_stats *matched, struct bm_mismatch_stats *stats)
{
	const struct bm_row_spans *spans = &binary->tables[matched->taken_branches ? BM_TRACES : BM_IPS];
	/* Checking an IP sample costs about 16 times as much as checking a branch. */
	uint64_t threshold =
		(matched->taken_branches ?: bm_multiply_sat(matched->ip_samples, 16)) / CHECKED_ROW_COUNT + 1;

	for (const struct bm_row_span *span = spans->items; span < spans->items + spans->count; span++) {
		for (const struct bm_row *row = span->rows; row < span->rows + span->count; row++) {
			if (bm_location_get_binary(row->site.address) != matched->number)
				continue;

			uint64_t hash = bm_hash_u64(bm_location_get_offset(row->key[0]) +
						    (row->key[1] << 20) + (row->key[2] << 40));

			if ((double)(hash >> 11) * 0x1p-53 * (double)threshold >= (double)row->count)
				continue;

			struct bm_row weighted = *row;

			weighted.count = MAX(row->count, threshold);
			(matched->taken_branches ? check_branch : check_sample)(binary, decoder, &weighted,
										stats);
		}
	}
}

int bm_mismatch_check_code(const struct bm_binary_profile *binary, struct bm_error *err)
{
	/* No logger: the formats that skip mismatching branches log the warning. */
	const struct bm_binary_profile silent = { .file = binary->file };
	bool has_code_id = bm_code_id_hash_layout(binary->file->elf);
	struct bm_decoder decoder = {};

	if (binary->in_kernel || !bm_decoder_init(&decoder, binary->file))
		return 0;
	bm_vec_each(matched, binary->matches) {
		struct bm_mismatch_stats stats = {};

		if (!has_code_id || !matched->binary->code_id)
			check_rows(binary, &decoder, matched, &stats);
		if (bm_mismatch_check_stats(&stats, &silent, err))
			return -ESTALE;
	}
	return 0;
}

static int compare_by_density(const void *left, const void *right)
{
	const struct bm_function_density *a = left, *b = right;

	return (a->density < b->density) - (a->density > b->density);
}

/* Returns the lowest density among the densest functions that cover DENSITY_COVERAGE of the counts; 0 without
 * ranges. */
static double compute_density(struct bm_mismatch_stats *stats)
{
	double remaining_weight = 0;

	bm_vec_sort(&stats->functions, compare_by_density);
	bm_vec_each(function, &stats->functions)
		remaining_weight += function->density ? DENSITY_COVERAGE * function->weight : 0;
	bm_vec_each(function, &stats->functions)
		if ((remaining_weight -= function->weight) <= 0)
			return function->density;
	return 0;
}

static void log_fraction(const struct bm_binary_profile *binary, const char *label, double part, double total)
{
	bm_warn(binary->info_logger, "%s: %.0f (%.1f%%)", label, part, get_percentage(part, total));
}

static void log_fractions(const struct bm_mismatch_stats *stats, const struct bm_binary_profile *binary)
{
	const struct bm_profile *profile = binary->profile;
	double sample_count = (double)profile->stats.values[BM_STAT_SAMPLES],
	       trace_count = (double)binary->inferred.range_count;

	log_fraction(binary, "ignored samples", (double)bm_stats_sum_group(&profile->stats, "dropped"),
		     sample_count);
	if (stats->samples.total) {
		double ip_count = 0;

		bm_table_each(row, &profile->tables[BM_IPS])
			ip_count += (double)row->count;
		log_fraction(binary, "samples mismatching disassembled function contents",
			     stats->samples.mismatched, ip_count);
		log_fraction(binary, "out of range samples recorded in unknown regions",
			     ip_count - stats->samples.total, ip_count);
		return;
	}
	bm_table_each(row, &profile->tables[BM_TRACES])
		trace_count += row->trace.range_end == BM_LOCATION_NONE ? 0 : (double)row->count;
	log_fraction(binary, "traces mismatching disassembled function contents", stats->traces.mismatched,
		     trace_count);
	log_fraction(binary, "branches mismatching disassembled function contents",
		     stats->branches.mismatched, stats->branches.total);
	log_fraction(binary, "out of range traces involving unknown regions",
		     trace_count - stats->traces.total, trace_count);
}

void bm_mismatch_log_stats(struct bm_mismatch_stats *stats, const struct bm_binary_profile *binary)
{
	/* Inferred and repeated counts do not contribute to the density. */
	double density = compute_density(stats) * bm_binary_get_measured_fraction(binary);

	if (binary->info_logger)
		log_fractions(stats, binary);
	bm_warn(binary->info_logger,
		"wrote %zu objects and %zu memory objects; %zu out of %zu functions have a profile",
		stats->line_count, stats->memory_line_count, stats->functions.count, stats->function_count);
	if (density)
		bm_warn(binary->info_logger,
			"functions with density >= %.1f account for %.0f%% of the counts", density,
			100 * DENSITY_COVERAGE);
	if (density && density < DENSITY_MIN)
		bm_warn(binary->logger,
			"%s: BOLT is estimated to optimize better with %.1fx more samples; record for longer or add more recordings",
			binary->file->path, DENSITY_MIN / density);
}
