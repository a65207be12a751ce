/* Builds a code map from pseudo probes. A tree of probes names its symbol only by a hash. */
#include "exporter/dwarf/sections.h"
#include "exporter/llvm/code_map.h"
#include "exporter/llvm/probe_sections.h"
#include "exporter/source/declarations.h"

#include <xxhash.h>

struct probe_reader {
	struct bm_llvm_code_map *map;
	const struct bm_address_counts *counts;
	struct bm_probe_index index;
	struct bm_decoded_probes decoded;
	struct bm_rows symbols;		   /* order: GUID, address, index in the binary's symbols */
	struct bm_hash_map name_positions; /* maps a name's hash to 1 + its index in map->names */
};

typedef int section_handler(struct bm_probe_index *index, struct bm_cursor section, const char *path,
			    struct bm_error *err);

/* A kernel module can have many sections with one name. Sets *is_found if file has one with contents. */
static int parse_sections(struct bm_probe_index *index, const struct bm_elf *file, const char *name,
			  section_handler *handle, bool *is_found, struct bm_error *err)
{
	int rc = 0;

	for (Elf_Scn *section = nullptr; !rc && file && (section = elf_nextscn(file->elf, section));) {
		GElf_Shdr header;

		if (strcmp(bm_elf_read_section_header(file, section, &header), name) ||
		    header.sh_type == SHT_NOBITS)
			continue;

		struct bm_cursor bytes = bm_dwarf_slice(file->image, header.sh_offset, header.sh_size);

		if (bytes.remaining != header.sh_size || header.sh_flags & SHF_COMPRESSED)
			return bm_fail(err, -EBADMSG, "%s: section %s of size %zu is %s", file->path, name,
				       (size_t)header.sh_size,
				       header.sh_flags & SHF_COMPRESSED ? "compressed; decompress it"
									: "not within the file");
		*is_found = true;
		rc = handle(index, bytes, file->path, err);
	}
	return rc;
}

/* Parses the sections called name of file or, if it has none, of its debug file. */
static int read_sections(struct bm_probe_index *index, const struct bm_elf *file, const char *name,
			 section_handler *handle, struct bm_error *err)
{
	bool is_found = false;
	int rc = parse_sections(index, file, name, handle, &is_found, err);

	if (!rc && !is_found)
		rc = parse_sections(index, file->debug, name, handle, &is_found, err);
	if (!rc && !is_found)
		rc = bm_fail(
			err, -ENODATA,
			"%s: it was built with pseudo probes, but neither it nor a debug file has the section %s",
			file->path, name);
	return rc;
}

/* Returns the index of the name in map->names, which is not sorted yet; BM_LLVM_NONE if out of memory. */
static uint32_t add_name(struct probe_reader *reader, const char *text, size_t length, uint64_t checksum)
{
	bm_source_names *names = &reader->map->names;
	uint64_t hash = XXH3_64bits(text, length), position = bm_hash_map_get(&reader->name_positions, hash);

	if (position) {
		names->items[position - 1].checksum = names->items[position - 1].checksum ?: checksum;
		return (uint32_t)position - 1;
	}

	bool ok = bm_vec_push(names, (struct bm_source_name){ .hash = hash, .checksum = checksum }) &&
		  (names->items[names->count - 1].text = strndup(text, length)) &&
		  bm_hash_map_put(&reader->name_positions, hash, names->count);

	return ok ? (uint32_t)names->count - 1 : BM_LLVM_NONE;
}

/* Names the function at address after symbol, unless it has a name or symbol is not an entry. */
static bool add_entry(struct probe_reader *reader, uint64_t address, const char *symbol)
{
	if (!*symbol || !bm_source_is_entry(symbol) || bm_hash_map_get(&reader->map->entry_names, address))
		return true;

	uint32_t name = add_name(reader, symbol, bm_get_base_name_length(symbol, BM_SUFFIXES_COMPILER), 0);

	return name != BM_LLVM_NONE && bm_hash_map_put(&reader->map->entry_names, address, name + 1);
}

