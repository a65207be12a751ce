/* Counts by context are only weights for the other counts (context_distribution.h). A changed function
 * therefore needs just one row for each of its contexts, which is placed at its entry. */
#include "exporter/mapping/context_translation.h"

#include "common/profile/context_tree.h"
#include "exporter/profile/call_contexts.h"

struct translated_context {
	uint64_t id;	  /* in the target, if the last call is a call there too */
	uint64_t path;	  /* the last call and those before it that the target has inlined */
	uint64_t base_id; /* in the target, before path */
	bool is_inlined;  /* The target has inlined the last call. */
};

struct context_translator {
	const struct bm_row_translation *input;
	struct bm_call_contexts profiled;
	struct translated_context *contexts; /* one for each of profiled.nodes */
	struct bm_hash_map calls;	     /* path to struct bm_call_mapping */
	struct bm_hash_map mappings;	     /* root to struct bm_function_mapping */
	struct bm_table_writer *writers[BM_TABLE_COUNT];
	struct bm_decoder decoder;
	uint64_t root_id;
};

static uint64_t get_target_location(const struct context_translator *translator, uint64_t address)
{
	return bm_is_internal(address) ? bm_get_location(&translator->input->target->code_mappings, address)
				       : BM_LOCATION_NONE;
}

static uint64_t add_step(const struct context_translator *translator, uint64_t parent, uint64_t target)
{
	bm_table_writer_add(
		translator->writers[BM_CONTEXTS],
		&(struct bm_row){ .context_node = { parent, BM_LOCATION_NONE, .target = target } });
	return bm_context_get_id(parent, BM_LOCATION_NONE, target);
}

/* Returns the ID of the context id followed by count call sites of the target. A tail call adds no frame. */
static uint64_t add_frames(const struct context_translator *translator, uint64_t id, const uint64_t *sites,
			   size_t count)
{
	struct bm_insn insn;

	for (size_t i = 0; i < count; i++)
		if (bm_insn_decode_at(&translator->decoder, translator->input->target->file, sites[i],
				      &insn) &&
		    insn.kind == BM_INSN_CALL)
			id = add_step(translator, id, get_target_location(translator, sites[i]) + insn.size);
	return id;
}

/* Translates parent followed by the profiled call at site. The id of the result still lacks the target's
 * call, which *target_site is set to; BM_ADDRESS_EXTERNAL if there is none. */
static struct translated_context translate_call(const struct context_translator *translator,
						const struct translated_context *parent, uint64_t site,
						uint64_t *target_site)
{
	struct translated_context context = { parent->id, bm_call_path_extend(parent->path, site),
					      .base_id = parent->base_id };
	const struct bm_call_mapping *call = (void *)bm_hash_map_get(&translator->calls, context.path);

	if (!call) {
		context = (struct translated_context){ parent->id, bm_call_path_extend(0, site),
						       .base_id = parent->id };
		call = (void *)bm_hash_map_get(&translator->calls, context.path);
	}
	*target_site = BM_ADDRESS_EXTERNAL;
	if (!call) {
		const struct bm_translated_address translated = bm_address_translate(translator->input, site);

		*target_site = translated.is_changed ? BM_ADDRESS_EXTERNAL : translated.address;
	} else if (call->target.count) {
		context.id =
			add_frames(translator, context.base_id, call->target.sites, call->target.count - 1);
		*target_site = call->target.sites[call->target.count - 1];
	}
	context.is_inlined = call && !call->target.count;
	return context;
}

static void translate_contexts(struct context_translator *translator)
{
	translator->contexts[0] =
		(struct translated_context){ translator->root_id, .base_id = translator->root_id };
	for (size_t i = 1; i < translator->profiled.nodes.count; i++) {
		const struct bm_call_context *node = &translator->profiled.nodes.items[i];
		const struct translated_context *parent = &translator->contexts[node->parent];
		struct translated_context *context = &translator->contexts[i];
		uint64_t site;

		*context = translate_call(translator, parent, node->call_site, &site);
		if (node->call_site == BM_ADDRESS_EXTERNAL)
			context->id = add_step(translator, parent->id, BM_LOCATION_NONE);
		else if (bm_is_internal(site))
			context->id = add_frames(translator, context->id, &site, 1);
		else
			context->id = translator->root_id;
	}
}

static void write_row(const struct context_translator *translator, enum bm_table table, uint64_t id,
		      uint64_t first, uint64_t second, uint64_t count)
{
	bm_table_writer_add(translator->writers[table],
			    &(struct bm_row){ .key = { id, get_target_location(translator, first),
						       get_target_location(translator, second) },
					      .count = count });
}

