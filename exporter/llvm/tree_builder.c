#include "exporter/llvm/tree_builder.h"

#include "common/parallel.h"
#include "exporter/llvm/context_counter.h"
#include "exporter/llvm/merged_calls.h"
#include "exporter/llvm/pre_inliner.h"
#include "exporter/llvm/probe_counter.h"
#include "exporter/llvm/tree_export.h"
#include "exporter/source/inline_units.h"

struct tree_builder {
	const struct bm_binary_profile *binary;
	bool has_probes, uses_contexts;
	struct bm_address_counts counts;
	struct bm_call_contexts contexts;
	struct bm_inline_sizes sizes;
	struct bm_llvm_code_map map;
	struct bm_profile_tree tree;
};

static void request_function(struct bm_disasm *disasm, uint64_t address)
{
	const struct bm_function *function = bm_disasm_find_function(disasm, nullptr, address);

	if (function)
		bm_disasm_get_body(disasm, function)->is_requested = true;
}

/* Requests the other fragments of the requested functions, whose probes then get a count of 0. */
static bool request_fragments(struct bm_disasm *disasm)
{
	struct bm_hash_map keys = {};
	bool ok = true;

	bm_vec_each(function, &disasm->functions)
		if (bm_disasm_get_body(disasm, function)->is_requested)
			ok = ok && bm_hash_map_put(&keys, bm_code_get_function_key(function), 1);
	bm_vec_each(function, &disasm->functions)
		if (bm_hash_map_get(&keys, bm_code_get_function_key(function)))
			bm_disasm_get_body(disasm, function)->is_requested = true;
	bm_hash_map_free(&keys);
	return ok;
}

/* Requests and decodes the functions that are sampled, called or on a call stack. */
static int decode_functions(struct tree_builder *builder, struct bm_error *err)
{
	struct bm_disasm *disasm = &builder->counts.disasm;

	bm_vec_each(branch, &builder->counts.branches)
		request_function(disasm, branch->branch.target);
	bm_vec_each(context, &builder->contexts.nodes)
		request_function(disasm, context->call_site);
	if (!request_fragments(disasm))
		return bm_fail_memory(err);
	return builder->has_probes ? 0 : bm_disasm_decode(disasm, builder->binary->threads, err);
}

/* The debug information of a binary with probes only makes the sizes exact, so it may be missing. */
static int read_exact_sizes(struct tree_builder *builder, struct bm_error *err)
{
	struct bm_binary_profile quiet = *builder->binary;
	struct bm_llvm_code_map map;

	quiet.logger = quiet.info_logger = nullptr;

	int rc = bm_code_map_read_lines(&map, &quiet, &builder->counts, err);

	if (!rc && !bm_inline_sizes_add(&builder->sizes, &map))
		rc = bm_fail_memory(err);
	bm_code_map_free(&map);
	return rc == -ENOMEM ? rc : 0;
}

/* Part 0 is the counts, and part 1 their contexts. They are read in parallel. */
static int read_counts(void *context, size_t part, struct bm_error *err)
{
	struct tree_builder *builder = context;
	struct bm_binary_profile binary = *builder->binary;

	if (!part)
		return bm_address_counts_read(builder->binary, &builder->counts, err);
	binary.inferred.measured = nullptr; /* Part 0 takes them over. */
	return bm_call_contexts_read(&binary, &builder->contexts, err);
}

/* Part 0 fills the tree, and part 1 reads the sizes for a binary with probes. They run in parallel. */
static int fill_tree(void *context, size_t part, struct bm_error *err)
{
	struct tree_builder *builder = context;

	if (part)
		return read_exact_sizes(builder, err);

	int rc = builder->has_probes
			 ? bm_code_map_read_probes(&builder->map, &builder->counts, err)
			 : bm_code_map_read_lines(&builder->map, builder->binary, &builder->counts, err);

	if (rc)
		return rc;
	if (builder->has_probes && !builder->binary->is_plain &&
	    !bm_code_map_restore_call_probes(&builder->map, &builder->counts))
		return bm_fail_memory(err);
	if (!bm_tree_init(&builder->tree, &builder->map))
		return bm_fail_memory(err);
	if (!builder->uses_contexts)
		return bm_probes_count(&builder->tree, &builder->counts, builder->binary->threads, err);
	return bm_contexts_count(&builder->tree, &builder->contexts, &builder->counts, builder->binary)
		       ? 0
		       : bm_fail_memory(err);
}

