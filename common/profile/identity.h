/* identity.h: the identity of one build, and its text form BUILD_ID-CODE_ID. */
#pragma once
#include "common/build_id.h"

/* Takes the position of the build ID in the text form, if a build has none. */
#define BM_NO_BUILD_ID "none"

constexpr size_t BM_CODE_ID_DIGITS = 16;
constexpr size_t BM_IDENTITY_TEXT_SIZE = BM_BUILD_ID_TEXT_SIZE + 1 + BM_CODE_ID_DIGITS;

struct bm_identity {
	struct bm_build_id build_id;
	uint64_t code_id; /* see code_id.h; 0 if unknown */
};

/* Writes identity to text, without "-CODE_ID" if that is unknown. Returns text. */
const char *bm_identity_format(const struct bm_identity *identity, char text[BM_IDENTITY_TEXT_SIZE]);
/* Parses the text form, with digits in either case. Returns false if text is invalid or has neither ID. */
[[nodiscard]] bool bm_identity_parse(const char *text, struct bm_identity *identity);
