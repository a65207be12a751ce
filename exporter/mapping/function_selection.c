#include "exporter/mapping/function_selection.h"

#include "common/parallel.h"

constexpr size_t FUNCTIONS_PER_JOB = 1024;
/* Searching all code for the callers of a function pays only above this share of the counts. */
constexpr double SEARCH_SHARE_MIN = 0.002;
constexpr size_t SEARCH_COUNT_MAX = 512; /* above 1 / SEARCH_SHARE_MIN */

constexpr uint8_t X86_CALL = 0xe8;
constexpr uint8_t X86_JMP = 0xe9;

struct caller_search {
	struct bm_build *build;
	uint64_t callees[SEARCH_COUNT_MAX]; /* sorted addresses */
	size_t callee_count;
};

/* Selects the function of the first key of each row. With counts, adds up the rows' counts and returns their
 * total. */
static double mark_rows(struct bm_build *build, const struct bm_rows *rows, struct bm_match_counts *counts)
{
	const struct bm_function *fragment = nullptr;
	double total = 0;

	bm_vec_each(row, rows) {
		fragment = bm_disasm_find_function(&build->disasm, fragment, row->key[0]);
		total += counts && row->key[0] ? (double)row->count : 0;
		if (!fragment)
			continue;

		uint32_t function = build->fragments[fragment - build->disasm.functions.items].function;

		build->fragments[function].is_selected = true;
		if (counts)
			counts[function].total += (double)row->count;
	}
	return total;
}

/* Looks for the encoding of a call at every offset, which is faster than decoding. A false hit is harmless.
 */
static bool has_call(const struct caller_search *search, const struct bm_function *function)
{
	const struct bm_disasm *disasm = &search->build->disasm;
	struct bm_cursor code =
		bm_elf_get_bytes(disasm->file, function->start, function->end - function->start);

	for (size_t offset = 0; offset < code.remaining; offset += disasm->decoder.is_x86 ? 1 : 4) {
		struct bm_insn insn;

		if ((disasm->decoder.is_x86 && code.pos[offset] != X86_CALL && code.pos[offset] != X86_JMP) ||
		    !bm_insn_decode(&disasm->decoder, code.pos + offset, code.remaining - offset,
				    function->start + offset, &insn) ||
		    !insn.is_direct)
			continue;

		size_t index = bm_find_lower_bound(search->callees, search->callee_count, sizeof(uint64_t),
						   insn.operand);

		if (index < search->callee_count && search->callees[index] == insn.operand)
			return true;
	}
	return false;
}

static void mark_callers(void *context, size_t job)
{
	struct caller_search *search = context;
	struct bm_build *build = search->build;

	for (size_t i = job * FUNCTIONS_PER_JOB;
	     i < MIN((job + 1) * FUNCTIONS_PER_JOB, build->disasm.functions.count); i++)
		if (build->fragments[i].function == i && !build->fragments[i].is_selected)
			bm_build_each_fragment(index, build, (uint32_t)i)
				build->fragments[i].is_selected |=
					has_call(search, bm_build_get_fragment(build, index));
}

double bm_mapping_select_functions(struct bm_build *build, bool uses_samples, struct bm_match_counts *counts,
				   unsigned threads)
{
	const struct bm_measurements *measured = &build->measured;
	double total = mark_rows(build, uses_samples ? &measured->samples : &measured->branches, counts);
	struct caller_search search = { .build = build };

	mark_rows(build, &measured->ranges, nullptr);
	mark_rows(build, &measured->incoming, nullptr);
	mark_rows(build, &measured->samples, nullptr);
	for (uint32_t i = 0; i < build->disasm.functions.count; i++)
		if (counts[i].total > SEARCH_SHARE_MIN * total && !bm_build_count_entries(build, i))
			search.callees[search.callee_count++] = bm_build_get_fragment(build, i)->start;
	if (search.callee_count)
		bm_parallel_for(threads, howmany(build->disasm.functions.count, FUNCTIONS_PER_JOB),
				mark_callers, &search);
	return total;
}
