#include "exporter/profile/context_distribution.h"

/* Counts without weights of their own go to at most this many contexts of their function, which bounds the
 * number of rows. */
constexpr size_t FUNCTION_CONTEXTS_MAX = 32;

struct context_distributor {
	const bm_functions *functions;
	/* View context_weight, with the start of a function as first, sorted by ascending weight for each. */
	struct bm_rows function_weights;
	unsigned threads;
};

static void add_function_weights(struct context_distributor *distributor, const struct bm_rows *weights)
{
	const struct bm_function *function = nullptr;

	bm_vec_each(row, weights) {
		function = bm_functions_find(distributor->functions, function, row->context_weight.first);
		if (function)
			bm_append_row(&distributor->function_weights,
				      .context_weight = { function->start, 0, row->context_weight.context },
				      .count = row->count);
	}
}

static bool sum_function_weights(struct context_distributor *distributor,
				 const struct bm_call_contexts *contexts)
{
	struct bm_rows *rows = &distributor->function_weights;
	const struct bm_rows *weights = contexts->ranges.count ? &contexts->ranges : &contexts->samples;

	if (!bm_rows_init(rows, weights->count))
		return false;
	add_function_weights(distributor, weights);
	bm_rows_combine(rows, distributor->threads);
	bm_vec_each(row, rows)
		row->context_weight.second = row->count;
	bm_rows_combine(rows, distributor->threads);
	/* The lighter contexts merge into the empty one. */
	for (size_t i = 0; i + FUNCTION_CONTEXTS_MAX < rows->count; i++) {
		struct bm_row *row = &rows->items[i];

		if (row->context_weight.first == row[FUNCTION_CONTEXTS_MAX].context_weight.first)
			row->context_weight.second = row->context_weight.context = 0;
	}
	bm_rows_combine(rows, distributor->threads);
	return true;
}

static uint64_t sum_counts(const struct bm_rows *rows)
{
	uint64_t sum = 0;

	bm_vec_each(row, rows)
		bm_add_count(&sum, row->count);
	return sum;
}

static uint64_t scale_count(uint64_t count, uint64_t numerator, uint64_t denominator)
{
	if (numerator == denominator)
		return count;
	return (uint64_t)MIN((unsigned __int128)count * numerator / denominator, UINT64_MAX);
}

/* Appends to out the shares of total, a row with two keys, in proportion to weights. */
static bool divide_row(const struct bm_row *total, const struct bm_rows *weights, struct bm_rows *out)
{
	uint64_t weight_sum = sum_counts(weights), cumulative_weight = 0, assigned_count = 0;

	if (!bm_rows_reserve(out, weights->count + 1))
		return false;
	if (!weight_sum) {
		bm_append_row(out, .key = { 0, total->key[0], total->key[1] }, .count = total->count);
		return true;
	}
	bm_vec_each(weight, weights) {
		bm_add_count(&cumulative_weight, weight->count);

		uint64_t count = scale_count(cumulative_weight, total->count, weight_sum) - assigned_count;

		if (count)
			bm_append_row(out,
				      .key = { weight->context_weight.context, total->key[0], total->key[1] },
				      .count = count);
		assigned_count += count;
	}
	return true;
}

static int compare_two_keys(const struct bm_row *left, const struct bm_row *right)
{
	return bm_compare_u64(left->key[0], right->key[0]) ?: bm_compare_u64(left->key[1], right->key[1]);
}

/* Removes the rows up to those with the first two keys of key from the front of rows, and returns those. */
static struct bm_rows take_rows(struct bm_rows *rows, const struct bm_row *key)
{
	for (; rows->count && compare_two_keys(rows->items, key) < 0; rows->count--)
		rows->items++;

	struct bm_rows taken = { .items = rows->items };

	for (; rows->count && !compare_two_keys(rows->items, key); rows->count--, rows->items++)
		taken.count++;
	return taken;
}

/* Returns the weights for total, which has none of its own. Of the branches, only calls and tail calls need a
 * context. */
static struct bm_rows get_function_weights(const struct context_distributor *distributor,
					   const struct bm_row *total, bool is_branch)
{
	const struct bm_function *function =
		bm_functions_find(distributor->functions, nullptr, total->key[0]);
	const struct bm_function *callee =
		is_branch ? bm_functions_find(distributor->functions, function, total->branch.target)
			  : nullptr;

	if (!function || (callee && callee->start != total->branch.target))
		return (struct bm_rows){};
	return bm_rows_find_range(&distributor->function_weights, function->start, function->start + 1);
}

/* Initializes out with the rows of totals, divided by weights. */
static bool divide_table(const struct context_distributor *distributor, struct bm_rows totals,
			 struct bm_rows weights, bool is_branch, struct bm_rows *out)
{
	bool ok = bm_rows_init(out, totals.count + weights.count);

	while (ok && totals.count) {
		struct bm_row total = *totals.items;
		const struct bm_rows equal_rows = take_rows(&totals, &total);
		struct bm_rows own_weights = take_rows(&weights, &total);

		total.count = sum_counts(&equal_rows);
		if (!own_weights.count)
			own_weights = get_function_weights(distributor, &total, is_branch);
		ok = divide_row(&total, &own_weights, out);
	}
	return ok;
}

/* Samples in other binaries have no totals, so they are scaled like the others. */
static bool add_external_samples(const struct bm_rows *weights, const struct bm_rows *totals,
				 struct bm_rows *out)
{
	const struct bm_rows internal = bm_rows_find_range(weights, 0, BM_ADDRESS_EXTERNAL);
	uint64_t weight_sum = sum_counts(&internal), total_sum = weight_sum ? sum_counts(totals) : 0;

	if (!bm_rows_reserve(out, weights->count - internal.count))
		return false;
	for (size_t i = internal.count; i < weights->count; i++) {
		uint64_t count = scale_count(weights->items[i].count, total_sum, weight_sum);

		if (count)
			bm_append_row(out,
				      .context_sample = { weights->items[i].context_weight.context,
							  .address = BM_ADDRESS_EXTERNAL },
				      .count = count);
	}
	return true;
}

static void replace_table(struct bm_rows *table, struct bm_rows replacement)
{
	bm_rows_free(table);
	*table = replacement;
}

bool bm_contexts_distribute(struct bm_call_contexts *contexts, const struct bm_branch_counts *counts,
			    const struct bm_rows *samples, unsigned threads)
{
	struct context_distributor distributor = { .functions = &counts->functions, .threads = threads };
	struct bm_call_contexts divided = {};
	bool ok = sum_function_weights(&distributor, contexts) &&
		  divide_table(&distributor, counts->ranges, contexts->ranges, false, &divided.ranges) &&
		  divide_table(&distributor, counts->branches, contexts->branches, true, &divided.branches) &&
		  divide_table(&distributor, *samples, contexts->samples, false, &divided.samples) &&
		  add_external_samples(&contexts->samples, samples, &divided.samples);

	bm_vec_each(row, &divided.branches) {
		row->context_branch.source = row->context_branch.source ?: BM_ADDRESS_EXTERNAL;
		row->context_branch.target = row->context_branch.target ?: BM_ADDRESS_EXTERNAL;
	}
	replace_table(&contexts->ranges, divided.ranges);
	replace_table(&contexts->branches, divided.branches);
	replace_table(&contexts->samples, divided.samples);
	bm_rows_free(&distributor.function_weights);
	return ok;
}