/* clang emits the probe of a call only together with debug information. */
static void warn_if_no_call_probes(const struct tree_builder *builder)
{
	bool has_calls = false;

	bm_vec_each(branch, &builder->counts.branches) {
		if (!branch->branch.source ||
		    bm_code_map_get_callee(&builder->map, branch->branch.target) == BM_LLVM_NONE)
			continue;
		if (bm_code_map_find_call(&builder->map, branch->branch.source))
			return;
		has_calls = true;
	}
	if (has_calls)
		bm_warn(builder->binary->logger,
			"%s: no sampled call has a pseudo probe, so call targets and contexts are lost; build it with -g or -gline-tables-only",
			builder->binary->file->path);
}

static int run_pre_inliner(struct tree_builder *builder, struct bm_error *err)
{
	const struct bm_binary_profile *binary = builder->binary;
	uint64_t *units = calloc(builder->map.names.count + 1, sizeof(*units));
	int rc = units ? 0 : bm_fail_memory(err);

	if (!rc && !binary->is_plain)
		rc = bm_inline_units_read(binary, builder->counts.disasm.symbols, &builder->map.entry_names,
					  units, err);
	if (!rc && (!bm_inline_sizes_add(&builder->sizes, &builder->map) ||
		    !bm_pre_inliner_run(&builder->tree, &builder->sizes, units, binary->threads)))
		rc = bm_fail_memory(err);
	free(units);
	return rc;
}

static int export_tree(struct tree_builder *builder, struct bm_source_profile *profile, struct bm_error *err)
{
	const struct bm_binary_profile *binary = builder->binary;
	int rc = builder->uses_contexts ? run_pre_inliner(builder, err) : 0;

	if (rc)
		return rc;
	profile->names = builder->map.names;
	builder->map.names = (bm_source_names){};
	if (!bm_tree_export(&builder->tree, builder->uses_contexts, binary->threads, profile))
		return bm_fail_memory(err);
	if (!profile->lines.count)
		return bm_fail(
			err, -ENODATA, "%s: the profile would be empty: no sample lies in a function with %s",
			binary->file->path,
			builder->has_probes
				? "pseudo probes; build the code that runs with -fpseudo-probe-for-profiling"
				: "debug information");
	if (builder->has_probes)
		warn_if_no_call_probes(builder);
	if (builder->uses_contexts)
		bm_warn(binary->info_logger, "pre-inlined %zu calls from %zu calling contexts",
			profile->instances.count - bm_source_get_functions(profile).count,
			builder->contexts.nodes.count - 1);
	return 0;
}

bool bm_tree_uses_contexts(const struct bm_binary_profile *binary)
{
	/* IP samples give no call counts to decide by. */
	return bm_binary_has_contexts(binary) && bm_spans_count_rows(&binary->tables[BM_CONTEXT_RANGES]) &&
	       !binary->uses_ip_samples;
}

int bm_tree_build_profile(const struct bm_binary_profile *binary, bool has_probes,
			  struct bm_source_profile *profile, struct bm_error *err)
{
	struct tree_builder builder = { binary, has_probes, .uses_contexts = bm_tree_uses_contexts(binary) };
	int rc = bm_parallel_try_for(binary->threads, 1 + builder.uses_contexts, read_counts, &builder, err);

	rc = rc ?: decode_functions(&builder, err);
	rc = rc
		     ?: bm_parallel_try_for(binary->threads, 1 + (builder.uses_contexts && has_probes),
					    fill_tree, &builder, err);
	rc = rc ?: export_tree(&builder, profile, err);
	bm_inline_sizes_free(&builder.sizes);
	bm_tree_free(&builder.tree);
	bm_code_map_free(&builder.map);
	bm_call_contexts_free(&builder.contexts);
	bm_address_counts_free(&builder.counts);
	return rc;
}
