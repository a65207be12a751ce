/* unwind_table.h: the frame layout at each instruction of an x86-64 ELF file, from its .eh_frame or its Go
 * table. Rules are computed on demand and cached. Not thread-safe. */
#pragma once
#include "collector/stack/unwind_rule.h"

struct bm_unwind_table;

/* Returns a table for the file fd, or for the vDSO if fd is -1. The table owns fd, and reads it on first use.
 * Returns NULL, with fd closed, if allocation fails. */
struct bm_unwind_table *bm_unwind_table_new(int fd);
/* Frees table and closes its file. Accepts NULL. */
void bm_unwind_table_free(struct bm_unwind_table *table);
/* Frees the cached data of table if no rule was requested since the previous call. */
void bm_unwind_table_evict_if_idle(struct bm_unwind_table *table);

/* Returns the rule of a thread that is about to run the instruction at the file offset. If the file is
 * damaged or allocation fails, its base is BM_BASE_UNKNOWN. */
struct bm_unwind_rule bm_unwind_table_get_leaf_rule(struct bm_unwind_table *table, uint64_t offset);
/* Returns the rule of a frame whose callee returns to the file offset. is_return_address is set if a call
 * instruction ends there, or if it is a signal trampoline. */
struct bm_unwind_rule bm_unwind_table_get_caller_rule(struct bm_unwind_table *table, uint64_t offset);
