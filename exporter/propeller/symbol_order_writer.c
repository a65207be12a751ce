/* A function order for the linker, computed from symbols. A block map is optional. */
#include "exporter/layout/call_chain_clustering.h"
#include "exporter/profile/counting.h"
#include "exporter/profile/format.h"
#include "exporter/propeller/bb_addr_map.h"
#include "exporter/propeller/function_aliases.h"

#define NO_FUNCTION UINT64_MAX

struct function_index {
	struct bm_alias_table table;
	struct bm_block_map map; /* locates the parts that clang split from a function */
};

/* Returns the index in table->all of the first alias of the symbol that contains address, or NO_FUNCTION. */
static uint64_t find_symbol(const struct bm_alias_table *table, uint64_t address)
{
	struct bm_aliases aliases = bm_aliases_find(table, address);

	if (!aliases.count || address - aliases.items->address >= aliases.items->size)
		return NO_FUNCTION;
	return (uint64_t)(aliases.items - table->all.items);
}

/* Like find_symbol(), but attributes NAME.cold and NAME.__part.N, which are not function symbols in clang's
 * output, to NAME. */
static uint64_t find_function(const struct function_index *index, uint64_t address)
{
	const struct bm_block_map *map = &index->map;
	uint64_t symbol = find_symbol(&index->table, address);
	uint32_t block = symbol == NO_FUNCTION ? bm_block_map_find_source(map, address) : BM_NO_BLOCK;

	if (block == BM_NO_BLOCK)
		return symbol;
	return find_symbol(&index->table, bm_block_map_get_entry(map, bm_block_map_get_function(map, block)));
}

/* A block map of an unknown version only causes a warning. */
static int read_block_map(const struct bm_binary_profile *binary, struct bm_block_map *map,
			  struct bm_error *err)
{
	int rc = bm_block_map_read(binary->file, map, err);

	if (rc != -ENOTSUP)
		return rc;
	bm_warn(binary->logger, "%s; counts in the split parts of functions are ignored", err->message);
	return 0;
}

/* Converts row to an edge between function indices, whose kind is 1 if the target is a function entry. */
static bool convert_to_function_edge(struct bm_row *row, const void *context)
{
	const struct function_index *index = context;
	uint64_t from = find_function(index, row->branch.source),
		 to = find_function(index, row->branch.target);
	bool is_call = to != NO_FUNCTION && index->table.all.items[to].address == row->branch.target;

	*row = (struct bm_row){ .edge = { from, to, is_call }, .count = row->count };
	return row->count;
}

/* Sums the weights and entry counts of functions, and removes all but the calls from rows. */
static void compute_weights(const struct bm_alias_table *table, struct bm_rows *rows,
			    struct bm_chain_function *functions)
{
	size_t call_count = 0;

	for (size_t i = 0; i < rows->count; i++) {
		const struct bm_row row = rows->items[i];

		for (size_t end = 0; end < 2; end++) {
			if (row.key[end] == NO_FUNCTION)
				continue;

			struct bm_chain_function *function = &functions[row.key[end]];

			function->size = table->all.items[row.key[end]].size;
			bm_add_count(&function->weight, row.count);
			bm_add_count(&function->entries, end && row.edge.kind ? row.count : 0);
		}
		if (row.edge.kind && row.edge.from != NO_FUNCTION)
			rows->items[call_count++] = row;
	}
	rows->count = call_count;
}

int bm_symbol_order_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	enum bm_table profile_table =
		binary->total.taken_branches || binary->inferred.branch_count ? BM_TRACES : BM_IPS;
	struct function_index index = {};
	struct bm_alias_table *table = &index.table;
	struct bm_rows rows = {};
	size_t order_count = 0;
	int rc = bm_alias_table_read(binary->file, table, err) ?: read_block_map(binary, &index.map, err);

	rc = rc ?: bm_binary_read_rows(binary, profile_table, convert_to_function_edge, &index, &rows, err);

	struct bm_chain_function *functions = calloc(table->all.count + 1, sizeof(*functions));
	uint32_t *order = calloc(table->all.count + 1, sizeof(*order));

	if (!rc && functions)
		compute_weights(table, &rows, functions);
	if (!rc && (!functions || !order ||
		    !bm_call_chain_order(functions, table->all.count, &rows, order, &order_count)))
		rc = bm_fail_memory(err);
	if (!rc && !order_count)
		rc = bm_fail(err, -ENODATA, "%s: none of its samples lies in a function that has a symbol",
			     binary->file->path);
	for (size_t i = 0; !rc && i < order_count; i++)
		bm_aliases_write(table, bm_aliases_find(table, table->all.items[order[i]].address), "",
				 out[0]);
	free(order);
	free(functions);
	bm_rows_free(&rows);
	bm_block_map_free(&index.map);
	bm_alias_table_free(table);
	return rc;
}