/* Writes count, which a changed function has in the context id, for its pair and that one's callees. */
static void write_function_weight(const struct context_translator *translator, enum bm_table table,
				  uint64_t id, uint32_t function, uint64_t count)
{
	const struct bm_function_mapping *mapping = (void *)bm_hash_map_get(&translator->mappings, function);

	for (size_t i = 0; mapping && i < mapping->calls.callees.count; i++) {
		const struct bm_callee_mapping *callee = &mapping->calls.callees.items[i];
		uint64_t entry =
			bm_build_get_fragment(translator->input->builds[BM_TARGET], callee->function)->start;

		write_row(translator, table,
			  add_frames(translator, id, callee->chain.sites, callee->chain.count), entry,
			  table == BM_CONTEXT_RANGES ? entry : BM_ADDRESS_EXTERNAL,
			  bm_scale_count(count, callee->share));
	}
}

/* Translates rows, which are the profiled ranges or samples. */
static void translate_counts(const struct context_translator *translator, enum bm_table table,
			     const struct bm_rows *rows)
{
	const struct bm_row_translation *input = translator->input;

	for (size_t i = 0; i < rows->count; i++) {
		const struct bm_row *row = &rows->items[i];
		const struct translated_context *context = &translator->contexts[row->context_range.context];
		const struct bm_translated_address start =
			bm_address_translate(input, row->context_range.start);
		uint64_t count = row->count;

		/* The counts of an inlined callee belong to its caller in the target. */
		if (context->is_inlined)
			continue;
		if (!start.is_changed) {
			write_row(translator, table, context->id, start.address,
				  table == BM_CONTEXT_RANGES
					  ? bm_address_translate(input, row->context_range.end).address
					  : BM_ADDRESS_EXTERNAL,
				  count);
			continue;
		}

		const struct bm_build *build = input->builds[BM_PROFILED];
		uint32_t index = bm_build_find_fragment(build, row->context_range.start);

		if (index == BM_NO_INDEX)
			continue;
		for (; i + 1 < rows->count &&
		       rows->items[i + 1].context_range.context == row->context_range.context &&
		       bm_function_contains(bm_build_get_fragment(build, index),
					    rows->items[i + 1].context_range.start);
		     i++)
			bm_add_count(&count, rows->items[i + 1].count);
		write_function_weight(translator, table, context->id, build->fragments[index].function,
				      count);
	}
}

static void translate_branches(const struct context_translator *translator)
{
	bm_vec_each(row, &translator->profiled.branches) {
		const struct bm_translated_address target =
			bm_address_translate(translator->input, row->context_branch.target);
		uint64_t site;

		if (target.is_changed && !target.is_entry)
			continue;

		const struct translated_context context =
			translate_call(translator, &translator->contexts[row->context_branch.context],
				       row->context_branch.source, &site);

		if (bm_is_internal(site))
			write_row(translator, BM_CONTEXT_BRANCHES, context.id, site, target.address,
				  row->count);
	}
}

static bool index_mappings(struct context_translator *translator)
{
	const struct bm_row_translation *input = translator->input;

	for (const struct bm_function_mapping *mapping = input->mappings;
	     mapping < input->mappings + input->mapping_count; mapping++) {
		if (!bm_hash_map_put(&translator->mappings, mapping->root, (uintptr_t)mapping))
			return false;
		bm_vec_each(call, &mapping->calls.calls)
			if (!bm_hash_map_put(&translator->calls, call->path, (uintptr_t)call))
				return false;
	}
	return true;
}

int bm_contexts_translate(const struct bm_row_translation *translation, struct bm_error *err)
{
	struct context_translator translator = { .input = translation,
						 .root_id = bm_make_location(
							 translation->target->matches->items->number, 0) };
	int rc = bm_call_contexts_read(translation->profiled, &translator.profiled, err);

	if (rc)
		return rc;
	translator.contexts = calloc(translator.profiled.nodes.count, sizeof(*translator.contexts));

	bool ok = translator.contexts && index_mappings(&translator) &&
		  bm_decoder_init(&translator.decoder, translation->target->file);

	for (enum bm_table table = BM_CONTEXTS; ok && table < BM_TABLE_COUNT; table++)
		ok = (translator.writers[table] =
			      bm_table_writer_open(&translation->output->tables[table], 0));
	if (ok) {
		translate_contexts(&translator);
		translate_counts(&translator, BM_CONTEXT_RANGES, &translator.profiled.ranges);
		translate_counts(&translator, BM_CONTEXT_IPS, &translator.profiled.samples);
		translate_branches(&translator);
	}
	for (enum bm_table table = BM_CONTEXTS; table < BM_TABLE_COUNT; table++)
		ok &= translator.writers[table] && bm_table_writer_close(translator.writers[table]);
	bm_hash_map_free(&translator.calls);
	bm_hash_map_free(&translator.mappings);
	bm_call_contexts_free(&translator.profiled);
	free(translator.contexts);
	return ok ? 0 : bm_fail_memory(err);
}
