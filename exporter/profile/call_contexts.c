#include "exporter/profile/call_contexts.h"

#include "common/parallel.h"
#include "exporter/profile/branch_counts.h"
#include "exporter/profile/context_distribution.h"
#include "exporter/profile/context_resolver.h"

struct context_reader {
	const struct bm_binary_profile *binary;
	struct bm_call_contexts *contexts;
	struct bm_rows *tables[BM_CONTEXT_TABLE_COUNT - 1]; /* of contexts, from BM_CONTEXT_RANGES on */
	struct bm_context_tree tree;
	uint32_t *indices; /* in contexts->nodes, by index in tree */
	unsigned threads_per_table;
	bool only_samples;
};

static bool is_own_context(const struct bm_binary_profile *binary, uint64_t id)
{
	bm_vec_each(stats, binary->matches)
		if (stats->number == bm_location_get_binary(id))
			return true;
	return false;
}

bool bm_binary_has_contexts(const struct bm_binary_profile *binary)
{
	bm_spans_each(row,
		      &binary->tables[BM_CONTEXTS]) if (is_own_context(binary,
								       row->context_node.parent)) return true;
	return false;
}

static bool read_tree(const struct bm_binary_profile *binary, struct bm_context_tree *tree)
{
	struct bm_rows rows;

	if (!bm_rows_init(&rows, bm_spans_count_rows(&binary->tables[BM_CONTEXTS])))
		return false;
	bm_spans_each(row, &binary->tables[BM_CONTEXTS]) if (is_own_context(binary, row->context_node.parent))
		rows.items[rows.count++] = *row;
	bm_rows_combine(&rows, binary->threads);

	bool ok = bm_context_tree_init(tree, &rows);

	bm_rows_free(&rows);
	return ok;
}

/* Initializes a table of reader with weights. An external end of a branch is 0, as in bm_branch_counts. */
static int read_weights(void *context, size_t table_index, struct bm_error *err)
{
	const struct context_reader *reader = context;
	const struct bm_binary_profile *binary = reader->binary;
	const struct bm_row_spans *spans = &binary->tables[BM_CONTEXT_RANGES + table_index];
	struct bm_rows *rows = reader->tables[table_index];

	if (reader->only_samples && rows != &reader->contexts->samples)
		return 0;
	if (!bm_rows_init(rows, bm_spans_count_rows(spans)))
		return bm_fail_memory(err);
	bm_spans_each(row, spans)
	{
		if (!is_own_context(binary, row->key[0]))
			continue;

		uint64_t first = bm_binary_get_address(binary, row->key[1]),
			 second = bm_binary_get_address(binary, row->key[2]);

		bm_append_row(rows,
			      .context_weight = { bm_is_internal(first) ? first : BM_ADDRESS_EXTERNAL,
						  bm_is_internal(second) ? second : 0,
						  reader->indices[bm_context_tree_find(&reader->tree,
										       row->key[0])] },
			      .count = row->count);
	}
	bm_rows_combine(rows, reader->threads_per_table);
	return 0;
}

/* Sorts the contexts breadth-first by call site, so that their order does not depend on the stored IDs, and
 * updates reader->indices. */
static bool sort_contexts(struct context_reader *reader)
{
	auto nodes = &reader->contexts->nodes;
	uint32_t *new_indices = calloc(2 * nodes->count, sizeof(*new_indices));
	struct bm_rows children = {};
	bool ok = new_indices && bm_rows_init(&children, nodes->count);

	if (ok) {
		uint32_t *old_indices = new_indices + nodes->count, sorted_count = 1;

		for (size_t i = 1; i < nodes->count; i++)
			bm_append_row(&children,
				      .order = { nodes->items[i].parent, nodes->items[i].call_site, i });
		bm_rows_combine(&children, reader->binary->threads);
		for (uint32_t parent = 0; parent < sorted_count; parent++) {
			const struct bm_rows siblings = bm_rows_find_range(&children, old_indices[parent],
									   old_indices[parent] + UINT64_C(1));

			bm_vec_each(child, &siblings) {
				nodes->items[sorted_count] =
					(struct bm_call_context){ parent, child->order.secondary };
				old_indices[sorted_count] = (uint32_t)child->order.index;
				new_indices[child->order.index] = sorted_count++;
			}
		}
		for (size_t i = 0; i < reader->tree.nodes.count; i++)
			reader->indices[i] = new_indices[reader->indices[i]];
	}
	bm_rows_free(&children);
	free(new_indices);
	return ok;
}

static int sort_table(void *context, size_t table_index, struct bm_error *)
{
	const struct context_reader *reader = context;

	bm_rows_combine(reader->tables[table_index], reader->threads_per_table);
	return 0;
}

static bool clear_unused_keys(struct bm_row *row, const void *)
{
	row->site.unused[0] = row->site.unused[1] = 0;
	return true;
}

static int read_contexts(struct context_reader *reader, const struct bm_branch_counts *counts,
			 const struct bm_rows *samples, struct bm_error *err)
{
	const struct bm_binary_profile *binary = reader->binary;

	if (!read_tree(binary, &reader->tree) ||
	    !(reader->indices = calloc(reader->tree.nodes.count, sizeof(*reader->indices))) ||
	    !bm_contexts_resolve(binary, counts, &reader->tree, reader->contexts, reader->indices) ||
	    !sort_contexts(reader))
		return bm_fail_memory(err);

	int rc = bm_parallel_try_for(binary->threads, BM_COUNT(reader->tables), read_weights, reader, err);

	if (!rc && !bm_contexts_distribute(reader->contexts, counts, samples, binary->threads))
		rc = bm_fail_memory(err);
	return rc ?: bm_parallel_try_for(binary->threads, BM_COUNT(reader->tables), sort_table, reader, err);
}

static int read_tables(const struct bm_binary_profile *binary, bool only_samples,
		       struct bm_call_contexts *contexts, struct bm_error *err)
{
	struct context_reader reader = {
		.binary = binary,
		.contexts = contexts,
		.tables = { &contexts->ranges, &contexts->branches, &contexts->samples },
		.threads_per_table = MAX(bm_get_thread_count(binary->threads) / 2, 1),
		.only_samples = only_samples,
	};
	struct bm_branch_counts counts = {};
	struct bm_rows samples = {};

	*contexts = (struct bm_call_contexts){};

	int rc = only_samples ? bm_functions_read(binary->file, &counts.functions, err)
			      : bm_branch_counts_read(binary, false, &counts, err);

	rc = rc ?: bm_binary_read_rows(binary, BM_IPS, clear_unused_keys, nullptr, &samples, err);
	rc = rc ?: read_contexts(&reader, &counts, &samples, err);
	if (rc)
		bm_call_contexts_free(contexts);
	bm_context_tree_free(&reader.tree);
	free(reader.indices);
	bm_rows_free(&samples);
	bm_branch_counts_free(&counts);
	return rc;
}

int bm_call_contexts_read(const struct bm_binary_profile *binary, struct bm_call_contexts *contexts,
			  struct bm_error *err)
{
	return read_tables(binary, false, contexts, err);
}

int bm_call_contexts_read_samples(const struct bm_binary_profile *binary, struct bm_call_contexts *contexts,
				  struct bm_error *err)
{
	return read_tables(binary, true, contexts, err);
}

void bm_call_contexts_free(struct bm_call_contexts *contexts)
{
	bm_vec_free(&contexts->nodes);
	bm_rows_free(&contexts->ranges);
	bm_rows_free(&contexts->branches);
	bm_rows_free(&contexts->samples);
}