static bool add_tree(struct probe_reader *reader, const struct bm_probe_tree *tree,
		     const struct bm_symbol *symbol)
{
	struct bm_llvm_code_map *map = reader->map;
	uint32_t first_frame = (uint32_t)map->frames.count;

	if (!bm_probe_decode_tree(&reader->index, tree, &reader->decoded))
		return false;
	bm_vec_each(node, &reader->decoded.nodes) {
		const struct bm_probe_descriptor *descriptor = node->descriptor;
		struct bm_code_frame frame = {
			.parent = node->call_index ? first_frame + node->parent : BM_LLVM_NONE,
			.name = add_name(reader, descriptor->name, descriptor->name_length,
					 descriptor->checksum),
			.call_location = bm_source_make_location(node->call_index, 0),
			.is_detached = node->parent == BM_PROBE_NO_PARENT
					       ? strncmp(symbol->name, descriptor->name,
							 descriptor->name_length) != 0
					       : !node->call_index,
		};

		if (frame.name == BM_LLVM_NONE || !bm_vec_push(&map->frames, frame))
			return false;
	}
	/* The probe of an empty last block is at the address of the next function. */
	bm_vec_each(probe, &reader->decoded.probes)
		if (probe->offset < symbol->size &&
		    !bm_vec_push(&map->sites,
				 (struct bm_code_site){
					 symbol->address + probe->offset,
					 bm_source_make_location(probe->index, probe->discriminator),
					 first_frame + probe->node, 1, probe->is_call }))
			return false;
	return add_entry(reader, symbol->address, symbol->name);
}

/* Pairs the tree_count trees that have the same GUIDs with the symbols of that name. The linker sorts trees
 * by address, so those of static functions with one name are in the order of their symbols. If the numbers
 * differ, as for an overridden weak function, a symbol gets the tree that covers most of it. */
static bool add_trees(struct probe_reader *reader, const struct bm_probe_tree *trees, size_t tree_count)
{
	const struct bm_disasm *disasm = &reader->counts->disasm;
	struct bm_rows symbols =
		bm_rows_find_range(&reader->symbols, trees->symbol_guid, trees->symbol_guid + 1);

	for (size_t i = 0; i < symbols.count; i++) {
		const struct bm_symbol *symbol = &disasm->symbols->items[symbols.items[i].order.index];
		const struct bm_function *function =
			bm_disasm_find_function(disasm, nullptr, symbol->address);
		const struct bm_probe_tree *best = nullptr;

		if (!function || !bm_disasm_get_body(disasm, function)->is_requested)
			continue;
		if (symbols.count == tree_count && trees[i].max_offset <= symbol->size)
			best = &trees[i];
		else
			for (const struct bm_probe_tree *tree = trees; tree < trees + tree_count; tree++)
				if (tree->max_offset <= symbol->size &&
				    (!best || tree->max_offset > best->max_offset))
					best = tree;
		if (best && !add_tree(reader, best, symbol))
			return false;
	}
	return true;
}

static int compare_guids(const struct bm_probe_tree *a, const struct bm_probe_tree *b)
{
	return bm_compare_u64(a->symbol_guid, b->symbol_guid) ?: bm_compare_u64(a->root_guid, b->root_guid);
}

static int compare_trees(const void *left, const void *right)
{
	const struct bm_probe_tree *a = left, *b = right;

	return compare_guids(a, b) ?: bm_compare_u64(a->sequence_number, b->sequence_number);
}

static bool index_symbols(struct probe_reader *reader)
{
	const bm_symbols *symbols = reader->counts->disasm.symbols;

	if (!bm_rows_init(&reader->symbols, symbols->count))
		return false;
	bm_vec_each(symbol, symbols) {
		if (symbol->type != STT_FUNC)
			continue;

		uint64_t guid = bm_probe_compute_guid(symbol->name, strlen(symbol->name));

		bm_append_row(&reader->symbols,
			      .order = { guid, symbol->address, (uint64_t)(symbol - symbols->items) });
		if (!bm_probe_index_add_alias(&reader->index, symbol->name, guid))
			return false;
	}
	bm_rows_combine(&reader->symbols, 1);
	return true;
}

