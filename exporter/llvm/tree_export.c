#include "exporter/llvm/tree_export.h"

struct tree_exporter {
	const struct bm_profile_tree *tree;
	struct bm_source_profile *profile;
	bool is_pre_inlined, has_failed;
	struct bm_rows calls; /* of the current node; key: a location; count: its calls to nested callees */
};

static void append_row(struct tree_exporter *exporter, struct bm_rows *rows, struct bm_row row)
{
	if (bm_rows_reserve(rows, 1))
		rows->items[rows->count++] = row;
	else
		exporter->has_failed = true;
}

static bool is_pre_inlined(const struct bm_profile_tree *tree, uint32_t node)
{
	return node != BM_LLVM_NONE && tree->nodes.items[node].attributes & BM_SHOULD_INLINE;
}

/* Adds the line at location, without its calls to nested callees, and returns the count that it subtracted. A
 * line that had only such calls, or calls to other binaries, is omitted, since a count of 0 would make it
 * cold. */
static uint64_t export_line(struct tree_exporter *exporter, uint64_t id, uint64_t location, uint64_t count)
{
	struct bm_rows calls = bm_rows_find_range(&exporter->calls, location, location + 1);
	uint64_t nested_count = calls.count ? MIN(count, calls.items->count) : 0;

	if (!calls.count || count > nested_count)
		append_row(exporter, &exporter->profile->lines,
			   (struct bm_row){ .line = { id, location, 0 }, .count = count - nested_count });
	return nested_count;
}

/* Adds the lines and targets of node, and returns the sum of the calls that it subtracted. */
static uint64_t export_records(struct tree_exporter *exporter, uint32_t node, uint64_t id)
{
	const struct bm_profile_tree *tree = exporter->tree;
	uint64_t nested_count = 0;

	exporter->calls.count = 0;
	bm_tree_each_child(index, tree, node) {
		const struct bm_tree_node *child = &tree->nodes.items[index];

		if (is_pre_inlined(tree, index))
			append_row(exporter, &exporter->calls,
				   (struct bm_row){ .key = { child->call_location },
						    .count = bm_tree_get_count(
							    tree, node, child->call_location, child->name) });
	}
	bm_tree_each_record(index, tree, node)
		if (tree->records.items[index].callee == BM_RECORD_EXTERNAL)
			append_row(exporter, &exporter->calls,
				   (struct bm_row){ .key = { tree->records.items[index].location } });
	bm_rows_combine(&exporter->calls, 1);
	bm_tree_each_record(index, tree, node) {
		const struct bm_tree_record *record = &tree->records.items[index];

		if (record->callee == BM_RECORD_COUNT) {
			bm_add_count(&nested_count,
				     export_line(exporter, id, record->location, record->count));
		} else if (record->callee == BM_RECORD_FRAME) {
			struct bm_rows locations =
				bm_source_get_rows(&tree->map->locations, record->location);

			bm_vec_each(row, &locations)
				export_line(exporter, id, row->line.location, 0);
		} else if (record->callee != BM_RECORD_EXTERNAL &&
			   !is_pre_inlined(
				   tree, bm_tree_find_child(tree, node, record->location, record->callee))) {
			append_row(exporter, &exporter->profile->targets,
				   (struct bm_row){ .line = { id, record->location, record->callee },
						    .count = record->count });
			append_row(exporter, &exporter->profile->lines,
				   (struct bm_row){ .line = { id, record->location, 0 } });
		}
	}
	return nested_count;
}

/* Adds node and its nested callees, and returns its total. */
static uint64_t export_node(struct tree_exporter *exporter, uint32_t index, uint64_t parent_id)
{
	const struct bm_profile_tree *tree = exporter->tree;
	const struct bm_tree_node *node = &tree->nodes.items[index];
	struct bm_row instance = { .instance = { parent_id, node->call_location, node->name },
				   .extra = parent_id == BM_SOURCE_ROOT ? node->entry_count
									: node->attributes };
	uint64_t id = bm_source_get_id(exporter->profile, &instance);
	uint64_t nested_count = export_records(exporter, index, id);

	instance.count = node->total;
	bm_tree_each_child(child, tree, index)
		if (!exporter->is_pre_inlined || is_pre_inlined(tree, child))
			bm_add_count(&instance.count, export_node(exporter, child, id));
	instance.count -= MIN(instance.count, nested_count);
	append_row(exporter, &exporter->profile->instances, instance);
	return instance.count;
}

bool bm_tree_export(const struct bm_profile_tree *tree, bool is_pre_inlined, unsigned threads,
		    struct bm_source_profile *profile)
{
	struct tree_exporter exporter = { tree, profile, .is_pre_inlined = is_pre_inlined };

	bm_tree_each_child(function, tree, BM_TREE_ROOT)
		if (!is_pre_inlined || bm_tree_has_counts(&tree->nodes.items[function]))
			export_node(&exporter, function, BM_SOURCE_ROOT);
	bm_rows_free(&exporter.calls);
	bm_rows_combine(&profile->instances, threads);
	bm_rows_combine(&profile->lines, threads);
	bm_rows_combine(&profile->targets, threads);
	return !exporter.has_failed;
}
