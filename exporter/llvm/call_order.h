/* call_order.h: orders the functions of a weighted call graph so that callers precede their callees. */
#pragma once
#include "common/profile/rows.h"

/* Fills order with the function_count functions. edges are sorted and in the view edge, with their weight as
 * the count. Within a cycle, the order follows the edges of a maximum spanning tree. Returns false if out of
 * memory. */
[[nodiscard]] bool bm_call_order_compute(const struct bm_rows *edges, size_t function_count, uint32_t *order);
