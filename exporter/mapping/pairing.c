#include "exporter/mapping/pairing.h"

#include "common/error.h"
#include "common/parallel.h"
#include "exporter/mapping/code_scanner.h"
#include "exporter/mapping/name_pairing.h"
#include "exporter/mapping/similarity/token_index.h"

constexpr size_t FUNCTIONS_PER_JOB = 4096;
constexpr int CALLEE_DEPTH_MAX = 2;
constexpr size_t CALLEE_PAIRS_MAX = 1024; /* that one pair of callers proposes */

/* A score is the similarity of two functions, from 0 to 1, plus these terms. */
constexpr float SAME_BASE_NAME_SCORE = 0.3f;
constexpr float SAME_SHORT_NAME_SCORE = 0.25f;
constexpr float UNIQUE_NAME_SCORE = 0.25f;
constexpr float SAME_CALLER_SCORE = 0.2f;
constexpr float SAME_ENCODING_SCORE = 0.2f;
constexpr float SAME_CALL_SITE_SCORE = 1;
constexpr float SCORE_MIN = 0.6f;

struct function_summary {
	uint64_t encoding; /* 0 if it cannot be equal to that of another function */
	uint32_t first_callee, callee_count;
	struct bm_token_set tokens; /* only if no name pairs it */
	bool is_requested, is_scanned;
	bool may_be_identical; /* Its pair by name has the same size. */
};

/* Holds the callees and tokens of FUNCTIONS_PER_JOB consecutive functions. */
struct summary_storage {
	bm_indexes callees;
	bm_tokens tokens;
};

struct pairing_side {
	struct bm_build *build;
	struct function_summary *summaries; /* one for each fragment */
	struct summary_storage *storage;
	size_t function_count, job_count;
};

struct pairing {
	struct pairing_side sides[BM_SIDE_COUNT];
	unsigned threads;
	bm_candidate_queue queue;
	bm_indexes unpaired_callees[BM_SIDE_COUNT];
};

static bool is_unpaired(const struct pairing_side *side, uint32_t function)
{
	return side->build->fragments[function].function == function &&
	       side->build->fragments[function].pair == BM_NO_INDEX;
}

static const uint32_t *get_callees(const struct pairing_side *side, uint32_t function)
{
	const struct function_summary *summary = &side->summaries[function];

	return summary->callee_count
		       ? &side->storage[function / FUNCTIONS_PER_JOB].callees.items[summary->first_callee]
		       : nullptr;
}

static void request_summary(struct pairing_side *side, uint32_t function)
{
	side->summaries[function].is_requested = true;
	bm_build_request(side->build, function);
}

static int read_names(void *context, size_t job, struct bm_error *err)
{
	struct pairing_side *side = context;
	bm_tokens *tokens = &side->storage[job].tokens;

	for (size_t i = job * FUNCTIONS_PER_JOB; i < MIN((job + 1) * FUNCTIONS_PER_JOB, side->function_count);
	     i++) {
		size_t first = tokens->count;

		if (is_unpaired(side, (uint32_t)i) &&
		    !bm_names_read_words(side->build, (uint32_t)i,
					 side->summaries[i].is_requested ? tokens : nullptr))
			return bm_fail_memory(err);
		side->summaries[i].tokens = bm_tokens_close_set(tokens, first);
	}
	return 0;
}

static bool scan_function(struct pairing_side *side, struct bm_code_scanner *scanner, uint32_t function)
{
	struct summary_storage *storage = &side->storage[function / FUNCTIONS_PER_JOB];
	struct function_summary *summary = &side->summaries[function];
	struct bm_scan scan = { is_unpaired(side, function) ? &storage->tokens : nullptr,
				.callees = &storage->callees };
	size_t first_token = storage->tokens.count;
	bool is_decoded = true;

	scan.skips_plain_insns = !scan.tokens && !summary->may_be_identical;
	summary->is_scanned = true;
	summary->first_callee = (uint32_t)storage->callees.count;
	bm_build_each_fragment(index, side->build, function) {
		const struct bm_function *fragment = bm_build_get_fragment(side->build, index);

		if (!side->build->disasm.bodies[index].byte_flags)
			is_decoded &= fragment->is_stub;
		else if (!bm_code_scanner_run(scanner, index, fragment->start, fragment->end, &scan))
			return false;
		scan.encoding = bm_hash_combine(scan.encoding, fragment->end - fragment->start);
	}
	summary->callee_count = (uint32_t)storage->callees.count - summary->first_callee;
	summary->encoding = is_decoded && !scan.skips_plain_insns ? scan.encoding : 0;
	if (!scan.tokens)
		return true;
	if (!bm_vec_reserve(scan.tokens, summary->tokens.count + 2) ||
	    !bm_vec_append(scan.tokens, &scan.tokens->items[summary->tokens.first], summary->tokens.count) ||
	    !bm_vec_push(scan.tokens, bm_make_token(BM_TOKEN_SEQUENCE, scan.encoding)) ||
	    !bm_vec_push(scan.tokens, bm_make_token(BM_TOKEN_SEQUENCE, scan.shapes)))
		return false;
	summary->tokens = bm_tokens_close_set(scan.tokens, first_token);
	return true;
}

