#include "exporter/mapping/build.h"

#include "common/error.h"
#include "common/hash_map.h"
#include "common/parallel.h"
#include "exporter/disasm/jump_targets.h"
#include "exporter/source/profile_builder.h"

constexpr size_t FUNCTIONS_PER_JOB = 1024;
/* The value, in a map from names to positions, of a name that several functions have. */
constexpr uint64_t AMBIGUOUS = UINT64_MAX;

static bool has_fragment_name(const struct bm_function *function)
{
	return function->name && !function->is_stub &&
	       function->name[bm_get_base_name_length(function->name, BM_SUFFIXES_FRAGMENT)];
}

/* Until the fragments are linked, function is BM_NO_INDEX for each one that has the name of a fragment. */
static void init_fragments(void *context, size_t job)
{
	struct bm_build *build = context;

	for (size_t i = job * FUNCTIONS_PER_JOB;
	     i < MIN((job + 1) * FUNCTIONS_PER_JOB, build->disasm.functions.count); i++) {
		const struct bm_function *function = &build->disasm.functions.items[i];

		build->fragments[i] = (struct bm_fragment){
			.function = has_fragment_name(function) ? BM_NO_INDEX : (uint32_t)i,
			.next = BM_NO_INDEX,
			.base_name = bm_hash_base_name(function->name, BM_SUFFIXES_BUILD_SPECIFIC),
		};
	}
}

/* Maps the name of each function that has fragments to the position of that function. */
static bool index_split_functions(const struct bm_build *build, struct bm_hash_map *positions)
{
	const bm_symbols *symbols = build->disasm.symbols;
	struct bm_hash_map names = {};
	bool ok = true;

	for (uint32_t i = 0; i < build->disasm.functions.count; i++)
		if (build->fragments[i].function == BM_NO_INDEX)
			ok = ok && bm_hash_map_put(&names,
						   bm_hash_base_name(bm_build_get_fragment(build, i)->name,
								     BM_SUFFIXES_FRAGMENT),
						   1);
	/* A fragment may be named after any alias. */
	for (size_t s = 0; ok && names.count && s < symbols->count; s++) {
		uint64_t name =
			symbols->items[s].is_in_code ? bm_hash_base_name(symbols->items[s].name, 0) : 0;
		uint32_t index = bm_hash_map_get(&names, name)
					 ? bm_build_find_fragment(build, symbols->items[s].address)
					 : BM_NO_INDEX;
		uint64_t known = index == BM_NO_INDEX ? 0 : bm_hash_map_get(positions, name);

		if (index != BM_NO_INDEX && build->fragments[index].function == index)
			ok = bm_hash_map_put(positions, name,
					     known && known != index + 1 ? AMBIGUOUS : index + 1);
	}
	bm_hash_map_free(&names);
	return ok;
}

/* Assigns fragments to functions by name. Requests those that a name does not decide, for decoding. */
static bool assign_by_name(struct bm_build *build)
{
	struct bm_hash_map positions = {};
	bool ok = index_split_functions(build, &positions);

	for (uint32_t i = 0; ok && positions.count && i < build->disasm.functions.count; i++) {
		uint64_t position =
			bm_hash_map_get(&positions, bm_hash_base_name(bm_build_get_fragment(build, i)->name,
								      BM_SUFFIXES_FRAGMENT));

		if (position == AMBIGUOUS)
			build->disasm.bodies[i].is_requested = true;
		else if (position && build->fragments[i].function == BM_NO_INDEX)
			build->fragments[i].function = (uint32_t)position - 1;
	}
	bm_hash_map_free(&positions);
	return ok;
}

/* Local functions can share a name. A fragment then belongs to the one that it is connected with by a jump.
 */
static void assign_by_jumps(struct bm_build *build)
{
	for (uint32_t i = 0; i < build->disasm.functions.count; i++) {
		bm_vec_each(address, &build->disasm.bodies[i].external_targets) {
			uint32_t index = bm_build_find_fragment(build, *address);

			if (index == BM_NO_INDEX ||
			    build->fragments[index].base_name != build->fragments[i].base_name)
				continue;
			if (build->fragments[index].function == BM_NO_INDEX)
				build->fragments[index].function = build->fragments[i].function;
			else if (build->fragments[i].function == BM_NO_INDEX)
				build->fragments[i].function = build->fragments[index].function;
		}
	}
}

static void link_fragments(struct bm_build *build)
{
	uint32_t count = (uint32_t)build->disasm.functions.count;

	for (uint32_t i = count; i--;) {
		struct bm_fragment *fragment = &build->fragments[i];

		if (fragment->function == BM_NO_INDEX)
			fragment->function = i;
		if (fragment->function != i) {
			fragment->next = build->fragments[fragment->function].next;
			build->fragments[fragment->function].next = i;
		}
	}
	for (uint32_t i = 0; i < count; i++) {
		uint32_t ordinal = 0;

		if (build->fragments[i].function == i)
			bm_build_each_fragment(index, build, i)
				build->fragments[index].ordinal = ordinal++;
	}
}

