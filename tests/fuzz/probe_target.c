/* probe_target.c: the target for pseudo probes. */
#include "exporter/llvm/probe_sections.h"
#include "tests/fuzz/targets.h"

static void check_tree(const struct bm_probe_index *index, const struct bm_probe_tree *tree)
{
	struct bm_decoded_probes decoded = {};

	FUZZ_CHECK(bm_probe_decode_tree(index, tree, &decoded) && decoded.nodes.count);
	for (size_t i = 0; i < decoded.nodes.count; i++) {
		const struct bm_probe_node *node = &decoded.nodes.items[i];

		FUZZ_CHECK(i ? node->parent < i : node->parent == BM_PROBE_NO_PARENT && !node->call_index);
		FUZZ_CHECK(node->descriptor->name_length &&
			   !memchr(node->descriptor->name, 0, node->descriptor->name_length));
	}
	bm_vec_each(probe, &decoded.probes)
		FUZZ_CHECK(probe->node < decoded.nodes.count && probe->offset <= tree->max_offset);
	bm_vec_free(&decoded.nodes);
	bm_vec_free(&decoded.probes);
}

/* data is the 16-bit size of a .pseudo_probe_desc section, that section, and a .pseudo_probe section. */
bool fuzz_pseudo_probes(const uint8_t *data, size_t size)
{
	struct bm_cursor probes = bm_cursor_make(data, size);
	size_t descriptors_size = bm_cursor_read_uint(&probes, 2);
	const uint8_t *descriptors = bm_cursor_read_array(&probes, descriptors_size, 1);
	struct bm_probe_index index = {};
	struct bm_error err = { "" };

	if (probes.overrun)
		return false;

	int rc = bm_probe_index_add_descriptors(&index, bm_cursor_make(descriptors, descriptors_size),
						"input", &err)
			 ?: bm_probe_index_add_trees(&index, probes, "input", &err);
	bool is_accepted = !rc && index.trees.count;

	FUZZ_CHECK(!rc || (rc == -EBADMSG && *err.message));
	bm_vec_each(tree, &index.trees)
		check_tree(&index, tree);
	bm_probe_index_free(&index);
	return is_accepted;
}
