#include "exporter/source/declarations.h"

#include <ctype.h>
#include <dwarf.h>
#include <xxhash.h>

constexpr int GCC_PACKS_DISCRIMINATORS = 16;
constexpr int REFERENCE_DEPTH_MAX = 16;

/* Example: "GNU C17 12.2.0 -O2". */
unsigned bm_source_parse_gcc_version(const char *producer)
{
	if (!producer || !bm_starts_with(producer, "GNU ") || bm_starts_with(producer, "GNU AS"))
		return 0;
	for (const char *space = producer; (space = strchr(space + 1, ' '));)
		if (isdigit((unsigned char)space[1]))
			return (unsigned)strtoul(space, nullptr, 10);
	return 0;
}

/* Consumes one field of *raw. LLVM encodes 0 in 1 bit, values up to 31 in 7 bits, and up to 4095 in 14
 * bits. */
static uint32_t read_llvm_field(uint64_t *raw)
{
	uint64_t bits = *raw;

	*raw >>= bits & 1 ? 1 : bits & 0x40 ? 14 : 7;
	return bits & 1 ? 0 : (uint32_t)((bits >> 1 & 0x1f) | (bits & 0x40 ? bits >> 2 & 0xfe0 : 0));
}

struct bm_discriminator bm_discriminator_decode(uint64_t raw, unsigned gcc, enum bm_source_encoding encoding)
{
	struct bm_discriminator fields = { raw & 0xffff, 0, 0 };

	if (gcc >= GCC_PACKS_DISCRIMINATORS) {
		fields = (struct bm_discriminator){ raw & 0xff, raw >> 8 & 0x7f, raw >> 15 & 0x7ff };
	} else if (!gcc && encoding == BM_ENCODING_FLOW_SENSITIVE) {
		fields.base = (uint32_t)raw;
	} else if (!gcc && encoding == BM_ENCODING_PROBES) {
		/* Bits 0-2 mark a probe. Bit 28 shortens its index from 16 to 13 bits. */
		fields.base = (raw & 7) == 7 ? raw >> 3 & (raw >> 28 & 1 ? 0x1fff : 0xffff) : 0;
	} else if (!gcc) {
		fields.base = read_llvm_field(&raw);
		fields.factor = read_llvm_field(&raw);
	}
	fields.factor = fields.factor ?: 1;
	return fields;
}

/* Returns the length of name without the suffix of a clone that clang splits from a coroutine. Only C++ names
 * qualify, because Go names can end in the same words. */
static size_t get_coroutine_name_length(const char *name)
{
	return bm_starts_with(name, "_Z")
		       ? bm_get_base_name_length(name, BM_SUFFIX_COROUTINE | BM_SUFFIX_LLVM)
		       : strlen(name);
}

/* GCC splits a coroutine before it reads the profile, and looks up NAME.Frame.destroy. */
static bool is_coroutine_clone(const char *name)
{
	const char *suffix = name + get_coroutine_name_length(name);

	return *suffix && !bm_starts_with(suffix, ".llvm") && !strstr(name, ".Frame.");
}

bool bm_source_is_entry(const char *symbol)
{
	return !symbol || (!symbol[bm_get_base_name_length(symbol, BM_SUFFIXES_NON_ENTRY)] &&
			   !is_coroutine_clone(symbol));
}

/* The first occurrence of each attribute on the chain of references from a DIE to its declaration. */
struct declaration_attributes {
	Dwarf_Attribute linkage_name, name, line, file, object, next;
};

static int collect_attribute(Dwarf_Attribute *attribute, void *context)
{
	struct declaration_attributes *found = context;
	unsigned code = attribute->code;
	Dwarf_Attribute *slot = code == DW_AT_linkage_name || code == DW_AT_MIPS_linkage_name
					? &found->linkage_name
				: code == DW_AT_name	       ? &found->name
				: code == DW_AT_decl_line      ? &found->line
				: code == DW_AT_decl_file      ? &found->file
				: code == DW_AT_object_pointer ? &found->object
				: code == DW_AT_abstract_origin || code == DW_AT_specification ? &found->next
											       : nullptr;

	if (slot && !slot->valp)
		*slot = *attribute;
	return DWARF_CB_OK;
}

static const char *get_attribute_string(Dwarf_Attribute *attribute)
{
	return attribute->valp ? dwarf_formstring(attribute) : nullptr;
}

/* DW_AT_decl_file indexes the file table of the unit that contains attribute. */
static const char *get_declaration_file(const struct bm_unit *unit, Dwarf_Attribute *attribute)
{
	Dwarf_Die root = unit->skeleton;
	Dwarf_Files *files;
	Dwarf_Word number;

	if (!attribute->valp || dwarf_formudata(attribute, &number) ||
	    (!unit->split &&
	     !dwarf_cu_die(attribute->cu, &root, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr)) ||
	    dwarf_getsrcfiles(&root, &files, nullptr))
		return nullptr;
	return dwarf_filesrc(files, number, nullptr, nullptr);
}

/* GCC emits no line for a lambda or an implicit member function, and computes its line offsets from the line
 * of the class. object is the DW_AT_object_pointer attribute. */
static uint64_t find_class_line(Dwarf_Attribute *object)
{
	Dwarf_Attribute type;
	Dwarf_Die current;
	bool is_found = object->valp && dwarf_formref_die(object, &current);

	for (size_t i = 0; is_found && i < REFERENCE_DEPTH_MAX; i++) {
		if (dwarf_hasattr(&current, DW_AT_decl_line))
			return bm_dwarf_get_number(&current, DW_AT_decl_line);
		is_found = dwarf_formref_die(dwarf_attr_integrate(&current, DW_AT_type, &type), &current);
	}
	return 0;
}

