#include "exporter/source/address_counts.h"

#include "exporter/profile/mismatch_stats.h"

constexpr int RANGE_SIZE_MAX = 1 << 20; /* bytes, as in AutoFDO */

/* Caches the last function, because consecutive lookups are usually in the same one. */
struct function_finder {
	const struct bm_disasm *disasm;
	const struct bm_function *function;
};

/* Sets finder->function to the function that contains address. Returns the flags of that byte, or NULL. */
static const uint8_t *find_flags(struct function_finder *finder, uint64_t address)
{
	finder->function = bm_disasm_find_function(finder->disasm, finder->function, address);
	return bm_disasm_get_flags(finder->disasm, finder->function, address);
}

/* A byte that was not disassembled is treated as the start of an instruction. */
static bool is_insn_start(struct function_finder *finder, uint64_t address)
{
	const uint8_t *flags = find_flags(finder, address);

	return !flags || *flags & BM_BYTE_INSN;
}

static bool is_external(struct function_finder *finder, uint64_t address)
{
	finder->function = bm_disasm_find_function(finder->disasm, finder->function, address);
	return !address || (finder->function && finder->function->is_stub);
}

/* Returns the address of the first call, return or direct jump from start on, or the last byte of
 * function. */
static uint64_t find_barrier(const struct bm_disasm *disasm, const struct bm_function *function,
			     uint64_t start)
{
	const uint8_t *flags = bm_disasm_get_flags(disasm, function, start);

	for (; flags && start < function->end; start++, flags++) {
		unsigned kind = *flags & BM_BYTE_KIND_MASK;

		if (kind == BM_INSN_CALL || kind == BM_INSN_RETURN ||
		    (kind == BM_INSN_JUMP && bm_disasm_get_insn(disasm, function, start).is_direct))
			return start;
	}
	return function->end - 1;
}

/* The kernel patches calls and jumps into no-ops, so with in_kernel only the function's end limits a
 * range. */
static void filter_ranges(struct bm_address_counts *counts, bool in_kernel, struct bm_mismatch_stats *stats)
{
	struct bm_rows *ranges = &counts->ranges;
	struct function_finder finder = { &counts->disasm, nullptr };
	uint64_t barrier = 0;
	size_t kept = 0;

	bm_vec_each(range, ranges) {
		uint64_t start = range->range.start, end = range->range.end;
		struct bm_row *last = kept ? &ranges->items[kept - 1] : nullptr;

		if (!range->count || is_external(&finder, start))
			continue;

		const struct bm_function *function = finder.function;
		bool is_valid = start <= end && end - start <= RANGE_SIZE_MAX;

		if (function && start > barrier)
			barrier =
				in_kernel ? function->end - 1 : find_barrier(finder.disasm, function, start);
		if (function)
			is_valid = is_valid && end <= barrier && is_insn_start(&finder, start) &&
				   is_insn_start(&finder, end);
		if (function ? !bm_count_match(&stats->traces, range, is_valid) : !is_valid)
			continue;
		if (last && last->range.start == start && last->range.end == end)
			bm_add_count(&last->count, range->count);
		else
			ranges->items[kept++] =
				(struct bm_row){ .range = { start, end, 0 }, .count = range->count };
	}
	ranges->count = kept;
}

/* With in_kernel, a call or jump may have any target: the kernel relocates modules, and patches thunks. */
static void filter_branches(struct bm_address_counts *counts, bool in_kernel, unsigned threads,
			    struct bm_mismatch_stats *stats)
{
	struct bm_rows *branches = &counts->branches;
	struct function_finder from = { &counts->disasm, nullptr }, to = from;
	size_t kept = 0;

	bm_vec_each(branch, branches) {
		if (!branch->count || is_external(&to, branch->branch.target))
			continue;
		if (is_external(&from, branch->branch.source)) {
			branch->branch.source = 0;
		} else if (from.function) {
			struct bm_insn insn =
				bm_disasm_get_insn(from.disasm, from.function, branch->branch.source);

			insn.is_direct &= !in_kernel || insn.kind == BM_INSN_CONDITIONAL;
			if (!bm_count_match(&stats->branches, branch,
					    bm_insn_may_reach(&insn, branch->branch.target)))
				continue;
		}
		branches->items[kept++] = *branch;
	}
	branches->count = kept;
	bm_rows_combine(branches, threads);
}

