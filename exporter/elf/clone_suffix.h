/* clone_suffix.h: the suffixes that compilers and BOLT append to the names of function clones and fragments.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Groups of suffixes, combined into a mask. */
enum bm_suffix_group {
	BM_SUFFIX_COLD = 1 << 0,      /* .cold */
	BM_SUFFIX_WARM = 1 << 1,      /* .warm */
	BM_SUFFIX_PART = 1 << 2,      /* .part: the outlined remainder of a partially inlined function */
	BM_SUFFIX_CLONE = 1 << 3,     /* .isra, .constprop, .lto_priv */
	BM_SUFFIX_ALIAS = 1 << 4,     /* .localalias, .specialized */
	BM_SUFFIX_LAYOUT = 1 << 5,    /* .org, .__part, .eh: from BOLT and basic-block sections */
	BM_SUFFIX_LLVM = 1 << 6,      /* .llvm: a local symbol that ThinLTO promoted */
	BM_SUFFIX_COROUTINE = 1 << 7, /* .resume, .destroy, .cleanup, .noalloc: from clang */
	BM_SUFFIX_UNIQUE = 1 << 8,    /* .__uniq: a hash of the source path of a local symbol */

	/* The symbol is not the entry point of its source function. */
	BM_SUFFIXES_NON_ENTRY = BM_SUFFIX_COLD | BM_SUFFIX_PART,
	/* The suffix is not part of the function's name in a source-level profile. */
	BM_SUFFIXES_COMPILER = BM_SUFFIXES_NON_ENTRY | BM_SUFFIX_CLONE | BM_SUFFIX_LLVM | BM_SUFFIX_ALIAS,
	/* The suffix is ignored when functions of two builds are matched by name. */
	BM_SUFFIXES_BUILD_SPECIFIC = BM_SUFFIXES_NON_ENTRY | BM_SUFFIX_WARM | BM_SUFFIX_CLONE |
				     BM_SUFFIX_LLVM | BM_SUFFIX_LAYOUT | BM_SUFFIX_UNIQUE,
	/* The symbol is a fragment of the function that the rest of the name denotes. */
	BM_SUFFIXES_FRAGMENT = BM_SUFFIX_COLD | BM_SUFFIX_WARM | BM_SUFFIX_LAYOUT,
};

/* Returns the length of name before its first suffix in suffix_mask, or strlen(name) if it has none. A suffix
 * must be followed by a number, another suffix in suffix_mask or the end of name, because Go and Rust names
 * contain dots. */
size_t bm_get_base_name_length(const char *name, unsigned suffix_mask);

/* Returns a hash of name without its suffixes in suffix_mask; 0 if name is NULL. */
uint64_t bm_hash_base_name(const char *name, unsigned suffix_mask);

/* Returns whether name has the suffix .cold or .warm, possibly among other suffixes. */
bool bm_is_fragment_name(const char *name);
