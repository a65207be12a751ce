/* name_pairing.h: pairs the functions of two builds by their symbols. */
#pragma once
#include "exporter/mapping/build.h"
#include "exporter/mapping/similarity/tokens.h"

/* Resets the pair of every function of both builds. Then pairs those that have a name, or else a name without
 * build-specific suffixes, that is unique in each build. Returns false if out of memory. */
[[nodiscard]] bool bm_names_pair_functions(struct bm_build *const builds[BM_SIDE_COUNT]);

/* Sets the short_name of function, and appends the tokens of its name to tokens, which may be NULL. Returns
 * false if out of memory. */
[[nodiscard]] bool bm_names_read_words(struct bm_build *build, uint32_t function, bm_tokens *tokens);