static int scan_functions(void *context, size_t job, struct bm_error *err)
{
	struct pairing_side *side = context;
	struct bm_code_scanner scanner;

	bm_code_scanner_init(&scanner, side->build);
	for (size_t i = job * FUNCTIONS_PER_JOB; i < MIN((job + 1) * FUNCTIONS_PER_JOB, side->function_count);
	     i++)
		if (side->summaries[i].is_requested && !side->summaries[i].is_scanned &&
		    !scan_function(side, &scanner, (uint32_t)i))
			return bm_fail_memory(err);
	return 0;
}

static int summarize_requested(struct pairing_side *side, unsigned threads, struct bm_error *err)
{
	return bm_disasm_decode(&side->build->disasm, threads, err)
		       ?: bm_parallel_try_for(threads, side->job_count, scan_functions, side, err);
}

/* Requests the selected functions and their pairs, and all unpaired functions of the target if a selected
 * function is unpaired. */
static void request_candidates(struct pairing *pairing)
{
	struct pairing_side *profiled = &pairing->sides[BM_PROFILED], *target = &pairing->sides[BM_TARGET];
	bool has_unpaired = false;

	for (uint32_t i = 0; i < profiled->function_count; i++) {
		const struct bm_fragment *fragment = &profiled->build->fragments[i];

		if (!fragment->is_selected)
			continue;
		request_summary(profiled, i);
		has_unpaired |= fragment->pair == BM_NO_INDEX;
		if (fragment->pair == BM_NO_INDEX)
			continue;
		request_summary(target, fragment->pair);
		if (bm_build_get_size(profiled->build, i) == bm_build_get_size(target->build, fragment->pair))
			profiled->summaries[i].may_be_identical =
				target->summaries[fragment->pair].may_be_identical = true;
	}
	for (uint32_t i = 0; has_unpaired && i < target->function_count; i++)
		if (is_unpaired(target, i))
			request_summary(target, i);
}

static bool has_same_short_name(const struct pairing *pairing, uint32_t profiled, uint32_t target)
{
	uint64_t name = pairing->sides[BM_PROFILED].build->fragments[profiled].short_name;

	return name && name == pairing->sides[BM_TARGET].build->fragments[target].short_name;
}

static bool push_candidate(struct pairing *pairing, uint32_t profiled, uint32_t target, float score)
{
	const struct pairing_side *sides = pairing->sides;
	const struct function_summary *a = &sides[BM_PROFILED].summaries[profiled],
				      *b = &sides[BM_TARGET].summaries[target];
	const struct bm_fragment *a_names = &sides[BM_PROFILED].build->fragments[profiled],
				 *b_names = &sides[BM_TARGET].build->fragments[target];

	score +=
		bm_tokens_compare(&sides[BM_PROFILED].storage[profiled / FUNCTIONS_PER_JOB].tokens, a->tokens,
				  &sides[BM_TARGET].storage[target / FUNCTIONS_PER_JOB].tokens, b->tokens);
	score += a->encoding && a->encoding == b->encoding ? SAME_ENCODING_SCORE : 0;
	score += a_names->base_name && a_names->base_name == b_names->base_name ? SAME_BASE_NAME_SCORE : 0;
	score += has_same_short_name(pairing, profiled, target) ? SAME_SHORT_NAME_SCORE : 0;
	return score < SCORE_MIN ||
	       bm_candidates_push(&pairing->queue, (struct bm_candidate){ score, { profiled, target } });
}

static bool push_proposal(void *context, uint32_t profiled, uint32_t target, bool is_unique)
{
	struct pairing *pairing = context;

	return push_candidate(pairing, profiled, target,
			      is_unique && has_same_short_name(pairing, profiled, target) ? UNIQUE_NAME_SCORE
											  : 0);
}

static bool is_candidate(const struct pairing_side *side, uint32_t function)
{
	return side->summaries[function].is_scanned && is_unpaired(side, function);
}

