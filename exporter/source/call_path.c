#include "exporter/source/call_path.h"

static enum bm_insn_kind get_kind(const struct bm_disasm *disasm, const struct bm_function *function,
				  uint64_t address)
{
	return *bm_disasm_get_flags(disasm, function, address) & BM_BYTE_KIND_MASK;
}

static bool load_jumps(struct bm_call_path_finder *finder, const struct bm_address_counts *counts,
		       const struct bm_function *function)
{
	struct bm_rows branches = bm_rows_find_range(&counts->branches, function->start, function->end);

	if (finder->function == function)
		return true;
	finder->jumps.count = 0;
	if (!bm_rows_reserve(&finder->jumps, branches.count))
		return false;
	bm_vec_each(branch, &branches) {
		enum bm_insn_kind kind = get_kind(&counts->disasm, function, branch->branch.source);

		if (kind == BM_INSN_CONDITIONAL || kind == BM_INSN_JUMP)
			bm_append_row(&finder->jumps,
				      .incoming = { branch->branch.target, branch->branch.source, 0 },
				      .count = branch->count);
	}
	bm_rows_combine(&finder->jumps, 1);
	finder->function = function;
	return true;
}

/* Returns the most frequent unconditional edge, in the view incoming, to the instruction at address, which
 * ran count times. Its count is 0 if there is none. */
static struct bm_row find_hottest_edge(const struct bm_call_path_finder *finder,
				       const struct bm_disasm *disasm, uint64_t address, uint64_t count)
{
	const struct bm_function *function = finder->function;
	struct bm_rows jumps = bm_rows_find_range(&finder->jumps, address, address + 1);
	struct bm_row edge = { .incoming = { address, address - 1, 0 }, .count = count };

	while (edge.incoming.source > function->start &&
	       !(*bm_disasm_get_flags(disasm, function, edge.incoming.source) & BM_BYTE_INSN))
		edge.incoming.source--;
	bm_vec_each(jump, &jumps)
		edge.count -= MIN(edge.count, jump->count);
	if (get_kind(disasm, function, edge.incoming.source) >= BM_INSN_CONDITIONAL)
		edge.count = 0;
	bm_vec_each(jump, &jumps) {
		struct bm_insn insn = bm_disasm_get_insn(disasm, function, jump->incoming.source);

		if (jump->count > edge.count && insn.kind == BM_INSN_JUMP && insn.is_direct)
			edge = *jump;
	}
	return edge;
}

bool bm_call_path_find(struct bm_call_path_finder *finder, const struct bm_address_counts *counts,
		       uint64_t address, struct bm_call_path *path)
{
	const struct bm_disasm *disasm = &counts->disasm;
	const struct bm_function *function = bm_disasm_find_function(disasm, finder->function, address);

	path->length = 0;
	if (!bm_disasm_get_flags(disasm, function, address))
		return true;

	struct bm_insn insn = bm_disasm_get_insn(disasm, function, address);
	struct bm_rows targets = bm_rows_find_range(&counts->branches, address, address + 1);
	uint64_t call_count = 0;

	if (insn.is_direct || (insn.kind != BM_INSN_CALL && insn.kind != BM_INSN_JUMP))
		return true;
	if (!load_jumps(finder, counts, function))
		return false;
	bm_vec_each(target, &targets)
		bm_add_count(&call_count, target->count);
	for (uint64_t count = call_count; count > call_count / 2 && path->length < BM_CALL_PATH_LENGTH_MAX;) {
		path->addresses[path->length++] = address;
		if (address == function->start ||
		    (path->length > 1 && get_kind(disasm, function, address) == BM_INSN_CALL))
			break;

		struct bm_row edge = find_hottest_edge(finder, disasm, address, count);

		address = edge.incoming.source;
		count = edge.count;
	}
	return true;
}

void bm_call_path_finder_free(struct bm_call_path_finder *finder)
{
	bm_rows_free(&finder->jumps);
	finder->function = nullptr;
}
