/* code_maps.h: the file mappings of the target's processes, with an unwind table for each file. They are
 * built from the record stream and not from /proc, so they match a sample even if its process has since
 * exited or called exec. A zeroed object is empty. Not thread-safe. */
#pragma once
#include "collector/stack/unwind_table.h"
#include "common/hash_map.h"
#include "common/perf_record_builder.h"

struct bm_process_code; /* the mappings of one process */

struct bm_code_maps {
	struct bm_hash_map processes; /* PID to its struct bm_process_code */
	struct bm_hash_map files;     /* by identity; each stays open while a process maps it */
	uint64_t last_eviction_time;
};

/* A bm_record_fn whose context is the maps, for the observer of a struct bm_tracker. Returns 0 or -ENOMEM. */
int bm_code_maps_handle_record(void *context, const struct perf_event_header *record, struct bm_error *err);
/* Frees the mappings and tables, and leaves maps empty. */
void bm_code_maps_free(struct bm_code_maps *maps);

/* Returns the mappings of process pid, which are valid until the next record; NULL if it has none. */
const struct bm_process_code *bm_code_maps_get_process(const struct bm_code_maps *maps, uint32_t pid);
/* Returns bm_unwind_table_get_leaf_rule() for address, or a zeroed rule if map is NULL or has no file there.
 */
struct bm_unwind_rule bm_process_code_get_leaf_rule(const struct bm_process_code *map, uint64_t address);
/* Returns bm_unwind_table_get_caller_rule() for address, or a zeroed rule if map is NULL or has no file
 * there. */
struct bm_unwind_rule bm_process_code_get_caller_rule(const struct bm_process_code *map, uint64_t address);