bool bm_source_add_name(struct bm_thread_result *result, const char *text, const char *file, uint64_t *hash)
{
	size_t length = is_coroutine_clone(text) ? get_coroutine_name_length(text)
						 : bm_get_base_name_length(text, BM_SUFFIXES_COMPILER);

	*hash = XXH3_64bits(text, length) ?: 1;
	if (!bm_hash_map_get(&result->name_indices, *hash) &&
	    (!bm_vec_push(&result->names, (struct bm_source_name){ .hash = *hash }) ||
	     !(result->names.items[result->names.count - 1].text = strndup(text, length)) ||
	     !bm_hash_map_put(&result->name_indices, *hash, result->names.count)))
		return false;

	struct bm_source_name *name = &result->names.items[bm_hash_map_get(&result->name_indices, *hash) - 1];

	if (!file || (name->file && strcmp(name->file, file) <= 0))
		return true;
	free(name->file);
	name->file = strdup(file);
	return name->file;
}

bool bm_declaration_read(const struct bm_name_context *context, Dwarf_Die *die, const char *symbol,
			 enum bm_variant variant, struct bm_declaration *declaration)
{
	struct declaration_attributes found = {};
	Dwarf_Die current = *die;

	for (size_t i = 0; i < REFERENCE_DEPTH_MAX; i++) {
		found.next.valp = nullptr;
		dwarf_getattrs(&current, collect_attribute, &found, 0);
		if (!found.next.valp || !bm_dwarf_follow_ref(&found.next, &current))
			break;
	}

	const char *name = get_attribute_string(&found.linkage_name);

	/* GCC emits no linkage name for C++ functions with internal linkage. */
	if (!name)
		name = symbol && bm_starts_with(symbol, "_Z") ? symbol : get_attribute_string(&found.name);
	*declaration = (struct bm_declaration){ .identifier = get_attribute_string(&found.name),
						.die = current.addr };
	if (found.line.valp)
		dwarf_formudata(&found.line, &declaration->line);
	else if (context->is_for_gcc)
		declaration->line = find_class_line(&found.object);
	if (!name || !*name)
		return true;

	/* Earlier releases of GCC look up the unified name. */
	size_t index = context->is_for_gcc_16 ? bm_mangling_find_variant(name, BM_VARIANT_UNIFIED) : 0;

	declaration->is_unified = index;
	declaration->is_virtual =
		index && name[index - 1] == 'D' && dwarf_hasattr(&current, DW_AT_virtuality);
	declaration->is_deleting =
		index ? variant == BM_VARIANT_DELETING
		      : context->is_for_gcc_16 && bm_mangling_find_variant(name, BM_VARIANT_DELETING);
	declaration->is_coroutine_clone = is_coroutine_clone(name);

	const char *file =
		context->is_for_gcc_16 ? get_declaration_file(context->unit, &found.file) : nullptr;
	char *variant_name = index ? strdup(name) : nullptr;

	if (variant_name)
		variant_name[index] = variant;

	bool ok = (!index || variant_name) &&
		  bm_source_add_name(context->result, variant_name ?: name, file, &declaration->name);

	free(variant_name);
	return ok;
}

bool bm_declaration_set_alias(const struct bm_name_context *context, const char *symbol,
			      struct bm_declaration *declaration)
{
	const struct bm_thread_result *result = context->result;
	size_t index = declaration->name ? bm_hash_map_get(&result->name_indices, declaration->name) : 0;
	const char *file = index ? result->names.items[index - 1].file : nullptr;

	declaration->name = 0;
	if (!*symbol || strchr(symbol, '@') || bm_mangling_find_variant(symbol, BM_VARIANT_COMPLETE))
		return true;
	return bm_source_add_name(context->result, symbol, file, &declaration->name);
}

/* Returns whether function has the VTT parameter, which GCC passes to the base variant of a class with
 * virtual bases. */
static bool has_vtt_parameter(Dwarf_Die *function)
{
	Dwarf_Die child;

	for (int status = dwarf_child(function, &child);
	     !status && dwarf_tag(&child) == DW_TAG_formal_parameter;
	     status = dwarf_siblingof(&child, &child))
		if (!strcmp(dwarf_diename(&child) ?: "", "__vtt_parm"))
			return true;
	return false;
}

/* Returns whether a child of call is an inlined instance of origin. */
static bool has_inlined_child(Dwarf_Die *call, const Dwarf_Die *origin)
{
	Dwarf_Attribute attribute;
	Dwarf_Die child, callee;

	for (int status = dwarf_child(call, &child); !status; status = dwarf_siblingof(&child, &child))
		if (dwarf_tag(&child) == DW_TAG_inlined_subroutine &&
		    bm_dwarf_follow_ref(dwarf_attr(&child, DW_AT_abstract_origin, &attribute), &callee) &&
		    callee.addr == origin->addr)
			return true;
	return false;
}

enum bm_variant bm_source_find_variant(Dwarf_Die *call, Dwarf_Die *origin,
				       const struct bm_declaration *callee,
				       const struct bm_declaration *caller)
{
	if (callee->is_virtual && callee->die != caller->die && has_inlined_child(call, origin))
		return BM_VARIANT_DELETING;
	return has_vtt_parameter(origin) && !has_vtt_parameter(call) ? BM_VARIANT_COMPLETE : BM_VARIANT_BASE;
}