/* Lists the distinct unpaired callees of function, up to CALLEE_PAIRS_MAX. */
static bool list_unpaired_callees(const struct pairing_side *side, uint32_t function, bm_indexes *list)
{
	const uint32_t *callees = get_callees(side, function);

	list->count = 0;
	for (uint32_t i = 0; i < side->summaries[function].callee_count && list->count < CALLEE_PAIRS_MAX;
	     i++) {
		bool is_skipped = !is_candidate(side, callees[i]);

		for (size_t known = 0; !is_skipped && known < list->count; known++)
			is_skipped = list->items[known] == callees[i];
		if (!is_skipped && !bm_vec_push(list, callees[i]))
			return false;
	}
	return true;
}

static bool has_same_encoding(const struct pairing *pairing, uint32_t profiled, uint32_t target)
{
	const struct function_summary *a = &pairing->sides[BM_PROFILED].summaries[profiled],
				      *b = &pairing->sides[BM_TARGET].summaries[target];

	return a->encoding && a->encoding == b->encoding && a->callee_count == b->callee_count;
}

/* Proposes the unpaired callees of the paired function caller. */
static bool push_callees(struct pairing *pairing, uint32_t caller)
{
	const struct pairing_side *profiled = &pairing->sides[BM_PROFILED],
				  *target = &pairing->sides[BM_TARGET];
	uint32_t pair = profiled->build->fragments[caller].pair;
	bm_indexes *lists = pairing->unpaired_callees;
	bool ok = true;

	if (has_same_encoding(pairing, caller, pair)) {
		const uint32_t *a = get_callees(profiled, caller), *b = get_callees(target, pair);

		for (uint32_t i = 0; ok && i < profiled->summaries[caller].callee_count; i++)
			if (is_candidate(profiled, a[i]) && is_candidate(target, b[i]))
				ok = push_candidate(pairing, a[i], b[i], SAME_CALL_SITE_SCORE);
		return ok;
	}
	if (!list_unpaired_callees(profiled, caller, &lists[BM_PROFILED]) ||
	    !list_unpaired_callees(target, pair, &lists[BM_TARGET]))
		return false;
	if (lists[BM_PROFILED].count * lists[BM_TARGET].count <= CALLEE_PAIRS_MAX)
		bm_vec_each(a, &lists[BM_PROFILED])
			bm_vec_each(b, &lists[BM_TARGET])
				ok = ok && push_candidate(pairing, *a, *b, SAME_CALLER_SCORE);
	return ok;
}

static bool pair_by_content(struct pairing *pairing)
{
	struct pairing_side *profiled = &pairing->sides[BM_PROFILED], *target = &pairing->sides[BM_TARGET];
	struct bm_token_index index = {};
	struct bm_candidate best;
	bool ok = true;

	for (enum bm_side s = 0; s < BM_SIDE_COUNT; s++) {
		const struct pairing_side *side = &pairing->sides[s];

		for (uint32_t i = 0; ok && i < side->function_count; i++) {
			if (is_candidate(side, i))
				ok = bm_token_index_add(&index, s, i,
							&side->storage[i / FUNCTIONS_PER_JOB].tokens,
							side->summaries[i].tokens);
			else if (s == BM_PROFILED && side->summaries[i].is_scanned)
				ok = push_callees(pairing, i);
		}
	}
	ok = ok && bm_token_index_propose(&index, BM_RARE_COUNT_MAX, push_proposal, pairing);
	bm_token_index_free(&index);
	while (ok && bm_candidates_pop(&pairing->queue, SCORE_MIN, &best)) {
		uint32_t a = best.indexes[BM_PROFILED], b = best.indexes[BM_TARGET];

		if (is_unpaired(profiled, a) && is_unpaired(target, b)) {
			profiled->build->fragments[a].pair = target->build->fragments[b].pair = b;
			ok = push_callees(pairing, a);
		}
	}
	return ok;
}

static bool is_identical(const struct pairing *pairing, uint32_t function)
{
	const struct pairing_side *profiled = &pairing->sides[BM_PROFILED];
	const struct bm_fragment *fragments = profiled->build->fragments;

	if (!has_same_encoding(pairing, function, fragments[function].pair))
		return false;

	const uint32_t *a = get_callees(profiled, function),
		       *b = get_callees(&pairing->sides[BM_TARGET], fragments[function].pair);

	for (uint32_t i = 0; i < profiled->summaries[function].callee_count; i++)
		if (fragments[a[i]].is_selected && fragments[a[i]].pair != b[i])
			return false;
	return true;
}

/* Sets is_identical, and is_compared for the other paired functions. */
static void find_changed(struct pairing *pairing)
{
	struct pairing_side *profiled = &pairing->sides[BM_PROFILED];

	for (uint32_t i = 0; i < profiled->function_count; i++) {
		struct bm_fragment *function = &profiled->build->fragments[i];

		if (!function->is_selected || function->pair == BM_NO_INDEX)
			continue;

		struct bm_fragment *pair = &pairing->sides[BM_TARGET].build->fragments[function->pair];

		function->is_identical = is_identical(pairing, i);
		function->is_compared = !function->is_identical;
		pair->is_compared |= function->is_compared;
		pair->is_selected = true;
	}
}