static bool add_functions(struct probe_reader *reader)
{
	const struct bm_disasm *disasm = &reader->counts->disasm;
	auto trees = &reader->index.trees;

	bm_vec_sort(trees, compare_trees);
	for (size_t first = 0, end = 0; first < trees->count; first = end) {
		while (end < trees->count && !compare_guids(&trees->items[first], &trees->items[end]))
			end++;
		if (!add_trees(reader, &trees->items[first], end - first))
			return false;
	}
	/* A function without probes can still be a call target. */
	bm_vec_each(function, &disasm->functions)
		if (function->name && !function->is_stub &&
		    bm_disasm_get_body(disasm, function)->is_requested &&
		    !add_entry(reader, function->start, function->name))
			return false;
	return true;
}

static int compare_names(const void *left, const void *right)
{
	return strcmp(((const struct bm_source_name *)left)->text,
		      ((const struct bm_source_name *)right)->text);
}

/* Sorts map->names, and updates the indices that refer to them. */
static bool sort_names(struct probe_reader *reader)
{
	struct bm_llvm_code_map *map = reader->map;
	uint32_t *new_indices = calloc(map->names.count + 1, sizeof(*new_indices));

	if (!new_indices)
		return false;
	bm_vec_sort(&map->names, compare_names);
	for (uint32_t i = 0; i < map->names.count; i++)
		new_indices[bm_hash_map_get(&reader->name_positions, map->names.items[i].hash) - 1] = i;
	bm_vec_each(frame, &map->frames)
		frame->name = new_indices[frame->name];
	for (size_t i = 0; i < map->entry_names.capacity; i++)
		if (map->entry_names.slots[i].value)
			map->entry_names.slots[i].value =
				new_indices[map->entry_names.slots[i].value - 1] + 1;
	free(new_indices);
	return true;
}

/* Of the probes at one address, those of inlined callees come last. */
static int compare_sites(const void *left, const void *right)
{
	const struct bm_code_site *a = left, *b = right;

	return bm_compare_u64(a->address, b->address) ?: bm_compare_u64(a->frame, b->frame) ?: bm_compare_u64(a->location, b->location);
}

/* Attributes the bytes from each probe up to the next to the frame of the probe. */
static void estimate_sizes(struct bm_llvm_code_map *map, const struct bm_disasm *disasm)
{
	const struct bm_function *function = nullptr;

	bm_vec_each(site, &map->sites) {
		uint64_t next = site + 1 < map->sites.items + map->sites.count ? site[1].address : UINT64_MAX;

		function = bm_disasm_find_function(disasm, function, site->address);
		if (function)
			map->frames.items[site->frame].size += MIN(next, function->end) - site->address;
	}
}

int bm_code_map_read_probes(struct bm_llvm_code_map *map, const struct bm_address_counts *counts,
			    struct bm_error *err)
{
	const struct bm_elf *file = counts->disasm.file;
	struct probe_reader reader = { map, .counts = counts };

	*map = (struct bm_llvm_code_map){ .has_probes = true };

	int rc =
		read_sections(&reader.index, file, ".pseudo_probe_desc", bm_probe_index_add_descriptors, err);

	if (!rc && bm_elf_is_stripped(file->debug ?: file))
		rc = bm_fail(
			err, -ENODATA,
			"%s: pseudo probes need its symbol table, and no debug file was found; install that",
			file->path);
	if (!rc && !index_symbols(&reader))
		rc = bm_fail_memory(err);
	rc = rc ?: read_sections(&reader.index, file, ".pseudo_probe", bm_probe_index_add_trees, err);
	if (!rc && (!add_functions(&reader) || !sort_names(&reader)))
		rc = bm_fail_memory(err);
	if (!rc) {
		bm_vec_sort(&map->sites, compare_sites);
		estimate_sizes(map, &counts->disasm);
		rc = bm_code_map_index_sites(map) ? 0 : bm_fail_memory(err);
	}
	bm_probe_index_free(&reader.index);
	bm_vec_free(&reader.decoded.nodes);
	bm_vec_free(&reader.decoded.probes);
	bm_rows_free(&reader.symbols);
	bm_hash_map_free(&reader.name_positions);
	return rc;
}
