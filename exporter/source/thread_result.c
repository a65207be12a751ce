#include "exporter/source/thread_result.h"

static int compare_by_text(const void *left, const void *right)
{
	const struct bm_source_name *a = left, *b = right;

	int order = strcmp(a->text, b->text);

	if (order)
		return order;
	return a->file && b->file ? strcmp(a->file, b->file) : !a->file - !b->file;
}

/* Fills indices, which maps a name hash to 1 + its index in profile->names. */
static bool merge_names(struct bm_thread_result *results, size_t count, struct bm_source_profile *profile,
			struct bm_hash_map *indices)
{
	size_t kept = 0;
	bool ok = true;

	for (struct bm_thread_result *result = results; result < results + count; result++) {
		if (!bm_vec_append(&profile->names, result->names.items, result->names.count))
			return false;
		result->names.count = 0;
	}
	bm_vec_sort(&profile->names, compare_by_text);
	bm_vec_each(name, &profile->names) {
		if (kept && profile->names.items[kept - 1].hash == name->hash) {
			free(name->text);
			free(name->file);
		} else {
			profile->names.items[kept++] = *name;
			ok &= bm_hash_map_put(indices, name->hash, kept);
		}
	}
	profile->names.count = kept;
	return ok;
}

static bool concatenate_tables(struct bm_thread_result *results, size_t count, enum bm_result_table table,
			       struct bm_rows *rows)
{
	size_t total = 0;

	for (size_t i = 0; i < count; i++)
		total += results[i].tables[table].count;
	if (!bm_rows_init(rows, total))
		return false;
	for (size_t i = 0; i < count; i++) {
		bm_vec_each(row, &results[i].tables[table])
			rows->items[rows->count++] = *row;
		bm_vec_free(&results[i].tables[table]);
	}
	return true;
}

/* Replaces target addresses with names. Drops a callee that no unit describes, since no compiler could look
 * it up. */
static void resolve_call_targets(struct bm_rows *targets, const struct bm_rows *entries)
{
	size_t kept = 0;

	bm_vec_each(target, targets) {
		struct bm_rows entry =
			bm_rows_find_range(entries, target->line.callee, target->line.callee + 1);

		if (entry.count) {
			target->line.callee = entry.items->key[1];
			targets->items[kept++] = *target;
		}
	}
	targets->count = kept;
}

bool bm_thread_results_merge(struct bm_thread_result *results, size_t count, unsigned threads,
			     struct bm_source_profile *profile)
{
	struct bm_rows times = {};
	struct bm_rows *tables[BM_RESULT_TABLES] = {
		[BM_RESULT_INSTANCES] = &profile->instances,
		[BM_RESULT_LINES] = &profile->lines,
		[BM_RESULT_CALLS] = &profile->targets,
		[BM_RESULT_ENTRIES] = &profile->entries,
		[BM_RESULT_TIMES] = &times,
		[BM_RESULT_POSITIONS] = &profile->positions,
		[BM_RESULT_FRAMES] = &profile->frames,
	};
	struct bm_hash_map indices = {};
	bool ok = merge_names(results, count, profile, &indices);

	for (size_t table = 0; ok && table < BM_RESULT_TABLES; table++)
		ok = concatenate_tables(results, count, table, tables[table]);
	if (ok) {
		bm_vec_each(instance, &profile->instances)
			instance->instance.name = bm_hash_map_get(&indices, instance->instance.name) - 1;
		bm_vec_each(frame, &profile->frames)
			frame->frame.name = bm_hash_map_get(&indices, frame->frame.name) - 1;
		bm_vec_each(time, &times) {
			struct bm_source_name *name =
				&profile->names.items[bm_hash_map_get(&indices, time->key[0]) - 1];

			name->first_time = bm_min_nonzero(name->first_time, time->key[1]);
		}
		bm_rows_combine(&profile->entries, threads);
		bm_vec_each(entry, &profile->entries)
			entry->key[1] = bm_hash_map_get(&indices, entry->key[1]) - 1;
		resolve_call_targets(&profile->targets, &profile->entries);
		bm_rows_combine(&profile->instances, threads);
		bm_rows_combine(&profile->lines, threads);
		bm_rows_combine(&profile->targets, threads);
		bm_rows_combine(&profile->positions, threads);
		bm_rows_combine(&profile->frames, threads);
	}
	bm_rows_free(&times);
	bm_hash_map_free(&indices);
	return ok;
}

void bm_thread_result_free(struct bm_thread_result *result)
{
	for (size_t table = 0; table < BM_RESULT_TABLES; table++)
		bm_vec_free(&result->tables[table]);
	bm_source_free_names(&result->names);
	bm_hash_map_free(&result->name_indices);
	bm_line_table_free(&result->lines);
}
