#include "exporter/llvm/sample_profile.h"

#include "exporter/llvm/profile_tree.h"
#include "exporter/llvm/tree_builder.h"
#include "exporter/source/module_view.h"
#include "exporter/source/profile_builder.h"

/* The text format has no escapes, and its reader misparses a name that starts like a count, a comment or a
 * context. */
static bool is_representable(const char *name)
{
	size_t length = strlen(name);
	bool is_invalid = false;

	/* The loop is branchless so that it is vectorized. */
	for (size_t i = 0; i < length; i++)
		is_invalid |= ((unsigned char)name[i] < ' ') |
			      ((name[i] == ':') & ((uint8_t)(name[i + 1] - '0') <= 9));
	return !is_invalid && !strchr("0123456789 #[!", *name);
}

/* clang truncates the name of an OpenMP region at the first dot, and so would apply the profile of the
 * enclosing function to the region. Without a profile it estimates both. Unique internal names are truncated
 * before their suffix and match nothing. */
static bool has_openmp_region(const struct bm_source_profile *profile, size_t index)
{
	const char *name = profile->names.items[index].text;
	size_t length = strlen(name);

	while (!strchr(name, '.') && ++index < profile->names.count) {
		const char *next = profile->names.items[index].text;

		if (strncmp(next, name, length) || (unsigned char)next[length] > '.')
			break;
		if (bm_starts_with(next + length, ".omp_outlined"))
			return true;
	}
	return false;
}

/* Every unit has its own functions with these names, so their profile would be applied to unrelated
 * functions. */
static bool is_ambiguous(const char *name)
{
	return bm_starts_with(name, "__cxx_global_var_init") || bm_starts_with(name, "__tls_init");
}

/* A line ran at least as often as its calls. Like llvm-profgen, raise its count to that sum only outside
 * inlined code. */
static void raise_call_sites(struct bm_source_profile *profile)
{
	struct bm_rows functions = bm_source_get_functions(profile);

	bm_vec_each(function, &functions) {
		uint64_t id = bm_source_get_id(profile, function);
		struct bm_rows lines = bm_source_get_rows(&profile->lines, id),
			       targets = bm_source_get_rows(&profile->targets, id);

		bm_vec_each(line, &lines) {
			struct bm_rows own_targets = bm_llvm_take_targets(&targets, line->line.location);
			uint64_t call_count = 0;

			bm_vec_each(target, &own_targets)
				bm_add_count(&call_count, target->count);
			line->count = MAX(line->count, call_count);
		}
	}
}

/* Removes the instances and targets that LLVM would misread or misapply. */
static int filter_rows(struct bm_llvm_profile *llvm, const struct bm_binary_profile *binary,
		       struct bm_error *err)
{
	struct bm_source_profile *profile = &llvm->source;
	bool *is_valid = calloc(profile->names.count + 1, sizeof(*is_valid));
	size_t instance_count = 0, target_count = 0, openmp_count = 0;

	if (!is_valid)
		return bm_fail_memory(err);
	for (size_t i = 0; i < profile->names.count; i++)
		is_valid[i] = is_representable(profile->names.items[i].text);
	bm_vec_each(instance, &profile->instances) {
		size_t name = instance->instance.name;
		bool is_function = instance->instance.parent == BM_SOURCE_ROOT;

		if (is_function && has_openmp_region(profile, name)) {
			openmp_count++;
		} else if (is_valid[name] && !is_ambiguous(profile->names.items[name].text)) {
			llvm->is_pre_inlined |= !is_function && instance->extra & BM_SHOULD_INLINE;
			profile->instances.items[instance_count++] = *instance;
		}
	}
	profile->instances.count = instance_count;
	bm_vec_each(target, &profile->targets)
		if (is_valid[target->line.callee])
			profile->targets.items[target_count++] = *target;
	profile->targets.count = target_count;
	free(is_valid);
	if (openmp_count)
		bm_warn(binary->logger,
			"%s: skipped %zu functions with OpenMP regions, since clang would apply a function's counts to its region",
			binary->file->path, openmp_count);
	if (!bm_source_get_functions(profile).count)
		return bm_fail(
			err, -ENODATA,
			"%s: the profile would be empty: LLVM's format can represent no sampled function's name",
			binary->file->path);
	return 0;
}

int bm_llvm_profile_build(const struct bm_binary_profile *binary, struct bm_llvm_profile *profile,
			  struct bm_error *err)
{
	*profile = (struct bm_llvm_profile){ .has_probes = bm_source_detect_encoding(binary->file) ==
							   BM_ENCODING_PROBES,
					     .is_flow_sensitive = bm_source_is_flow_sensitive(binary->file) };

	struct bm_module_view view;
	int rc = bm_module_view_init(&view, binary, err);

	if (!rc && (profile->has_probes || bm_tree_uses_contexts(binary)))
		rc = bm_tree_build_profile(view.binary, profile->has_probes, &profile->source, err);
	else if (!rc)
		rc = bm_source_build(view.binary, BM_SOURCE_FOR_LLVM, BM_SOURCE_NO_FILES, &profile->source,
				     err);
	bm_module_view_free(&view);
	if (!rc)
		raise_call_sites(&profile->source);
	rc = rc ?: filter_rows(profile, binary, err);
	if (rc)
		bm_source_free(&profile->source);
	return rc;
}
