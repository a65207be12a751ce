/* merged_calls.h: restores the call probes that LLVM drops when it merges indirect calls; see call_path.h. */
#pragma once
#include "exporter/llvm/code_map.h"

/* Adds a call site to the indexed map for each executed indirect call that has no probe, if the probes before
 * it identify one. Keeps map indexed. Returns false if out of memory. */
[[nodiscard]] bool bm_code_map_restore_call_probes(struct bm_llvm_code_map *map,
						   const struct bm_address_counts *counts);