/* Sets is_compared for the callees of the functions that have it, since the other build may have inlined
 * them. In the profiled build, only callees with counts matter. */
static int mark_callees(struct pairing *pairing, enum bm_side s, struct bm_error *err)
{
	struct pairing_side *side = &pairing->sides[s];
	struct bm_fragment *fragments = side->build->fragments;
	bm_indexes functions = {};
	int rc = bm_vec_reserve(&functions, side->function_count) ? 0 : bm_fail_memory(err);

	for (uint32_t i = 0; !rc && i < side->function_count; i++)
		if (fragments[i].is_compared)
			functions.items[functions.count++] = i;
	for (size_t depth = 0, next = 0; !rc && depth < CALLEE_DEPTH_MAX; depth++) {
		rc = summarize_requested(side, pairing->threads, err);
		for (size_t end = functions.count; !rc && next < end; next++) {
			const uint32_t *callees = get_callees(side, functions.items[next]);

			for (uint32_t i = side->summaries[functions.items[next]].callee_count; i--;) {
				if (fragments[callees[i]].is_compared ||
				    (s == BM_PROFILED && !fragments[callees[i]].is_selected))
					continue;
				fragments[callees[i]].is_compared = true;
				functions.items[functions.count++] = callees[i];
				request_summary(side, callees[i]);
			}
		}
	}
	bm_vec_free(&functions);
	return rc;
}

/* PGO may have promoted an indirect call to a function whose address a changed function takes. */
static void request_referenced(struct pairing *pairing)
{
	const struct bm_build *profiled = pairing->sides[BM_PROFILED].build;
	struct pairing_side *target = &pairing->sides[BM_TARGET];

	for (size_t i = 0; i < profiled->disasm.functions.count; i++) {
		if (!profiled->fragments[profiled->fragments[i].function].is_compared)
			continue;
		bm_vec_each(address, &profiled->disasm.bodies[i].taken_addresses) {
			uint32_t function = bm_build_find_function(profiled, *address);
			uint32_t pair =
				function == BM_NO_INDEX ? function : profiled->fragments[function].pair;

			if (pair != BM_NO_INDEX) {
				target->build->fragments[pair].is_compared = true;
				request_summary(target, pair);
			}
		}
	}
}

static int pair_functions(struct pairing *pairing, struct bm_error *err)
{
	int rc = 0;

	request_candidates(pairing);
	for (struct pairing_side *side = pairing->sides; !rc && side < pairing->sides + BM_SIDE_COUNT; side++)
		rc = bm_parallel_try_for(pairing->threads, side->job_count, read_names, side, err)
			     ?: summarize_requested(side, pairing->threads, err);
	if (rc || !pair_by_content(pairing))
		return rc ?: bm_fail_memory(err);
	find_changed(pairing);
	request_referenced(pairing);
	return mark_callees(pairing, BM_PROFILED, err) ?: mark_callees(pairing, BM_TARGET, err);
}

int bm_pairing_run(struct bm_build *const builds[BM_SIDE_COUNT], unsigned threads, struct bm_error *err)
{
	struct pairing pairing = { .threads = threads };
	bool ok = bm_names_pair_functions(builds);

	for (enum bm_side s = 0; s < BM_SIDE_COUNT; s++) {
		size_t count = builds[s]->disasm.functions.count,
		       job_count = howmany(count, FUNCTIONS_PER_JOB);

		pairing.sides[s] =
			(struct pairing_side){ builds[s], calloc(count + 1, sizeof(struct function_summary)),
					       calloc(job_count + 1, sizeof(struct summary_storage)), count,
					       job_count };
		ok &= pairing.sides[s].summaries && pairing.sides[s].storage;
	}

	int rc = ok ? pair_functions(&pairing, err) : bm_fail_memory(err);

	for (enum bm_side s = 0; s < BM_SIDE_COUNT; s++) {
		struct pairing_side *side = &pairing.sides[s];

		for (size_t job = 0; side->storage && job < side->job_count; job++) {
			bm_vec_free(&side->storage[job].callees);
			bm_vec_free(&side->storage[job].tokens);
		}
		free(side->storage);
		free(side->summaries);
		bm_vec_free(&pairing.unpaired_callees[s]);
		rc = rc ?: bm_build_decode(builds[s], threads, err);
	}
	bm_vec_free(&pairing.queue);
	return rc;
}
