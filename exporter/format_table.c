#include "exporter/profile/format.h"

#include "common/error.h"

#include <strings.h>

static constexpr int GCC_VERSION_MAX = 99;

#define FORMAT(name, description, ...) { name, description, .suffixes = __VA_ARGS__ }

const struct bm_format bm_formats[] = {
	FORMAT("profile", "the native profile, for all binaries or only for -b", { ".bmprof" },
	       .is_native = true, .uses_contexts = true),
	FORMAT("propeller", "Propeller's BranchFrequenciesProto", { ".pb" }, bm_propeller_write,
	       .bolt_policy = BM_BOLT_REJECT, .accepts_plain = true),
	FORMAT("propeller-layout", "OUT.cc.txt and OUT.ld.txt, a layout for clang and lld",
	       { ".cc.txt", ".ld.txt" }, bm_propeller_layout_write, .bolt_policy = BM_BOLT_REJECT),
	FORMAT("symbol-order", "a function order for the linker", { ".order" }, bm_symbol_order_write,
	       .bolt_policy = BM_BOLT_ACCEPT),
	FORMAT("bolt-fdata", "BOLT's own profile, for llvm-bolt -data", { ".fdata" }, bm_bolt_fdata_write,
	       .bolt_policy = BM_BOLT_REJECT_WITHOUT_BAT),
	FORMAT("bolt-yaml", "BOLT's profile with hashes, for -infer-stale-profile", { ".yaml" },
	       bm_bolt_yaml_write, .bolt_policy = BM_BOLT_REJECT_WITHOUT_BAT),
	FORMAT("bolt-preagg", "BOLT's pre-aggregated text, for perf2bolt --pa", { ".preagg" },
	       bm_bolt_preagg_write, .bolt_policy = BM_BOLT_WARN_WITHOUT_BAT),
	FORMAT("gcov", "GCC's AutoFDO profile, for -fauto-profile", { ".afdo" }, bm_gcov_write,
	       .accepts_gcc = true, .needs_dwarf = true),
	FORMAT("llvm", "LLVM's sample profile, for -fprofile-sample-use", { ".prof" }, bm_llvm_write,
	       .accepts_plain = true, .needs_dwarf = true, .uses_contexts = true),
	FORMAT("llvm-extbinary", "LLVM's sample profile in its indexed binary form", { ".extbinary" },
	       bm_llvm_extbinary_write, .accepts_plain = true, .needs_dwarf = true, .uses_contexts = true),
	FORMAT("llvm-unsymbolized", "counts by address, for llvm-profgen", { ".unsymbolized" },
	       bm_llvm_unsymbolized_write),
	FORMAT("autofdo-text", "counts by file offset, for AutoFDO's tools", { ".txt" },
	       bm_autofdo_text_write),
	FORMAT("pprof", "a pprof profile, for go build -pgo and for viewers", { ".pprof" }, bm_pprof_write,
	       .needs_dwarf = true, .uses_contexts = true),
	FORMAT("heatmap", "an HTML heatmap of execution counts by address", { ".html" }, bm_heatmap_write,
	       .bolt_policy = BM_BOLT_ACCEPT, .accepts_after = true, .is_visualization = true),
	FORMAT("sections-csv", "hotness by section, in llvm-bolt-heatmap's format", { ".csv" },
	       bm_sections_csv_write, .bolt_policy = BM_BOLT_ACCEPT, .is_visualization = true),
	{},
};

const struct bm_format *bm_format_find(const char *name)
{
	for (const struct bm_format *format = bm_formats; format->name; format++)
		if (!strcasecmp(name, format->name))
			return format;
	return nullptr;
}

size_t bm_format_match_suffix(const char *path, const struct bm_format **format)
{
	const char *extension = strrchr(path, '.');
	size_t match_count = 0;

	for (const struct bm_format *candidate = bm_formats; extension && candidate->name; candidate++) {
		if (!strcasecmp(extension, strrchr(candidate->suffixes[0], '.'))) {
			*format = candidate;
			match_count++;
		}
	}
	return match_count;
}

unsigned bm_parse_gcc_version(const char *text)
{
	unsigned long major = strtoul(text, nullptr, 10);
	bool is_valid =
		!text[strspn(text, "0123456789.")] && major >= BM_GCC_VERSION_MIN && major <= GCC_VERSION_MAX;

	return is_valid ? (unsigned)major : 0;
}

int bm_format_get_paths(const struct bm_format *format, const char *stem, bool in_directory,
			struct bm_export_paths *paths, struct bm_error *err)
{
	paths->count = format->suffixes[1] ? 2 : 1;
	for (size_t i = 0; i < paths->count; i++)
		if (snprintf(paths->items[i], PATH_MAX, "%s%s", stem,
			     in_directory || paths->count > 1 ? format->suffixes[i] : "") >= PATH_MAX)
			return bm_fail(err, -ENAMETOOLONG, "%.200s...: output path is too long", stem);
	return 0;
}
