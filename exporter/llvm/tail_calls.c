#include "exporter/llvm/tail_calls.h"

/* Limits the time for one search in a dense graph, such as that of a threaded interpreter. */
constexpr unsigned SEARCH_STEPS_MAX = 1024;

struct path_search {
	const struct bm_tail_calls *tail_calls;
	uint64_t goal;
	uint64_t functions[BM_TAIL_CALL_DEPTH_MAX], jumps[BM_TAIL_CALL_DEPTH_MAX]; /* of the current path */
	unsigned step_count, path_count;
	struct bm_tail_call_path result;
};

static void add_branch(struct bm_tail_calls *tail_calls, uint64_t source, uint64_t target)
{
	const struct bm_disasm *disasm = tail_calls->disasm;
	const struct bm_function *caller = bm_disasm_find_function(disasm, nullptr, source),
				 *callee = bm_disasm_find_function(disasm, caller, target);
	const uint8_t *flags = bm_disasm_get_flags(disasm, caller, source);
	unsigned kind = flags ? *flags & BM_BYTE_KIND_MASK : BM_INSN_JUMP;

	if (!caller || !callee || callee->start != target || kind == BM_INSN_RETURN)
		return;

	uint64_t caller_key = bm_code_get_function_key(caller), callee_key = bm_code_get_function_key(callee);

	if (kind == BM_INSN_CALL)
		bm_append_row(&tail_calls->calls, .key = { source, callee_key });
	else if (caller_key != callee_key)
		bm_append_row(&tail_calls->jumps,
			      .key = { caller_key, caller->is_stub ? 0 : source, callee_key });
}

bool bm_tail_calls_init(struct bm_tail_calls *tail_calls, const struct bm_disasm *disasm,
			const struct bm_rows *branches, unsigned threads)
{
	struct bm_rows distinct;

	*tail_calls = (struct bm_tail_calls){ .disasm = disasm };
	if (!bm_rows_init(&distinct, branches->count))
		return false;
	bm_vec_each(row, branches)
		bm_append_row(&distinct,
			      .branch = { row->context_branch.source, row->context_branch.target, 0 });
	bm_rows_combine(&distinct, threads);

	bool ok = bm_rows_init(&tail_calls->calls, distinct.count) &&
		  bm_rows_init(&tail_calls->jumps, distinct.count);

	for (size_t i = 0; ok && i < distinct.count; i++)
		add_branch(tail_calls, distinct.items[i].branch.source, distinct.items[i].branch.target);
	bm_rows_combine(&tail_calls->calls, threads);
	bm_rows_combine(&tail_calls->jumps, threads);
	bm_rows_free(&distinct);
	return ok;
}

void bm_tail_calls_free(struct bm_tail_calls *tail_calls)
{
	bm_rows_free(&tail_calls->calls);
	bm_rows_free(&tail_calls->jumps);
	bm_vec_free(&tail_calls->paths);
	bm_hash_map_free(&tail_calls->path_positions);
}

/* Counts the acyclic paths to search->goal that continue the current one, which reaches function at depth. */
static void search_paths(struct path_search *search, uint64_t function, size_t depth)
{
	if (function == search->goal) {
		search->path_count++;
		search->result.length = 0;
		for (size_t i = 0; i < depth; i++)
			if (search->jumps[i])
				search->result.jumps[search->result.length++] = search->jumps[i];
		return;
	}
	for (size_t i = 0; i < depth; i++)
		if (search->functions[i] == function)
			return;

	struct bm_rows jumps = bm_rows_find_range(&search->tail_calls->jumps, function, function + 1);

	for (size_t i = 0; depth < BM_TAIL_CALL_DEPTH_MAX && search->path_count < 2 && i < jumps.count &&
			   ++search->step_count <= SEARCH_STEPS_MAX;
	     i++) {
		search->functions[depth] = function;
		search->jumps[depth] = jumps.items[i].key[1];
		search_paths(search, jumps.items[i].key[2], depth + 1);
	}
}

/* If no call from call_site was sampled, assumes that it calls goal. */
static struct bm_tail_call_path compute_path(const struct bm_tail_calls *tail_calls, uint64_t call_site,
					     uint64_t goal)
{
	struct bm_rows calls = bm_rows_find_range(&tail_calls->calls, call_site, call_site + 1);
	struct path_search search = { tail_calls, .goal = goal };

	bm_vec_each(call, &calls)
		if (call->key[1] == goal)
			return (struct bm_tail_call_path){ .is_known = true };
	bm_vec_each(call, &calls)
		search_paths(&search, call->key[1], 0);
	search.result.is_known =
		!calls.count || (search.path_count == 1 && search.step_count <= SEARCH_STEPS_MAX);
	return search.result;
}

const struct bm_tail_call_path *bm_tail_calls_find_path(struct bm_tail_calls *tail_calls, uint64_t call_site,
							uint64_t address)
{
	const struct bm_function *function = bm_disasm_find_function(tail_calls->disasm, nullptr, address);
	uint64_t key = bm_hash_u64(call_site) + (function ? function->start : 0);
	uint64_t position = bm_hash_map_get(&tail_calls->path_positions, key);

	if (position)
		return &tail_calls->paths.items[position - 1];
	if (!bm_vec_push(&tail_calls->paths,
			 compute_path(tail_calls, call_site, bm_code_get_function_key(function))) ||
	    !bm_hash_map_put(&tail_calls->path_positions, key, tail_calls->paths.count))
		return nullptr;
	return &tail_calls->paths.items[tail_calls->paths.count - 1];
}
