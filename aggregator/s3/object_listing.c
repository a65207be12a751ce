#include "aggregator/s3/object_listing.h"

#include "aggregator/s3/xml.h"
#include "aggregator/store/window_name.h"

#include <ctype.h>
#include <stdio.h>

#define ROOT_PATH "/ListBucketResult"

struct page_parser {
	const struct bm_bucket *bucket;
	bm_s3_object_fn *visit;
	void *context;

	char path[BM_WINDOW_PATH_SIZE]; /* of the last key */
	uint64_t size;
	bool is_listing, is_truncated;
	char token[BM_S3_TOKEN_MAX + 1];
};

/* Percent-decodes key and writes the part after prefix to path. Servers escape a prefix in different ways but
 * preserve its slashes, so it is skipped by counting them. */
static void decode_key(const char *key, const char *prefix, char path[BM_WINDOW_PATH_SIZE])
{
	size_t length = 0;

	while (*key && length < BM_WINDOW_PATH_SIZE - 1) {
		char byte = *key++;

		if (byte == '%' && isxdigit((unsigned char)key[0]) && isxdigit((unsigned char)key[1])) {
			byte = (char)strtoul((char[]){ key[0], key[1], 0 }, nullptr, 16);
			key += 2;
		}
		if (!*prefix)
			path[length++] = byte;
		else if (byte == '/')
			prefix = strchr(prefix, '/') + 1;
	}
	path[length] = 0;
	if (*key || strlen(path) != length)
		*path = 0;
}

static int read_element(void *context, const char *path, const char *text, struct bm_error *err)
{
	struct page_parser *parser = context;

	if (!strcmp(path, ROOT_PATH "/Contents/Key"))
		decode_key(text, parser->bucket->prefix, parser->path);
	else if (!strcmp(path, ROOT_PATH "/Contents/Size"))
		parser->size = strtoull(text, nullptr, 10);
	else if (!strcmp(path, ROOT_PATH "/Contents"))
		return parser->visit(parser->context, parser->path, parser->size, err);
	else if (!strcmp(path, ROOT_PATH "/IsTruncated"))
		parser->is_truncated = !strcmp(text, "true");
	else if (!strcmp(path, ROOT_PATH "/NextContinuationToken") &&
		 (size_t)snprintf(parser->token, sizeof(parser->token), "%s", text) > BM_S3_TOKEN_MAX)
		return bm_fail(err, -EFBIG, "the continuation token is longer than %zu bytes",
			       BM_S3_TOKEN_MAX);
	else if (!strcmp(path, ROOT_PATH))
		parser->is_listing = true;
	return 0;
}

int bm_s3_parse_listing(const struct bm_bucket *bucket, const bm_bytes *page, char token[BM_S3_TOKEN_MAX + 1],
			bm_s3_object_fn *visit, void *context, struct bm_error *err)
{
	struct page_parser parser = { bucket, visit, .context = context };
	int rc = bm_xml_parse(page, read_element, &parser, err);

	if (!rc && !parser.is_listing)
		rc = bm_fail(err, -EBADMSG, "the response is not a ListBucketResult");
	if (!rc && parser.is_truncated && (!*parser.token || !strcmp(parser.token, token)))
		rc = bm_fail(err, -EBADMSG, "the truncated listing has no new continuation token");
	if (rc)
		bm_error_set(err, BM_S3_SCHEME "%s/%s: cannot list: %s", bucket->name, bucket->prefix,
			     err->message);
	snprintf(token, sizeof(parser.token), "%s", parser.is_truncated ? parser.token : "");
	return rc;
}
