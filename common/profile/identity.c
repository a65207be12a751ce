#include "common/profile/identity.h"

#include "common/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

const char *bm_identity_format(const struct bm_identity *identity, char text[BM_IDENTITY_TEXT_SIZE])
{
	if (!*bm_build_id_format(&identity->build_id, text))
		snprintf(text, BM_IDENTITY_TEXT_SIZE, BM_NO_BUILD_ID);
	if (identity->code_id)
		sprintf(text + strlen(text), "-%016" PRIx64, identity->code_id);
	return text;
}

bool bm_identity_parse(const char *text, struct bm_identity *identity)
{
	const char *dash = strchrnul(text, '-');

	*identity = (struct bm_identity){};
	if (!bm_starts_with(text, BM_NO_BUILD_ID "-") &&
	    !bm_build_id_parse(text, (size_t)(dash - text), &identity->build_id))
		return false;
	if (!*dash)
		return true;
	if (strspn(dash + 1, BM_HEX_DIGITS) != BM_CODE_ID_DIGITS || dash[1 + BM_CODE_ID_DIGITS])
		return false;
	identity->code_id = strtoull(dash + 1, nullptr, 16);
	return identity->code_id;
}