static int init_build(struct bm_build *build, unsigned threads, struct bm_error *err)
{
	size_t count = build->disasm.functions.count;

	build->fragments = malloc((count + 1) * sizeof(*build->fragments));
	if (!build->fragments)
		return bm_fail_memory(err);
	bm_parallel_for(threads, howmany(count, FUNCTIONS_PER_JOB), init_fragments, build);

	int rc = assign_by_name(build) ? bm_disasm_decode(&build->disasm, threads, err) : bm_fail_memory(err);

	if (!rc) {
		assign_by_jumps(build);
		link_fragments(build);
	}
	return rc;
}

int bm_build_open(struct bm_build *build, const struct bm_elf *file, const bm_functions *functions,
		  unsigned threads, struct bm_error *err)
{
	*build = (struct bm_build){ .symbols = functions };

	int rc = bm_disasm_open(&build->disasm, file, functions, err) ?: init_build(build, threads, err);

	if (rc)
		bm_build_close(build);
	return rc;
}

void bm_build_close(struct bm_build *build)
{
	bm_disasm_close(&build->disasm);
	bm_rows_free(&build->lines);
	free(build->fragments);
	*build = (struct bm_build){};
}

void bm_build_request(struct bm_build *build, uint32_t function)
{
	bm_build_each_fragment(index, build, function)
		build->disasm.bodies[index].is_requested = true;
}

/* Labels the first instruction after padding, which an unrecognized jump table may reference. */
static void label_padding_ends(const struct bm_function *function, uint8_t *byte_flags)
{
	bool is_unreachable = false;

	for (uint8_t *flags = byte_flags; flags < byte_flags + (function->end - function->start); flags++) {
		if (!(*flags & BM_BYTE_INSN) || (*flags & BM_BYTE_KIND_MASK) == BM_INSN_NOP)
			continue;
		*flags |= is_unreachable ? BM_BYTE_LABEL : 0;
		is_unreachable = (*flags & BM_BYTE_KIND_MASK) >= BM_INSN_JUMP;
	}
}

static void label_functions(void *context, size_t job)
{
	const struct bm_build *build = context;
	const struct bm_disasm *disasm = &build->disasm;

	for (size_t i = job * FUNCTIONS_PER_JOB;
	     i < MIN((job + 1) * FUNCTIONS_PER_JOB, disasm->functions.count); i++) {
		if (disasm->bodies[i].byte_flags) {
			label_padding_ends(&disasm->functions.items[i], disasm->bodies[i].byte_flags);
			bm_graph_label_targets(disasm, &disasm->functions.items[i], &build->measured);
		}
	}
}

int bm_build_decode(struct bm_build *build, unsigned threads, struct bm_error *err)
{
	int rc = bm_disasm_find_jump_targets(&build->disasm, threads, err);

	if (!rc)
		bm_parallel_for(threads, howmany(build->disasm.functions.count, FUNCTIONS_PER_JOB),
				label_functions, build);
	return rc;
}

int bm_build_read_lines(struct bm_build *build, unsigned threads, struct bm_error *err)
{
	struct bm_rows steps;

	bm_rows_free(&build->lines);
	if (!bm_rows_init(&steps, 2 * build->disasm.functions.count))
		return bm_fail_memory(err);
	for (uint32_t i = 0; i < build->disasm.functions.count; i++) {
		if (build->fragments[build->fragments[i].function].is_compared) {
			bm_append_row(&steps, .site.address = bm_build_get_fragment(build, i)->start,
				      .count = 1);
			bm_append_row(&steps, .site.address = bm_build_get_fragment(build, i)->end);
		}
	}
	bm_rows_combine(&steps, 1);

	int rc = steps.count ? bm_source_locate_code(build->disasm.file, build->symbols, &steps, threads,
						     &build->lines, err)
			     : 0;

	bm_rows_free(&steps);
	return rc;
}

uint64_t bm_build_get_size(const struct bm_build *build, uint32_t function)
{
	uint64_t size = 0;

	bm_build_each_fragment(index, build, function)
		size += bm_build_get_fragment(build, index)->end - bm_build_get_fragment(build, index)->start;
	return size;
}

uint64_t bm_build_count_entries(const struct bm_build *build, uint32_t function)
{
	uint64_t start = bm_build_get_fragment(build, function)->start, count = 0;
	struct bm_rows entries = bm_rows_find_range(&build->measured.incoming, start, start + 1);

	bm_vec_each(entry, &entries)
		bm_add_count(&count, entry->count);
	return count;
}
