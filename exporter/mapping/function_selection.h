/* function_selection.h: chooses the functions of a profiled build that have to be mapped. */
#pragma once
#include "exporter/mapping/build.h"

/* Sets is_selected in build, for the functions with measurements and for the callers of those that ran but
 * were never seen to be entered, since such a caller may have inlined them in the target. Adds the taken
 * branches or, with uses_samples, the IP samples of each function to the total of its item in counts. Returns
 * the total of all code. */
double bm_mapping_select_functions(struct bm_build *build, bool uses_samples, struct bm_match_counts *counts,
				   unsigned threads);