static void filter_samples(struct bm_address_counts *counts, struct bm_mismatch_stats *stats)
{
	struct function_finder finder = { &counts->disasm, nullptr };
	size_t kept = 0;

	bm_vec_each(sample, &counts->samples)
		if (!is_external(&finder, sample->site.address) &&
		    (counts->ranges.count ||
		     bm_count_match(&stats->samples, sample, is_insn_start(&finder, sample->site.address))))
			counts->samples.items[kept++] = *sample;
	counts->samples.count = kept;
}

int bm_address_counts_read(const struct bm_binary_profile *binary, struct bm_address_counts *counts,
			   struct bm_error *err)
{
	struct bm_branch_counts *traces = &counts->traces;
	struct bm_mismatch_stats stats = {};

	*counts = (struct bm_address_counts){};

	int rc = bm_branch_counts_read(binary, binary->uses_ip_samples, traces, err);

	rc = rc ?: bm_binary_read_rows(binary, BM_IPS, nullptr, nullptr, &counts->samples, err);
	rc = rc ?: bm_disasm_open(&counts->disasm, binary->file, &traces->functions, err);
	if (!rc) {
		counts->ranges = traces->ranges;
		counts->branches = traces->branches;
		bm_disasm_request_rows(&counts->disasm, &counts->branches);
		bm_disasm_request_rows(&counts->disasm,
				       counts->ranges.count ? &counts->ranges : &counts->samples);
		rc = bm_disasm_decode(&counts->disasm, binary->threads, err);
	}
	if (!rc) {
		filter_ranges(counts, binary->in_kernel, &stats);
		filter_branches(counts, binary->in_kernel, binary->threads, &stats);
		filter_samples(counts, &stats);
		rc = bm_mismatch_check_stats(&stats, binary, err);
	}
	if (!rc && !counts->ranges.count && !counts->samples.count)
		rc = bm_fail(err, -ENODATA,
			     "%s: no ranges or IP samples in its functions; branches give no line counts",
			     binary->file->path);
	if (rc)
		bm_address_counts_free(counts);
	return rc;
}

void bm_address_counts_free(struct bm_address_counts *counts)
{
	bm_rows_free(&counts->samples);
	bm_disasm_close(&counts->disasm);
	bm_branch_counts_free(&counts->traces);
	*counts = (struct bm_address_counts){};
}

static uint64_t find_instruction_end(struct function_finder *finder, uint64_t address)
{
	const uint8_t *flags = find_flags(finder, address);

	do
		address++;
	while (flags && address < finder->function->end && !(*++flags & BM_BYTE_INSN));
	return address;
}

int bm_address_counts_build_steps(const struct bm_address_counts *counts, unsigned threads,
				  struct bm_rows *steps, struct bm_error *err)
{
	const struct bm_rows *runs = counts->ranges.count ? &counts->ranges : &counts->samples;
	struct function_finder finder = { &counts->disasm, nullptr };
	__int128 active = 0;

	if (!bm_rows_init(steps, 2 * runs->count))
		return bm_fail_memory(err);
	/* Until the prefix sum, count is the weight that starts at an address and extra the weight that ends
	 * there. */
	bm_vec_each(run, runs) {
		bm_append_row(steps, .key = { run->site.address }, .count = run->count);
		uint64_t last = counts->ranges.count ? run->range.end : run->site.address;

		bm_append_row(steps, .key = { find_instruction_end(&finder, last) }, .extra = run->count);
	}
	bm_rows_combine(steps, threads);
	bm_vec_each(step, steps) {
		active += (__int128)step->count - step->extra;
		step->count = step + 1 < steps->items + steps->count
				      ? (uint64_t)MAX(MIN(active, UINT64_MAX), 0)
				      : 0;
	}
	return 0;
}
