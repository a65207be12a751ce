/* probe_sections.h: parses LLVM's .pseudo_probe_desc and .pseudo_probe sections. Both are untrusted. */
#pragma once
#include "common/cursor.h"
#include "common/error.h"
#include "common/hash_map.h"
#include "common/vec.h"

struct bm_probe_descriptor {
	uint64_t checksum; /* of the function's control-flow graph */
	const char *name;  /* in the section; not empty, and without a NUL */
	size_t name_length;
};

/* The probes of one symbol: those of a function, and of the functions inlined into it. */
struct bm_probe_tree {
	uint64_t symbol_guid; /* of the symbol from whose address the offsets count */
	uint64_t root_guid;
	size_t sequence_number; /* among the trees of the file */
	struct bm_cursor bytes;
	uint64_t max_offset;
};

/* Borrows the bytes of its sections. A zeroed index is empty. */
struct bm_probe_index {
	BM_VEC(struct bm_probe_descriptor) descriptors;
	struct bm_hash_map descriptor_positions; /* maps a GUID to 1 + its index in descriptors */
	BM_VEC(struct bm_probe_tree) trees;
};

/* The parent of the root of a tree. */
constexpr uint32_t BM_PROBE_NO_PARENT = UINT32_MAX;

/* A decoded tree. A parent precedes its children, and the probes are in the order of their nodes. */
struct bm_decoded_probes {
	BM_VEC(struct bm_probe_node {
		uint32_t parent;
		uint32_t call_index; /* of the call probe in parent; 0 if that call has none */
		const struct bm_probe_descriptor *descriptor;
	})
	nodes;
	BM_VEC(struct bm_probe {
		uint64_t offset;
		uint32_t node, index, discriminator;
		bool is_call;
	})
	probes;
};

/* Returns the GUID of the symbol or function whose name is the length bytes at name. */
uint64_t bm_probe_compute_guid(const char *name, size_t length);

/* Adds the records of a .pseudo_probe_desc section of the file path to index. Of several with one GUID, the
 * first applies. Returns 0, -ENOMEM or -EBADMSG. */
[[nodiscard]] int bm_probe_index_add_descriptors(struct bm_probe_index *index, struct bm_cursor section,
						 const char *path, struct bm_error *err);
/* If symbol has no descriptor, gives it that of the longest prefix that ends at a dot: code that LLVM
 * outlines from a function keeps its probes. Returns false if out of memory. */
[[nodiscard]] bool bm_probe_index_add_alias(struct bm_probe_index *index, const char *symbol, uint64_t guid);
/* Validates a .pseudo_probe section of the file path, and appends its trees to index, which must have all
 * descriptors. Returns 0, -ENOMEM or -EBADMSG. */
[[nodiscard]] int bm_probe_index_add_trees(struct bm_probe_index *index, struct bm_cursor section,
					   const char *path, struct bm_error *err);
/* Frees index and leaves it empty. */
void bm_probe_index_free(struct bm_probe_index *index);

/* Replaces the contents of decoded, whose vectors the caller frees, with those of tree, one of index->trees.
 * Returns false if out of memory. */
[[nodiscard]] bool bm_probe_decode_tree(const struct bm_probe_index *index, const struct bm_probe_tree *tree,
					struct bm_decoded_probes *decoded);
