/* declarations.h: function names, declaration lines and discriminators, as GCC and clang look them up. */
#pragma once
#include "exporter/source/mangling.h"
#include "exporter/source/thread_result.h"

/* Returns the major version in the DW_AT_producer string producer if it names GCC, else 0. Accepts NULL. */
unsigned bm_source_parse_gcc_version(const char *producer);

struct bm_discriminator {
	uint32_t base;
	uint32_t factor; /* executions of the line per execution of the instruction */
	uint32_t copy;	 /* copy ID; the counts of different copies are summed */
};

/* Decodes raw in the encoding of the GCC major version gcc, or in LLVM's encoding if gcc is 0. For
 * BM_ENCODING_PROBES, base is the index of the probe, or 0 if raw names none. */
struct bm_discriminator bm_discriminator_decode(uint64_t raw, unsigned gcc, enum bm_source_encoding encoding);

/* The unit that declares the names, and the compiler that will look them up. */
struct bm_name_context {
	struct bm_thread_result *result;
	const struct bm_unit *unit;
	bool is_for_gcc;
	bool is_for_gcc_16; /* or later: reads file names and rejects unified constructor names */
};

/* The declaration of a function or of an inlined instance. */
struct bm_declaration {
	uint64_t name; /* hash of the name; 0 if it has none */
	uint64_t line;
	const char *identifier; /* its unqualified name in the source; may be NULL */
	const void *die;	/* identifies the source function; shared by all variants and clones */
	bool is_unified;	/* The DIE does not specify the constructor or destructor variant. */
	bool is_virtual, is_deleting;
	bool is_coroutine_clone; /* Split by clang from the coroutine whose name it gets. */
};

/* Adds text, without clone suffixes, to the names of result and sets *hash. file is the declaring source
 * file, or NULL. Returns false if out of memory. */
[[nodiscard]] bool bm_source_add_name(struct bm_thread_result *result, const char *text, const char *file,
				      uint64_t *hash);

/* Fills declaration from die and adds its name to context->result. symbol, which may be NULL, replaces a
 * missing linkage name. variant replaces the unified variant. Returns false if out of memory. */
[[nodiscard]] bool bm_declaration_read(const struct bm_name_context *context, Dwarf_Die *die,
				       const char *symbol, enum bm_variant variant,
				       struct bm_declaration *declaration);

/* Sets declaration->name to that of symbol, one of several aliases, or to 0 if no compiler looks symbol up.
 * Returns false if out of memory. */
[[nodiscard]] bool bm_declaration_set_alias(const struct bm_name_context *context, const char *symbol,
					    struct bm_declaration *declaration);

/* Returns the variant of the constructor or destructor that GCC inlined into caller at the DIE call. origin
 * is the abstract origin of call, and callee its declaration. */
enum bm_variant bm_source_find_variant(Dwarf_Die *call, Dwarf_Die *origin,
				       const struct bm_declaration *callee,
				       const struct bm_declaration *caller);

/* Returns whether symbol is the entry point of its function, not a split-off fragment. True for NULL. */
bool bm_source_is_entry(const char *symbol);
