#include "exporter/optimize/bolt_options.h"

#include "common/util.h"

#define UPDATE_DWARF_OPTION "-update-debug-sections"

constexpr unsigned CDSORT_VERSION_MIN = 19;

/* Returns whether two options have the same name, whatever their dashes and values. */
static bool has_same_name(const char *first, const char *second)
{
	if (*first != '-' || *second != '-')
		return false;
	first += strspn(first, "-");
	second += strspn(second, "-");

	size_t length = strcspn(first, "=");

	return length == strcspn(second, "=") && !strncmp(first, second, length);
}

/* Returns the last of options that has the name of option, or NULL. */
static const char *find_option(const char *const *options, const char *option)
{
	const char *match = nullptr;

	for (; *options; options++)
		if (has_same_name(*options, option))
			match = *options;
	return match;
}

const char *bm_bolt_find_reserved_option(const char *const *user_options)
{
	static const char *const reserved[] = { "-o",	       "-data",	    "-b",
						"-p",	       "-perfdata", "-aggregate-only",
						"-instrument", "-log-file", nullptr };

	while (*user_options && !find_option(reserved, *user_options))
		user_options++;
	return *user_options;
}

bool bm_bolt_discards_dwarf(const char *const *user_options)
{
	const char *value = strchrnul(find_option(user_options, UPDATE_DWARF_OPTION) ?: "", '=');

	return !strcmp(value, "=0") || !strcasecmp(value, "=false");
}

bool bm_bolt_append_options(bm_argument_vec *arguments, uint64_t version, bool has_dwarf,
			    const char *const *user_options)
{
	const char *const defaults[] = {
		"-reorder-blocks=ext-tsp",
		version >= CDSORT_VERSION_MIN ? "-reorder-functions=cdsort" : "-reorder-functions=hfsort+",
		"-split-functions",
		"-split-all-cold",
		"-split-eh",
		"-enable-bat",
		has_dwarf ? UPDATE_DWARF_OPTION : nullptr,
	};

	for (size_t i = 0; i < BM_COUNT(defaults); i++)
		if (defaults[i] && !find_option(user_options, defaults[i]) &&
		    !bm_vec_push(arguments, defaults[i]))
			return false;
	for (; *user_options; user_options++)
		if (!bm_vec_push(arguments, *user_options))
			return false;
	return true;
}
