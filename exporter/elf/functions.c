#include "exporter/elf/functions.h"

#include "common/error.h"
#include "exporter/elf/plt.h"

#define STUB_SUFFIX "@PLT"

/* Adds the functions that functions->symbols define. Returns false if out of memory. */
static bool add_symbols(bm_functions *functions)
{
	struct bm_function *last = nullptr;

	if (!bm_vec_reserve(functions, functions->symbols.count + 1))
		return false;
	bm_vec_each(symbol, &functions->symbols) {
		uint64_t end = symbol->size ? bm_add_sat(symbol->address, symbol->size) : symbol->section_end;
		bool is_label = symbol->type == STT_NOTYPE;

		if (!symbol->is_in_code || symbol->type == STT_OBJECT || end <= symbol->address ||
		    (is_label && bm_symbol_get_mapping_type(symbol)))
			continue;
		/* The symbol is an alias or a secondary entry point of last. */
		if (last && symbol->address < last->end &&
		    (!last->has_unknown_size || symbol->address == last->start ||
		     (is_label && symbol->is_local))) {
			if (symbol->size && !is_label) {
				last->end = last->has_unknown_size ? end : MAX(last->end, end);
				last->has_unknown_size = false;
			}
			continue;
		}
		if (last)
			last->end = MIN(last->end, symbol->address);
		last = &functions->items[functions->count++];
		*last = (struct bm_function){ symbol->address, end, symbol->name,
					      .has_unknown_size = !symbol->size };
	}
	return true;
}

/* Returns the last function that overlaps [start, end), or NULL. Does not need functions->index. */
static const struct bm_function *find_overlap(const bm_functions *functions, uint64_t start, uint64_t end)
{
	size_t count = bm_vec_rank(functions, start, end);

	return count && functions->items[count - 1].end > start ? &functions->items[count - 1] : nullptr;
}

/* Sets the callee of each IFUNC stub, and removes the stubs that overlap a function. Returns the total size
 * of the stub names in bytes. */
static size_t resolve_stubs(bm_stubs *stubs, const bm_functions *functions)
{
	size_t kept_count = 0, names_size = 0;

	bm_vec_each(stub, stubs) {
		const struct bm_function *resolver =
			find_overlap(functions, stub->resolver, stub->resolver + 1);

		if (find_overlap(functions, stub->start, stub->end))
			continue;
		stub->callee = stub->resolver && resolver ? resolver->name : stub->callee;
		names_size += stub->callee ? strlen(stub->callee) + sizeof(STUB_SUFFIX) : 0;
		stubs->items[kept_count++] = *stub;
	}
	stubs->count = kept_count;
	return names_size;
}

static int compare_by_start(const void *left, const void *right)
{
	return bm_compare_u64(((const struct bm_stub *)left)->start, ((const struct bm_stub *)right)->start);
}

/* Merges stubs into the sorted functions, in place from the end, and indexes the result. Takes time linear in
 * the number of functions. Returns false if out of memory. */
static bool add_stubs(bm_stubs *stubs, bm_functions *functions)
{
	char *names = functions->stub_names = malloc(resolve_stubs(stubs, functions) + 1);

	if (!names || !bm_vec_reserve(functions, stubs->count))
		return false;
	bm_vec_sort(stubs, compare_by_start);

	struct bm_function *unmoved_end = functions->items + functions->count,
			   *merged = unmoved_end + stubs->count;

	for (size_t i = stubs->count; i--;) {
		const struct bm_stub *stub = &stubs->items[i];

		while (unmoved_end > functions->items && unmoved_end[-1].start > stub->start)
			*--merged = *--unmoved_end;
		*--merged = (struct bm_function){ stub->start, stub->end,
						  stub->callee ? names : stub->section, .is_stub = true };
		if (stub->callee)
			names = stpcpy(stpcpy(names, stub->callee), STUB_SUFFIX) + 1;
	}
	functions->count += stubs->count;
	/* The PLT sections of a corrupt file can overlap. */
	for (size_t i = 1; i < functions->count; i++)
		functions->items[i - 1].end = MIN(functions->items[i - 1].end, functions->items[i].start);
	return bm_range_index_init(&functions->index, functions, start);
}

int bm_functions_read(const struct bm_elf *file, bm_functions *functions, struct bm_error *err)
{
	bm_stubs stubs = {};
	int rc = bm_symbols_read(file, false, &functions->symbols, err);

	if (!rc &&
	    !(add_symbols(functions) && bm_plt_read_stubs(file, &stubs) && add_stubs(&stubs, functions)))
		rc = bm_fail_memory(err);
	bm_vec_free(&stubs);
	if (rc)
		bm_functions_free(functions);
	return rc;
}

void bm_functions_free(bm_functions *functions)
{
	free(functions->stub_names);
	bm_vec_free(&functions->symbols);
	bm_range_index_free(&functions->index);
	bm_vec_free(functions);
}
