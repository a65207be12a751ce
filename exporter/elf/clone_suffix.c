#include "exporter/elf/clone_suffix.h"

#include "common/util.h"

#include <ctype.h>
#include <xxhash.h>

static const struct clone_suffix {
	const char *text;
	unsigned group;
} clone_suffixes[] = {
	{ ".cold", BM_SUFFIX_COLD },	     { ".warm", BM_SUFFIX_WARM },
	{ ".part", BM_SUFFIX_PART },	     { ".isra", BM_SUFFIX_CLONE },
	{ ".constprop", BM_SUFFIX_CLONE },   { ".lto_priv", BM_SUFFIX_CLONE },
	{ ".llvm", BM_SUFFIX_LLVM },	     { ".localalias", BM_SUFFIX_ALIAS },
	{ ".specialized", BM_SUFFIX_ALIAS }, { ".org", BM_SUFFIX_LAYOUT },
	{ ".__part", BM_SUFFIX_LAYOUT },     { ".eh", BM_SUFFIX_LAYOUT },
	{ ".resume", BM_SUFFIX_COROUTINE },  { ".destroy", BM_SUFFIX_COROUTINE },
	{ ".cleanup", BM_SUFFIX_COROUTINE }, { ".noalloc", BM_SUFFIX_COROUTINE },
	{ ".__uniq", BM_SUFFIX_UNIQUE },
};

/* Returns the end of the suffix in suffix_mask that starts at dot, or NULL. */
static const char *skip_suffix(const char *dot, unsigned suffix_mask)
{
	for (auto suffix = clone_suffixes; suffix < clone_suffixes + BM_COUNT(clone_suffixes); suffix++) {
		size_t length = suffix->group & suffix_mask ? strlen(suffix->text) : 0;

		if (length && !strncmp(dot, suffix->text, length) && (!dot[length] || dot[length] == '.'))
			return dot + length;
	}
	return nullptr;
}

/* Returns the first suffix in suffix_mask that is followed by a number, a suffix in next_mask or the end of
 * name; NULL if there is none. */
static const char *find_suffix(const char *name, unsigned suffix_mask, unsigned next_mask)
{
	for (const char *dot = name; *dot && (dot = strchr(dot + 1, '.'));) {
		const char *end = skip_suffix(dot, suffix_mask);

		if (end && (!*end || isdigit((unsigned char)end[1]) || skip_suffix(end, next_mask)))
			return dot;
	}
	return nullptr;
}

size_t bm_get_base_name_length(const char *name, unsigned suffix_mask)
{
	const char *suffix = find_suffix(name, suffix_mask, suffix_mask);

	return suffix ? (size_t)(suffix - name) : strlen(name);
}

uint64_t bm_hash_base_name(const char *name, unsigned suffix_mask)
{
	return name ? XXH3_64bits(name, bm_get_base_name_length(name, suffix_mask)) : 0;
}

bool bm_is_fragment_name(const char *name)
{
	return find_suffix(name, BM_SUFFIX_COLD | BM_SUFFIX_WARM, ~0u);
}
